"""`checkpoint info` and `diff`, and what the three commands do with bad input."""

import json
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from hf_models import assert_same_logits, checkpoint, convert, edit, error_of, reloaded, tiny
from safetensors.torch import load_file, save_file

from lightning_wse import _atomic
from lightning_wse.formats import load_mdl, save_mdl
from lightning_wse.models import LanguageModel

ROOT = Path(__file__).parents[2]
V1 = ROOT / "tests" / "formats" / "v1"


@pytest.fixture
def original():
    return tiny("gpt2", "hf")


def output(capsys, status, *args):
    capsys.readouterr()
    assert checkpoint(*args) == status
    return capsys.readouterr().out


def test_info_counts_tied_weights_once_in_every_format(original, capsys):
    convert("hf", "a.mdl")
    convert("hf", "a.ckpt")
    reports = [yaml.safe_load(output(capsys, 0, "info", each, "--tensors")) for each in ("hf", "a.mdl", "a.ckpt")]
    assert [each["parameters"] for each in reports] == [original.num_parameters()] * 3
    assert (reports[0]["config"]["n_embd"], reports[1]["config"]["hidden_size"]) == (32, 32)
    assert reports[2]["weights"]["model.lm_head.weight"] == "float32 [61, 32]"
    other = yaml.safe_load(output(capsys, 0, "info", V1 / "trainer.mdl"))
    assert "optimizer" in other["entries"]
    assert "config" not in other


def test_diff_names_what_differs_across_formats(original, capsys):
    convert("hf", "a.mdl")
    convert("hf", "a.ckpt")
    for pair in (("hf", "a.mdl"), ("a.ckpt", "hf"), ("a.mdl", "a.ckpt")):
        assert output(capsys, 0, "diff", *pair).startswith("No difference")
    weights = load_file("hf/model.safetensors")
    weights["transformer.h.1.attn.c_attn.weight"][0, 40] += 0.25
    save_file(weights, "hf/model.safetensors")
    assert "layers.1.self_attn.proj_k_dense_layer.weight: differs by up to 0.25\n1 difference" in output(
        capsys, 1, "diff", "hf", "a.mdl"
    )
    assert checkpoint("diff", "hf", "a.mdl", "--atol", "0.3") == 0
    weights["transformer.ln_f.bias"][0] = torch.nan
    save_file(weights, "hf/model.safetensors")
    edit("hf/config.json", activation_function="relu")
    report = output(capsys, 1, "diff", "hf", "a.mdl", "--atol", "0.3")
    assert "nonlinearity: 'relu' against 'gelu_new'" in report
    assert "ln_f.bias: differs by up to inf" in report
    assert checkpoint("diff", "hf", "hf") == 0


def test_models_that_are_no_native_decoder(capsys):
    tiny("qwen2", "hf")
    convert("hf", "half", "--dtype", "bfloat16")
    assert (checkpoint("diff", "hf", "half"), checkpoint("diff", "hf", "half", "--atol", "0.01")) == (1, 0)
    convert(V1 / "trainer.mdl", "a.ckpt")
    assert "only the weights, not the global_step, optimizer" in capsys.readouterr().err
    assert checkpoint("diff", V1 / "trainer.mdl", "a.ckpt") == 0
    assert "layers.0.weight: only in a.ckpt" in output(capsys, 1, "diff", "hf", "a.ckpt")
    assert "--config" in error_of(capsys, "checkpoint", "convert", "a.ckpt", "out")


def test_checkpoints_of_version_1_convert(capsys):
    convert(V1 / "step-2.ckpt", "earlier")
    module = LanguageModel.load_from_checkpoint(V1 / "step-2.ckpt", weights_only=True)
    assert_same_logits(reloaded("earlier"), module, torch.arange(8)[None])
    state = load_mdl(V1 / "described.mdl")
    convert(V1 / "described.mdl", "described")
    exported = reloaded("described")
    assert (exported.config.eos_token_id, exported.generation_config.repetition_penalty) == (2, 1.5)
    layer = "model.transformer_decoder.layers.0.ffn.ffn.1.linear_layer"
    weight, a, b = (state["model"][f"{layer}.{name}"] for name in ("weight", "lora_A", "lora_B"))
    torch.testing.assert_close(exported.model.layers[0].mlp.down_proj.weight, weight + 3 * b @ a)
    save_mdl(state | {"wse_model": {"version": 2}}, "later.mdl")
    assert "Upgrade lightning-wse" in error_of(capsys, "checkpoint", "convert", "later.mdl", "out")


def test_existing_output_is_replaced_only_with_force_and_only_if_it_is_a_model(original, capsys):
    convert("hf", "a.mdl")
    tiny("llama", "old", saving={"max_shard_size": "20KB"})
    for source, target in (("hf", "a.mdl"), ("a.mdl", "old")):
        assert "--force" in error_of(capsys, "checkpoint", "convert", source, target)
        convert(source, target, "--force")
    assert not list(Path("old").glob("model-*"))
    Path("old/notes.txt").write_text("mine")
    assert "notes.txt" in error_of(capsys, "checkpoint", "convert", "a.mdl", "old", "--force")
    assert "source itself" in error_of(capsys, "checkpoint", "convert", "hf", "hf/", "--force")
    assert_same_logits(reloaded("old"), original)


@pytest.mark.parametrize(
    "name", ["eval_results.json", "my_adapter.safetensors", "vocab.json/mine", "additional_chat_templates/notes.txt"]
)
def test_force_spares_the_users_file_beside_a_model(name, original, capsys):
    convert("hf", "out")
    Path("out", name).parent.mkdir(exist_ok=True)
    Path("out", name).write_text("mine")
    assert name.partition("/")[0] in error_of(capsys, "checkpoint", "convert", "hf", "out", "--force")
    assert Path("out", name).read_text() == "mine"


def test_force_spares_what_only_has_the_name_of_a_models_file(original, capsys):
    Path("project").mkdir()
    for target, file in (("project", "project/config.json"), ("notes.mdl", "notes.mdl")):
        Path(file).write_text('{"db": 1}')
        assert "not replaced" in error_of(capsys, "checkpoint", "convert", "hf", target, "--force")
        assert Path(file).read_text() == '{"db": 1}'


def test_weights_that_are_not_finite_do_not_replace_an_export(original, capsys):
    # Older files have masks like this among their weights.
    with_weights(lambda weights: weights | {"transformer.h.0.attn.masked_bias": torch.tensor(-torch.inf)})()
    convert("hf", "out")
    with_weights(lambda weights: weights | {"transformer.ln_f.bias": torch.full([32], 1e5)})()
    for target in ("out", "a.mdl", "a.ckpt"):
        message = error_of(capsys, "checkpoint", "convert", "hf", target, "--force", "--dtype=float16")
        assert "ln_f.bias has values too large for float16" in message
    with_weights(lambda weights: weights | {"transformer.ln_f.bias": torch.tensor([1.0, torch.nan] * 16)})()
    assert "ln_f.bias holds NaN" in error_of(capsys, "checkpoint", "convert", "hf", "out", "--force")
    assert sorted(each.name for each in Path().iterdir()) == ["hf", "out"]
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained("out"), original)


@pytest.mark.parametrize("target", ["out", "out.mdl", "out.ckpt"])
def test_a_failed_write_leaves_what_was_there(target, original, capsys):
    tiny("llama", "earlier")
    convert("earlier", target)
    before = set(Path().iterdir())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        message = error_of(capsys, "checkpoint", "convert", "hf", target, "--force")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in message
    assert set(Path().iterdir()) == before
    assert checkpoint("diff", "earlier", target) == 0


def test_what_a_killed_export_left_is_removed_by_the_next(original):
    left = Path(f".wse-{_atomic._machine()}-999999999-0.partial")
    left.mkdir()
    shutil.copy("hf/model.safetensors", left)
    convert("hf", "out")
    assert not left.exists()


class Trap:
    def __reduce__(self):
        return Path("sprung").touch, ()


def with_weights(change):
    return lambda: save_file(change(load_file("hf/model.safetensors")), "hf/model.safetensors")


def with_index(name):
    Path("hf/model.safetensors").rename("outside.safetensors")
    Path("hf/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: Path("hf/config.json").unlink(), "has no config.json"),
        (lambda: Path("hf/config.json").write_text("[1"), "config.json is not a JSON object"),
        (lambda: edit("hf/config.json", n_embd="wide"), "n_embd"),
        (lambda: edit("hf/config.json", model_type="mine", auto_map={"AutoConfig": "a.B"}), "code is never run"),
        (lambda: edit("hf/config.json", quantization_config={"bits": 4}), "quantization_config"),
        (lambda: edit("hf/config.json", n_layer=3), "12 are missing, such as transformer.h.2"),
        (lambda: edit("hf/config.json", vocab_size=70), "wte.weight ([61, 32], not [70, 32])"),
        (lambda: Path("hf/model.safetensors").rename("hf/pytorch_model.bin"), "Pickled weights"),
        (lambda: Path("hf/model.safetensors").write_bytes(Path("hf/model.safetensors").read_bytes()[:-9]), "Copy or"),
        (with_weights(lambda weights: weights | {"score.weight": torch.ones(2)}), "no place in the model"),
        (with_weights(lambda weights: weights | {"lm_head.weight": torch.ones(61, 32)}), "tie_word_embeddings"),
        (with_weights(lambda weights: {}), "without any weight"),
        (lambda: with_index("absent.safetensors"), "not beside it"),
        (lambda: with_index("../outside.safetensors"), "not beside it"),
    ],
)
def test_a_spoilt_model_is_refused(spoil, message, original, capsys):
    spoil()
    assert message in error_of(capsys, "checkpoint", "convert", "hf", "a.mdl")
    assert message in error_of(capsys, "checkpoint", "convert", "hf", "out")
    assert not Path("a.mdl").exists()
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("./absent b.mdl", "there is no folder"),
        ("absent.mdl out", "not found"),
        ("hf/model.safetensors b.mdl", "is a file"),
        ("a.mdl b.mdl", "both .mdl"),
        ("a.mdl b.safetensors", "names a file"),
        ("a.mdl a.mdl/out", "not a folder"),
        ("a.mdl memory://bucket/b.ckpt", "local path"),
        ("a.mdl b.ckpt --dtype float16", "--dtype is for"),
        ("hf b.mdl --tokenizer hf", "--tokenizer is for"),
        ("hf b.mdl --config small.yaml", "--config is for"),
        ("a.mdl out --tokenizer hf", "no tokenizer at"),
        ("a.mdl out --config absent.yaml", "cannot be read"),
        ("a.mdl out --config small.yaml", "do not fit the config"),
        ("a.mdl out --config phases.yaml", "phases have different models"),
        ("a.mdl out --config typo.yaml", "Did you mean 'hidden_size'"),
        ("a.mdl out --config pretrained.yaml", "Leave --config out"),
        ("trap.ckpt out", "save it again without them"),
    ],
)
def test_wrong_arguments(arguments, message, original, capsys):
    convert("hf", "a.mdl")
    torch.save({"state_dict": {}, "trap": Trap()}, "trap.ckpt")
    Path("small.yaml").write_text("model: {hidden_size: 24}")
    Path("pretrained.yaml").write_text("model: {class_path: lightning_wse.models.PretrainedLanguageModel}")
    Path("typo.yaml").write_text("model: {hiden_size: 24}")
    Path("phases.yaml").write_text("{model: {}, phases: [{}, {model.pos_scaling_factor: 2}]}")
    before = set(Path().iterdir())
    assert message in error_of(capsys, "checkpoint", "convert", *arguments.split())
    assert set(Path().iterdir()) == before


def test_a_missing_extra_is_named(original, capsys, monkeypatch):
    convert("hf", "a.mdl")
    monkeypatch.setitem(sys.modules, "transformers", None)
    convert("a.mdl", "a.ckpt")
    for arguments in (["info", "hf"], ["convert", "a.mdl", "out"]):
        assert error_of(capsys, "checkpoint", *arguments).startswith("Hugging Face models need the `hf` extra")


@pytest.mark.slow
def test_importing_the_package_and_its_command_does_not_import_transformers():
    # Lightning's metrics import it if they can, so it is blocked only after them.
    script = "import sys, lightning; sys.modules.update(transformers=None, safetensors=None, huggingface_hub=None); "
    assert subprocess.run([sys.executable, "-c", script + "import lightning_wse.cli"], cwd=ROOT).returncode == 0
