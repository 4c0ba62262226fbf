import csv
import gzip
import io

import pytest

from mhc.errors import UsageError

TEXTS = ["hello", 'Café, "quoted"; and\ta tab', "two\n\nlines", "007", "NA"]


def table(separator=",", header=("id", "body", "label"), texts=TEXTS, **dialect):
    file = io.StringIO()
    rows = [header, *([index, text, "x"] for index, text in enumerate(texts))]
    csv.writer(file, delimiter=separator, lineterminator="\n", **dialect).writerows(rows)
    return file.getvalue()


SAVED = {
    "plain": table(),
    "semicolons": table(";"),
    "tabs": table("\t"),
    "bars": table("|"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "spaces after commas": table().replace(",x", ", x").replace(',"', ', "').replace("id,body,", "id, body, "),
    "another letter case": table(header=("ID", " Body ", "Label")),
    "empty rows": "\n,,\n" + table().replace("x\n", "x\n\n,,\n \n"),
    "empty cells": table(texts=["", *TEXTS, ""]),
    "a title": 'Export of 1 May, "final\n\n' + table(";"),
    "a title that is the column's name": "Body,,\n" + table(),
    "Excel's separator line": "sep=;\n" + table(";"),
    "a separator after each row": table().replace("x\n", "x,\n"),
    "no last cell": table().replace(",x\n", "\n"),
    "BOM and CRLF": "\ufeff" + table().replace("\n", "\r\n"),
    "UTF-16": table("\t").encode("utf-16"),
    "no final line end": table().rstrip(),
    "joined files": table(texts=TEXTS[:2]) + "\ufeff" + table(texts=TEXTS[2:]),
    "gzip": gzip.compress(table().encode()),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_a_table_gives_its_column(write, read, small_blocks, form):
    for name in ["a.csv", "a.TSV"]:
        assert read(write(name, SAVED[form]), text_field="body") == TEXTS


def test_a_table_of_one_column_has_no_separator(write, read):
    assert read(write("a.csv", 'text\nhello, world; again\n"a ""b""\nc"\n')) == ["hello, world; again", 'a "b"\nc']


def test_a_cell_may_hold_the_name_of_the_column(write, read):
    assert read(write("a.csv", "ID,Type,Text\n1,text,a\n2,image,b\n")) == ["a", "b"]


def test_named_as_text_a_table_is_one_document(write, read):
    assert read(write("a.csv.txt", table())) == [table()]


def test_a_cell_may_be_long_and_a_file_empty(write, read, tmp_path):
    write("a.csv", f"text,id\n{'x' * 200_000},1\n")
    write("b.csv", "")
    write("c.csv", "text,id\n")
    assert read(tmp_path) == ["x" * 200_000]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,body\n1,a\n", r" has no column 'text': it begins 'id,body.*data\.text_field"),
        ("id,text,text\n1,a,b\n", ", line 1: .*matches both"),
        ('Title\nid,text\n1,"a\nb"\n2,hello, world\n', ", line 5: the row has 3 cells and the header has 2"),
        ("Text, as of 1 May\nid,text\n1,a\n", ": line 1 or line 2 may be the header"),
        ("text\nfirst\nplain, text\nlast, one\n", ": line 1 or line 3 may be the header"),
        ("id,text\n1,a\n2\n", ", line 3: the row has 1 cells"),
        ("text,id\na,1\nTotal: 1 row\n", ", line 3: the row has 1 cells"),
        ('id,text\n1,a\n2,"cut\noff', ", line 3: unexpected end of data"),
        ('id\ttext\n1\t"Hello" she said\n', ", line 2: .*is not quoted"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(write, read, content, message):
    with pytest.raises(UsageError, match=rf"a\.csv{message}"):
        read(write("a.csv", content))


@pytest.mark.parametrize("row", ["{0}\t{1}", "{1}\t{0}", "{1}"])
def test_a_quote_in_a_tsv_does_not_swallow_the_rows_up_to_the_next(write, read, row):
    cells = ["text", "one", '"Two, he said', "three", 'four"', "five"]
    content = "".join(row.format(number, cell) + "\n" for number, cell in enumerate(cells))
    with pytest.raises(UsageError, match=r"a\.tsv, line 3: .*closes on line 5.*\*\.csv"):
        read(write("a.tsv", content))
    assert len(read(write("a.csv", content))) == 3


@pytest.mark.parametrize("before", [0, 200])
def test_a_cell_past_the_limit_gets_one_line_with_its_place(write, read, before):
    path = write("a.csv", "id,text\n" + "1,a\n" * before + "2," + "x" * 17_000_000 + "\n")
    with pytest.raises(UsageError, match=rf"a\.csv, line {before + 2}: a cell is past the limit of 16,000,000[^\n]*$"):
        read(path)
