"""The networks, the losses, the score and the readers, each alone."""

import keras
import numpy as np
import pytest
import scipy.linalg
import tensorflow as tf
from PIL import Image

from official.gan import dcgan_main, inputs, losses, quality, real_images
from official.gan.dcgan_main import DcganSettings
from official.models.dcgan import SpectralNorm
from official.utils import InputContext, InputError
from tests.helpers import write_cifar
from tests.images import picture

REAL, GENERATED = np.float32([2, -0.5]), np.float32([0.5, -3])
D_REAL, D_GENERATED = 1 / (1 + np.exp(-REAL)), 1 / (1 + np.exp(-GENERATED))
LOGISTIC = -np.log(D_REAL) - np.log(1 - D_GENERATED)


@pytest.mark.parametrize(
    ("name", "generator", "discriminator"),
    [
        ("minimax", np.log(1 - D_GENERATED), LOGISTIC),
        ("non_saturating", -np.log(D_GENERATED), LOGISTIC),
        ("hinge", [-0.5, 3], [1.5, 1.5]),
        ("wasserstein_gp", [-0.5, 3], [-1.5, -2.5]),
    ],
)
def test_the_losses_are_the_papers(name, generator, discriminator):
    found = losses.BY_NAME[name](tf.constant(REAL), tf.constant(GENERATED))
    np.testing.assert_allclose(found, [generator, discriminator], rtol=1e-5)


@pytest.mark.parametrize("name", ["minimax", "non_saturating"])
def test_only_real_labels_are_smoothed_and_as_tensorflow_does_it(name):
    entropy = tf.compat.v1.losses.sigmoid_cross_entropy
    of_real = entropy(np.ones(2), REAL, label_smoothing=0.25, reduction="none")
    found = losses.BY_NAME[name](REAL, GENERATED, 0.25)
    np.testing.assert_allclose(found.discriminator, of_real - np.log(1 - D_GENERATED), rtol=1e-5)
    np.testing.assert_array_equal(found.generator, losses.BY_NAME[name](REAL, GENERATED).generator)


def test_the_upstream_recipe_is_minimax_with_smoothing():
    features = {"random_noise": tf.constant(GENERATED), "real_images": tf.constant(REAL)}
    networks = {name: keras.layers.Identity() for name in ("generator", "discriminator")}
    for params, expected in (
        ({}, losses.non_saturating(REAL, GENERATED)),
        ({"recipe": "upstream"}, losses.minimax(REAL, GENERATED, 0.25)),
    ):
        spec = dcgan_main.dcgan_model_fn(features, None, "train", params, networks)
        np.testing.assert_allclose([spec.terms(name)[0] for name in networks], expected)
    with pytest.raises(InputError, match="label_smoothing would have no effect"):
        DcganSettings(loss="hinge", label_smoothing=0.1)


def test_the_penalty_is_taken_at_the_blend_and_trains_the_discriminator():
    scale, real = tf.Variable(1.0), tf.constant([[3.0, 4.0], [3.0, 4.0]])
    with tf.GradientTape() as tape:  # the gradient of |x|^2 / 2 is x
        penalty = losses.gradient_penalty(
            lambda x: scale * tf.reduce_sum(x**2, 1) / 2, real, 0 * real, tf.constant([1.0, 0.4])
        )
    np.testing.assert_allclose(penalty, [16, 1], rtol=1e-5)
    assert float(tape.gradient(penalty, scale)) == pytest.approx(2 * 4 * 5 + 2 * 1 * 2)


def test_spectral_norm_gives_a_gain_of_one_and_learns_only_in_training():
    layer = SpectralNorm(keras.layers.Dense(3, use_bias=False))
    layer.build((None, 3))
    layer.layer.kernel.assign(np.diag([8.0, 2.0, 1.0]))
    for _ in range(10):
        layer(tf.eye(3), training=True)
    before = layer.direction.numpy()
    with tf.GradientTape() as tape:
        outputs = layer(tf.eye(3))
    np.testing.assert_allclose(outputs, np.diag([1, 0.25, 0.125]), atol=1e-5)
    np.testing.assert_array_equal(layer.direction.numpy(), before)
    slope = tape.gradient(outputs, layer.layer.kernel)  # of (8 + 2 + 1) / 8, by the 8
    assert float(slope[0, 0]) == pytest.approx(-3 / 64, abs=1e-4)


@pytest.mark.parametrize(
    ("params", "generator", "discriminator"),
    [
        (
            {},
            [(64, 1024), (1024, 6272), (4, 4, 64, 128), (4, 4, 1, 64)],
            [(4, 4, 1, 64), (4, 4, 64, 128), (6272, 1024), (1024, 1)],
        ),
        (
            {"dataset": "cifar", "noise_dim": 7},
            [(7, 4096), (5, 5, 128, 256), (4, 4, 64, 128), (4, 4, 3, 64)],
            [(5, 5, 3, 64), (5, 5, 64, 128), (5, 5, 128, 256), (4096, 1)],
        ),
    ],
)
def test_the_layers_are_upstreams(params, generator, discriminator):
    networks = dcgan_main.dcgan_model_fn.networks_fn(params).values()
    found = [[tuple(w.shape) for w in each.weights if w.name == "kernel"] for each in networks]
    assert found == [generator, discriminator]


def test_the_options_reach_the_networks_the_optimizers_and_the_loss():
    params = {"dataset": "folder", "image_size": 8, "width": 2, "loss": "wasserstein_gp"}
    params |= {"spectral_norm": True, "discriminator_steps": 5, "dtype": "bf16"}
    params |= {"learning_rate": 0.5, "beta_1": 0.0, "beta_2": 0.9}
    images = np.zeros((2, 8, 8, 3), np.uint8)
    features = next(iter(inputs.evaluation(images, DcganSettings(**params, eval_samples=2))))
    spec = dcgan_main.dcgan_model_fn(features, None, "train", params)
    names = [each.name for each in spec.networks["discriminator"].weights]
    assert (names.count("direction"), names.count("gamma")) == (2, 0)
    adam = spec.optimizers["generator"].optimizer
    assert (spec.optimizers["generator"].steps, adam.beta_1, adam.beta_2) == (5, 0, 0.9)
    assert float(adam.learning_rate) == 0.5

    def penalty(**changes):
        spec2 = dcgan_main.dcgan_model_fn(features, None, "eval", params | changes, spec.networks)
        return spec2.losses and spec2.terms("discriminator")[1].numpy()

    np.testing.assert_allclose(penalty(gradient_penalty_weight=1) * 10, penalty(), rtol=1e-5)
    assert penalty().min() > 0 and penalty(eval_loss=False) == {}


def test_the_frechet_distance_equals_the_formula(log):
    random = np.random.default_rng(0)
    a, b = random.normal(size=(300, 6)), 1 + random.normal(size=(200, 6)) @ random.random((6, 6))
    one, two = np.cov(a.T), np.cov(b.T)
    expected = np.sum((a.mean(0) - b.mean(0)) ** 2)
    expected += np.trace(one + two - 2 * scipy.linalg.sqrtm(one @ two).real)
    assert quality.frechet_distance(a, b) == pytest.approx(expected)
    assert not log.text
    few = random.normal(size=(10, 64))
    assert quality.frechet_distance(few, few) == pytest.approx(0, abs=1e-9)
    assert quality.frechet_distance(few, few + 1) == pytest.approx(64)
    assert "10 samples are too few for 64 features" in log.text


def test_coverage_counts_the_classes_that_the_samples_reach(log):
    extractor = quality.Extractor("a ruler", lambda x: (x[:, None], x))
    judge = quality.Judge(extractor, np.arange(400) % 4)
    scores = judge({"generated_images": np.repeat([0, 1, 2, 3], [70, 15, 10, 5])}, None, None)
    assert (scores["class_coverage"], scores["rarest_class_share"]) == (0.75, 0.05)
    assert "100 samples against 400 real images, in the 1 features of a ruler" in log.text
    assert "fid" not in scores and "FID" not in log.text


def test_only_inception_gives_a_fid(monkeypatch, log):
    def small(weights):
        images = keras.Input((5, 5, 3))
        return keras.Model(images, keras.layers.Dense(4)(keras.layers.GlobalAvgPool2D()(images)))

    monkeypatch.setattr(keras.applications, "InceptionV3", small)
    black = np.zeros((9, 28, 28, 1), np.uint8)
    judge = quality.Judge(quality.load_extractor("inception_v3", 1), black)
    assert judge({"generated_images": black + 255}, None, None)["fid"] == pytest.approx(3 * 2**2)
    assert "FID 12.00, of 9 samples" in log.text
    monkeypatch.setattr(keras.applications, "InceptionV3", lambda weights: 1 / 0)
    with pytest.raises(InputError, match="InceptionV3 cannot be downloaded"):
        quality.load_extractor("inception_v3", 1)


def test_a_global_batch_is_the_same_on_two_workers_and_after_a_restart():
    images, settings = np.arange(6, dtype=np.uint8)[:, None], DcganSettings(batch_size=4)

    def second_batch(*context):
        batches = inputs.training(images, settings, InputContext(0, *context))
        return next(iter(batches.skip(1 - context[0])))

    whole, halves = second_batch(0), [second_batch(1, index, 2) for index in range(2)]
    for name, value in whole.items():
        np.testing.assert_array_equal(value, np.concatenate([each[name] for each in halves]))
    first = next(iter(inputs.training(images, settings)))
    assert len(np.unique([first["random_noise"], whole["random_noise"]])) == 2 * 4 * 64


def write_records(path, key, images):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for image in images:
            example = tf.train.Example()
            example.features.feature[key].bytes_list.value.append(image.tobytes())
            example.features.feature["label"].int64_list.value.append(1)
            writer.write(example.SerializeToString())
    return path


def load(**params):
    return real_images.load(DcganSettings.create(params))


def test_upstreams_records(tmp_path):
    planes = np.random.default_rng(0).integers(256, size=(3, 3, 32, 32), dtype=np.uint8)
    train, test = (write_records(tmp_path / str(n), "image", planes[:n]) for n in (3, 2))
    data = load(dataset="cifar", cifar_train_data_file=train, cifar_test_data_file=test)
    np.testing.assert_array_equal(data.train, planes.transpose(0, 2, 3, 1))
    np.testing.assert_array_equal(data.test, data.train[:2])
    grey = write_records(tmp_path / "grey", "image_raw", planes[:, 0, :28, :28])
    np.testing.assert_array_equal(
        load(mnist_train_data_file=grey).train, data.train[:, :28, :28, :1]
    )
    with pytest.raises(InputError, match="3, record 1: needs 784 bytes as 'image_raw'"):
        load(train_data_file=train)
    grey.write_bytes(grey.read_bytes()[:-9])
    with pytest.raises(InputError, match="grey: truncated"):
        load(train_data_file=grey)


@pytest.mark.slow
def test_a_folder_of_mixed_images_is_cropped_to_squares(tmp_path):
    (tmp_path / "deep/er").mkdir(parents=True)
    wide = Image.new("RGB", (90, 30), "red")
    wide.paste("blue", (30, 0, 60, 30))
    wide.save(tmp_path / "a.png")
    picture("green", 9, 70).save(tmp_path / "deep/er/b.JPG")
    Image.new("L", (16, 16), 77).save(tmp_path / "z.png")
    (tmp_path / "notes.txt").write_text("")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/settings.json").write_text('{"format_version": 1}')
    wide.save(tmp_path / "run/grid.png")
    images = load(dataset="folder", data_dir=tmp_path, image_size=16).train
    assert images.shape == (3, 16, 16, 3)
    assert (images[0] == (0, 0, 255)).all() and (images[2] == 77).all()
    assert load(data_dir=tmp_path).train.shape == (3, 28, 28, 1)
    (tmp_path / "broken.png").write_text("<html>")
    with pytest.raises(InputError, match="broken.png: not a whole"):
        load(dataset="cifar", data_dir=tmp_path)
    assert len(load(dataset="cifar", data_dir=tmp_path, skip_unreadable_images=True).train) == 3


def test_a_dataset_wins_over_pictures_beside_it(tmp_path):
    write_cifar(tmp_path)
    picture("red").save(tmp_path / "figure.png")
    data = load(dataset="cifar", data_dir=tmp_path)
    assert (data.name, len(data.train), len(data.test)) == ("CIFAR-10", 40, 10)


def test_the_command_and_the_imported_input_evaluate_on_the_same_evenly_spaced_images(tmp_path):
    params = {"dataset": "cifar", "data_dir": write_cifar(tmp_path)}
    expected = load(**params).test[[0, 3, 6, 9]] / 127.5 - 1
    params |= {"eval_samples": 4}
    planned = dcgan_main.plan(dcgan_main.recipe.resolve(params)).eval_input_fn()
    for batches in (planned, dcgan_main.input_fn(False, params)):
        np.testing.assert_allclose(next(iter(batches))["real_images"], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"stop_threshold": 5}, "stop_threshold would have no effect: it needs feature_model"),
        ({"dataset": "folder", "image_size": 48}, "power of two"),
        ({"dataset": "cifar", "image_size": 64}, "needs --dataset folder"),
        ({"gradient_penalty_weight": 1}, "needs --loss wasserstein_gp"),
        ({"dataset": "folder"}, "needs images in --data_dir"),
        ({"num_shards": 8}, "every core of a TPU"),
    ],
)
def test_refusals(params, message):
    with pytest.raises(InputError, match=message):
        load(**params)
