"""The changes of docs/changing-a-model.md take effect, and a direct call keeps a trained head."""

import json

import numpy as np
import pytest
import tensorflow as tf

from official.resnet import cifar10_main, imagenet_main
from official.resnet.classifier import hub
from official.utils import InputContext
from official.utils.data.input_fn import compact_form
from official.utils.run.records.model_code import import_given
from tests.helpers import examples_in

PAGE = "changing-a-model.md"
SYNTHETIC = {"use_synthetic_data": True}


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    (path := tmp_path_factory.mktemp("page") / "changed.py").write_text(
        "\n".join(examples_in(PAGE))
    )
    return import_given(str(path))


def test_each_change_takes_at_most_ten_lines():
    assert max(len([*filter(None, each.splitlines())]) for each in examples_in(PAGE)) <= 10


def test_the_loss_gains_its_term_and_the_predictions_no_logits(page):
    images, labels, params = np.ones((2, 32, 32, 3), np.float32), [0, 1], {"resnet_size": 8}
    plain = page.restarting_model_fn(images, labels, "train", params)
    changed = page.model_fn(images, labels, "train", params, plain.networks)
    z_loss = 1e-4 * np.mean(np.logaddexp.reduce(plain.logits, axis=-1) ** 2)
    assert float(changed.loss - plain.loss) == pytest.approx(z_loss, rel=0.01)
    assert plain.predictions.keys() == {"classes", "probabilities"}
    assert float(plain.optimizers["resnet"].learning_rate) == pytest.approx(0.1)


@pytest.mark.parametrize("name", ["model_fn", "restarting_model_fn"])
def test_the_optimizers_take_the_rate_that_is_given(page, name):
    params = {"resnet_size": 8, "learning_rate": 0.037}
    spec = getattr(page, name)(np.ones((2, 32, 32, 3), np.float32), [0, 1], "train", params)
    assert float(spec.optimizers["resnet"].learning_rate) == pytest.approx(0.037)


@pytest.mark.slow
def test_a_run_with_every_change_resumes_and_exports_and_claims_no_sgd(page, tmp_path):
    given = SYNTHETIC | {"model_dir": tmp_path, "resnet_size": 8, "batch_size": 4}
    given |= {"network": "changed:gated_resnet", "bn_recompute_examples": 0, "train_steps": 2}
    page.recipe.run(given | {"max_train_steps": 1})
    result = page.recipe.run(given)
    assert result["global_step"] == 2
    exported = tf.saved_model.load(result["export"]["path"]).signatures["serving_default"]
    assert "logits" not in exported.structured_outputs
    assert (
        json.loads((tmp_path / "settings.json").read_text())["settings"]["optimizer"]
        == "(own code)"
    )
    stored = str(tf.train.list_variables(str(tmp_path / "checkpoints/ckpt-2")))
    assert "stage3_block1_gate" in stored


def noise(image, seed):
    return tf.cast(tf.random.stateless_uniform(image.shape, seed, 0, 256, tf.int32), tf.uint8)


@pytest.mark.parametrize(
    ("main", "more"), [(cifar10_main, {}), (imagenet_main, {"image_size": 32})]
)
def test_an_augmentation_has_a_seed_for_each_example_that_a_resume_repeats(main, more):
    def batches(is_training=True, step=0, augment=noise):
        options = {"context": InputContext(0, step), "params": SYNTHETIC | more, "augment": augment}
        return main.input_fn(is_training, None, 2, **options)

    whole = batches()
    compact, expand = compact_form(whole)
    (first, _), (second, _) = compact.take(2)
    assert len({each.numpy().tobytes() for each in (*first, *second)}) == 4
    np.testing.assert_allclose(next(iter(batches(step=1)))[0], expand(second), atol=1e-5)
    with pytest.raises(ValueError, match="augment must return uint8"):
        batches(augment=lambda image, seed: tf.cast(image, tf.float32))


@pytest.mark.parametrize("names", [["a", "#2", "c"], {"2": "c", "0": "a"}])
def test_timms_label_names_are_a_list_or_a_dict(tmp_path, names):
    (tmp_path / "config.json").write_text(json.dumps({"num_classes": 3, "label_names": names}))
    assert hub.label_names(str(tmp_path)) == ("a", "#2", "c")


@pytest.mark.hub
def test_a_direct_call_gives_timms_own_prediction():
    images = np.linspace(-2, 2, 64 * 64 * 3, dtype=np.float32).reshape(1, 64, 64, 3)
    params = {"pretrained_model_checkpoint_path": "timm/resnet18.a1_in1k"}
    (logits,) = imagenet_main.model_fn(images, None, "infer", params).logits
    assert logits.shape == (1000,)
    np.testing.assert_allclose(logits[:3], [-5.6285, -6.5789, -7.5742], atol=1e-3)
