"""The compiled kernels against float64, which neither they nor oneDNN compute.

To run these under AddressSanitizer, see WORKSPACE.md.
"""

import collections

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st

from official.utils.kernels import library, rewriting
from official.utils.training.devices.cluster import compiled


@pytest.fixture(scope="module", autouse=True)
def ops():
    if not library.load():
        pytest.skip("needs a C++ compiler")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rewriting, "MIN_PRODUCTS", 1)
        patch.setattr(rewriting, "MIN_TAP_WEIGHTS", 1)
        patch.setattr(rewriting, "MAX_COPIES", 25)
        patch.setattr(rewriting, "MIN_VALUES", 1)
        yield library.load()


def normal(*shapes):
    random = np.random.default_rng(0)
    return [tf.constant(random.normal(size=shape), tf.float32) for shape in shapes]


def with_gradients(function):
    """Its result, and the gradients of a fixed mixture of that to each argument."""

    def both(*arguments):
        with tf.GradientTape() as tape:
            tape.watch(arguments)
            result = function(*arguments)
            places = tf.reshape(tf.range(tf.size(result)) % 7 - 2, tf.shape(result))
            loss = tf.reduce_sum(result * tf.cast(places, result.dtype))
        return result, *tape.gradient(loss, arguments)

    return both


def live_ops(traced):
    """Counts the ops that the results depend on, by type."""
    found, waiting = set(), [each.op for each in traced.graph.outputs]
    while waiting:
        if (op := waiting.pop()) not in found:
            found.add(op)
            waiting += [each.op for each in op.inputs]
    return collections.Counter(op.type for op in found)


def convolutions(live):
    return {name: count for name, count in live.items() if name.startswith(("Zoo", "Conv2D"))}


def compare(function, arguments, exact_function=None, tolerance=1e-5):
    traced = compiled(function).get_concrete_function(*arguments)
    exact = (exact_function or function)(*(tf.cast(each, tf.float64) for each in arguments))
    for found, expected in zip(traced(*arguments), exact, strict=True):
        assert found.shape == expected.shape
        limit = tolerance * np.abs(expected).max(initial=1)
        np.testing.assert_allclose(found, expected, rtol=0, atol=limit)
    return live_ops(traced)


SIDES = st.integers(3, 13)
CHANNELS = st.sampled_from([1, 3, 8, 15, 16, 17, 32, 48, 63, 64, 65, 97, 128, 129, 200])
ZEROS = st.tuples(st.integers(0, 3), st.integers(0, 3)).map(list)
PADDINGS = st.sampled_from(["SAME", "VALID"]) | st.tuples(ZEROS, ZEROS).map(
    lambda both: [[0, 0], *both, [0, 0]]
)


@settings(max_examples=40)
@given(st.sampled_from([1, 2, 3, 5, 16, 19]), SIDES, SIDES, CHANNELS, CHANNELS, PADDINGS)
@example(9, 30, 33, 5, 18, "SAME")  # several tasks, and several parts of the filters' gradient
@example(5, 17, 18, 134, 134, "VALID")
@example(4, 3, 3, 1, 1, "SAME")  # a vector that spans images
@example(35, 14, 7, 134, 20, "SAME")  # groups of images whose tiles overhang, and some left over
@example(16, 3, 5, 1, 1, "SAME")
def test_a_convolution_and_its_gradients(count, height, width, channels, filters, padding):
    arguments = normal((count, height, width, channels), (3, 3, channels, filters))
    live = compare(with_gradients(lambda x, w: tf.nn.conv2d(x, w, 1, padding)), arguments)
    assert convolutions(live) == {"ZooConvolve": 2, "ZooFilterGradient": 1}


WINDOWS = st.tuples(st.integers(1, 5), st.integers(1, 5))
MULTIPLES = st.sampled_from([16, 32, 48, 64, 80, 128, 144, 272])


@settings(max_examples=40)
@given(
    st.tuples(st.integers(1, 4), st.integers(5, 12), st.integers(5, 12), MULTIPLES),
    WINDOWS,
    MULTIPLES,
    st.integers(1, 3),
    PADDINGS,
)
@example((9, 30, 33, 16), (1, 1), 32, 1, "SAME")  # several blocks in a task, and several parts
@example((12, 41, 39, 32), (3, 3), 272, 2, "SAME")
@example((2, 9, 7, 272), (1, 1), 272, 2, "VALID")  # pixels that no tap meets
@example((3, 1, 1, 16), (1, 1), 16, 3, "SAME")  # a stride beyond the image
def test_the_gradient_of_filters_of_any_size_and_stride(shape, window, filters, stride, padding):
    def gradient(x, w):
        return with_gradients(lambda w: tf.nn.conv2d(x, w, stride, padding))(w)[1:]

    live = compare(gradient, normal(shape, (*window, shape[3], filters)))
    assert live["ZooFilterGradient"] == 1 and "Conv2DBackpropFilter" not in live


@pytest.mark.parametrize("more_channels", [0, 16])
def test_padding_the_sides_before_a_convolution_costs_no_copy(more_channels):
    def padded(x, w):
        zeros = [[0, 0], [1, 0], [2, 3], [0, more_channels]]
        return tf.nn.conv2d(tf.pad(x, zeros), w, 1, "SAME")

    live = compare(with_gradients(padded), normal((2, 5, 6, 16), (3, 3, 16 + more_channels, 16)))
    assert ("Pad" in live) == bool(more_channels)


def test_a_gradient_penalty_has_the_right_gradients():
    def slope(x, w):
        return with_gradients(lambda x, w: tf.tanh(tf.nn.conv2d(x, w / 9, 1, "SAME")))(x, w)[1] ** 2

    live = compare(with_gradients(slope), normal((2, 6, 7, 5), (3, 3, 5, 20)))
    assert convolutions(live) == {"ZooConvolve": 4, "ZooFilterGradient": 2}


def test_an_example_has_the_same_bits_in_any_batch():
    images, filters = normal((40, 9, 9, 134), (3, 3, 134, 20))
    function = compiled(lambda x: tf.nn.conv2d(x, filters, 1, "SAME"))
    traced = function.get_concrete_function(tf.TensorSpec([None, None, None, 134]))
    assert convolutions(live_ops(traced)) == {"ZooConvolve": 1}
    np.testing.assert_array_equal(traced(images)[17:18], traced(images[17:18]))
    assert traced(images[:0]).shape == (0, 9, 9, 20)


def test_same_padding_at_a_stride_keeps_the_standard_op_on_images_of_unknown_size():
    function = compiled(with_gradients(lambda x, w: tf.nn.conv2d(x, w, 2, "SAME")))
    shapes = [None, None, None, 16], [3, 3, 16, 16]
    live = live_ops(function.get_concrete_function(*map(tf.TensorSpec, shapes)))
    assert live["Conv2DBackpropFilter"] == 1 and "ZooFilterGradient" not in live


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ((3, 3, 32, 4), {"strides": 2}),
        ((3, 3, 32, 32), {"strides": (1, 2)}),
        ((3, 3, 32, 32), {"strides": 1, "dilations": 2}),
        ((3, 3, 16, 32), {"strides": 1}),  # in two groups
        ((1, 9, 32, 32), {"strides": 1}),  # wider than the images
    ],
)
def test_other_convolutions_keep_the_standard_op(kernel, options):
    function = compiled(with_gradients(lambda x, w: tf.nn.conv2d(x, w, padding="SAME", **options)))
    live = live_ops(function.get_concrete_function(*normal((2, 8, 8, 32), kernel)))
    assert not any(name.startswith("Zoo") for name in live)


@pytest.mark.parametrize(
    ("device", "is_replaced"), [("CPU:0", True), ("GPU:0", False), ("", False)]
)
def test_beside_a_gpu_only_ops_on_the_cpu_are_replaced(device, is_replaced, monkeypatch):
    devices = [tf.config.LogicalDevice(f"/device:{kind}:0", kind) for kind in ("CPU", "GPU")]
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda: devices)

    def convolve(x, w):
        with tf.device(device):
            return tf.nn.conv2d(x, w, 1, "SAME")

    traced = compiled(convolve).get_concrete_function(*normal((2, 8, 8, 4), (3, 3, 4, 4)))
    assert ("ZooConvolve" in live_ops(traced)) == is_replaced


def fused_norm(x, scale, offset, statistics=()):
    return tf.compat.v1.nn.fused_batch_norm(
        x, scale, offset, *statistics, epsilon=1e-3, is_training=not statistics
    )


def exact_norm(x, scale, offset, statistics=()):
    mean, variance = statistics or tf.nn.moments(x, [0, 1, 2])
    count = x.shape[:3].num_elements()
    y = tf.nn.batch_normalization(x, mean, variance, offset, scale, 1e-3)
    return y, mean, variance * count / max(count - 1, 1)


BLOCKS = {
    "alone": lambda norm, x, other: norm(x),
    "relu": lambda norm, x, other: tf.nn.relu(norm(x)),
    "residual": lambda norm, x, other: tf.nn.relu(other + norm(x)),
    "projection": lambda norm, x, other: tf.nn.relu(norm(x) + norm(other)),
    "two_readers": lambda norm, x, other: (y := tf.nn.relu(norm(x) + other)) * other + tf.sin(y),
    "around_relu": lambda norm, x, other: tf.nn.relu(y := norm(x)) + y,
    "broadcast": lambda norm, x, other: tf.nn.relu(norm(x) + other[:, :1]),
}


@pytest.mark.parametrize("block", BLOCKS)
@settings(max_examples=3)
@given(st.tuples(st.integers(2, 5), SIDES, SIDES, CHANNELS))
@example((8, 30, 31, 5))  # several tasks
def test_batch_norm_in_a_block_and_its_gradients(block, shape):
    def using(norm):
        def function(x, other, scale, offset):
            return BLOCKS[block](lambda each: norm(each, scale, offset)[0], x, other) + 0 * other

        return with_gradients(function)

    live = compare(using(fused_norm), normal(shape, shape, shape[3], shape[3]), using(exact_norm))
    assert not any(name.startswith("FusedBatchNorm") for name in live)
    assert ("ReluGrad" in live) == (block in ("around_relu", "broadcast"))


def test_the_statistics_are_right_beside_a_large_mean():
    x, scale, offset = normal((16, 20, 20, 3), 3, 3)

    def using(norm):
        return lambda *arguments: norm(*arguments)[1:]

    assert compare(using(fused_norm), [x + 1e4, scale, offset], using(exact_norm))["ZooMoments"]


def test_batch_norm_with_stored_statistics():
    def using(norm):
        return lambda x, a, b: [tf.nn.relu(norm(x, a, b, (b, a * a))[0] + x)]

    assert compare(using(fused_norm), normal((3, 5, 5, 7), 7, 7), using(exact_norm))["ZooNormalize"]


def test_shapes_that_do_not_fit_are_refused(ops):
    images, filters, line = normal((1, 5, 5, 4), (3, 3, 5, 2), 4)
    options = {"padding": [0] * 4, "shapes": [None]}
    with pytest.raises(tf.errors.InvalidArgumentError, match="the channels that the filters take"):
        ops.zoo_convolve(images, filters, **options)
    with pytest.raises(tf.errors.InvalidArgumentError, match="shape of the convolution's output"):
        ops.zoo_filter_gradient(images, images, **options)
    with pytest.raises(tf.errors.InvalidArgumentError, match="the channels that the filters take"):
        ops.zoo_convolve(images, filters[:, :, :4], turned=True, **options)
    with pytest.raises(tf.errors.InvalidArgumentError, match="no multiple of 16"):
        ops.zoo_filter_gradient(images, images, height=1, width=1, **options)
    with pytest.raises(tf.errors.InvalidArgumentError, match="a value for each of its channels"):
        ops.zoo_normalize(images, line, line, line, line[1:], [], [None], 0.1, False)
