import sys
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import yaml
from lightning.pytorch.cli import LightningCLI
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_wse.data import PydocDataModule
from lightning_wse.models import LanguageModel, MoEConfig, ParallelDecoder

TINY = {"vocab_size": 256, "hidden_size": 16, "num_hidden_layers": 1, "num_heads": 2, "filter_size": 16}
RECIPE = Path(__file__).parents[2] / "recipes/quickstart.yaml"


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return L.Trainer(accelerator="cpu", enable_checkpointing=False, **quiet, **options)


def loader(seed, sizes=(4, 4, 2)):
    generator = torch.Generator().manual_seed(seed)
    draws = [torch.randint(256, (3, size, 8), generator=generator) for size in sizes]
    batches = [{"input_ids": ids, "labels": labels, "attention_mask": mask % 2} for ids, labels, mask in draws]
    return torch.utils.data.DataLoader(batches, batch_size=None)


def expected_perplexity(module, batches):
    whole = {key: torch.cat([batch[key] for batch in batches]) for key in ("input_ids", "labels", "attention_mask")}
    logits = module.eval().model.logits(whole["input_ids"]).float()
    labels = whole["labels"].masked_fill(whole["attention_mask"] == 0, -100)
    return F.cross_entropy(logits.transpose(1, 2), labels).exp().item()


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_perplexity_is_weighted_by_tokens_for_each_loader(precision):
    torch.manual_seed(0)
    module = LanguageModel(**TINY, initializer_range=0.3, position_embedding_type="rotary")
    runner = trainer(precision=precision)
    runner.validate(module, [loader(5), loader(6)], verbose=False)  # Must leave nothing behind.
    results = runner.validate(module, [loader(0), loader(1)], verbose=False)
    for index in range(2):
        found = results[0][f"val_perplexity/dataloader_idx_{index}"]
        assert found == pytest.approx(expected_perplexity(module, loader(index)), rel=1e-3)
    [result] = runner.test(module, loader(2), verbose=False)
    assert result["test_perplexity"] == pytest.approx(expected_perplexity(module, loader(2)), rel=1e-3)


def test_predict_gives_the_likeliest_tokens():
    module = LanguageModel(**TINY).eval()
    for found, batch in zip(trainer().predict(module, loader(0)), loader(0), strict=True):
        assert torch.equal(found, module.model.logits(batch["input_ids"]).argmax(-1))


def test_scheduler_follows_optimizer_steps_and_the_checkpoint_is_plain_data(tmp_path):
    module = LanguageModel(
        **TINY,
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=1.0),
        lr_scheduler=partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5),
    )
    runner = trainer(max_epochs=1, accumulate_grad_batches=2, limit_val_batches=0)
    runner.fit(module, loader(0, sizes=[2] * 6))
    assert runner.optimizers[0].param_groups[0]["lr"] == 0.5**3
    metrics = runner.callback_metrics
    torch.testing.assert_close(metrics["train_perplexity"], metrics["train_loss"].exp())

    runner.save_checkpoint(tmp_path / "last.ckpt")
    assert all(key.startswith("model.") for key in torch.load(tmp_path / "last.ckpt", weights_only=True)["state_dict"])
    loaded = LanguageModel.load_from_checkpoint(tmp_path / "last.ckpt", weights_only=True)
    torch.testing.assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)
    assert loaded.model.lm_head.weight is loaded.model.embedding_layer.word_embeddings.weight


@pytest.mark.parametrize("stop", [6, 8], ids=["within an epoch", "at its end"])
def test_resuming_is_exact(tmp_path, stop):
    def fit(steps, ckpt_path=None):
        torch.manual_seed(0)
        module = LanguageModel(**TINY, dropout_rate=0.0, attention_dropout_rate=0.0)
        runner = trainer(max_steps=steps, limit_train_batches=4, limit_val_batches=1)
        runner.fit(module, PydocDataModule(data_dir=tmp_path, batch_size=2, max_sequence_length=8), ckpt_path=ckpt_path)
        runner.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return module.state_dict()

    fit(stop)
    torch.testing.assert_close(fit(11, tmp_path / f"{stop}.ckpt"), fit(11), rtol=0, atol=0)


@pytest.fixture
def run_recipe(tmp_path, monkeypatch):
    """Runs the quickstart recipe, shrunk, in plain Lightning."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["cli"])
    config = yaml.safe_load(RECIPE.read_text())
    del config["seed_everything"], config["trainer"]["strategy"]
    config["trainer"].update(accelerator="cpu", max_epochs=2, limit_train_batches=10, limit_val_batches=2)
    config["model"]["init_args"].update(hidden_size=32, filter_size=32, rotary_dim=8, num_hidden_layers=1)
    config["data"]["init_args"].update(max_sequence_length=16)

    def run(command, *arguments, **sections):
        for section in sections:
            config["model"]["init_args"].pop(section)
        Path("recipe.yaml").write_text(yaml.safe_dump({**config, **sections}))
        return LightningCLI(args=[command, "--config", "recipe.yaml", *arguments], seed_everything_default=False)

    return run


def test_quickstart_recipe(run_recipe, tmp_path):
    first = run_recipe("fit")
    events = EventAccumulator("runs/quickstart/version_0").Reload()
    before, after = (event.value for event in events.Scalars("val_loss"))
    assert after < before - 0.2
    assert {"train_loss", "train_perplexity", "val_perplexity"} <= set(events.Tags()["scalars"])

    [checkpoint] = Path("runs/quickstart/version_0/checkpoints").iterdir()
    torch.testing.assert_close(LanguageModel.load_from_checkpoint(checkpoint).state_dict(), first.model.state_dict())
    checked = run_recipe("validate", f"--ckpt_path={checkpoint}")
    assert checked.trainer.callback_metrics["val_loss"] == pytest.approx(after)
    run_recipe("predict", f"--ckpt_path={checkpoint}", "--trainer.limit_predict_batches=1")
    resumed = run_recipe("fit", f"--ckpt_path={checkpoint}", "--trainer.max_epochs=3")
    assert resumed.trainer.lr_scheduler_configs[0].scheduler.last_epoch == 30
    assert sorted(path.name for path in tmp_path.iterdir()) == ["recipe.yaml", "runs"]
    assert [path.name for path in Path("runs").iterdir()] == ["quickstart"]


def test_top_level_optimizer_sections(run_recipe):
    cli = run_recipe(
        "fit",
        "--trainer.max_epochs=1",
        optimizer={"class_path": "torch.optim.SGD", "init_args": {"lr": 0.5}},
        lr_scheduler={"class_path": "torch.optim.lr_scheduler.ExponentialLR", "init_args": {"gamma": 0.5}},
    )
    assert cli.trainer.optimizers[0].param_groups[0]["lr"] == 0.25


def test_hdf5_data_module_from_a_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["cli"])
    samples = {"data_dir": str(Path(__file__).parents[1] / "data/format_v1"), "batch_size": 2}
    config = {
        "model": TINY,
        "data": {"class_path": "lightning_wse.data.HDF5DataModule", "init_args": {"train": samples, "val": samples}},
        "trainer": {"accelerator": "cpu", "max_epochs": 1},
    }
    cli = LightningCLI(LanguageModel, args={"fit": config}, seed_everything_default=False)
    assert cli.trainer.global_step == 2
    assert "val_loss" in cli.trainer.callback_metrics


def test_parallel_blocks_with_experts_from_a_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["cli"])
    keys = {"parallel_blocks": True, "moe": {"num_experts": 2, "load_balancing_loss_coef": 0.1}, "token_bytes": 2}
    cli = LightningCLI(LanguageModel, args={"model": TINY | keys}, run=False, seed_everything_default=False)
    runner = trainer(max_epochs=1)
    runner.fit(cli.model, loader(0), loader(1))
    logged = runner.callback_metrics
    assert logged["val_bits_per_byte"] == pytest.approx(logged["val_perplexity"].log2() / 2)
    assert sum(logged[f"expert_stats/tokens_per_expert/expert_{e}"] for e in range(2)) == pytest.approx(1)
    assert {"expert_stats/load_balance_loss", "val_expert_stats/entropy_l0", "val_accuracy"} <= set(logged)
    runner.save_checkpoint("last.ckpt")
    assert isinstance(LanguageModel.load_from_checkpoint("last.ckpt", weights_only=True).model, ParallelDecoder)
    with pytest.raises(ValueError, match="use_untied_layer_norm needs parallel_blocks=True"):
        LanguageModel(**TINY, use_untied_layer_norm=True)


def test_a_moe_config_is_saved_as_plain_data():
    assert LanguageModel(**TINY, moe=MoEConfig(num_experts=2)).hparams["moe"]["num_experts"] == 2


@pytest.mark.parametrize(
    ("scheduler", "rate"), [(None, 1), (partial(torch.optim.lr_scheduler.StepLR, step_size=3), 0.1)]
)
def test_mup_lowers_the_rates_of_hidden_weights(scheduler, rate):
    mup = {"mup_base_hidden_size": 8, "mup_base_filter_size": 4}
    module = LanguageModel(**TINY, **mup, optimizer=partial(torch.optim.SGD, lr=1.0), lr_scheduler=scheduler)
    runner = trainer(max_epochs=1, limit_val_batches=0)
    runner.fit(module, loader(0))
    rates = {each: group["lr"] / rate for group in runner.optimizers[0].param_groups for each in group["params"]}
    block = module.model.transformer_decoder.layers[0]
    query, down = block.self_attn.proj_q_dense_layer, block.ffn.ffn[1].linear_layer
    found = [rates[each] for each in (module.model.lm_head.weight, query.bias, query.weight, down.weight)]
    assert found == pytest.approx([1, 1, 1 / 2, 1 / 4])
