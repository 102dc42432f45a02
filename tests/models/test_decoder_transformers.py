"""The decoder against transformers' models, given the same weights."""

import pytest
import torch
import torch.nn.functional as F
import transformers

from lightning_wse.models import SequentialDecoder

SIZES = {
    "vocab_size": 61,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_heads": 4,
    "filter_size": 48,
    "max_position_embeddings": 16,
}


def randomized(**options):
    torch.manual_seed(0)
    model = SequentialDecoder(**SIZES, **options).eval()
    for parameter in model.parameters():  # Biases of 0 and norm weights of 1 would hide a mix-up.
        torch.nn.init.normal_(parameter, std=0.3)
    return model


def assert_same(model, reference, translate):
    """Compares logits, loss and gradients. `translate` only renames and rearranges, so it serves both."""
    reference.eval().load_state_dict(translate(model.state_dict()))
    tokens = torch.randint(61, (3, 13))
    mask = torch.randint(2, (3, 12))
    batch = {"input_ids": tokens[:, :-1].int(), "attention_mask": mask.int(), "labels": tokens[:, 1:].int()}
    logits = reference(tokens[:, :-1]).logits
    expected = F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:].masked_fill(mask == 0, -100))
    loss = model(batch)
    torch.testing.assert_close(model.logits(batch["input_ids"]), logits)
    torch.testing.assert_close(loss, expected)
    (loss + expected).backward()
    gradients = translate({name: p.grad for name, p in model.named_parameters(remove_duplicate=False)})
    for name, parameter in reference.named_parameters():
        torch.testing.assert_close(gradients[name], parameter.grad, msg=name)


def half_split(rows, head_size, rotary_dim):
    order = [*range(0, rotary_dim, 2), *range(1, rotary_dim, 2), *range(rotary_dim, head_size)]
    return rows.unflatten(0, (-1, head_size))[:, order].flatten(0, 1)


def as_llama(state, head_size, rotary_dim):
    names = {
        "embedding_layer.word_embeddings": "model.embed_tokens",
        "transformer_decoder": "model",
        "proj_output_dense_layer": "o_proj",
        **{f"proj_{x}_dense_layer": f"{x}_proj" for x in "qkv"},
        "norm1": "input_layernorm",
        "norm3": "post_attention_layernorm",
        "ffn.ffn.0.linear_layer_for_glu": "mlp.gate_proj",
        "ffn.ffn.0.linear_layer": "mlp.up_proj",
        "ffn.ffn.1.linear_layer": "mlp.down_proj",
    }
    result = {}
    for name, value in state.items():
        for ours, theirs in names.items():
            name = name.replace(ours, theirs)
        if not name.startswith("ln_f"):
            result[name] = half_split(value, head_size, rotary_dim) if "q_proj" in name or "k_proj" in name else value
    return result


def as_gpt2(state):
    result = {
        "transformer.wte.weight": state["embedding_layer.word_embeddings.weight"],
        "transformer.wpe.weight": state["embedding_layer.position_embeddings.embed.weight"],
        "transformer.ln_f.weight": state["ln_f.weight"],
        "transformer.ln_f.bias": state["ln_f.bias"],
        "lm_head.weight": state["lm_head.weight"],
    }
    parts = {
        "ln_1": ["norm1"],
        "ln_2": ["norm3"],
        "attn.c_attn": [f"self_attn.proj_{x}_dense_layer" for x in "qkv"],
        "attn.c_proj": ["self_attn.proj_output_dense_layer"],
        "mlp.c_fc": ["ffn.ffn.0.linear_layer"],
        "mlp.c_proj": ["ffn.ffn.1.linear_layer"],
    }
    for layer in range(2):
        for theirs, ours in parts.items():
            for kind in ("weight", "bias"):
                fused = torch.cat([state[f"transformer_decoder.layers.{layer}.{name}.{kind}"] for name in ours])
                result[f"transformer.h.{layer}.{theirs}.{kind}"] = fused.t()
    return result


LLAMA_SIZES = {
    "vocab_size": 61,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "attn_implementation": "eager",
}


@pytest.mark.parametrize(
    ("groups", "head_size", "bias", "tied", "gate", "activation"),
    [
        (2, 8, False, False, "swiglu", "silu"),
        (1, 12, True, True, "geglu", "gelu"),
        (4, 8, False, False, "reglu", "relu"),
        (2, 4, True, False, "liglu", "linear"),
    ],
)
def test_llama(groups, head_size, bias, tied, gate, activation):
    model = randomized(
        position_embedding_type="rotary",
        rotary_dim=head_size,
        rope_theta=500.0,
        attention_inner_dim=4 * head_size,
        attention_module="multiquery_attention",
        extra_attention_params={"num_kv_groups": groups},
        norm_type="rmsnorm",
        layer_norm_epsilon=1e-3,
        nonlinearity=gate,
        share_embedding_weights=tied,
        use_projection_bias_in_attention=bias,
        use_ffn_bias_in_attention=bias,
        use_ffn_bias=bias,
    )
    config = transformers.LlamaConfig(
        **LLAMA_SIZES,
        num_key_value_heads=groups,
        head_dim=head_size,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
        rms_norm_eps=1e-3,
        hidden_act=activation,
        tie_word_embeddings=tied,
        attention_bias=bias,
        mlp_bias=bias,
    )
    assert_same(model, transformers.LlamaForCausalLM(config), lambda state: as_llama(state, head_size, head_size))


def test_rotary_turns_a_quarter_of_the_head_by_default():
    model = randomized(
        position_embedding_type="rotary",
        nonlinearity="swiglu",
        share_embedding_weights=False,
        use_ffn_bias_in_attention=False,
        use_ffn_bias=False,
    )
    config = transformers.StableLmConfig(
        **LLAMA_SIZES, num_key_value_heads=4, partial_rotary_factor=0.25, use_qkv_bias=True
    )
    assert_same(model, transformers.StableLmForCausalLM(config), lambda state: as_llama(state, 8, 2))


@pytest.mark.parametrize(
    ("nonlinearity", "attention_type"),
    [
        *[(name, "scaled_dot_product") for name in ("gelu", "gelu_new", "gelu_fast", "quick_gelu", "relu", "silu")],
        ("squared_relu", "dot_product"),
    ],
)
def test_gpt2(nonlinearity, attention_type):
    config = transformers.GPT2Config(
        vocab_size=61,
        n_embd=32,
        n_layer=2,
        n_head=4,
        n_inner=48,
        n_positions=16,
        activation_function=nonlinearity.replace("squared_relu", "relu2"),
        scale_attn_weights=attention_type == "scaled_dot_product",
        attn_implementation="eager",
    )
    model = randomized(nonlinearity=nonlinearity, attention_type=attention_type)
    assert_same(model, transformers.GPT2LMHeadModel(config), as_gpt2)
