"""The whole path on a small network: train, prune, distil into it while quantizing, export."""

import json
import shutil
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import tensorflow as tf

from official.resnet import cifar10_main, imagenet_main, prune
from official.resnet.compression import distillation, pruning, sources
from official.resnet.compression.trained import TrainedResNet
from official.utils import Estimator, InputError, RunConfig
from official.utils.commands import export
from official.utils.export import litert
from official.utils.report import page, runs
from official.utils.training.weights import checkpoints
from official.utils.training.weights.trained_run import TrainedRun
from tests import toy
from tests.helpers import ROOT, write_cifar

pytestmark = pytest.mark.slow


def settings(root, name, **overrides):
    return {"data_dir": root, "model_dir": root / name, "batch_size": 8, "hooks": ()} | overrides


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("compression")
    write_cifar(root)
    cifar10_main.recipe.run(settings(root, "parent", resnet_size=8, train_steps=6, gap_train=True))
    prune.main([str(root / "parent"), "--slim_ratio=0.7", f"--output_dir={root}/pruned"])
    return root


def everything(root, name, **overrides):
    techniques = {"gap_ft": True, "pruned_dir": root / "pruned", "gap_train": True, "mix_up": True}
    techniques |= {"enable_kd": True, "teacher_dir": root / "parent", "enable_at": True}
    techniques |= {"enable_quantize": True, "q_mode": "maximum", "train_steps": 4, "lr": 0.01}
    return settings(root, name, **techniques | overrides)


def stored(folder):
    return checkpoints.read(checkpoints.locate(str(folder)))


def test_pruning_writes_a_smaller_run_and_replaces_no_other(root):
    report = json.loads((root / "pruned/pruning.json").read_text())
    assert report["after"] == pruning.cost(TrainedResNet(str(root / "pruned")).network(), 32)
    assert report["after"]["flops"] < 0.7 * report["before"]["flops"]
    assert "pruned" in page.render([runs.read_run(str(root / "pruned"))])
    with pytest.raises(InputError, match="would replace"):
        prune.prune(str(root / "parent"), 0.5, str(root / "parent"), overwrite=True)


def test_the_loss_has_each_technique_with_its_weight(root):
    weights = {"w_dst": 3, "temp_dst": 5, "w_at": 0, "gap_lambda": 0.5, "random_init": True}
    params = everything(root, "direct", **weights, enable_quantize=False, q_mode="kl")
    images, labels = next(iter(cifar10_main.input_fn(False, root, 4)))
    spec = cifar10_main.cifar10_model_fn(images, labels, "train", params)
    student, (*_, soft, attention, penalty) = spec.networks["resnet"], spec.terms("resnet")
    teacher = TrainedResNet(str(root / "parent")).network()
    expected = distillation.soft_targets(student(images, training=True), teacher(images), 5)
    np.testing.assert_allclose(soft, 3 * expected, rtol=1e-4)
    scales = [each.numpy() for each in student.weights if each.name == "gamma"]
    assert (float(penalty), np.max(attention)) == (0.5 * sum(map(len, scales)), 0)  # all still 1
    assert sum(map(len, scales)) < 352
    spec = cifar10_main.cifar10_model_fn(
        images, labels, "train", params | {"w_at": 1}, spec.networks
    )
    assert 0 < np.min(spec.metrics["attention_loss"]) < 2 * 2**0.5


@pytest.fixture(scope="module")
def student(root):
    return cifar10_main.recipe.run(
        everything(root, "student", num_gpus=2, save_checkpoints_steps=2)
    )


def test_a_student_starts_from_the_pruned_weights(root):
    params = cifar10_main.recipe.resolve(everything(root, "fresh"))
    networks = cifar10_main.cifar10_model_fn.networks_fn(params)
    cifar10_main.cifar10_model_fn.warm_start_fn(params).load_into(networks)
    found = {each.path: each.numpy() for each in networks["resnet"].weights}
    for name, value in sources.float_weights(TrainedRun.open(str(root / "pruned"))).items():
        np.testing.assert_array_equal(found[name], value)


def test_all_techniques_combine_on_two_replicas_and_resume_exactly(root, student):
    for path in shutil.copytree(root / "student", root / "halfway").glob("*/ckpt-4.*"):
        path.unlink()
    with ExitStack() as stack:  # resuming needs neither folder
        for name in ("parent", "pruned"):
            stack.callback((root / name).rename(root / f"{name}_gone").rename, root / name)
        experiment = cifar10_main.plan(cifar10_main.recipe.resolve(everything(root, "halfway")))
        config = RunConfig(train_distribute=toy.mirrored(2))
        estimator = Estimator(experiment.model_fn, root / "halfway", config, experiment.params)
        estimator.train(experiment.train_input_fn, steps=2)
    assert estimator.state.weights_sha256() == student["weights_sha256"]

    saved, ranges = stored(root / "student"), [k for k in estimator.state.weights if "/range" in k]
    assert len(ranges) == 9
    for name in ranges:
        one, two = (each.numpy() for each in estimator.state.weights[name].value.values)
        assert one == two == saved[f"networks/{name}"] > 0
    for name, value in sources.float_weights(TrainedRun.open(str(root / "parent"))).items():
        np.testing.assert_array_equal(saved[f"networks/teacher/{name}"], value)
    exported = tf.train.list_variables(student["export"]["path"] + "/variables/variables")
    assert sum(np.prod(shape) for _, shape in exported) < 60_000  # the teacher alone has 79,000


def test_the_int8_file_is_integer_and_follows_the_quantized_network(root, student):
    export.main([str(root / "student"), "--format=litert", "--int8", f"--output={root}/a.tflite"])
    report = json.loads((root / "a.tflite.json").read_text())
    assert (report["input"]["dtype"], report["int8"]["eval_examples"]) == ("int8", 10)
    content = (root / "a.tflite").read_bytes()
    tensors = litert.runtime().Interpreter(model_content=content).get_tensor_details()
    assert {each["dtype"] for each in tensors} == {np.int8, np.int32}
    learned = stored(root / "student")["networks/resnet/quantize_stage2_block1/range"]
    assert any(each["quantization"][0] == pytest.approx(learned / 255) for each in tensors)

    pixels = cifar10_main.cifar10.load(root).test.images
    model = tf.saved_model.load(student["export"]["path"])
    expected = model.signatures["predict"](input_tensor=pixels)["probabilities"]
    found = list(map(litert.Runner(content), cifar10_main.transforms.standardize(pixels).numpy()))
    np.testing.assert_allclose(found, expected, atol=0.02)


def test_a_float_run_gives_a_smaller_file_with_its_probabilities(root, monkeypatch, log):
    monkeypatch.setattr(litert, "latencies_ms", lambda runners: [2.0, 1.0])
    parent, output = str(root / "parent"), root / "b.tflite"
    export.export(parent, "litert", str(output), int8=True, data_dir=str(root))
    report = json.loads((root / "b.tflite.json").read_text())
    assert report["int8"]["latency_ms"] == 2 and "slower than float32" in log.text
    assert report["float32"]["bytes"] > 3 * report["int8"]["bytes"] == 3 * output.stat().st_size
    accuracy = json.loads((root / "parent/result.json").read_text())["metrics"]["accuracy"]
    assert report["float32"]["accuracy"] == pytest.approx(accuracy)
    images = next(iter(cifar10_main.input_fn(False, root, 10)))[0].numpy()
    expected = tf.nn.softmax(TrainedResNet(parent).network()(images))
    found = list(map(litert.Runner(output.read_bytes()), images))
    np.testing.assert_allclose(found, expected, atol=0.03)


def test_initial_weights_bring_their_shapes_and_keep_their_head(root, student):
    evaluated = settings(root, "next", pmcp=root / "student", eval_only=True)
    assert cifar10_main.recipe.resolve(evaluated).enable_quantize
    for quantize in (True, False):
        given = settings(root, "next", pmcp=root / "student", enable_quantize=quantize)
        params = cifar10_main.recipe.resolve(given)
        networks = cifar10_main.cifar10_model_fn.networks_fn(params)
        cifar10_main.cifar10_model_fn.warm_start_fn(params).load_into(networks)
        expected = stored(root / "student")["networks/resnet/dense/kernel"]
        np.testing.assert_array_equal(
            networks["resnet"].get_layer("dense").get_weights()[0], expected
        )


def test_what_does_not_fit_is_refused_before_training(root):
    imagenet = {"resnet_size": 18, "image_size": 40, "use_synthetic_data": True, "data_dir": None}
    imagenet |= {"enable_kd": True, "teacher_dir": root / "parent"}
    taught = imagenet | {"teacher_dir": ROOT / "tests/stored/format_1_imagenet"}
    count = len(TrainedRun.open(str(taught["teacher_dir"])).settings["label_names"])
    given = partial(settings, root, "never")
    for recipe, overrides, message in (
        (imagenet_main, imagenet, "teacher_dir .* was written by official.resnet.cifar10_main"),
        (imagenet_main, taught | {"num_label_classes": 7}, r"has \d+ classes, and this run 7"),
        (imagenet_main, taught | {"num_label_classes": count}, "size 32, and this run 40"),
        (cifar10_main, {"ek": True, "teacher_dir": "zoo:fast-cifar10"}, "pixel scale of its own"),
        (
            imagenet_main,
            {"gap_ft": True, "pruned_dir": root / "pruned"},
            "written by .*cifar10_main",
        ),
        (cifar10_main, {"gap_ft": True, "pruned_dir": root / "parent"}, "is not pruned"),
        (
            cifar10_main,
            {"gap_ft": True, "pruned_dir": root / "pruned", "rs": 14},
            "the pruned network has others",
        ),
        (cifar10_main, {"eqz": True, "eval_only": True, "pmcp": root / "parent"}, "in training"),
    ):
        with pytest.raises(InputError, match=message):
            recipe.recipe.run(given(**overrides))
    assert not (root / "never").exists()
    with pytest.raises(InputError, match="other settings: .*enable_kd is True, was False"):
        plain = settings(root, "parent", resnet_size=8, gap_train=True)
        cifar10_main.recipe.run(plain | {"enable_kd": True, "teacher_dir": root / "pruned"})
