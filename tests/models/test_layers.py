"""The public layers on their own, against torch's and transformers'."""

import math

import pytest
import torch
from torch import nn
from transformers import T5Config
from transformers.models.t5.modeling_t5 import T5Attention

from lightning_wse import models


def copy_into(reference, ours):
    """Gives torch's stack, built without biases, the weights of ours."""
    torch.manual_seed(0)
    for parameter in ours.parameters():
        nn.init.normal_(parameter, std=0.3)
    names = {
        "ffn.ffn.0.linear_layer": "linear1",
        "ffn.ffn.1.linear_layer": "linear2",
        "proj_output_dense_layer": "out_proj",
    }
    source, state = ours.state_dict(), {}
    for name, value in source.items():
        if "proj_q" in name:
            fused = torch.cat([source[name.replace("proj_q", f"proj_{x}")] for x in "qkv"])
            state[name.replace("proj_q_dense_layer.", "in_proj_")] = fused
        elif "proj_k" not in name and "proj_v" not in name:
            for old, new in names.items():
                name = name.replace(old, new)
            state[name] = value
    reference.load_state_dict(state)


OURS = {"dropout": 0.0, "norm_type": "biasless-layernorm"}
TORCH = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "bias": False}
PADDING = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])


@pytest.mark.parametrize("norm_first", [False, True])
def test_encoder(norm_first):
    ours = models.TransformerEncoder(models.TransformerEncoderLayer(8, 2, 12, **OURS, norm_first=norm_first), 2)
    layer = nn.TransformerEncoderLayer(8, 2, 12, **TORCH, norm_first=norm_first)
    reference = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    copy_into(reference, ours)
    x = torch.randn(2, 5, 8)
    for masks in ({}, {"mask": torch.eye(5, dtype=torch.bool), "src_key_padding_mask": PADDING}):
        torch.testing.assert_close(ours(x, **masks), reference(x, **masks))


@pytest.mark.parametrize("norm_first", [False, True])
def test_decoder_with_cross_attention(norm_first):
    ours = models.TransformerDecoder(
        lambda _: models.TransformerDecoderLayer(8, 2, 12, **OURS, norm_first=norm_first), 2
    )
    reference = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 12, **TORCH, norm_first=norm_first), 2)
    copy_into(reference, ours)
    x, memory = torch.randn(2, 4, 8), torch.randn(2, 5, 8)
    padding = {"memory_key_padding_mask": PADDING, "tgt_key_padding_mask": PADDING[:, :4]}
    expected = reference(x, memory, torch.ones(4, 4, dtype=torch.bool).triu(1), **padding)
    torch.testing.assert_close(ours(x, memory, **padding), expected)
    with pytest.raises(ValueError, match="Pass memory"):
        ours(x)


def test_a_wide_softcap_changes_nothing_even_where_no_key_is_visible():
    plain = models.MultiheadAttention(8, 4, num_kv_groups=2, kdim=6, vdim=6)
    capped = models.MultiheadAttention(8, 4, num_kv_groups=2, kdim=6, vdim=6, logit_softcapping=1e4)
    capped.load_state_dict(plain.state_dict())
    x, memory = torch.randn(2, 5, 8), torch.randn(2, 5, 6)
    for masks in ({}, {"is_causal": True, "key_padding_mask": ~PADDING}):
        torch.testing.assert_close(capped(x, memory, **masks), plain(x, memory, **masks))


@pytest.mark.parametrize("bidirectional", [False, True])
def test_relative_positions(bidirectional):
    config = T5Config(d_model=4, d_kv=2, num_heads=2, is_decoder=not bidirectional)
    reference = T5Attention(config, has_relative_attention_bias=True, layer_idx=0)
    ours = models.RelativePositionEmbeddingLayer(2, bidirectional_relative_attention=bidirectional)
    ours.relative_attention_bias.load_state_dict(reference.relative_attention_bias.state_dict())
    assert torch.equal(ours(torch.arange(150), torch.arange(140)), reference.compute_bias(150, 140)[0])


def test_sinusoid():
    layer = models.FixedPositionEmbeddingLayer(8, 6)
    expected = [wave(7 * frequency) for frequency in (1, 0.01, 0.0001) for wave in (math.sin, math.cos)]
    assert layer(torch.tensor(7)).tolist() == pytest.approx(expected)
    assert not layer.fpe.requires_grad


@pytest.mark.parametrize(("longest", "amplitude"), [(8, 1.25), (16, 1.5)])
def test_longrope_takes_each_of_its_two_amplitudes(longest, amplitude):
    extra = {"long_factor": [2], "short_factor": [1], "long_mscale": 1.5, "short_mscale": 1.25}
    helper = models.RotaryPositionEmbeddingHelper(
        longest, 2, pos_scaling_type="longrope", pos_scaling_extra_args={**extra, "original_max_position_embeddings": 8}
    )
    assert helper(torch.arange(3)).apply(torch.ones(1, 3, 1, 2)).norm(dim=-1).flatten() / 2**0.5 == pytest.approx(
        [amplitude] * 3
    )


def test_an_encoder_mask_keeps_packed_documents_apart():
    mask = models.create_attention_mask(torch.arange(5), causal=False, attention_span=torch.tensor([[1, 0, 2, 1, 0]]))
    assert torch.equal(mask.exp()[0, 0], torch.block_diag(torch.ones(2, 2), torch.ones(3, 3)))


def test_a_deep_feed_forward_network():
    ours = models.FeedForwardNetwork(4, [6, 5, 3], ["relu", "tanh", None], [None, 0.5, None], use_bias=True)
    first, second, third = (layer.linear_layer for layer in ours.ffn)
    reference = nn.Sequential(first, nn.ReLU(), second, nn.Tanh(), nn.Dropout(0.5), third)
    x, results = torch.randn(7, 4), []
    for network in (ours, reference):
        torch.manual_seed(0)
        results.append(network(x))
    assert torch.equal(*results)
    with pytest.raises(ValueError, match="an item for each of 2"):
        models.FeedForwardNetwork(4, [6, 4], ["relu"])
