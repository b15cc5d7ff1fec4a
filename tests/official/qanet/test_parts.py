"""The network, the vocabulary, the examples and the settings, each alone."""

import itertools
import json
import shutil

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from official.models.qanet import UNKNOWN, QANetConfig
from official.qanet import answers, qanet_main, upstream, vocabulary
from official.qanet.data import read_questions
from official.qanet.examples import Examples
from official.qanet.network_settings import Network
from official.qanet.qanet_main import QANetSettings
from official.qanet.vocabulary import Vocabulary
from official.utils import InputContext, InputError
from official.utils.data.squad import Answer, Question
from official.utils.flags import command_line
from tests.helpers import ROOT, write_squad

TINY = {"vocabulary_size": 9, "word_dim": 6, "char_dim": 4, "hidden_size": 8, "num_heads": 2}
TINY |= {"model_blocks": 2, "model_convs": 1, "embedding_convs": 1, "max_word_length": 5}


def network(**params):
    return qanet_main.qanet_model_fn.networks_fn(TINY | params)["qanet"]


def features(context, question):
    words = {"context_words": np.int32([context]), "question_words": np.int32([question])}
    chars = {k.replace("words", "chars"): np.repeat(v[..., None], 5, -1) for k, v in words.items()}
    return words | chars


def test_padding_changes_no_logit_and_the_question_and_the_characters_do():
    qanet, plain = network(), features([2, 3, 1, 4], [5, 3])
    logits = np.array(qanet(plain))
    padded = np.array(qanet(features([2, 3, 1, 4, 0, 0, 0], [5, 3, 0])))
    np.testing.assert_allclose(padded[..., :4], logits, atol=1e-4)
    assert padded[..., 4:].max() < -1000
    for other in (
        features([2, 3, 1, 4], [5, 4]),
        plain | {"context_chars": 9 - plain["context_chars"]},
    ):
        assert np.abs(qanet(other) - logits).max() > 1e-3


def shapes(params, name):
    qanet = qanet_main.qanet_model_fn.networks_fn({"vocabulary_size": 9} | params)["qanet"]
    return {each: [tuple(w.shape) for w in qanet.weights if each in w.path] for each in name}, qanet


def test_the_default_is_the_papers_model_and_the_recipe_upstreams():
    names = ("depthwise", "qkv/kernel", "highway/kernel", "char_conv/kernel", "up/kernel")
    paper, qanet = shapes({}, names)
    assert paper["depthwise"] == [(1, 7, 128, 1)] * 4 + [(1, 5, 128, 1)] * 14
    assert (len(paper["qkv/kernel"]), qanet.passes) == (8, 3)
    assert (paper["highway/kernel"], paper["char_conv/kernel"]) == (
        [(500, 1000)] * 2,
        [(5, 200, 200)],
    )
    skips = [each.skip.rate for each in qanet.model_encoder.sublayers]
    np.testing.assert_allclose(skips, np.arange(1, 29) / 280)
    cut, qanet = shapes({"recipe": "upstream"}, names)
    assert (cut["depthwise"], cut["up/kernel"]) == ([(1, 7, 128, 1)] * 6, [(128, 256)] * 2)
    assert (cut["highway/kernel"], cut["char_conv/kernel"], qanet.passes) == ([], [], 4)


def test_the_remaining_sizes_take_effect():
    params = TINY | {"embedding_kernel_size": 3, "max_answer_length": 1, "beta_2": 0.5}
    batch = features([2, 3, 1, 4, 5, 6, 7, 8], [5]) | dict.fromkeys(("start", "end"), np.int32([1]))
    spec = qanet_main.qanet_model_fn(batch, None, "train", params)
    convolution, attention, _ = spec.networks["qanet"].embedding_encoder.sublayers
    assert (convolution.depthwise.shape, attention.heads) == ((1, 3, 8, 1), 2)
    assert (spec.optimizers["qanet"].beta_2, spec.predictions["start"]) == (
        0.5,
        spec.predictions["end"],
    )
    asked = [Question(str(n), "abcdefg", "a " * (9 - n)) for n in range(3)]
    for steps, rows in ((None, [7, 8]), (1, [9, 8])):  # a capped evaluation keeps the file's order
        dev = examples(asked, max_word_length=6, eval_batch_size=2, max_eval_steps=steps)
        first = next(iter(dev.input_fn()))
        assert np.count_nonzero(first["context_words"], axis=1).tolist() == rows
    assert first["question_chars"][0, 0].numpy().tobytes().decode("utf-32") == "abcdef"


@pytest.mark.slow
def test_each_dropout_acts_in_training_only():
    names = [f"{each}_dropout" for each in ("word", "char", "layer", "attention", "output")]
    off = dict.fromkeys([*names, "stochastic_depth"], 0) | {"model_blocks": 1, "model_passes": 2}
    batch = features([2, 3, 1, 4], [5, 3])
    for name in [None, *names, "stochastic_depth"]:
        qanet = network(**off | ({name: 0.5} if name else {}))
        assert np.array_equal(qanet(batch, training=True), qanet(batch)) == (name is None)


def test_the_optimizer_and_the_loss_follow_their_settings():
    params = TINY | {"opt": {"lr": 0.5, "warmup_steps": 15, "grad_clip_norm": 2, "epsilon": 0.1}}
    batch = features([2, 3, 1], [5]) | {"start": np.int32([1]), "end": np.int32([2])}
    spec = qanet_main.qanet_model_fn(batch, None, "train", params | {"l2_reg": 2})
    adam, rates = spec.optimizers["qanet"], []
    for step in (0, 2, 14, 999):
        adam.iterations.assign(step)
        rates.append(float(adam.learning_rate))
    assert rates == pytest.approx([0.125, 0.25, 0.5, 0.5])
    assert (adam.global_clipnorm, adam.epsilon, adam.beta_1) == (2, 0.1, 0.8)
    squares = sum(np.sum(each.numpy() ** 2) for each in spec.networks["qanet"].trainable_variables)
    assert float(spec.terms("qanet")[1]) == pytest.approx(squares, rel=1e-5)


@given(st.integers(1, 9), st.integers(1, 12), st.integers(0, 99))
def test_the_best_span_is_the_best_of_all_that_are_short_enough(length, longest, seed):
    starts, ends = np.random.default_rng(seed).normal(size=(2, length)).astype(np.float32)
    spans = [(a, b) for a in range(length) for b in range(a, min(length, a + longest))]
    found = answers.best_span(tf.constant([starts]), tf.constant([ends]), longest)
    expected = max(spans, key=lambda span: starts[span[0]] + ends[span[1]])
    assert (found["start"][0], found["end"][0]) == expected


def examples(questions, is_training=False, **params):
    words = Vocabulary.learned(each.passage for each in questions)
    return Examples(questions, words, QANetSettings(**params), is_training=is_training)


@given(st.integers(1, 40), st.integers(2, 9), st.data())
def test_an_answer_anywhere_in_a_long_passage_maps_back_to_its_text(length, room, data):
    words = [f"wörd{n}" for n in range(length)]
    passage, answer = "  ".join(words) + " .", data.draw(st.sampled_from(words))
    dev = examples(
        [Question("q", "?", passage, (Answer(answer, passage.index(answer + " ")),))],
        max_length=room,
    )
    rows = dev._rows
    spans = {"row": np.arange(len(rows)), "score": rows["start"] >= 0}
    spans |= {name: rows[name].clip(0) for name in ("start", "end")}
    assert dev.answers(spans) == {"q": answer}
    assert rows["context_length"].max() <= room


def test_batches_are_bucketed_cover_the_epoch_and_resume():
    questions = [
        Question(str(n), "a b c", "a " * (1 + n % 16), (Answer("a", 0),)) for n in range(64)
    ]
    train = examples(
        questions, True, max_length=16, length_buckets=4, batch_size=4, max_question_length=2
    )
    batches = list(train.input_fn().take(20))
    assert sorted(itertools.chain(*(each["row"].numpy() for each in batches[:16]))) == list(
        range(64)
    )
    widths = [each["context_words"].shape[1] for each in batches[:16]]
    assert sorted(widths) == sorted([4, 8, 12, 16] * 4) != widths
    assert max(np.sum(each["context_words"] == 0, axis=1).max() for each in batches) == 3
    assert batches[0]["question_chars"][0, :, :2].numpy().tolist() == [[97, 0], [98, 0]]
    resumed = next(iter(train.input_fn(InputContext(start_step=19))))
    np.testing.assert_array_equal(resumed["row"], batches[19]["row"])


GLOVE = "the 1 2\nParis 3 -4e-1\n. . . 0 0\nparis 5 6\nthe 9 9\n"


@pytest.mark.parametrize(
    "text",
    [GLOVE, "5 2\n" + GLOVE.replace("\n", " \n"), "\ufeff" + GLOVE.replace("\n", "\r\n") + "\n"],
    ids=["glove", "fasttext", "windows"],
)
def test_vector_files(tmp_path, text):
    (tmp_path / "v").write_bytes(text.encode())
    words = Vocabulary.of_vectors(str(tmp_path / "v"), [])
    ids = words.ids(["The", "Paris", "PARIS", "Rome"])
    np.testing.assert_allclose(words.vectors[ids], [[1, 2], [3, -0.4], [5, 6], [0, 0]])
    assert ids[-1] == UNKNOWN


def test_a_vocabulary_reads_back_whole(tmp_path):
    words = Vocabulary.learned(["A \ufeff b \x00 once", "a B\ufeff\x00"])
    (tmp_path / "v").write_text(words.as_text(), "utf-8")
    assert Vocabulary.read(str(tmp_path / "v")).words[2:] == ["a", "\ufeff", "b", "\x00"]


def test_rare_vectors_are_kept_only_for_the_training_text(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "COMMON_WORDS", 1)
    (tmp_path / "v").write_text("a 1\nb 2\nc 3\n")
    assert Vocabulary.of_vectors(str(tmp_path / "v"), ["C!"]).words[2:] == ["a", "c"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a 1 2\nb 1\n", "line 2: has 1 numbers, and the lines before 2"),
        ("a 1 2\nb 1 2 3\n", "line 2: has 3 numbers"),
        ("2 3\na 1 2\n", "line 2: has 2 numbers"),
        ("a 1,5 2\n", "line 1: could not convert"),
        ("a nan 2\n", "line 1: has a number that is not finite"),
        ("a,1,2\n", "line 1: needs a word and"),
        ("\n", "holds no word vectors"),
    ],
)
def test_a_bad_vector_file_is_named_with_its_line(tmp_path, text, message):
    (tmp_path / "v").write_text(text)
    with pytest.raises(InputError, match=message):
        Vocabulary.of_vectors(str(tmp_path / "v"), [])


def resolve(*arguments):
    given = command_line.overrides_from_arguments(QANetSettings, list(map(str, arguments)))
    return qanet_main.recipe.resolve(given)


def test_upstreams_config_flags(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"steps_per_epoch": 7, "opt": {"lr": 0.5, "warmup_steps": 3}}))
    settings = resolve(
        "--config_file", path, "--config", "opt.lr=0.25,dataset.max_length=9,num_epochs=2"
    )
    assert (settings.learning_rate, settings.warmup_steps, settings.max_length) == (0.25, 3, 9)
    assert settings.total_steps == 14
    path.write_text(json.dumps(upstream.config_of(settings)))
    assert resolve("--config_file", path) == settings
    with pytest.raises(
        InputError, match="--config: unknown setting 'opt.lrr'; did you mean 'opt.lr'"
    ):
        resolve("--config", "opt.lrr=1")
    assert resolve("--stop_threshold=0.5").mode == "train_and_eval"
    assert (resolve("--eval_only").mode, resolve("--mode=predict").eval_only) == ("eval", True)


def rates(params, *steps):
    adam, found = qanet_main.optimizers(params)["qanet"], []
    for step in steps:
        adam.iterations.assign(step)
        found.append(float(adam.learning_rate) / params.learning_rate)
    return found


def test_the_upstream_recipe_warms_up_linearly_from_zero():
    assert rates(resolve("--recipe=upstream"), 0, 10, 1000, 2000) == pytest.approx([0, 0.01, 1, 1])
    assert rates(resolve("--recipe=upstream", "--warmup_steps=0"), 0) == pytest.approx([1])
    assert rates(resolve(), 10) == pytest.approx([0.36], abs=0.001)


def test_a_released_run_of_the_upstream_recipe_keeps_its_logarithm(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/format_1_qanet", tmp_path / "run")
    record = json.loads((folder / "settings.json").read_text())
    flags = ["--recipe=upstream", "--model_dir", folder]
    for stored in ({}, {"warmup": "log"}, {"warmup": "linear"}):  # the second, once it has resumed
        record["settings"] |= {"recipe": "upstream"} | stored
        (folder / "settings.json").write_text(json.dumps(record))
        assert resolve(*flags).warmup == stored.get("warmup", "log")
        assert resolve(*flags, "--clean").warmup == "linear"
        assert resolve("--recipe=upstream", "--pmcp", folder).warmup == "linear"


def test_every_key_of_upstreams_config_is_mapped_or_ignored(tmp_path, log):
    encoder = {"layers": 2, "kernel_size": 3, "hidden_size": 8, "ffn_multiplier": 3.0}
    encoder |= {"attention_heads": 2, "attention_dropout": 0.0, "layer_dropout": 0.5}
    encoder |= {"attention_type": "dot_product", "separable_conv": True, "timing_signal": True}
    dataset = {"train_split": "a", "eval_split": "b", "data_path": str(tmp_path), "cache": True}
    dataset |= {"load_tfrecord": False, "num_repeats": 1, "train_shuffle": True}
    dataset |= {"vocab_path": "v.vec", "resample_too_long": True}
    config = {
        "master": "",
        "tpu": {"enable": False},
        "dataset": dataset,
        "opt": {"beta1": 0.5, "beta2": 0.75},
        "encoder_emb": encoder | {"structure": "conv,att,ffn"},
        "encoder_model": encoder | {"structure": "att,ffn", "hidden_size": 6, "attention_heads": 3},
        "embedding": {"dropout_rate": 0.125},
        "output_dropout_rate": 0.25,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = resolve("--recipe=upstream", "--config_file", tmp_path / "config.json")
    assert log.text.count("has no effect") == 13 and found.warmup == "linear"
    assert (found.beta_1, found.beta_2, found.vectors_file) == (0.5, 0.75, "v.vec")
    assert (found.word_dropout, found.output_dropout) == (0.125, 0.25)
    for split, is_training in (("a", True), ("b", False)):
        asked = {"id": split, "question": "?", "answers": [{"text": "x", "answer_start": 0}]}
        write_squad(tmp_path / f"{split}-v1.1.json", {"x": [asked]})
        assert read_questions(found, is_training=is_training)[0].id == split

    qanet = qanet_main.networks(found.replace(vocabulary_size=9))["qanet"]
    assert np.shape(qanet(features([2, 3, 4], [5]))) == (2, 1, 3)
    convolution, lower, feed_forward = qanet.embedding_encoder.sublayers[3:]
    upper, _ = qanet.model_encoder.sublayers[2:]
    assert (convolution.depthwise.shape, feed_forward.up.kernel.shape) == ((1, 3, 8, 1), (8, 24))
    assert (lower.heads, upper.heads, upper.qkv.kernel.shape) == (2, 3, (6, 18))
    assert (upper.dropout.rate, upper.attention_dropout.rate) == (0.5, 0)
    with pytest.raises(InputError, match="any number of conv, and then att,ffn"):
        resolve("--config", "encoder_emb.structure=att,conv,ffn")
    with pytest.raises(InputError, match="multiple of num_heads 3"):
        resolve("--config", "encoder_model.attention_heads=3")


def test_the_networks_settings_have_the_defaults_of_its_config():
    assert Network(vocabulary_size=5).config() == QANetConfig(vocabulary_size=5)
