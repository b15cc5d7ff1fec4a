"""Numbers, several labels and tags, from one file to answers for raw text."""

import csv
import json
import shutil

import numpy as np
import pytest

from official.bert import run_classifier as main
from official.bert.classifier import tagging, task_data
from official.bert.classifier.custom_task import CustomProcessor
from official.utils import InputError, predict
from official.utils.commands import predict as predict_command
from official.utils.data import holdout
from official.utils.data.text import text_labels
from official.utils.loaded.texts import TextModel, with_files
from official.utils.run.finished import TextReader
from official.utils.run.records.run_folder import RunFolder
from tests import bert
from tests.helpers import ROOT

TEXTS = [
    f"{noun} is {word} {end}"
    for noun in ("film", "paris")
    for word in ("good", "bad")
    for end in "abcde"
]
SENTENCE = (
    "-DOCSTART- -X- O\n\nthe DT O\nparis NN B-LOC\ncafe NN I-LOC\n{} . O\nplaying VB B-ACT\n\n"
)
FILES = {
    "regression": ("a.csv", "text;label\n" + "".join(f"{t};{'good' in t:d},5\n" for t in TEXTS)),
    "multi_label": (
        "a.jsonl",
        "".join(
            json.dumps({"text": t, "label": [w for w in ("good", "paris") if w in t]}) + "\n"
            for t in TEXTS
        ),
    ),
    "tagging": ("a.conll", "".join(SENTENCE.format(each) for each in "abcdefghij")),
}


def settings_for(folder, kind, pretrained, **more):
    (path := folder / FILES[kind][0]).write_text(FILES[kind][1])
    given = {"task_name": "custom", "data_dir": path, "init_checkpoint": pretrained}
    given |= {"output_dir": folder / "run", "max_seq_length": 16, "length_buckets": 1}
    return given | {"do_train": True, "do_eval": True, "batch_size": 8} | more


def train(folder, kind, pretrained):
    rate, steps = (0.002, 400) if kind == "regression" else (0.005, 150)
    more = {"learning_rate": rate, "train_steps": steps, "steps_per_eval": steps}
    return main.recipe.run(settings_for(folder, kind, pretrained, **more))


@pytest.mark.slow
def test_a_column_of_numbers_is_regression(tmp_path, pretrained, no_export):
    result = train(tmp_path, "regression", pretrained)
    assert result["eval_examples"] == 4 and result["metrics"]["rmse"] < 0.2
    good, bad = predict(tmp_path / "run", ["film is good a", "film is bad a"], embeddings=True)
    assert (good["label"], bad["label"]) == pytest.approx((1.5, 0.5), abs=0.2)
    assert len(good["embedding"]) == bert.SIZE
    again = main.recipe.resolve({"output_dir": tmp_path / "run", "do_eval": True})
    assert main.plan(again).eval_data.digest == result["data"]["metrics"]["digest"]


@pytest.mark.slow
def test_lists_are_several_labels_and_every_row_gets_an_answer(tmp_path, pretrained):
    result = train(tmp_path, "multi_label", pretrained)
    assert result["metrics"]["f1"] == result["metrics"]["macro_f1"] == 1
    assert (tmp_path / "run/per_class.csv").read_text().splitlines()[1].startswith("good,")
    exported = [each.read_bytes() for each in tmp_path.glob("run/export/**/*") if each.is_file()]
    assert exported and not any(text.encode() in each for text in TEXTS for each in exported)
    (tmp_path / "in.csv").write_text("Review,n\nparis is good a,1\n,2\n=film is bad a,3\n")
    flags = [str(tmp_path / "in.csv"), "--columns", "review", "--output", str(tmp_path / "o.csv")]
    predict_command.main([str(tmp_path / "run"), *flags])
    header, both, _, neither = csv.reader((tmp_path / "o.csv").read_text().splitlines())
    assert header == ["input", "label", "probability", "n"] and neither[0] == "'=film is bad a"
    assert sorted(json.loads(both[1])) == ["good", "paris"]
    config = json.loads((tmp_path / result["export"]["path"] / "config.json").read_text())
    assert config["problem_type"] == "multi_label_classification"


@pytest.mark.slow
def test_conll_is_tagging_and_raw_text_gives_entities(tmp_path, pretrained, no_export, log):
    result = train(tmp_path, "tagging", pretrained)
    assert (result["metrics"]["f1"], result["eval_examples"]) == (1, 2)
    assert "LOC,1.0,1.0,1.0,2" in (tmp_path / "run/per_class.csv").read_text()
    found, empty = predict(tmp_path / "run", ["The  Paris cafe a playing", ""])
    assert (found["label"], empty["label"]) == (["LOC", "ACT"], [])
    assert found["spans"][0] == {"text": "Paris cafe", "start": 5, "end": 15}
    params = {"init_checkpoint": tmp_path / "run", "label_names": ("O", "B-ACT", "B-LOC", "I-LOC")}
    with pytest.raises(InputError, match="no head for these labels"):
        main.classifier_model_fn(bert.features(), None, "infer", params)
    assert "is for tagging, so it is not used for classification" in log.text


def test_a_released_run_answers_a_sentence(capsys):
    run = ROOT / "tests/stored/format_1_bert"
    stored = json.loads((run / "settings.json").read_text())["settings"]
    (row,) = predict(run, ("w1 w2", "w3") if stored["has_text_pairs"] else "w1 w2", top_k=2)
    assert row["probability"] + row["probability_2"] == pytest.approx(1, abs=1e-6)
    assert {row["label"], row["label_2"]} == {*stored["label_names"]}


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["0.5", "1.25", "3.8", "4"], "regression"),
        (["0.5", "1.5"], "regression"),
        (["1.0", "2.0", "3"], "classification"),
        (['["a"]', '["a", "b"]'], "multi_label"),
        (["['a']", "[]"], "multi_label"),
        (["a", "b", "a;b"], "multi_label"),
        (["a;b", "b;c"], "multi_label"),
        (["nurse, senior", "chef, senior", "a|b"], "classification"),
    ],
)
def test_floats_and_lists_are_never_classes(cells, kind):
    assert text_labels.kind_of(cells, "") == kind


def test_what_is_ambiguous_or_would_leak_is_refused(tmp_path, pretrained):
    for cells in (["3", "5", "3,5"], ["1,2", "2,3", "1,2,3"]):
        with pytest.raises(InputError, match="may be decimals or lists"):
            text_labels.kind_of(cells, "")
    for cell in ("[1, 0, 1]", "[0. 0.]", "1;0", "[true, false]"):
        with pytest.raises(InputError, match="says yes or no for each label"):
            text_labels.Labels().add_several(cell, None, "")
    assert text_labels.Labels().add_several("[0, 1]", None, "") == {"0", "1"}
    with pytest.raises(InputError, match="may mark thousands"):
        text_labels.Labels().numbers.number("1,000", "")
    given = settings_for(tmp_path, "regression", pretrained)
    with pytest.raises(InputError, match="metric must be one of pearson, spearman"):
        main.plan(main.recipe.resolve(given | {"metric": "f1"}))
    classes = main.plan(main.recipe.resolve(given | {"problem_type": "classification"}))
    assert classes.params.label_names == ("0,5", "1,5")
    (tmp_path / "a.csv").rename(tmp_path / "train.csv")
    with pytest.raises(InputError, match="held out none of its rows"):
        main.plan(main.recipe.resolve(given | {"data_dir": tmp_path, "do_train": False}))


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-A I-A B-A O I-A I-B", [("A", 0, 2), ("A", 2, 3), ("A", 4, 5), ("B", 5, 6)]),
        ("B-A E-A I-A S-A", [("A", 0, 2), ("A", 2, 3), ("A", 3, 4)]),
        ("B-A M-A M-A E-A S-A", [("A", 0, 4), ("A", 4, 5)]),
        ("NN NN O", [("NN", 0, 1), ("NN", 1, 2)]),
    ],
)
def test_entities_are_those_of_conlls_script(tags, expected):
    assert tagging.entities(tags.split()) == expected


def test_a_long_sentence_keeps_every_word_and_json_equals_conll(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text(SENTENCE.format("a").replace("\n", "\r\n"))
    line = {"tokens": ["the", "paris", "cafe", "a", "playing"]}
    line["ner_tags"] = ["O", "B-LOC", "I-LOC", "O", "B-ACT"]
    (tmp_path / "a.jsonl").write_text(json.dumps(line))
    (one,), (other,) = (
        CustomProcessor(problem_type="tagging").read(tmp_path / name, "train")
        for name in ("a.txt", "a.jsonl")
    )
    assert (one.text_a, one.label) == (other.text_a, other.label)
    rows, columns = tagging.convert([one], tokenizer, tags := tagging.tags_in([one]), 4)
    assert rows.lengths.tolist() == [4, 4, 4] and columns["sentence"].tolist() == [0, 0, 0]
    labels = columns["label_ids"].reshape(3, 4)
    assert [tags[each] for each in labels[labels >= 0]] == line["ner_tags"]
    guesses = np.where(labels == tags.index("B-ACT"), 0, labels)
    scores = tagging.Comparison(columns | {"label_ids": labels, "classes": guesses}, tags).scores()
    assert scores == {"precision": 1, "recall": 0.5, "f1": 2 / 3, "eval_examples": 1}


def test_numbered_words_and_a_text_beside_its_tokens_are_tagged(tmp_path):
    (tmp_path / "a.conll").write_text("1\tParis\tB-LOC\n2\tis\tO\n\n1\t7\tO\n")
    (tmp_path / "b.conll").write_text("1 CD O\n\nin IN O\n2 CD O\n\n1 CD O\n")
    line = {"text": "Paris is", "tokens": ["Paris", "is"], "ner_tags": ["B-LOC", "O"]}
    (tmp_path / "a.jsonl").write_text(json.dumps(line))

    def words(name):
        (processor := CustomProcessor()).guess_problem_type(tmp_path / name)
        return [each.text_a for each in processor.read(tmp_path / name, "train")]

    assert words("a.conll") == ["Paris\nis", "7"] and words("a.jsonl") == ["Paris\nis"]
    assert words("b.conll") == ["1", "in\n2", "1"]


def test_rows_that_a_run_without_evaluation_trained_on_are_never_scored(tmp_path, pretrained):
    given = settings_for(tmp_path, "regression", pretrained)
    first = main.plan(main.recipe.resolve(given | {"do_eval": False}))
    assert first.files[holdout.RECORD].count(" train\n") == len(TEXTS)
    (tmp_path / "run").mkdir()
    RunFolder(str(tmp_path / "run")).bind(
        main.recipe.module, first.params, first.dataset_name, first.files
    )
    copy = shutil.copy(given["data_dir"], tmp_path / "copy.csv")
    settings = main.recipe.resolve(given | {"output_dir": tmp_path / "new", "data_dir": copy})
    settings = settings.settled(pretrained_model_checkpoint_path=str(tmp_path / "run"))
    with pytest.raises(InputError, match="no examples left to evaluate on"):
        task_data.load(settings)


def test_a_path_is_never_taken_for_a_sentence_silently(tmp_path, log):
    (tmp_path / "a.pdf").write_text("[]")
    model = TextModel(TextReader(None))
    for path in (tmp_path, tmp_path / "a.pdf"):
        with pytest.raises(InputError, match="is not a file of texts"):
            list(model.items(with_files(str(path))))
    texts = ["my file.csv", "docs", "either/or", "Fine."]
    assert [each.value for each in model.items(with_files(texts))] == [(text,) for text in texts]
    assert "there is no file 'my file.csv'" in log.text
