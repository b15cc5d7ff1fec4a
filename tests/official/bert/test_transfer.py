"""`--recipe transfer` and `--fine_tune` on texts."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import official
from official.bert import run_classifier
from official.utils import InputError, predict

slow = pytest.mark.slow
TEXTS = [(f"{word} {word} {letter}", word) for word in ("good", "bad") for letter in "abcdefghijkl"]


def write(path, rows):
    path.write_text("\n".join(["text,label", *(f"{text},{label}" for text, label in rows)]))
    return path


@slow
def test_the_recipe_pools_as_sentence_transformers_do_and_exports_the_calibration(
    pretrained, tmp_path
):
    model = shutil.copytree(pretrained, tmp_path / "model")
    (model / "1_Pooling").mkdir()
    (model / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    (data := tmp_path / "data").mkdir()
    write(data / "train.csv", TEXTS)
    write(data / "test.csv", [("good good m", "good"), ("bad bad " * 60, "bad")])
    given = {"recipe": "transfer", "data_dir": data, "pmcp": model, "model_dir": tmp_path / "run"}
    result = run_classifier.recipe.run(given | {"train_epochs": 1})
    assert result["metrics"]["accuracy"] == 1 and result["test"]["data"]["examples"] == 2

    rows = predict(tmp_path / "run", [text for text, _ in TEXTS])
    assert [row["label"] for row in rows] == [label for _, label in TEXTS]
    assert 0.7 < np.mean([row["probability"] for row in rows]) < 0.95  # few were held out
    export = tmp_path / result["export"]["path"]
    assert json.loads((export / "config.json").read_text())["architectures"] == ["BertModel"]
    assert "classifier.weight" not in safetensors.numpy.load_file(export / "model.safetensors")


@slow
@pytest.mark.parametrize("kind", ["regression", "tagging"])
def test_fine_tune_fits_any_head(pretrained, tmp_path, no_export, kind):
    prices = [(text, 9e5 * (label == "good") + n + 0.5) for n, (text, label) in enumerate(TEXTS)]
    data = write(tmp_path / "prices.csv", prices)
    if kind == "tagging":
        sentences = (f"the O\n{text[-1]} O\nparis B-LOC\n\n" for text, _ in TEXTS)
        (data := tmp_path / "tags.conll").write_text("".join(sentences))
    given = {"fine_tune": True, "data_dir": data, "pmcp": pretrained, "md": tmp_path / "run"}
    metrics = run_classifier.recipe.run(given)["metrics"]
    assert metrics["f1"] == 1 if kind == "tagging" else metrics["rmse"] < 2e5
    assert not official.load(tmp_path / "run").network.non_trainable_weights


def test_fine_tuning_needs_weights(tmp_path):
    with pytest.raises(InputError, match="needs pretrained weights"):
        run_classifier.recipe.resolve({"fine_tune": True, "model_dir": tmp_path})
