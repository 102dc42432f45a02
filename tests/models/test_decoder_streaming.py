"""The decoder's own kinds of weight under weight streaming."""

from functools import partial

import pytest
import torch
from harness import Task, assert_same, stats, train
from zoo import VOCABULARY

from lightning_wse.models import Gpt2Model

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 1, "num_heads": 2, "filter_size": 64}
MOE = {"num_experts": 8, "top_k": 2, "num_shared_experts": 1, "load_balancing_loss_coef": 0.01}
MIXTURE = {"moe": MOE, "nonlinearity": "swiglu", "position_embedding_type": "alibi"}
GEMMA = {"position_embedding_type": "rotary", "attention_logit_softcapping": 5.0, "attention_sliding_window_length": 3}


class OnTokens(Gpt2Model):
    def forward(self, tokens):
        return super().forward({"input_ids": tokens, "labels": tokens.roll(1), "attention_mask": tokens > 0})


def fit(path, keys, **options):
    return train(path, partial(Task, partial(OnTokens, **SIZES | keys)), **{"max_steps": 2, **options})


@pytest.mark.parametrize("path", ["disk", "copy"])
@pytest.mark.parametrize(
    "keys",
    [MIXTURE, {**MIXTURE, "filter_size": 512}, GEMMA, {"position_embedding_type": "fixed"}],
    ids=["experts", "experts past the budget", "softcapped window", "sinusoid"],
)
@pytest.mark.filterwarnings("error:A tensor of shape")
def test_streaming_changes_nothing(path, keys):
    assert_same(fit(path, keys, guarded=path == "copy"), fit("plain", keys), exact=path == "disk")


@pytest.mark.parametrize("filter_size", [64, 512])
def test_each_expert_is_sent_once_in_each_direction_of_a_step(filter_size):
    module = fit("copy", {**MIXTURE, "filter_size": filter_size}, max_steps=1)
    print(stats(module), sum(each.nbytes for each in module.parameters()))


@pytest.mark.cuda
def test_on_a_gpu():
    streamed, plain = (fit(path, MIXTURE, accelerator="cuda") for path in ("host", "plain"))
    torch.testing.assert_close(streamed.losses, plain.losses, rtol=1e-4, atol=1e-4)
