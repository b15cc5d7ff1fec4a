"""Everything that does not depend on a model. These names are what a recipe is written with."""

from official import _quiet_import  # noqa: F401
from official.utils.data.identity import DataIdentity
from official.utils.data.input_fn import InputContext
from official.utils.data.serving import Serving
from official.utils.errors import Diverged, InputError, Preempted, RuleFired
from official.utils.flags.fields import Group, Scope, group, setting
from official.utils.flags.run_settings import RunSettings
from official.utils.loaded.opening import predict
from official.utils.logs.per_class import Classes
from official.utils.run.estimator import Estimator
from official.utils.run.experiment import Experiment, Outcome
from official.utils.run.from_keras import model_to_estimator, model_to_model_fn
from official.utils.run.recipe import Recipe
from official.utils.training.contract import (
    EstimatorSpec,
    Every,
    ModeKeys,
    Networks,
    Optimizers,
    Subset,
    Weighted,
)
from official.utils.training.devices.run_config import RunConfig
from official.utils.training.hooks import Hook, StepReport
from official.utils.training.model_fn import model
from official.utils.training.model_input import input_of
from official.utils.training.weights.warm_start import WarmStart

__all__ = [
    "Classes",
    "DataIdentity",
    "Diverged",
    "Estimator",
    "EstimatorSpec",
    "Every",
    "Experiment",
    "Group",
    "Hook",
    "InputContext",
    "InputError",
    "ModeKeys",
    "Networks",
    "Optimizers",
    "Outcome",
    "Preempted",
    "Recipe",
    "RuleFired",
    "RunConfig",
    "RunSettings",
    "Scope",
    "Serving",
    "StepReport",
    "Subset",
    "WarmStart",
    "Weighted",
    "group",
    "input_of",
    "model",
    "model_to_estimator",
    "model_to_model_fn",
    "predict",
    "setting",
]
