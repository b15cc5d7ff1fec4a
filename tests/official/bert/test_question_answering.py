import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from official.bert import run_squad
from official.bert.run_squad import SquadSettings
from official.bert.squad import answering, windowing
from official.utils import InputError, Outcome, predict
from official.utils.data import squad
from official.utils.data.squad import Answer, Question
from tests import bert
from tests.helpers import write_squad

PIECES = ["Café", "PLAYING", "😀", "zoo", "film,", "中", '"good"']
PASSAGE = "The film is good. The café is in Paris. The play is bad."


def entry(name, text, answer):
    answers = [{"text": answer, "answer_start": PASSAGE.index(answer)}] if answer else []
    return {"id": name, "question": text, "answers": answers, "is_impossible": not answer}


QUESTIONS = [entry("a", "Where?", "Paris"), entry("b", "What?", "The film"), entry("c", "Bad", "")]


def peaks(at):
    """Logits of 10 at each window's (start, end), and of 0 elsewhere."""
    return {n: tuple(10.0 * (np.arange(64) == place) for place in own) for n, own in enumerate(at)}


@given(
    st.lists(st.sampled_from(PIECES), min_size=1, max_size=40),
    st.integers(0, 12),
    st.integers(1, 30),
    st.randoms(use_true_random=False),
)
def test_every_token_is_in_a_window_and_answers_map_back(tokenizer, words, asked, stride, random):
    passage, chosen = "  ".join(words), random.randrange(len(words))
    answer = Answer(words[chosen], len("  ".join([*words[:chosen], ""])))
    params = SquadSettings(max_seq_length=20, max_query_length=8, doc_stride=stride)
    windows = windowing.cut([Question("q", "what " * asked, passage, (answer,))], tokenizer, params)
    ids = np.array(tokenizer.encode(passage, add_special_tokens=False).ids)
    rows = np.split(windows.sequences.ids, np.cumsum(windows.sequences.lengths)[:-1])
    covered = set()
    for number, row in enumerate(rows):
        part = windows.passage_part(number)
        places = windows.first_token[number] + np.arange(len(part))
        assert len(row) <= 20 and row[part].tolist() == ids[places].tolist()
        covered |= set(places)
        if (target := windows.targets[number]).any():
            first, last = windows.offsets[places[target - part.start]]
            assert (first[0], passage[first[0] : last[1]]) == (answer.start, answer.text)
    assert bool(windows.unreachable()) != windows.targets.any()
    assert covered == set(range(len(ids)))
    assert windows.truncated.tolist() == [asked > 8]


def test_verdicts_follow_the_settings(tokenizer):
    params = SquadSettings(max_seq_length=14, max_query_length=4, doc_stride=3, n_best_size=3)
    questions = [
        Question("a", "Where?", PASSAGE, (Answer("The café", 18),)),
        Question("b", "?", " "),
    ]
    windows = windowing.cut(questions, tokenizer, params)
    logits = peaks(windows.targets)

    def verdict(name="a", **changes):
        return answering.verdicts(windows, logits, params.replace(**changes))[name]

    assert len(windows.of_question(0)) > 2
    assert (verdict().text, verdict("b").text, verdict().null_odds) == ("The café", "", -20)
    best = verdict().n_best()
    assert best[0] == {
        "text": "The café",
        "start_logit": 10,
        "end_logit": 10,
        "probability": pytest.approx(1, abs=1e-3),
    }
    assert len({each["text"] for each in best}) == 3
    assert verdict(max_answer_length=1).text in ("The", "café")
    assert verdict(version_2_with_negative=True).text == "The café"
    assert verdict(version_2_with_negative=True, null_score_diff_threshold=-21).text == ""
    del logits[0]
    assert list(answering.verdicts(windows, logits, params)) == ["b"]


@pytest.fixture
def settings(pretrained, tmp_path):
    for name in ("train", "dev"):
        write_squad(tmp_path / f"{name}-v2.0.json", {PASSAGE: QUESTIONS})
    return {
        "init_checkpoint": pretrained,
        "output_dir": tmp_path / "run",
        "version_2_with_negative": True,
        "max_seq_length": 18,
        "max_query_length": 4,
        "doc_stride": 4,
    }


def test_a_run_learns_its_questions_and_writes_the_originals_files(settings, tmp_path):
    no_dropout = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), 0)
    settings["init_checkpoint"] = bert.write_hugging_face(tmp_path / "model", **no_dropout)
    settings |= {"do_train": True, "do_predict": True, "data_dir": tmp_path, "batch_size": 8}
    result = run_squad.recipe.run(
        settings | {"train_steps": 300, "steps_per_eval": 300, "learning_rate": 0.005}
    )
    texts, best, odds = (
        json.loads((tmp_path / f"run/{name}.json").read_text())
        for name in ("predictions", "nbest_predictions", "null_odds")
    )
    assert texts == {"a": "Paris", "b": "The film", "c": ""}
    assert (result["eval_examples"], result["metrics"]["f1"]) == (3, 1)
    assert squad.score(tmp_path / "dev-v2.0.json", texts) == {"exact_match": 1, "f1": 1}
    assert [each[0]["text"] for each in best.values()] == list(texts.values())
    assert sum(each["probability"] for each in best["a"]) == pytest.approx(1)
    assert odds["a"] < 0 < odds["c"]
    (row,) = predict(tmp_path / "run", ("Where?", PASSAGE))
    assert row["label"] == PASSAGE[row["start"] : row["end"]] == "Paris"
    assert row["probability"] == pytest.approx(best["a"][0]["probability"], abs=1e-4)
    assert "exact_match = 1\n" in (tmp_path / "run/eval_results.txt").read_text()


@pytest.mark.parametrize("verbose", [False, True])
def test_verbose_logging_names_each_corrected_question(settings, tmp_path, log, verbose):
    path = write_squad(tmp_path / "off.json", {f" {PASSAGE}": QUESTIONS})
    settings |= {"do_train": True, "train_file": path, "verbose_logging": verbose}
    run_squad.plan(run_squad.recipe.resolve(settings))
    assert log.text.count("answer_start is wrong") == 1 + verbose


def test_questions_without_answers_are_predicted_and_not_scored(settings, tmp_path):
    path = write_squad(tmp_path / "new.json", {PASSAGE: [{"id": "n", "question": "Where?"}]})
    settings |= {"do_predict": True, "predict_file": path, "version_2_with_negative": False}
    experiment = run_squad.plan(run_squad.recipe.resolve(settings))
    row = dict.fromkeys(("start_logits", "end_logits"), np.arange(18.0) == 5)
    row = {name: logits.astype(float) for name, logits in row.items()}
    texts = experiment.outputs(Outcome(None, lambda input_fn: (row for _ in input_fn().unbatch())))
    assert experiment.eval_input_fn is None
    assert sorted(texts) == ["nbest_predictions.json", "predictions.json"]
    assert json.loads(texts["predictions.json"]) == {"n": "film"}
    with pytest.raises(InputError, match="new.json, question n: no answers"):
        run_squad.recipe.run(settings | {"do_train": True, "train_file": path})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version_2_with_negative": False}, "question c: has no answer; give version_2"),
        ({"max_query_length": 15}, "leaves no room for a passage"),
        ({"do_predict": True}, "give predict_file"),
        ({"stop_threshold": 0.5}, "give predict_file"),
    ],
)
def test_bad_settings_are_named(settings, tmp_path, changes, message):
    settings |= {"do_train": True, "train_file": tmp_path / "train-v2.0.json"}
    with pytest.raises(InputError, match=message):
        run_squad.recipe.run(settings | changes)


def test_the_windows_of_all_questions_are_found_in_one_search(tokenizer, monkeypatch):
    questions = [Question(str(number), "Where?", PASSAGE) for number in range(50)]
    params = SquadSettings(max_seq_length=14, max_query_length=4, doc_stride=3)
    windows, searches, search = windowing.cut(questions, tokenizer, params), [], np.searchsorted
    monkeypatch.setattr(np, "searchsorted", lambda *given: searches.append(1) or search(*given))
    found = [number for each in range(50) for number in windows.of_question(each)]
    assert (found, len(searches)) == (list(range(len(windows.sequences))), 1)


def test_the_imported_input_fn_reads_the_questions_itself(settings, tmp_path):
    (imported,) = run_squad.input_fn(False, tmp_path, 64, params=settings)
    settings |= {"predict_file": tmp_path / "dev-v2.0.json", "do_eval": True}
    planned = run_squad.plan(run_squad.recipe.resolve(settings | {"eval_batch_size": 64}))
    assert imported["input_ids"].shape[0] > len(QUESTIONS)
    np.testing.assert_array_equal(
        imported["input_ids"], next(iter(planned.eval_input_fn()))["input_ids"]
    )
