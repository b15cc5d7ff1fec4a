"""Gives the tf.summary calls in a model_fn a writer, as tf.estimator did."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from official import _internals as internals


class Summaries:
    """Writes to `folder`, or nowhere if that is None. No file appears without a summary."""

    def __init__(self, folder: str | None, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._writer = folder and internals.LazySummaryWriter(
            lambda: tf.summary.create_file_writer(folder, max_queue=0)
        )

    @contextmanager
    def recording(self, step: Any, is_due: Callable[[], Any]) -> Iterator[None]:
        """The first replica's summaries in the block are written whenever `is_due` gives true."""
        if not self._writer:
            yield
            return
        condition = self._leave_out if internals.is_tracing_for_xla() else is_due
        with self._writer.as_default(step), tf.summary.record_if(condition):
            yield

    def _leave_out(self) -> bool:
        self._warn(
            "XLA cannot run the model_fn's tf.summary calls, so they are left out. For numbers, "
            "return EstimatorSpec(..., scalars={NAME: VALUE})"
        )
        return False
