"""Every family, in and out, against transformers' own logits."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
import transformers
from hf_models import IDS, assert_same_logits, checkpoint, convert, error_of, logits, reloaded, scramble, tiny
from safetensors.torch import load_file, save_file

from lightning_wse.formats import _hf_folder, load_mdl, save_mdl
from lightning_wse.formats._hf_export import as_transformers
from lightning_wse.formats._model import Model
from lightning_wse.models import Gpt2Model, LanguageModel, PretrainedLanguageModel, make_model_lora
from lightning_wse.models._description import describe
from lightning_wse.models._hf._families import FAMILIES
from lightning_wse.models._keys import expected_weights

ORIGINAL = "original_max_position_embeddings"
LONGROPE = {"long_factor": [1.0, 2.0, 3.0, 5.0], "short_factor": [1.0, 1.1, 1.2, 1.3], ORIGINAL: 16}


def rope(kind, **options):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **options}}


VARIANTS = {
    **{kind: (kind, {}) for kind in FAMILIES},
    "gpt2-scales": ("gpt2", {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True, "n_inner": 40}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 12, "tie_word_embeddings": True}),
    "linear": ("llama", rope("linear", factor=4.0)),
    "llama3": ("llama", rope("llama3", factor=2.0, low_freq_factor=1.0, high_freq_factor=3.0, **{ORIGINAL: 16})),
    "yarn": ("llama", rope("yarn", factor=2.0, beta_fast=2.0, **{ORIGINAL: 16})),
    "yarn-mscale": ("llama", rope("yarn", factor=2.0, mscale=3.0, mscale_all_dim=0.5, **{ORIGINAL: 16})),
    "longrope": ("llama", rope("longrope", factor=2.0, **LONGROPE)),
    "dynamic": ("llama", rope("dynamic", factor=2.0) | {"max_position_embeddings": 16}),
    "gemma2-odd": ("gemma2", {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}),
    "mpt-clipped": ("mpt", {"attn_config": {"clip_qkv": 0.4, "softmax_scale": 0.2}}),
    "bigcode-heads": ("gpt_bigcode", {"multi_query": False}),
    "neox-sequential": ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False}),
    "falcon-40b": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon-11b": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2, "num_ln_in_parallel_attn": 1}),
    "falcon-rw": ("falcon", {"alibi": True, "parallel_attn": False, "multi_query": False, "bias": True}),
}


@pytest.mark.parametrize(("kind", "changes"), VARIANTS.values(), ids=VARIANTS)
def test_a_model_goes_through_every_format_and_comes_back(kind, changes):
    original = tiny(kind, "hf", **changes)
    convert("hf", "a.mdl")
    convert("a.mdl", "b.ckpt")
    convert("b.ckpt", "back")
    native = LanguageModel.load_from_checkpoint("b.ckpt", weights_only=True)
    # Two scalings depend on the length.
    for ids in (IDS[:, :9], IDS):
        assert_same_logits(native, original, ids)
    assert_same_logits(reloaded("back"), original)
    torch.testing.assert_close(
        load_file("back/model.safetensors"), load_file("hf/model.safetensors"), rtol=0, atol=2e-7
    )
    written, read = (json.loads(Path(each, "config.json").read_text()) for each in ("back", "hf"))
    older = {"rope_theta", "rope_scaling", "rotary_emb_base", "rotary_pct", ORIGINAL}
    assert {key: value for key, value in written.items() if key not in older} == read
    if "rope_parameters" in read:
        # transformers 4 has only the older keys to go by.
        del written["rope_parameters"]
        assert transformers.AutoConfig.for_model(**written).rope_parameters == read["rope_parameters"]
        assert reloaded("back").config.rope_parameters == read["rope_parameters"]

    # A recipe that spells the keys out has no original config to fall back on.
    save_mdl({"model": native.state_dict(), "__metadata__": load_mdl("a.mdl")["__metadata__"]}, "bare.mdl")
    convert("bare.mdl", "afresh")
    for ids in (IDS[:, :9], IDS):
        assert_same_logits(reloaded("afresh"), native, ids)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAMILIES)
def test_the_default_config_makes_the_round_trip_at_full_size(kind):
    config = transformers.AutoConfig.for_model(kind)
    config.save_pretrained("hf")
    with torch.device("meta"):
        ours, theirs = PretrainedLanguageModel(pretrained="hf"), transformers.AutoModelForCausalLM.from_config(config)
    assert sum(each.numel() for each in ours.parameters() if each.requires_grad) == theirs.num_parameters()
    weights = expected_weights(ours.model.config)
    exported = as_transformers(Model(describe(ours), weights), None).model
    assert sum(each.shape.numel() for each in exported.weights.values()) == theirs.num_parameters()
    stored = json.loads(Path("hf/config.json").read_text())
    del stored["transformers_version"]
    assert exported.description.config == stored | {"architectures": [type(theirs).__name__]}

    afresh = as_transformers(Model(dataclasses.replace(describe(ours), origin=None), weights), None).model
    assert afresh.description.config["model_type"] == kind
    changed = {key for key, value in stored.items() if afresh.description.config[key] != value}
    # The tokenizer's ids, and other spellings of the same value.
    assert {key for key in changed if not key.endswith("token_id")} <= {"n_inner", "head_dim"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published_models(name, hub):
    original = transformers.AutoModelForCausalLM.from_pretrained(hub(name), dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer("Weights stream through the device, one layer at a time. " * 8, return_tensors="pt").input_ids
    convert(name, "a.mdl")
    convert("a.mdl", "b.ckpt")
    convert("b.ckpt", "back")
    assert_same_logits(LanguageModel.load_from_checkpoint("b.ckpt", weights_only=True), original, ids)
    exported = transformers.AutoModelForCausalLM.from_pretrained("back", dtype=torch.float32)
    assert torch.equal(logits(exported, ids), logits(original, ids))
    assert transformers.AutoTokenizer.from_pretrained("back").chat_template == tokenizer.chat_template
    assert checkpoint("diff", name, "back") == 0


def test_shards_are_read_and_written_and_keep_their_precision(monkeypatch):
    original = tiny("gemma2", "hf", dtype=torch.bfloat16, saving={"max_shard_size": "20KB"})
    monkeypatch.setattr(_hf_folder, "SHARD_BYTES", 15_000)
    convert("hf", "a.ckpt")
    convert("a.ckpt", "back")
    assert min(len(list(Path(each).glob("*.safetensors"))) for each in ("hf", "back")) > 2
    exported = transformers.AutoModelForCausalLM.from_pretrained("back")
    torch.testing.assert_close(exported.state_dict(), original.state_dict(), rtol=0, atol=0)
    convert("hf", "same.mdl", "--dtype", "bfloat16")
    convert("same.mdl", "again")
    torch.testing.assert_close(reloaded("again").state_dict(), reloaded("hf").state_dict(), rtol=0, atol=0)
    convert("hf", "wide.mdl", "--dtype", "float32")
    assert {each.dtype for each in load_mdl("wide.mdl")["model"].values()} == {torch.float32}


def test_older_and_newer_spellings_of_the_weights():
    headless = tiny("gpt2", "gpt2")
    weights = {name.removeprefix("transformer."): each for name, each in load_file("gpt2/model.safetensors").items()}
    save_file(weights | {"h.0.attn.bias": torch.ones(1, 1, 32, 32)}, "gpt2/model.safetensors")
    assert_same_logits(PretrainedLanguageModel(pretrained="gpt2"), headless)
    fused = tiny("mixtral", "mixtral", saving={"save_original_format": False})
    for layout in ("optimized", "functional"):
        module = PretrainedLanguageModel(pretrained="mixtral", overrides={"moe": {"moe_implementation": layout}})
        assert_same_logits(module, fused)


SIZES = {"vocab_size": 61, "hidden_size": 32, "num_hidden_layers": 2, "num_heads": 4, "filter_size": 128}
LLAMA = {"position_embedding_type": "rotary", "rotary_dim": 8, "norm_type": "rmsnorm", "nonlinearity": "swiglu"}
NO_BIAS = dict.fromkeys(("use_projection_bias_in_attention", "use_ffn_bias_in_attention", "use_ffn_bias"), False)
MUP = {"mup_base_hidden_size": 8, "mup_base_filter_size": 8, "output_logits_alpha": 1.5, "embeddings_scale": 3.0}
OLDER_MUP = {"output_logits_scale": 0.25, "embeddings_scale": 3.0, "scale_qk_dot_by_d": True}
BLOOM = {"position_embedding_type": "alibi", "embedding_layer_norm": True, "nonlinearity": "gelu_new"}


def saved(keys, lora=None):
    """As an earlier release saved it, with only the hyperparameters."""
    module = LanguageModel(**SIZES | keys)
    scramble(make_model_lora(module, lora) if lora else module)
    torch.save({"state_dict": module.state_dict(), "hyper_parameters": SIZES | keys}, "a.ckpt")
    return module


@pytest.mark.parametrize(
    ("keys", "kind"),
    [
        (MUP | {"attention_logits_alpha": 2.0}, "gpt2"),
        (OLDER_MUP | NO_BIAS | {"norm_type": "biasless-layernorm"}, "gpt2"),
        (LLAMA | MUP | {"scale_qk_dot_by_layer_idx": True, "use_ffn_bias_in_attention": False}, "llama"),
        (LLAMA | OLDER_MUP | {"share_embedding_weights": False}, "llama"),
        (LLAMA | {"pos_scaling_type": "longrope", "pos_scaling_extra_args": LONGROPE}, "llama"),
        (LLAMA | {"pos_scaling_type": "llama3", "pos_scaling_factor": 8}, "llama"),
        (LLAMA | NO_BIAS | MUP | {"norm_first_sandwich": True, "final_logit_softcapping": 2}, "gemma2"),
        (LLAMA | NO_BIAS | {"moe": {"num_experts": 3, "top_k": 2, "moe_implementation": "functional"}}, "mixtral"),
        (BLOOM | MUP, "bloom"),
        (MUP | NO_BIAS | {"parallel_blocks": True, "use_bias_in_output": True}, "gptj"),
    ],
)
def test_factors_are_folded_in_and_missing_biases_are_zeros(keys, kind):
    module = saved(keys)
    convert("a.ckpt", "hf")
    exported = reloaded("hf")
    assert exported.config.model_type == kind
    assert exported.config.tie_word_embeddings == module.model.config.share_embedding_weights
    for ids in (IDS[:, :9], IDS):
        assert_same_logits(exported, module, ids)
    assert checkpoint("diff", "a.ckpt", "hf") == 0


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"position_embedding_type": "relative"}, "position_embedding_type='relative'"),
        (BLOOM | {"nonlinearity": "gelu"}, "nonlinearity='gelu'"),
        (BLOOM | {"alibi_trainable_slopes": True}, "alibi_trainable_slopes=True"),
        (LLAMA | {"rotary_dim": 4}, "LlamaForCausalLM, cannot express rotary_dim=4 (it has 8). Keep"),
        (LLAMA | NO_BIAS | {"attention_sliding_window_length": 4, "attention_sink_tokens": 2}, "attention_sink_tokens"),
        (LLAMA | NO_BIAS | {"moe": {"num_experts": 3, "num_shared_experts": 1}}, "moe.num_shared_experts=1"),
        (
            LLAMA
            | {"pos_scaling_type": "yarn", "pos_scaling_factor": 2}
            | {"pos_scaling_extra_args": {ORIGINAL: 512, "extrapolation_factor": 0.5}},
            "extrapolation_factor",
        ),
    ],
)
def test_what_transformers_cannot_express_is_refused_by_name(keys, named, capsys):
    saved(keys)
    assert named in error_of(capsys, "checkpoint", "convert", "a.ckpt", "hf")
    assert [each.name for each in Path().iterdir()] == ["a.ckpt"]


@pytest.mark.parametrize(
    ("kind", "changes", "named"),
    [
        ("qwen2", {}, "no model_type 'qwen2'"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "apply_residual_connection_post_layernorm=True"),
        ("mpt", {"attn_config": {"alibi_bias_max": 16}}, "attn_config.alibi_bias_max=16"),
        ("gptj", {"scale_attn_weights": False}, "scale_attn_weights=False"),
        ("falcon", {"alibi": True}, "alibi=True with parallel_attn=True"),
        ("llama", {"hidden_act": "laplace"}, "hidden_act='laplace'"),
        ("llama", rope("yarn", factor=2.0, truncate=False, **{ORIGINAL: 1024}), "truncate=False"),
    ],
)
def test_what_the_decoder_cannot_express_is_refused_by_name(kind, changes, named, capsys):
    transformers.AutoConfig.for_model(kind, **changes).save_pretrained("hf")
    assert named in error_of(capsys, "checkpoint", "convert", "hf", "a.mdl")


def test_dropout_without_a_place_is_named(capsys):
    saved(LLAMA | {"dropout_rate": 0.2})
    convert("a.ckpt", "hf")
    assert "LlamaForCausalLM has no place for dropout_rate=0.2" in capsys.readouterr().err


def test_adapters_whose_settings_are_not_stored_take_a_config(capsys):
    lora = {"r": 2, "alpha": 5}
    module = saved(LLAMA, lora)
    assert "--config" in error_of(capsys, "checkpoint", "convert", "a.ckpt", "hf")
    Path("params.yaml").write_text(json.dumps({"model": SIZES | LLAMA | {"lora_params": lora}}))
    convert("a.ckpt", "hf", "--config", "params.yaml")
    assert_same_logits(reloaded("hf"), module)


@pytest.mark.parametrize(("run", "kind"), [("gpt3_mup", "gpt2"), ("llama", "llama"), ("mixtral", "mixtral")])
def test_model_zoos_checkpoints_give_the_logits_that_it_recorded(run, kind, shared):
    import h5py

    folder = shared / "golden" / "runs" / run
    convert(folder / "checkpoint_0.mdl", "hf")
    with h5py.File(min((folder / "data" / "train").glob("*.h5"))) as file:
        ids = torch.tensor(file["data"][:1, 0]).long()
    exported = reloaded("hf")
    recorded = json.loads((folder / "expected.json").read_text())["phases"][0]["first_batch_logits"]
    assert exported.config.model_type == kind
    torch.testing.assert_close(
        logits(exported, ids)[0, [0, -1], :16], torch.tensor([*recorded.values()]), rtol=0, atol=2e-5
    )


def test_model_zoos_masks_are_applied_and_its_btlm_is_refused(shared, capsys):
    runs = shared / "golden" / "runs"
    convert(runs / "gpt2_sparse" / "checkpoint_0.mdl", "hf", "--config", runs / "gpt2_sparse" / "params.yaml")
    assert (load_file("hf/model.safetensors")["transformer.h.0.mlp.c_fc.weight"] == 0).float().mean() == 0.5
    assert "nonlinearity='swiglu'" in error_of(capsys, "checkpoint", "convert", runs / "btlm" / "checkpoint_0.mdl", "b")


def test_a_converted_mdl_has_the_keys_and_weights_of_a_model_zoo_model():
    original = tiny("gemma2", "hf")
    convert("hf", "a.mdl")
    state = load_mdl("a.mdl")
    keys = state["__metadata__"][-1]["params"]["trainer"]["init"]["model"]
    assert (keys.pop("name"), keys["sliding_window_layers"], keys["nonlinearity"]) == ("gemma2", [0, 2], "geglu_tanh")
    model = Gpt2Model(**keys)
    model.load_state_dict(state["model"])
    assert_same_logits(model, original)


def test_windows_by_layer_are_checked():
    window = {"attention_sliding_window_length": 4}
    with pytest.raises(ValueError, match="from 0 to 1"):
        Gpt2Model(**SIZES, **window, sliding_window_layers=[2])
    with pytest.raises(ValueError, match="not both"):
        Gpt2Model(**SIZES, **window, sliding_window_layers=[0], sliding_window_every_other_decoder_layer=True)
