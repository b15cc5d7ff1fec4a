"""What an input_fn is given, and what it can say about the dataset that it returns."""

import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import tensorflow as tf

InputFn = Callable[..., tf.data.Dataset]
Expand = Callable[[Any], Any]
"""Turns features as the host sends them into those that the model_fn takes."""


@dataclass(frozen=True)
class InputContext:
    """Given to an input_fn that has a parameter named `context`.

    Its dataset must then begin with the batch of `start_step`, and hold only this shard's part
    of each global batch. Evaluation shards may differ in length.
    """

    seed: int = 0
    start_step: int = 0
    shard_index: int = 0
    num_shards: int = 1


_hidden_seed = contextvars.ContextVar("hidden_seed", default=0)
_hidden_params: contextvars.ContextVar[Any] = contextvars.ContextVar("hidden_params", default=None)


@contextmanager
def called_by_estimator(seed: int, params: Any = None) -> Iterator[None]:
    """Inside the block, `default_context` has this seed and `running_params` returns `params`."""
    seed_token, params_token = _hidden_seed.set(seed), _hidden_params.set(params)
    try:
        yield
    finally:
        _hidden_seed.reset(seed_token)
        _hidden_params.reset(params_token)


def default_context() -> InputContext:
    """The context for one of our input_fns when a lambda around it passes none.

    The input starts afresh, under a new seed in each `train` call so that their batches differ.
    """
    return InputContext(seed=_hidden_seed.get())


def running_params() -> Any:
    """The params of the Estimator that is calling an input_fn right now, or else None.

    Through this, our input_fns follow the run's settings even when a lambda hides `params`.
    """
    return _hidden_params.get()


def wanted(input_fn: Callable[..., Any], **offers: Any) -> dict[str, Any]:
    """Those of `offers` that `input_fn` names and that functools.partial has not bound."""
    bound = input_fn.keywords if isinstance(input_fn, functools.partial) else {}
    names = inspect.signature(input_fn).parameters
    return {name: value for name, value in offers.items() if name in names and name not in bound}


def takes_context(input_fn: InputFn) -> bool:
    return bool(wanted(input_fn, context=None))


def without_autotuner(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Unless the dataset asks for it. AUTOTUNE then means the whole thread pool.

    On a busy machine the autotuner's thread can miss its cancellation, and closing the iterator
    then blocks until that thread next wakes.
    """
    options = tf.data.Options()
    options.autotune.enabled = bool(dataset.options().autotune.enabled)
    return dataset.with_options(options)


_compact_forms: WeakKeyDictionary[tf.data.Dataset, tuple[tf.data.Dataset, Expand]]
_compact_forms = WeakKeyDictionary()


def sent_compactly(
    compact: tf.data.Dataset, expand: Expand, whole: tf.data.Dataset | None = None
) -> tf.data.Dataset:
    """Lets training send batches to the devices in a small form, such as images as uint8.

    Returns an ordinary dataset: `whole`, or else `compact` with `expand` applied to its features.
    When an input_fn returns just that, training reads `compact` instead, and runs `expand` on each
    replica's device. `expand` must treat each example by itself.
    """
    if whole is None:
        whole = compact.map(lambda *both: (expand(both[0]), both[1]) if both[1:] else expand(*both))
    _compact_forms[whole] = compact, expand
    return whole


def compact_form(dataset: tf.data.Dataset) -> tuple[tf.data.Dataset, Expand | None]:
    """What `sent_compactly` was given for this dataset, or else the dataset and None."""
    return _compact_forms.get(dataset, (dataset, None))


def in_both_forms(
    dataset: tf.data.Dataset, change: Callable[[tf.data.Dataset], tf.data.Dataset]
) -> tf.data.Dataset:
    """Applies a change that leaves the features alone, and keeps the dataset's compact form."""
    compact, expand = compact_form(dataset)
    return sent_compactly(change(compact), expand, change(dataset)) if expand else change(dataset)
