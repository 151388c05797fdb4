"""What a user reads when a table is wrong, ambiguous or too large."""

import gzip
import os
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pbbackend.data import _limits, load
from pbbackend.errors import DataError

ROWS = "1,2,x\n3,4,y\n" * 15
TABLE = "a,b,label\n" + ROWS


@pytest.fixture(autouse=True)
def _work_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def message_for(content=None, **options):
    if content is not None:
        Path("a.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(DataError) as caught:
        load("a.csv", **options)
    assert str(caught.value).startswith("a.csv: ")
    return str(caught.value)


FAULTS = [
    ("\r\n", "the file is empty"),
    ("a,b\n", "it has a header, but no rows"),
    ("1:2\n3:4\n", "it has one column"),
    (TABLE + "5 cm,6,x", 'line 32, column 1 ("a") is "5 cm", which is not a number'),
    (TABLE + "1e31,6,x", "beyond the limit of 1e+30"),
    (TABLE + "9" * 40 + ",6,x", "beyond the limit of 1e+30"),
    (TABLE + "5,x", "line 32 has 2 cells, but the header on line 1 has 3"),
    (TABLE + ROWS * 9 + "5,6,x,7", "line 302 has 4 cells, but the header on line 1 has 3"),
    ("a,label\n" + ROWS, "line 2 has 3 cells, but the header on line 1 has 2"),
    ("1,x\n" + ROWS, "line 1 has 2 cells, but most rows have 3"),
    (TABLE + '5,6,"x\n' + ROWS, "line 32 is not valid CSV"),
    ("a;label\n7;x\n1.234;y", 'line 3, column 1 ("a") is "1.234", which is a fraction or a number in thousands'),
    ('a,label\n7,x\n"1,234",y', 'set data.decimal = "." for thousands, or data.decimal = "," for a fraction'),
    ("a;label\n0,5;x\n2.5;y", '"2.5", which is not a number with a decimal comma, though line 2 has "0,5"'),
    (TABLE + "5,6,Cat\n7,8,cat", 'line 33, column 3 ("label") is "cat", which is nearly "Cat" of line 32'),
    (TABLE + "5,6,cat\n7,8,cat.", 'is "cat.", which is nearly "cat"'),
    ("a,label\n" + "1,healthy\n2,worn\n" * 20 + "3,helthy", '"helthy", which is in no other row, and nearly "healthy"'),
    ("a,label\n" + "1,healthy\n2,worn\n" * 20 + "3,wo", '"wo", which is in no other row, and nearly "worn"'),
    ("a;label\n" + "".join(f"{row};1{row} 346 €\n" for row in range(30)), "a number with its unit"),
    ("a,label\n" + "".join(f"{row},note {row}\n" for row in range(30)), "set data.label to another column"),
    ("1,0\n2,1\n" * 3 + "3,O", 'line 7, column 2 is "O", which is not a number, unlike 6 other cells'),
    ("400,410,kind\n" + ROWS, "if this is a header, set data.header = 1"),
    ("lable,a,b\n0,1,2\n1,3,4", 'named like a label; set data.label = "lable", or "b"'),
    (
        "age,sex,ill,year\n" + "".join(f"{row}.5,{'fm'[row % 2]},{row % 3 // 2},2020\n" for row in range(30)),
        'the same in every row; set data.label to the column to predict, such as one of "sex", "ill"',
    ),
    ("ill,a,remark\n0,1.5,\n1,2.5,late\n0,3.5,\n1,4.5,\n0,2,moved", 'empty in most rows; set data.label = "ill"'),
    ("label,a,Label\n0,1,2\n1,3,4", "could each be meant; set data.label"),
    ("1,0\n2,0\n3,0", "the label would be the last, column 2, which is the same in every row"),
    ("".join(f"{row},note {row}\n" for row in range(30)), "has 30 different texts"),
    ("".join(f"{row}{',9' * 63},{row // 9}\n" for row in range(10)), "looks like a pixel; set data.label = 1"),
    ("a,label\n1,é\n".encode() + b"2,\xe9\n", "line 3 is not in the encoding UTF-8"),
    (TABLE.encode("utf-16"), 'its encoding is UTF-16, not UTF-8; set data.encoding = "utf-16"'),
    (TABLE.encode("utf-16-be"), "if it is text, set data.encoding"),
    ("Ürün;durum\n1;sağlıklı\n".encode("cp1254"), '"cp1254" if it has "sağlıklı"'),  # noqa: RUF001
    ((TABLE + ROWS * 9).encode() + b"5,6,\xe9", "line 302 is not in the encoding UTF-8"),
    (
        TABLE + ROWS * 9 + "\n,,\n5,six,x",
        'line 304, column 2 ("b") is "six", which is not a number, unlike 300 other cells',
    ),
    (TABLE + ROWS * 9 + '5,6,"x\n' + ROWS, "line 302 is not valid CSV"),
    ("a;b;label\n" + ROWS.replace(",", ";") * 9 + "1.234;6;x", "a fraction or a number in thousands"),
    ("a;b;label\n" + "1,5;2;x\n3;4;y\n" * 150 + "1;2.5;x", "not a number with a decimal comma, though line 2 has"),
    ("a b label\n" + ROWS.replace(",", " ") * 9 + " 5 x", "line 272 has 2 cells"),
    ("400,410,kind\n" + "1,2,0\n3,4,1\n" * 9, "if this is a header, set data.header = 1"),
    ("inf,2,x\n" + ROWS, 'if it stands for no value, set data.missing = ["inf"]'),
    ("a,b,target\n1,0,\n3,1,", 'the label, column 3 ("target"), is empty in every row'),
    ("+1 1:0.5 3:2\n-1 2:1\n", "it is in LIBSVM's format"),
    (TABLE + TABLE, "the header again; remove the row"),
    (TABLE + "inf,6,x", 'set data.missing = ["inf"]'),
    ("a,b,label\n" + "".join(f"{row}%,1,{row % 2}\n" for row in range(30)), "a number with its unit"),
    ("a,b,label\n" + "".join(f"${row % 25}.5,1,{row % 2}\n" for row in range(99)), "a number with its unit"),
    ("a,b,label\n" + "".join(f"<1,1,x\n<1,1,y\n{row}.5,1,y\n" for row in range(30)), '"<1", which is not a number'),
    ("a,client,label\n1,,x\n2,b,y", 'line 2, column 2 ("client") is empty, but needs a name'),
    ("a,b,label\n1,2,\n3,4,", 'the label, column 3 ("label"), is empty in every row'),
    ('[{"a": 1, "label": 2}]', "it is JSON, but LEAF's has"),
    (b"PAR1 cut short", "it cannot be read as Parquet"),
    (b"\xd0\xcf\x11\xe0", "save it as .xlsx or CSV"),
    (b"PK\x03\x04", "it cannot be read as an .xlsx workbook"),
    (b"\x00\x00\x08\x01", "it is an IDX file; name the folder"),
    (gzip.compress(TABLE.encode())[:-9], "truncated"),
    ("1," * 200_000 + "1", "line 1 has 200,001 cells, but the limit is 200,000"),
    (TABLE + "1,2," + "x" * 131_073, "line 32 is not valid CSV (field larger than field limit (131072))"),
    (TABLE + "1" * (4 << 20) + "\n", "line 32 is longer than the limit of 4,194,304 characters"),
]


@pytest.mark.parametrize(("content", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_error_names_file_place_and_cause(content, message):
    assert message in message_for(content)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (TABLE, {"label": "lable"}, 'the header has no such column; did you mean "label"?'),
        (TABLE, {"client": "site"}, "has no such column; it has a, b, label"),
        (TABLE, {"ignore": [4]}, 'data.ignore names "4", but the columns are numbered 1 to 3'),
        (TABLE, {"label": "a", "client": 1}, "data.label and data.client both name column 1"),
        (TABLE, {"ignore": ["a", "b"]}, "no column is left for the features"),
        (TABLE, {"sheet": "a"}, "data.sheet is set, but only a workbook has sheets"),
        (TABLE, {"numbers": "label"}, '"x", which is not a number'),
        (TABLE.encode("utf-8-sig"), {"encoding": "cp1252"}, "its encoding is UTF-8, not CP1252"),
        (TABLE.encode("utf-16")[:-1], {"encoding": "utf-16"}, "it is not all utf-16 text"),
        (ROWS, {"label": "kind"}, "the file has no header; give the column's number"),
        ("a,a,label\n" + ROWS, {"ignore": ["a"]}, "the name of both column 1 and column 2"),
    ],
)
def test_unusable_column_setting_is_refused(content, options, message):
    assert message in message_for(content, **options)


def test_column_of_another_source_is_refused():
    with pytest.raises(DataError, match=r"data\.label is set, but only a table has columns"):
        load("digits", label="a")


def test_pipe_is_refused_and_not_waited_on():
    os.mkfifo("a.csv")
    assert "must be a plain file" in message_for()


def test_huge_file_is_refused_by_its_size():
    with open("a.csv", "wb") as file:
        file.truncate((4 << 30) + 1)
    assert "the limit of 4,294,967,296 bytes" in message_for()


@pytest.mark.parametrize(
    ("unit", "message"),
    [
        (b"\n", "limit of 50,000,000 lines"),
        (b"1", "longer than the limit"),
        (b"\0", "not text"),
        (b"0," * 511 + b"0\n", "200 times its size"),
    ],
    ids=["lines", "one line", "zeros", "rows"],
)
def test_small_gzip_of_a_huge_file_is_refused_without_being_held(unit, message):
    content = gzip.compress(b"a,b\n") + gzip.compress(unit * ((1 << 20) // len(unit))) * 5000
    tracemalloc.start()
    try:
        assert message in message_for(content)
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("limit", ["CSV_BYTES", "ARRAY_BYTES"])
def test_limits_count_what_is_unpacked(monkeypatch, limit):
    monkeypatch.setattr(_limits, limit, 1000)
    assert "1,000" in message_for(gzip.compress((ROWS * 10).encode())).partition("limit")[2]


def test_parquet_and_workbooks_past_a_limit_are_refused_by_what_they_say_of_themselves(monkeypatch):
    pq.write_table(pa.table({"a": np.zeros(10**5), "label": np.zeros(10**5)}), "a.csv")
    monkeypatch.setattr(_limits, "ARRAY_BYTES", 10**5)
    monkeypatch.setattr(pq.ParquetFile, "read", None)
    assert "would take 800,000 bytes, but the limit is 100,000" in message_for()
    with zipfile.ZipFile("a.csv", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("[Content_Types].xml", " " * 2000)
    monkeypatch.setattr(_limits, "CSV_BYTES", 1000)
    assert "the limit of 1,000 bytes" in message_for()


CELLS = st.sampled_from(["", " ", "1", "0", "2,5", "1.234", "x", "label", "id", '"', "NA", "é", "²", "\0", "client"])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow], deadline=None)
@given(rows=st.lists(st.lists(CELLS, max_size=4), max_size=6), separator=st.sampled_from(",;\t "))
def test_any_table_gives_data_or_a_one_line_error(rows, separator):
    Path("a.csv").write_text("\n".join(map(separator.join, rows)))
    try:
        data = load("a.csv")
    except DataError as error:
        lines = str(error).splitlines()
    else:
        assert len(data.train_y) + len(data.test_y) <= len(rows)
        return
    assert len(lines) == 1
