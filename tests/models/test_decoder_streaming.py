"""The decoder's own kinds of weight under weight streaming."""

from functools import partial

import pytest
import torch
from harness import Task, assert_same, batches, make_trainer, stats, train
from ranks import copy_of, on_ranks, rank_trainer
from zoo import VOCABULARY

from lightning_wse.models import Gpt2Model

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_heads": 2, "filter_size": 64, "max_position_embeddings": 64}
WIDE = {"filter_size": 256}  # Each tensor of experts is then larger than the budget for weights.
BALANCED = {"top_k": 2, "num_shared_experts": 1, "load_balancing_loss_coef": 0.01}
SIGMOID = {"router_selection_nonlinearity": "sigmoid", "null_expert_bias": 0.5, "moe_implementation": "functional"}
SINKHORN = {"top_k": 2, "router_selection_nonlinearity": "sinkhorn", "router_weighting_nonlinearity": "softmax"}
GEMMA = {"position_embedding_type": "rotary", "attention_logit_softcapping": 5.0, "attention_sliding_window_length": 3}


def mixture(**moe):
    return {"moe": {"num_experts": 4, **moe}, "nonlinearity": "swiglu", "position_embedding_type": "alibi"}


MODELS = {
    "experts": mixture(**BALANCED),
    "experts past the budget": mixture(**BALANCED) | WIDE,
    "sigmoid": mixture(**SIGMOID),
    "sinkhorn": mixture(**SINKHORN) | WIDE,
    "hash": mixture(routing_algorithm="hash") | WIDE,
    "softcapped window": GEMMA,
    "sinusoid": {"position_embedding_type": "fixed"},
}


class OnTokens(Gpt2Model):
    def forward(self, tokens):
        return super().forward({"input_ids": tokens, "labels": tokens.roll(1), "attention_mask": tokens > 0})


def task(keys):
    return partial(Task, partial(OnTokens, vocab_size=VOCABULARY, **SIZES | keys))


def fit(path, keys, **options):
    return train(path, task(keys), **{"max_steps": 2, **options})


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.filterwarnings("error:A tensor of shape")
def test_streaming_changes_nothing(name):
    plain = fit("plain", MODELS[name])
    assert_same(fit("disk", MODELS[name]), plain)
    assert_same(fit("copy", MODELS[name], guarded=True), plain, exact=False)


@pytest.mark.parametrize("filter_size", [512, 1024], ids=["whole", "in tiles"])
@pytest.mark.filterwarnings("error:A tensor of shape")
def test_experts_in_one_tensor_travel_no_further_than_separate_ones(filter_size):
    fused, separate = (
        stats(fit("copy", mixture(**BALANCED, moe_implementation=layout) | {"filter_size": filter_size}, max_steps=1))
        for layout in ("optimized", "functional")
    )
    assert fused["streamed_in_bytes"] < 1.2 * separate["streamed_in_bytes"]


@pytest.mark.parametrize("suffix", [".ckpt", ".mdl"])
def test_experts_resume_exactly_and_keep_their_layout(tmp_path, suffix):
    keys = MODELS["experts past the budget"] | {"dropout_rate": 0.0, "attention_dropout_rate": 0.0}
    fit("disk", keys, max_steps=1).trainer.save_checkpoint(tmp_path / f"half{suffix}")
    resumed = task(keys)()
    make_trainer("disk", max_steps=2).fit(resumed, batches(), ckpt_path=tmp_path / f"half{suffix}")
    torch.testing.assert_close(resumed.state_dict(), fit("plain", keys).state_dict(), rtol=0, atol=0, check_stride=True)


def fit_on_a_rank(path):
    torch.manual_seed(0)
    module = task(MODELS["hash"])()
    rank_trainer(path, max_steps=2).fit(module, batches())
    return copy_of(module.state_dict())


def test_two_ranks_of_hashed_experts_match_ddp():
    torch.testing.assert_close(on_ranks(fit_on_a_rank, "disk"), on_ranks(fit_on_a_rank, "plain"), rtol=0, atol=0)


@pytest.mark.cuda
def test_on_a_gpu():
    streamed, plain = (fit(path, MODELS["experts"], accelerator="cuda") for path in ("host", "plain"))
    torch.testing.assert_close(streamed.losses, plain.losses, rtol=1e-4, atol=1e-4)
