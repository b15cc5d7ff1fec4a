"""The manual's ONNX clients, in an environment without TensorFlow, answer as `predict` does."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from official.bert import run_classifier
from official.bert.classifier import tagging, task_features
from official.bert.classifier.tasks import InputExample
from official.bert.pretrained.initial_model import ConfigAndTokenizer
from official.utils import InputError, predict
from official.utils.commands import export
from official.utils.export import onnx_graph
from tests import bert
from tests.helpers import ROOT, examples_in
from tests.images import sideways

pytestmark = pytest.mark.slow

PYTHON = Path(sys.prefix, "clients/bin/python")
TAGS = ["O", "PERSON", "PLACE"]  # without a prefix, each word is an entity of its own


def client(place, folder):
    """The words in each line that the manual's client of `place`/model.onnx prints."""
    if not PYTHON.exists():
        pytest.skip("needs the clients' environment, which `make test` creates")
    (code,) = [each for each in examples_in("export.md") if f'"{place}/model.onnx"' in each]
    code += "import importlib.util\nassert not importlib.util.find_spec('tensorflow')"
    done = subprocess.run([PYTHON, "-I", "-c", code], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [line.split() for line in done.stdout.splitlines()]


def exported(folder, place, head, labels, layer="classifier"):
    """A tiny BERT with this head, which is also written to `place`/model.onnx."""
    weights = {name: each for name, each in bert.tensors().items() if name.startswith("bert")}
    kernel = weights["bert.pooler.dense.weight"][: len(labels)]
    weights |= {f"{layer}.weight": kernel, f"{layer}.bias": np.zeros(len(labels), np.float32)}
    config = {"architectures": [f"BertFor{head}"], "id2label": dict(enumerate(labels))}
    source = str(bert.write_hugging_face(folder / "source", 1, weights, **config))
    export.main([source, "--format=onnx", f"--output={folder / place}/model.onnx"])
    return source


def test_an_image_client_gives_a_sideways_photo_of_any_size(tmp_path):
    run = str(ROOT / "tests/stored/format_1_imagenet")
    export.export(run, "onnx", str(tmp_path / "photos/model.onnx"))
    upright = np.random.default_rng(0).integers(0, 256, (9, 13, 3), np.uint8).repeat(7, 0)
    (tmp_path / "cat.jpg").write_bytes(sideways(upright.repeat(7, 1), 6, "PNG"))
    ((label, share),), (row,) = client("photos", tmp_path), predict(run, tmp_path / "cat.jpg")
    assert (label, float(share)) == (row["label"], pytest.approx(row["probability"], rel=1e-4))
    about = json.loads((tmp_path / "photos/model.onnx.json").read_text())
    assert "EXIF orientation" in about["first"] and about["input"]["dtype"] == "uint8"


def test_a_classifiers_client_gives_texts_and_pairs_of_any_length(tmp_path):
    source = exported(tmp_path, "reviews", "SequenceClassification", ["bad", "fair", "good"])
    found = [(label, float(share)) for label, share in client("reviews", tmp_path)]
    rows = predict(source, ["A good film.", "Bad."])
    assert found == [(row["label"], pytest.approx(row["probability"], abs=1e-5)) for row in rows]

    long = "the film is good " * 20 + "bad cafe " * 30  # three windows
    tokenizer = Tokenizer.from_file(str(tmp_path / "reviews/tokenizer.json"))
    for texts in ([long, "good"], [("where", long), (long, long), ("bad", "film")]):
        encoded = [(e.ids, e.attention_mask, e.type_ids) for e in tokenizer.encode_batch(texts)]
        names = ("input_ids", "attention_mask", "token_type_ids")
        inputs = dict(zip(names, np.swapaxes(encoded, 0, 1), strict=True))
        shares = onnx_graph.run((tmp_path / "reviews/model.onnx").read_bytes(), inputs)
        expected = [row["probability"] for row in predict(source, texts)]
        np.testing.assert_allclose(shares["probabilities"].max(1), expected, atol=1e-5)

    with pytest.raises(InputError, match="tokenizer.json exists.*--overwrite"):
        export.export(source, "onnx", str(tmp_path / "reviews/another.onnx"))
    with pytest.raises(InputError, match="export it as onnx or saved_model"):
        export.export(source, "keras", str(tmp_path / "model.keras"))


def test_a_taggers_client_gives_words(tmp_path):
    source = exported(tmp_path, "names", "TokenClassification", TAGS)
    found = client("names", tmp_path)
    (row,) = predict(source, " ".join(word for word, _ in found))
    expected = [[span["text"], tag] for span, tag in zip(row["spans"], row["label"], strict=True)]
    assert [each for each in found if each[1] != "O"] == expected != []


def test_a_client_for_questions_gives_a_passage(tmp_path):
    source = exported(tmp_path, "answers", "QuestionAnswering", "ab", "qa_outputs")
    (row,) = predict(source, ("Where is the cafe?", "The cafe is in Paris."))
    assert client("answers", tmp_path) == [row["label"].split()]


def test_a_byte_level_tokenizer_is_set_to_give_the_ids_of_training(tmp_path):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "a", "b", "Ġ", "Ġa"]
    own = Tokenizer(models.BPE({each: n for n, each in enumerate(pieces)}, [("Ġ", "a")]))
    own.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    own.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    given = {"init_checkpoint": bert.write_hugging_face(tmp_path), "task_name": "custom"}

    def for_client(**more):
        params = run_classifier.model_fn.resolve(given | {"max_seq_length": 9} | more)
        data = SimpleNamespace(bert=ConfigAndTokenizer(None, own), dev=None)
        text = run_classifier.serving(params, data).tokenized()
        return Tokenizer.from_str(text.tokenizer.to_str())

    words = tagging.convert([InputExample("", "a\nb\nab")], own, TAGS, 9)[0]
    tagger = for_client(problem_type="tagging", label_names=TAGS)
    assert tagger.encode(["a", "b", "ab"], is_pretokenized=True).ids == words.ids.tolist()
    for pair in (("a " * 20, None), ("b", "a " * 20), ("b " * 9, "a a")):
        cut = task_features.tokenize([InputExample("", *pair)], own, 9)[0]
        assert for_client(truncate=True).encode(*pair).ids == cut.ids.tolist()
