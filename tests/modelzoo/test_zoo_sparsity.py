"""Sparsity in recipes, checkpoints and plans."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from zoo_files import folder, run, saved, values, write  # noqa: F401

from lightning_wse.cli import main
from lightning_wse.formats import load_mdl

pytestmark = pytest.mark.usefixtures("folder")

CSX = {"init.backend": {"backend_type": "CSX"}}
RIGL = {"init.sparsity": {"algorithm": "rigl", "sparsity": 0.75, "update": {"freq": 3}}}
WEIGHT = "model.transformer_decoder.layers.0.self_attn.proj_q_dense_layer.weight"


def steps(count):
    return {"init.loop": {"max_steps": count}, "init.checkpoint": {"steps": 2}}


def zeros(weight):
    return (weight == 0).float().mean().item()


def test_a_restart_is_exact_and_the_file_has_dense_tensors_and_masks():
    run("fit", write(CSX | RIGL | steps(8) | {"init.callbacks": [{"LogSparsity": {}}]}), "-o", "whole")
    for count in (4, 8):
        run("fit", write(CSX | RIGL | steps(count)))
    whole, state = load_mdl("whole/checkpoint_8.mdl"), saved(8)
    torch.testing.assert_close(
        *((each["model"], each["optimizer"]["state"]) for each in (state, whole)), rtol=0, atol=0
    )
    mask = state["model"][f"{WEIGHT}_mask"]
    assert (mask.dtype, zeros(mask), state["model"][WEIGHT][~mask].any()) == (torch.bool, 0.75, False)
    assert not torch.equal(mask, saved(2)["model"][f"{WEIGHT}_mask"])
    assert values(f"sparsity/{WEIGHT}/actual", "whole") == [0.75] * 8


@pytest.mark.slow
def test_a_dense_phase_follows_a_sparse_one_and_a_sparse_one_that():
    pruned = {"init.sparsity": {"sparsity": 0.5, "init_method": "topk"}}
    run("fit", write(CSX | RIGL | steps(2), CSX | steps(4), CSX | pruned | steps(6)))
    assert [zeros(saved(step)["model"][WEIGHT]) for step in (2, 4, 6)] == [0.75, 0, 0.5]
    assert f"{WEIGHT}_mask" not in saved(4)["model"]


@pytest.mark.slow
def test_a_dense_checkpoint_needs_the_option_or_a_conversion(capsys):
    run("fit", write(steps(2)), "-o", "dense")
    file = write(CSX | steps(4) | {"init.sparsity": 0.5})
    assert main(["fit", file, "--checkpoint_path", "dense/checkpoint_2.mdl"]) == 2
    assert "set disable_strict_checkpoint_loading" in capsys.readouterr().err
    for target in ("sparse.mdl", "sparse.ckpt"):
        run("checkpoint", "convert", "dense/checkpoint_2.mdl", target, "--sparsity", "0.5")
    dense, mask = (
        load_mdl("dense/checkpoint_2.mdl")["model"][WEIGHT].abs(),
        torch.load("sparse.ckpt")["sparsity_masks"][WEIGHT],
    )
    assert (zeros(mask), dense[mask].min() > dense[~mask].max()) == (0.5, True)
    run("checkpoint", "convert", "sparse.mdl", "again.ckpt")
    assert torch.equal(torch.load("again.ckpt")["sparsity_masks"][WEIGHT], mask)
    run("fit", file, "--checkpoint_path", "sparse.mdl")
    assert torch.equal(saved(4)["model"][WEIGHT] != 0, mask)
    run("checkpoint", "convert", "model_dir/checkpoint_4.mdl", "hf")
    exported = transformers.AutoModelForCausalLM.from_pretrained("hf").state_dict()
    assert {zeros(each) for name, each in exported.items() if "mlp" in name and each.dim() == 2} == {0.5}


def test_native_phases_carry_masks_and_the_plan_counts_live_entries(capsys):
    run("config", "pull", "spdf")
    again = "--phases.dense.trainer.callbacks=[{class_path: SparsityCallback, init_args: {sparsity: 0.75}}]"
    short = [f"--phases.{name}.trainer.max_steps=2" for name in ("sparse", "dense")]
    run("fit", "spdf.yaml", *short, again, "--phases.dense.seed_everything=5")
    first, second = (torch.load(path)["state_dict"][WEIGHT] for path in sorted(Path("runs").rglob("*.ckpt"))[-2:])
    assert (zeros(first), torch.equal(first == 0, second == 0), torch.equal(first, second)) == (0.75, True, False)
    capsys.readouterr()
    run("plan", "spdf.yaml", "--json")
    sparse, dense = json.loads(capsys.readouterr().out)["phases"]
    # A quarter of the gradient and of two moments, and an index for each live entry.
    assert dense["memoryx_bytes"] - sparse["memoryx_bytes"] == (9 - 1) * 2 * (4 * 128**2 + 3 * 128 * 352)


@pytest.mark.slow
def test_a_native_phase_takes_a_model_zoo_files_masks_unless_the_weight_has_changed():
    run("config", "pull", "spdf")
    run("fit", "spdf.yaml", "--phases.sparse.trainer.max_steps=1", "--phases.dense.trainer.max_steps=1")
    run("checkpoint", "convert", max(Path("runs").rglob("*.ckpt")), "sparse.mdl", "--sparsity", "0.5")
    options = ["--phases.sparse.ckpt_path=sparse.mdl", "--model.filter_size=64", "--trainer.default_root_dir=other"]
    run("fit", "spdf.yaml", "--phases.sparse.trainer.max_steps=1", "--phases.dense.trainer.max_steps=1", *options)
    masks = torch.load(min(Path("other").rglob("*.ckpt")))["sparsity_masks"]
    assert torch.equal(masks[WEIGHT], load_mdl("sparse.mdl")["model"][f"{WEIGHT}_mask"])
    assert {zeros(each) for name, each in masks.items() if "ffn" in name} == {0.75}
