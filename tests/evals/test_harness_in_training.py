"""When the harness runs, what it leaves alone, and what it refuses."""

import json
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
import yaml
from eval_parts import Module, save_model, tokens, write_tasks
from harness import make_trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from ranks import launch, on_ranks, rank, rank_trainer

from lightning_wse.callbacks import EleutherEvalHarness
from lightning_wse.cli import main


@pytest.fixture
def args(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model("model", "gpt2")
    return {"tasks": "choice,writing", "include_path": write_tasks(tmp_path / "tasks"), "limit": 3, "temperature": 1.0}


def trained(callbacks, path="disk", make=make_trainer, root=".", validates=False, **options):
    L.seed_everything(1)
    module = Module(f"{root}/model")
    trainer = make(path, callbacks=callbacks, default_root_dir=root, max_steps=5, **options)
    trainer.fit(module, tokens(), tokens() if validates else None)
    return module.state_dict()


def steps():
    return sorted(int(path.stem.split("_")[1]) for path in Path().rglob("results_*.json"))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("path", ["plain", "disk", "copy"])
def test_training_is_bit_identical(args, path):
    ours = trained([EleutherEvalHarness(args, every_n_steps=2)], path, accumulate_grad_batches=2)
    torch.testing.assert_close(ours, trained([], path, accumulate_grad_batches=2), rtol=0, atol=0)
    assert steps() == [2, 4, 5]


def with_and_without(args, root):
    runs = [trained(each, make=rank_trainer, root=root) for each in ([EleutherEvalHarness(args, every_n_steps=2)], [])]
    return all(torch.equal(runs[0][name], runs[1][name]) for name in runs[0])


@pytest.mark.slow
def test_scenario_22_training_on_two_ranks_goes_on_exactly(args, tmp_path):
    assert on_ranks(with_and_without, args, tmp_path) == [True, True]


def fail_on_one(args, root):
    def fail(module, inputs):
        if rank() == 1 and not module.training:
            raise OSError("out of luck")

    module = Module(f"{root}/model")
    module.inner.transformer.wte.register_forward_pre_hook(fail)
    rank_trainer("plain", callbacks=[EleutherEvalHarness(args)], default_root_dir=root, max_steps=1).fit(
        module, tokens()
    )


def test_an_error_on_one_rank_ends_both(args, tmp_path):
    codes, logs, _ = launch(fail_on_one, args, tmp_path, seconds=60)
    assert all(codes)
    assert "failed on rank 1: OSError: out of luck" in logs[0]


def test_monitors_and_loggers_get_the_scores(args):
    tag = "tasks/choice/acc"
    stop, best = EarlyStopping(tag, patience=9), ModelCheckpoint("best", monitor=tag, mode="max")
    options = {"val_check_interval": 1, "limit_val_batches": 1, "enable_checkpointing": True, "logger": CSVLogger(".")}
    trained([stop, best, EleutherEvalHarness(args, name_scope="tasks")], validates=True, **options)
    assert steps() == [1, 2, 3, 4, 5]
    assert 0 <= stop.best_score <= best.best_model_score <= 1
    assert tag in next(Path().rglob("metrics.csv")).read_text()


def test_monitors_act_only_on_fresh_scores(args):
    tag, args = "eleuther_0/rolling/bits_per_byte", args | {"tasks": "rolling"}
    stop, best = (
        EarlyStopping(tag, patience=9, min_delta=9, check_on_train_epoch_end=False),
        ModelCheckpoint("best", "{step}", monitor=tag, save_top_k=9, save_on_train_epoch_end=False),
    )
    options = {"val_check_interval": 1, "limit_val_batches": 1, "enable_checkpointing": True}
    trained([stop, best, EleutherEvalHarness(args, every_n_steps=2)], validates=True, **options)
    assert stop.wait_count == 2
    assert len(best.best_k_models) == 3
    for path, score in best.best_k_models.items():
        step = Path(path).stem.removeprefix("step=")
        results = json.loads(Path(f"eleuther_0/results_{step}.json").read_text())["results"]
        assert score == pytest.approx(results["rolling"]["bits_per_byte,none"])
    trainer = make_trainer("plain", callbacks=[EleutherEvalHarness(args)], default_root_dir="again")
    trainer.validate(Module("model"), tokens(), ckpt_path="best/step=4.ckpt", verbose=False)
    assert Path("again/eleuther_0/results_4.json").exists()


def test_true_half_precision(args):
    trained([EleutherEvalHarness(args)], precision="bf16-true")
    assert steps() == [5]


def test_every_nth_validation_and_the_last(args):
    trained([EleutherEvalHarness(args, every_n_vals=2)], validates=True, val_check_interval=1, limit_val_batches=1)
    assert steps() == [2, 4, 5]


def test_a_model_zoo_file_under_fit_and_validate_all(args):
    Path("raw.txt").write_text("the sea and the keeper " * 20)
    loader = {"data_processor": "RawDatasetProcessor", "source": "raw.txt", "tokenizer": "model", "cache_dir": "cache"}
    harness = {
        "eeh_args": args,
        "tokenizer_file_path": "model/tokenizer.json",
        "eos_id": 256,
        "batch_size": 4,
        "data_dir": "x",
    }
    init = {"model": {"vocab_size": 257, "hidden_size": 8, "num_hidden_layers": 1, "num_heads": 1, "filter_size": 8}}
    init |= {
        "optimizer": {"SGD": {"lr": 0.1}},
        "loop": {"num_steps": 4, "eval_frequency": 2},
        "checkpoint": {"steps": 2},
    }
    init["callbacks"] = [{"EleutherEvalHarness": harness}]
    fit = {"train_dataloader": loader | {"max_sequence_length": 16, "batch_size": 2}}
    Path("params.yaml").write_text(yaml.safe_dump({"trainer": {"init": init, "fit": fit, "validate_all": {}}}))
    assert main(["fit", "params.yaml"]) == main(["validate_all", "params.yaml"]) == 0
    assert steps() == [2, 2, 4, 4]
    first, again = (json.loads(each.read_text())["results"] for each in Path().rglob("results_2*.json"))
    assert first == again


@pytest.mark.parametrize(
    ("changes", "options", "expected"),
    [
        ({"tasks": "nowhere.yaml"}, {}, "there is no file nowhere.yaml"),
        (
            {"tasks": [{"task": "t", "dataset_path": "json", "dataset_kwargs": {"data_files": "gone.jsonl"}}]},
            {},
            "gone.jsonl",
        ),
        ({"max_tokens": 128}, {}, "leave no room for a prompt"),
        ({}, {"tokenizer": "./nowhere"}, "cannot load ./nowhere"),
        ({}, {"model": "outer"}, "there is no module at 'outer'"),
        ({}, {"max_sequence_length": 999}, "the model has 128 positions"),
        pytest.param({"tasks": "choise"}, {}, "Did you mean 'choice'", marks=pytest.mark.slow),
        pytest.param({"tasks": "humaneval"}, {}, "runs generated code", marks=pytest.mark.slow),
    ],
)
def test_scenario_23_a_mistake_is_found_before_the_first_step(args, changes, options, expected):
    trainer = make_trainer("host", callbacks=[EleutherEvalHarness(args | changes, **options)])
    with pytest.raises(ValueError, match=expected):
        trainer.fit(Module("model"), tokens())
    assert trainer.global_step == 0


def test_a_tokenizer_that_does_not_fit_is_refused(args):
    module = Module("model")
    module.inner.resize_token_embeddings(200, mean_resizing=False)
    with pytest.raises(ValueError, match="has 257 tokens, and the model's vocabulary 200"):
        make_trainer("plain", callbacks=[EleutherEvalHarness(args)]).fit(module, tokens())


def test_sampling_options_that_no_task_reads_are_named(args):
    with pytest.warns(UserWarning, match="no task reads eeh_args.top_k. "):
        trained([EleutherEvalHarness(args | {"tasks": "writing", "top_k": 3, "temperature": 0}, every_n_steps=9)])


def test_a_missing_extra_is_named_before_the_first_step(args, monkeypatch):
    module, trainer = Module("model"), make_trainer("plain", callbacks=[EleutherEvalHarness(args)])
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ValueError, match=r"pip install 'lightning-wse\[hf\]'"):
        trainer.fit(module, tokens())
    assert trainer.global_step == 0
