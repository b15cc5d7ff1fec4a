"""Tunes an input_fn through tf.data's options and the input_fn's own arguments."""

import functools
import hashlib
import inspect
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import psutil
import tensorflow as tf

from official import _internals as internals
from official.utils.data.input_fn import InputContext, InputFn, called_by_estimator, wanted
from official.utils.errors import InputError
from official.utils.training.contract import ModeKeys
from official.utils.training.devices.feed import as_fed, require_dataset
from official.utils.tuning import contest

_log = logging.getLogger(__name__)

PARALLELISM_ARGUMENTS = (
    "num_parallel_calls",
    "num_parallel_batches",
    "parallel_calls",
    "parallel_batches",
)
COMPARED_BATCHES = 4
_MEASUREMENTS = 30
"""One measurement gets the time budget divided by this."""


@dataclass(frozen=True)
class Knobs:
    """The changes that tuning can make to an input pipeline. The defaults change nothing."""

    cache: bool = False
    parallel_maps: bool = False
    """Whether to turn on tf.data's autotuner, which also runs each stateless `map` in parallel."""
    parallelism: int | None = None
    """The value to pass for any of PARALLELISM_ARGUMENTS that the input_fn accepts."""
    prefetch: int | None = None
    threads: int | None = None
    one_thread_per_op: bool = False

    def __str__(self) -> str:
        return ", ".join(f"{k}={v}" for k, v in vars(self).items() if v) or "no change"


class TunedInputFn:
    """An input_fn with `knobs` applied. It takes the same arguments as the original."""

    def __init__(self, input_fn: InputFn, knobs: Knobs, arguments: Mapping[str, Any]) -> None:
        signature = inspect.signature(input_fn)
        bound = input_fn.keywords if isinstance(input_fn, functools.partial) else {}
        fixed = {"context", "mode", "params"} & bound.keys()  # the driver must not replace these
        others = [each for each in signature.parameters.values() if each.name not in fixed]
        self.__signature__ = signature.replace(parameters=others)
        self.knobs = knobs
        self.speedup = 1.0
        """Tuned over original throughput of the input alone, measured after the search."""
        self._input_fn = input_fn
        self._arguments = arguments
        self._cached: tf.data.Dataset | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> tf.data.Dataset:
        """Returns the dataset. The cache is used only for the arguments that it was tuned with."""
        if self.knobs.cache and not args and kwargs == self._arguments:
            if self._cached is None:
                self._cached = self._build(cache=True, **kwargs)
            return self._cached
        return self._build(*args, cache=False, **kwargs)

    def _build(self, *args: Any, cache: bool, **kwargs: Any) -> tf.data.Dataset:
        knobs, options = self.knobs, tf.data.Options()
        if knobs.parallelism:
            names = _parallelism_arguments(self._input_fn)
            kwargs = dict.fromkeys(names, knobs.parallelism) | kwargs
        dataset = require_dataset(self._input_fn(*args, **kwargs))
        if knobs.parallel_maps:
            options.autotune.enabled = options.experimental_optimization.map_parallelization = True
        if knobs.threads:
            options.threading.private_threadpool_size = knobs.threads
        if knobs.one_thread_per_op:
            options.threading.max_intra_op_parallelism = 1
        dataset = dataset.cache() if cache else dataset
        dataset = dataset.prefetch(knobs.prefetch) if knobs.prefetch else dataset
        return dataset.with_options(options)


def optimize_input_fn(
    input_fn: InputFn,
    *,
    seconds: float = 30.0,
    cache_bytes: int | None = None,
    params: Any = None,
    mode: ModeKeys = ModeKeys.TRAIN,
) -> TunedInputFn:
    """Returns an input_fn that gives the same batches in the same order, at least as fast.

    It tries these one at a time, and keeps each that wins a `contest`:

    - tf.data's autotuner, with stateless maps in parallel;
    - a cache in memory;
    - the input_fn's own `num_parallel_calls` or `num_parallel_batches`, if two calls give the same
      first batches;
    - one thread for each op, a larger thread pool, and prefetching.

    Args:
        input_fn: it is called many times, with `params` and `mode` if it takes them.
        seconds: the time budget.
        cache_bytes: a finite dataset that is the same in every pass may be kept in memory, up to
            this size. Unset: a quarter of the free memory.
    """
    if seconds <= 0:
        raise InputError(f"seconds must be positive; got {seconds}")
    if cache_bytes is None:
        cache_bytes = psutil.virtual_memory().available // 4
    arguments = wanted(input_fn, context=InputContext(), mode=mode, params=params)
    timer = _InputTimer(arguments, seconds)
    original = best = TunedInputFn(input_fn, Knobs(), arguments)
    first = timer.first_batches(original)
    is_repeatable = first == timer.first_batches(original)
    for change in _changes(input_fn, is_repeatable):
        if timer.seconds_left() < 2 * (contest.ROUNDS + 1) * timer.seconds:
            _log.info("The time budget ended before %s was tried", Knobs(**change))
            break
        if change.get("cache") and not timer.may_cache(best, cache_bytes):
            continue
        candidate = TunedInputFn(input_fn, replace(best.knobs, **change), arguments)
        if contest.beats(timer.rate_of(candidate), timer.rate_of(best)) and (
            not is_repeatable or timer.first_batches(candidate) == first
        ):
            best = candidate
    if best is not original:
        best.speedup = timer.rate_of(best)() / timer.rate_of(original)()
    _log.info("Input tuning kept %s: %.2f times the throughput", best.knobs, best.speedup)
    return best


def _changes(input_fn: InputFn, is_repeatable: bool) -> Iterator[dict[str, Any]]:
    """Yields the changes to try, starting with those most likely to help."""
    cores = os.cpu_count() or 1
    yield {"parallel_maps": True}
    # Parallel calls can change which example gets which random number from a stateful op. Only
    # comparing batches can rule that out, and that needs an input that is repeatable.
    if is_repeatable:
        yield {"cache": True}
        if _parallelism_arguments(input_fn):
            yield from ({"parallelism": count} for count in (cores, 4 * cores))
    yield {"one_thread_per_op": True}
    yield {"threads": 2 * cores}
    yield {"prefetch": 4}


class _InputTimer:
    """Times an input_fn and compares its batches, within a budget of `seconds`."""

    def __init__(self, arguments: Mapping[str, Any], seconds: float) -> None:
        self._arguments = arguments
        self._deadline = time.monotonic() + seconds
        self.seconds = seconds / _MEASUREMENTS

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def open(self, input_fn: InputFn) -> tf.data.Dataset:
        with internals.op_seeds_kept():
            return as_fed(input_fn(**self._arguments))

    def first_batches(self, input_fn: TunedInputFn) -> list[bytes]:
        digests = [_digest(each)[0] for each in self.open(input_fn).take(COMPARED_BATCHES)]
        if not digests:
            raise InputError("the input_fn's dataset holds no batch")
        return digests

    def rate_of(self, input_fn: TunedInputFn) -> Callable[[], float]:
        return lambda: steady_rate(self.open(input_fn), self.seconds, fill=input_fn.knobs.cache)

    def may_cache(self, input_fn: TunedInputFn, limit: int) -> bool:
        """Whether the dataset is finite, fits in `limit` bytes, and is the same every time."""
        stop = time.monotonic() + self.seconds_left() / 2
        with internals.op_seeds_kept():
            one = as_fed(input_fn(**self._arguments))
            with called_by_estimator(1):  # as in a later `train` call
                other = as_fed(input_fn(**self._arguments))
        if one.cardinality() == tf.data.INFINITE_CARDINALITY:
            return False
        passes: list[list[bytes]] = []
        for dataset in (one, one, other):
            digests, size = [], 0
            for batch in dataset:
                digest, length = _digest(batch)
                digests.append(digest)
                size += length
                if size > limit or time.monotonic() > stop:
                    return False
                if passes and passes[0][len(digests) - 1 : len(digests)] != [digest]:
                    return False
            passes.append(digests)
        return all(each == passes[0] for each in passes)


def steady_rate(dataset: tf.data.Dataset, seconds: float, *, fill: bool = False) -> float:
    """Measures batches per second, after a warm-up that drains the buffers.

    `fill` first reads the whole dataset once, to fill a cache.
    """
    for _ in dataset if fill else ():
        pass
    batches = iter(dataset.repeat())
    next(batches)
    for share in (0.25, 0.75):
        start, count = time.perf_counter(), 0
        while not count or time.perf_counter() - start < share * seconds:
            next(batches)
            count += 1
    return count / (time.perf_counter() - start)


def _parallelism_arguments(input_fn: InputFn) -> set[str]:
    return inspect.signature(input_fn).parameters.keys() & PARALLELISM_ARGUMENTS


def _digest(batch: Any) -> tuple[bytes, int]:
    digest, size = hashlib.blake2b(), 0
    for tensor in tf.nest.flatten(batch, expand_composites=True):
        content = tf.io.serialize_tensor(tensor).numpy()
        digest.update(content)
        size += len(content)
    return digest.digest(), size
