"""What an Estimator does about the settings that a main would act on outside of the step."""

import logging
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from official.utils.errors import InputError
from official.utils.flags.run_settings import RunSettings
from official.utils.logs.logger import logger_for_run
from official.utils.run import run_hooks
from official.utils.training.devices import forming, runtime
from official.utils.training.inspection import schedule_checks
from official.utils.training.state.building import Update
from official.utils.tuning import profiler

_log = logging.getLogger(__name__)

_OF_DEVICES = RunSettings.groups["devices"].types.keys() - {"datasets_num_private_threads"}
_OF_ANY_CLUSTER = {"worker_timeout", "trusted_addresses", "trusted_network"}


class EstimatorOptions:
    """Honours each such setting that `params` give, or refuses it on construction."""

    def __init__(self, params: Any) -> None:
        self._settings = settings = params if isinstance(params, RunSettings) else RunSettings()
        self._has_length = settings is params and bool(
            settings.train_steps or settings.num_train_examples
        )
        self._names = {name for name in settings.given if settings.asks_for(name)}
        of_recipe = settings.recipe_values(settings.recipe if "recipe" in self._names else None)
        asked = self._names | {name for name in of_recipe if settings[name] is True}
        if refused := sorted(asked.intersection(settings.main_only)):
            raise InputError(
                f"{refused[0]} is acted on by a main or by recipe.run, and not by an Estimator; "
                "leave it out of params. To reuse a run's settings, pass "
                f"{type(settings).__name__}.from_run(folder)"
            )
        self.only_evaluates = settings.eval_only
        self.eval_steps = settings.max_eval_steps if "max_eval_steps" in self._names else None

    def strategy(self, given: tf.distribute.Strategy | None) -> tf.distribute.Strategy:
        """The RunConfig's strategy, or one for the devices that are asked for, or one device."""
        if given:
            count, asked = len(given.extended.worker_devices), self._settings.num_gpus
            if "num_gpus" in self._names and asked not in (None, -1, 0, count):
                raise InputError(f"num_gpus is {asked}, but train_distribute has {count} devices")
            still_read = {"num_gpus", "allow_soft_placement", *_OF_ANY_CLUSTER}
            if others := sorted(self._names & _OF_DEVICES - still_read):
                raise InputError(
                    f"{others[0]} would have no effect, since train_distribute is already set up; "
                    "leave one of them out"
                )
            forming.adopt(given, self._settings)
            return given
        if not self._names & _OF_DEVICES:
            device = "GPU:0" if tf.config.list_logical_devices("GPU") else "CPU:0"
            return tf.distribute.OneDeviceStrategy(device)
        strategy, warning = runtime.set_up_devices(self._settings)
        if warning:
            _log.warning("%s", warning)
        return strategy

    def named_hooks(self) -> list[Any]:
        """The hooks that the setting `hooks` names, if it was given, for one call."""
        settings = self._settings
        return run_hooks.named(settings, logger_for_run(settings)) if "hooks" in self._names else []

    def training_hooks(self) -> list[Any]:
        """Those, and the hooks that the profiler's settings ask for."""
        if "eval_only" in self._names:
            raise InputError("params have eval_only, so this Estimator does not train")
        profiles = self._names & {"profile_steps", "profile_every_n_steps"}
        return [*self.named_hooks(), *(profiler.hooks_for(self._settings) if profiles else ())]

    def capped(self, target: int | None) -> int | None:
        """The step to train to, which `max_train_steps` may bring forward."""
        cap = self._settings.max_train_steps if "max_train_steps" in self._names else None
        return min(filter(None, (target, cap)), default=None)

    def warn_if_schedule_ends(self, updates: Sequence[Update], step: int) -> None:
        if self._has_length:
            schedule_checks.warn_if_ended(updates, self._settings.total_steps, step)
