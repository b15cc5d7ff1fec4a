import itertools
import string
import types

import numpy as np
import pytest
import tensorflow as tf

from official.bert import create_pretraining_data, load_pretrained, run_pretraining
from official.bert.pretraining import mlperf_rules
from official.models.bert import BertConfig
from official.utils import Estimator, InputError
from tests import bert
from tests.mlperf import complaints, events, status, values

LETTERS = string.ascii_lowercase[:20]
MASK, PIECE = bert.VOCABULARY.index("[MASK]"), bert.VOCABULARY.index("##ing")


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """Each document has a letter of its own."""
    path = tmp_path_factory.mktemp("text") / "my text.txt"
    documents = (f"{letter} playing the film {letter}\r\n" * 12 for letter in LETTERS)
    path.write_text("\r\n".join(documents), "utf-8-sig")
    return path


@pytest.fixture
def create(text, pretrained, tmp_path):
    def run(**settings):
        outputs = [tmp_path / f"records/{name}.tfrecord" for name in "ab"]
        defaults = {"input_file": text.parent / "*.txt", "output_file": outputs}
        defaults |= {"init_checkpoint": pretrained, "max_seq_length": 33, "dupe_factor": 3}
        count = create_pretraining_data.create(defaults | settings)
        stored = tf.data.TFRecordDataset(outputs).as_numpy_iterator()
        rows = [tf.train.Example.FromString(each).features.feature for each in stored]
        assert len(rows) == count
        return {
            name: np.array(
                [row[name].int64_list.value or row[name].float_list.value for row in rows]
            )
            for name in rows[0]
        }

    return run


def unmasked(records):
    ids, (rows, slots) = records["input_ids"].copy(), np.nonzero(records["masked_lm_weights"])
    ids[rows, records["masked_lm_positions"][rows, slots]] = records["masked_lm_ids"][rows, slots]
    return ids


def masked_places(records):
    both = zip(records["masked_lm_positions"], records["masked_lm_weights"], strict=True)
    return [set(places[weights > 0]) for places, weights in both]


def test_records_have_the_originals_form_and_shares(create):
    records = create(short_seq_prob=0)
    ids, lengths = unmasked(records), records["input_mask"].sum(1)
    assert {name: each.shape[1] for name, each in records.items()} == {
        **dict.fromkeys(("input_ids", "input_mask", "segment_ids"), 33),
        **dict.fromkeys(("masked_lm_positions", "masked_lm_ids", "masked_lm_weights"), 20),
        "next_sentence_labels": 1,
    }
    for row, segments, length, (is_random,) in zip(
        ids, records["segment_ids"], lengths, records["next_sentence_labels"], strict=True
    ):
        tokens = [bert.VOCABULARY[each] for each in row[:length]]
        middle = tokens.index("[SEP]")
        assert (tokens[0], tokens[-1], segments.sum()) == ("[CLS]", "[SEP]", length - middle - 1)
        assert len(set(tokens) & set(LETTERS)) == 1 + is_random
    assert records["masked_lm_weights"].sum(1).tolist() == np.round(0.15 * lengths).tolist()
    assert not {2, 3} & set(records["masked_lm_ids"].ravel())
    shown = np.take_along_axis(records["input_ids"], records["masked_lm_positions"], 1)
    chosen = records["masked_lm_weights"] > 0
    assert (shown == MASK)[chosen].mean() == pytest.approx(0.8, abs=0.04)
    assert (shown == records["masked_lm_ids"])[chosen].mean() == pytest.approx(0.1, abs=0.03)
    assert records["next_sentence_labels"].mean() == pytest.approx(0.55, abs=0.1)
    assert create(short_seq_prob=1)["input_mask"].sum(1).mean() < 0.8 * lengths.mean()


@pytest.mark.parametrize("whole", [False, True])
def test_whole_word_masking_never_splits_a_word(create, whole):
    records = create(do_whole_word_mask=whole, masked_lm_prob=0.3, max_predictions_per_seq=7)
    splits = [
        (place in places) != (place - 1 in places)
        for row, places in zip(unmasked(records), masked_places(records), strict=True)
        for place in np.flatnonzero(row == PIECE)
        if row[place - 1] > MASK
    ]
    assert len(splits) > 100 and any(splits) != whole
    assert records["masked_lm_weights"].sum(1).max() == 7


def test_the_seed_decides_the_records_and_text_is_taken_in_pools(create, monkeypatch, log):
    first = create()["input_ids"].tolist()
    assert first == create()["input_ids"].tolist() != create(random_seed=1)["input_ids"].tolist()
    assert len(create(dupe_factor=1)["input_ids"]) < len(first) / 2
    log.clear()
    monkeypatch.setattr(create_pretraining_data, "POOL_TOKENS", 200)
    letters = {bert.VOCABULARY[each] for each in unmasked(create()).ravel()}
    assert set(LETTERS) <= letters and log.text.count("3 documents of 216 tokens read") == 6


def test_bad_text_is_named_and_leaves_no_records(create, text, tmp_path, log):
    (tmp_path / "bad.txt").write_bytes(b"good\n\ncaf\xe9\n")
    for settings, message in (
        ({"input_file": f"{text},{tmp_path}/bad.txt"}, "bad.txt, line 3: not UTF-8"),
        ({"input_file": tmp_path / "*.text"}, r"\*.text: no such file"),
        ({"output_file": text}, "would replace"),
        ({"do_lower_case": False}, "is uncased"),
    ):
        with pytest.raises(InputError, match=message):
            create(**settings)
    assert not list(tmp_path.glob("records/*"))
    (tmp_path / "one.txt").write_text("good [SEP] film\r" * 20)
    assert (unmasked(create(input_file=tmp_path / "one.txt")) == 3).sum(1).max() == 2
    assert "the text is one document" in log.text and "1 documents of 140 tokens" in log.text


@pytest.fixture
def settings(create, pretrained, tmp_path):
    create()
    return {
        "input_file": tmp_path / "records/a*",
        "eval_file": tmp_path / "records/b*",
        "init_checkpoint": pretrained,
        "output_dir": tmp_path / "run",
        "max_seq_length": 33,
        "max_predictions_per_seq": 20,
    }


@pytest.mark.slow
def test_the_mlperf_recipes_log_goes_through_the_checker(create, settings, tmp_path, log):
    (tmp_path / "easy.txt").write_text(
        "".join(f"{'the ' * 7}{each}\n" * 9 + "\n" for each in LETTERS)
    )
    create(input_file=tmp_path / "easy.txt")
    path = tmp_path / "log.txt"
    settings |= {"recipe": "mlperf", "mlperf_log": path, "batch_size": 16, "learning_rate": 0.05}
    result = run_pretraining.recipe.run(
        settings
        | {
            "mlperf_division": "open",
            "train_steps": 200,
            "steps_per_eval": 50,
            "eval_batch_size": 64,
        }
    )
    assert result["stop_reason"] == "threshold"
    assert values(path, "eval_accuracy")[-1] == result["metrics"]["masked_lm_accuracy"] >= 0.72
    assert values(path, "eval_samples") == [result["eval_examples"]]
    assert events(path, "eval_accuracy")[0]["metadata"]["epoch_num"] == 800
    assert complaints(path, "5.0.0")[0] == 0
    assert status(path) == "success" and "compiled later" not in log.text
    written = (tmp_path / "run/eval_results.txt").read_text()
    for task, kind in itertools.product(("masked_lm", "next_sentence"), ("accuracy", "loss")):
        assert f"{task}_{kind} = " in written
    assert load_pretrained(tmp_path / "run")[0].config.hidden_size == bert.SIZE


def test_the_mlperf_recipe_on_bert_large_keeps_the_rules():
    given = {"recipe": "mlperf", "bert_config": BertConfig(30522, 1024, 24, 16, 4096)}
    params = run_pretraining.recipe.resolve(given | {"init_checkpoint": "a", "eval_file": "b"})
    assert mlperf_rules.benchmark(params).deviations == []
    other = mlperf_rules.benchmark(params.replace(optimizer="adamw"))
    assert other.deviations == ["optimizer is adamw, not lamb"]


def test_without_an_eval_file_records_are_held_out(settings, tmp_path, log):
    def plan(**more):
        return run_pretraining.plan(run_pretraining.recipe.resolve(settings | more))

    def rows(input_fn, count):
        found = input_fn().unbatch().take(count).as_numpy_iterator()
        return {(np.trim_zeros(e["input_ids"]).tobytes(), *e["masked_lm_positions"]) for e in found}

    paths = [tmp_path / f"records/{name}.tfrecord" for name in "ab"]
    settings |= {"input_file": paths, "eval_file": "", "do_train": True, "do_eval": True}
    new, old = plan(), plan(held_out_records=0)
    size, count = old.params.num_train_examples, new.eval_examples
    assert (new.params.num_train_examples, count) == (size - count, -(-size // 20))
    held_out = rows(new.eval_input_fn, size)
    assert len(held_out) == count and not held_out & rows(new.train_input_fn, size)
    assert rows(plan(input_file=paths[::-1]).eval_input_fn, size) == held_out
    assert plan(do_eval=False).train_data == new.train_data
    assert (new.params.warmup_steps, new.params.steps_between_evals) == (10_000, 1000)
    assert (new.params.max_eval_steps, old.params.max_eval_steps) == (None, 100)
    assert log.text.count("give eval_file for a held-out score") == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_seq_length": 32}, "record 1: input_ids has 33 values, not 32; set max_seq_length"),
        ({"max_predictions_per_seq": 5}, "has 20 values, not 5; set max_predictions_per_seq"),
        ({"init_checkpoint": None, "bert_config": BertConfig(20)}, "made with another vocabulary"),
        ({"input_file": __file__}, "not a TFRecord file"),
    ],
)
def test_records_that_do_not_fit_are_named(settings, changes, message):
    with pytest.raises(InputError, match=message):
        run_pretraining.recipe.run(settings | {"do_train": True} | changes)


@pytest.mark.parametrize(
    "options", [{"xla": True}, {"dtype": "fp16", "gradient_accumulation_steps": 2}], ids=str
)
@pytest.mark.exhaustive
def test_other_ways_to_compute_a_step_give_its_loss(settings, tmp_path, options):
    no_dropout = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), 0)
    settings["init_checkpoint"] = bert.write_hugging_face(tmp_path / "model", **no_dropout)
    experiment = run_pretraining.plan(run_pretraining.recipe.resolve(settings | {"do_train": True}))
    model_fn, params = experiment.model_fn, experiment.params
    expected = model_fn(next(iter(experiment.train_input_fn())), None, "train", params).loss
    losses = []
    hook = types.SimpleNamespace(after_step=lambda report: losses.append(report.values["loss"]))
    Estimator(model_fn, tmp_path / "run", params=params.replace(**options)).train(
        experiment.train_input_fn, [hook], 1
    )
    assert losses == pytest.approx([float(expected)], rel=2e-3)
