"""The mixture of experts against a token-by-token computation."""

import pytest
import torch
import torch.nn.functional as F

from lightning_wse import _summaries
from lightning_wse.models import MoEConfig, Routing, SequentialDecoder, SparseMoEBlock

SIZES = {"vocab_size": 32, "hidden_size": 8, "num_hidden_layers": 2, "num_heads": 2, "filter_size": 6}


def block(**options):
    torch.manual_seed(0)
    moe = SparseMoEBlock(8, 6, MoEConfig(num_experts=4, **options), "swiglu", use_bias=True).double()
    for parameter in moe.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return moe


def expert(moe, index, token):
    if moe.moe.moe_implementation == "functional":
        return moe.get_submodule(f"experts.experts.{index}")(token)

    def linear(name, x):
        name = f"experts.fused_ffns.{name}.expert_"
        return moe.get_parameter(f"{name}weights")[:, index] @ x + moe.get_parameter(f"{name}biases.{index}")

    return linear("1.linear_layer", linear("0.linear_layer", token) * F.silu(linear("0.linear_layer_for_glu", token)))


def softmax(logits):
    return logits.softmax(-1)


def sinkhorn(logits):
    scores = logits.detach().exp()
    for _ in range(2):
        scores = scores / scores.sum(dim=2, keepdim=True)
        scores = scores / scores.sum(dim=1, keepdim=True)
    return scores


SINKHORN = {"router_selection_nonlinearity": "sinkhorn", "sinkhorn_n_iters": 2}


@pytest.mark.parametrize(
    ("options", "select", "weigh"),
    [
        ({"top_k": 2}, softmax, softmax),
        ({"null_expert_bias": 1.1, "num_shared_experts": 2}, softmax, softmax),
        ({"top_k": 3, "moe_implementation": "functional", "num_shared_experts": 1}, softmax, softmax),
        ({"top_k": 2, "router_selection_nonlinearity": "sigmoid"}, torch.sigmoid, torch.sigmoid),
        ({"top_k": 2, "router_weighting_nonlinearity": "sigmoid"}, softmax, torch.sigmoid),
        ({"top_k": 2, **SINKHORN}, sinkhorn, sinkhorn),
        (
            {**SINKHORN, "router_weighting_nonlinearity": "softmax", "normalize_expert_weights": False},
            sinkhorn,
            softmax,
        ),
    ],
)
def test_learned_routing(options, select, weigh):
    moe = block(**options)
    x = torch.randn(2, 5, 8, dtype=torch.float64, requires_grad=True)
    logits, rows = x @ moe.gate.weight.T, []
    for token, scores, weights in zip(
        *(each.flatten(0, 1) for each in (x, select(logits), weigh(logits))), strict=True
    ):
        chosen = scores.argsort(descending=True)[: options.get("top_k", 1)].tolist()
        total = weights[chosen].sum() + options.get("null_expert_bias", 0)
        weights = weights / total if options.get("normalize_expert_weights", True) else weights
        routed = sum(weights[index] * expert(moe, index, token) for index in chosen)
        rows.append(
            routed + sum(expert(moe, 4 + index, token) for index in range(options.get("num_shared_experts", 0)))
        )
    found, expected = moe(x), torch.stack(rows).view_as(x)
    torch.testing.assert_close(found, expected)
    gradients = [
        torch.autograd.grad(each.square().sum(), [x, *moe.parameters()], materialize_grads=True)
        for each in (found, expected)
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("layout", ["optimized", "functional"])
def test_hash_routing_gives_idle_experts_a_zero_gradient(layout):
    moe = block(routing_algorithm="hash", moe_implementation=layout)
    x, ids = torch.randn(1, 3, 8, dtype=torch.float64), torch.tensor([[9, 2, 5]])
    found = moe(x, Routing(ids))
    torch.testing.assert_close(found[0], torch.stack([expert(moe, e, x[0, i]) for i, e in enumerate([1, 2, 1])]))
    found.sum().backward()
    assert [name for name, each in moe.named_parameters() if each.grad is None] == ["gate.weight"]
    with pytest.raises(ValueError, match="needs the tokens"):
        moe(x)


def test_the_balancing_loss_is_for_each_sequence_masked_and_only_in_training():
    torch.manual_seed(0)
    moe = {"num_experts": 4, "top_k": 2, "load_balancing_loss_coef": 0.5}
    model = SequentialDecoder(**SIZES, moe=moe, dropout_rate=0.0, attention_dropout_rate=0.0, initializer_range=0.5)
    ids, mask = torch.randint(32, (3, 6)), torch.tensor([[1] * 6, [0, 1] * 3, [0] * 6])
    batch, scores, logged = {"input_ids": ids, "labels": ids, "attention_mask": mask}, [], {}
    for layer in model.transformer_decoder.layers:
        layer.ffn.gate.register_forward_hook(lambda _, args, logits: scores.append(logits.softmax(-1)))
    with _summaries.collecting(logged.__setitem__):
        loss = model(batch)
    expected = 0
    for row in range(2):
        kept = torch.cat([each[row, mask[row] == 1] for each in scores])
        shares = kept.topk(2).indices.flatten().bincount(minlength=4) / len(kept)
        expected += 0.5 * 4 * (shares * kept.mean(0)).sum() / 3
    torch.testing.assert_close(logged["expert_stats/load_balance_loss"], expected)
    logged.clear()
    with _summaries.collecting(logged.__setitem__):
        torch.testing.assert_close(loss - model.eval()(batch), expected)
    assert list(logged) == ["expert_stats/entropy_l0", "expert_stats/entropy_l1"]


def test_each_expert_is_initialised_as_a_matrix_of_its_own():
    moe = {"num_experts": 8, "gate_initializer": "ones"}
    ffn = SequentialDecoder(**SIZES, moe=moe, ffn_initializer="eye").transformer_decoder.layers[0].ffn
    assert all(
        torch.equal(each, torch.eye(6, 8)) for each in ffn.experts.fused_ffns[0].linear_layer.expert_weights.unbind(1)
    )
    assert ffn.experts.fused_ffns[1].linear_layer.expert_weights.abs().max() <= 0.02
    assert ffn.gate.weight.eq(1).all()


def test_one_expert_is_a_plain_network():
    assert list(SequentialDecoder(**SIZES, moe={"num_experts": 1}).state_dict()) == list(
        SequentialDecoder(**SIZES).state_dict()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 5}, "top_k is 5, but num_experts is only 4"),
        ({"topk": 2}, "Did you mean 'top_k'"),
        ({"num_experts": 10**6}, "the limit is 4096"),
        ({"null_expert_bias": -1}, "null_expert_bias must be at least 0"),
        ({"routing_algorithm": "hash", "top_k": 2, "num_shared_experts": 1}, "Remove top_k, num_shared_experts"),
        ({**SINKHORN, "load_balancing_loss_coef": 0.1}, "must be 0 with sinkhorn"),
        ({"gate_initializer": "norml"}, "moe.gate_initializer"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        SequentialDecoder(**SIZES, moe={"num_experts": 4, **options})


def test_sinkhorn_rounds_without_sinkhorn_are_pointed_out():
    with pytest.warns(UserWarning, match="sinkhorn_n_iters has no effect"):
        SequentialDecoder(**SIZES, moe={"num_experts": 4, "sinkhorn_n_iters": 3})
