import json
import socket

import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from scipy.special import log_softmax

from official.bert import BertConfig, load_pretrained, run_pretraining, run_squad, tokenization
from official.bert.pretrained.initial_model import ConfigAndTokenizer
from official.bert.run_classifier import ClassifierSettings, classifier_model_fn
from official.bert.run_pretraining import pretraining_model_fn
from official.bert.run_squad import squad_model_fn
from official.models.bert import BertEncoder
from official.utils import Estimator, InputError
from tests import bert

FEATURES = bert.features()


def basis(**settings):
    return ConfigAndTokenizer.of(ClassifierSettings.create(settings))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize("form", ["hugging face", "original", "original's folder"])
def test_each_format_gives_the_papers_outputs(tmp_path, form, log, monkeypatch):
    monkeypatch.setattr(socket, "socket", None)  # a local model needs no network
    source = (bert.write_hugging_face if form == "hugging face" else bert.write_original)(
        tmp_path, 2
    )
    encoder, tokenizer = load_pretrained(tmp_path if "folder" in form else source)
    reference = bert.Reference(bert.tensors(2), tanh_gelu=form != "hugging face")
    outputs = encoder(FEATURES)
    assert_close(outputs["sequence_output"], reference.sequence(**FEATURES))
    assert_close(outputs["pooled_output"], reference.pooled(**FEATURES))
    assert tokenizer.encode("Playing CAFÉ").tokens == ["[CLS]", "play", "##ing", "cafe", "[SEP]"]
    assert "31 variables loaded, 0 missing, 0 reset, 7 unused" in log.text


def test_skipping_padding_and_later_tokens_changes_no_output_and_no_gradient(tmp_path):
    full, _ = load_pretrained(bert.write_hugging_face(tmp_path, 2))
    lean = BertEncoder(full.config, skip_padding=True)
    lean.set_weights(full.get_weights())
    real = FEATURES["input_mask"] > 0
    assert_close(lean(FEATURES)["sequence_output"][real], full(FEATURES)["sequence_output"][real])
    gradients = []
    for encoder in (full, lean):
        with tf.GradientTape() as tape:
            pooled = encoder(FEATURES, pooled_only=encoder is lean)["pooled_output"]
        gradients.append(map(tf.convert_to_tensor, tape.gradient(pooled, encoder.weights)))
    for one, other in zip(*gradients, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-4)


def test_the_encoder_is_a_layer_like_any_other(pretrained):
    encoder, _ = load_pretrained(pretrained)
    inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in FEATURES}
    model = keras.Model(inputs, encoder(inputs)["pooled_output"])
    assert_close(model(FEATURES), bert.Reference(bert.tensors()).pooled(**FEATURES))
    with pytest.raises(ValueError, match="has 65 tokens; the model has 64 positions"):
        encoder({"input_ids": np.zeros((1, 65), int)})


def test_a_bare_half_precision_model_with_only_tokenizer_json(tmp_path, tokenizer):
    weights = {
        name.removeprefix("bert.").replace("Norm.weight", "Norm.gamma"): tensor
        for name, tensor in bert.tensors().items()
        if name.startswith("bert.")
    }
    weights = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in weights.items()}
    weights["embeddings.position_ids"] = np.arange(bert.POSITIONS)
    bert.write_hugging_face(tmp_path, weights=weights)
    padding = type(tokenizer).from_str(tokenizer.to_str())
    padding.enable_padding(length=20)
    padding.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "vocab.txt").unlink()
    encoder, loaded = load_pretrained(tmp_path)
    assert loaded.encode("Good film").ids == [2, 5, 7, 3]
    expected = bert.Reference(bert.tensors()).pooled(**FEATURES)
    np.testing.assert_allclose(encoder(FEATURES)["pooled_output"], expected, atol=0.05)


def test_the_pretraining_heads_load_and_give_the_papers_loss(tmp_path):
    masked = {
        "masked_lm_positions": np.array([[1, 7], [2, 0], [3, 4]], np.int32),
        "masked_lm_ids": np.array([[9, 8], [7, 0], [6, 5]], np.int32),
        "masked_lm_weights": np.array([[1, 1], [1, 0], [1, 1]], np.float32),
        "next_sentence_labels": np.array([[0], [1], [1]], np.int32),
    }
    params = {"init_checkpoint": bert.write_original(tmp_path)}
    spec = pretraining_model_fn(FEATURES | masked, None, "eval", params)
    reference, rows = bert.Reference(bert.tensors(), tanh_gelu=True), np.arange(3)[:, None]
    chosen = reference.sequence(**FEATURES)[rows, masked["masked_lm_positions"]]
    hidden = reference.gelu(reference.linear("cls.predictions.transform.dense", chosen))
    logits = reference.norm("cls.predictions.transform", hidden) @ reference.table("word").T
    logs = log_softmax(logits + reference.weights["cls.predictions.bias"], -1)
    words = logs[rows, [0, 1], masked["masked_lm_ids"]][masked["masked_lm_weights"] > 0]
    pairs = log_softmax(reference.linear("cls.seq_relationship", reference.pooled(**FEATURES)), -1)
    assert_close(spec.loss, -words.mean() - pairs[rows, masked["next_sentence_labels"]].mean())


def test_the_originals_fine_tuned_heads_load(tmp_path):
    kernel, bias = np.float32(np.arange(2 * bert.SIZE).reshape(2, -1) / 50), np.float32([1, -1])
    heads = {"output_weights": kernel, "output_bias": bias}
    heads |= {f"cls/squad/{name}": tensor for name, tensor in heads.items()}
    params = {"init_checkpoint": bert.write_original(tmp_path, **heads), "eval_only": True}
    reference = bert.Reference(bert.tensors(), tanh_gelu=True)
    shares = classifier_model_fn(FEATURES, None, "infer", params).predictions["probabilities"]
    assert_close(np.log(shares), log_softmax(reference.pooled(**FEATURES) @ kernel.T + bias, -1))
    ends = squad_model_fn(FEATURES, None, "infer", params).predictions["end_logits"].numpy()
    expected = reference.sequence(**FEATURES) @ kernel[1] + bias[1]
    assert_close(ends[:, :9], np.where(FEATURES["input_mask"], expected, -10_000))
    assert ends.shape == (3, 384)


def test_a_classifier_is_matched_to_the_labels_by_name(tmp_path):
    head = {
        "classifier.weight": np.zeros((3, bert.SIZE), "f"),
        "classifier.bias": np.float32([0, 1, 2]),
    }
    names = {"0": "ENTAILMENT", "1": "NEUTRAL", "2": "CONTRADICTION"}
    bert.write_hugging_face(tmp_path, weights=bert.tensors() | head, id2label=names)

    def bias(labels, **more):
        params = {"init_checkpoint": tmp_path, "label_names": labels} | more
        return classifier_model_fn(FEATURES, None, "infer", params).networks["bert"].classifier.bias

    assert bias(["contradiction", "entailment", "neutral"]).numpy().tolist() == [2, 0, 1]
    assert bias(["red", "green", "blue"], eval_only=False).numpy().tolist() == [0, 0, 0]
    with pytest.raises(InputError, match="2 missing.*classifier.*no head for these labels"):
        bias(["red", "green", "blue"])


def test_an_estimator_warns_that_it_would_predict_with_a_new_head(pretrained, log):
    Estimator(classifier_model_fn, params={"init_checkpoint": pretrained}).restore()
    assert "using an untrained head" in log.text


@pytest.mark.parametrize("main", [run_squad, run_pretraining])
def test_a_builders_arguments_reach_its_model_fn(pretrained, main):
    config = BertConfig.from_json_file(pretrained / "config.json")
    model_fn = main.model_fn_builder(config, pretrained, 0.5, 40, 4, False, False)
    params, positions = model_fn.resolve({}), {"masked_lm_positions": np.ones((3, 1), np.int32)}
    assert (params.learning_rate, params.total_steps, params.warmup_steps) == (0.5, 40, 4)
    spec = model_fn(FEATURES | positions, None, "infer", {"eval_only": False})
    encoder = spec.networks["bert"].encoder
    assert_close(encoder.embeddings.words, bert.Reference(bert.tensors()).table("word"))


def test_weights_of_another_depth_are_refused_with_counts(tmp_path):
    bert.write_hugging_face(tmp_path, 1, weights=bert.tensors(2))
    with pytest.raises(InputError, match="19 variables matched, 0 missing .* 12 unused"):
        load_pretrained(tmp_path)


def test_casing_comes_with_the_model(tmp_path):
    model = bert.write_hugging_face(tmp_path)
    with pytest.raises(InputError, match="do_lower_case is False, but .* is uncased"):
        basis(init_checkpoint=model, do_lower_case=False)
    (model / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    assert basis(init_checkpoint=model).tokenizer.encode("Good").tokens[1] == "[UNK]"
    model = bert.write_original(tmp_path / "original").parent
    bert.write_vocabulary(model / "vocab.txt", [*bert.VOCABULARY[:-1], "Good"])
    assert basis(init_checkpoint=model).tokenizer.encode("Good").tokens[1] == "Good"
    with pytest.raises(InputError, match="do_lower_case is True, but .* is cased"):
        basis(init_checkpoint=model, do_lower_case=True)


def test_files_may_repeat_the_model_but_not_contradict_it(pretrained, tmp_path):
    config, vocabulary = tmp_path / "config.json", tmp_path / "vocab.txt"
    given = {"init_checkpoint": pretrained, "bert_config_file": config, "vocab_file": vocabulary}
    vocabulary.write_bytes("\r\n".join(bert.VOCABULARY).encode("utf-8-sig"))
    config.write_text(json.dumps(bert.config() | {"hidden_dropout_prob": 0.3}))
    assert basis(**given).config.hidden_dropout_prob == 0.3
    config.write_text(json.dumps(bert.config() | {"num_attention_heads": 4}))
    with pytest.raises(InputError, match="num_attention_heads is 4, but .* has 2"):
        basis(**given)
    config.write_text(json.dumps(bert.config()))
    bert.write_vocabulary(vocabulary, bert.VOCABULARY[::-1])
    with pytest.raises(InputError, match="vocab.txt is not the vocabulary of"):
        basis(**given)
    bert.write_vocabulary(vocabulary, [*bert.VOCABULARY, "more"])
    with pytest.raises(InputError, match="has 73 tokens; vocab_size is 72"):
        basis(bert_config_file=config, vocab_file=vocabulary)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", '{"vocab_size": 72, "model_type": "gpt2"}', "'gpt2', and none of bert"),
        ("config.json", '{"vocab_size": "72"}', "config.json: vocab_size must be a count"),
        ("config.json", '{"vocab_size": 72, "hidden_size": 7}', "multiple of num_attention_heads"),
        ("added_tokens.json", '{"<url>": 75}', "token '<url>' has id 72, not 75"),
        ("vocab.txt", "a\t1\nb\t2\n", "vocab.txt: not a BERT vocabulary"),
        ("model.safetensors", "version https://git-lfs", "model.safetensors: cannot be read"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (bert.write_hugging_face(tmp_path) / name).write_text(content)
    with pytest.raises(InputError, match=message):
        load_pretrained(tmp_path)


def test_what_is_no_model_is_named(tmp_path):
    with pytest.raises(InputError, match="is no checkpoint, folder or Hugging Face name"):
        load_pretrained("uncased_L-12/bert_model.ckpt")
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(InputError, match=r"\.bin files are not read"):
        load_pretrained(tmp_path)


def test_a_config_survives_its_file(tmp_path):
    config = BertConfig.from_dict(bert.config() | {"model_type": "bert", "use_cache": True})
    (tmp_path / "config.json").write_text(config.to_json_string())
    assert BertConfig.from_json_file(tmp_path / "config.json") == config
    assert not config.approximate_gelu


def test_a_token_that_is_listed_twice_keeps_the_later_ids_in_place(tmp_path):
    path = bert.write_vocabulary(tmp_path / "vocab.txt", ["a", *bert.VOCABULARY, "\u2028", "zoo"])
    path.write_text(tokenization.to_files(tokenization.from_vocab_file(path))["vocab.txt"])
    assert tokenization.from_vocab_file(path).token_to_id("zoo") == len(bert.VOCABULARY) + 2


@pytest.mark.hub
def test_the_hubs_tiny_bert_fills_in_a_word():
    name = "google/bert_uncased_L-2_H-128_A-2"
    tokenizer = basis(init_checkpoint=name).tokenizer
    assert tokenizer.encode("Hello, World!").ids == [101, 7592, 1010, 2088, 999, 102]
    ids = np.array([tokenizer.encode("He is the president of the United [MASK].").ids])
    features = {"input_ids": ids, "input_mask": np.ones_like(ids), "segment_ids": 0 * ids}
    features["masked_lm_positions"] = np.array([[8]])
    spec = pretraining_model_fn(features, None, "infer", {"init_checkpoint": name})
    assert tokenizer.id_to_token(int(spec.predictions["masked_lm_ids"][0, 0])) == "states"


def test_spaces_after_a_vocabulary_are_no_token(tmp_path):
    (tmp_path / "vocab.txt").write_text("[UNK]\n[CLS]\n[SEP]\n  \n")
    assert tokenization.read_vocabulary(str(tmp_path / "vocab.txt")) == ["[UNK]", "[CLS]", "[SEP]"]
