"""Long texts, labels in large units, and words with punctuation, all under default settings."""

import json
import shutil
import string

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

from official.bert import run_classifier as main
from official.bert.classifier import task_features, windows, words
from official.bert.classifier.tasks import InputExample
from official.bert.pretrained import initial_model
from official.utils import predict
from tests import bert
from tests.helpers import ROOT

OPENING = "the film is a play " * 14  # 70 tokens, of which the model takes 62


def own_task(path, pretrained, **more):
    given = {"task_name": "custom", "data_dir": path, "init_checkpoint": pretrained}
    return given | {"output_dir": path / "run"} | more


def write_table(path, rows):
    path.write_text("".join(f"{text},{label}\n" for text, label in [("text", "label"), *rows]))


def test_training_and_scoring_cut_the_same_windows_and_lose_no_token(tokenizer):
    sizes = [(0, 0), (3, 2), (10, 0), (11, 0), (26, 0), (26, 2), (2, 26), (17, 26), (0, 15)]
    letters = string.ascii_lowercase
    examples = [InputExample("", " ".join(letters[:a]), " ".join(letters[:b])) for a, b in sizes]
    rows = task_features.tokenize(examples, tokenizer, task_features.WHOLE)[0].whole()
    columns = windows.columns(rows, tokenizer, 12) | {"n": np.arange(len(sizes))}
    parts, repeated = windows.apart(rows, columns, tokenizer, 12)
    assert np.bincount(repeated["n"]).tolist() == [1, 1, 1, 2, 3, 4, 4, 7, 2]
    assert parts.lengths.max() == 12

    def counts(features):
        """How often each token occurs in each of the two segments."""
        ids = features["input_ids"] + 100 * features["segment_ids"]
        return tf.reduce_sum(tf.one_hot(ids + features["input_mask"] - 1, 200), 1)

    params = main.ClassifierSettings(max_seq_length=12)
    (whole,), (cut,) = (
        rows.batches(False, 99, params, columns),
        parts.batches(False, 99, params, {}),
    )
    for takes_max, join in ((False, tf.math.segment_mean), (True, tf.math.segment_max)):
        pooled = windows.pooled(counts, whole, 12, 200, takes_max)
        np.testing.assert_allclose(pooled, join(counts(cut), repeated["n"]), atol=1e-6)
    np.testing.assert_array_equal(pooled, counts(whole))


def test_only_new_runs_on_own_texts_read_them_whole(pretrained, tmp_path):
    def reading(**given):
        params = main.recipe.resolve({"output_dir": tmp_path / "new", "do_train": True} | given)
        return params.max_seq_length, params.truncate

    wide = bert.write_hugging_face(tmp_path / "wide", max_position_embeddings=512)
    assert reading(task_name="custom", init_checkpoint=wide) == (512, False)
    assert reading(task_name="custom", init_checkpoint=wide, max_seq_length=20) == (20, False)
    assert reading(task_name="sst2", init_checkpoint=wide) == (128, True)
    old = shutil.copytree(ROOT / "tests/stored/format_1_bert", tmp_path / "old")
    assert reading(task_name="custom", output_dir=old) == (32, True)
    applied = {"task_name": "custom", "do_train": False, "do_eval": True}
    assert reading(**applied, init_checkpoint=old) == (32, True)

    write_table(tmp_path / "train.csv", [("good film", "a"), ("bad", "b")])
    settings = main.recipe.resolve(own_task(tmp_path, pretrained, do_train=True, length_buckets=1))
    assert main.plan(settings).train_input_fn().element_spec["input_ids"].shape[1] == 4


@pytest.mark.slow
def test_a_verdict_behind_the_models_limit_is_learned_and_read(pretrained, tmp_path, no_export):
    rows = [(OPENING + end + f" {word}" * 40, word) for word in ("good", "bad") for end in "abcdef"]
    for name in ("train", "dev", "test"):
        write_table(tmp_path / f"{name}.csv", [*rows, ("film is good", "good")])
    more = {"learning_rate": 0.005, "train_steps": 100, "steps_per_eval": 100, "batch_size": 8}
    actions = dict.fromkeys(("do_train", "do_eval", "do_predict"), True)
    result = main.recipe.run(own_task(tmp_path, pretrained, **more, **actions))
    assert (result["metrics"]["accuracy"], result["eval_examples"]) == (1, 13)
    texts = [text for text, _ in rows] + [
        OPENING * 2 + f"{word} " * 100 for word in ("good", "bad")
    ]
    *found, good, bad = predict(tmp_path / "run", texts, embeddings=True)
    written = np.loadtxt(tmp_path / "run/test_results.tsv").max(1)
    assert [each["probability"] for each in found] == pytest.approx(written[:-1], abs=1e-5)
    losses = -np.log(written)
    assert result["metrics"]["loss"] == pytest.approx(losses.mean(), abs=1e-5)
    assert (good["label"], bad["label"]) == ("good", "bad")
    assert not np.allclose(good["embedding"], bad["embedding"])


@pytest.mark.slow
def test_prices_are_learned_and_every_output_is_in_their_units(pretrained, tmp_path, log):
    prices = {"good": 800_000.5, "bad": 200_000.5}
    rows = [(f"film is {word} {end}", price) for word, price in prices.items() for end in "abcd"]
    for name in ("train", "dev", "test"):
        write_table(tmp_path / f"{name}.csv", rows)
    more = {"learning_rate": 0.002, "train_steps": 300, "steps_per_eval": 300, "batch_size": 8}
    given = own_task(tmp_path, pretrained, do_train=True, do_eval=True, do_predict=True, **more)
    result, run = main.recipe.run(given), tmp_path / "run"
    written = np.loadtxt(run / "test_results.tsv")
    error = np.sqrt(np.mean((written - [price for _, price in rows]) ** 2))
    assert result["metrics"]["rmse"] == pytest.approx(error, rel=1e-3) and error < 100_000

    ids = np.array([[2, 7, 9, 5, bert.VOCABULARY.index("a"), 3]], np.int32)
    features = {"input_ids": ids, "input_mask": np.ones_like(ids), "segment_ids": 0 * ids}
    export = run / result["export"]["path"]
    saved = tf.saved_model.load(export)
    reference = bert.Reference(safetensors.numpy.load_file(export / "model.safetensors"))
    copy = shutil.copytree(export, tmp_path / "copy")
    found = [
        predict(run, [rows[0][0]])[0]["label"],
        saved.signatures["serving_default"](**features)["values"].numpy()[0],
        reference.linear("classifier", reference.pooled(**features))[0, 0],
    ]
    for source in (run, copy):  # a later run starts from the same predictions, in any scale
        params = {"init_checkpoint": source, "problem_type": "regression"}
        spec = main.model_fn(features, None, "infer", params | {"label_scale": (4e5, 1e5)})
        found.append(spec.predictions["values"].numpy()[0])
    assert found == pytest.approx([written[0]] * 5, rel=1e-4)
    ratings = main.model_fn.resolve(params | {"label_scale": (3, 1)})
    assert "bert/classifier/bias" not in initial_model.warm_start(ratings).read()

    record = json.loads((run / "settings.json").read_text())
    assert record["settings"].pop("label_scale") == [500_000.5, 300_000]
    (run / "settings.json").write_text(json.dumps(record))  # as a released run has it
    assert main.plan(main.recipe.resolve(given)).params.label_scale == (0, 1)


SPLIT = [
    "Mr. O'Neill left the U.S. for Paris .",
    "Anna 's well-known firm , Moody's , paid 3.50 ( net ) to Bob 's son .",
]


@pytest.mark.parametrize(
    "expected",
    [
        "Mr.| |O'Brien| |left| |the| |U.K.|,| |for| |Rome|.",
        "(|Rome|)|,| |\"|Carl|'s| |far-off| |Moody's|\"| |paid| |12.75|.",
        "St.| |Louis| |has| |a| |Ph.D.| |.",
        "Rome|/|Paris| |中|文",
    ],
)
def test_raw_text_is_split_as_the_training_words_were(expected):
    text, whole = expected.replace("|", ""), words.kept_whole(map(str.split, SPLIT))
    found = [text[start:end] for start, end in words.spans(text, whole)]
    assert found == expected.replace("|", " ").split()
    assert len(list(words.spans("U.S. .", set()))) == 5  # a run without a record


@pytest.mark.slow
def test_a_tagger_predicts_on_raw_text_what_it_was_scored_on(pretrained, tmp_path, no_export):
    names = {"u.s.": "LOC", "b.c.": "LOC", "paris": "LOC", "o.neill": "PER"}
    conll = "".join(f"the O\n{name} B-{kind}\n, O\nis O\n\n" for name, kind in names.items())
    for name in ("train", "dev"):
        (tmp_path / f"{name}.conll").write_text(conll)
    more = {"learning_rate": 0.005, "train_steps": 150, "steps_per_eval": 150, "batch_size": 8}
    result = main.recipe.run(own_task(tmp_path, pretrained, do_train=True, do_eval=True, **more))
    assert result["metrics"]["f1"] == 1
    for form in ("the {} , is", "the {}, is"):
        rows = predict(tmp_path / "run", [form.format(name) for name in names])
        found = [([span["text"] for span in row["spans"]], row["label"]) for row in rows]
        assert found == [([name], [kind]) for name, kind in names.items()]
