"""oneDNN is on only where the user's own code cannot meet its faults, and crashes no activation."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf

from official import _internals as internals
from official.models.batch_norm import FusedBatchNorm
from official.utils import Estimator, EstimatorSpec, model
from official.utils.training.step import step_runner
from tests import toy
from tests.helpers import ROOT, finish, python

ACTIVATIONS = {
    name: function
    for name, function in vars(keras.activations).items()
    if callable(function) and name not in ("get", "serialize", "deserialize")
} | {"threshold": lambda x: keras.activations.threshold(x, 0.1, 0.0)}


class Branches(keras.Layer):
    """Each activation after a convolution and batch norm, and after a convolution and a sum."""

    def __init__(self, names):
        super().__init__()
        self.names, self.norm = names, FusedBatchNorm()
        self.plain, self.biased = (keras.layers.Conv2D(4, 1, use_bias=b) for b in (False, True))

    def call(self, images):
        found = []
        for number, name in enumerate(self.names):
            own = images + number / 100  # or all would share one convolution, and none be fused
            sources = (self.norm(self.plain(own), training=False), self.biased(own) + images)
            found += [ACTIVATIONS[name](each) for each in sources]
        return tf.reduce_mean(tf.concat(found, -1), [1, 2])


@pytest.mark.slow
@pytest.mark.parametrize(
    "names", [["tanh", "mish"], pytest.param([*ACTIVATIONS], marks=pytest.mark.exhaustive)], ids=len
)
def test_no_activation_crashes_training_evaluation_or_the_export(tmp_path, names):
    images = np.random.default_rng(0).normal(size=(2, 3, 3, 4)).astype(np.float32)

    def networks(params):
        (network := Branches(names))(images)
        return {"net": network}

    @model(networks, lambda params: {"net": keras.optimizers.SGD(0.1)})
    def model_fn(features, labels, mode, params, networks):
        outputs = networks["net"](features)
        return EstimatorSpec(mode, {"outputs": outputs}, {"net": outputs})

    def input_fn():
        return tf.data.Dataset.from_tensors(images)

    assert not any(tf.config.optimizer.get_experimental_options().values())
    estimator = Estimator(model_fn, tmp_path)
    network = estimator.networks["net"]
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(network(images))
    stepped = network.plain.kernel - 0.1 * tape.gradient(loss, network.plain.kernel)
    np.testing.assert_allclose(
        estimator.train(input_fn).networks["net"].plain.kernel, stepped, 0, 1e-6
    )
    expected = network(images).numpy()
    assert estimator.evaluate(input_fn)["loss"] == pytest.approx(expected.mean(), abs=1e-5)
    export = tf.saved_model.load(estimator.export_saved_model(tmp_path / "export"))
    np.testing.assert_allclose(export.predict(images)["outputs"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "is_on"),
    [
        (["-m", "official", "report", "--help"], True),
        (["-mofficial._arguments"], True),
        ([ROOT / "official/__main__.py", "--help"], True),
        (["-m", "official", "legacy", "--help"], False),
        (["-m", "official_mine"], False),
        (["-c", "import official"], False),
    ],
    ids=["command", "module", "script", "legacy", "user's module", "import"],
)
def test_only_our_own_programs_turn_onednn_on(tmp_path, arguments, is_on):
    """It reads the variable, since TensorFlow turns oneDNN on by itself on some processors."""
    show = "import atexit, os; atexit.register(lambda: print(os.getenv('TF_ENABLE_ONEDNN_OPTS')))"
    (tmp_path / "sitecustomize.py").write_text(show)
    (tmp_path / "official_mine.py").write_text("import official")
    out, _ = finish(python(*arguments, env={"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}))
    assert out.split()[-1] == ("1" if is_on else "None")


IMPORT_EVERYTHING = """
import importlib, os, random, sys
before = dict(os.environ)
import official
print(*sorted(os.environ.keys() - before.keys()))
import keras, numpy as np, tensorflow as tf

def state():
    modules = [m for name, m in sys.modules.items() if name.startswith(("keras", "tensorflow"))]
    found = {(m.__name__, k): v for m in modules for k, v in vars(m).items() if callable(v)}
    classes = {k: v for k, v in found.items() if isinstance(v, type)}
    found |= {(*k, n): v for k, c in classes.items() for n, v in vars(c).items() if callable(v)}
    values = [random.getstate(), np.random.get_state()[1].tolist(), dict(os.environ)]
    values += [keras.config.dtype_policy().name, keras.config.image_data_format()]
    values += [tf.config.optimizer.get_experimental_options(), tf.executing_eagerly()]
    return found, [*values, tf.config.experimental.tensor_float_32_execution_enabled()]

functions, values = state()
from official.utils.commands import catalog
for name in catalog.RECIPES:
    importlib.import_module(name)
now, later = state()
assert not [name for name, each in functions.items() if now[name] is not each]
assert later == values
tf.config.threading.set_intra_op_parallelism_threads(3)  # which fails once an op has run
"""


@pytest.mark.exhaustive
def test_importing_patches_seeds_and_starts_nothing():
    harmless = "TF_CPP_MIN_LOG_LEVEL TF_FORCE_GPU_ALLOW_GROWTH TF_MKL_OPTIMIZE_PRIMITIVE_MEMUSE\n"
    assert finish(python("-c", IMPORT_EVERYTHING))[0] == harmless


def test_a_program_without_onednn_is_told_once_how_to_be_faster(tmp_path, log, monkeypatch):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS")
    monkeypatch.setattr(internals, "is_onednn_on", lambda: False)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    step_runner._suggest_onednn.cache_clear()
    for name in "ab":
        toy.estimator(tmp_path / name).train(toy.train_input, steps=1)
    assert log.text.count("TF_ENABLE_ONEDNN_OPTS=1") == 1
