"""Small data for the encoders' processors. Each writer returns the keys that name what it wrote."""

import csv
import json
from pathlib import Path

import h5py
import numpy as np

WORDS = ["the", "cat", "dog", "sat", "ran", "on", "a", "mat", "play", "##ing", "##s", "who", "cafe", '"', ",", "?"]
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
TAGS = {name: number for number, name in enumerate(["[PAD]", "B", "I", "O", "X", "[CLS]", "[SEP]"])}
ROWS, LENGTH = 10, 16


def ids_of(text):
    return [TOKENS.index(each) for each in text.split()]


def words(seed, count=5):
    return np.random.default_rng(seed).choice(WORDS[:9], count).tolist()


def vocabulary(folder, tokens=TOKENS):
    Path(folder).mkdir(exist_ok=True)
    (path := Path(folder, "vocab.txt")).write_text("".join(f"{each}\n" for each in tokens))
    return {"vocab_file": str(path)}


def write_table(path, rows, **options):
    Path(path).parent.mkdir(exist_ok=True)
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **options)
        writer.writeheader()
        writer.writerows(rows)
    return {"data_dir": str(path)}


def write_listed(folder, rows, files=2, **options):
    parts = [part for part in np.array_split(np.array(rows), files) if len(part)]
    for number, part in enumerate(parts):
        write_table(Path(folder, f"{number}.csv"), part, **options)
    Path(folder, "meta.dat").write_text("".join(f"{number}.csv {len(part)}\n" for number, part in enumerate(parts)))
    return {"data_dir": str(folder)}


def changed(rows, change):
    """The last row is the fifth of the second file, and so row 6 there."""
    return [*rows[:-1], rows[-1] | change]


def masked(folder, pairs=True, **change):
    def row(seed):
        found = {
            "input_ids": [2, 4, *ids_of(" ".join(words(seed))), 3] + [0] * 8,
            "attention_mask": [1] * 8 + [0] * 8,
            "labels": [5 + seed, 0, 0],
            "masked_lm_positions": [1, 0, 0],
            "masked_lm_weights": [1.0, 0.0, 0.0],
        }
        return (
            found | {"token_type_ids": [0] * 4 + [1] * 4 + [0] * 8, "next_sentence_label": [seed % 2]}
            if pairs
            else found
        )

    return write_listed(folder, changed([row(each) for each in range(ROWS)], change))


def unmasked(folder, **change):
    rows = [
        {
            "tokens": ["[CLS]", *words(each), "[SEP]", *words(each + 50), "[SEP]"],
            "segment_ids": [0] * 7 + [1] * 6,
            "is_random_next": each % 2,
        }
        for each in range(ROWS)
    ]
    sizes = {"max_sequence_length": LENGTH, "max_predictions_per_seq": 3}
    return write_listed(folder, changed(rows, change)) | vocabulary(folder) | sizes


def glue(folder, **change):
    names = ["entailment", "neutral", "contradiction"]
    for first, stem in enumerate(["train", "dev", "dev_matched", "dev_mismatched"]):
        rows = [
            {
                name: " ".join(words([first, each, size], size))
                for size, name in enumerate(["sentence1", "sentence2", "sentence"], 3)
            }
            | {"label": each % 2, "gold_label": names[each % 3]}
            for each in range(5 if "matched" in stem else ROWS)
        ]
        write_table(Path(folder, f"{stem}.tsv"), changed(rows, change), delimiter="\t")
    return {"data_dir": str(folder), "max_sequence_length": LENGTH} | vocabulary(folder)


def labelled(folder, **change):
    rows = [{"text": " ".join(words(each)), "label": each % 3} for each in range(ROWS)]
    return write_listed(folder, changed(rows, change)) | vocabulary(folder) | {"max_sequence_length": LENGTH}


def tagged(folder, **change):
    rows = [{"tokens": " ".join(words(each)), "labels": "O B I O X"} for each in range(ROWS)]
    keys = write_listed(folder, changed(rows, change), delimiter="\t") | vocabulary(folder)
    (labels := Path(folder, "label2id.json")).write_text(json.dumps(TAGS))
    return keys | {"label_vocab_file": str(labels), "max_sequence_length": LENGTH}


def documents(folder, **change):
    rows = [
        {
            "input_token_ids": [2, *ids_of(" ".join(words(each, 2))), 3] * 3,
            "labels": [1, 0, each % 2],
            "segment_ids": [0] * 4 + [1] * 4 + [0] * 4,
            "cls_indices": [0, 4, 8],
        }
        for each in range(ROWS)
    ]
    return write_listed(folder, changed(rows, change)) | {"max_sequence_length": LENGTH, "max_cls_tokens": 4}


def questions(folder, **change):
    rows = [
        {"question": "who sat?", "context": f"{' '.join(words(each, 3))} cafes", "answer": "cafes", "answer_start": ""}
        for each in range(ROWS)
    ]
    return write_listed(folder, changed(rows, change)) | vocabulary(folder) | {"max_sequence_length": LENGTH}


def spans(folder, **change):
    rows = [
        {
            "input_ids": [2, 16, 3, 5 + each, 6, 3],
            "segment_ids": [0, 0, 0, 1, 1, 1],
            "start_positions": 3,
            "end_positions": [4],
        }
        for each in range(ROWS)
    ]
    return write_listed(folder, changed(rows, change)) | {"max_sequence_length": LENGTH}


def write_arrays(folder, params=None, **arrays):
    Path(folder).mkdir(exist_ok=True)
    for number in range(2):
        with h5py.File(Path(folder, f"{number}.h5"), "w") as file:
            file.update({name: np.array_split(values, 2)[number].astype("i4") for name, values in arrays.items()})
    Path(folder, "data_params.json").write_text(json.dumps(params or {}))
    return {"data_dir": str(folder)}


def protein_arrays(gathered=True):
    ids = np.random.default_rng(0).integers(5, len(TOKENS), (ROWS, LENGTH))
    positions = np.arange(LENGTH) % 8
    data = np.stack(np.broadcast_arrays(ids, 1, 7 - positions, positions), 1)
    if gathered:
        return {"data": data, "labels": np.stack(np.broadcast_arrays(ids[:, :3], [1, 9, 0], [1, 1, 0]), 1)}
    return {"data": data, "labels": np.where(positions == 1, ids, -100)[:, None]}


def proteins(folder, gathered=True):
    return write_arrays(folder, **protein_arrays(gathered))


def passage_arrays():
    asked, offered = (np.random.default_rng(1).integers(5, len(TOKENS), each) for each in ((ROWS, 6), (ROWS, 2, 8)))
    return {name: np.stack(np.broadcast_arrays(ids, 1, 0), 1) for name, ids in (("data_0", asked), ("data_1", offered))}


def passages(folder):
    return write_arrays(folder, **passage_arrays())
