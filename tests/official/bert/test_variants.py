"""DistilBERT and RoBERTa, made from the tests' BERT by renaming, and files from the hub."""

import json
import re

import numpy as np
import pytest
import safetensors.numpy
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from official.bert import load_pretrained
from official.bert import run_classifier as main
from official.bert.classifier import task_features
from official.bert.classifier.tasks import InputExample
from official.bert.pretrained import sources, weight_names
from official.bert.pretrained.initial_model import choose_tokenizer
from official.utils import InputError, hub_files
from tests import bert

TO_DISTILBERT = {
    r"^bert\.encoder": "distilbert.transformer",
    r"^bert\.embeddings": "distilbert.embeddings",
    r"self\.(.)\w+": r"\1_lin",
    r"attention\.output\.dense": "attention.out_lin",
    r"attention\.output\.LayerNorm": "sa_layer_norm",
    r"intermediate\.dense": "ffn.lin1",
    r"output\.dense": "ffn.lin2",
    r"output\.LayerNorm": "output_layer_norm",
    r"^bert\.pooler\.dense": "pre_classifier",
}
TO_ROBERTA = {
    r"^classifier": "classifier.out_proj",
    r"^bert\.pooler": "classifier",
    "^bert": "roberta",
}


def with_classifier():
    weights = {name: each for name, each in bert.tensors().items() if name.startswith("bert")}
    head = weights["bert.pooler.dense.weight"][:2]
    return weights | {"classifier.weight": head, "classifier.bias": head[:, 0].copy()}


def renamed(weights, table):
    for pattern, replacement in table.items():
        weights = {re.sub(pattern, replacement, name): each for name, each in weights.items()}
    return weights


def assert_classifies_and_exports(folder, logits, tensors):
    spec = main.classifier_model_fn(bert.features(), None, "infer", {"init_checkpoint": folder})
    shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    np.testing.assert_allclose(spec.predictions["probabilities"], shares, atol=1e-5)
    params = main.classifier_model_fn.resolve({"init_checkpoint": folder, "max_seq_length": 9})
    written = main.serving(params).extra_files(spec.networks)
    np.testing.assert_equal(safetensors.numpy.load(written["model.safetensors"]), tensors)
    assert json.loads(written["tokenizer_config.json"])["model_max_length"] == 9
    return json.loads(written["config.json"])


def test_distilbert_has_no_segments_and_a_relu_before_its_classifier(tmp_path):
    weights = with_classifier()
    weights["bert.embeddings.token_type_embeddings.weight"] *= 0
    tensors = renamed({k: v for k, v in weights.items() if "token_type" not in k}, TO_DISTILBERT)
    bert.write_hugging_face(tmp_path, weights=tensors)
    config = {"model_type": "distilbert", "vocab_size": 72, "dim": 16, "hidden_dim": 32}
    config |= {"n_layers": 1, "n_heads": 2, "max_position_embeddings": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    reference = bert.Reference(weights)
    pooled = reference.linear("bert.pooler.dense", reference.sequence(**bert.features())[:, 0])
    written = assert_classifies_and_exports(
        tmp_path, reference.linear("classifier", pooled.clip(0)), tensors
    )
    assert config.items() <= written.items()


def test_roberta_skips_two_positions_and_has_its_own_marks(tmp_path):
    weights = with_classifier()
    bert.write_hugging_face(
        tmp_path, 1, tensors := renamed(weights, TO_ROBERTA), model_type="roberta"
    )
    words = {word: n for n, word in enumerate(["<s>", "<pad>", "</s>", "<unk>", "a", "b"])}
    tokenizer = Tokenizer(models.WordLevel(words, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    positions = "bert.embeddings.position_embeddings.weight"
    reference = bert.Reference(weights | {positions: weights[positions][2:]})
    pooled = reference.pooled(**bert.features() | {"segment_ids": np.zeros((3, 9), int)})
    written = assert_classifies_and_exports(
        tmp_path, reference.linear("classifier", pooled), tensors
    )
    assert written["architectures"] == ["RobertaForSequenceClassification"]
    pair = [InputExample("", "a a a", "b")]
    rows, _ = task_features.tokenize(pair, load_pretrained(tmp_path)[1], 7)
    assert (rows.ids.tolist(), rows.first_lengths.tolist()) == ([0, 4, 4, 2, 2, 5, 2], [5])


def test_a_head_for_tokens_is_never_taken_for_one_of_texts(tmp_path):
    bert.write_hugging_face(
        tmp_path, 1, with_classifier(), architectures=["BertForTokenClassification"]
    )
    with pytest.raises(InputError, match="such as bert/classifier/kernel"):
        params = {"init_checkpoint": tmp_path, "eval_only": True}
        main.classifier_model_fn(bert.features(), None, "infer", params)
    assert f"{weight_names.TAGGER}kernel" in sources.locate(str(tmp_path)).weights()


def test_shards_give_what_one_file_does(pretrained, tmp_path):
    (bert.write_hugging_face(tmp_path) / "model.safetensors").unlink()
    places = {name: f"part-{n % 2}.safetensors" for n, name in enumerate(bert.tensors())}
    for part in set(places.values()):
        own = {name: each for name, each in bert.tensors().items() if places[name] == part}
        safetensors.numpy.save_file(own, tmp_path / part)
    (tmp_path / hub_files.SHARD_INDEX).write_text(json.dumps({"weight_map": places}))
    np.testing.assert_equal(
        *(sources.locate(str(each)).weights() for each in (tmp_path, pretrained))
    )
    (tmp_path / hub_files.SHARD_INDEX).write_text('{"weight_map": {"a": "../other"}}')
    with pytest.raises(InputError, match="files beside it"):
        load_pretrained(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"tokenizer_class": "BertJapaneseTokenizer"},
        {"cls_token": "<s>"},
        {"additional_special_tokens": ["a"]},
    ],
)
def test_a_tokenizer_that_would_be_misread_is_refused(tmp_path, options):
    (bert.write_hugging_face(tmp_path) / "tokenizer_config.json").write_text(json.dumps(options))
    with pytest.raises(InputError, match=next(iter(options))):
        load_pretrained(tmp_path)


@pytest.mark.hub
def test_roberta_is_found_without_its_owner_and_at_a_revision():
    tokenizer = choose_tokenizer(sources.locate("roberta-base@main"), None, None)
    assert tokenizer.encode("Hello world").ids == [0, 31414, 232, 2]
