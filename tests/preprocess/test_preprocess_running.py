"""Processes, shuffling, kills and the output folder."""

import os
import subprocess
import sys
import time
from pathlib import Path

import ftfy
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from raw_files import arguments, counts, preprocess, refusal, stored, texts, write

from lightning_wse.data import GptHDF5MapDataProcessor
from lightning_wse.data._preprocess import _packing
from lightning_wse.data._preprocess._cleaning import cleaned
from lightning_wse.data._preprocess._config import Processing
from lightning_wse.data._preprocess._permutation import permuted

SMALL = ["--read_chunk_size=2", "--write_chunk_size=16"]
in_folder = pytest.mark.usefixtures("tokenizer")


@in_folder
@pytest.mark.parametrize(
    "options",
    [["--shuffle", "--short_seq_prob=0.2"], ["--use_vsl", "--fim_rate=0.5"], ["--training_objective=mlm"]],
    ids=str,
)
def test_any_number_of_processes_gives_the_same_rows(options):
    one = preprocess(write(texts(200)), *SMALL, *options)
    np.testing.assert_array_equal(preprocess("raw.jsonl", *SMALL, *options, "--processes", 3, out="three"), one)
    assert counts("three") == counts()


@in_folder
def test_a_shuffle_covers_the_whole_set():
    plain = preprocess(write(texts(300)), *SMALL)
    places = {row.tobytes(): number for number, row in enumerate(plain)}
    orders = [
        [
            places[row.tobytes()]
            for row in preprocess("raw.jsonl", *SMALL, "--shuffle", f"--shuffle_seed={seed}", out=str(seed))
        ]
        for seed in (0, 1)
    ]
    assert sorted(orders[0]) == sorted(orders[1]) == [*range(len(plain))]
    assert np.abs(np.triu(np.corrcoef([range(len(plain)), *orders]), 1)).max() < 0.15
    assert len(list(Path("0").glob("*.h5"))) > 5


@pytest.mark.slow
@in_folder
def test_a_killed_run_is_no_dataset_and_goes_on():
    options = [
        write(texts(400)),
        *SMALL,
        "--shuffle",
        "--read_hook",
        "own:fatal",
        "--mode",
        "pretraining",
        "--processes",
        2,
    ]
    expected = preprocess(*options, out="whole")
    command = [sys.executable, "-m", "lightning_wse", *arguments(*options)]
    killed = subprocess.Popen(command, env=os.environ | {"KILL_AT": "350"}, start_new_session=True)
    assert killed.wait() == -9
    with pytest.raises(FileNotFoundError, match="is not complete"):
        GptHDF5MapDataProcessor(data_dir="out", batch_size=1).create_dataloader()
    deadline = time.monotonic() + 20
    while any(each.info["cmdline"] == command for each in psutil.process_iter(["cmdline"])):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    Path("seen.txt").unlink()
    np.testing.assert_array_equal(preprocess(*options), expected)
    assert counts() == counts("whole")
    assert "0." not in Path("seen.txt").read_text().split()
    assert not list(Path("out").glob(".unfinished*"))


@in_folder
def test_a_run_that_stopped_while_moving_its_files_is_no_dataset_and_goes_on(capsys):
    expected = preprocess(write(texts(100)), *SMALL, out="whole")
    preprocess(write(texts(2), "old.jsonl"))
    Path("out/output_chunk_00001.h5").mkdir()  # It cannot be removed as a file.
    refusal(capsys, "raw.jsonl", *SMALL, "--overwrite")
    with pytest.raises(FileNotFoundError, match="is not complete"):
        GptHDF5MapDataProcessor(data_dir="out", batch_size=1).create_dataloader()
    Path("out/output_chunk_00001.h5").rmdir()
    np.testing.assert_array_equal(preprocess("raw.jsonl", *SMALL), expected)


@in_folder
def test_a_dataset_is_replaced_only_on_request_and_only_by_a_whole_one(capsys):
    first = preprocess(write(texts(100)), *SMALL)
    Path("out/notes.txt").write_text("mine")
    np.testing.assert_array_equal(preprocess("raw.jsonl", *SMALL, "--resume_from_checkpoint=true"), first)
    assert "--overwrite" in refusal(capsys, write(texts(2)))
    assert "line 3" in refusal(capsys, write([*texts(2), {}]), "--overwrite")
    np.testing.assert_array_equal(stored(), first)
    np.testing.assert_array_equal(preprocess(write(texts(2)), "--overwrite"), preprocess("raw.jsonl", out="fresh"))
    assert Path("out/notes.txt").read_text() == "mine"


@in_folder
def test_a_token_is_not_written_into_the_dataset():
    assert preprocess(write(texts(2)), "--processing.tokenizer_params.token=hunter2").size
    assert "hunter2" not in Path("out/data_params.json").read_text()


@given(st.integers(1, 3000), st.integers(0, 2**40))
def test_the_shuffle_is_a_permutation_however_it_is_asked_for(size, seed):
    order = permuted(np.arange(size), size, seed)
    assert sorted(order) == [*range(size)]
    assert (permuted(np.arange(size // 2, size), size, seed) == order[size // 2 :]).all()


@given(st.lists(st.integers(2, 16), max_size=30), st.sampled_from([_packing.longest_first, _packing.into_earlier]))
def test_packing_keeps_each_piece_once_and_within_a_row(sizes, pack):
    groups = pack([_packing.sequence([number] * size, 1) for number, size in enumerate(sizes)], 16)
    assert sorted(piece[0, 0] for group in groups for piece in group) == [*range(len(sizes))]
    assert all(sum(piece.shape[1] for piece in group) <= 16 for group in groups)


@given(
    st.lists(
        st.sampled_from(["&amp;", "&#39;", "& ", "<", "\n", "\r\n", "Ã©", "“", "\x1b[0m", "\0", "ﬁ"])
        | st.text(max_size=3)
    )
)
def test_repair_is_ftfys(parts):
    assert cleaned("".join(parts), Processing()) == ftfy.fix_text("".join(parts))


@given(st.text("aZ 1.&<\n'\u2018\u2019\u201c\u201d\u2013\u2014\u2026"), st.sampled_from(["NFC", "NFKC", None]))
def test_typeset_text_is_repaired_as_by_ftfy(text, form):
    assert cleaned(text, Processing(ftfy_normalizer=form)) == ftfy.fix_text(text, normalization=form)


@in_folder
def test_the_loaders_refuse_what_they_would_misread(capsys):
    preprocess(write(texts(100)), *SMALL)
    Path("out/output_chunk_00001.h5").rename("out/mine.h5")
    assert "mine.h5" in refusal(capsys, "raw.jsonl", "--overwrite")
    Path("out/mine.h5").unlink()
    preprocess("raw.jsonl", "--inverted_mask=true", out="inverted")
    for folder, expected in (("out", "samples that were written there"), ("inverted", "inverted mask")):
        with pytest.raises(ValueError, match=expected):
            GptHDF5MapDataProcessor(data_dir=folder, batch_size=1).create_dataloader()
