"""Records what this process is doing and how far it has come, for a cluster's watchdog."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

T = TypeVar("T")
ASKED_FOR_BATCH, GOT_BATCH, REACHED_SUM = _MARKS = range(3)


class Status(NamedTuple):
    activity: str
    """A phase of `Clock`, or another name that was given to `doing`."""
    position: int = 0
    """How many marks the training steps have passed. Workers that keep pace have the same."""
    events: int = 0
    """Grows whenever the Python side moves on."""


class Progress:
    """There is one for the process, as there is one TensorFlow server."""

    def __init__(self) -> None:
        self._activities = ["other"]
        self._events = 0
        self._marks: tf.Tensor | None = None

    def start_marking(self) -> None:
        """Makes the steps that are traced from now on count marks, even in a loop of many steps.

        The counts stay on the CPU, where they can be read while a GPU hangs. They are not in a
        tf.Variable, which a strategy's scope would mirror.
        """
        with tf.device("CPU:0"):
            self._marks = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[3], shared_name="marks")
            tf.raw_ops.AssignVariableOp(resource=self._marks, value=tf.zeros([3], tf.int64))

    def status(self) -> Status:
        """Any thread may call this, once marking has started."""
        with tf.device("CPU:0"):
            counts = tf.raw_ops.ReadVariableOp(resource=self._marks, dtype=tf.int64).numpy()
        activity = self._activities[-1]
        if counts[ASKED_FOR_BATCH] > counts[GOT_BATCH]:
            activity = {"compute": "input", "startup": "first input"}.get(activity, activity)
        return Status(activity, int(counts.sum()), self._events)

    @contextmanager
    def doing(self, activity: str) -> Iterator[None]:
        self._activities.append(activity)
        self._events += 1
        try:
            yield
        finally:
            self._activities.pop()

    def counted(self, batches: Iterable[T]) -> Iterator[T]:
        """Yields the batches, each of which counts as progress."""
        for batch in batches:
            self._events += 1
            yield batch

    def reading(self, get_batch: Callable[[], T]) -> T:
        """Gets a training batch between two marks, eagerly or in a graph."""
        with tf.control_dependencies(self.mark(ASKED_FOR_BATCH)):
            batch = get_batch()
        self.mark(GOT_BATCH, after=batch)
        return batch

    def mark(self, mark: int, after: Any = ()) -> list[Any]:
        """Counts a mark once the tensors in `after` are computed. Returns the ops that do so."""
        if self._marks is None:
            return []
        tensors = filter(tf.is_symbolic_tensor, tf.nest.flatten(after, expand_composites=True))
        with tf.device("CPU:0"), tf.control_dependencies(list(tensors)):
            one = tf.constant([int(each == mark) for each in _MARKS], tf.int64)
            return [tf.raw_ops.AssignAddVariableOp(resource=self._marks, value=one)]


PROGRESS = Progress()
