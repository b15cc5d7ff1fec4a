"""Finds out what a traced tensor was computed from, by reading the graph behind it."""

import enum
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from official.utils.training.devices.feed import Batch

_SHAPE_OPS = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}
_FILTERING_OPS = {"Where", "DynamicPartition"}
_UNIQUE_OPS = {"Unique", "UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2"}
_UNIQUE_OPS |= {f"SparseSegment{kind}GradV2" for kind in ("Sum", "Mean", "SqrtN")}


class Source(enum.Flag):
    FEATURES = enum.auto()
    LABELS = enum.auto()
    VARIABLES = enum.auto()
    SHAPE = enum.auto()
    """The size of a tensor that depends on the batch, as opposed to its values."""
    SELECTION = enum.auto()
    """A ragged, sparse or filtered tensor, whose first axis need not run over the examples."""
    UNIQUE = enum.auto()
    """An op that removes repeated values."""
    TILED = enum.auto()
    """An op that repeats its input, for instance once for each example."""
    BATCH = FEATURES | LABELS


class Dataflow:
    """Tells which sources the tensors depend on, in the graph that is being traced."""

    def __init__(self, batch: Batch) -> None:
        self.graph = tf.compat.v1.get_default_graph()
        self._known: dict[str, Source] = {}
        for part, source in ((batch.labels, Source.LABELS), (batch.features, Source.FEATURES)):
            for each in tf.nest.flatten(part):
                own = source if isinstance(each, tf.Tensor) else source | Source.SELECTION
                for component in tf.nest.flatten(each, expand_composites=True):
                    if component is not None and not tf.executing_eagerly():
                        self._known[self.graph.capture(component).name] = own
        self._batch_inputs = set(self._known)

    def is_in_graph(self, value: Any) -> bool:
        """Whether this is a tensor of the graph, and not a number or a tensor of an inner loop."""
        return tf.is_symbolic_tensor(value) and value.graph is self.graph

    def sources(self, tensor: Any) -> Source:
        if not self.is_in_graph(tensor):
            return Source(0)
        waiting = [tensor]  # A deep network would overflow Python's stack in a recursion.
        while waiting:
            last = waiting[-1]
            if last.name in self._known:
                waiting.pop()
            elif unknown := [each for each in last.op.inputs if each.name not in self._known]:
                waiting += unknown
            else:
                self._known[waiting.pop().name] = self._from_inputs(last)
        return self._known[tensor.name]

    def depends_on_batch(self, tensor: Any) -> bool:
        return bool(self.sources(tensor) & Source.BATCH)

    def ancestors(self, tensors: Iterable[Any]) -> dict[str, tf.Tensor]:
        """Returns these tensors and all that they were computed from, by name, up to the batch."""
        found, waiting = {}, list(filter(self.is_in_graph, tensors))
        while waiting:
            if (name := (last := waiting.pop()).name) not in found:
                found[name] = last
                waiting += () if name in self._batch_inputs else last.op.inputs
        return found

    def is_batch_input(self, tensor: tf.Tensor) -> bool:
        """Whether this is one of the batch's own tensors."""
        return tensor.name in self._batch_inputs

    def _from_inputs(self, tensor: tf.Tensor) -> Source:
        kind = tensor.op.type
        sources = Source.VARIABLES if tensor.dtype == tf.resource else Source(0)
        for each in tensor.op.inputs:
            sources |= self._known[each.name]
        if kind in _SHAPE_OPS:
            return Source.SHAPE if sources & (Source.BATCH | Source.SHAPE) else Source(0)
        if kind == "StridedSlice" and tensor.op.inputs[0].op.type == "Shape":
            start = tf.get_static_value(tensor.op.inputs[1])
            return Source(0) if start is not None and start[0] else sources  # not the batch axis
        if kind.startswith("LookupTable"):  # A table is a resource, but not a variable.
            return sources & ~Source.VARIABLES
        if kind in ("Tile", "BroadcastTo"):
            return sources | Source.TILED
        if kind in _UNIQUE_OPS:
            return sources | Source.UNIQUE | Source.SELECTION
        return sources | Source.SELECTION if kind in _FILTERING_OPS else sources
