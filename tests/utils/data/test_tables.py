import csv
import io
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from official.utils import InputError
from official.utils.data import tables
from official.utils.data.packed import Packed


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row.cells for row in tables.read(str(folder / name))]


@pytest.mark.parametrize(
    ("name", "content", "cell"),
    [
        ("a.tsv", '\ufefftext\tlabel\r\n"open\t1\r\n\t\r\nshut"\t0\r\n\r\n', '"open'),
        ("a.tsv", 'text\tlabel\r"Whole"\t1\rb\t0', '"Whole"'),
        ("a.tsv", 'text\tlabel\n"say ""hi"""\t1\nb\t0', 'say "hi"'),
        ("a.tsv", '"text"\t"label"\n"a"\t1\n"b"\t0', "a"),
        ("a.tsv", 'text\tlabel\n"two\nlines\tand a tab"\t1\nb\t0', "two\nlines\tand a tab"),
        ("a.tsv", "text\tlabel\na\u2028b\x0cc\t1\nb\t0", "a\u2028b\x0cc"),
        ("a.csv", "sep=;\ntext;label\na, b;1\nb;0\n", "a, b"),
        ("a.csv", '"text", "label"\n "a, b", 1\nb, 0\n', "a, b"),
        ("a.csv", "text;label\na, b;1\nb;0\n", "a, b"),
        ("a.csv", 'text,label\n5" disk,1\nb,0\n', '5" disk'),
        ("a.jsonl", '{"text": "\\ud83d", "label": 1}\n\n{"label": 0, "text": "b"}\n', "?"),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content, cell):
    rows = read(tmp_path, name, content)
    assert (rows[:2], len(rows)) == ([["text", "label"], [cell, "1"]], 3)


@given(
    st.lists(st.text('ab"\t,;', min_size=1) | st.text('ab"\n,;', min_size=1), min_size=1),
    st.sampled_from([".csv", ".tsv"]),
)
def test_what_a_csv_writer_wrote_comes_back(tmp_path_factory, texts, extension):
    rows = [["text", "label"], *([text, "1"] for text in texts)]
    buffer = io.StringIO()
    csv.writer(buffer, delimiter="," if extension == ".csv" else "\t").writerows(rows)
    assert read(tmp_path_factory.getbasetemp(), f"a{extension}", buffer.getvalue()) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "text\tlabel\na\t1\n\nb\n", "a.tsv, line 4: 1 columns, but expected 2"),
        ("a.tsv", 'text\tlabel\n"a\nb\t1\n', "a.tsv, line 2: 1 columns, but expected 2"),
        ("a.csv", 'text,label\n"a\nb",1\nc, d,0\n', "a.csv, line 4: 3 columns, but expected 2"),
        ("a.csv", 'text,label\n"a,1\nb,0\n', "a.csv, line 2: a quote does not close"),
        ("a.xlsx", "text,label\n", "a.xlsx: cannot be read as .xlsx"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "a.jsonl, line 2: not valid JSON"),
        ("a.jsonl", "[1]", "a.jsonl, line 1: each row must be a JSON object"),
        ("a.jsonl", "[" * 100_000, "a.jsonl, line 1: not valid JSON"),
        ("a.tsv", "\n", "a.tsv: holds no rows"),
    ],
    ids=range(9),
)
def test_bad_files_are_named(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


def test_quotes_that_could_join_rows_do_not_and_are_named(tmp_path, log):
    assert read(tmp_path, "a.tsv", 'text\n"a\nb"\n') == [["text"], ['"a'], ['b"']]
    assert "a.tsv, line 2: a quote may open a cell of several lines" in log.text


def test_empty_rows_are_kept_on_request_but_not_a_spreadsheets_last(tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n,\n1,2\n,\n,\n")
    assert [row.line for row in tables.read(str(tmp_path / "a.csv"), keep_empty=True)] == [1, 2, 3]


def test_written_text_stays_text():
    rows = [("=SUM(A1)", "-1", "@x y", "a\tb", 0.5)]
    assert tables.to_tsv(rows) == "'=SUM(A1)\t-1\t'@x y\t\"a\tb\"\t0.5\n"


def test_streamed_rows_do_not_stay_in_memory(tmp_path):
    (path := tmp_path / "a.csv").write_text("text,label\n" + "a film that is good,1\n" * 50_000)
    tracemalloc.start()
    try:
        rows = Packed((tuple(row) for row in tables.stream(str(path))), tables.Row)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (len(rows), rows[-1]) == (50_001, (50_001, ["a film that is good", "1"]))
    assert peak < 3 * path.stat().st_size
