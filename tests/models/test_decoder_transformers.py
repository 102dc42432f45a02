"""The decoder against transformers' models, given the same weights."""

import pytest
import torch
import torch.nn.functional as F
import transformers

from lightning_wse.models import MptModel, ParallelDecoder, SequentialDecoder

SIZES = {
    "vocab_size": 61,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_heads": 4,
    "filter_size": 48,
    "max_position_embeddings": 16,
}


def randomized(make=SequentialDecoder, **options):
    torch.manual_seed(0)
    model = make(**SIZES | options).eval()
    for parameter in model.parameters():  # Biases of 0 and norm weights of 1 would hide a mix-up.
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.3)
    return model


def assert_same(model, reference, translate, norm_offset=0):
    """Compares logits, loss and gradients. `translate` only renames and rearranges, so it serves both."""
    reference.eval().load_state_dict(translate(model.state_dict()))
    for name, parameter in reference.named_parameters():
        parameter.data -= norm_offset * ("norm" in name)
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


LLAMA = {
    "position_embedding_type": "rotary",
    "rotary_dim": 8,
    "attention_module": "multiquery_attention",
    "extra_attention_params": {"num_kv_groups": 2},
    "norm_type": "rmsnorm",
    "layer_norm_epsilon": 1e-6,
    "nonlinearity": "swiglu",
    "share_embedding_weights": False,
    "use_projection_bias_in_attention": False,
    "use_ffn_bias_in_attention": False,
    "use_ffn_bias": False,
}
GROUPED = {**LLAMA_SIZES, "num_key_value_heads": 2, "head_dim": 8, "rms_norm_eps": 1e-6}
LONGROPE = {"long_factor": [1.0, 2.0, 3.0, 5.0], "short_factor": [1.0, 1.1, 1.2, 1.3]}


def as_grouped(state):
    return as_llama(state, 8, 8)


@pytest.mark.parametrize(
    ("kind", "factor", "longest", "extra"),
    [
        ("linear", 4.0, 16, {}),
        ("llama3", 8.0, 512, {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}),
        ("yarn", 4.0, 2048, {"original_max_position_embeddings": 512}),
        ("yarn", 2.0, 128, {"original_max_position_embeddings": 64, "beta_fast": 4.0, "beta_slow": 0.5}),
        ("longrope", 2.0, 16, {**LONGROPE, "original_max_position_embeddings": 8}),
        ("longrope", 2.0, 16, {**LONGROPE, "original_max_position_embeddings": 8, "attention_factor": 1.5}),
        ("longrope", 1.0, 16, {**LONGROPE, "original_max_position_embeddings": 16}),
    ],
)
def test_rope_scalings(kind, factor, longest, extra):
    model = randomized(
        **LLAMA,
        rope_theta=100.0,
        max_position_embeddings=longest,
        pos_scaling_type=kind,
        pos_scaling_factor=factor,
        pos_scaling_extra_args=extra,
    )
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": factor, **extra}
    config = transformers.LlamaConfig(**GROUPED, max_position_embeddings=longest, rope_parameters=rope)
    assert_same(model, transformers.LlamaForCausalLM(config), as_grouped)


def test_mistral():
    reference = transformers.MistralForCausalLM(transformers.MistralConfig(**GROUPED, sliding_window=5))
    assert_same(randomized(**LLAMA, attention_sliding_window_length=5), reference, as_grouped)


def test_mixtral():
    def translate(state):
        state = as_grouped(state)
        for layer in range(2):
            ours, theirs = f"model.layers.{layer}.ffn.", f"model.layers.{layer}.mlp."
            gate, up, down = (
                state.pop(f"{ours}experts.fused_ffns.{name}.expert_weights").transpose(0, 1)
                for name in ("0.linear_layer_for_glu", "0.linear_layer", "1.linear_layer")
            )
            state[f"{theirs}gate.weight"] = state.pop(f"{ours}gate.weight")
            state[f"{theirs}experts.gate_up_proj"] = torch.cat((gate, up), dim=1)
            state[f"{theirs}experts.down_proj"] = down
        return state

    config = transformers.MixtralConfig(**GROUPED, num_local_experts=4, experts_implementation="eager")
    model = randomized(**LLAMA, rope_theta=1e6, moe={"num_experts": 4, "top_k": 2})
    assert_same(model, transformers.MixtralForCausalLM(config), translate)


def test_gemma2():
    def translate(state):
        names = {"norm1_post": "post_attention", "norm3_post": "post_feedforward", "norm3": "pre_feedforward"}
        for ours, theirs in names.items():
            state = {name.replace(ours, f"{theirs}_layernorm"): value for name, value in state.items()}
        return as_grouped(state)

    model = randomized(
        **LLAMA | {"nonlinearity": "geglu", "share_embedding_weights": True},
        embeddings_scale=32**0.5,
        norm_first_sandwich=True,
        attention_logits_alpha=(8 / 6) ** 0.5,
        attention_logit_softcapping=0.7,
        final_logit_softcapping=1.5,
        attention_sliding_window_length=4,
        sliding_window_every_other_decoder_layer=True,
    )
    config = transformers.Gemma2Config(
        **GROUPED,
        hidden_activation="gelu",
        query_pre_attn_scalar=6,
        attn_logit_softcapping=0.7,
        final_logit_softcapping=1.5,
        sliding_window=4,
        layer_types=["full_attention", "sliding_attention"],
        pad_token_id=None,
    )
    assert_same(model, transformers.Gemma2ForCausalLM(config), translate, norm_offset=1)


def renamer(outer, blocks, inner, fuse):
    """`outer` and `inner` map our layers to theirs. `fuse` gives their attention inputs, from our Q, K and V."""
    ours = {
        "table": "embedding_layer.word_embeddings",
        "positions": "embedding_layer.position_embeddings.embed",
        "out": "self_attn.proj_output_dense_layer",
        "up": "ffn.ffn.0.linear_layer",
        "down": "ffn.ffn.1.linear_layer",
    }

    def translate(state):
        result = {}
        for kind in ("weight", "bias"):
            result |= {f"{theirs}.{kind}": state.get(f"{ours.get(x, x)}.{kind}") for x, theirs in outer.items()}
            for layer in range(2):
                prefix = f"transformer_decoder.layers.{layer}."
                found = {theirs: state.get(f"{prefix}{ours.get(x, x)}.{kind}") for x, theirs in inner.items()}
                qkv = [state.get(f"{prefix}self_attn.proj_{x}_dense_layer.{kind}") for x in "qkv"]
                found |= {} if qkv[0] is None else fuse(*qkv)
                result |= {f"{blocks}.{layer}.{name}.{kind}": value for name, value in found.items()}
        return {name: value for name, value in result.items() if value is not None}

    return translate


def by_group(groups, *qkv):
    return torch.cat([each.unflatten(0, (groups, -1)) for each in qkv], dim=1).flatten(0, 1)


OUTER = {"table": "transformer.wte", "ln_f": "transformer.ln_f", "lm_head": "lm_head"}
DENSE = {"up": "mlp.dense_h_to_4h", "down": "mlp.dense_4h_to_h"}
NORMS = {"norm1": "input_layernorm", "norm3": "post_attention_layernorm"}
GPT = {"vocab_size": 61, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_inner": 48, "n_positions": 16}


def test_starcoder():
    model = randomized(attention_module="multiquery_attention")
    config = transformers.GPTBigCodeConfig(**GPT, activation_function="gelu", multi_query=True)
    translate = renamer(
        OUTER | {"positions": "transformer.wpe"},
        "transformer.h",
        {"norm1": "ln_1", "norm3": "ln_2", "out": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"},
        lambda *qkv: {"attn.c_attn": torch.cat(qkv)},
    )
    assert_same(model, transformers.GPTBigCodeForCausalLM(config), translate)


def test_scale_by_layer_index():
    config = transformers.GPT2Config(**GPT, activation_function="gelu", scale_attn_by_inverse_layer_idx=True)
    assert_same(randomized(scale_qk_dot_by_layer_idx=True), transformers.GPT2LMHeadModel(config), as_gpt2)


def test_bloom():
    sizes = {"hidden_size": 24, "num_heads": 6, "filter_size": 96}
    model = randomized(**sizes, position_embedding_type="alibi", embedding_layer_norm=True, nonlinearity="gelu_new")
    translate = renamer(
        OUTER | {"table": "transformer.word_embeddings", "embedding_ln_f": "transformer.word_embeddings_layernorm"},
        "transformer.h",
        {**NORMS, **DENSE, "out": "self_attention.dense"},
        lambda *qkv: {"self_attention.query_key_value": by_group(6, *qkv)},
    )
    config = transformers.BloomConfig(vocab_size=61, hidden_size=24, n_layer=2, n_head=6)
    assert_same(model, transformers.BloomForCausalLM(config), translate)


@pytest.mark.parametrize(("heads", "clip"), [(4, None), (6, 0.4)])
def test_mpt(heads, clip):
    model = randomized(
        lambda **keys: MptModel(**keys).model, hidden_size=24, num_heads=heads, filter_size=None, clip_qkv=clip
    )
    translate = renamer(
        OUTER | {"ln_f": "transformer.norm_f"},
        "transformer.blocks",
        {"norm1": "norm_1", "norm3": "norm_2", "out": "attn.out_proj", "up": "ffn.up_proj", "down": "ffn.down_proj"},
        lambda *qkv: {"attn.Wqkv": torch.cat(qkv)},
    )
    config = transformers.MptConfig(
        vocab_size=61, d_model=24, n_layers=2, n_heads=heads, attn_config={"clip_qkv": clip}
    )
    assert_same(model, transformers.MptForCausalLM(config), translate)


def test_mpt_has_the_default_size_of_transformers():
    with torch.device("meta"):
        ours, theirs = MptModel(), transformers.MptForCausalLM(transformers.MptConfig())
    assert sum(each.numel() for each in ours.parameters() if each.requires_grad) == theirs.num_parameters()


NO_ATTENTION_BIAS = {"use_projection_bias_in_attention": False, "use_ffn_bias_in_attention": False}


def test_gptj():
    head = {"share_embedding_weights": False, "use_bias_in_output": True}
    model = randomized(ParallelDecoder, **NO_ATTENTION_BIAS, **head, rotary_dim=4, use_ffn_bias=True)
    translate = renamer(
        OUTER,
        "transformer.h",
        {"norm1": "ln_1", "out": "attn.out_proj", "up": "mlp.fc_in", "down": "mlp.fc_out"},
        lambda q, k, v: {"attn.q_proj": q, "attn.k_proj": k, "attn.v_proj": v},
    )
    config = transformers.GPTJConfig(**GPT, rotary_dim=4, activation_function="gelu")
    assert_same(model, transformers.GPTJForCausalLM(config), translate)


def test_gpt_neox():
    model = randomized(ParallelDecoder, use_untied_layer_norm=True, use_ffn_bias=True, share_embedding_weights=False)
    reference = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**LLAMA_SIZES))
    head = next(name for name, each in reference.named_children() if each is reference.get_output_embeddings())
    translate = renamer(
        {"table": "gpt_neox.embed_in", "ln_f": "gpt_neox.final_layer_norm", "lm_head": head},
        "gpt_neox.layers",
        {**NORMS, **DENSE, "out": "attention.dense"},
        lambda q, k, v: {"attention.query_key_value": by_group(4, half_split(q, 8, 2), half_split(k, 8, 2), v)},
    )
    assert_same(model, reference, translate)


@pytest.mark.parametrize("groups", [1, 2], ids=["7b", "40b"])
def test_falcon(groups):
    model = randomized(
        ParallelDecoder,
        **NO_ATTENTION_BIAS,
        rotary_dim=8,
        attention_module="multiquery_attention",
        extra_attention_params={"num_kv_groups": groups},
        use_untied_layer_norm=groups > 1,
    )
    norms = {"norm1": "ln_attn", "norm3": "ln_mlp"} if groups > 1 else {"norm1": "input_layernorm"}
    translate = renamer(
        OUTER | {"table": "transformer.word_embeddings"},
        "transformer.h",
        {**norms, **DENSE, "out": "self_attention.dense"},
        lambda q, k, v: {"self_attention.query_key_value": by_group(groups, *(half_split(x, 8, 8) for x in (q, k)), v)},
    )
    sizes = {key: value for key, value in LLAMA_SIZES.items() if key != "intermediate_size"}
    config = transformers.FalconConfig(
        **sizes, ffn_hidden_size=48, num_kv_heads=groups, new_decoder_architecture=groups > 1
    )
    assert_same(model, transformers.FalconForCausalLM(config), translate)
