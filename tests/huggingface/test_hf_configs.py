"""Unusual configs and `overrides`, which must mean to us what they mean to transformers."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from hf_models import IDS, assert_same_logits, checkpoint, convert, edit, error_of, logits, reloaded, tiny
from hf_recipes import BOTH, export, recipe

from lightning_wse.cli import main
from lightning_wse.models import PretrainedLanguageModel

ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 16}


def theirs(**overrides):
    return PretrainedLanguageModel(pretrained="hf", implementation="transformers", overrides=overrides)


def test_a_mistral_with_layer_types_is_a_ministral():
    tiny("mistral", "hf")
    edit("hf/config.json", layer_types=["full_attention", "sliding_attention"])
    assert_same_logits(theirs(), reloaded("hf"))


def test_a_config_may_hold_infinity():
    original = tiny("mamba2", "hf")
    assert "__float__" in Path("hf/config.json").read_text()
    assert_same_logits(theirs(), original)
    convert("hf", "out")
    assert_same_logits(reloaded("out"), original)


def test_an_encoder_must_be_made_causal():
    tiny("bert", "hf")
    with pytest.raises(ValueError, match="is_decoder: true"):
        theirs()
    causal = theirs(is_decoder=True)
    torch.testing.assert_close(logits(causal)[:, :9], logits(causal, IDS[:, :9]), rtol=0, atol=1e-4)


@BOTH
def test_the_original_length_may_lie_outside_the_rope_keys(implementation, base):
    scaling = {"type": "longrope", "long_factor": [1.0, 2.0, 3.0, 5.0], "short_factor": [1.0, 1.1, 1.2, 1.3]}
    edit("base/config.json", rope_parameters=None, rope_scaling=scaling, **{ORIGINAL: 16})
    assert_same_logits(PretrainedLanguageModel(pretrained="base", implementation=implementation), reloaded("base"))
    key = "pos_scaling_extra_args" if implementation == "native" else "rope_parameters"
    overrides = {key: {name: scaling[name] for name in ("long_factor", "short_factor")} | {ORIGINAL: 8}}
    assert main(["fit", recipe(implementation, [export()]), f"--model.overrides={json.dumps(overrides)}"]) == 0
    assert reloaded("export").config.rope_parameters[ORIGINAL] == 8
    assert checkpoint("diff", "out/checkpoints/epoch=0-step=2.ckpt", "export") == 0


@pytest.mark.parametrize(
    ("implementation", "bare", "whole"),
    [
        ("native", {"pos_scaling_factor": 2}, {"pos_scaling_factor": 64, "pos_scaling_type": "llama3"}),
        ("transformers", {"rope_parameters": {"factor": 2.0}}, {"rope_parameters": {"factor": 64.0, "type": "llama3"}}),
    ],
)
def test_a_factor_alone_does_not_replace_the_models_own(implementation, bare, whole):
    tiny("llama", "hf", rope_parameters=LLAMA3.copy())
    with pytest.raises(ValueError, match=r"scaled already, 'llama3' by 32.0, and .*factor 2"):
        PretrainedLanguageModel(pretrained="hf", implementation=implementation, overrides=bare)
    module = PretrainedLanguageModel(pretrained="hf", implementation=implementation, overrides=whole)
    assert_same_logits(module, tiny("llama", "expected", rope_parameters=LLAMA3 | {"factor": 64.0}))


def test_the_older_spelling_of_the_rope_type_takes_effect():
    tiny("llama", "hf", rope_parameters=LLAMA3.copy())
    module = theirs(rope_parameters={"type": "linear", "factor": 2.0})
    expected = tiny("llama", "expected", rope_parameters={"rope_type": "linear", "factor": 2.0})
    assert module.model.lm.config.rope_parameters == expected.config.rope_parameters
    assert_same_logits(module, expected)


def test_rope_for_each_type_of_layer(capsys):
    rope = tiny("gemma3_text", "hf").config.rope_parameters
    linear = {"rope_type": "linear", "factor": 2.0}
    with pytest.raises(ValueError, match="full_attention"):
        theirs(rope_parameters=linear)
    expected = tiny("gemma3_text", "other", rope_parameters=rope | {"full_attention": rope["full_attention"] | linear})
    assert_same_logits(theirs(rope_parameters={"full_attention": linear}), expected)
    convert("hf", "out")
    assert "transformers 5 or later" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rope_parameters": {"factor": 2.0}}, "With rope_type 'default', a key .* is 'factor'"),
        ({"rope_parameters": {"theta": 2.0}}, "Did you mean 'rope_theta'"),
        ({"tie_word_embeddings": True}, "would drop the pretrained head"),
        ({"num_hidden_layers": 1}, "9 pretrained weights would be dropped"),
    ],
)
def test_overrides_that_transformers_would_pass_over(overrides, message):
    tiny("llama", "hf")
    with pytest.raises(ValueError, match=message):
        theirs(**overrides)


@pytest.mark.parametrize("rope", [{"rope_theta": None}, {"rope_type": "linear", "factor": None}])
def test_a_null_in_the_rope_keys_is_named(rope, capsys):
    tiny("llama", "hf")
    edit("hf/config.json", rope_parameters=rope)
    assert f"{[*rope][-1]} is None" in error_of(capsys, "checkpoint", "convert", "hf", "a.mdl")


def test_rows_beyond_a_table_of_positions(base, capsys):
    tiny("gpt2", "base", n_positions=8)
    assert "12 tokens, and the model 8 positions" in error_of(capsys, "fit", recipe("transformers"))


def test_older_keys_of_the_source_do_not_go_stale(base):
    tiny("gpt_neox", "base")
    edit("base/config.json", rope_theta=10000.0)
    assert main(["fit", recipe(callbacks=[export()]), '--model.overrides={"rope_theta": 50.0}']) == 0
    written = json.loads(Path("export/config.json").read_text())
    assert (written["rope_theta"], written["rotary_emb_base"], written["rotary_pct"]) == (50, 50, 0.25)
    assert transformers.AutoConfig.from_pretrained("export").rope_parameters["rope_theta"] == 50


def test_the_tokenizer_is_written_in_the_spelling_that_both_versions_read(base):
    edit("base/tokenizer_config.json", extra_special_tokens=["w5"])
    convert("base", "out")
    written = json.loads(Path("out/tokenizer_config.json").read_text())
    assert (written["tokenizer_class"], written["additional_special_tokens"]) == ("PreTrainedTokenizerFast", ["w5"])
    first, second = map(transformers.AutoTokenizer.from_pretrained, ("base", "out"))
    assert (type(first), first.all_special_tokens) == (type(second), second.all_special_tokens)
