"""From one folder and a user's own network to a report, predictions and every format."""

import csv
import json
import os
import shutil

import keras
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

from official.models import applications
from official.resnet import cifar10_main, imagenet_main
from official.resnet.classifier import hub, optimization
from official.resnet.imagenet_main import imagenet_model_fn
from official.utils import InputError, ModeKeys, predict
from official.utils.commands import catalog, export
from official.utils.commands import predict as predict_command
from official.utils.data import holdout
from official.utils.data.datasets import image_lists, sources
from official.utils.loaded.opening import load
from official.utils.logs import per_class
from official.utils.report import command as report
from official.utils.training.optimizers import AdamW
from tests.helpers import ROOT
from tests.images import COLOURS, picture

OWN = f"{ROOT}/tests/official/resnet/own_network.py:build"
TINY_VIT = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 16}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Holds `photos`, with classes of uneven size, and the fine-tuned `run`."""
    folder = tmp_path_factory.mktemp("own")
    for name, colour, count in (*((c, c, 9) for c in ("green", "red")), ("blue", "blue", 15)):
        (folder / "photos" / name).mkdir(parents=True)
        for number in range(count):
            picture(colour, 40 + number).save(folder / "photos" / name / f"{number}.jpg")
    given = {"data_dir": folder / "photos", "model_dir": folder / "run", "network": OWN}
    imagenet_main.recipe.run(given | {"image_size": 32, "fine_tune": True})
    return folder


@slow
def test_a_fine_tuned_run_loads_unfrozen(root):
    model = load(root / "run", network=OWN)
    assert all(layer.trainable for layer in model.network.layers)
    assert [row["label"] for row in model.predict(root / "photos/red")] == ["red"] * 9


@slow
def test_fine_tuning_fits_the_head_and_reports_each_class(root, tmp_path):
    result = json.loads((root / "run/result.json").read_text())
    assert (result["global_step"], result["metrics"]["accuracy"]) == (1, 1)
    rows = list(csv.DictReader((root / "run/per_class.csv").read_text().splitlines()))
    assert [(row["label"], row["recall"]) for row in rows] == [(name, "1.0") for name in COLOURS]
    assert sum(int(row["count"]) for row in rows) == result["eval_examples"] < 9

    other = shutil.copytree(root / "photos", tmp_path / "more")
    picture("red", 99).save(other / "blue/<b>.jpg")
    given = {"pmcp": root / "run", "data_dir": other, "model_dir": tmp_path / "run"}
    with pytest.raises(InputError, match="to import it, give --network again"):
        imagenet_main.recipe.resolve(given)
    scored = imagenet_main.recipe.run(given | {"network": OWN, "eval_only": True})
    assert scored["eval_examples"] == result["eval_examples"] + 1
    details = json.loads((tmp_path / "run/per_class.json").read_text())
    (mistake,) = details["mistakes"]
    assert [mistake[key] for key in ("label", "guess")] == ["blue", "red"]
    assert mistake["input"] == str(other / "blue/<b>.jpg") and [0, 2, 1] in details["confusion"]
    report.main([str(tmp_path / "run"), "-o", str(tmp_path / "page.html")])
    page = (tmp_path / "page.html").read_text()
    assert mistake["jpeg"] in page and "blue/&lt;b&gt;.jpg" in page and "<b>" not in page


@slow
def test_unfreezing_keeps_the_head_and_any_network_teaches(root, tmp_path):
    given = {"data_dir": root / "photos", "model_dir": tmp_path, "image_size": 32}
    images, labels = tf.random.stateless_normal([2, 32, 32, 3], [0, 0]), tf.constant([0, 1])

    def spec(mode, **more):
        params = imagenet_main.plan(imagenet_main.recipe.resolve(given | more)).params
        return imagenet_model_fn(images, labels, mode, params)

    unfrozen = spec(ModeKeys.EVAL, pmcp=root / "run", network=OWN).networks["resnet"]
    head = tf.train.load_variable(root / "run/checkpoints", "networks/resnet/sequential/dense/bias")
    assert np.array_equal(unfrozen.weights[-1], head)
    assert len(unfrozen.trainable_weights) == 4  # all but those of batch norm
    student = {"network": "vit", "network_options": TINY_VIT, "pixel_std": (50, 50, 50)}
    student |= {"enable_kd": True, "teacher_dir": root / "run", "teacher_network": OWN, "tdst": 1}
    taught = spec(ModeKeys.TRAIN, **student)
    target, own = tf.nn.softmax(unfrozen(50 * images)), taught.predictions["probabilities"]
    expected = 2 * np.sum(target * np.log(target / own + 1e-30), -1)
    np.testing.assert_allclose(taught.metrics["distillation_loss"], expected, atol=1e-3)
    assert isinstance(taught.optimizers["resnet"], AdamW)


@slow
def test_a_student_is_scored_on_what_its_teacher_held_out_and_exports(root, tmp_path, no_export):
    given = {"data_dir": root / "photos", "model_dir": tmp_path / "run", "image_size": 32}
    code = {"network": OWN, "teacher_network": OWN}
    given |= code | {"enable_kd": True, "teacher_dir": root / "run", "split_seed": 5}
    imagenet_main.recipe.run(given | {"batch_size": 4, "train_steps": 1})
    records = [(each / "run" / holdout.RECORD).read_text() for each in (tmp_path, root)]
    assert records[0] == records[1]
    assert catalog.open_model(str(tmp_path / "run"), given=code).network

    part = imagenet_main.recipe.run(given | {"eval_only": True, "max_eval_steps": 1, "bs": 2})
    whole = imagenet_main.recipe.run(given | {"batch_size": 4, "train_steps": 1})
    details = json.loads((tmp_path / "run/per_class.json").read_text())
    counted = sum(row["count"] for row in details["classes"])
    assert part["eval_examples"] < whole["eval_examples"] == counted


@slow
def test_what_a_run_takes_from_a_fine_tuned_one(root, tmp_path, log):
    rows = (f"{path},{path.parent.name}" for path in (root / "photos").glob("*/*"))
    (tmp_path / "a.csv").write_text("\n".join(["path,label", *rows]))
    source = shutil.copytree(root / "run", tmp_path / "source")
    (source / holdout.RECORD).unlink()
    given = {"data_dir": tmp_path / "a.csv", "model_dir": tmp_path / "run", "network": OWN}

    def params(**more):
        return imagenet_main.plan(imagenet_main.recipe.resolve(given | more)).params

    assert imagenet_model_fn.warm_start_fn(params(pmcp=source)).reset_head is False
    assert "has no record of the examples that it trained on" in log.text
    assert imagenet_model_fn.warm_start_fn(params(pmcp=source, multi_label=True)) is None
    assert params(fine_tune=True, max_train_steps=7).last_step == 7


def test_valid_may_be_a_class_and_a_flat_folders_classes_may_have_spaces(tmp_path):
    for name in ("two/valid/a", "two/invalid/a", "val/1", "val/2", "val/10"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        picture("red", 8).save(tmp_path / f"{name}.png")
    assert sources.open_split(str(tmp_path / "two"), None, True).class_ids == ("invalid", "valid")

    def classes(text):
        (tmp_path / "list").write_text(text)
        return image_lists.read_flat(str(tmp_path / "val"), str(tmp_path / "list")).class_ids

    assert classes("id,label\n1.png,red fox\n2,n01234567 1 2 3 4\n10,n01234567") == (
        "n01234567",
        "red fox",
    )
    with pytest.raises(InputError, match="2 comes before 10 as a number"):
        classes("a\nb\nc\n")


@slow
def test_predict_writes_a_folder_as_a_table_and_goes_on_past_a_bad_file(root, tmp_path, log):
    folder = shutil.copytree(root / "photos", tmp_path / "=in")
    (folder / "green/cut.jpg").write_bytes((folder / "green/0.jpg").read_bytes()[:300])
    (folder / "red/0.jpg").rename(folder / "red" / os.fsdecode(b"caf\xe9.jpg"))
    flags = ["--output", str(tmp_path / "out.csv"), "--top_k", "2", "--embeddings"]
    with pytest.raises(SystemExit, match="2"):
        predict_command.main([str(root / "run"), str(folder), *flags])
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header[:6] == [
        "input",
        "label",
        "probability",
        "label_2",
        "probability_2",
        "embedding_0",
    ]
    assert len(rows) == 33 and all(row[0].split("/")[-2] == row[1] != row[3] for row in rows)
    assert "cut.jpg: not a whole JPEG" in log.text and len(header) == 5 + 8
    (row,) = predict(root / "run", rows[0][0])
    assert row == {
        "input": rows[0][0],
        "label": "blue",
        "probability": pytest.approx(float(rows[0][2])),
    }


@slow
@pytest.mark.parametrize("name", ["m.keras", "m.tflite", "m.onnx"])
def test_each_format_gives_what_predict_does(root, tmp_path, name):
    kind = name.removeprefix("m.").replace("tflite", "litert")
    assert export.export(str(root / "run"), kind, str(tmp_path / name), {"network": OWN}) < 1e-4
    about = json.loads((tmp_path / f"{name}.json").read_text())
    assert about["labels"] == list(COLOURS) and "EXIF" in about["first"]
    assert kind == "onnx" or about["preprocessing"]["short_side"] == 36
    with pytest.raises(InputError, match="give --network again"):
        export.export(str(root / "run"), kind, str(tmp_path / name))


def test_a_tuned_or_older_fine_tuning_keeps_its_sgd(tmp_path, log):
    resolve, given = imagenet_main.recipe.resolve, {"fine_tune": True, "model_dir": tmp_path}
    assert (resolve(given).fit_head, resolve(given | {"te": 2}).train_steps) == (True, None)
    assert resolve(given | {"learn_rate": 0.01}).optimizer == "sgd" and not log.text
    old = shutil.copytree(ROOT / "tests/stored/format_1_imagenet", tmp_path / "old")
    assert not resolve(given | {"model_dir": old}).fit_head
    assert not imagenet_model_fn.resolve(given).fit_head and "a main would first fit" in log.text


def test_fine_tune_freezes_networks_that_with_networks_gives():
    def networks(params):
        inner = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(4)])
        return {"mine": keras.Sequential([keras.Input((2, 2, 3)), inner, keras.layers.Dense(10)])}

    built = cifar10_main.cifar10_model_fn.with_networks(networks).networks_fn({"fine_tune": True})
    assert [tuple(each.shape) for each in built["resnet"].trainable_weights] == [(4, 10), (10,)]


def test_what_is_no_network_or_needs_a_resnet_is_named():
    for params, message in (
        ({"network": "mobilenetv2"}, "did you mean 'MobileNetV2'"),
        ({"network": "os:system"}, "has no function system"),
        ({"network": OWN.replace("build", "squashed")}, "remove the activation"),
        ({"network": "vit", "gap_train": True}, "it needs --network resnet"),
        ({"network": "VGG16", "network_options": "alpha=1"}, "takes weights"),
    ):
        with pytest.raises(InputError, match=message):
            cifar10_main.cifar10_model_fn.networks_fn(params)


@pytest.mark.parametrize("name", ["VGG16", "DenseNet121", "MobileNetV2", "EfficientNetB0"])
def test_an_application_gets_the_pixels_of_its_own_preprocess_input(name):
    params, pixel = imagenet_model_fn.resolve({"network": name}), np.float32([[[[9, 99, 199]]]])
    module = {"DenseNet121": "densenet", "MobileNetV2": "mobilenet_v2", "VGG16": "vgg16"}
    theirs = getattr(keras.applications, module.get(name, "efficientnet")).preprocess_input
    ours = (pixel - params.pixel_mean) / params.pixel_std
    np.testing.assert_allclose(ours[..., :: -1 if name == "VGG16" else 1], theirs(pixel), atol=1e-4)
    assert name in applications.NAMES


def test_adamw_equals_kerass_and_layers_decay_by_depth():
    ours, theirs = (keras.Variable([[1.0, -2.0]]) for _ in range(2))
    for optimizer, own in ((AdamW(0.1, 0.5), ours), (keras.optimizers.AdamW(0.1, 0.5), theirs)):
        for step in range(3):
            optimizer.apply([tf.constant([[1.0 + step, -3.0]])], [own])
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)
    params = {"network": "vit", "network_options": TINY_VIT, "layer_decay": 0.5, "learn_rate": 1}
    params = cifar10_main.cifar10_model_fn.resolve(params | {"optimizer": "sgd"})
    variables = cifar10_main.networks(params)["resnet"].trainable_variables
    before = [each.numpy() for each in variables]
    optimization.optimizers(params)["resnet"].apply(list(map(np.ones_like, before)), variables)
    pairs = zip(variables, before, strict=True)
    steps = {v.path.split("/")[0]: round(float(np.mean(old - v.numpy())), 4) for v, old in pairs}
    assert steps == {
        "embeddings": 0.125,
        "layer0": 0.25,
        "layer1": 0.5,
        "final_norm": 1,
        "dense": 1,
    }


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        ({"size": 384}, {"framing": "stretch", "pixel_mean": [127.5] * 3}),
        ({"do_normalize": False}, {"pixel_mean": [0] * 3, "pixel_std": [255] * 3}),
    ],
)
def test_a_processors_options_are_followed(tmp_path, processor, expected):
    config = {"model_type": "resnet", "depths": [2, 2, 2, 2], "layer_type": "basic"}
    usual = {"size": 224, "resample": 3, "image_mean": [0.5] * 3, "image_std": [0.2] * 3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(usual | processor))
    assert expected.items() <= hub.settings_of(str(tmp_path)).items()
    (tmp_path / "config.json").write_text('{"architecture": "convnext_tiny"}')
    safetensors.numpy.save_file({}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="'convnext_tiny'. Weights load for"):
        hub.weights(str(tmp_path))


def test_the_results_for_each_class_and_the_warning_of_a_poor_model(log):
    labels, guesses = np.repeat([0, 1], [8, 5]), np.repeat([0, 2, 0], [6, 2, 5])
    records = {"label": labels, "guess": guesses, "loss": np.arange(13.0), "example": np.arange(13)}
    written = per_class.outputs(per_class.Classes(["a", "=b()", "c"]), records, {"data": "set"})
    assert written["per_class.csv"].splitlines() == [
        "label,precision,recall,f1,count",
        "a,0.545455,0.75,0.631579,8",
        "'=b(),,0.0,0.0,5",
        "c,0.0,,0.0,0",
    ]
    assert [each["loss"] for each in json.loads(written["per_class.json"])["mistakes"]][:2] == [
        12,
        11,
    ]
    per_class.warn_if_poor("abc", records)
    assert "worse than guessing: its accuracy is 46.2%" in log.text and "right of 'b'" in log.text


def test_list_shows_every_main(capsys):
    catalog.main([])
    shown = capsys.readouterr().out
    assert all(name in shown for name in ("fast93", "vit", "MobileNetV2", *hub.TESTED))
    mains = [path for path in ROOT.glob("official/*/*.py") if "\nrecipe = " in path.read_text()]
    assert all(f"official.{path.parent.name}.{path.stem}\n" in shown for path in mains)


@pytest.mark.hub
@slow
def test_timms_resnet_18_classifies_real_images(real_data, tmp_path, no_export):
    settings = {"pmcp": "timm/resnet18.a1_in1k", "eval_only": True, "model_dir": tmp_path}
    settings |= {"data_dir": real_data("imagenet-sample"), "max_eval_steps": 2}
    assert imagenet_main.recipe.run(settings)["metrics"]["accuracy"] >= 0.6  # 0.71 is published
    record = json.loads((tmp_path / "settings.json").read_text())
    assert len(record["data"]["hub_commits"]["timm/resnet18.a1_in1k"]) == 40
