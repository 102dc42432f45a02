import csv
import functools
import pickle
import shutil
from collections import Counter
from pathlib import Path

import encoder_files as files
import numpy as np
import pytest
import torch
from encoder_files import TAGS, TOKENS, ids_of
from family_checks import assert_restarts_exactly
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_wse import registry
from lightning_wse.data._encoders._corpus import WINDOW, WindowedOrder

KINDS = {
    "masked": ("BertCSVDataProcessor", files.masked, {}),
    "unmasked": ("BertCSVDynamicMaskDataProcessor", files.unmasked, {}),
    "sst2": ("SST2DataProcessor", files.glue, {"is_training": True}),
    "mnli": ("MNLIDataProcessor", files.glue, {"is_training": True}),
    "labelled": ("SequenceClassificationDataProcessor", files.labelled, {"num_labels": 3}),
    "tagged": ("BertTokenClassifierDataProcessor", files.tagged, {}),
    "documents": ("BertSumCSVDataProcessor", files.documents, {}),
    "questions": ("BertQADataProcessor", files.questions, {}),
    "spans": ("BertQADataProcessor", files.spans, {}),
    "proteins": ("BertHDF5DataProcessor", files.proteins, {}),
    "passages": ("DPRHDF5DataProcessor", files.passages, {}),
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def maker(kind, **change):
    name, write, keys = KINDS[kind]
    usual = {"batch_size": 4, "shuffle": False, "drop_last": False, "vocab_size": len(TOKENS)}
    return functools.partial(registry.get_data_processor(name), **write("data", **change) | usual | keys)


def whole(make, **keys):
    [batch] = make(**{"batch_size": 10_000} | keys).create_dataloader()
    return batch


def last(make, **keys):
    return {name: values[-1].tolist() for name, values in whole(make, **keys).items()}


def same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_restart_is_exact_and_other_data_is_noticed(kind):
    make = functools.partial(maker(kind), shuffle=True, shuffle_seed=3, drop_last=True)
    assert_restarts_exactly(make)
    samples, rng = make().open(), np.random.default_rng
    np.testing.assert_equal(pickle.loads(pickle.dumps(samples)).sample(7, rng(0)), samples.sample(7, rng(0)))
    state = make().create_dataloader().state_dict()
    shutil.copytree("data", "moved")
    assert make(data_dir="moved").create_dataloader()._continues(state)
    if kind in ("proteins", "passages"):
        arrays = files.protein_arrays() if kind == "proteins" else files.passage_arrays()
        files.write_arrays("moved", **{name: values[::-1] for name, values in arrays.items()})
    elif kind in ("sst2", "mnli"):
        files.glue("moved", sentence="cat", sentence1="cat")
    else:
        Path("moved/meta.dat").write_text("1.csv 5\n0.csv 5\n")
    assert not make(data_dir="moved").create_dataloader()._continues(state)


@pytest.mark.parametrize(
    "kind", ["unmasked", *(pytest.param(each, marks=pytest.mark.slow) for each in ("mnli", "passages"))]
)
def test_workers_change_nothing(kind):
    make = functools.partial(maker(kind), shuffle=True)
    same(list(make(num_workers=2, persistent_workers=False).create_dataloader()), list(make().create_dataloader()))


@pytest.mark.parametrize("kind", KINDS)
def test_the_example_has_a_batch_s_entries(kind):
    tower = {"hidden_size": 8, "num_heads": 2, "num_hidden_layers": 1, "filter_size": 8, "max_position_embeddings": 16}
    name, keys = ("dpr", {"encoder": tower}) if kind == "passages" else ("bert", tower)
    with torch.device("meta"):
        model = registry.get_model(name)(**keys)
    make = maker(kind)
    example, batch = make()._example(model), whole(make)
    shapes = [
        {name: each.shape[1 : -1 if kind == "passages" else None] for name, each in x.items()} for x in (example, batch)
    ]
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize("kind", [each for each in KINDS if each not in ("proteins", "passages")])
def test_a_spreadsheet_s_files_give_the_same_batches(kind):
    make = maker(kind)
    clean, state = whole(make), make().create_dataloader().state_dict()
    for path in Path("data").glob("*.[ct]sv"):
        delimiter = "\t" if "\t" in path.read_text() else ","
        rows = list(csv.reader(path.read_text().splitlines(), delimiter=delimiter))
        rows = [[f"{cell}.0" if cell.isdigit() else cell for cell in row] + ["", ""] for row in rows]
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerows(rows + [[""] * len(rows[0])] * 2)
    for path in (each for each in Path("data").iterdir() if each.suffix in (".txt", ".dat", ".json")):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    same(whole(make), clean)
    assert make().create_dataloader()._continues(state)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("masked", {"input_ids": "[1, 2"}, "input_ids: expected a list"),
        ("masked", {"input_ids": "__import__('os').getcwd()"}, "input_ids: expected a list"),
        ("masked", {"input_ids": [21] * 16}, "input_ids holds 21, and its values must be from 0 to 20"),
        ("masked", {"input_ids": [1.5] * 16}, "input_ids must hold whole numbers"),
        ("masked", {"input_ids": [10**400]}, "input_ids holds a number that is too large"),
        ("masked", {"attention_mask": [1]}, "these must .* attention_mask has 1"),
        ("masked", {"labels": [99, 0, 0]}, "labels holds 99"),
        ("masked", {"masked_lm_positions": [16, 0, 0]}, "masked_lm_positions holds 16"),
        ("masked", {"masked_lm_weights": [1]}, "it has 16 input_ids and 1 masked_lm_weights"),
        ("masked", {"masked_lm_weights": "[NaN, 0, 0]"}, "masked_lm_weights holds a number that is"),
        ("masked", {"next_sentence_label": 2}, "next_sentence_label is 2"),
        ("unmasked", {"tokens": "the cat"}, "tokens: expected a list of str"),
        ("unmasked", {"tokens": []}, "it has no tokens"),
        ("unmasked", {"tokens": ["cat"] * 17}, "it has 17 tokens, and max_sequence_length is 16"),
        ("unmasked", {"segment_ids": [0]}, "these must .* tokens has 13, segment_ids has 1"),
        ("unmasked", {"is_random_next": -1}, "is_random_next is -1"),
        ("sst2", {"label": 2}, "label is 2, and must be a whole number from 0 to 1"),
        ("mnli", {"gold_label": "-"}, "gold_label is '-', and must be one of entailment, neutral, contradiction"),
        ("labelled", {"label": 3}, "label is 3"),
        ("labelled", {"text": ""}, "text is empty"),
        ("tagged", {"labels": "O O"}, "these must .* tokens has 5, labels has 2"),
        ("tagged", {"labels": "O O O O B-X"}, "the label 'B-X' is not in label_vocab_file"),
        ("documents", {"labels": [0, 0, 2]}, "labels holds 2"),
        ("documents", {"labels": [0]}, "these must .* cls_indices has 3, labels has 1"),
        ("documents", {"cls_indices": [0, 4, 12]}, "cls_indices holds 12"),
        ("questions", {"answer": "who"}, "the answer 'who' is not in the context"),
        ("questions", {"answer_start": 1}, "the answer 'cafes' is not at character 1"),
        ("questions", dict.fromkeys(("answer", "context"), "cat " * 20), "it has 20 tokens in its answer"),
        ("spans", {"end_positions": 2}, "the answer from token 3 to 2"),
        ("spans", {"end_positions": 6}, "end_positions is 6"),
    ],
)
def test_a_bad_row_is_named_before_the_run(kind, change, message):
    where = "train.tsv, row 11" if kind in ("sst2", "mnli") else "1.csv, row 6"
    with pytest.raises(ValueError, match=f"{where}: {message}"):
        maker(kind, **change)().create_dataloader()


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("masked", {"data_dir": "nowhere"}, "nowhere does not exist"),
        ("masked", {"data_dir": "."}, "has no meta.dat"),
        ("masked", {"max_sequence_length": 8}, "it has 16 tokens, and max_sequence_length is 8"),
        ("unmasked", {"vocab_size": 10}, "has 21 tokens, but vocab_size is 10"),
        ("unmasked", {"mask_token": "<blank>"}, "has no line <blank>"),
        ("unmasked", {"masked_lm_prob": 15}, "masked_lm_prob must be above 0 and at most 1"),
        ("sst2", {"data_dir": "."}, "train.tsv cannot be read"),
        ("mnli", {"num_labels": 2}, "num_labels is 2, and this task has 3 classes"),
        ("labelled", {"text_columns": "review"}, r"the columns review, label or labels, and has \['text', 'label'\]"),
        ("labelled", {"problem_type": "regression"}, "label_columns names 1 columns, and this regression needs 3"),
        ("labelled", {"label_names": ["a", "A"]}, "label_names must all differ"),
        ("tagged", {"num_classes": 6}, r"gives '\[SEP\]' the number 6"),
        ("tagged", {"label_vocab_file": "data/vocab.txt"}, "vocab.txt is not JSON"),
        ("proteins", {"vocab_size": 6}, r"0.h5, row 0: input_ids holds \d+"),
        ("passages", {"vocab_size": 6}, r"0.h5, row 0: questions_input_ids holds \d+"),
    ],
)
def test_bad_settings(kind, keys, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        maker(kind)(**keys).create_dataloader()


def test_a_wrong_count_in_meta_dat():
    make = maker("masked")
    Path("data/meta.dat").write_text("0.csv 6\n")
    with pytest.raises(ValueError, match=r"0\.csv has 5 rows below its header, and 6 were expected"):
        make().create_dataloader()


def test_a_vocabulary_of_model_zoo(monkeypatch):
    make, named = maker("sst2"), {"vocab_file": "$MODELZOO_ROOT/vocab.txt"}
    monkeypatch.delenv("MODELZOO_ROOT", raising=False)
    with pytest.raises(FileNotFoundError, match="MODELZOO_ROOT is not set"):
        whole(make, **named)
    monkeypatch.setenv("MODELZOO_ROOT", "data")
    same(whole(make, **named), whole(make))


@settings(max_examples=30)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=100).filter(any), st.integers(1, 9), st.integers(0, 9))
def test_each_epoch_has_every_row_once(counts, size, seed):
    total = sum(counts)
    order = WindowedOrder(samples=total, batch_size=size, shuffle=True, seed=seed, drop_last=True, counts=counts)
    stream = [each for batch in order.batches(0, [size] * (2 * total // size + 1)) for each in batch]
    assert sorted(stream[:total]) == sorted(stream[total : 2 * total]) == list(range(total))
    assert next(order.batches(total // 2, [total])) == stream[total // 2 :][:total]


def test_a_large_corpus_is_read_a_few_files_at_a_time():
    rows = [{"tokens": ["cat"] * (1 + each % 7)} for each in range(4 * 5 * WINDOW)]
    make = functools.partial(maker("unmasked"), **files.write_listed("many", rows, 5 * WINDOW), disable_nsp=True)
    loader = make(shuffle=True, batch_size=4 * WINDOW).create_dataloader()
    touched = [{each // 4 for each in batch} for batch in loader._order.batches(0, [4 * WINDOW] * 6)]
    assert [len(each) for each in touched] == [WINDOW] * 6
    assert touched[0] != touched[5]
    lengths = Counter(each for batch in loader for each in batch["attention_mask"].sum(1).tolist())
    assert lengths == Counter(len(row["tokens"]) for row in rows)

    assert len(loader._dataset._samples.corpus._recent) == 2 * WINDOW


def test_masked_rows_are_as_written():
    make = maker("masked", labels=[7, -100, 8], masked_lm_positions=[1, -1, 2], masked_lm_weights=[1, 0, 1])
    found = last(make, dynamic_mlm_scale=True)
    assert (found["labels"], found["masked_lm_positions"], found["masked_lm_mask"]) == ([7, 0, 8], [1, 0, 2], [1, 0, 1])
    assert (found["next_sentence_label"], found["mlm_loss_scale"]) == (1, [pytest.approx(10 / 11)])
    assert found.keys() - last(make, disable_nsp=True).keys() == {
        "token_type_ids",
        "next_sentence_label",
        "mlm_loss_scale",
    }


def test_the_shares_of_masking():
    tokens = ["[CLS]", *["Cat"] * 98, "[SEP]"]
    data = files.write_table("long.csv", [{"tokens": tokens}] * 200)
    sizes = {"max_sequence_length": 104, "max_predictions_per_seq": 20, "batch_size": 200}
    make = functools.partial(maker("unmasked"), **data, **sizes, disable_nsp=True, do_lower=True)
    loader = make().create_dataloader()
    [batch], [again] = loader, loader
    assert not torch.equal(batch["masked_lm_positions"], again["masked_lm_positions"])
    assert batch["masked_lm_mask"].tolist() == [[1] * 15 + [0] * 5] * 200
    positions, cat = batch["masked_lm_positions"][:, :15], TOKENS.index("cat")
    assert positions.unique().tolist() == list(range(1, 99))
    assert (positions.diff() > 0).all()
    put = batch["input_ids"].gather(1, positions).float()
    assert (put == 4).float().mean() == pytest.approx(0.8, abs=0.025)
    assert (put == cat).float().mean() == pytest.approx(0.1 + 0.1 / 17, abs=0.02)
    assert not {0, 2, 3} & {*put.flatten().tolist()}
    assert (
        batch["input_ids"].scatter(1, positions, batch["labels"][:, :15]).tolist()
        == [[2, *[cat] * 98, 3, 0, 0, 0, 0]] * 200
    )

    [spread] = make(gather_mlm_labels=False).create_dataloader()
    same(spread["input_ids"], batch["input_ids"])
    same(spread["masked_lm_mask"].nonzero()[:, 1], positions.flatten())
    same(spread["labels"], spread["masked_lm_mask"].long() * cat)
    assert whole(make, max_predictions_per_seq=4)["masked_lm_mask"].all()
    assert whole(make, masked_lm_prob=0.001)["masked_lm_mask"].sum(1).tolist() == [1] * 200
    assert whole(make, do_lower=False)["labels"][:, 0].unique().tolist() == [1]


def test_whole_words_and_excluded_tokens():
    tokens = ["[CLS]", "the", "play", "##ing", "cat", "##s", "dog", "[SEP]"]
    data = files.write_table("a.csv", [{"tokens": tokens}] * 40)
    make = functools.partial(maker("unmasked"), **data, disable_nsp=True, mask_whole_word=True, masked_lm_prob=0.25)
    assert {*map(tuple, whole(make)["masked_lm_positions"].tolist())} == {(2, 3, 0), (4, 5, 0), (1, 6, 0)}
    spared = whole(make, exclude_from_masking=["[CLS]", "the", "dog"])
    assert {*map(tuple, spared["masked_lm_positions"].tolist())} == {(2, 3, 0), (4, 5, 0)}


def test_raw_glue_files():
    make = maker("sst2")
    Path("data/dev.tsv").write_text('sentence\tlabel\n"The CAFÉ cats \t1\nplaying, zebra"\t0\n', encoding="utf-8")
    batch = whole(make, is_training=False, do_lower=True, max_sequence_length=8)
    rows = ['[CLS] " the cafe cat ##s [SEP] [PAD]', '[CLS] play ##ing , [UNK] " [SEP] [PAD]']
    assert batch["input_ids"].tolist() == list(map(ids_of, rows))
    assert (batch["labels"].tolist(), batch["attention_mask"].sum(1).tolist()) == ([1, 0], [7, 7])


@pytest.mark.parametrize(("sizes", "kept"), [((2, 2), (2, 2)), ((9, 1), (4, 1)), ((1, 9), (1, 4)), ((7, 9), (3, 2))])
def test_pairs_and_both_development_sets(sizes, kept):
    make = maker("mnli", sentence1="cat " * sizes[0], sentence2="dog " * sizes[1])
    batch = whole(make, is_training=False, max_sequence_length=8)
    text, rest = f"[CLS] {'cat ' * kept[0]} [SEP] {'dog ' * kept[1]} [SEP]", [0] * (5 - sum(kept))
    assert batch["input_ids"][-1].tolist() == ids_of(text) + rest
    assert batch["token_type_ids"][-1].tolist() == [0] * (kept[0] + 2) + [1] * (kept[1] + 1) + rest
    assert batch["labels"].tolist() == [0, 1, 2, 0, 1] * 2
    assert batch["is_matched"].tolist() == (1 - batch["is_mismatched"]).tolist() == [1] * 5 + [0] * 5


@pytest.mark.slow
def test_texts_are_split_as_by_transformers(hub):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(hub("google-bert/bert-base-uncased"))
    keys = files.vocabulary("bert", tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    pair = 'Naïve "unaffordable" robots—in 東京\tcost $3.50!', "It's snowboarding\u00a0season 🙂"
    found = last(
        maker("mnli", sentence1=pair[0], sentence2=pair[1]),
        **keys,
        vocab_size=None,
        do_lower=True,
        max_sequence_length=48,
    )
    wanted = tokenizer(*pair, padding="max_length", max_length=48, return_token_type_ids=True)
    assert {name: found[name] for name in wanted} == dict(wanted)


def test_names_scores_and_proteins():
    keys = files.write_table("a.csv", [{"Sequence": "mk v", "kind": "Bad", "a": 0.25, "b": 1}])
    keys |= files.vocabulary("esm", ["<cls>", "<pad>", "<eos>", "<unk>", "K", "M", "<mask>"])
    make = functools.partial(maker("labelled"), **keys, max_sequence_length=6, num_labels=2)
    found = last(make, label_columns="kind", label_names=["good", "bad"])
    assert (found["input_ids"], found["labels"]) == ([0, 5, 4, 3, 2, 1], 1)
    assert last(make, label_columns=["b", "a"], problem_type="multi_label_classification")["labels"] == [1, 0.25]
    assert last(make, label_columns="a", num_labels=1)["labels"] == [0.25]


@pytest.mark.parametrize("written", [{}, {"tokens": "[CLS] the cat ##s [SEP]", "labels": "[CLS] O B X [SEP]"}])
def test_tags(written):
    make = maker("tagged", **{"tokens": "the cat ##s", "labels": "O B X"} | written)
    found = last(make, max_sequence_length=6)
    assert found["input_ids"] == ids_of("[CLS] the cat ##s [SEP] [PAD]")
    assert found["labels"] == [TAGS[each] for each in ("[CLS]", "O", "B", "X", "[SEP]", "[PAD]")]
    assert found["loss_mask"] == found["attention_mask"] == [1, 1, 1, 1, 1, 0]
    assert all(last(make, include_padding_in_loss=True)["loss_mask"])
    cut = last(make, max_sequence_length=4)
    assert (cut["input_ids"], cut["labels"]) == (ids_of("[CLS] the cat [SEP]"), [5, 3, 1, 6])


def test_added_tokens_without_a_label_have_no_loss():
    make = maker("tagged")
    Path("data/label2id.json").write_text('{"O": 0, "B": 1, "I": 2, "X": 3}')
    assert last(make, max_sequence_length=8)["loss_mask"] == [0, 1, 1, 1, 1, 1, 0, 0]


def test_documents_are_padded_or_cut():
    make = maker("documents", input_token_ids=[2, 5, 6, 3] * 3)
    found = last(make, pad_id=1)
    assert (found["labels"], found["cls_indices"], found["cls_weights"]) == ([1, 0, 1, 0], [0, 4, 8, 0], [1, 1, 1, 0])
    assert found["input_ids"][12:] == [1] * 4
    cut = last(make, max_sequence_length=9)
    assert (cut["input_ids"], cut["cls_weights"]) == ([2, 5, 6, 3, 2, 5, 6, 3, 3], [1, 1, 0, 0])
    assert last(make, max_cls_tokens=2)["cls_indices"] == [0, 4]


@pytest.mark.parametrize("before", [0, 7, 8, 13, 30])
@pytest.mark.parametrize("stride", [2, 128])
def test_the_labels_point_at_the_answer(before, stride):
    context = "playing " + "dog " * before + "playing " + "mat " * (30 - before)
    found = last(maker("questions", context=context, answer="playing", answer_start=8 + 4 * before), doc_stride=stride)
    start, end = found["labels"]
    assert found["input_ids"][start : end + 1] == ids_of("play ##ing")
    assert found["input_ids"][:5] == ids_of("[CLS] who sat ? [SEP]")
    assert found["token_type_ids"] == [0] * 5 + [1] * 11
    assert (start == 7 + before) == (before < 7)


def test_other_answers():
    assert last(maker("questions", answer=""))["labels"] == [0, 0]
    found = last(maker("spans"))
    assert (found["labels"], sum(found["attention_mask"]), sum(found["token_type_ids"])) == ([3, 4], 6, 3)


def test_masked_hdf5():
    make, arrays = maker("proteins"), files.protein_arrays()
    batch = whole(make, use_vsl=True)
    for row, name in enumerate(["input_ids", "attention_mask", "attention_span", "position_ids"]):
        assert batch[name].tolist() == arrays["data"][:, row].tolist()
    assert batch["labels"][:, :2].tolist() == arrays["labels"][:, 0, :2].tolist()
    assert (batch["masked_lm_positions"][0].tolist(), batch["masked_lm_mask"][0].tolist()) == ([1, 9, 0], [1, 1, 0])
    same(whole(make, data_subset="0.3-0.7")["input_ids"], batch["input_ids"][3:7])
    assert whole(make, batch_size=12, pad_last=True)["masked_lm_mask"].sum(1).tolist() == [2] * 10 + [0] * 2

    arrays = files.protein_arrays(gathered=False)
    arrays["labels"][arrays["labels"] < 0] = -1
    parts = [
        {"data_dir": files.write_arrays(name, {"dataset": {"ignore_index": -1}}, **arrays)["data_dir"], "weight": 1}
        for name in "ab"
    ]
    spread = whole(make, data_dir=None, mixture=parts)
    assert spread.keys() == {"input_ids", "attention_mask", "labels", "masked_lm_mask"}
    assert spread["masked_lm_mask"].nonzero()[:, 1].tolist() == [1, 9] * 20
    same(spread["labels"], spread["input_ids"] * spread["masked_lm_mask"].long())


def test_questions_with_their_contexts():
    make, arrays = maker("passages"), files.passage_arrays()
    batch = whole(make)
    assert batch["questions_input_ids"].tolist() == arrays["data_0"][:, 0].tolist()
    assert batch["ctx_input_ids"].tolist() == arrays["data_1"][:, 0].tolist()
    assert batch["labels"].tolist() == list(range(0, 20, 2))
    same(whole(make, **files.write_arrays("other", **arrays | {"data_1": arrays["data_1"].swapaxes(1, 2)})), batch)
    names = {"data_1_features": ["ctx_token_type_ids", "ctx_attention_mask", "ctx_input_ids"]}
    same(whole(make, **files.write_arrays("turned", names, **arrays | {"data_1": arrays["data_1"][:, ::-1]})), batch)


@pytest.mark.parametrize(
    ("kind", "name", "edit", "message"),
    [
        ("proteins", "labels", None, "needs a dataset 'labels'"),
        ("proteins", "labels", lambda x: x[:8], "has 5 samples in 'data', and 4 in 'labels'"),
        ("proteins", "labels", lambda x: x[:, :2], r"labels in .*0\.h5 have the shape \[2, 3\]"),
        ("proteins", "labels", lambda x: np.where(x == 9, 16, x), r"0\.h5, row 0: masked_lm_positions holds 16"),
        ("proteins", "data", lambda x: x[:, :2], "use_vsl needs four rows"),
        ("passages", "data_0", None, "has no dataset 'data_0'"),
        ("passages", "data_1", lambda x: x[:, :2], r"must be \[samples, 3, contexts, length\]"),
    ],
)
def test_bad_hdf5(kind, name, edit, message):
    arrays = files.protein_arrays() if kind == "proteins" else files.passage_arrays()
    values = arrays.pop(name)
    keys = files.write_arrays("bad", **arrays | ({name: edit(values)} if edit else {}))
    with pytest.raises(ValueError, match=message):
        whole(maker(kind), **keys, **{"use_vsl": True} if kind == "proteins" else {})


def test_a_first_table_of_texts_gets_advice_on_its_settings(tmp_path):
    keys = files.write_table(tmp_path / "a.csv", [{"text": "The cat", "label": "good"}]) | files.vocabulary(tmp_path)
    make = functools.partial(
        registry.get_data_processor("SequenceClassificationDataProcessor"), **keys, max_sequence_length=8, batch_size=1
    )
    with pytest.raises(ValueError, match=r"row 2: label is 'good'.*label_names"):
        make().create_dataloader()
    with pytest.warns(UserWarning, match="has no capitals.*Set do_lower"):
        make(label_names=["bad", "good"]).create_dataloader()
