"""Creates training hooks from their names, for --hooks."""

from collections.abc import Callable, Iterable
from typing import Any

from official.utils.errors import InputError
from official.utils.logs import hooks
from official.utils.logs.logger import BaseBenchmarkLogger, BenchmarkLogger, get_benchmark_logger
from official.utils.logs.metric_hook import LoggingMetricHook
from official.utils.logs.trackers import TRACKERS
from official.utils.training.hooks import Hook


def get_train_hooks(
    name_list: Iterable[str] | None, use_tpu: bool = False, **kwargs: Any
) -> list[Hook]:
    """Creates the named hooks, ignoring case. Each gets the `kwargs` that its factory accepts.

    `use_tpu` has no effect: hooks run on the host, between steps, so all work with a TPU.
    """
    known = {**HOOKS, **TRACKERS}
    factories = {name.lower(): factory for name, factory in known.items()}
    created = []
    for name in name_list or ():
        if not (factory := factories.get(name.strip().lower())):
            raise InputError(
                f"hooks has the unknown name {name!r}. Choose from {', '.join(known)}, or give "
                "your own as FILE.py:NAME"
            )
        created.append(factory(**kwargs))
    return created


def get_logging_tensor_hook(
    every_n_iter: int = 100, tensors_to_log: hooks.Tensors = None, **_: Any
) -> Hook:
    return hooks.LoggingTensorHook(tensors_to_log, every_n_iter=every_n_iter)


def get_logging_metric_hook(
    tensors_to_log: hooks.Tensors = None, every_n_secs: float = 600, **kwargs: Any
) -> Hook:
    return LoggingMetricHook(
        tensors_to_log, metric_logger=_logger(**kwargs), every_n_secs=every_n_secs
    )


def get_profiler_hook(model_dir: str = ".", save_steps: int = 1000, **_: Any) -> Hook:
    return hooks.ProfilerHook(model_dir, save_steps)


def get_examples_per_second_hook(
    every_n_steps: int = 100, warm_steps: int = 5, **kwargs: Any
) -> Hook:
    return hooks.ExamplesPerSecondHook(_logger(**kwargs), every_n_steps, warm_steps)


def _logger(
    metric_logger: BaseBenchmarkLogger | None = None, benchmark_log_dir: str | None = None, **_: Any
) -> BaseBenchmarkLogger:
    if metric_logger:
        return metric_logger
    return BenchmarkLogger(benchmark_log_dir) if benchmark_log_dir else get_benchmark_logger()


HOOKS: dict[str, Callable[..., Hook]] = {
    "LoggingTensorHook": get_logging_tensor_hook,
    "LoggingMetricHook": get_logging_metric_hook,
    "ProfilerHook": get_profiler_hook,
    "ExamplesPerSecondHook": get_examples_per_second_hook,
}
