"""Tensor parallelism and replicas, against one process."""

import math

import pytest
import torch
import transformers
from ranks import on_ranks
from simple_runs import Stop, assert_equal, average_of, batch_of, holding, llama, run, samples
from torch.utils.data import DataLoader

from lightning_wse.models import LanguageModel
from lightning_wse.models._tensor_plan import tensor_plan
from lightning_wse.simple_train import ResourceConfig

GROUPED = {"attention_module": "multiquery_attention", "extra_attention_params": {"num_kv_groups": 2}}
BIASED = dict.fromkeys(("use_projection_bias_in_attention", "use_ffn_bias_in_attention", "use_ffn_bias"), True)
FIELDS = {
    "num_train_steps": 5,
    "ema_beta": 0.5,
    "skip_bad_steps": True,
    "z_loss_weight": 0.01,
    "per_device_parallelism": 2,
}
FIELDS |= {"train_batch_size": [{"start": 0, "value": 4}, {"start": 2, "value": 8}], "val": DataLoader(samples(7))}
FIELDS |= {"per_device_eval_parallelism": 1, "watch": {"watch_targets": ["grads", "updates"], "interval": 4}}
METRICS = ("val_perplexity", "ema/val_perplexity", "skipped_steps", "grad/norm/total", "updates/norm/total")


class Planted(LanguageModel):
    def training_step(self, batch, index):
        """Only the replica that gets this sample sees the NaN."""
        return super().training_step(batch, index) * (math.nan if 12 in batch["input_ids"][:, 0] else 1)


def fit(folder, keys, optimizer="adam", **options):
    given = {"type": optimizer, "learning_rate": 0.01, "max_grad_norm": 0.5, "epsilon": 1e-5}
    return run(folder, lambda: Planted(**llama(**keys).keywords), optimizer_config=given, **FIELDS | options)


def summary(seen):
    metrics = {name: float(each) for name, each in seen.trainer.callback_metrics.items() if name in METRICS}
    return {"losses": seen.losses, "batches": seen.batches, "metrics": metrics}


def saved(folder):
    checkpoint = torch.load(folder / "checkpoints/step-4.ckpt", weights_only=True)
    return checkpoint["state_dict"], checkpoint["callbacks"]["WeightEMA"]["weights"]


def split_runs(folder, ranks):
    options = {"path": None, "tensor_parallel_size": 2, "resources": ResourceConfig.with_cpu(ranks)}
    seen = fit(folder / "adam", GROUPED, steps_per_hf_export=100, **options)
    fit(folder / "muon", BIASED, "muon", **options)
    dropping = {"dropout_rate": 0.2}
    fit(folder / "unbroken", dropping, **options)
    with pytest.raises(InterruptedError):
        fit(folder / "broken", dropping, callbacks=[Stop(3)], trainer={"save_interval": 1e-9}, **options)
    assert len(fit(folder / "broken", dropping, **options).batches) == 2
    query = seen.module.model.transformer_decoder.layers[0].self_attn.proj_q_dense_layer.weight
    return summary(seen), query.to_local().shape


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_tensor_parallel_ranks_give_one_ranks_run(tmp_path, ranks):
    (found, shape), *_ = on_ranks(split_runs, tmp_path, ranks, ranks=ranks)
    one = fit(tmp_path / "one", GROUPED)
    assert shape == (8, 16)
    assert found["metrics"] == pytest.approx(summary(one)["metrics"], rel=1e-4)
    if ranks == 2:
        assert found["losses"] == pytest.approx(one.losses, rel=1e-6, nan_ok=True)
    fit(tmp_path / "one-muon", BIASED, "muon")
    for theirs, ours in [("one", "adam"), ("one-muon", "muon")]:
        torch.testing.assert_close(saved(tmp_path / ours), saved(tmp_path / theirs), rtol=1e-3, atol=1e-5)
    assert_equal(saved(tmp_path / "broken"), saved(tmp_path / "unbroken"))
    tokens, exported = (
        batch_of(samples(2))["input_ids"],
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "adam/hf/step-4"),
    )
    torch.testing.assert_close(
        exported(tokens).logits, holding(average_of(one, 0.5), llama(**GROUPED)).model.logits(tokens)
    )


def replicated(folder):
    options = {"path": "disk", "resources": ResourceConfig.with_cpu(2), "steps_per_eval": 2}
    seen = fit(folder / "unbroken", {}, **options)
    with pytest.raises(InterruptedError):
        fit(folder / "broken", {}, callbacks=[Stop(3)], trainer={"save_interval": 1e-9}, **options)
    fit(folder / "broken", {}, **options)
    return summary(seen)


@pytest.mark.slow
def test_streamed_replicas_share_each_batch_and_skip_together(tmp_path):
    first, second = on_ranks(replicated, tmp_path)
    one = summary(fit(tmp_path / "one", {}))
    assert [a + b for a, b in zip(first["batches"], second["batches"], strict=True)] == one["batches"]
    assert first["metrics"] == pytest.approx(one["metrics"], rel=1e-4)
    assert first["metrics"]["skipped_steps"] == second["metrics"]["skipped_steps"] > 0
    torch.testing.assert_close(saved(tmp_path / "unbroken"), saved(tmp_path / "one"), rtol=1e-3, atol=1e-5)
    assert_equal(saved(tmp_path / "broken"), saved(tmp_path / "unbroken"))


def test_what_cannot_be_split_stays_whole():
    plan = tensor_plan(llama(position_embedding_type="alibi", rotary_dim=None)(), 2)
    assert (len(plan.layers), plan.notices) == (
        6,
        ["attention is not split, since the alibi biases of all heads are made together"],
    )
    with pytest.raises(ValueError, match=r"nothing is left to split.*4 key and value heads.*width of 24"):
        tensor_plan(llama()(), 5)
    with pytest.raises(ValueError, match="the run has 3 devices"):
        run(path=None, tensor_parallel_size=2, trainer={"devices": 3, "accelerator": "cpu"})
