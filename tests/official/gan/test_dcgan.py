"""Whole runs of a narrow DCGAN, scored by a classifier's run."""

import shutil
from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from official.gan import dcgan_main, inputs, quality
from official.mnist import mnist_main
from official.utils import Estimator, InputError
from official.utils.commands import predict, run_exports
from tests.helpers import write_mnist


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("gan")
    write_mnist(root / "data")
    common = {"data_dir": root / "data", "batch_size": 8, "hooks": ()}
    mnist_main.recipe.run(common | {"model_dir": root / "cnn", "train_steps": 1})
    return root


def run(root, name, **overrides):
    settings = {"data_dir": root / "data", "feature_model": root / "cnn", "model_dir": root / name}
    settings |= {"width": 2, "noise_dim": 5, "batch_size": 8, "eval_samples": 21, "hooks": ()}
    settings |= {"train_steps": 4, "train_steps_per_eval": 2, "ema_decay": 0.9}
    settings |= {"loss": "wasserstein_gp", "spectral_norm": True, "discriminator_steps": 3}
    return dcgan_main.recipe.run(settings | overrides)


@pytest.fixture(scope="module")
def unbroken(root):
    return run(root, "unbroken")


def test_each_evaluation_scores_and_draws(root, unbroken):
    assert [each["eval_examples"] for each in unbroken["evaluations"]] == [21, 21]
    distances = [each["frechet_distance"] for each in unbroken["evaluations"]]
    assert unbroken["best"]["frechet_distance"] == min(distances) > 0
    grids = sorted((root / "unbroken/generated_images").iterdir())
    assert [each.name for each in grids] == ["gen_00002.png", "gen_00004.png"]
    drawn = [
        (event.step, value.tag)
        for path in sorted((root / "unbroken/eval/pictures").iterdir())
        for record in tf.data.TFRecordDataset(str(path))
        for event in [tf.compat.v1.Event.FromString(record.numpy())]
        for value in event.summary.value
    ]
    assert sorted(drawn) == [(2, "generated_images/gen"), (4, "generated_images/gen")]

    model = tf.saved_model.load(unbroken["export"]["path"])
    noise = inputs.fixed_noise(10, 5)[9:]  # alone here, and one of 80 in the grid
    image = model.signatures["predict"](input_tensor=tf.constant(noise))["generated_images"]
    grid = np.asarray(Image.open(grids[-1]))
    assert (image.dtype, grid.shape) == (tf.uint8, (280, 224))
    np.testing.assert_allclose(grid[28:56, 28:56].astype(int), image[0, ..., 0], atol=1)


@pytest.mark.slow
def test_it_resumes_exactly_and_a_threshold_works_downward(root, unbroken, log):
    for path in shutil.copytree(root / "unbroken", root / "halves").glob("*/ckpt-4.*"):
        path.unlink()
    first, last = (each["frechet_distance"] for each in unbroken["evaluations"])
    assert last < first
    resumed = run(root, "halves", stop_threshold=(first + last) / 2, train_steps=6)
    assert (resumed["stop_reason"], resumed["global_step"]) == ("threshold", 4)
    assert resumed["weights_sha256"] == unbroken["weights_sha256"]
    assert resumed["evaluations"] == unbroken["evaluations"]
    assert "21 samples against 13 real images, in the 1024 features of the classifier" in log.text


def test_predict_writes_samples_that_depend_on_their_seed_alone(root, unbroken, tmp_path):
    predict.main([str(root / "unbroken")])
    predict.main(
        [str(root / "unbroken"), "--seed=3", "--num_samples=1", f"--output_dir={tmp_path}"]
    )
    many = [np.asarray(Image.open(each)) for each in sorted((root / "unbroken/samples").iterdir())]
    assert len(many) == 16 and (many[3] != many[4]).any()
    np.testing.assert_allclose(
        Image.open(tmp_path / "sample_00003.png"), many[3].astype(int), atol=1
    )
    with pytest.raises(InputError, match="generates no samples"):
        predict.main([str(root / "cnn")])
    with pytest.raises(InputError, match="--seed is for samples"):
        predict.main([str(root / "cnn"), "a.png", "--seed=1"])


def test_an_estimator_gets_the_commands_scores(root, unbroken):
    params = dcgan_main.DcganSettings.from_run(root / "unbroken", feature_model=root / "cnn")
    estimator = Estimator(dcgan_main.model_fn, params=params)
    scores = estimator.evaluate(partial(dcgan_main.input_fn, False))
    assert scores == pytest.approx(unbroken["evaluations"][-1])
    assert "frechet_distance" in scores


def test_a_run_of_another_recipe_is_refused_as_initial_weights(root):
    with pytest.raises(InputError, match="cnn was written by official.mnist.mnist_main"):
        run(root, "never", pmcp=root / "cnn")


def test_the_features_are_the_last_layers_input(root):
    images = np.random.default_rng(0).integers(256, size=(3, 28, 28, 1), dtype=np.uint8)
    features, classes = quality.load_extractor(str(root / "cnn"), 1)(images)
    stored = tf.train.load_checkpoint(str(root / "cnn/checkpoints/ckpt-1"))
    kernel, bias = (stored.get_tensor(f"networks/mnist/cnn/dense/{n}") for n in ("kernel", "bias"))
    served = run_exports.load(str(root / "cnn"))
    expected = served.signatures["predict"](input_tensor=images)
    np.testing.assert_allclose(
        tf.nn.softmax(features @ kernel + bias), expected["probabilities"], rtol=1e-4
    )
    np.testing.assert_array_equal(classes, expected["classes"])


def test_a_feature_model_that_cannot_judge_is_refused_before_training(root, unbroken):
    for folder, message in (("data", "not a run folder"), ("unbroken", "written by .*dcgan")):
        with pytest.raises(InputError, match=f"feature_model: .*{message}"):
            run(root, "never", feature_model=root / folder)
    with pytest.raises(InputError, match="takes grey images"):
        quality.load_extractor(str(root / "cnn"), 3)
    assert not (root / "never").exists()
