import json

import pytest

from official.utils import InputError
from official.utils.data import squad
from official.utils.data.text import text_files
from tests.helpers import write_squad

PASSAGE = "The red fox met a red hen."


def question(name, *answers, **more):
    listed = [{"text": text, "answer_start": PASSAGE.find(text)} for text in answers]
    return {"id": name, "question": "Who?", "answers": listed} | more


def test_scores_take_the_best_answer_and_count_a_missing_one_as_wrong(tmp_path, log):
    questions = [
        question("a", "hen", "The red fox"),
        question("b", "red hen"),
        question("c", "met"),
    ]
    path = write_squad(tmp_path / "dev.json", {PASSAGE: questions})
    scores = squad.score(path, {"a": "Red fox!", "b": "met a red", "unknown": "x"})
    assert scores == pytest.approx({"exact_match": 1 / 3, "f1": (1 + 0.5) / 3})
    assert "1 questions have no prediction, such as c" in log.text
    with pytest.raises(InputError, match="must map each question's id to a text"):
        squad.score(path, {"a": ["fox"]})


def test_version_2_rewards_no_answer_only_where_there_is_none(tmp_path):
    questions = [question(name, is_impossible=True) for name in "ab"]
    path = write_squad(
        tmp_path / "dev.json", {PASSAGE: [*questions, question("c", "fox", is_impossible=False)]}
    )
    assert squad.score(path, {"a": "", "b": "fox", "c": ""}) == {"exact_match": 1 / 3, "f1": 1 / 3}


def test_the_published_predictions_get_their_published_scores(real_data):
    folder = real_data("squad")
    predictions = folder / "reference_predictions/bert-ensemble-dev-v1.1.json"
    scores = squad.score(folder / "dev-v1.1.json", predictions)
    assert scores == pytest.approx({"exact_match": 0.86206, "f1": 0.92196}, abs=5e-6)
    assert len(squad.read(folder / "dev-v2.0.json")) == 11_873


@pytest.mark.parametrize("verbose", [False, True])
def test_a_start_that_is_off_moves_to_the_nearest_place(tmp_path, log, verbose):
    off = [question(n, answers=[{"text": "red", "answer_start": n}]) for n in (-1, 4, 17, 99)]
    found = squad.read(write_squad(tmp_path / "a.json", {PASSAGE: off}), verbose=verbose)
    assert [each.answers[0].start for each in found] == [4, 4, 18, 18]
    assert log.text.count("is wrong in 3 questions") == (3 if verbose else 1)


@pytest.mark.parametrize(
    ("questions", "message"),
    [
        ([question("a", "wolf")], "question a: the answer 'wolf' is not in its passage"),
        ([question("a"), question("a")], "2 questions have the id 'a'"),
        ([{"question": "Who?"}], r"data\[0\].paragraphs\[0\].qas\[0\] needs 'id' as text"),
        ([question("a", answers=[{"text": "fox"}])], "question a needs 'answer_start'"),
        ([question("a", is_impossible="no")], "needs 'is_impossible' as true or false"),
        (["Who?"], "must be a JSON object"),
        ([], "holds no questions"),
    ],
)
def test_bad_questions_are_named(tmp_path, questions, message):
    with pytest.raises(InputError, match=f"a.json.*{message}"):
        squad.read(write_squad(tmp_path / "a.json", {PASSAGE: questions}))


def test_malformed_json_is_named_with_its_place(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"data": []}, indent=1)[:-1])
    with pytest.raises(InputError, match="a.json, line 2: not valid JSON"):
        squad.read(tmp_path / "a.json")


@pytest.mark.parametrize(
    "save",
    [
        lambda rows: "\r\n".join(map(json.dumps, rows)) + "\r\n",
        lambda rows: json.dumps({"data": rows}),
        lambda rows: "\ufeff" + json.dumps(rows, indent=1),
    ],
    ids=["lines", "under data", "list"],
)
def test_the_flat_form_gives_the_questions_of_the_nested_one(tmp_path, save):
    nested = [question("a", "fox", "hen", is_impossible=False), question("b", is_impossible=True)]
    rows = [
        {"id": each["id"], "title": "Foxes", "context": PASSAGE, "question": each["question"]}
        | {"answers": {k: [a[k] for a in each["answers"]] for k in ("text", "answer_start")}}
        for each in nested
    ]
    (tmp_path / "flat.json").write_text(save(rows))
    expected = squad.read(write_squad(tmp_path / "nested.json", {PASSAGE: nested}))
    assert squad.read(tmp_path / "flat.json") == expected


def test_a_value_that_spans_the_readers_chunks_is_whole(tmp_path, monkeypatch):
    questions = [question(f"é{number}", "red hen") for number in range(600)]
    path = write_squad(tmp_path / "a.json", {PASSAGE: questions})
    whole = squad.read(path)
    monkeypatch.setattr(text_files.pieces, "__defaults__", (7,))
    packed = squad.read_packed(path)
    assert (list(packed), packed[-1], packed[510:514]) == (whole, whole[-1], whole[510:514])
