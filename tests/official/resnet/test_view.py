"""How a run sees a user's images follows from them, and a ViT takes them at any size."""

import json

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

from official.models.vit import vision_transformer
from official.resnet import imagenet_main
from official.resnet.classifier import hub
from official.resnet.imagenet import inputs, loading
from official.resnet.imagenet.preprocessing import Preprocessing
from official.utils import InputError, predict
from official.utils.data.images import encoded
from official.utils.training.weights.trained_run import TrainedRun
from tests.images import file_of

TINY_VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def write(root, shape, white=255, dtype=np.uint8):
    random = np.random.default_rng(0)
    for name in ("a", "b"):
        (root / name).mkdir(parents=True)
        for number in range(5):
            values = random.integers(white + 1, size=shape).astype(dtype)
            (root / name / f"{number}.png").write_bytes(file_of(values, "PNG"))
    return root


def completed(**given):
    settings = imagenet_main.recipe.resolve(given)
    return inputs.completed(settings, loading.load(settings))


@pytest.mark.parametrize(
    ("shape", "given", "framing", "crop_area"),
    [
        ((20, 60), {}, "whole", (0.8, 1)),
        ((60, 20), {"crop_area": (0.5, 1)}, "whole", (0.5, 1)),
        ((20, 30), {}, "centre", (0.05, 1)),
        ((20, 60), {"framing": "centre"}, "centre", (0.05, 1)),
    ],
)
def test_long_images_are_seen_whole_unless_the_user_chooses(
    tmp_path, shape, given, framing, crop_area
):
    params = completed(
        data_dir=write(tmp_path / "data", shape), model_dir=tmp_path / "run", **given
    )
    assert (params.framing, params.crop_area, params.bit_depth) == (framing, crop_area, 16)


def test_training_crops_of_a_long_image_keep_most_of_its_length():
    ramp = np.tile(np.arange(240, dtype=np.uint8), (40, 1))
    example = encoded.Encoded(tf.constant(file_of(ramp, "PNG")), 0, encoded.no_boxes())
    view = Preprocessing(32, framing="whole", crop_area=(0.8, 1.0), mirror=False)
    crop = tf.function(lambda seed: view.random_pixels(example, seed), autograph=False)
    spans = [np.ptp(crop(tf.constant([seed, 0]))) for seed in range(20)]
    assert min(spans) > 0.75 * 240 and len(set(spans)) > 5


@pytest.mark.slow
def test_a_run_on_12_bit_strips_keeps_its_view_wherever_it_is_used(tmp_path, log):
    data, run = write(tmp_path / "data", (32, 96), 4095, np.uint16), tmp_path / "run"
    given = {"network": "vit", "network_options": TINY_VIT, "image_size": 32, "batch_size": 4}
    imagenet_main.recipe.run(given | {"data_dir": data, "model_dir": run, "train_steps": 1})
    values = np.random.default_rng(1).integers(4096, size=(32, 96)).astype(np.uint16)
    names = {"deep.png": values, "deep.tif": values, "plain.png": np.uint8(values >> 4)}
    for name, pixels in names.items():
        (tmp_path / name).write_bytes(file_of(pixels, "TIFF" if "tif" in name else "PNG"))
    rows = predict(run, [tmp_path / name for name in names], embeddings=True)
    (export,) = (run / "export").iterdir()
    model = tf.saved_model.load(str(export))
    served = model.signatures["features_bytes"](tf.constant([file_of(values, "PNG")]))["features"]
    for found in (rows[0]["embedding"], rows[1]["embedding"], served[0]):
        np.testing.assert_allclose(found, rows[2]["embedding"], atol=1e-5)
    assert "low values" not in log.text

    squares = write(tmp_path / "squares", (32, 32), 1000, np.uint16)
    larger = {"model_dir": tmp_path / "next", "pmcp": run, "image_size": 48}
    for more in ({"model_dir": run}, larger):
        params = completed(data_dir=squares, **(more if more is larger else given | more))
        assert (params.framing, params.crop_area, params.bit_depth) == ("whole", (0.8, 1), 12)
    imagenet_main.model_fn(tf.zeros([1, 48, 48, 3]), None, "infer", params)  # loads the weights
    direct = imagenet_main.model_fn(tf.zeros([1, 32, 32, 3]), None, "infer", {"pmcp": run})
    head = TrainedRun.open(str(run)).weights()["resnet/dense/kernel"]
    np.testing.assert_array_equal(direct.networks["resnet"].head.kernel, head)


def test_a_vit_interpolates_its_positions_as_pytorch_does():
    embeddings = vision_transformer(2, 32, 8, native_size=16, **TINY_VIT).embeddings
    embeddings.class_token.assign(np.zeros(8))
    embeddings.positions.assign(np.tile([[9.0], [0], [1], [2], [3]], 8))
    found = embeddings(tf.zeros([1, 16, 32, 3]))[0, :, 0]
    row = np.array([-0.10546875, 0.2265625, 0.7734375, 1.10546875])
    np.testing.assert_allclose(found, [9, *row, *row + 2], atol=1e-6)


def test_dinov2_brings_its_view_and_its_layer_scales_and_swiglu_is_refused(tmp_path):
    config = TINY_VIT | {"model_type": "dinov2", "patch_size": 14, "image_size": 518}
    processor = {"size": {"shortest_edge": 256}, "crop_size": 224, "do_center_crop": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor | {"do_normalize": 0}))
    names = ["embeddings.mask_token", "encoder.layer.0.layer_scale2.lambda1"]
    safetensors.numpy.save_file(
        {name: np.ones(8) for name in names}, tmp_path / "model.safetensors"
    )
    settings = hub.settings_of(str(tmp_path))
    assert (settings["image_size"], settings["crop_fraction"]) == (224, 0.875)
    network = vision_transformer(2, 224, **settings["network_options"])
    assert network.embeddings.positions.shape == (1 + 37 * 37, 8)
    assert [*hub.weights(str(tmp_path))] == [f"resnet/{network.blocks[0].output_scale.path}"]
    (tmp_path / "config.json").write_text(json.dumps(config | {"use_swiglu_ffn": True}))
    with pytest.raises(InputError, match="SwiGLU layers, as dinov2-giant"):
        hub.settings_of(str(tmp_path))
