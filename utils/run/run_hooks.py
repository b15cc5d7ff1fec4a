"""Creates the hooks that a run's settings ask for."""

import dataclasses
import inspect
import logging
from typing import Any

from official.utils.errors import InputError
from official.utils.flags.run_settings import RunSettings
from official.utils.logs import hooks_helper
from official.utils.logs.logger import BaseBenchmarkLogger
from official.utils.logs.trackers import TRACKERS
from official.utils.mlperf import log as mlperf
from official.utils.run.experiment import Experiment
from official.utils.run.records.model_code import import_given
from official.utils.training.hooks import is_hook
from official.utils.training.weights.trained_run import TrainedRun

_log = logging.getLogger(__name__)


def named(settings: RunSettings, logger: BaseBenchmarkLogger) -> list[Any]:
    """The hooks in the setting `hooks`.

    A run folder is never trusted to name code, or to have its data sent anywhere. So a tracker or a
    hook of the user's own is left out unless the user gave the setting, or the recipe has it.
    """
    usual = (settings.defaults() | settings.recipe_values(settings.recipe))["hooks"]
    options = settings.values_of(("model_dir", "save_summary_steps")) | {"metric_logger": logger}
    created: list[Any] = []
    for name in settings.hooks:
        needs_trust = ":" in name or name.strip().lower() in TRACKERS
        if needs_trust and not ("hooks" in settings.given or name in usual):
            _log.warning("the run's earlier hook %s is left out; give hooks again for it", name)
        elif ":" in name:
            created.append(_imported(name))
        else:
            created += hooks_helper.get_train_hooks([name], False, **options)
    return created


def _imported(name: str) -> Any:
    """The hook that FILE.py:NAME or MODULE:NAME is, or that it returns when it is called."""
    module, _, attribute = name.rpartition(":")
    if not module or (found := getattr(import_given(module), attribute, None)) is None:
        raise InputError(f"hooks has {name}, but {module!r} defines no {attribute!r}")
    if is_hook(found) or not callable(found):
        return found
    try:
        inspect.signature(found).bind()
    except TypeError as error:
        raise InputError(
            f"hooks has {name}, which is called with no arguments: {error}. Name an object of it"
        ) from None
    return found()


def mlperf_hook(
    experiment: Experiment, started_ms: int, is_cache_cleared: bool
) -> mlperf.MlperfHook:
    """The hook that writes `mlperf_log`. `started_ms` is from before the data was read."""
    settings, train, held_out = experiment.params, experiment.train_data, experiment.eval_data
    benchmark = experiment.mlperf or mlperf.Benchmark(name=experiment.dataset_name.lower())
    if train and held_out and train.digest == held_out.digest:
        deviations = [*benchmark.deviations, "it trains on the evaluation data"]
        benchmark = dataclasses.replace(benchmark, deviations=deviations)
    return mlperf.MlperfHook(
        settings,
        benchmark,
        dataset=experiment.dataset_name,
        metric=str(experiment.metric),
        higher_is_better=experiment.higher_is_better,
        started_ms=started_ms,
        data_ms=mlperf.now_ms() - started_ms,
        eval_examples=experiment.eval_examples,
        is_resumed=bool(TrainedRun.resumed_by(settings)),
        is_cache_cleared=is_cache_cleared,
    )
