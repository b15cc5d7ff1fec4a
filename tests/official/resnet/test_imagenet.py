import dataclasses
import io
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from PIL import Image

from official.resnet import imagenet_main
from official.resnet.classifier import hub, optimization
from official.resnet.imagenet import loading
from official.resnet.imagenet.preprocessing import CHANNEL_MEANS, Preprocessing
from official.resnet.imagenet_main import ImagenetSettings
from official.utils import InputError, ModeKeys, predict
from official.utils.data.datasets import convert
from official.utils.data.images import labels
from official.utils.flags import command_line
from tests.images import COLOURS, picture, write_folders

SMALL = {"resnet_size": 18, "image_size": 32, "batch_size": 6, "hooks": ()}


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="module")
def run(tmp_path_factory, data_dir):
    folder = tmp_path_factory.mktemp("run")
    (folder / "names.txt").write_text("red Ruby\nunused\ngreen Emerald\nblue Sapphire\n")
    settings = SMALL | {"model_dir": folder, "data_dir": data_dir, "learn_rate": 0.005}
    settings |= {"train_epochs": 8, "epochs_between_evals": 8, "labels_file": folder / "names.txt"}
    return folder, imagenet_main.recipe.run(settings | {"image_bytes_as_serving_input": True})


@pytest.mark.slow
def test_ones_own_folders_train_and_export_with_their_names(run, data_dir):
    folder, result = run
    assert (result["global_step"], result["eval_examples"]) == (24, 4)
    assert result["metrics"]["accuracy"] == 1
    assert predict(folder, data_dir / "val/red/1.jpg")[0]["label"] == "Ruby"
    loaded = tf.saved_model.load(result["export"]["path"])
    contents = [(data_dir / name).read_bytes() for name in ("train/blue/5.jpg", "val/green/0.jpg")]
    served = loaded.signatures["serving_default"](input_tensor=tf.constant(contents))
    assert served["labels"].numpy().tolist() == [b"Sapphire", b"Emerald"]
    from_pixels = loaded.predict(np.array(Image.open(io.BytesIO(contents[0])))[None])
    np.testing.assert_allclose(
        from_pixels["probabilities"][0], served["probabilities"][0], atol=1e-4
    )


@pytest.mark.slow
def test_a_run_as_pretrained_weights_needs_only_validation_data(run, data_dir, tmp_path, log):
    shutil.copytree(data_dir / "val", tmp_path / "only/validation")
    settings = {"model_dir": tmp_path / "run", "data_dir": tmp_path / "only", "eval_only": True}
    result = imagenet_main.recipe.run(settings | {"pmcp": run[0]})
    assert result["metrics"] == pytest.approx(run[1]["metrics"], rel=1e-5)
    assert "0 missing, 0 reset" in log.text


@pytest.mark.slow
def test_eval_only_keeps_the_runs_classes(run):
    settings = imagenet_main.recipe.resolve({"model_dir": run[0], "eval_only": True})
    data = loading.load(settings)
    assert data.validation.class_ids == tuple(COLOURS)
    assert data.label_names == ("Sapphire", "Emerald", "Ruby")


@pytest.mark.slow
def test_input_fn_from_folders_and_shards(data_dir, tmp_path):
    images, classes = next(iter(imagenet_main.input_fn(False, data_dir, 8)))
    assert (images.shape, classes.numpy().tolist()) == ((4, 224, 224, 3), [1, 1, 2, 2])
    convert.convert(str(data_dir), str(tmp_path))

    def parse(*given):
        return imagenet_main.parse_record(*given)

    for options in ({}, {"parse_record_fn": parse}):
        found, shifted = next(iter(imagenet_main.input_fn(False, tmp_path, 8, **options)))
        assert np.array_equal(found, images) and np.array_equal(shifted, classes + 1)
    settings = ImagenetSettings(data_dir=tmp_path, num_label_classes=3)
    assert loading.load(settings).validation.class_ids == tuple(COLOURS)
    with pytest.raises(InputError, match="num_label_classes is 5"):
        loading.load(settings.replace(num_label_classes=5))


def test_the_model_fn_has_1001_classes_and_spares_batch_norm():
    images, classes = tf.zeros([2, 32, 32, 3]), tf.constant([1, 1000])
    spec = imagenet_main.imagenet_model_fn(images, classes, ModeKeys.EVAL, {"resnet_size": 18})
    assert spec.predictions["probabilities"].shape == (2, 1001)
    variables = spec.networks["resnet"].trainable_variables
    squares = sum(np.sum(each.numpy() ** 2) for each in variables if each.name == "kernel")
    assert spec.loss.numpy() == pytest.approx(np.log(1001) + 0.5e-4 * squares, rel=1e-5)
    assert spec.eval_metric_ops["accuracy_top_5"] == 0.5  # a tie is no hit


def test_evaluation_takes_the_centre_of_the_resized_image():
    ramp = np.broadcast_to(np.arange(256, dtype=np.uint8)[None, :, None], (128, 256, 3))
    crop = Preprocessing().centre(tf.constant(ramp)).numpy() + CHANNEL_MEANS
    assert crop.shape == (224, 224, 3)
    np.testing.assert_allclose(crop[100, :, 1], (np.arange(144, 368) + 0.5) / 2 - 0.5, atol=1e-3)


def test_pil_resizing_matches_pillow():
    image = picture("red", 150, 100)
    resized = np.array(image.resize((96, 64), Image.Resampling.BICUBIC))[16:48, 32:64]
    ours = Preprocessing(32, 0.5, "pil_bicubic", (10.0,) * 3, (2.0,) * 3).centre(
        tf.constant(np.array(image))
    )
    np.testing.assert_allclose(ours * 2 + 10, resized, atol=1.01)


def test_the_tpu_resnets_config(tmp_path, log):
    (tmp_path / "tpu.yaml").write_text(
        "resnet_depth: 101\ntrain_batch_size: 2048\neval_batch_size: 1024\ntrain_steps: 56295\n"
        "base_learning_rate: 0.1\nprecision: bfloat16\niterations_per_loop: 625\nnum_cores: 32\n"
        "use_tpu: false\nnum_label_classes: 1000\ntranspose_input: true\nenable_lars: false\n"
    )
    given = command_line.overrides_from_arguments(
        ImagenetSettings, [f"--config_file={tmp_path}/tpu.yaml"]
    )
    settings = imagenet_main.recipe.resolve(given)
    assert (settings.resnet_size, settings.batch_size, settings.eval_batch) == (101, 2048, 1024)
    assert (settings.total_steps, settings.dtype) == (56295, "bf16")
    assert log.text.count("num_cores has no effect") == 1
    with pytest.raises(InputError, match="resnet_size must be one of"):
        ImagenetSettings(resnet_size=20)


@pytest.fixture
def hub_folder(tmp_path):
    """The configuration of a Hugging Face ResNet-18 with three classes."""
    config = {"model_type": "resnet", "depths": [2, 2, 2, 2], "layer_type": "basic"}
    config["id2label"] = {"0": "Ruby", "1": "Emerald", "2": "Sapphire"}
    processor = {"size": {"shortest_edge": 64}, "resample": 2, "crop_pct": 0.9}
    processor |= {"image_mean": [0.5] * 3, "image_std": [0.2] * 3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    return tmp_path


def test_a_hub_model_brings_its_settings_and_needs_a_labels_file(hub_folder, data_dir):
    given = {"pmcp": hub_folder, "data_dir": data_dir, "eval_only": True, "md": hub_folder / "run"}
    settings = imagenet_main.recipe.resolve(given)
    assert (settings.resnet_size, settings.torch_layout) == (18, True)
    assert settings.classifier.preprocessing() == Preprocessing(
        64, 0.9, "pil_bilinear", (127.5,) * 3, (51.0,) * 3
    )
    with pytest.raises(InputError, match="give --labels_file"):
        loading.load(settings)
    (hub_folder / "ids.txt").write_text("red\ngreen\nblue\n")
    data = loading.load(settings.replace(labels_file=hub_folder / "ids.txt"))
    assert data.label_names == ("Ruby", "Emerald", "Sapphire")
    assert [int(data.validation.read(n).label) for n in range(4)] == [1, 1, 0, 0]
    (hub_folder / "ids.txt").write_text("red\ngreen\n")
    with pytest.raises(InputError, match="its 2 lines do not cover the 3 classes"):
        loading.load(settings.replace(labels_file=hub_folder / "ids.txt"))


def test_hub_weights_that_do_not_fit_are_counted(hub_folder, data_dir):
    kernel = np.arange(64 * 3 * 49, dtype=np.float32).reshape(64, 3, 7, 7)
    tensors = {"resnet.embedder.embedder.convolution.weight": kernel, "other.weight": kernel[0, 0]}
    safetensors.numpy.save_file(tensors, hub_folder / "model.safetensors")
    assert hub.weights(str(hub_folder))["resnet/stem_conv/kernel"][1, 2, 0, 5] == kernel[5, 0, 1, 2]
    with pytest.raises(InputError, match="1 variables matched, 119 missing"):
        imagenet_main.recipe.run(
            {"pmcp": hub_folder, "dd": data_dir, "md": hub_folder / "run", "bs": 2}
        )
    assert not (hub_folder / "run").exists()


def test_imagenets_numbered_classes_match_by_position():
    validation = loading.load(ImagenetSettings(use_synthetic_data=True)).validation
    shifted = labels.with_classes(
        dataclasses.replace(validation, background_is_empty=True),
        [f"n{number:08}" for number in range(1000)],
        "the head",
    )
    assert [int(shifted.read(tf.constant(n, tf.int64)).label) for n in (1, 1000)] == [0, 999]
    assert not labels.are_imagenets(sorted(map(str, range(1000))))  # "10" sorts before "2"


def test_a_run_on_unnamed_shards_keeps_its_classes_when_folders_are_matched_to_it(
    data_dir, tmp_path
):
    (tmp_path / "ids.txt").write_text("red\ngreen\nblue\n")
    ids = (labels.BACKGROUND, *labels.numbered(3))
    settings = ImagenetSettings(eval_only=True, class_ids=ids, label_names=ids, data_dir=data_dir)
    data = loading.load(settings.replace(labels_file=tmp_path / "ids.txt"))
    assert data.validation.class_ids == data.label_names == ids
    assert [int(data.validation.read(n).label) for n in (0, 2)] == [2, 1]
    noise = loading.load(settings.replace(use_synthetic_data=True))
    assert noise.validation.class_ids == ids


def test_the_class_count_and_a_recipes_optimizer_can_be_overridden():
    assert len(ImagenetSettings(num_label_classes=10).label_names) == 10
    assert optimization.peak_rate(ImagenetSettings.create({"recipe": "tpu", "el": True})) == 5


@pytest.mark.hub
@pytest.mark.exhaustive
def test_the_hubs_resnet_50_classifies_real_images(real_data, tmp_path):
    settings = {"pmcp": "microsoft/resnet-50", "eval_only": True, "model_dir": tmp_path}
    settings |= {"data_dir": real_data("imagenet-sample"), "max_eval_steps": 2}
    result = imagenet_main.recipe.run(settings)
    assert result["eval_examples"] == 64
    # Of all 500, transformers gets 83% and 96%. These bounds are two standard errors under that.
    assert result["metrics"]["accuracy"] >= 0.74
    assert result["metrics"]["accuracy_top_5"] >= 0.91
