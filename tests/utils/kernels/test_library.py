"""Building the kernels, doing without them, and what a run stores with them."""

import functools
import shutil
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

from official.utils import model_to_estimator
from official.utils.data import cache
from official.utils.kernels import library
from tests.helpers import finish, python

needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
load_again = library.load.__wrapped__


def train(folder):
    """Trains a Keras network of a user's own. Returns its Estimator, and its score."""
    keras.utils.set_random_seed(0)

    def build():
        first, second = (keras.layers.Conv2D(24, 3, activation="tanh") for _ in range(2))
        pool = keras.layers.GlobalAveragePooling2D()
        model = keras.Sequential([keras.Input((20, 20, 24)), first, second, pool])
        model.compile(keras.optimizers.SGD(1.0), "mse", jit_compile=False)
        return model

    images = np.random.default_rng(0).normal(size=(4, 20, 20, 24)).astype(np.float32)
    batch = tf.data.Dataset.from_tensors((images, images[:, 0, 0]))
    estimator = model_to_estimator(build, folder).train(lambda: batch.repeat(2))
    return estimator, estimator.evaluate(lambda: batch)["loss"]


@needs_compiler
def test_a_run_without_a_compiler_says_so_once_and_learns_the_same(tmp_path, monkeypatch, log):
    fast, fast_loss = train(tmp_path / "fast")
    export = fast.export_saved_model(str(tmp_path / "export"))
    assert b"Zoo" not in (tmp_path / export / "saved_model.pb").read_bytes()
    assert "slower" not in log.text
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(library, "load", functools.cache(load_again))
    plain, plain_loss = train(tmp_path / "plain")
    assert log.text.count("slower without the compiled kernels") == 1
    assert "no-such-compiler" in log.text
    ours, theirs = (each.networks["model"].get_weights()[0] for each in (fast, plain))
    assert 0 < np.abs(ours - theirs).max() < 1e-6
    assert fast_loss == pytest.approx(plain_loss, rel=1e-5)


@needs_compiler
@pytest.mark.parametrize("change", ["tensorflow", "processor", "source"])
def test_a_build_for_something_else_is_not_loaded(change, tmp_path, monkeypatch, log):
    def refuse(*_):
        raise RuntimeError("it would be built anew")

    ops = library.load()
    monkeypatch.setattr(library, "_build", refuse)
    monkeypatch.setattr(tf, "load_op_library", lambda path: ops)
    assert load_again()
    if change == "tensorflow":
        monkeypatch.setattr(tf.version, "VERSION", "9.9")
    elif change == "processor":
        run = library._run
        monkeypatch.setattr(library, "_run", lambda *words: run(*words, "-D__NEW_INSTRUCTIONS__"))
    else:
        monkeypatch.setattr(library, "FOLDER", shutil.copytree(library.FOLDER, tmp_path / "copy"))
        with (library.FOLDER / "kernels.h").open("a") as header:
            header.write("\n")
    assert load_again() is None and "built anew" in log.text


@needs_compiler
@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("zoo_convolve", "turned", None),
        ("zoo_convolve", "turned", True),
        ("zoo_filter_gradient", "stride", 1),
        ("zoo_filter_gradient", "stride", 2),
    ],
)
def test_kernels_that_give_wrong_results_are_not_used(name, option, value, monkeypatch, log):
    def wrong(*inputs, **options):
        result = getattr(ops, name)(*inputs, **options)
        return result[:, ::-1] if options.get(option) == value else result

    ops = library.load()
    faulty = SimpleNamespace(**vars(ops) | {name: wrong})
    monkeypatch.setattr(tf, "load_op_library", lambda path: faulty)
    assert load_again() is None and "wrong results" in log.text


@needs_compiler
@pytest.mark.slow
def test_two_processes_share_one_build_which_replaces_a_damaged_one(tmp_path, monkeypatch):
    assert library.load()
    built = list(cache.folder().glob("kernels-*"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache.folder().mkdir()
    for path in built:
        (cache.folder() / path.name).write_bytes(path.read_bytes()[:100_000])
    program = (
        "import logging; from official.utils.kernels import library\n"
        "logging.getLogger('official').setLevel('INFO'); logging.basicConfig()\n"
        "assert library.load()"
    )
    logs = [finish(each)[1] for each in [python("-c", program) for _ in range(2)]]
    assert sum("Compiling the CPU kernels" in each for each in logs) == 1
    left = {
        each.name for each in cache.folder().iterdir() if each.suffix not in (".built", ".lock")
    }
    assert left == {each.name for each in built if each.suffix == ".so"}
