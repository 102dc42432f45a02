"""A mistake in a Model Zoo file is named by file, phase and key, before anything runs."""

from pathlib import Path

import h5py
import pytest
from hypothesis import given
from hypothesis import strategies as st
from zoo_files import GONE, TRAINER, VAL, edited, folder, refusal, write, write_tokens  # noqa: F401

from lightning_wse.recipe._errors import UsageError
from lightning_wse.recipe._modelzoo import Flags, translate

TRAIN = "fit.train_dataloader"
MISTAKES = [
    ({"init.modle": 1}, "init.modle: unknown key. Did you mean 'model'?\n"),
    ({"init.model.hiden_size": 1}, "init.model.hiden_size: unknown key. Did you mean 'hidden_size'?\n"),
    ({"init.model.hidden_size": "big"}, "init.model.hidden_size: expected int, got big\n"),
    ({"init.model.hidden_size": 15}, "init.model: hidden_size=15 must be a multiple of num_heads=2."),
    ({"init.model.hidden_size": 32}, "init.model: it cannot go on from the weights of phase 1. size mismatch"),
    ({"init.model.name": "lama"}, "init.model.name: this release has no model named 'lama'."),
    ({"init.loop.num_steps": -1}, "init.loop: num_steps must be an integer of at least 1"),
    ({"init.loop": {"max_steps": 4}}, "init: loop.max_steps is 4, and training is already at step 4."),
    ({"init.optimizer": {"AdamV": {}}}, "init.optimizer.AdamV: unknown class."),
    ({"init.optimizer": {"AdamW": {"beta": 1}}}, "init.optimizer.beta: unknown key. Did you mean 'betas'?\n"),
    ({"init.precision": {"fp16_type": "half"}}, "init.precision.fp16_type: expected one of 'float16', "),
    ({"init.callbacks": ["ComputeNorm"]}, "init.callbacks: expected one class name with its arguments under it"),
    (
        {"init.callbacks": [{"LoadCheckpointStates": {"load_checkpoint_states": "model,optimiser"}}]},
        "init.callbacks: load_checkpoint_states names 'optimiser'",
    ),
    ({"init.backend.cluster_config": {"numcsx": 1}}, "init.backend.cluster_config.numcsx: unknown key."),
    ({"init.sparsity": 1.0}, "init.sparsity must be a share in [0, 1)"),
    ({"init.model_dir": "mine.py"}, "init.model_dir: "),
    ({f"{TRAIN}.data_dir": "absent"}, f"{TRAIN}: data_dir "),
    ({f"{TRAIN}.data_dir": "long"}, f"{TRAIN}: The sequences have 16 tokens, but max_position_embeddings is 8."),
    ({f"{TRAIN}.shufle": True}, f"{TRAIN}.shufle: unknown key. Did you mean 'shuffle'?"),
    ({"fit.ckpt_path": "absent.mdl"}, "fit.ckpt_path: there is no checkpoint at absent.mdl"),
    ({"fit": GONE}, "fit: `fit` needs this section"),
    ({"validate.val_dataloader": VAL | {"batchsize": 1}}, "validate.val_dataloader.batchsize: unknown key."),
]


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize(("changes", "message"), MISTAKES, ids=[message[:40] for _, message in MISTAKES])
@pytest.mark.slow_after_first
def test_a_mistake_in_the_second_phase(capsys, changes, message):
    write_tokens("long", length=16)
    assert refusal(capsys, "fit", write({}, changes)).startswith(f"params.yaml: phase 2: trainer.{message}")
    assert not Path("model_dir").exists()


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_token_beyond_the_vocabulary_is_traced_to_its_sample(capsys, workers):
    with h5py.File("train/data_0.h5", "r+") as file:
        file["data"][9, 0, 3] = 32
    message = refusal(capsys, "fit", write({f"{TRAIN}.shuffle": False, f"{TRAIN}.num_workers": workers}))
    assert message.startswith("params.yaml: ")
    assert "data_0.h5: sample 9, position 3, has the token id 32, but vocab_size is 32." in message
    assert len(message.splitlines()) == 1


def paths(section, prefix=""):
    for key, value in section.items():
        yield prefix + key
        yield from paths(value, f"{prefix}{key}.") if isinstance(value, dict) else ()


KEYS = st.sampled_from(["a", "name", "AdamW", "schedulers", "params", 1, None])
JUNK = st.recursive(
    st.sampled_from([None, True, 0, -1.5, "", "a", "a.b"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)
PLACES = [*paths(TRAINER), *(f"init.{key}" for key in ("callbacks", "loggers", "sparsity", "device")), "validate_all"]


@given(st.sampled_from(PLACES), JUNK)
def test_any_value_anywhere_is_translated_or_refused(path, value):
    document = {"trainer": edited(TRAINER, {path: value})}
    try:
        outcome = next(iter(translate(document, "fit", Flags({}, {})).params[0]))
    except UsageError as error:
        outcome = str(error)
    assert outcome.startswith("trainer")
