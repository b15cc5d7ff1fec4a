import numpy as np
import pytest
import tensorflow as tf

from official.models.fast_net import whitening_filters
from official.resnet import cifar10_main
from official.resnet.cifar10 import fast
from official.resnet.compression.trained import TrainedResNet
from official.utils import InputContext, InputError
from official.utils.data.datasets import cifar10
from official.utils.data.images import in_memory, transforms
from official.utils.training.weights import checkpoints
from tests.helpers import write_cifar

TINY = {"recipe": "fast", "fast_widths": "16,32", "batch_size": 50, "num_gpus": 0}


@pytest.mark.slow
def test_the_recipe_learns_held_out_images_and_resumes_exactly(tmp_path, real_data):
    settings = TINY | {"data_dir": real_data("cifar10"), "holdout": 500, "train_steps": 60}
    settings |= {"fast_depth": 3, "head_rate": 50, "bias_rate": 5, "learn_rate": 0.08}
    whole = cifar10_main.recipe.run(
        settings | {"model_dir": tmp_path, "save_checkpoints_steps": 55}
    )
    assert whole["eval_examples"] == 500 and whole["metrics"]["accuracy"] > 0.25
    saved = checkpoints.read(checkpoints.locate(str(tmp_path)))
    np.testing.assert_allclose(saved["networks/resnet/whiten/kernel"], whitening_filters(), 1e-6)
    for path in tmp_path.glob("checkpoints/ckpt-60.*"):
        path.unlink()
    resumed = cifar10_main.recipe.run(settings | {"model_dir": tmp_path})
    assert resumed["weights_sha256"] == whole["weights_sha256"]
    with pytest.raises(InputError, match="holds the fast network"):
        TrainedResNet(str(tmp_path))
    with pytest.raises(InputError, match="holds the fast network"):
        cifar10_main.recipe.resolve({"pmcp": tmp_path, "model_dir": tmp_path / "other"})


def test_the_fixed_filters_whiten_real_images(real_data):
    batch = fast.normalize(cifar10.load(real_data("cifar10")).test.images[:500])
    outputs = tf.nn.conv2d(batch, whitening_filters()[..., :12].astype("float32"), 1, "VALID")
    covariance = np.cov(outputs.numpy().reshape(-1, 12).T)
    np.testing.assert_allclose(covariance, np.eye(12), atol=0.45)
    assert np.abs(covariance - np.diag(np.diag(covariance))).max() < 0.35


def test_flips_alternate_by_epoch_also_after_a_resume():
    pictures = np.tile(np.arange(4, dtype=np.uint8)[:, None], (6, 4, 1, 3))
    data = in_memory.ImageSet(in_memory.Split(pictures, np.arange(6)), None, ())

    def first_pixels(start_step):
        def flip(batch, seeds):
            return transforms.shift_and_flip(batch, seeds, pad=0, flip=True)

        context = InputContext(start_step=start_step)
        batches = data.batches(True, 3, flip, context=context, alternate=True).unbatch()
        return np.array(
            [pixel for _, pixel in sorted((int(n), int(x[0, 0, 0])) for x, n in batches)]
        )

    assert set(first_pixels(0)) == {0, 3} and (first_pixels(0) + first_pixels(2) == 3).all()


def test_a_shift_reflects_the_border():
    image = np.arange(16).reshape(1, 4, 4, 1)
    shifted = transforms.shift_and_flip(image, np.array([[20, 0]]), pad=2, flip=False, reflect=True)
    np.testing.assert_array_equal(
        shifted[0, ..., 0], np.pad(image[0, ..., 0], 2, "reflect")[:4, 4:]
    )


def test_both_recipes_build_and_shift_sets_the_augmentation(tmp_path):
    assert cifar10_main.cifar10_model_fn.networks_fn({"recipe": "fast93"})["resnet"].built
    data_dir = write_cifar(tmp_path)

    def sorted_pixels(is_training, **params):
        ((batch, _),) = cifar10_main.input_fn(is_training, data_dir, 39, params=params)
        return np.sort(batch.numpy().ravel())

    plain = transforms.standardize(cifar10.load(data_dir).train.images[:39]).numpy()
    np.testing.assert_allclose(
        sorted_pixels(True, shift=0, holdout=1), np.sort(plain, None), atol=1e-4
    )
    with pytest.raises(InputError, match="unknown setting 'shfit'"):
        sorted_pixels(False, shfit=3)
    assert not np.array_equal(sorted_pixels(False, recipe="fast"), sorted_pixels(False))
    with pytest.raises(InputError, match="cannot hold out 40 of 40"):
        sorted_pixels(False, holdout=40)
