"""The inputs of BERT, ESM-2, DPR, T5, the Transformer and DPO, from raw files to a model's loss."""

import gzip
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from family_files import BLOCKS, DECODER, PIECES, all_of, assert_trains, prepare, word_pieces
from hypothesis import given, settings
from hypothesis import strategies as st
from raw_files import counts, refusal, texts, write

from lightning_wse import data, models
from lightning_wse.cli import main
from lightning_wse.data._preprocess import _sentences, _sources

ENCODER = BLOCKS | {"vocab_size": len(PIECES), "max_position_embeddings": 32}
DYNAMIC = {"data_dir": "out", "vocab_file": "out/bert.vocab", "max_sequence_length": 32, "max_predictions_per_seq": 5}
LINES = {"src_data_dir": "out", "src_vocab_file": "out/src.vocab"}
LINES |= {"src_max_sequence_length": 32, "tgt_max_sequence_length": 32}
T5 = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_heads": 2, "encoder_num_hidden_layers": 1}
# The document's number, and then the sentence's.
STORIES = [" ".join(f"The {story} boats, {at}." for at in range(10)) for story in range(10)]


def spelled(ids):
    return " ".join(PIECES[each] for each in ids if each).replace("boat ##s", "boats")


def unmasked(batch):
    ids = batch["input_ids"].clone()
    rows, slots = batch["masked_lm_mask"].nonzero().T
    ids[rows, batch["masked_lm_positions"][rows, slots].long()] = batch["labels"][rows, slots].to(ids.dtype)
    return ids


def t5(**keys):
    size = len(Path("out/src.vocab").read_text().split("\n")) - 1
    return models.T5ForConditionalGeneration(**T5, src_vocab_size=size, **keys)


@pytest.mark.usefixtures("tokenizer")
@pytest.mark.parametrize("is_static", [False, True])
def test_sentence_pairs(is_static):
    Path("raw.txt").write_bytes("\r\n \r\n".join(STORIES).encode("utf-8-sig"))
    options = ("--mode", "bert", "--multiple_docs_in_single_file=true", "--dupe_factor=3")
    prepare("raw.txt", *word_pieces(), *options, f"--static_masking={is_static}")
    static = (data.BertCSVDataProcessor, {"data_dir": "out"})
    kind, keys = static if is_static else (data.BertCSVDynamicMaskDataProcessor, DYNAMIC)
    batch = all_of(kind, **keys)
    for ids, segments, is_random in zip(
        unmasked(batch), batch["token_type_ids"], batch["next_sentence_label"], strict=True
    ):
        first, second = spelled(ids[segments == 0]).split(), spelled(ids[segments == 1]).split()
        assert (first[0], first[-1], second[-1]) == ("[CLS]", "[SEP]", "[SEP]")
        if first[1] == "the" and first[-2] == ".":
            assert second[0] == "the"
            assert (
                (first[2] != second[1]) if is_random else (first[2], int(first[-3]) + 1) == (second[1], int(second[4]))
            )
    assert 0.35 < batch["next_sentence_label"].float().mean() < 0.65
    assert 0.12 < batch["masked_lm_mask"].sum() / batch["attention_mask"].sum() < 0.17
    assert_trains(models.BertForPretraining(**ENCODER), batch)


@settings(max_examples=25)
@given(st.lists(st.lists(st.integers(1, 12), min_size=1, max_size=6), min_size=2, max_size=4), st.integers(2, 20))
def test_pairs_fit_tell_the_truth_and_lose_no_token(documents, room):
    bounds = [np.cumsum([0, *each]) for each in documents]
    made = [_sentences.Text(1000 * number + np.arange(each[-1]), each) for number, each in enumerate(bounds)]
    seen = []
    for first, second, is_random in _sentences.pairs(made, room, 0.3, np.random.default_rng(room)):
        assert 0 < len(first) < len(first) + len(second) <= room
        assert first[0] // 1000 != second[0] // 1000 if is_random else first[-1] + 1 == second[0]
        seen += [*first] if is_random else [*first, *second]
    assert seen == [each for text in made for each in text.ids]


@pytest.mark.usefixtures("tokenizer")
def test_single_runs_for_roberta():
    prepare(write(STORIES), *word_pieces(), "--mode", "bert", "--disable_nsp=true")
    batch = all_of(data.BertCSVDynamicMaskDataProcessor, **DYNAMIC, disable_nsp=True, shuffle=False)
    found = "".join(map(spelled, unmasked(batch))).replace("[CLS]", "").replace("[SEP]", "")
    assert found.replace(" ", "").replace("#", "") == "".join(STORIES).lower().replace(" ", "")
    assert batch["attention_mask"][:-1].sum(1).min() >= 31
    assert_trains(models.BertForPretraining(**ENCODER, disable_nsp=True), batch)


@pytest.mark.usefixtures("tokenizer")
@pytest.mark.parametrize(("use_vsl", "gathers"), [(False, False), (True, True)])
def test_masked_proteins(use_vsl, gathers):
    tokens = ["<cls>", "<pad>", "<eos>", "<unk>", *"LAGVSERTIDPKQNFYMHWCX", "<null_1>", "<mask>"]
    Path("esm.txt").write_text("\n".join(tokens))
    transformers.EsmTokenizer("esm.txt").save_pretrained("esm")
    rng = np.random.default_rng(0)
    proteins = ["".join(rng.choice(tokens[4:25], rng.integers(10, 28))) for _ in range(60)]
    Path("raw.fasta").write_text("".join(f">p\n{each[:9]}\n{each[9:]}\n" for each in proteins))
    options = ("--training_objective=mlm", f"--use_vsl={use_vsl}", f"--mlm_with_gather={gathers}", "--mlm_fraction=0.5")
    prepare("raw.fasta", "--tokenizer", "esm", *options, "--excluded_tokens=[<null_1>, X]")
    batch = all_of(data.BertHDF5DataProcessor, data_dir="out", use_vsl=use_vsl)
    ids = unmasked(batch) if gathers else torch.where(batch["masked_lm_mask"] > 0, batch["labels"], batch["input_ids"])
    found = "".join(tokens[each] for each in ids[batch["attention_mask"] > 0])
    assert sorted(found.replace("<cls>", "").split("<eos>")[:-1]) == sorted(proteins)
    assert ((batch["input_ids"] == 24) == (ids == 24)).all()
    assert 25 not in batch["input_ids"]
    keys = {"disable_nsp": True, "token_dropout": True, "mask_token_id": 26, "position_embedding_type": "rotary"}
    assert_trains(models.Esm2ForPretraining(**ENCODER, **keys, rotary_dim=4), batch)


@pytest.mark.usefixtures("tokenizer")
def test_questions_with_their_passages(capsys):
    right = {"title": "Lamp", "text": "salt " * 40}
    records = [
        {"question": "the lamp", "positive_ctxs": [right, "reef"], "hard_negative_ctxs": [right, "sea", "a", "wind"]},
        {"question": "a boat", "positive_ctxs": "home", "hard_negative_ctxs": "glass", "negative_ctxs": ["bread"]},
        {"question": "a book", "positive_ctxs": [], "hard_negative_ctxs": ["sea", "wind"]},
        {"question": "a reef", "positive_ctxs": ["home"]},
    ]
    Path("raw.json.gz").write_bytes(gzip.compress(json.dumps(records, indent=4).encode()))
    prepare("raw.json.gz", *word_pieces(), "--mode", "dpr", "--num_hard_negatives=2", length=8)
    assert counts()["skipped"] == {"no positive passage": 1, "fewer negative passages than num_hard_negatives": 1}
    batch = all_of(data.DPRHDF5DataProcessor, data_dir="out")
    assert [*map(spelled, batch["questions_input_ids"])] == ["[CLS] the lamp [SEP]", "[CLS] a boat [SEP]"]
    found = [spelled(each)[6:-6] for each in batch["ctx_input_ids"].flatten(0, 1)]
    assert found == ["lamp [SEP] salt salt salt salt", "sea", "a", "home", "glass", "bread"]
    assert batch["ctx_token_type_ids"][0, 0].tolist() == [0, 0, 0, 1, 1, 1, 1, 1]
    assert (batch["ctx_attention_mask"] == (batch["ctx_input_ids"] > 0)).all()
    assert_trains(models.DPRModel(encoder=ENCODER), batch)
    assert main(["preprocess", "inspect", "out"]) == 0
    assert "Sample 1, negative" in capsys.readouterr().out


def test_documents_for_t5(tokenizer, capsys):
    tokenizer.add_tokens(["\r\n", "<extra_id_1>", "<extra_id_0>"])
    tokenizer.save_pretrained("tok")
    documents = [*texts(5), "it's \"a\", 'b', [1] \\ 雪\r\nand the sea turns home"]
    prepare(write(documents), "--mode", "t5", "--use_ftfy=false")
    size = len(tokenizer) - 2 + 4
    assert f"src_vocab_size is {size}" in capsys.readouterr().err
    batch, found = all_of(data.T5DynamicDataProcessor, **LINES, extra_ids=4), []
    for inputs, labels in zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True):
        for token in inputs[: inputs.index(size - 2)]:
            start = labels.index(token) + 1 if token >= size else 0
            found += labels[start : start + np.argmax(np.array(labels[start:]) >= size - 2)] if start else [token]
    assert tokenizer.decode(found) == "".join(documents)
    assert_trains(t5(extra_ids=4), batch)


@pytest.mark.parametrize("form", ["files", "records"])
def test_translations(tokenizer, form):
    pairs = [("[ 1 ]", "das\rMeer"), ("", "leer"), ("a lamp", "eine Lampe"), ("salt " * 40, "Salz"), ("sea", "See")]
    if form == "files":
        Path("a.en").write_bytes("\r\n".join(en for en, _ in pairs).encode("utf-8-sig"))
        Path("a.de.gz").write_bytes(gzip.compress("".join(f"{de}\n" for _, de in [*pairs, ("", "")]).encode()))
        options = ("a.en", "--target", "a.de.gz")
    else:
        records = [{"translation": {"en": en, "de": de}} for en, de in pairs]
        options = (write(records), "--source_key=translation.en", "--target_key=translation.de")
    prepare(*options, "--use_ftfy=false", "--shuffle")
    assert counts()["skipped"] == {"empty": 1, "longer than max_seq_length": 1}
    batch = all_of(data.TransformerDynamicDataProcessor, **LINES)
    sides = ([tokenizer.decode(row[row < len(tokenizer)]) for row in batch[name]] for name in ("input_ids", "labels"))
    assert sorted(zip(*sides, strict=True)) == pairs[::2]
    assert_trains(t5(), batch)


@pytest.mark.usefixtures("tokenizer")
def test_preferences_reach_the_model():
    prepare(write([{"prompt": "why", "chosen": "the sea", "rejected": "salt"}] * 2), "--mode", "dpo", length=64)
    batch = all_of(data.DpoHDF5DataProcessor, data_dir="out")
    model = models.DPOModel(policy_model=DECODER | {"name": "gpt2"})
    assert model(batch).item() == pytest.approx(np.log(2))
    assert_trains(model, batch)


@pytest.mark.usefixtures("tokenizer")
def test_text_files_are_the_same_for_any_workers_and_after_a_failure(capsys):
    source, options = write(STORIES * 3), (*word_pieces(), "--mode", "bert", "--shuffle", "--read_chunk_size=1")
    options += ("--write_chunk_size=4", "--resume_from_checkpoint=true")
    prepare(source, *options, "--processes", 2, out="whole")
    assert len(Path("whole/meta.dat").read_text().splitlines()) > 1
    prepare(source, *options)
    prepare(source, *options)
    assert "complete already" in capsys.readouterr().err
    assert "already holds meta.dat" in refusal(capsys, source, *options, "--seed=1")
    # A folder in a file's place stops the run while it replaces the earlier dataset.
    Path("out/skipped.log").mkdir()
    assert "skipped.log" in refusal(capsys, source, *options, "--overwrite")
    assert not Path("out/meta.dat").exists()
    Path("out/skipped.log").rmdir()
    prepare(source, *options)
    assert "Going on with the unfinished run" in capsys.readouterr().err
    whole, again = (
        {each.name: each.read_bytes() for each in Path(name).iterdir() if each.suffix in (".csv", ".dat", ".vocab")}
        for name in ("whole", "out")
    )
    assert whole == again


@pytest.mark.usefixtures("tokenizer")
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--mode", "bert"], "needs a tokenizer with a cls_token"),
        (["--mode", "dpr"], "raw.jsonl, line 1: there is no field 'question'"),
        (["--mode", "t5", "--read_hook", "chat"], "chat_read_hook is for finetuning"),
        (["--target", "two.de"], "two.de, line 2: raw.jsonl has no such line"),
        (["--target", "latin.de"], "latin.de, line 1: the byte 0xfc is not UTF-8"),
        (["--target", "mac.de"], "mac.de: its lines end with a lone carriage return"),
        (["--target", "gone.de"], "setup.data.target: gone.de is not a file"),
        (["--target", "[two.de, two.de]"], "it names 2 files, and source 1"),
        (["--target", "two.de", "--mode", "t5"], "translation_read_hook is for transformer"),
        (["--mode", "bert", "--dupe_factor=0"], "dataset.dupe_factor"),
    ],
)
def test_bad_input_for_these_modes(capsys, options, expected):
    Path("two.de").write_text("eins\nzwei\n")
    Path("mac.de").write_bytes(b"eins\rzwei\r")
    Path("latin.de").write_text("grün\n", encoding="latin-1")
    assert expected in refusal(capsys, write(["sea"]), *options)


@pytest.mark.slow
@pytest.mark.usefixtures("tokenizer")
def test_t5s_own_tokenizer_keeps_its_ids_and_sentinels(hub):
    name, text = hub("google-t5/t5-small"), 'The keeper climbs ninety steps, and it\'s "morning" at last.'
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    prepare(write([text]), "--mode", "t5", "--tokenizer", name, "--sos_token=<pad>")
    batch = all_of(data.T5DynamicDataProcessor, **LINES, extra_ids=100, sos_token="<pad>")
    inputs, labels = (theirs.decode(batch[key][0][batch[key][0] > 0]) for key in ("input_ids", "labels"))
    assert labels.startswith("<extra_id_0>")
    assert inputs.replace("<extra_id_0></s>", labels.removeprefix("<extra_id_0>")).replace(" ", "") == (
        f"{text}</s>".replace(" ", "")
    )


class Trickle(io.StringIO):
    """It gives a few characters at a time, so that every place in a list is the end of a read."""

    def read(self, size):
        return super().read(3)


@settings(max_examples=25)
@given(st.lists(st.dictionaries(st.text(max_size=3), st.text('[],\n"a', max_size=5) | st.integers()), max_size=4))
def test_a_json_list_is_read_however_it_arrives(records):
    for indent in (None, 1):
        assert [each.value for each in _sources._array("a", Trickle(json.dumps(records, indent=indent)))] == records


def test_the_first_format_is_still_read():
    folder = Path(__file__).parents[1] / "formats/v1/preprocessed-families"
    batch = all_of(data.DPRHDF5DataProcessor, data_dir=folder / "dpr")
    assert spelled(batch["ctx_input_ids"][0, 1]) == "[CLS] sea [SEP]"
    keys = {"data_dir": folder / "bert", "vocab_file": folder / "bert/bert.vocab"}
    batch = all_of(data.BertCSVDynamicMaskDataProcessor, **DYNAMIC | keys)
    assert spelled(unmasked(batch)[0]) == "[CLS] the sea . [SEP] a lamp . [SEP]"
    keys = {"src_data_dir": folder / "transformer", "src_vocab_file": folder / "transformer/src.vocab"}
    assert spelled(all_of(data.TransformerDynamicDataProcessor, **LINES | keys)["labels"][0, :2]) == "a boat"
    keys = {"img_data_dir": folder, "image_data_size": [3, 1, 1], "transforms": [{"name": "to_tensor"}]}
    batch = all_of(data.MultimodalSimpleHDF5MapDataProcessor, data_dir=folder / "images", **keys)
    assert (batch["image_data"].flatten().tolist(), batch["image_data_loc"].tolist()) == ([1, 0, 0], [[[1, 2]]])
