"""What the tests of the other families' modes share."""

import math
from pathlib import Path

import torch
from raw_files import WORDS, arguments

from lightning_wse.cli import main

BLOCKS = {"num_hidden_layers": 1, "num_heads": 2, "filter_size": 8, "hidden_size": 8}
DECODER = BLOCKS | {"vocab_size": 384, "max_position_embeddings": 64}
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *".,'\"", "##s", *"0123456789"]
PIECES += [f"##{digit}" for digit in range(10)]


def prepare(source, *options, **more):
    assert main(arguments(source, *options, **more)) == 0


def word_pieces():
    """The flags for BERT's vocabulary file, as Windows saves it."""
    Path("vocab.txt").write_bytes("\r\n".join(PIECES).encode("utf-8-sig"))
    files = "--tokenizer_params={vocab_file: vocab.txt, do_lower: true}"
    return "--huggingface_tokenizer=null", "--custom_tokenizer=berttokenizer", files


def all_of(kind, **keys):
    """Every sample, as one batch."""
    [batch] = kind(batch_size=10_000, drop_last=False, **keys).create_dataloader()
    return batch


def assert_trains(model, batch):
    optimizer, losses = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 3e-3), []
    for _ in range(4):
        optimizer.zero_grad()
        torch.manual_seed(0)
        (loss := model(batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    assert 0 < losses[-1] < losses[0] < math.inf
