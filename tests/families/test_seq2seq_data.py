import json
import os
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from family_checks import assert_restarts_exactly, check_shipped, shipped
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_wse.data import T5DynamicDataProcessor, TransformerDynamicDataProcessor
from lightning_wse.data._order import Draw
from lightning_wse.data._seq2seq._corruption import corrupted, longest_piece, noise_of
from lightning_wse.data._seq2seq._lines import TokenLines, Vocabulary

WORDS = [*(f"▁w{number}" for number in range(37)), ",", "'", '"']
PAD, END, UNKNOWN, START = range(4)
VOCABULARY = ["<pad>", "</s>", "<unk>", "<s>", *WORDS]
LENGTHS = [70, 1, 0, 9, 33, 34, 5]


def words(length, first=0):
    return [WORDS[(first + place) % len(WORDS)] for place in range(length)]


def ids(tokens):
    return [VOCABULARY.index(each) for each in tokens]


DOCUMENTS = [words(length, first) for first, length in enumerate(LENGTHS)]
PAIRS = [(words(2 + number % 4, number), words(1 + number % 3, 2 * number)) for number in range(9)]


def write(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("vocab.txt", VOCABULARY)
    for folder in ("documents", "pairs"):
        Path(folder).mkdir()
    write("documents/a.txt", DOCUMENTS[:4])
    write("documents/b.txt", DOCUMENTS[4:])
    write("documents/meta.dat", ["a.txt 4", "b.txt 3"])
    for side, name in enumerate(("en", "de")):
        write(f"pairs/{name}", [" ".join(each[side]) for each in PAIRS])
    write("pairs/meta.dat", ["en de 9"])


COMMON = {"src_vocab_file": "vocab.txt", "src_max_sequence_length": 32, "tgt_max_sequence_length": 10, "batch_size": 2}
t5 = partial(T5DynamicDataProcessor, **COMMON, src_data_dir="documents", extra_ids=4)
translation = partial(TransformerDynamicDataProcessor, **COMMON, src_data_dir="pairs")
BOTH = pytest.mark.parametrize("make", [t5, translation], ids=["t5", "translation"])


def epoch(make, **keys):
    return list(make(drop_last=False, **keys).create_dataloader())


def samples(batches):
    """Inputs and targets without their end tokens, once the form of each row is checked."""
    for row in (
        {name: each[index] for name, each in batch.items()}
        for batch in batches
        for index in range(2)
        if index < len(batch["labels"])
    ):
        source, target = int(row["attention_mask"].sum()), int(row["decoder_attention_mask"].sum())
        inputs, labels = row["input_ids"].tolist(), row["labels"].tolist()
        assert inputs[source - 1 :] == [END] + [PAD] * (32 - source)
        assert labels[target - 1 :] == [END] + [PAD] * (10 - target)
        assert row["decoder_input_ids"].tolist() == [START, *labels[: target - 1]] + [PAD] * (10 - target)
        yield inputs[: source - 1], labels[: target - 1]


def restored(inputs, targets, lowest, highest):
    spans = {}
    for token in targets:
        if token >= lowest:
            spans[token] = span = []
        else:
            span.append(token)
    assert all(spans.values())
    assert list(spans) == [each for each in inputs if each >= lowest] == [*range(highest, highest - len(spans), -1)]
    return [each for token in inputs for each in spans.get(token, [token])]


def test_the_shipped_lengths_are_those_of_the_t5_paper():
    assert (longest_piece(512, 114), noise_of(568)) == (568, (85, 28))


@settings(max_examples=40)
@given(st.integers(3, 600), st.integers(3, 200), st.floats(0, 1), st.integers(0, 99))
def test_corruption_fits_and_loses_no_token(src_length, tgt_length, share, seed):
    longest = longest_piece(src_length, tgt_length)
    for length in (longest, max(int(longest * share), 1)):
        inputs, targets = corrupted(np.arange(length), 9999, np.random.default_rng(seed))
        assert len(inputs) < src_length
        assert len(targets) < tgt_length
        assert restored(inputs.tolist(), targets.tolist(), 9000, 9999) == [*range(length)]
        assert abs((targets < 9000).sum() - 0.15 * length) < 1


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.text("a▁,'\"\\[]", min_size=1, max_size=3), max_size=4), min_size=1, max_size=3),
    st.sampled_from([repr, json.dumps, partial(json.dumps, separators=(",", ":"))]),
)
def test_a_list_is_counted_and_read_as_it_was_written(lines, form):
    write("lines.txt", map(form, lines))
    tokens = sorted({"<unk>", *(each for line in lines for each in line)})
    special = dict.fromkeys(("oov_token", "sos_token", "eos_token", "pad_token"), "<unk>")
    file = TokenLines(Path("lines.txt"), len(lines), Vocabulary(tokens, "", special, False))
    assert [[tokens[each] for each in file.ids(index)] for index in range(len(lines))] == lines


@pytest.mark.parametrize(("packs", "lengths"), [(False, [34, 34, 2, 1, 9, 33, 34, 5]), (True, [34, 34, 34, 34, 16])])
def test_an_epoch_has_every_token_once(packs, lengths):
    pieces = [restored(*each, 44, 47) for each in samples(epoch(t5, pack_sequences=packs))]
    assert [len(each) for each in pieces] == lengths
    assert [token for each in pieces for token in each] == [token for each in DOCUMENTS for token in ids(each)]


def test_spans_change_with_the_epoch_and_not_in_validation():
    for rewind in (False, True):
        loader = t5().create_dataloader(rewind=rewind)
        assert (list(samples(loader)) == list(samples(loader))) == rewind


def test_pairs_that_do_not_fit_are_skipped_and_counted():
    write("pairs/en", [" ".join(words(length)) for length in (31, 32, 2, 0, 0)] + ["▁W1 new ▁w2"])
    write("pairs/de", [" ".join(words(length)) for length in (9, 2, 10, 3, 0, 1)])
    write("pairs/meta.dat", ["en de 6"])
    with pytest.warns(UserWarning, match="3 of 5 pairs are skipped"):
        found = list(samples(epoch(translation, do_lower=True)))
    assert found == [(ids(words(31)), ids(words(9))), ([5, UNKNOWN, 6], [4])]


def test_the_target_may_have_its_own_vocabulary():
    write("de.txt", VOCABULARY[:4] + WORDS[::-1])
    found = list(samples(epoch(translation, tgt_vocab_file="de.txt", src_data_dir=["pairs", "pairs"])))
    assert found == 2 * [(ids(source), [47 - each for each in ids(target)]) for source, target in PAIRS]


@BOTH
def test_it_restarts_exactly(make):
    assert_restarts_exactly(partial(make, shuffle=True, shuffle_seed=3, dynamic_loss_weight=True))


@BOTH
def test_the_example_is_like_a_batch_and_ranks_share_the_whole_batchs_weight(make):
    processor = make(dynamic_loss_weight=True, batch_size=4)
    batches = pickle.loads(pickle.dumps(processor.create_dataloader()._dataset))
    whole, half, example = batches[Draw(range(4), 0)], batches[Draw(range(4), 0, 1, 2)], processor._example(None)
    assert whole["loss_weight"][0].item() == pytest.approx(4 / whole["decoder_attention_mask"].sum().item())
    for name, each in whole.items():
        assert torch.equal(half[name], each[2:])
        assert (example[name].shape, example[name].dtype) == (each[:1].shape, each.dtype)


@pytest.mark.slow
def test_workers_do_not_change_the_batches():
    torch.testing.assert_close(epoch(t5, num_workers=2, shuffle=True), epoch(t5, shuffle=True))


def test_a_position_in_other_text_is_not_continued():
    state = t5().create_dataloader().state_dict()
    write("documents/b.txt", [each[::-1] for each in DOCUMENTS[4:]])
    with pytest.warns(UserWarning, match="other data"):
        t5().create_dataloader().load_state_dict(state)


@pytest.fixture
def large(tmp_path, monkeypatch):
    """Blanks after the pairs' sources make them a corpus whose index is kept."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    expected = epoch(translation)
    assert not Path("cache").exists()
    with open("pairs/en", "a") as file:
        file.write((" " * 2**16 + "\n") * 2**8)
    return expected


def test_a_large_corpus_is_read_through_only_when_it_has_changed(large):
    state = translation().create_dataloader().state_dict()
    # No sample reaches the last line, so only reading the file through finds a fault there.
    before = os.stat("pairs/en")
    Path("pairs/en").write_bytes(Path("pairs/en").read_bytes()[:-1] + b"\xff")
    os.utime("pairs/en", ns=(before.st_atime_ns, before.st_mtime_ns))
    torch.testing.assert_close(epoch(translation), large)
    assert translation().create_dataloader().state_dict() == state
    os.utime("pairs/en", ns=(before.st_atime_ns, before.st_mtime_ns + 10**9))
    with pytest.raises(ValueError, match="line 265: this is not UTF-8"):
        epoch(translation)


def test_a_damaged_or_unwritable_index_costs_only_time(large, monkeypatch):
    epoch(translation)
    [kept] = Path("cache/lightning_wse").iterdir()
    whole = kept.read_bytes()
    kept.write_bytes(whole[:-100])
    torch.testing.assert_close(epoch(translation), large)
    assert kept.stat().st_size == len(whole)
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("vocab.txt").absolute()))
    with pytest.warns(UserWarning, match="Set XDG_CACHE_HOME"):
        torch.testing.assert_close(epoch(translation), large)


@BOTH
def test_files_as_windows_saves_them_give_the_same_batches(make):
    expected = epoch(make)
    for path in (each for each in Path().rglob("*") if each.is_file()):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n\r\n")
    torch.testing.assert_close(epoch(make), expected)


@pytest.mark.parametrize("form", [" ".join, ids])
def test_every_form_of_a_line_gives_the_same_batches(form):
    expected = epoch(t5)
    write("documents/a.txt", map(form, DOCUMENTS[:4]))
    torch.testing.assert_close(epoch(t5), expected)


@pytest.mark.parametrize(
    ("make", "name", "content", "message"),
    [
        (t5, "documents/b.txt", b"['a']\n['a', 'b\n['a']\n", r"b\.txt, line 2: expected a list of str"),
        (t5, "documents/b.txt", b"['a']\n['a']\n[str(1)]\n", r"b\.txt, line 3: expected a list of str"),
        (t5, "documents/b.txt", b"[4]\n[4, 44]\n[4]\n", r"b\.txt, line 2: found the id 44, but the vocabulary has 44"),
        (t5, "documents/b.txt", b"['a']\n['a','a', 'a']\n['a']\n", r"b\.txt, line 2: found 3 tokens"),
        (t5, "documents/b.txt", b"a\n\xe9\nb\n", r"b\.txt, line 2: this is not UTF-8"),
        (t5, "documents/b.txt", b"a\rb\rc\r", "End lines with LF or CRLF"),
        pytest.param(t5, "documents/b.txt", b"a" * (2**22 + 1), "line 1: a line may have", id="long"),
        (t5, "documents/meta.dat", b"a.txt 5\n", r"a\.txt has 4 lines of tokens, but meta\.dat says 5"),
        (t5, "vocab.txt", b"<pad>\n</s>\n<unk>\n", "has no line '<s>'. Add it, or name another token as sos_token"),
        (translation, "pairs/de", b",\n" * 8, r"de has 8 lines of tokens, but meta\.dat says 9"),
        (translation, "pairs/de", b",\n\n" + b",\n" * 8, "line 2 is blank in only one"),
        (translation, "pairs/de", (b", " * 10 + b"\n") * 9, "9 of 9 pairs are skipped"),
        (translation, "pairs/meta.dat", b"en 9\n", "line 1: expected <file> <file> <count>"),
    ],
)
def test_bad_files_are_reported_with_their_line(make, name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        epoch(make)


@pytest.mark.parametrize(
    "keys",
    [{"tgt_max_sequence_length": 2}, {"src_max_sequence_length": 2**30}, {"extra_ids": -1}, {"src_data_dir": []}],
)
def test_bad_settings_are_refused(keys):
    with pytest.raises(ValueError, match=next(iter(keys))):
        t5(**keys)


def test_likely_mistakes_are_named():
    with pytest.warns(UserWarning, match="Set extra_ids to at least 2"):
        epoch(t5, extra_ids=0)
    with pytest.warns(UserWarning, match="pack_sequences has no effect"):
        epoch(translation, pack_sequences=True)
    write("pairs/en", ["Plain text, never tokenized."] * 9)
    with pytest.warns(UserWarning, match="lacks 100% of the tokens"):
        epoch(translation)


@pytest.mark.parametrize(
    "name", shipped("t5/t5_small.yaml", "t5/t5_11B.yaml", "t5/t5_11B_muP.yaml", "transformer/transformer_base.yaml")
)
def test_shipped_files_plan_and_train(shared, capsys, name):
    def shrink(model, loaders):
        model |= {key: len(VOCABULARY) for key in ("src_vocab_size", "tgt_vocab_size")}
        model |= {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_heads": 2}
        model |= {"encoder_num_hidden_layers": 1, "decoder_num_hidden_layers": 1}
        for loader in loaders:
            loader |= COMMON | {"src_data_dir": "documents" if name.startswith("t5") else "pairs"}

    found = check_shipped(shared, capsys, name, shrink)
    assert found["validate_0/eval/perplexity_lm"][0] > 1
    assert 0 <= found["validate_0/eval/accuracy_lm"][0] <= 1
