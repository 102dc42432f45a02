import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from family_checks import assert_overfits, assert_streams_exactly

from lightning_wse.callbacks._parts import split
from lightning_wse.models import T5ForConditionalGeneration
from lightning_wse.optim._groups import rate_factors

TINY = {"src_vocab_size": 20, "extra_ids": 4, "d_model": 16, "d_kv": 6, "d_ff": 24, "num_heads": 2}
TINY |= {"encoder_num_hidden_layers": 1, "decoder_num_hidden_layers": 2, "dropout_rate": 0.0}
ORIGINAL = {"position_embedding_type": "fixed", "norm_type": "layernorm", "use_pre_encoder_decoder_layer_norm": False}
ORIGINAL |= {"use_ffn_bias": True, "use_transformer_initialization": True}
MUP = {"mup_base_d_model": 4, "mup_base_d_ff": 3, "embeddings_alpha": 1.5, "output_logits_alpha": 2.5}
MUP |= {"encoder_attention_logits_alpha": 4.0, "decoder_attention_logits_alpha": 3.0}


def tiny(**keys):
    torch.manual_seed(0)
    return T5ForConditionalGeneration(**TINY | keys)


def batch_of():
    generator = torch.Generator().manual_seed(1)
    source, target = (torch.randint(24, (3, size), generator=generator, dtype=torch.int32) for size in (7, 6))
    return {
        "input_ids": source,
        "attention_mask": (torch.arange(7) < torch.tensor([[7], [4], [2]])).int(),
        "decoder_input_ids": target[:, :-1],
        "decoder_attention_mask": (torch.arange(5) < torch.tensor([[2], [5], [4]])).int(),
        "labels": target[:, 1:],
    }


def logits_of(model, batch):
    return model.logits(batch["input_ids"], batch["decoder_input_ids"], batch["attention_mask"])


def written_out(model, batch, *, embeddings=1.0, qkv=1.0, scores, logits, activations=(F.relu, F.relu)):
    """A post-norm encoder-decoder with sinusoids, from the state dict alone."""
    state = {name.removeprefix("model."): each for name, each in model.state_dict().items()}

    def dense(x, name):
        return F.linear(x, state[f"{name}.weight"], state.get(f"{name}.bias"))

    def norm(x, name):
        return F.layer_norm(x, (16,), state[f"{name}.weight"], state[f"{name}.bias"])

    def attend(x, keys, name, seen, scale):
        q, k, v = (
            qkv * dense(each, f"{name}.proj_{letter}_dense_layer").unflatten(-1, (2, 6)).transpose(1, 2)
            for each, letter in zip((x, keys, keys), "qkv", strict=True)
        )
        weights = (q @ k.mT * scale).masked_fill(~seen, -math.inf).softmax(-1)
        return dense((weights @ v).transpose(1, 2).flatten(2), f"{name}.proj_output_dense_layer") / qkv

    def feed(x, name, activation):
        return dense(activation(dense(x, f"{name}.ffn.ffn.0.linear_layer")), f"{name}.ffn.ffn.1.linear_layer")

    def embed(ids, stack):
        angles = torch.arange(ids.shape[1])[:, None] * 10000 ** (-torch.arange(8) / 7)
        waves = torch.stack((angles.sin(), angles.cos()), -1).flatten(1)
        return (state[f"{stack}_embeddings.word_embeddings.weight"][ids] + waves) * embeddings

    seen, at = batch["attention_mask"].bool()[:, None, None], "encoder.layers.0"
    x = embed(batch["input_ids"], "encoder")
    x = norm(x + attend(x, x, f"{at}.self_attn", seen, scores[0]), f"{at}.norm1")
    memory = norm(norm(x + feed(x, at, activations[0]), f"{at}.norm2"), "encoder.norm")
    x = embed(batch["decoder_input_ids"], "decoder")
    for at in ("decoder.layers.0", "decoder.layers.1"):
        x = norm(x + attend(x, x, f"{at}.self_attn", torch.ones(5, 5).tril().bool(), scores[1]), f"{at}.norm1")
        x = norm(x + attend(x, memory, f"{at}.multihead_attn", seen, scores[1]), f"{at}.norm2")
        x = norm(x + feed(x, at, activations[1]), f"{at}.norm3")
    return dense(norm(x, "decoder.norm"), "lm_head") * logits


@pytest.mark.parametrize(
    ("keys", "factors"),
    [
        ({}, {"scores": [6**-0.5] * 2, "logits": 1 / 4}),
        (
            {"share_embedding_weights": False, "share_encoder_decoder_embedding": False, "tgt_vocab_size": 30},
            {"scores": [6**-0.5] * 2, "logits": 1},
        ),
        (
            {"decoder_nonlinearity": "silu", "use_transformer_initialization": False},
            {"scores": [1, 1], "logits": 1 / 4, "activations": (F.relu, F.silu)},
        ),
        (MUP, {"embeddings": 6, "qkv": 0.5, "scores": [4 / 6, 3 / 6], "logits": 2.5 / 2}),
        (
            MUP | {"scale_output_logits_by_d": True, "scale_decoder_qk_dot_by_d": False},
            {"embeddings": 6, "qkv": 0.5, "scores": [4 / 6, 3 / 6**0.5], "logits": 2.5 / 4},
        ),
    ],
)
def test_the_logits_are_those_of_the_formulas(keys, factors):
    model, batch = tiny(**ORIGINAL | keys, use_projection_bias_in_attention=True), batch_of()
    for each in (each for each in model.parameters() if each.requires_grad):
        each.detach().add_(0.3 * torch.randn_like(each))
    torch.testing.assert_close(logits_of(model, batch), written_out(model, batch, **factors), atol=3e-5, rtol=0)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(
    ("keys", "extra", "factor"),
    [
        ({"lm_loss_weight": 0.2}, {}, 0.2 / 3),
        ({"mlm_loss_scaling": "num_masked"}, {}, 1 / 11),
        ({"mlm_loss_scaling": "precomputed_num_masked", "lm_loss_weight": 0.2}, {}, 0.2 / 3),
        ({"mlm_loss_scaling": "precomputed_num_masked"}, {"loss_weight": torch.full((3, 1), 3 / 11)}, 1 / 11),
    ],
)
def test_the_loss_is_scaled_and_micro_batches_add_up_to_it(keys, extra, factor, smoothing):
    model, batch = tiny(**keys, label_smoothing=smoothing), batch_of() | extra
    batch["labels"] = batch["labels"].masked_fill(batch["decoder_attention_mask"] == 0, -100)
    logits = logits_of(model, batch).mT
    expected = factor * F.cross_entropy(logits, batch["labels"].long(), reduction="sum", label_smoothing=smoothing)
    torch.testing.assert_close(model(batch), expected)
    torch.testing.assert_close(sum(model(part.batch) * part.share for part in split(model, batch, 2)), expected)


def test_metrics_count_the_target_tokens_of_validation():
    model, batch = tiny(label_smoothing=0.1, lm_loss_weight=0.3), batch_of()
    logits, scored = logits_of(model, batch), batch["decoder_attention_mask"].bool()
    model(batch)
    batch["labels"] = torch.cat((logits.argmax(-1)[:1], (logits.argmax(-1)[1:] + 1) % 24))
    model.eval()(batch)
    found = {tag: float(each.compute()) for tag, each in model.eval_metrics().items()}
    perplexity = F.cross_entropy(logits[scored], batch["labels"][scored]).exp().item()
    assert found == pytest.approx({"eval/accuracy_lm": 2 / 11, "eval/perplexity_lm": perplexity}, rel=1e-5)
    assert tiny(compute_eval_metrics=False).eval_metrics() == {}


@pytest.mark.parametrize(
    ("keys", "spreads"),
    [
        ({"initializer_factor": 2.0}, [2, 2 / 32, 2 / 8, 2 / 8, 2 / 8, 2 / 16]),
        ({"use_transformer_initialization": True}, [0.88, 1 / 96, 1 / 24, 1 / 24, 160**-0.5, 160**-0.5]),
        (MUP, [1 / 8, 1 / 32, 1 / 8, 4 / 8, 1 / 8, 4 / 16]),
    ],
)
def test_weights_start_with_model_zoos_spreads(keys, spreads):
    model = tiny(**keys, d_model=64, d_kv=16, num_heads=4, d_ff=256, src_vocab_size=100).model
    block = model.decoder.layers[1]
    cross, (first, second) = block.multihead_attn, block.ffn.ffn
    layers = [model.lm_head, cross.proj_q_dense_layer, cross.proj_v_dense_layer, cross.proj_output_dense_layer]
    layers += [first.linear_layer, second.linear_layer]
    assert [each.weight.std().item() for each in layers] == pytest.approx(spreads, rel=0.05)


def test_mup_sets_each_weights_rate():
    model = tiny(**MUP, share_embedding_weights=False, use_ffn_bias=True, encoder_nonlinearity="swiglu")
    factors = rate_factors(model)
    for name, each in model.named_parameters():
        expected = 1 / 4 if "ffn.0" in name else 1 / 8 if "ffn.1" in name else 1 / 2
        assert factors[each] == (expected if each.ndim == 2 else 1), name


def test_each_dropout_key_reaches_both_stacks():
    keys = {"dropout_rate": 0.5, "relu_dropout_rate": 0.2, "use_pre_encoder_decoder_dropout": True}
    model = tiny(**keys, use_dropout_outside_residual_path=False).model
    assert [each.layers[0].ffn.ffn[0].dropout_rate for each in (model.encoder, model.decoder)] == [0.2, 0.2]
    assert [model.encoder_embeddings.dropout.p, model.decoder_embeddings.dropout.p, model.dropout.p] == [0.75, 0.75, 0]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("keys", [{}, ORIGINAL, MUP, {"position_embedding_type": "learned_absolute"}])
def test_it_overfits_and_streams_exactly(keys):
    assert_overfits(partial(T5ForConditionalGeneration, **TINY | keys), batch_of(), steps=60, rate=2e-2)
    assert_streams_exactly(partial(T5ForConditionalGeneration, **TINY | keys | {"dropout_rate": 0.1}), batch_of())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"d_kv": 0}, "d_kv must be a positive integer"),
        ({"decoder_num_hidden_layers": 10**9}, "the limit is"),
        ({"extra_ids": -1}, "extra_ids must be"),
        ({"label_smoothing": 1.0}, "label_smoothing must be"),
        ({"decoder_nonlinearity": "gleu"}, "decoder_nonlinearity is 'gleu'"),
        ({"position_embedding_type": "learned"}, "Did you mean 'learned_absolute'"),
        ({"relative_attention_num_buckets": 2}, "at least 4"),
        ({"tgt_vocab_size": 30}, "Set share_encoder_decoder_embedding to false"),
        ({"mup_base_d_model": 4}, "needs both"),
        (MUP | {"mup_base_d_kv": 4}, "mup_base_d_kv is not supported"),
    ],
)
def test_bad_keys_are_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        tiny(**keys)


@pytest.mark.parametrize(
    "keys",
    [
        {"embeddings_alpha": 2.0},
        {"scale_encoder_qk_dot_by_d": True},
        {"lm_loss_weight": 0.5, "mlm_loss_scaling": "num_masked"},
        {"use_ffn_bias": True, "encoder_nonlinearity": "gelu"},
    ],
)
def test_a_key_without_effect_is_named(keys):
    with pytest.warns(UserWarning, match=f"{next(iter(keys))} has no effect"):
        tiny(**keys)


@pytest.mark.parametrize(
    ("keys", "changes", "message"),
    [
        ({}, {"decoder_input_ids": None}, "Use this model's data processor"),
        ({}, {"labels": torch.zeros(3, 4).long()}, "must share a shape"),
        ({}, {"labels": torch.full((3, 5), 24)}, "id 24 in labels, but tgt_vocab_size plus extra_ids is 24"),
        ({}, {"input_ids": torch.full((3, 7), 24)}, "id 24 in input_ids, but src_vocab_size"),
        ({}, dict.fromkeys(("input_ids", "attention_mask"), torch.ones(1, 7).long()), "a row for each sample"),
        (ORIGINAL | {"tgt_max_position_embeddings": 4}, {}, "5 tokens a row, but tgt_max_position_embeddings is 4"),
    ],
)
def test_bad_batches_are_refused(keys, changes, message):
    with pytest.raises(ValueError, match=message):
        tiny(**keys)(batch_of() | changes)
