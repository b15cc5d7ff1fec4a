"""Flattens a traced function into one graph, by inlining its calls, conds and loops."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from official import _internals as internals

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_LOOPS = ("While", "StatelessWhile")
_CONDS = ("If", "StatelessIf", "Case", "StatelessCase")


@dataclass(eq=False)
class Value:
    tensor: tf.Tensor
    node: "Node"


@dataclass(eq=False)
class Node:
    op: tf.Operation
    inputs: list[Value]
    after: list["Node"] = field(default_factory=list)
    """The control dependencies: nodes that must run first, though this node does not read them."""
    outputs: list[Value] = field(default_factory=list)
    is_boundary: bool = False
    """Whether this node only passes a value into or out of `op`, which is a cond or a loop."""


def flatten(function: Any) -> tuple[list[Value], list[Node]]:
    """Returns a concrete function's inputs, and the nodes that would run, in tracing order.

    A call that XLA compiles stays one node.
    """
    nodes: list[Node] = []
    inputs = [Value(tensor, Node(tensor.op, [])) for tensor in function.graph.inputs]
    outputs, effects = _inline(function.graph, inputs, nodes)
    needed, pending = set(), [*effects, *(value.node for value in outputs)]
    while pending:
        if (node := pending.pop()) not in needed:
            needed.add(node)
            pending += [*node.after, *(value.node for value in node.inputs)]
    return inputs, [node for node in nodes if node in needed]


def _inline(
    graph: Any, inputs: Sequence[Value], nodes: list[Node]
) -> tuple[list[Value], list[Node]]:
    """Adds the graph's ops to `nodes`. Returns its outputs, and the nodes with side effects."""
    values = {tensor.name: value for tensor, value in zip(graph.inputs, inputs, strict=False)}
    node_of: dict[str, Node] = {}
    for op in _topological_order(graph):
        if op.outputs and op.outputs[0].name in values:
            continue
        after = [node_of[each.name] for each in op.control_inputs if each.name in node_of]
        node = node_of[op.name] = Node(op, [values[each.name] for each in op.inputs], after)
        outputs = _add_node(node, nodes)
        values |= {tensor.name: value for tensor, value in zip(op.outputs, outputs, strict=False)}
    effects = [node_of[op.name] for op in graph.control_outputs]
    return [values[tensor.name] for tensor in graph.outputs], effects


def _topological_order(graph: Any) -> list[tf.Operation]:
    """Puts each op after its inputs. Tracing order does not: gradients add inputs to a loop."""
    ordered: dict[tf.Operation, None] = {}
    pending = graph.get_operations()[::-1]
    while pending:
        sources = [*(tensor.op for tensor in pending[-1].inputs), *pending[-1].control_inputs]
        if missing := [op for op in sources if op not in ordered]:
            pending += missing
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def _add_node(node: Node, nodes: list[Node]) -> list[Value]:
    """Adds the node and any bodies that it has. Returns the values of its op's outputs."""
    op, inputs = node.op, node.inputs
    nodes.append(node)

    def body(function: Any, arguments: Sequence[Value]) -> list[Value]:
        graph = internals.graph_of_function(op.graph, function.name)
        outputs, effects = _inline(graph, arguments, nodes)
        node.after += effects
        return outputs

    def boundary(tensor: tf.Tensor, sources: Sequence[Value], after: Sequence[Node] = ()) -> Value:
        crossing = Node(op, list(sources), list(after), is_boundary=True)
        crossing.outputs = [Value(tensor, crossing)]
        nodes.append(crossing)
        return crossing.outputs[0]

    if op.type in _CALLS and not op.node_def.attr["_XlaMustCompile"].b:
        node.inputs = []
        return body(op.get_attr("f"), inputs)
    if op.type in _CONDS:
        node.inputs = inputs[:1]
        names = ("then_branch", "else_branch")
        branches = op.get_attr("branches") if "Case" in op.type else map(op.get_attr, names)
        entering = [boundary(value.tensor, [value]) for value in inputs[1:]]
        results = [body(branch, entering) for branch in branches]
        pairs = zip(op.outputs, *results, strict=False)
        return [boundary(tensor, sources, [node]) for tensor, *sources in pairs]
    if op.type in _LOOPS:
        pairs = zip(op.outputs, inputs, strict=True)
        carried = [boundary(tensor, [value], [node]) for tensor, value in pairs]
        node.inputs = body(op.get_attr("cond"), carried)
        for value, renewed in zip(carried, body(op.get_attr("body"), carried), strict=False):
            value.node.inputs.append(renewed)
        return carried
    node.outputs = [Value(tensor, node) for tensor in op.outputs]
    return node.outputs
