import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from lightning_wse.models import Gpt2Model, GptjModel, ParallelDecoder, SequentialDecoder

NO_DROPOUT = {"dropout_rate": 0.0, "attention_dropout_rate": 0.0}
MUP = {"mup_base_hidden_size": 16, "mup_base_filter_size": 4}  # The model is 4 and 16 times as wide.
ROTARY = {"position_embedding_type": "rotary"}
LONGROPE = {"original_max_position_embeddings": 8, "long_factor": [2.0], "short_factor": [1.0]}
WEIGHTS = {
    "table": "embedding_layer.word_embeddings",
    "positions": "embedding_layer.position_embeddings.embed",
    "query": "transformer_decoder.layers.0.self_attn.proj_q_dense_layer",
    "attention_out": "transformer_decoder.layers.0.self_attn.proj_output_dense_layer",
    "ffn_in": "transformer_decoder.layers.0.ffn.ffn.0.linear_layer",
    "ffn_out": "transformer_decoder.layers.0.ffn.ffn.1.linear_layer",
}


def decoder(make=SequentialDecoder, **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 2, "num_heads": 4, "filter_size": 64}
    return make(**{**sizes, "max_position_embeddings": 64, **options})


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
        ("eye", 1 / 64, math.sqrt(63) / 64),
        ("kaiming_normal", 0, math.sqrt(2) / 8),
        ({"name": "kaiming_uniform", "a": 1, "mode": "fan_out"}, 0, 1 / 8),
        ("lecun_normal", 0, 1 / 8),
        ("lecun_uniform", 0, 1 / 8),
        ({"name": "variance_scaling", "scale": 4, "mode": "fan_avg", "distribution": "normal"}, 0, 2 / 8),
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
        ({"initializer": {"name": "variance_scaling", "mode": "fan"}}, "initializer: mode is 'fan'"),
        ({"num_hidden_layers": 10**9}, "the limit is 4096"),
        ({"mup_base_hidden_size": 32}, "needs both"),
        ({**MUP, "output_logits_scale": 0.5}, "Use output_logits_alpha"),
        ({"attention_sink_tokens": 2}, "needs attention_sliding_window_length"),
        ({"attention_chunk_size": 8}, "attention_chunk_size is 8, but only its default"),
        ({"extra_ffn_params": {"static_dual_expert": True}}, "extra_ffn_params"),
        ({**ROTARY, "pos_scaling_type": "yarn"}, "needs the key 'original_max_position_embeddings'"),
        ({**ROTARY, "pos_scaling_type": "llama3", "pos_scaling_extra_args": {"low_freq": 1}}, "'low_freq_factor'"),
        ({**ROTARY, "pos_scaling_type": "longrope", "pos_scaling_extra_args": LONGROPE}, "must list 2 numbers"),
        ({"make": ParallelDecoder, "position_embedding_type": "alibi"}, "position_embedding_type is 'alibi'"),
        ({"make": ParallelDecoder, "pos_scaling_type": "llama3"}, "not for parallel blocks"),
        ({"token_bytes": [1, 2]}, "each of the 64 token ids"),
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
        decoder(attention_sliding_window_length=4, attention_sink_tokens=1)(
            {**batch, "attention_span": batch["labels"]}
        )


@pytest.mark.parametrize("setting", [{"rotary_dim": 4}, {"rope_theta": 500.0}])
def test_rotary_settings_without_rotary_positions_are_pointed_out(setting):
    with pytest.warns(UserWarning, match="no effect without position_embedding_type='rotary'"):
        SequentialDecoder(vocab_size=8, hidden_size=8, num_hidden_layers=1, num_heads=1, filter_size=8, **setting)


def test_ids_outside_the_vocabulary(batch):
    with pytest.raises(ValueError, match="the id 64 in input_ids, but vocab_size is 64"):
        decoder()({**batch, "input_ids": torch.full((4, 10), 64)})
    with pytest.raises(ValueError, match="the id 70 in labels, but vocab_size is 64"):
        decoder()({**batch, "labels": torch.full((4, 10), 70)})
    with pytest.raises(ValueError, match="the id -100 in labels"):
        decoder()({**batch, "labels": torch.full((4, 10), -100)})
    with pytest.raises(ValueError, match="the id 64 in position_ids, but max_position_embeddings is 64"):
        decoder()({**batch, "position_ids": torch.full((4, 10), 64)})
    unlabelled = batch["labels"].masked_fill(batch["attention_mask"] == 0, -100)
    assert decoder()({**batch, "labels": unlabelled}) == decoder()(batch)


def test_ids_of_the_wrong_type(batch):
    with pytest.raises(ValueError, match=r"input_ids has the type torch\.uint16"):
        decoder()({**batch, "input_ids": batch["input_ids"].to(torch.uint16)})
    with pytest.raises(ValueError, match="labels is a list"):
        decoder()({**batch, "labels": batch["labels"].tolist()})


@pytest.mark.parametrize(
    "options",
    [
        {"moe": {"num_experts": 4, "top_k": 4, "load_balancing_loss_coef": 0.1}, "position_embedding_type": "alibi"},
        {**ROTARY, "norm_type": "rmsnorm", "norm_first_sandwich": True, "attention_logit_softcapping": 3.0},
    ],
)
@pytest.mark.filterwarnings("error")
def test_autocast_and_recomputed_blocks(batch, options):
    model, recomputed = (decoder(**NO_DROPOUT, **options) for _ in range(2))
    for block in recomputed.transformer_decoder.layers:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    with torch.autocast("cpu", torch.bfloat16):
        losses = model(batch), recomputed(batch)
    sum(losses).backward()
    torch.testing.assert_close(losses[0], model(batch), rtol=1e-2, atol=0)
    torch.testing.assert_close(*([each.grad for each in one.parameters()] for one in (model, recomputed)))


def test_halves_divided_by_the_mean_count_average_to_the_whole_loss(batch):
    model = decoder(Gpt2Model, **NO_DROPOUT)
    halves = [{key: value[rows] for key, value in batch.items()} for rows in (slice(2), slice(2, 4))]
    count = batch["attention_mask"].sum() / 2
    assert halves[0]["attention_mask"].sum() != count
    torch.testing.assert_close(sum(model(half, num_tokens=count) for half in halves) / 2, model(batch))


def uniform(bound):
    return {"name": "uniform", "a": -bound, "b": bound}


@pytest.mark.parametrize(
    ("options", "bounds"),
    [
        (MUP, (2, 1, 1 / 2, 1, 1 / 4)),
        ({**MUP, "initializer": uniform(6), "output_layer_initializer": uniform(20)}, (2, 3, 5, 3, 1 / 4)),
        ({**MUP, "ffn_initializer": "ones", "ffn_output_layer_initializer": uniform(24)}, (2, 1, 1 / 2, 1 / 2, 3)),
        ({"make": ParallelDecoder}, (2, 2, 2, 2, 2)),
        ({"make": ParallelDecoder, **MUP}, (2, 1, 1 / 2, 1, 1 / 4)),
        (
            {"make": ParallelDecoder, **MUP, "initializer": uniform(6), "output_layer_initializer": uniform(7)},
            (2, 6, 7, 7, 7),
        ),
    ],
)
def test_mup_and_parallel_initializers(options, bounds):
    found = weights(decoder(**options, position_embedding_type="learned", initializer_range=1.0))
    del found["positions"]
    assert [weight.abs().max().item() for weight in found.values()] == pytest.approx(bounds, rel=0.02)


@pytest.mark.parametrize(
    ("options", "plain"),
    [
        ({"output_logits_alpha": 3.0}, {"output_logits_scale": 3 / 4, "attention_logits_alpha": 1 / 4}),
        ({"scale_output_logits_by_d": False, "scale_qk_dot_by_d": False}, {"output_logits_scale": 1 / 2}),
    ],
)
def test_mup_factors(batch, options, plain):
    model, twin = decoder(**MUP, **options, initializer_range=0.5).eval(), decoder(**plain).eval()
    twin.load_state_dict(model.state_dict())
    torch.testing.assert_close(model.logits(batch["input_ids"]), twin.logits(batch["input_ids"]))
    unscaled = decoder(attention_logits_alpha=plain.get("attention_logits_alpha", 1.0)).eval()
    unscaled.load_state_dict(model.state_dict())
    expected = unscaled.logits(batch["input_ids"]) * plain["output_logits_scale"]
    torch.testing.assert_close(model.logits(batch["input_ids"]), expected)


def test_rate_groups():
    def factors(make, **options):
        return {name: factor for name, (_, factor) in decoder(make, **options).lr_adjustment_groups().items()}

    scaled = {"decoder_attention": 1 / 4, "decoder_input_ffn": 1 / 4, "decoder_output_ffn": 1 / 16, "embedding": 1}
    assert factors(Gpt2Model) == {"embedding": 1, "decoder_kernel": 1}
    assert factors(Gpt2Model, **MUP) == {**scaled, "decoder_kernel": 1}
    assert factors(GptjModel, **MUP) == scaled
    assert factors(GptjModel) == dict.fromkeys(scaled, 1)


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("positions", ["learned", "fixed", "rotary", "alibi", "relative"])
def test_packed_documents_score_as_they_do_alone(positions, window):
    model = decoder(
        position_embedding_type=positions, initializer_range=0.2, attention_sliding_window_length=window
    ).eval()
    ids, rows = torch.randint(64, (2, 9)), [(4, 1, 4), (2, 7)]
    batch = {
        "input_ids": ids,
        "labels": ids,
        "attention_mask": torch.ones(2, 9),
        "position_ids": torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows]),
        "attention_span": torch.stack([torch.cat([torch.arange(n).flip(0) for n in row]) for row in rows]),
    }
    alone = [model.logits(part[None])[0] for each, row in zip(ids, rows, strict=True) for part in each.split(row)]
    expected = F.cross_entropy(torch.cat(alone), ids.flatten(), reduction="none")
    torch.testing.assert_close(model(batch, output_token_losses=True)[1].flatten(), expected)


def test_sinks_stay_visible_outside_the_window():
    model = decoder(num_hidden_layers=1, attention_sliding_window_length=3, attention_sink_tokens=2).eval()
    model.logits(torch.arange(10)[None])[0, -1].square().sum().backward()
    seen = model.embedding_layer.position_embeddings.embed.weight.grad.any(dim=1).nonzero().flatten()
    assert seen.tolist() == [0, 1, 7, 8, 9]


@pytest.mark.parametrize(
    ("options", "masks"),
    [({}, 0), ({"attention_sliding_window_length": 10}, 0), ({"attention_sliding_window_length": 9}, 1)],
)
def test_a_dense_mask_is_made_only_where_needed_and_then_once(batch, options, masks):
    model, seen = decoder(**options), []
    for block in model.transformer_decoder.layers:
        block.self_attn.register_forward_pre_hook(
            lambda _, args, keys: seen.append(keys["attn_mask"]), with_kwargs=True
        )
    model(batch)
    assert len(set(seen) - {None}) == masks


def test_alibi_slopes_train_only_on_request_and_positions_stretch(batch):
    name = "embedding_layer.position_embed_helper.slopes"
    trained = decoder(position_embedding_type="alibi", alibi_trainable_slopes=True)
    trained(batch).backward()
    assert trained.get_parameter(name).grad.all()
    stretched = decoder(position_embedding_type="alibi", pos_scaling_factor=4.0, initializer_range=0.2).eval()
    flatter = decoder(position_embedding_type="alibi", initializer_range=0.2).eval()
    flatter.get_parameter(name).div_(4)
    torch.testing.assert_close(stretched.logits(batch["input_ids"]), flatter.logits(batch["input_ids"]))


@pytest.mark.parametrize("positions", ["fixed", "rotary", "alibi", "relative"])
def test_a_model_built_on_the_meta_device_needs_only_its_parameters(batch, positions):
    model = decoder(Gpt2Model, position_embedding_type=positions).eval()
    with torch.device("meta"):
        empty = decoder(Gpt2Model, position_embedding_type=positions).eval()
        metrics = empty.eval_metrics()
    empty.load_state_dict(model.state_dict(), assign=True)
    assert empty(batch) == model(batch)
    assert metrics["eval/lm_perplexity"].compute() == model.eval_metrics()["eval/lm_perplexity"].compute()


def test_generation_keys_are_kept():
    model = decoder(GptjModel, start_token=3, stop_sequences=[[1, 2]], top_p=0.9)
    assert (model.start_token, model.stop_sequences, model.top_p, model.loop_dim) == (3, [[1, 2]], 0.9, 1)
