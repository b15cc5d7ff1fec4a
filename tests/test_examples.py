"""The programs in examples/ are short, use public names only, pass `check`, and compute right."""

import ast
import re

import numpy as np
import pytest
import tensorflow as tf

import official.utils
from benchmarks.examples import bigram_perplexity
from official.utils import Estimator, InputError, Outcome
from official.utils.check import command
from official.utils.run.records.model_code import import_given
from tests.helpers import ROOT

NAMES = sorted(path.stem for path in ROOT.glob("examples/*.py"))


def example(name):
    return import_given(f"{ROOT}/examples/{name}.py")


@pytest.mark.parametrize("name", NAMES)
def test_an_example_is_short_and_imports_what_the_manual_names(name):
    source = (ROOT / f"examples/{name}.py").read_text()
    assert len(source.splitlines()) <= 150
    imports = (each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.ImportFrom))
    used = {alias.name for each in imports if "official" in each.module for alias in each.names}
    used |= {*re.findall(r"\w+_main\.\w+", source)}
    manual = "".join(path.read_text() for path in ROOT.glob("docs/*.md"))
    assert "Recipe" in used
    assert not [each for each in used - {*official.utils.__all__} if each not in manual]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_an_example_passes_check(name, one_block):
    findings = list(command.check(example(name).recipe))
    others = [(each.status, each.check) for each in findings if each.status != "pass"]
    # Each replica of the diffusion model draws its own noise.
    assert others == [("skip", "one replica equals two")] * (name == "diffusion"), findings


@pytest.mark.slow
def test_the_gpt_scores_each_held_out_character_once_and_writes_a_sample(tmp_path):
    gpt, text = example("char_gpt"), ("Zwölf Boxkämpfer jagen Viktor. " * 7).encode()
    (tmp_path / "book.txt").write_bytes(text)
    places = {"data_dir": tmp_path, "model_dir": tmp_path / "run", "export": False}
    params = gpt.recipe.resolve(gpt.small | places | {"window": 5, "batch_size": 2})
    networks = {}

    class Keep:
        def begin(self, run):
            networks.update(run.networks)

    result = gpt.recipe.run(params, hooks=[Keep()])
    held_out, losses = list(text[len(text) * 9 // 10 - 1 :]), []
    for place in range(1, len(held_out)):  # A character at a time, so none can see a later one.
        before = held_out[(place - 1) // 5 * 5 : place]
        logits = networks["gpt"](np.array([before]))[0, -1]
        losses.append(-tf.nn.log_softmax(logits)[held_out[place]])
    assert len(losses) == 24  # so the last window is padded, and the last batch partial
    assert result["metrics"]["perplexity"] == pytest.approx(np.exp(np.mean(losses)), rel=1e-5)
    assert len((tmp_path / "run/sample_00020.txt").read_bytes()) >= 200
    with pytest.raises(InputError, match="needs .txt files of 640 bytes"):
        gpt.load(True, params.replace(window=64))


def test_the_bigram_model_knows_only_the_last_character():
    ids, next_ids = np.tile([0, 1, 0, 2], 5000), np.tile([1, 0, 2, 0], 5000)
    test = np.array([0, 1, 7]), np.array([2, 0, -1])  # a half, a certainty and padding
    assert bigram_perplexity((ids, next_ids), test) == pytest.approx(2**0.5, rel=1e-3)


def test_a_perfect_unet_walks_from_any_noise_to_its_one_image():
    diffusion = example("diffusion")
    image = tf.random.stateless_uniform(diffusion.SHAPE, (1, 2), -1, 1)

    def unet(inputs, training=False):
        noisy, angle = inputs
        return (tf.cos(angle) * noisy - image) / tf.sin(angle)

    def predict(input_fn):
        (noise,) = input_fn()
        spec = diffusion.model_fn(noise, None, "infer", {}, {"unet": unet})
        return [{"images": each} for each in spec.predictions["images"]]

    spec = diffusion.model_fn(tf.stack([image] * 4), None, "eval", {}, {"unet": unet})
    assert spec.loss < 1e-4
    expected = np.tile((image + 1) * 127.5, (8, 8, 1))
    np.testing.assert_allclose(diffusion.grid(Outcome(None, predict)), expected, atol=0.51)


@pytest.mark.slow
def test_mocos_teacher_starts_as_the_student_and_follows_it(tmp_path, one_block):
    moco = example("moco")
    given = moco.small | {"teacher_decay": 0.75, "train_steps": 10**6}
    experiment = moco.plan(moco.recipe.resolve(given))
    estimator = Estimator(moco.model_fn, tmp_path, params=experiment.params.settled())

    def weights(name):
        return np.concatenate([np.ravel(e) for e in estimator.networks[name].trainable_weights])

    first = weights("student")
    estimator.train(experiment.train_input_fn, steps=1)
    assert np.abs(weights("student") - first).max() > 1e-3
    expected = 0.75 * first + 0.25 * weights("student")
    np.testing.assert_allclose(weights("teacher"), expected, atol=1e-6)
