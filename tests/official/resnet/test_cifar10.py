import json
from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from official.resnet import cifar10_main, resnet_run_loop
from official.utils import Estimator, InputError, ModeKeys
from official.utils.commands import predict
from official.utils.data.datasets import cifar10
from official.utils.training.weights import checkpoints
from tests.helpers import write_cifar

SMALL = {"resnet_size": 8, "batch_size": 8, "train_epochs": 1}


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    return write_cifar(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def run(tmp_path_factory, data_dir):
    folder = tmp_path_factory.mktemp("run")
    settings = SMALL | {"data_dir": data_dir, "model_dir": folder, "num_gpus": 2}
    return folder, cifar10_main.recipe.run(settings)


def rates(steps, **params):
    optimizer = cifar10_main.cifar10_model_fn.optimizers_fn(params)["resnet"]
    found = []
    for step in steps:
        optimizer.iterations.assign(step)
        found.append(float(optimizer.learning_rate))
    return found


def test_the_schedule_follows_length_and_batch():
    full = rates([0, 91 * 390, 91 * 390 + 1, 136 * 390, 136 * 390 + 1, 182 * 390 - 1])
    assert full == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.001, 0.001])
    assert rates([975, 976], train_epochs=10, batch_size=256) == pytest.approx([0.2, 0.02])
    assert rates([1000], max_train_steps=1001) == pytest.approx([0.1])


def test_the_loss_is_cross_entropy_and_l2_on_everything(data_dir):
    images, labels = next(iter(cifar10_main.input_fn(False, data_dir, 4)))
    spec = cifar10_main.cifar10_model_fn(images, labels, ModeKeys.EVAL, {"resnet_size": 8})
    squares = sum(np.sum(each.numpy() ** 2) for each in spec.networks["resnet"].trainable_variables)
    chosen = spec.predictions["probabilities"].numpy()[range(4), labels]
    assert spec.loss.numpy() == pytest.approx(-np.log(chosen).mean() + 1e-4 * squares, rel=1e-5)
    one_hot = tf.one_hot(labels, 10)
    again = cifar10_main.cifar10_model_fn(images, one_hot, "eval", {}, spec.networks)
    assert again.loss.numpy() == pytest.approx(spec.loss.numpy())
    assert {"accuracy", "accuracy_top_5"} <= spec.eval_metric_ops.keys()


def test_input_fn_equals_the_record_pipeline(data_dir):
    names = cifar10_main.get_filenames(False, data_dir.parent)
    records = tf.data.FixedLengthRecordDataset(names, 3073)
    by_record = resnet_run_loop.process_record_dataset(
        records, False, 4, 1, cifar10_main.parse_record
    )
    custom = cifar10_main.input_fn(
        False, data_dir, 4, parse_record_fn=lambda *given: cifar10_main.parse_record(*given)
    )
    ours = list(cifar10_main.input_fn(False, data_dir, 4))
    assert [len(labels) for _, labels in ours] == [4, 4, 2]
    for other in (by_record, custom):
        for (images, labels), expected in zip(ours, other, strict=True):
            np.testing.assert_allclose(images, expected[0], atol=1e-5)
            assert np.array_equal(labels, expected[1])
    assert np.std(ours[0][0], axis=(1, 2, 3)) == pytest.approx([1] * 4, abs=1e-4)


def test_the_command_and_parse_record_run_the_modules_functions(data_dir, tmp_path, monkeypatch):
    def fail(*arguments, **keywords):
        raise LookupError("edited")

    for name in ("input_fn", "augment"):
        with monkeypatch.context() as patch, pytest.raises(Exception, match="edited"):
            patch.setattr(cifar10_main, name, fail)
            cifar10_main.recipe.run(SMALL | {"data_dir": data_dir, "model_dir": tmp_path})
    image = cifar10.load(data_dir).test.images[0]
    monkeypatch.setattr(cifar10_main, "augment", lambda batch, seeds, params: batch[:, ::-1])
    plain, edited = (cifar10_main.preprocess_image(image, each) for each in (False, True))
    np.testing.assert_allclose(edited, plain[::-1], atol=1e-5)


def test_training_input_has_whole_batches(data_dir):
    dataset = cifar10_main.input_fn(True, data_dir, 16, 3, tf.float16)
    assert dataset.element_spec[0] == tf.TensorSpec([16, 32, 32, 3], tf.float16)
    assert len(list(dataset)) == 6
    assert len(cifar10_main.get_synth_input_fn()(True, "", 128)) == 390


def test_the_export_takes_raw_images_and_equals_predict(run, data_dir):
    folder, result = run
    estimator = Estimator(cifar10_main.cifar10_model_fn, folder, params={"resnet_size": 8})
    expected = list(estimator.predict(partial(cifar10_main.input_fn, False, data_dir, 8)))
    loaded, images = (
        tf.saved_model.load(result["export"]["path"]),
        cifar10.load(data_dir).test.images,
    )
    for count in (1, 3):
        served = loaded.signatures["predict"](input_tensor=images[:count])
        probabilities = [each["probabilities"] for each in expected[:count]]
        np.testing.assert_allclose(served["probabilities"], probabilities, atol=1e-5)
        names = [cifar10.LABEL_NAMES[each["classes"]].encode() for each in expected[:count]]
        assert served["labels"].numpy().tolist() == names


def test_predict_reads_files_and_names_a_bad_one(run, data_dir, tmp_path, capsys, log):
    image = cifar10.load(data_dir).test.images[0]
    Image.fromarray(image).save(tmp_path / "exact.png")
    Image.fromarray(image).resize((90, 70)).convert("CMYK").save(tmp_path / "photo é.jpg")
    (tmp_path / "notes.png").write_text("no image")
    paths = [str(tmp_path / name) for name in ("exact.png", "notes.png", "photo é.jpg")]
    with pytest.raises(SystemExit, match="2"):
        predict.main([str(run[0]), *paths, "--json"])
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["file"] for line in lines] == paths[::2] and "notes.png: damaged" in log.text
    loaded = tf.saved_model.load(run[1]["export"]["path"])
    expected = loaded.predict(image[None])["probabilities"][0]
    np.testing.assert_allclose(lines[0]["probabilities"], expected, atol=1e-6)
    predict.main([str(run[0]), paths[0]])
    assert capsys.readouterr().out.startswith(f"{paths[0]}: {lines[0]['labels']} (")
    with pytest.raises(InputError, match="not a run folder"):
        predict.main([str(tmp_path), paths[0]])


@pytest.mark.slow
def test_fine_tuning_changes_only_a_new_head(run, data_dir, tmp_path, log):
    settings = SMALL | {"data_dir": data_dir, "model_dir": tmp_path, "fine_tune": True}
    settings |= {"pretrained_model_checkpoint_path": run[0]}
    results = resnet_run_loop.resnet_main(
        settings, cifar10_main.cifar10_model_fn, cifar10_main.input_fn, "CIFAR-10", [32, 32, 3]
    )
    assert (results["global_step"], results["eval_examples"]) == (5, 10)
    before, after = (checkpoints.read(checkpoints.locate(str(each))) for each in (run[0], tmp_path))
    weights = [name for name in before if name.startswith("networks/")]
    changed = {name for name in weights if not np.array_equal(before[name], after[name])}
    assert changed == {"networks/resnet/dense/kernel", "networks/resnet/dense/bias"}
    assert "2 reset" in log.text
    with pytest.raises(InputError, match="fine-tuning needs pretrained weights"):
        cifar10_main.plan(cifar10_main.Cifar10Settings(data_dir=data_dir, fine_tune=True))


def test_resnet_main_reads_no_data_when_it_is_synthetic(tmp_path, one_block):
    settings = SMALL | {"model_dir": tmp_path, "use_synthetic_data": True, "max_train_steps": 1}
    arguments = (settings, cifar10_main.cifar10_model_fn, pytest.fail, "CIFAR-10")
    with pytest.raises(InputError, match="needs resnet_main's `shape`"):
        resnet_run_loop.resnet_main(*arguments)
    assert resnet_run_loop.resnet_main(*arguments, shape=[32, 32, 3])["eval_examples"] == 100


@pytest.mark.parametrize(
    "options", [{"dtype": "fp16", "data_format": "channels_first"}, {"dtype": "bf16", "xla": True}]
)
@pytest.mark.slow
def test_other_precisions_and_layouts_train(data_dir, tmp_path, one_block, options):
    estimator = Estimator(cifar10_main.cifar10_model_fn, tmp_path, params=SMALL | options)
    before = estimator.state.weights["resnet/stem_conv/kernel"].numpy()
    estimator.train(partial(cifar10_main.input_fn, True, data_dir, 4), steps=2)
    assert 0 < np.abs(estimator.state.weights["resnet/stem_conv/kernel"] - before).max() < 1


def test_upstreams_building_blocks():
    rate = resnet_run_loop.learning_rate_with_decay(
        256, 128, 2560, [10, 20], [1, 0.1, 0.01], 0.1, True
    )
    found = [float(rate(step)) for step in (25, 100, 101, 201)]
    assert found == pytest.approx([0.1, 0.2, 0.02, 0.002])
    images, labels = tf.random.stateless_normal([2, 32, 32, 3], [0, 0]), tf.constant([1, 2])
    spec = resnet_run_loop.resnet_model_fn(
        images, labels, ModeKeys.TRAIN, cifar10_main.Cifar10Model, 8, 1e-4, rate, 0.9, None, 2, 128
    )
    assert spec.loss.shape == () and spec.optimizers["resnet"].scale_loss(1) == 128
    assert cifar10_main.Cifar10Model(8, num_classes=246)(images, True).shape == (2, 246)
