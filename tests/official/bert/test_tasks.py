import json

import pytest
import tensorflow as tf

from official.bert.classifier import tasks
from official.bert.classifier.custom_task import CustomProcessor
from official.utils import InputError
from official.utils.data.datasets import tfds

NLI_HEADER = "index\t" + "x\t" * 7 + "sentence1\tsentence2"
NLI_ROW = "7\t" + "x\t" * 7 + 'a "b\tc'
GLUE = {
    "cola": ('gj04\t1\t\ta "b', 'index\tsentence\n7\ta "b', None, "1"),
    "sst2": ('sentence\tlabel\na "b\t1', 'index\tsentence\n7\ta "b', None, "1"),
    "mrpc": (
        '\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t5\t6\ta "b\tc',
        'index\t#1 ID\t#2 ID\t#1 String\t#2 String\n7\t5\t6\ta "b\tc',
        *("c", "1"),
    ),
    "mnli": (
        f"{NLI_HEADER}\tlabel1\tgold_label\n{NLI_ROW}\tentailment\tneutral",
        f"{NLI_HEADER}\n{NLI_ROW}",
        *("c", "neutral"),
    ),
}


def contents(examples):
    return [(each.guid, each.text_a, each.text_b, each.label) for each in examples]


@pytest.mark.parametrize("name", GLUE)
def test_glue_layouts_with_and_without_a_header(tmp_path, name):
    labelled, test, second, label = GLUE[name]
    processor = tasks.PROCESSORS[name]()
    folder = tmp_path / processor.name
    folder.mkdir()
    for keep in (slice(None), slice(-1, None)):
        for split, text in (("train", labelled), (processor.test_splits[0], test)):
            (folder / f"{split}.tsv").write_text("\r\n".join(text.split("\n")[keep]) + "\r\n\r\n")
        assert contents(processor.get_train_examples(folder)) == [("0", 'a "b', second, label)]
        assert contents(processor.get_test_examples(tmp_path)) == [("7", 'a "b', second, None)]
    assert label in processor.get_labels()


def test_a_file_of_another_task_is_named(tmp_path):
    (tmp_path / "train.tsv").write_text(GLUE["sst2"][0])
    with pytest.raises(InputError, match="train.tsv, line 1: 2 columns, but expected 5 or more"):
        tasks.MrpcProcessor().get_train_examples(tmp_path)
    with pytest.raises(InputError, match="dev.tsv: no such file"):
        tasks.MrpcProcessor().get_dev_examples(tmp_path)


def test_files_that_only_look_like_the_tasks_are_named(tmp_path):
    (tmp_path / "train.tsv").write_text(GLUE["cola"][0])
    (tmp_path / "test.tsv").write_text(GLUE["sst2"][0])
    with pytest.raises(InputError, match="train.tsv: 4 columns; SST-2 has 2"):
        tasks.Sst2Processor().get_train_examples(tmp_path)
    with pytest.raises(InputError, match="test.tsv: SST-2 has 'sentence' in column 2"):
        tasks.Sst2Processor().get_test_examples(tmp_path)


def test_a_header_in_other_words_is_no_row(tmp_path, log):
    (tmp_path / "train.tsv").write_text("review\tstars\ngood\t1\n")
    (tmp_path / "test.tsv").write_text("id\ttext\n0\tgood\n")
    assert [len(tasks.Sst2Processor().read(tmp_path, s)) for s in ("train", "test")] == [1, 1]
    assert log.text.count("line 1: taken for a header") == 2


def test_xnli_keeps_to_its_language(tmp_path):
    (tmp_path / "multinli").mkdir()
    (tmp_path / "multinli/multinli.train.sw.tsv").write_text(
        "premise\thypo\tlabel\na\tb\tcontradictory"
    )
    rows = [f"{code}\tneutral\t\t\t\t\t{code} a\tb" for code in ("en", "sw")]
    (tmp_path / "xnli.dev.tsv").write_text("\n".join(["language\tgold_label" + "\tx" * 6, *rows]))
    processor = tasks.XnliProcessor("sw")
    assert contents(processor.get_train_examples(tmp_path)) == [("0", "a", "b", "contradiction")]
    assert contents(processor.get_dev_examples(tmp_path)) == [("0", "sw a", "b", "neutral")]
    with pytest.raises(InputError, match="no rows of xnli_language zh; it has en, sw"):
        tasks.XnliProcessor().get_dev_examples(tmp_path)


def test_glue_from_tfds(tmp_path):
    library = tfds._tfds()
    features = {"sentence1": library.features.Text(), "sentence2": library.features.Text()}
    features["label"] = library.features.ClassLabel(names=["not_equivalent", "equivalent"])
    rows = {"sentence1": ["a", "é"], "sentence2": ["b", "d"], "label": [1, 0], "idx": [1, 0]}
    library.dataset_builders.store_as_tfds_dataset(
        "glue",
        "2.0.0",
        library.features.FeaturesDict(features | {"idx": tf.int32}),
        {"validation": tf.data.Dataset.from_tensor_slices(rows)},
        config="mrpc",
        data_dir=tmp_path,
    )
    found = tasks.MrpcProcessor().get_dev_examples(tmp_path)
    assert contents(found) == [("0", "é", "d", "0"), ("1", "a", "b", "1")]
    with pytest.raises(InputError, match="holds glue/mrpc/2.0.0, not glue/cola"):
        tasks.ColaProcessor().get_dev_examples(tmp_path / "glue/mrpc")


def test_xnli_from_tfds(tmp_path):
    library, languages = tfds._tfds(), ["en", "sw"]
    features = {
        "premise": library.features.Translation(languages),
        "hypothesis": library.features.TranslationVariableLanguages(languages),
        "label": library.features.ClassLabel(names=["entailment", "neutral", "contradiction"]),
    }
    row = {"premise": {"en": "a", "sw": "b"}, "hypothesis": {"en": "c", "sw": "d"}, "label": 2}
    library.dataset_builders.store_as_tfds_dataset(
        "xnli",
        "1.1.0",
        library.features.FeaturesDict(features),
        {"validation": [(0, row)]},
        data_dir=tmp_path,
    )
    processor = tasks.XnliProcessor("sw")
    assert contents(processor.get_dev_examples(tmp_path)) == [("0", "b", "d", "contradiction")]
    with pytest.raises(InputError, match="has no training split"):
        processor.get_train_examples(tmp_path)


def test_the_real_glue_files_load_whole(real_data):
    sizes = {"mrpc": (3668, 408, 1725), "cola": (8551, 1043, 1063), "sst2": (67349, 872, 1821)}
    for name, expected in sizes.items():
        splits = [
            tasks.PROCESSORS[name]().read(real_data("glue"), s) for s in ("train", "dev", "test")
        ]
        assert tuple(map(len, splits)) == expected
        assert {each.label for each in splits[0] + splits[1]} == {"0", "1"}
    assert len(tasks.MnliProcessor().read(real_data("glue"), "dev_mismatched")) == 5
    assert len(tasks.XnliProcessor("ur").get_dev_examples(real_data("xnli"))) == 2490


CUSTOM = {
    "train.tsv": "Label\tTEXT\ttext_pair\n10\tone, two\tx\n9\tthree\t\n",
    "train.csv": 'Label,Text,Text_Pair\n10,"one, two",x\n9,three,\n',
    "Train.JSONL": '{"label": 10, "text": "one, two", "text_pair": "x"}\n'
    '{"label": 9, "text": "three", "text_pair": null}',
}


@pytest.mark.parametrize("name", CUSTOM)
def test_custom_files_in_each_format(tmp_path, name):
    (tmp_path / name).write_text(CUSTOM[name])
    processor = CustomProcessor()
    found = contents(processor.get_train_examples(tmp_path))
    assert found == [("0", "one, two", "x", "10"), ("1", "three", "", "9")]
    assert processor.get_labels() == ["9", "10"]


def test_custom_columns_by_other_names(tmp_path):
    row = {"key": "k1", "q": "one", "a": "two", "verdict": "yes", "text": "not this"}
    for split in ("dev", "test"):
        (tmp_path / f"{split}.jsonl").write_text(json.dumps(row))
    processor = CustomProcessor("Q", "a", "verdict", "key")
    assert contents(processor.get_dev_examples(tmp_path)) == [("0", "one", "two", "yes")]
    assert contents(processor.get_test_examples(tmp_path)) == [("k1", "one", "two", None)]


@pytest.mark.parametrize("header", ["text\n", ""])
def test_five_rows_to_predict_are_five_with_or_without_a_header(tmp_path, header):
    (tmp_path / "test.tsv").write_text(header + "\n".join("abcde"))
    found = CustomProcessor().get_test_examples(tmp_path)
    assert [(each.guid, each.text_a) for each in found] == list(zip("01234", "abcde", strict=True))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("body\tlabel\na\tx\n", "line 1: there is no column 'text'.*--text_column"),
        ("text\tlabel\tLabel\na\tx\ty\n", "2 columns are named 'label'"),
        ("text\tlabel\na\tx\nb\t \n", "line 3: the label is empty"),
        ("text\tlabel\na\tx\nb\tx\n", "only one label; there must be 2 to"),
        ("text\tlabel\n", "a header and no rows"),
    ],
)
def test_bad_custom_files_are_named(tmp_path, text, message):
    (tmp_path / "train.tsv").write_text(text)
    with pytest.raises(InputError, match=f"train.tsv.*{message}"):
        CustomProcessor().get_train_examples(tmp_path)


def test_custom_splits_must_agree_and_be_unambiguous(tmp_path):
    (tmp_path / "train.tsv").write_text(CUSTOM["train.tsv"])
    (tmp_path / "dev.tsv").write_text("text\tlabel\na\t9\n")
    processor = CustomProcessor()
    processor.get_train_examples(tmp_path)
    with pytest.raises(InputError, match="dev.tsv, line 1: there is no column 'text_pair'"):
        processor.get_dev_examples(tmp_path)
    (tmp_path / "train.csv").write_text(CUSTOM["train.csv"])
    with pytest.raises(InputError, match="both .*train.csv and .*train.tsv exist"):
        processor.get_train_examples(tmp_path)


def test_empty_rows_keep_their_place_and_doubtful_ones_are_named(tmp_path, log):
    (tmp_path / "test.csv").write_text('text\na\n""\n\nb\n""\n')
    found = CustomProcessor().get_test_examples(tmp_path)
    assert [each.text_a for each in found] == ["a", "", "", "b", ""]
    (tmp_path / "train.tsv").write_text("text\tlabel\na\tSpam\nb\tspam\nc\t\u00e9\nd\te\u0301\n")
    found = CustomProcessor().get_train_examples(tmp_path)
    assert [each.label for each in found] == ["Spam", "spam", "\u00e9", "\u00e9"]
    assert "line 3: the labels 'spam' and 'Spam' are taken for two classes" in log.text
    (tmp_path / "dev.jsonl").write_text('{"text": "a", "label": 1}\n{"txt": "b", "label": 1}')
    with pytest.raises(InputError, match="dev.jsonl, line 2: lacks a key"):
        CustomProcessor().get_dev_examples(tmp_path)


def classes_of(folder, *labels, name="train.csv"):
    if name.endswith("jsonl"):
        lines = [f'{{"text": "a", "label": {label}}}' for label in labels]
    else:
        lines = ["text,label", *(f"a,{label}" for label in labels)]
    (folder / name).write_text("\n".join(lines))
    processor = CustomProcessor()
    processor.get_train_examples(folder)
    return processor.get_labels()


@pytest.mark.parametrize(
    ("name", "label", "message"),
    [
        ("train.csv", "NaN", "line 4: the label NaN marks a missing value"),
        ("train.csv", "#N/A", "line 4: the label #N/A marks a missing value"),
        ("train.csv", "\u200b", "line 4: the label is empty but for the invisible"),
        ("train.csv", "0\ntext,label", "line 5: repeats the header"),
        ("train.jsonl", "NaN", "line 3: the label NaN marks a missing value"),
        ("train.jsonl", "null", "line 3: the label is empty"),
        ("train.jsonl", "[0, 1]", "line 3: the label .0, 1. is a list"),
    ],
)
def test_junk_is_refused_as_a_label(tmp_path, name, label, message):
    with pytest.raises(InputError, match=message):
        classes_of(tmp_path, 0, 1, label, name=name)


@pytest.mark.parametrize(
    ("label", "warning"),
    [
        ("N/A", "line 4: the label 'N/A' looks like a missing value"),
        ("null", "line 4: the label 'null' looks like a missing value"),
        ("cat\u200b", "are taken for two classes"),
        ("cat|dog", "looks like a list of labels"),
    ],
)
def test_a_label_that_may_be_junk_is_named(tmp_path, log, label, warning):
    assert len(classes_of(tmp_path, "cat", "dog", label)) == 3
    assert warning in log.text


def test_scores_are_not_taken_for_classes_in_silence(tmp_path, log):
    classes_of(tmp_path, *(tenths / 10 for tenths in range(51)))
    assert "look like scores, from 0 to 5" in log.text


def test_a_whole_number_is_one_class_with_or_without_its_point(tmp_path):
    labels = classes_of(tmp_path, "0.0", "1.0", "1")
    (tmp_path / "dev.csv").write_text("text,label\na,1\nb,0\n")
    assert labels == ["0.0", "1.0"]
    number_of, dev = tasks.label_numbers(labels), CustomProcessor().get_dev_examples(tmp_path)
    assert [number_of(each.label, "") for each in dev] == [1, 0]


def test_a_test_file_that_lacks_its_texts_is_not_taken_for_texts_alone(tmp_path):
    (tmp_path / "test.csv").write_text("id\n7\n8\n")
    with pytest.raises(InputError, match="there is no column 'text'"):
        CustomProcessor().get_test_examples(tmp_path)


def test_a_text_that_is_nan_counts_as_missing(tmp_path, log):
    (tmp_path / "train.jsonl").write_text('{"text": "a", "label": 0}\n{"text": NaN, "label": 1}')
    CustomProcessor().get_train_examples(tmp_path)
    assert "1 rows have no text" in log.text
