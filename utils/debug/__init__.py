"""Saves a run's tensors and finds faults in them, with SageMaker Debugger's interface."""

from official.utils.debug import rules
from official.utils.debug.attach import del_hook, get_hook
from official.utils.debug.config import CollectionKeys, ReductionConfig, SaveConfig, modes
from official.utils.debug.hook import EstimatorHook
from official.utils.debug.trial import create_trial

__all__ = [
    "CollectionKeys",
    "EstimatorHook",
    "ReductionConfig",
    "SaveConfig",
    "create_trial",
    "del_hook",
    "get_hook",
    "modes",
    "rules",
]
