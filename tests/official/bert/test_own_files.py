"""Which task, texts and labels the custom task finds in files as people have them."""

import itertools
import json

import pytest

from official.bert import run_classifier as main
from official.bert.classifier import task_data, tasks
from official.bert.classifier.custom_task import CustomProcessor
from official.utils import InputError


def read(folder, name, content, **given):
    """Returns the processor, and each example's text and label with spaces between words."""
    (path := folder / name).write_text(content)
    processor = CustomProcessor(**given)
    if "problem_type" not in given:
        processor.guess_problem_type(path)
    examples = processor.read(path, "train")
    return processor, [(e.text_a.replace("\n", " "), e.label.replace("\n", " ")) for e in examples]


def table(labels):
    return "text;label\n" + "".join(f"a film;{label}\n" for label in labels)


@pytest.mark.parametrize("texts", [("a good film", "a bad one"), ("good", "bad")])
def test_a_txt_with_tabs_is_a_table(tmp_path, texts):
    processor, found = read(tmp_path, "a.txt", "text\tlabel\n{}\tpos\n{}\tneg\n".format(*texts))
    assert processor.problem_type == "classification"
    assert found == list(zip(texts, ("pos", "neg"), strict=True))


@pytest.mark.parametrize(
    ("labels", "values"),
    [
        (["12.5%", "7%", "-0.5 %"], [12.5, 7, -0.5]),
        (["$1.50", "-$2", "$1,200.25", "($3.00)", "$2,000"], [1.5, -2, 1200.25, -3, 2000]),
        (["2,333", "4,5"], [2.333, 4.5]),
        (["1.234,5 €", "1.200 €", "1\u00a0000,25 €", "\u22123,5 €"], [1234.5, 1200, 1000.25, -3.5]),
        (["1.5 kg", "2kg", "1e-3", "0.125"], [1.5, 2, 0.001, 0.125]),
    ],
)
def test_numbers_with_units_and_commas_are_regression(tmp_path, labels, values):
    processor, found = read(tmp_path, "a.csv", table(labels))
    assert processor.problem_type == "regression"
    assert [float(label) for _, label in found] == values


def test_labels_joined_by_spaces_are_split_but_names_are_not(tmp_path):
    words = ["clear", "haze", "primary", "road", "water"]
    joined = [" ".join(own) for n in (2, 3) for own in itertools.combinations(words, n)]
    processor, _ = read(tmp_path, "a.csv", table(joined))
    assert (processor.problem_type, processor.get_labels()) == ("multi_label", words)
    (tmp_path / "dev.csv").write_text(table(["road water"]))
    assert processor.read(tmp_path, "dev")[0].label == '["road", "water"]'
    names = ["bad", "good", "neutral", "very bad", "very good"]
    assert read(tmp_path, "a.csv", table(names))[0].get_labels() == names


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            table(["art", "news", "art news"]),
            "classification or --problem_type multi_label",
        ),
        ("a.csv", table(["5%", "10%"]), "classification or --problem_type regression"),
        ("a.csv", table(["3", "5", "3,5"]), "regression or --problem_type multi_label"),
        ("a.tsv", "name\tlabel\nAnna\tf\n", "there is no column 'text'"),
        ("a.txt", "Anna\tf\nTom\tm\n", "tagging, or --problem_type classification"),
        ("a.csv", table(["1.5 kg", "500 g"]), "line 3: 500 g has another unit"),
        ("a.csv", table(["2,333", "1,200"]), "line 2: the comma in 2,333 may mark thousands"),
        ("a.conll", "DT the\nNN cat\n\nDT a\nNN dog\n", "line 1: .* --tag_column 1"),
        ("a.jsonl", '{"text": "a b", "label": [[0, 3, "X"], [2, 3, "Y"]]}', "line 1: two spans"),
        ("a.jsonl", '{"text": "a b", "label": [[0, 9, "X"]]}', "line 1: .* is not a labelled span"),
    ],
)
def test_what_may_mean_two_things_is_refused(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


CONLL_U = (
    "1\tVoy\tir\tVERB\tv\t_\t0\troot\t_\t_\n"
    "2-3\tal\t_\t_\t_\t_\t_\t_\t_\t_\n"
    "2\ta\ta\tADP\ts\t_\t4\tcase\t_\t_\n"
    "3\tel\tel\tDET\td\t_\t4\tdet\t_\tSpaceAfter=No\n"
    "3.1\tva\tir\tVERB\tv\t_\t_\t_\t_\t_\n\n"
)


@pytest.mark.parametrize("name", ["a.conllu", "a.txt"])
@pytest.mark.parametrize("comments", ["", "# newdoc id = 1\n# newpar\n# text = Voy al\n"])
def test_conll_u_gives_its_upos_or_the_column_asked_for(tmp_path, name, comments):
    for column, tags in ((None, "VERB ADP DET"), ("XPOS", "v s d"), ("8", "root case det")):
        found = read(tmp_path, name, comments + CONLL_U, tag_column=column)[1]
        assert found == [("Voy a el", tags)]


TEXT = "To New York, then"
STUDIO = {"start": 3, "end": 11, "text": "New York", "labels": ["LOC"]}
COLUMNS = "To O\nNew B-LOC\nYork I-LOC\n, O\nthen O\n\n"
TAGGED = {
    "eng.train": "-DOCSTART- O\n\n" + COLUMNS,
    "first.bio": "O\tTo\nB-LOC\tNew\nI-LOC\tYork\nO\t,\nO\tthen\n",
    "header.txt": "Word Tag\n" + COLUMNS,
    "header.tsv": "text\tlabel\n\n" + COLUMNS.replace(" ", "\t") * 2,
    "zero.conll": COLUMNS.replace("then O", "then 0"),
    "doccano.jsonl": json.dumps({"id": 1, "text": TEXT, "label": [[3, 11, "LOC"]]}),
    "relations.jsonl": json.dumps(
        {"text": TEXT, "entities": [{"label": "LOC", "start_offset": 3, "end_offset": 11}]}
    ),
    "studio-min.json": json.dumps([{"text": TEXT, "label": [STUDIO]}, {"text": "Nothing"}]),
    "studio.json": json.dumps(
        [
            {"data": {"text": "Not yet done"}, "annotations": []},
            {
                "data": {"text": TEXT},
                "annotations": [{"result": [{"type": "labels", "value": STUDIO}]}],
            },
        ]
    ),
    "studio.csv": 'text,label\n"{}","{}"\n'.format(TEXT, json.dumps([STUDIO]).replace('"', '""')),
    "studio.tsv": f"text\tlabel\n{TEXT}\t{json.dumps([STUDIO])}\n",
}


@pytest.mark.parametrize("name", TAGGED)
def test_tags_and_spans_in_every_usual_form(tmp_path, name):
    processor, found = read(tmp_path, name, TAGGED[name])
    assert found[0] == ("To New York , then", "O B-LOC I-LOC O O")
    assert processor.get_labels() == ["O", "B-LOC", "I-LOC"]


@pytest.mark.parametrize(
    "names",
    [
        ("eng.train", "eng.testa", "eng.testb"),
        ("wnut17train.conll", "wnut17dev.conll", "wnut17test.conll"),
        ("en_ewt-ud-train.conllu", "en_ewt-ud-dev.conllu", "en_ewt-ud-test.conllu"),
    ],
)
def test_splits_are_found_by_their_usual_names(tmp_path, names):
    for name in names:
        (tmp_path / name).write_text(f"{name} B-X\n")
    (processor := CustomProcessor()).guess_problem_type(tmp_path)
    found = [processor.read(tmp_path, split)[0].text_a for split in ("train", "dev", "test")]
    assert tuple(found) == names


def test_what_is_read_but_doubtful_is_named(tmp_path, log):
    read(tmp_path, "a.csv", table([1.5, 2, 3, 6.5]))
    assert "a.csv, line 5: this row looks like a total" in log.text
    read(tmp_path, "a.jsonl", json.dumps({"text": TEXT, "label": [[2, 10, "LOC"]]}))
    assert "a.jsonl, line 1: a span starts or ends within a word" in log.text
    for name in ("wnut17train.conll", "emerging.dev.conll"):
        (tmp_path / name).write_text(COLUMNS)
    assert not CustomProcessor().has_dev(tmp_path)
    assert "emerging.dev.conll is not read" in log.text


def test_a_label_matches_in_any_case_unless_the_model_has_two():
    number_of = tasks.label_numbers(["WEATHER", "Spam", "spam"])
    assert [number_of(label, "") for label in ("weather", "Spam", "spam")] == [0, 1, 2]
    with pytest.raises(InputError, match="unknown label 'SPAM'"):
        number_of("SPAM", "")


def test_a_run_says_what_it_understood(tmp_path, pretrained, log):
    (tmp_path / "train.csv").write_text("Text,Label\ngood film,a;b\nbad film,b\nfilm,a;b\n")
    given = {"task_name": "custom", "data_dir": tmp_path, "init_checkpoint": pretrained}
    given |= {"output_dir": tmp_path / "run", "max_seq_length": 16, "do_train": True}
    task_data.load(main.recipe.resolve(given))
    assert "train.csv, text from the column 'Text', label from the column 'Label'" in log.text
    for line in ("Task: multi_label, in", "Labels: b (3), a (2)", "Example: 'good film' -> a, b"):
        assert line in log.text
