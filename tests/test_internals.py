"""Each test fails if a private name of TensorFlow or Keras is renamed, or no longer has its effect.

A test is named after the function, class or method of official/_internals.py that it covers.
"""

import inspect
import os
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

from official import _internals as internals


def two_replicas(**options):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], **options)
    internals.give_own_collective_keys(strategy)
    return strategy


def traced_sum(strategy, size=1):
    """A graph function in which the replicas add up a vector of ones."""

    def add_up():
        return tf.distribute.get_replica_context().all_reduce("SUM", tf.ones([size]))

    def run():
        return strategy.experimental_local_results(strategy.run(add_up))[0]

    return tf.function(run, autograph=False).get_concrete_function()


def collective_inputs(function, position):
    """One input of each all-reduce: 2 is the key of its group, and 3 the key of the op itself."""
    ops = [op for op in function.graph.get_operations() if op.type == "CollectiveReduceV2"]
    assert ops
    return [op.inputs[position] for op in ops]


def test_give_own_collective_keys():
    def group_keys(function):
        return {int(tf.get_static_value(key)) for key in collective_inputs(function, 2)}

    first, second = two_replicas(), two_replicas()
    with internals.constant_collective_keys():
        short, long = traced_sum(first, 1), traced_sum(second, 3)
    assert group_keys(short).isdisjoint(group_keys(long))  # or running both would abort
    assert (short().numpy().tolist(), long().numpy().tolist()) == ([2], [2, 2, 2])
    internals.give_own_collective_keys(first)
    with internals.constant_collective_keys():
        assert group_keys(traced_sum(first)) == group_keys(short)


def test_reduction_of():
    chosen = tf.distribute.ReductionToOneDevice()
    assert internals.reduction_of(two_replicas(cross_device_ops=chosen)) is chosen
    assert isinstance(internals.reduction_of(two_replicas()), tf.distribute.CrossDeviceOps)
    assert internals.reduction_of(tf.distribute.get_strategy()) is None


def test_set_cluster_timeouts(monkeypatch):
    monkeypatch.setattr(
        context := internals.context.context(), "_coordination_service_config", None
    )
    jobs = {"worker": ["b:1", "c:1"], "chief": ["a:1"]}
    internals.set_cluster_timeouts(tf.train.ClusterSpec(jobs), 2)
    config = context.coordination_service
    assert (config.cluster_register_timeout_in_ms, config.heartbeat_timeout_in_ms) == (2000, 2000)
    assert config.service_leader == "/job:chief/task:0"
    assert [job.num_tasks for job in config.coordinated_job_list] == [1, 2]


def test_constant_collective_keys():
    def kinds_of_key():
        return {key.op.type for key in collective_inputs(traced_sum(strategy), 3)}

    strategy = two_replicas()
    with internals.constant_collective_keys():
        assert kinds_of_key() == {"Const"}
    assert kinds_of_key() == {"Placeholder"}


@pytest.mark.parametrize("rank", [2, 3])
def test_replacing_filter_gradients(rank):
    def gradient():
        kernel, layout = tf.ones([1] * (rank + 2)), {2: "NHWC", 3: "NDHWC"}[rank]
        with tf.GradientTape() as tape:
            tape.watch(kernel)
            outputs = tf.nn.convolution(3 * tf.ones_like(kernel), kernel, data_format=layout)
        return tape.gradient(outputs, kernel).numpy().item()

    with internals.replacing_filter_gradients(lambda plain, *args, **kw: -plain(*args, **kw)):
        assert gradient() == -3
    assert gradient() == 3


@pytest.mark.parametrize("scales_loss", [False, True])
def test_gradients_already_summed(scales_loss):
    strategy = two_replicas(cross_device_ops=tf.distribute.ReductionToOneDevice())
    with strategy.scope():
        weight, optimizer = keras.Variable(0.0), keras.optimizers.SGD(1.0)
        if scales_loss:
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=1.0)
        optimizer.build([weight])

    def fall_in_a_step():
        before = float(weight.numpy())
        strategy.run(lambda: optimizer.apply([tf.constant(1.0)], [weight]))
        return before - float(weight.numpy())

    with internals.gradients_already_summed([optimizer]):
        assert fall_in_a_step() == 1
    assert fall_in_a_step() == 2


def test_changing_device_datasets():
    strategy = two_replicas()
    batches = strategy.distribute_datasets_from_function(
        lambda context: tf.data.Dataset.range(8).batch(1)
    )

    def first_of_each_replica(iterator):
        return [int(each[0]) for each in strategy.experimental_local_results(next(iterator))]

    with internals.changing_device_datasets(lambda dataset: dataset.skip(1)):
        changed = iter(batches)
    assert first_of_each_replica(changed) == [2, 3]
    assert first_of_each_replica(iter(batches)) == [0, 1]


def test_reroute():
    @tf.function(autograph=False)
    def function(x):
        old = x + 1
        product = old * old
        internals.reroute(old, x + 2)
        return product

    assert function(tf.constant(1.0)) == 9


def test_inner_layers():
    class Holder(keras.Layer):
        def __init__(self, *held):
            super().__init__()
            self.held = list(held)

    leaf, beside = keras.layers.ReLU(), keras.layers.ReLU()
    middle = Holder(leaf)
    outer = Holder(middle, beside)
    assert internals.inner_layers(outer, recursive=False) == [middle, beside]
    assert set(internals.inner_layers(outer, recursive=True)) == {middle, leaf, beside}


class Descent(internals.Optimizer):
    def update_step(self, gradient, variable, learning_rate):
        self.assign_sub(variable, learning_rate * gradient)


def step_of(optimizer):
    """How far two weights fall in one step whose gradients are 3 and 4."""
    weights = [keras.Variable(0.0), keras.Variable(0.0)]
    optimizer.apply([tf.constant(3.0), tf.constant(4.0)], weights)
    return [-float(each.numpy()) for each in weights]


def test_optimizer_without_overrides_steps_and_clips_as_keras_does():
    assert step_of(Descent(1.0)) == [3, 4]
    assert step_of(Descent(1.0, clipvalue=3.5)) == [3, 3.5]
    assert step_of(Descent(1.0, global_clipnorm=1.0)) == pytest.approx([0.6, 0.8])


def test_optimizer_index_of():
    weights, optimizer = [keras.Variable(0.0) for _ in range(3)], Descent(1.0)
    optimizer.build(weights)
    assert [optimizer.index_of(each) for each in reversed(weights)] == [2, 1, 0]
    assert optimizer.index_of(weights[1].value) == 1  # which is what update_step receives


def test_optimizer_clip_by_global_norm():
    class Doubling(Descent):
        def clip_by_global_norm(self, gradients):
            return [2 * each for each in super().clip_by_global_norm(gradients)]

    assert step_of(Doubling(1.0, global_clipnorm=1.0)) == pytest.approx([1.2, 1.6])
    assert step_of(Doubling(1.0)) == [3, 4]


def test_optimizer_rate_of_step():
    rates = []

    class Halving(Descent):
        def rate_of_step(self, learning_rate):
            rates.append(float(learning_rate))
            return learning_rate / 2

    assert step_of(Halving(1.0)) == [1.5, 2]
    assert rates == [1]


@pytest.mark.parametrize("jit_compile", [False, True])
def test_is_tracing_for_xla(jit_compile):
    def answer():
        return tf.constant(internals.is_tracing_for_xla())

    assert bool(tf.function(answer, jit_compile=jit_compile, autograph=False)()) == jit_compile


def test_op_seeds_kept():
    def order():
        return list(tf.data.Dataset.range(20).shuffle(20).as_numpy_iterator())

    tf.random.set_seed(1)
    try:
        with internals.op_seeds_kept():
            inside = order()
        assert order() == inside
        assert order() != inside
    finally:
        tf.random.set_seed(None)


def test_registered_kernels():
    kernels = internals.registered_kernels("MatMul")
    assert {each.op for each in kernels} == {"MatMul"}
    on_cpu = [each for each in kernels if each.device_type == "CPU"]
    types = {
        t for each in on_cpu for rule in each.constraint for t in rule.allowed_values.list.type
    }
    assert tf.float32.as_datatype_enum in types


def test_graph_of_function():
    inner = tf.function(lambda x: tf.sin(x), autograph=False)
    outer = tf.function(lambda x: inner(x), autograph=False)
    caller = outer.get_concrete_function(tf.TensorSpec([])).graph
    (call,) = (op for op in caller.get_operations() if op.type.endswith("PartitionedCall"))
    graph = internals.graph_of_function(caller, call.get_attr("f").name)
    assert "Sin" in [op.type for op in graph.get_operations()]
    assert (len(graph.inputs), len(graph.outputs)) == (1, 1)


def test_parse_profile(tmp_path):
    with tf.profiler.experimental.Profile(str(tmp_path)), tf.profiler.experimental.Trace("marked"):
        tf.sin(np.ones(4))
    (path,) = tmp_path.rglob("*.xplane.pb")
    assert "marked" in {
        plane.event_metadata[event.metadata_id].name
        for plane in internals.parse_profile(path.read_bytes()).planes
        for line in plane.lines
        for event in line.events
    }


def test_inner_optimizers():
    first, second = keras.optimizers.SGD(), keras.optimizers.Adam()
    both = keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(second, {"a": first}))
    assert internals.inner_optimizers(keras.optimizers.LossScaleOptimizer(both)) == [first, second]
    assert internals.inner_optimizers(first) == [first]


def test_own_losses_and_make_losses_thread_local():
    layer = keras.layers.ActivityRegularization(l1=1.0)
    internals.make_losses_thread_local(layer)
    layer(tf.constant([[2.0]]))
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(lambda: (layer(tf.constant([[5.0]])), layer.losses)[1]).result()
    assert (internals.own_losses(layer), other) == ([2], [5])


def test_make_losses_thread_local_leaves_a_model_that_saves(tmp_path):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    internals.make_losses_thread_local(model.layers[0])
    model.save(tmp_path / "model.keras")
    assert len(keras.saving.load_model(tmp_path / "model.keras").weights) == 2


def test_keras_mask_of():
    masked = keras.layers.Masking()(tf.constant([[[1.0], [0.0]]]))
    assert internals.keras_mask_of(masked).numpy().tolist() == [[True, False]]


def test_attach_keras_mask():
    internals.attach_keras_mask(
        steps := tf.constant([[[1.0], [5.0]]]), tf.constant([[True, False]])
    )
    assert keras.layers.GlobalAveragePooling1D()(steps).numpy().tolist() == [[1]]


def test_names_of_loss_trackers():
    inputs = keras.Input((1,))
    model = keras.Model(inputs, {name: keras.layers.Dense(1)(inputs) for name in "ab"})
    model.compile(loss="mse")
    outputs = model(tf.ones([1, 1]))
    model.compute_loss(None, outputs, outputs)
    assert internals.names_of_loss_trackers(model) == ["loss", "a_loss", "b_loss"]


def test_keras_reductions_recorded_gives_a_loss_that_replicas_do_not_divide():
    def loss():
        return keras.losses.MeanAbsoluteError()(tf.zeros([2, 1]), tf.ones([2, 1]))

    strategy = two_replicas()
    with internals.keras_reductions_recorded():
        inside = strategy.experimental_local_results(strategy.run(loss))
    assert (inside[0], strategy.experimental_local_results(strategy.run(loss))[0]) == (1, 0.5)


def test_kerasreduction_is_what_keras_reduction_behind_gives():
    @tf.function(autograph=False)
    def parts():
        loss = keras.losses.MeanAbsoluteError("mean_with_sample_weight")
        with internals.keras_reductions_recorded():
            scalar = loss(tf.zeros([2, 1]), tf.constant([[1.0], [5.0]]), tf.constant([2.0, 3.0]))
        return internals.keras_reduction_behind(scalar)

    assert [each.numpy().tolist() for each in parts()] == [[2, 15], [2, 3], False]


def test_keras_reduction_behind_any_other_tensor_is_none():
    assert internals.keras_reduction_behind(tf.constant(1.0)) is None


def test_clear_kernel_cache_lets_a_function_and_a_dataset_go_on():
    double, numbers = tf.function(lambda x: 2 * x), iter(tf.data.Dataset.range(1, 3))
    assert double(next(numbers)) == 2
    internals.clear_kernel_cache()
    assert double(next(numbers)) == 4


def test_every_public_name_has_its_test():
    def names_in(scope):
        for name, value in vars(scope).items():
            if name[0] != "_" and getattr(value, "__module__", None) == internals.__name__:
                yield name.lower()
                if inspect.isclass(value):
                    yield from (f"{name.lower()}_{method}" for method in names_in(value))

    names = list(names_in(internals))
    assert {"inner_layers", "constant_collective_keys", "optimizer_index_of"} <= set(names)
    untested = [
        name for name in names if not any(f"{t}_".startswith(f"test_{name}_") for t in globals())
    ]
    assert not untested


def test_parameters_of():
    (layer := keras.layers.BatchNormalization()).build((None, 2))
    layer.trainable = False
    assert [each.name for each in internals.parameters_of(layer)] == ["gamma", "beta"]


def test_default_seed_generator():
    with internals.default_seed_generator(generator := keras.random.SeedGenerator(3)):
        drawn = keras.random.normal([2])
    state = generator.state.numpy().tolist()
    assert np.array_equal(drawn, keras.random.normal([2], seed=3))
    keras.random.normal([2])
    assert generator.state.numpy().tolist() == state != [3, 0]


def test_lazysummarywriter_flush(tmp_path):
    writer = internals.LazySummaryWriter(lambda: tf.summary.create_file_writer(str(tmp_path), 0))
    with writer.as_default(0):
        assert not list(tmp_path.iterdir())
        assert tf.summary.scalar("x", 1.0)
    assert b"scalars" in next(tmp_path.iterdir()).read_bytes()


def test_replacing_first_inputs():
    @tf.function(autograph=False)
    def value_and_slope(x):
        def doubled(op):
            return 2 * op.inputs[0] if op.type == "Square" else None

        with internals.replacing_first_inputs(doubled), tf.GradientTape() as tape:
            tape.watch(x)
            square = tf.square(x)
            with tf.init_scope():
                assert tf.square(3) == 9  # an eager op is left alone
        return tf.stack([square, tape.gradient(square, x), tf.square(x)])

    assert value_and_slope(tf.constant(3.0)).numpy().tolist() == [36, 24, 9]


def test_is_onednn_on():
    assert internals.is_onednn_on() == (os.environ["TF_ENABLE_ONEDNN_OPTS"] == "1")
