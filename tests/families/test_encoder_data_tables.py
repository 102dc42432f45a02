import csv
import io
import pickle
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_wse.data._tables import Row, Table

ROWS = [('he said "no", twice', 1), ("café; crème", 0), ("plain", 1)]


def saved(rows=ROWS, header=("sentence", "label"), **options):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | options).writerows([header, *rows])
    return text.getvalue()


def table_of(folder, text, name="a.csv"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Table(folder / name, ["sentence|text", "label"], "data_dir")


def read(*arguments):
    table = table_of(*arguments)
    by_number = [pickle.loads(pickle.dumps(table))[each] for each in range(len(table))]
    assert [(row.where, row.cells) for row in table] == [(row.where, row.cells) for row in by_number]
    return [(row.cells["sentence"], row.integer("label", 2)) for row in by_number]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "save",
    [
        saved,
        lambda **keys: "\ufeff" + saved(lineterminator="\r\n", **keys),
        lambda **keys: saved(lineterminator="\r", **keys),
        lambda **keys: "\ufeff" + saved(quoting=csv.QUOTE_ALL, **keys),
        lambda **keys: saved(**keys).rstrip(),
        lambda **keys: "Reviews\n\n" + saved(**keys) + "\n \n",
        lambda **keys: saved([(*row, "", "") for row in [*ROWS, ("", "")]], ("sentence", "label", "", ""), **keys),
        lambda **keys: saved([(text, float(label)) for text, label in ROWS], (" Text", "LABEL "), **keys),
        lambda **keys: saved([(7, bool(label), text) for text, label in ROWS], ("", "label", "sentence"), **keys),
    ],
)
def test_files_as_they_are_saved(tmp_path, save, delimiter):
    assert read(tmp_path, save(delimiter=delimiter)) == ROWS


def test_decimal_commas(tmp_path):
    assert table_of(tmp_path, "sentence;label\na;0,25\n")[0].number("label") == 0.25
    assert table_of(tmp_path, "sentence\tlabel\na\t1,0\n")[0].integer("label", 2) == 1
    with pytest.raises(ValueError, match="row 2: label is '1,000'"):
        table_of(tmp_path, "sentence\tlabel\na\t1,000\n")[0].number("label")
    with pytest.raises(ValueError, match="row 2: label is '1,000'"):
        table_of(tmp_path, 'sentence,label\na,"1,000"\n')[0].number("label")


@pytest.mark.parametrize(
    "texts", [['"open', "between", 'shut"'], ['"No," he said', '"All of it"'], ['a 5" disk', '"'], ['"never shut', "b"]]
)
def test_quotation_marks_in_raw_tsv_are_text(tmp_path, texts):
    lines = "".join(f"{each}\t1\n" for each in texts)
    assert read(tmp_path, f"sentence\tlabel\n{lines}", "a.tsv") == [(each, 1) for each in texts]


@settings(max_examples=100)
@given(
    st.lists(st.tuples(st.text('aé ",;\t\n', max_size=6).filter(str.strip), st.integers(0, 1)), max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_what_a_csv_writer_wrote_comes_back(tmp_path_factory, rows, delimiter, quoting):
    rows = [("plain", 0), *((text.replace("\t", "\t" * ("\n" not in text)), label) for text, label in rows)]
    assert read(tmp_path_factory.getbasetemp(), saved(rows, delimiter=delimiter, quoting=quoting)) == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a header row with the columns sentence or text, label, and has none"),
        ("title\nsentence,lable\na,1\n", r"needs a header row .* and has \['sentence', 'lable'\]"),
        ("sentence,label,Label\na,1,0\n", "has 2 columns named label"),
        ("sentence,label\na,1\n\nb\n", "row 4: the header has 2 cells, and this 1"),
        ('sentence,label\n"a\nb",1\nc, d,1\n', "row 3: the header has 2 cells, and this 3. Quote"),
        ('sentence,label\na,1\n"b,1\nc,0\n', "row 3: unexpected end of data. Close each quoted cell"),
        ('sentence\tlabel\n"a\t1\nb\t1\nc\n', "row 4: the header has 2 cells"),
        ('sentence\tlabel\n"a\nb"\t1\nc\t1\nd\n', "row 4: the header has 2 cells"),
        ("sentence,label\na, \n", "row 2: label is empty"),
        ("sentence,label\na,2\n", "row 2: label is 2, and must be a whole number from 0 to 1"),
        ("sentence,label\na,0.5\n", "row 2: label is 0.5"),
        ("sentence,label\na,1e999\n", "row 2: label is 1e999, and must be a whole number"),
        (saved().encode("cp1252"), "row 3: it is not UTF-8"),
        (saved().encode("utf-16"), "is not UTF-8"),
    ],
)
def test_bad_files(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"a.csv,? {message}"):
        read(tmp_path, text)


def test_a_file_that_changes_is_refused(tmp_path):
    table = table_of(tmp_path, saved())
    assert len(table) == 3
    table.path.write_text(saved(ROWS[1:]))
    with pytest.raises(ValueError, match="changed during the run"):
        table[0]


@given(st.lists(st.text("a#, []'\"\\é", max_size=3), max_size=4))
def test_a_printed_list_of_tokens_comes_back(tokens):
    assert Row(Path("a.csv"), 2, {"tokens": str(tokens)}, ",").items("tokens", str) == tokens


def test_lists_are_parsed_and_never_run(tmp_path):
    long = list(range(50_000))
    table = table_of(tmp_path, saved([(long, 0), ("(1, 2,)", 0), ("[print(1)]", 0), ("[true]", 0)]))
    assert [table[each].items("sentence", int) for each in (0, 1)] == [long, [1, 2]]
    for number in (2, 3):
        with pytest.raises(ValueError, match=f"row {number + 2}: sentence: expected a list of int"):
            table[number].items("sentence", int)
