import csv
import gzip
import io
import json
import re
import tracemalloc

import openpyxl
import pyarrow
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from pyarrow import parquet

from official.utils import InputError
from official.utils.data import tables
from official.utils.data.packed import Packed
from official.utils.data.text import text_files


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row.cells for row in tables.read(str(folder / name), ("text", "label"))]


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
        ("a.csv.gz", "text,label\n", "a.csv.gz: cannot be unpacked"),
        ("a.xls", b"\xd0\xcf\x11\xe0" + bytes(99), "a.xls: is not text"),
        ("a.json", '[\n{"text": "a"},\n]', "a.json, line 3: not valid JSON"),
        ("a.json", '{"text": {"0": "a"}}', "a.json: holds columns, not rows"),
        ("a.tsv", "\n", "a.tsv: holds no rows"),
    ],
    ids=range(13),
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


ROWS = [["text", "label"], ["Un café très agréable, déjà", "1"], ['Le "thé" était amer', "0"]]
EXCEL = 'text;label\r\nUn café très agréable, déjà;1\r\n"Le ""thé"" était amer";0\r\n'
JSON = json.dumps([{"text": text, "label": int(label)} for text, label in ROWS[1:]], indent=1)


def workbook(*sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def parquet_of(rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


SAVED = {
    "windows.csv": EXCEL.encode("cp1252"),
    "unicode.txt": EXCEL.replace(";", "\t").encode("utf-16"),
    "packed.CSV.gz": gzip.compress(EXCEL.encode()),
    "title.csv": "Reviews, 2024;\n;\n" + EXCEL,
    "details.csv": "Exported;today\nBy;me\n\n" + EXCEL,
    "title.tsv": "Reviews\n\n" + EXCEL.replace(";", "\t"),
    "semicolons.txt": EXCEL,
    "list.json": JSON,
    "list.jsonl": JSON,
    "pandas.json": f'{{"schema": {{}}, "data": {JSON}}}',
    "book.xlsx": workbook(
        [["Notes"]], [["Reviews"], [], ROWS[0], *([t, int(n)] for t, n in ROWS[1:])]
    ),
    "table.parquet": parquet_of(json.loads(JSON)),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_format_gives_the_same_rows(tmp_path, log, name):
    assert read(tmp_path, name, SAVED[name]) == ROWS
    assert ("is read as" in log.text) == (name in ("windows.csv", "unicode.txt"))


def test_a_letter_far_down_decides_the_encoding(tmp_path):
    for encoding in ("utf-8", "cp1252"):
        content = "text;label\n" + f"{'plain ' * 99};1\n" * 500 + EXCEL.partition("\n")[2]
        assert read(tmp_path, f"{encoding}.csv", content.encode(encoding))[-2:] == ROWS[1:]


def test_lines_of_text_are_told_from_a_table_with_a_title(tmp_path):
    for content, expected in (("Reviews\n\nid\ttext\n1\ta\n", True), ("text\na\tb\n", False)):
        (tmp_path / "a.txt").write_text(content)
        assert tables.has_tabbed_header(str(tmp_path / "a.txt"), ["text"]) == expected


def test_one_column_keeps_its_commas_and_data_is_no_header(tmp_path):
    assert read(tmp_path, "a.csv", 'text\na, b\n"c; d"\n') == [["text"], ["a, b"], ["c; d"]]
    assert read(tmp_path, "a.csv", "id;text\n1;a, b, text\n")[1] == ["1", "a, b, text"]
    assert read(tmp_path, "a.csv", "kind,body\ntext,hello\n")[0] == ["kind", "body"]


def test_the_limit_bounds_what_a_file_unpacks_to(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_BYTES", 50_000)
    small = {
        "a.csv.gz": gzip.compress(b"text\n" * 20_000),
        "a.xlsx": workbook([["a" * 30_000, "b" * 30_000]]),
        "a.parquet": parquet_of([{"text": "a" * 1000}] * 100),
    }
    for name, content in small.items():
        with pytest.raises(InputError, match="unpacks to more than the limit of 50,000 bytes"):
            read(tmp_path, name, content)


def test_a_column_is_found_by_any_of_its_names():
    header = tables.Row(3, ["ID", " File Name", "label", "Label"])
    assert tables.column("a.csv", header, ["path", "file_name", "id"], "path_column") == 1
    with pytest.raises(InputError, match="line 3: 2 columns are named 'label'.*--label_column"):
        tables.column("a.csv", header, ["label"], "label_column")


CELLS = st.text("=+-@'\",;\t\r\n 1.Ae") | st.text()


@pytest.mark.parametrize(("write", "delimiter"), [(tables.to_csv, ","), (tables.to_tsv, "\t")])
@seed(31)
@settings(max_examples=200, deadline=None)
@given(st.lists(st.lists(CELLS, min_size=1, max_size=3), max_size=4))
def test_any_written_text_comes_back_and_is_no_formula(write, delimiter, rows):
    rows = [*rows, ["ok\r=1+1", "=\n1+1", "+49-30-1234", "-A1", "@name", "-1.5"]]
    back = list(csv.reader(io.StringIO(write(rows), newline=""), delimiter=delimiter))
    for row, row_back in zip(rows, back, strict=True):
        for cell, cell_back in zip(row, row_back, strict=True):
            assert cell_back in (cell, f"'{cell}")
            if re.match(r"(?s)\s*[=+@-].", cell_back):
                float(cell_back)  # only a number may start as a formula does
    assert back[-1] == ["ok\r=1+1", "'=\n1+1", "'+49-30-1234", "'-A1", "'@name", "-1.5"]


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
