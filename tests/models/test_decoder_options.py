import math

import pytest
import torch
import torch.nn.functional as F

from lightning_wse.models import SequentialDecoder

NO_DROPOUT = {"dropout_rate": 0.0, "attention_dropout_rate": 0.0}
WEIGHTS = {
    "table": "embedding_layer.word_embeddings",
    "positions": "embedding_layer.position_embeddings.embed",
    "query": "transformer_decoder.layers.0.self_attn.proj_q_dense_layer",
    "attention_out": "transformer_decoder.layers.0.self_attn.proj_output_dense_layer",
    "ffn_in": "transformer_decoder.layers.0.ffn.ffn.0.linear_layer",
    "ffn_out": "transformer_decoder.layers.0.ffn.ffn.1.linear_layer",
}


def decoder(**options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 2, "num_heads": 4, "filter_size": 64}
    return SequentialDecoder(**{**sizes, "max_position_embeddings": 64, **options})


def weights(model):
    return {short: model.get_submodule(name).weight.detach() for short, name in WEIGHTS.items()}


@pytest.fixture
def batch():
    generator = torch.Generator().manual_seed(1)
    ids, labels, mask = torch.randint(64, (3, 4, 10), generator=generator)
    return {"input_ids": ids, "labels": labels, "attention_mask": mask % 2}


def test_defaults_are_gpt2_small():
    with torch.device("meta"):
        assert sum(p.numel() for p in SequentialDecoder().parameters()) == 124_439_808


def test_loss_scaled_by_batch_size(batch):
    model = decoder(loss_scaling="batch_size", loss_weight=0.25).eval()
    labels = batch["labels"].masked_fill(batch["attention_mask"] == 0, -100)
    total = F.cross_entropy(model.logits(batch["input_ids"]).transpose(1, 2), labels, reduction="sum")
    torch.testing.assert_close(model(batch), 0.25 * total / 4)


def test_loss_weight_is_reset_under_num_tokens(batch):
    with pytest.warns(UserWarning, match="reset to 1"):
        model = decoder(loss_weight=0.5).eval()
    assert model(batch) == decoder().eval()(batch)


def test_wholly_masked_batch_has_no_gradient(batch):
    model = decoder()
    model({**batch, "attention_mask": torch.zeros(4, 10)}).backward()
    assert not any(p.grad.any() for p in model.parameters())


@pytest.mark.parametrize("rate", ["dropout_rate", "embedding_dropout_rate", "attention_dropout_rate"])
def test_each_dropout_acts_only_in_training(batch, rate):
    plain = decoder(**NO_DROPOUT)(batch)
    model = decoder(**{**NO_DROPOUT, "embedding_dropout_rate": 0.0, rate: 0.5})
    assert model(batch) != plain
    assert model.eval()(batch) == plain


def test_unset_dropouts_follow_dropout_rate(batch):
    explicit = decoder(dropout_rate=0.3, embedding_dropout_rate=0.3, attention_dropout_rate=0.3)(batch)
    assert decoder(dropout_rate=0.3, attention_dropout_rate=None)(batch) == explicit


def test_embedding_norm_and_scale_do_not_reach_the_tied_head(batch):
    model = decoder(embedding_layer_norm=True, embeddings_scale=3.0, use_bias_in_output=True).eval()
    torch.nn.init.normal_(model.lm_head.bias)
    found = weights(model)
    x = 3 * F.layer_norm(found["table"][batch["input_ids"]] + found["positions"][:10], (64,))
    expected = model.transformer_decoder(x, None) @ found["table"].T + model.lm_head.bias
    torch.testing.assert_close(model.logits(batch["input_ids"]), expected)


def test_without_positions_one_layer_ignores_the_order_of_the_past():
    model = decoder(position_embedding_type=None, num_hidden_layers=1, max_position_embeddings=2).eval()
    logits = model.logits(torch.tensor([[1, 2, 3, 4], [3, 1, 2, 4]]))
    torch.testing.assert_close(logits[0, -1], logits[1, -1])


@pytest.mark.parametrize(("norm_type", "names"), [("biasless-layernorm", ["weight"]), ("nonparametric-layernorm", [])])
def test_reduced_layer_norms(batch, norm_type, names):
    model = decoder(norm_type=norm_type).eval()
    assert list(model.ln_f.state_dict()) == names
    torch.testing.assert_close(model(batch), decoder().eval()(batch))


def test_default_initializers():
    model = decoder(share_embedding_weights=False, initializer_range=0.1)
    for name, weight in weights(model).items():
        std = 0.05 if name.endswith("_out") else 0.1
        assert weight.abs().max() <= 2 * std
        assert weight.std() == pytest.approx(0.8796 * std, rel=0.05)  # A normal cut at two deviations.
    assert model.lm_head.weight.abs().max() > 0.3
    assert not any(p.any() for name, p in model.named_parameters() if name.endswith("bias"))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"initializer": 1}, {"query": 1, "attention_out": 1, "ffn_in": 1, "ffn_out": 1}),
        ({"initializer": 1, "ffn_initializer": 2}, {"query": 1, "attention_out": 1, "ffn_in": 2, "ffn_out": 2}),
        ({"ffn_initializer": 2, "embedding_initializer": 3}, {"ffn_in": 2, "table": 3, "positions": 3}),
        ({"output_layer_initializer": 4}, {"attention_out": 4, "ffn_out": 4}),
        ({"output_layer_initializer": 4, "ffn_output_layer_initializer": 5}, {"attention_out": 4, "ffn_out": 5}),
    ],
)
def test_initializer_precedence(given, expected):
    model = decoder(**{key: {"name": "constant", "val": value} for key, value in given.items()})
    assert {name: weight[0, 0] for name, weight in weights(model).items() if weight.std() == 0} == expected


@pytest.mark.parametrize(
    ("spec", "mean", "std"),
    [
        ("normal", 0, 0.05),
        ("uniform", 0, 0.1 / math.sqrt(12)),
        ("xavier_uniform", 0, 1 / 8),
        ({"name": "glorot_normal", "gain": 2}, 0, 2 / 8),
        ({"name": "truncated_normal", "std": 1, "a": 0, "b": 50}, math.sqrt(2 / math.pi), math.sqrt(1 - 2 / math.pi)),
        ("ones", 1, 0),
    ],
)
def test_initializer_moments(spec, mean, std):
    weight = weights(decoder(initializer=spec))["query"]
    assert weight.mean() == pytest.approx(mean, abs=0.06 * std)
    assert weight.std() == pytest.approx(std, rel=0.06)


def test_a_table_of_many_chunks_is_filled_to_its_end():
    table = weights(decoder(vocab_size=20_000))["table"]
    assert table[-100:].std() == pytest.approx(0.8796 * 0.02, rel=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_heads": 5}, "hidden_size=64 must be a multiple of num_heads=5"),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be a positive integer"),
        ({"dropout_rate": 1.5}, "dropout_rate must be at least 0 and below 1"),
        ({"nonlinearity": "swigelu"}, "Did you mean 'swiglu'"),
        ({"position_embedding_type": "sideways"}, "use one of 'learned', 'rotary'"),
        ({"position_embedding_type": "rotary", "rotary_dim": 18}, "even number from 2 to 16"),
        ({"extra_attention_params": {"num_kv_groups": 2}}, "needs attention_module='multiquery_attention'"),
        ({"attention_module": "multiquery_attention", "extra_attention_params": {"groups": 2}}, "'groups'"),
        ({"attention_module": "multiquery_attention", "extra_attention_params": {"num_kv_groups": 3}}, "multiple"),
        ({"initializer": {"name": "normal", "sigma": 1}}, "initializer: .*sigma.*takes mean, std"),
        ({"ffn_initializer": {"std": 1}}, "The name of ffn_initializer is None"),
        ({"initializer": {"name": "uniform", "a": 1}}, "initializer: the lower bound"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        decoder(**options)


def test_bad_batches(batch):
    with pytest.raises(ValueError, match="10 tokens, but max_position_embeddings is 8"):
        decoder(max_position_embeddings=8)(batch)
    with pytest.raises(ValueError, match="vocab_size is 32"):
        decoder(vocab_size=32)(batch)
    with pytest.raises(ValueError, match=r"found the keys \['input_ids'\]"):
        decoder()({"input_ids": batch["input_ids"]})
    with pytest.raises(ValueError, match="share one shape"):
        decoder()({**batch, "attention_mask": torch.ones(10)})
    with pytest.raises(ValueError, match="cannot be used with packed rows"):
        decoder(attention_sliding_window_length=4)({**batch, "attention_span": batch["labels"]})


@pytest.mark.parametrize("setting", [{"rotary_dim": 4}, {"rope_theta": 500.0}])
def test_rotary_settings_without_rotary_positions_are_pointed_out(setting):
    with pytest.warns(UserWarning, match="no effect without position_embedding_type='rotary'"):
        SequentialDecoder(vocab_size=8, hidden_size=8, num_hidden_layers=1, num_heads=1, filter_size=8, **setting)
