"""The audit must find each fault wherever it is in the step, and leave sound ops alone."""

import re

import numpy as np
import pytest
import tensorflow as tf

from official.utils.check import gpu_audit, gpu_kernels

pytestmark = pytest.mark.skipif(not gpu_kernels.are_listed(), reason="a build without GPU kernels")


def faults_of(step, dtype=tf.float32):
    return gpu_audit.audit(step, tf.TensorSpec([8, 4], dtype))[1]


def types_at_fault(step, dtype=tf.float32):
    return [fault.op.type for fault in faults_of(step, dtype)]


def through(dtype, change):
    return lambda x: tf.cast(change(tf.cast(x, dtype)), tf.float32)


def in_loop(change, x):
    def body(count, value):
        changed = change(value)
        changed.set_shape(x.shape)
        return count + 1, changed

    return tf.while_loop(lambda count, _: count < 3, body, (0, x))[1]


PLACES = {
    "step": lambda change, x: change(x),
    "call": lambda change, x: tf.function(change, autograph=False)(x),
    "cond": lambda change, x: tf.cond(tf.cast(x, tf.bool)[0, 0], lambda: x, lambda: change(x)),
    "case": lambda change, x: tf.switch_case(
        tf.cast(x[0, 0], tf.int32), [lambda: x, lambda: change(x), lambda: -x]
    ),
    "loop": in_loop,
    "cond in a loop": lambda change, x: in_loop(lambda y: PLACES["cond"](change, y), x),
}
FAULTS = {
    "py_function": (
        lambda x: tf.py_function(tf.abs, [x], tf.float32),
        r"EagerPyFunc.*runs Python on the host, for float32.*input_fn",
    ),
    "numpy_function": (lambda x: tf.numpy_function(np.abs, [x], tf.float32), "runs Python"),
    "string": (
        lambda x: tf.strings.to_number(tf.strings.as_string(x)),
        r"AsString.*no GPU kernel for float32 and string.*input_fn",
    ),
    "dtype": (through(tf.int16, tf.math.cumsum), r"Cumsum.*no GPU kernel for int16.*Cast to"),
    "int32": (
        through(tf.int32, lambda ids: ids + 1),
        r"AddV2, from .*test_gpu_audit.py:\d+.*a batch of int32 in the host's memory.*int64",
    ),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_and_explained(fault, place):
    change, message = FAULTS[fault]
    first, *_ = faults_of(lambda x: PLACES[place](change, x))
    assert re.search(message, str(first))


@pytest.mark.parametrize("place", PLACES)
def test_int64_shapes_and_scalars_are_sound(place):
    def change(x):
        count = tf.cast(tf.reduce_sum(x), tf.int32) % 3 + 1
        rows = tf.tile(x, [count, 1])
        shaped = tf.reshape(rows, tf.shape(rows) * 1)[: tf.shape(x)[0]]
        return through(tf.int64, lambda ids: ids + 1)(shaped)

    assert faults_of(lambda x: PLACES[place](change, x)) == []


def test_an_int32_input_may_be_cast_but_not_worked_on():
    assert types_at_fault(lambda ids: tf.cast(ids, tf.int64) > 0, tf.int32) == []
    assert types_at_fault(lambda ids: ids > 0, tf.int32) == ["Greater"]


@pytest.mark.parametrize("place", ["call", "cond", "loop"])
def test_a_batch_is_followed_into_a_body_and_out_of_it(place):
    """Only the batch's own values tell these ops from work on shapes, since the host does both."""
    run = PLACES[place]
    found = types_at_fault(lambda ids: run(lambda each: each + 1, ids) * 2, tf.int32)
    assert found == ["AddV2", "Mul"]


def test_a_batch_is_followed_into_the_next_turn_of_a_loop():
    def step(ids):
        start = (0, tf.zeros_like(ids), tf.zeros_like(ids))
        return tf.while_loop(lambda i, *_: i < 3, lambda i, a, _: (i + 1, ids, a * 2), start)[2]

    assert types_at_fault(step, tf.int32) == ["Mul"]


@pytest.mark.parametrize(("place", "op"), [("cond", "StatelessIf"), ("loop", "StatelessWhile")])
def test_control_flow_takes_int32_back_to_the_host(place, op):
    def step(x):
        return PLACES[place](tf.identity, tf.cast(x, tf.int32))

    assert op in types_at_fault(step)


def test_noise_for_each_example_counts_as_a_batch():
    def step(x):
        return tf.cast(tf.random.uniform(tf.shape(x), 0, 9), tf.int32) // 2

    assert types_at_fault(step) == ["FloorDiv"]


def test_the_backward_pass_is_audited_through_a_loop():
    table = tf.Variable(tf.ones([3]))

    def step(x, dtype):
        def look_up(y):
            return y * tf.gather(tf.identity(table), tf.cast(y, dtype))

        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(in_loop(look_up, x))
        return tf.convert_to_tensor(tape.gradient(loss, table))

    assert "Reshape" in types_at_fault(lambda x: step(x, tf.int32))
    assert types_at_fault(lambda x: step(x, tf.int64)) == []


@pytest.mark.parametrize("place", ["step", "call", "cond"])
def test_an_unused_op_counts_only_if_it_has_side_effects(place):
    def beside(unused):
        return lambda x: PLACES[place](lambda y: (unused(y), -y)[1], x)

    assert types_at_fault(beside(FAULTS["string"][0])) == []
    assert types_at_fault(beside(FAULTS["py_function"][0])) == ["EagerPyFunc"]


def test_an_unused_output_of_a_call_does_not_count():
    both = tf.function(lambda x: (-x, tf.strings.as_string(x)), autograph=False)
    assert types_at_fault(lambda x: both(x)[0]) == []
    assert types_at_fault(lambda x: both(x)[1]) == ["AsString"]


def test_what_xla_compiles_needs_no_kernels():
    compiled = tf.function(lambda x: tf.cast(x, tf.int32) + 1, jit_compile=True, autograph=False)
    assert types_at_fault(lambda x: compiled(x) * 2) == ["Mul"]
