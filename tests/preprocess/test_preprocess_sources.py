"""Each kind of raw file, as users save it and as it goes wrong."""

import gzip
import io
import tarfile
from pathlib import Path

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from raw_files import EOS, counts, learned, lines, preprocess, refusal, texts, write

pytestmark = pytest.mark.usefixtures("tokenizer")
DOCUMENTS = [*texts(30), "雪が降る谷 и снег, وثلج \u2028 in the valley 🌨"]
CLEAN = lines(DOCUMENTS).encode()


def zst(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def tar():
    with tarfile.open(fileobj=(whole := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo("a.jsonl.zst")
        member.size = len(zst(CLEAN))
        archive.addfile(member, io.BytesIO(zst(CLEAN)))
    return whole.getvalue()


def parquet():
    pyarrow.parquet.write_table(pyarrow.table({"text": DOCUMENTS}), whole := io.BytesIO(), row_group_size=7)
    return whole.getvalue()


FILES = {
    "windows.jsonl": b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n\r\n  \r\n").rstrip(),
    "a.JSONL": CLEAN.replace(b"\n{", b"\n\xef\xbb\xbf{", 1),
    "a.json.gz": gzip.compress(CLEAN[:99]) + gzip.compress(CLEAN[99:]),
    "a.jsonl.zst": zst(CLEAN[:99]) + zst(CLEAN[99:]),
    "a.jsonl.zst.tar": tar(),
    "a.parquet": parquet(),
}


@pytest.mark.parametrize("name", FILES)
def test_each_form_gives_the_clean_files_rows(name):
    Path("in/deeper").mkdir(parents=True)
    Path("in/deeper", name).write_bytes(FILES[name])
    np.testing.assert_array_equal(preprocess("in"), preprocess(write(DOCUMENTS), out="clean"))


@pytest.mark.parametrize("name", ["a.json.gz", "a.jsonl.zst", "a.parquet"])
def test_a_file_that_is_cut_short_is_refused(capsys, name):
    Path(name).write_bytes(FILES[name][:-40])
    assert f"Cannot read {name}" in refusal(capsys, name)
    assert not list(Path("out").glob("*.h5"))


@pytest.mark.parametrize("saved", [True, False])
def test_a_hugging_face_dataset(capsys, saved):
    if saved:
        splits = {"train": DOCUMENTS, "test": ["other"]}
        datasets.DatasetDict(
            {key: datasets.Dataset.from_dict({"text": each}) for key, each in splits.items()}
        ).save_to_disk("set")
    else:
        write(DOCUMENTS, "set/train.jsonl"), write(["other"], "set/test.jsonl")
    options = ["--setup.data.type=huggingface", *["--setup.data.cache_dir=held"] * (not saved)]
    assert "has the splits train, test" in refusal(capsys, "set", *options)
    rows = preprocess("set", *options, "--setup.data.split=train")
    np.testing.assert_array_equal(rows, preprocess(write(DOCUMENTS), out="clean"))


def test_a_text_file_is_one_document_however_long(tokenizer):
    text = "\n\n".join(texts(3500))
    assert len(text) > 2 * 2**18
    Path("book.txt").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode() + b"\r\n")
    assert learned(preprocess("book.txt", length=512)) == [*tokenizer.encode(text)[1:], EOS]
    assert counts()["successful_files"] == 1


def test_fasta(capsys):
    Path("a.fasta").write_bytes(b"\xef\xbb\xbf>one\r\nMKV\r\nLLA\r\n\r\n>none\r\n>two\r\nGGH")
    np.testing.assert_array_equal(preprocess("a.fasta"), preprocess(write(["MKVLLA", "GGH"]), out="clean"))
    assert Path("out/skipped.log").read_text() == "a.fasta, line 5: empty\n"
    Path("b.fasta").write_text("MKV\n")
    assert "b.fasta, line 1: a FASTA file starts with a header" in refusal(capsys, "b.fasta", out="other")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (b'{"text": "cut', "this is not JSON"),
        (b'{"body": "a"}', "there is no field 'text', only ['body']. `text_key` names the field"),
        (b'{"text": null}', "the field 'text' must be text, and is null"),
        (b'["a"]', "expected an object"),
        (b'{"text": "caf\xe9"}', "the byte 0xe9 is not UTF-8"),
        (b'{"text": "\\ud83c"}', "its text has half of a surrogate pair"),
        (b"[" * 100_000, "this JSON cannot be read"),
        (b'{"text": "' + b"a" * 2**24 + b'"}', "the record has more than 16,777,216 characters"),
    ],
    ids=range(8),
)
def test_a_bad_record_is_placed_and_is_skipped_only_on_request(capsys, line, expected):
    Path("bad.jsonl").write_bytes(CLEAN.replace(b"\n", b"\n\n" + line + b"\n", 1))
    assert f"bad.jsonl, line 3: {expected}" in refusal(capsys, "bad.jsonl", "--use_ftfy=false")
    assert not list(Path("out").glob("*.h5"))
    rows = preprocess("bad.jsonl", "--use_ftfy=false", "--skip_bad_records")
    np.testing.assert_array_equal(rows, preprocess(write(DOCUMENTS), "--use_ftfy=false", out="clean"))
    assert counts()["skipped"] == {"malformed": 1}
    assert f"bad.jsonl, line 3: malformed: {expected}" in Path("out/skipped.log").read_text()


def test_model_zoos_switch_skips_only_what_is_not_json(capsys):
    Path("bad.jsonl").write_bytes(b"oops\n" + CLEAN + b"{}")
    assert "line 33: there is no field" in refusal(capsys, "bad.jsonl", "--UNSAFE_skip_jsonl_decoding_errors=true")


def test_a_hook_that_fails_is_placed_in_the_data_and_in_its_code(capsys):
    message = refusal(capsys, write([{}]), "--read_hook", "own:regions", "--mode", "finetuning")
    assert "raw.jsonl, line 1: the read hook failed with KeyError: 'passage'" in message
    assert "own.py, line" in message


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", b"\n", "It holds no record"),
        ("a.jsonl", b'{"text": " "}', "gives no sample. Skipped: empty (1)"),
        ("a.csv", b"text\n", "has no data; found a.csv"),
        ("a.json", b'{\n "text": "a"\n}', "one whole record on each line"),
        ("a.jsonl", b'[{"text": "a"}]', "one whole record on each line"),
        ("a.json", b'[\n{"text": "a"},\n{"text": "b', "line 3: item 2 is not JSON, is cut short"),
        ("a.json", b'[{"text": "a"}\n{"text": "b"}]', "item 2 is not JSON"),
        ("a.json", b'[{"text": "a"},\n\n {"txt": "b"}]', "a.json, line 3, item 2: there is no field"),
        ("a.json", b'["a"]', "item 1 must be an object"),
        ("a.json", b'[{"text": "a"}][]', "there is more after the end"),
        ("a.json", b"[ ]", "It holds no record"),
        ("a.txt", "one\ntwo".encode("utf-16"), "line 1: the byte 0xff is not UTF-8"),
    ],
)
def test_a_file_with_nothing_to_use_says_why(capsys, name, content, expected):
    Path(name).write_bytes(content)
    assert expected in refusal(capsys, name)


def test_each_source_is_read_and_a_linked_file_once():
    write(DOCUMENTS[:9], "in/a.jsonl"), write(DOCUMENTS[9:], "b.jsonl")
    Path("in/again").symlink_to(".")
    Path("in/latest.jsonl").symlink_to("a.jsonl")
    rows = preprocess("in", "--source", "b.jsonl")
    np.testing.assert_array_equal(rows, preprocess(write(DOCUMENTS), out="clean"))


def test_skipping_a_line_of_a_text_file_loses_no_other():
    Path("a.txt").write_bytes(b"the sea\ncaf\xe9\nthe reef")
    np.testing.assert_array_equal(
        preprocess("a.txt", "--skip_bad_records"), preprocess(write(["the sea\nthe reef"]), out="clean")
    )
    assert Path("out/skipped.log").read_text().startswith("a.txt, line 2: malformed")


def test_an_archive_that_ends_between_members_is_refused(capsys):
    Path("a.jsonl.zst.tar").write_bytes(tar()[: 512 * (2 + len(zst(CLEAN)) // 512)])
    assert "the archive has no end" in refusal(capsys, "a.jsonl.zst.tar")


def test_a_parquet_value_that_is_not_utf8_is_placed(capsys):
    column = pyarrow.array([b"the sea", b"caf\xe9"]).view(pyarrow.string())
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), "a.parquet")
    assert "a.parquet, row 2: a value cannot be read" in refusal(capsys, "a.parquet")


def test_a_folder_without_a_vocabulary_is_no_tokenizer(capsys):
    write([{"model_type": "gpt2"}], "model/config.json")
    assert "model has no vocabulary" in refusal(capsys, write(DOCUMENTS), "--tokenizer", "model")
    assert not Path("out").exists()
