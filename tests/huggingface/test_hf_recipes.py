"""Recipes that start from a Hugging Face model and export to one."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import transformers
from hf_models import (
    IDS,
    TEMPLATE,
    add_tokenizer,
    assert_same_logits,
    checkpoint,
    convert,
    error_of,
    logits,
    reloaded,
    tiny,
)
from hf_recipes import BOTH, LONGER, LORA, export, recipe, spec, zoo_trainer
from lightning.pytorch.demos import BoringModel

from lightning_wse.callbacks import ExportToHuggingFace
from lightning_wse.cli import main
from lightning_wse.formats import load_mdl
from lightning_wse.models import PretrainedLanguageModel, PretrainedModel, make_model_lora
from lightning_wse.models._hf import _hub
from lightning_wse.models._hf._families import FAMILIES


def fit_in_a_process(*arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-m", "lightning_wse", "fit", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def trained(path, lora=None, **arguments):
    module = PretrainedLanguageModel(pretrained="base", **arguments)
    (make_model_lora(module, lora) if lora else module).load_state_dict(torch.load(path)["state_dict"])
    return module


@pytest.mark.parametrize("kind", ["gpt2", "bloom", "mistral", "qwen2", "mamba"])
def test_any_causal_model_takes_our_batches_with_their_packed_rows(kind):
    original = tiny(kind, "hf")
    module = PretrainedModel(pretrained="hf", implementation="transformers")
    assert all(each.training for each in module.modules())
    rows = [[14, 1, 9], [3, 3, 3, 15]]
    span = torch.tensor([[left for size in row for left in reversed(range(size))] for row in rows])
    batch = {"input_ids": IDS.int(), "labels": IDS.roll(-1, 1).int(), "attention_mask": (IDS % 3 > 0).int()}
    apart = [
        torch.cat([original(document[None]).logits[0] for document in ids.split(row)])
        for ids, row in zip(IDS, rows, strict=True)
    ]
    for packing, scores in (({}, logits(original)), ({"attention_span": span}, torch.stack(apart))):
        expected = F.cross_entropy(scores.mT, IDS.roll(-1, 1).masked_fill(IDS % 3 == 0, -100))
        torch.testing.assert_close(loss := module.eval()(batch | packing), expected)
    (loss + expected).backward()
    torch.testing.assert_close(*([each.grad for each in model.parameters()] for model in (module, original)))


def test_the_balancing_loss_is_added_if_the_config_asks():
    original = tiny("mixtral", "hf", router_aux_loss_coef=0.5)
    batch = {"input_ids": IDS, "labels": IDS, "attention_mask": torch.ones_like(IDS)}
    losses = [
        PretrainedModel(pretrained="hf", implementation="transformers", overrides={"output_router_logits": asks})(batch)
        for asks in (True, False)
    ]
    torch.testing.assert_close(losses[0] - losses[1], 0.5 * original(IDS, output_router_logits=True).aux_loss)


@BOTH
def test_a_second_phase_interpolates_positions_on_the_trained_weights_and_exports(implementation, base, monkeypatch):
    reads, read = [], _hub.read_weights
    monkeypatch.setattr(_hub, "read_weights", lambda source: reads.append(source) or read(source))
    longer = {"model.overrides": LONGER[implementation], "model.optimizer.lr": 0.0, "trainer.callbacks": [export()]}
    assert main(["fit", recipe(implementation, phases=[{}, longer])]) == 0
    assert len(reads) == 1
    exported = reloaded("export")
    assert exported.config.rope_parameters == {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}
    assert exported.config.max_position_embeddings == 64
    # The second phase's rate is 0, so it ends with the first one's weights.
    first = trained("out/checkpoints/phase-1.ckpt", implementation=implementation, overrides=LONGER[implementation])
    assert_same_logits(exported, first)
    assert not torch.equal(exported.lm_head.weight, base.lm_head.weight)
    tokenizer = transformers.AutoTokenizer.from_pretrained("export")
    assert (tokenizer.chat_template, tokenizer.model_max_length) == (TEMPLATE, 64)
    assert exported.generation_config.repetition_penalty == 1.5
    convert("out/checkpoints/phase-2.ckpt", "converted")
    assert files("converted") == files("export")


def files(folder):
    return {each.name: each.read_bytes() for each in Path(folder).iterdir()}


@pytest.mark.slow
@BOTH
@pytest.mark.slow_after_first
def test_lora_is_planned_resumed_and_merged_even_from_a_checkpoint_without_its_base(implementation, base, capsys):
    callbacks = [spec("callbacks.Lora", lora_params=LORA), export(overwrite=True)]
    path = recipe(implementation, callbacks, {"exclude_frozen_parameters": True})
    Path("base/model.safetensors").rename("away")
    capsys.readouterr()
    assert main(["plan", path, "--json"]) == 0
    [plan] = json.loads(capsys.readouterr().out)["phases"]
    Path("away").rename("base/model.safetensors")
    assert plan["parameters"] - plan["trainable_parameters"] == base.num_parameters()

    assert main(["fit", path]) == 0
    assert main(["fit", path, "--trainer.max_steps=4", "--ckpt_path=out/checkpoints/epoch=0-step=2.ckpt"]) == 0
    convert("out/checkpoints/epoch=0-step=4.ckpt", "converted")
    assert files("converted") == files("export")
    whole = ["--trainer.default_root_dir=whole", "--trainer.strategy.exclude_frozen_parameters=false"]
    assert main(["fit", path, "--trainer.max_steps=4", *whole]) == 0
    unbroken = trained("whole/checkpoints/epoch=0-step=4.ckpt", LORA, implementation=implementation)
    exported = reloaded("converted")
    assert_same_logits(exported, unbroken)
    assert (logits(exported) - logits(base)).abs().max() > 0.01
    # The table and the head had adapters of their own.
    assert not exported.config.tie_word_embeddings

    tiny("llama", "base", tie_word_embeddings=True, intermediate_size=48, dtype=torch.bfloat16)
    message = error_of(capsys, "checkpoint", "convert", "out/checkpoints/epoch=0-step=4.ckpt", "other")
    assert "exclude_frozen_parameters" in message


@pytest.mark.slow
def test_adapters_are_carried_between_phases_and_their_loss_is_told(base, capsys):
    lora = spec("callbacks.Lora", lora_params=LORA | {"target_modules": ["MultiheadAttention"]})
    phases = [{}, {"model.optimizer.lr": 0.0, "trainer.callbacks": [lora, export()]}, {"trainer.callbacks": []}]
    assert main(["fit", recipe(callbacks=[lora], phases=phases)]) == 0
    assert "16 gone, and are dropped" in capsys.readouterr().err
    assert checkpoint("diff", "out/checkpoints/phase-1.ckpt", "export") == 0
    assert checkpoint("diff", "base", "export") == 1
    assert reloaded("export").config.tie_word_embeddings


@pytest.mark.slow
@BOTH
@pytest.mark.slow_after_first
def test_a_model_zoo_file_does_the_same(implementation, base):
    model = {"name": "lightning_wse.models.PretrainedModel", "pretrained": "base", "implementation": implementation}
    lora = {"Lora": {"lora_params": LORA}}
    second = model | {"overrides": LONGER[implementation]}
    phases = [
        zoo_trainer(model, 0.5, [lora]),
        zoo_trainer(second, 1e-30, [lora, {"ExportToHuggingFace": {"path": "hf"}}]),
    ]
    Path("zoo.yaml").write_text(json.dumps({"trainer": phases}))
    assert main(["fit", "zoo.yaml"]) == 0
    first = PretrainedModel(pretrained="base", implementation=implementation, overrides=LONGER[implementation])
    make_model_lora(first, LORA).load_state_dict(load_mdl("out/checkpoint_2.mdl")["model"])
    assert_same_logits(reloaded("hf"), first)
    convert("out/checkpoint_4.mdl", "converted")
    assert files("converted") == files("hf")
    convert("out/checkpoint_4.mdl", "weights.ckpt")
    assert checkpoint("diff", "weights.ckpt", "hf") == 0


@pytest.mark.slow
def test_the_tokenizer_is_remembered_through_a_run_that_starts_from_converted_weights(base, capsys):
    convert("base", "start.mdl")
    keys = load_mdl("start.mdl")["__metadata__"][0]["params"]["trainer"]["init"]["model"]
    saving = [{"SaveCheckpointState": {"k": 1}}]
    Path("zoo.yaml").write_text(json.dumps(zoo_trainer(keys, 1e-30, saving, ckpt_path="start.mdl")))
    assert main(["fit", "zoo.yaml"]) == 0
    convert("out/model_checkpoint_2.mdl", "zoo")
    convert("base", "start.ckpt")
    model = spec("models.LanguageModel")
    assert main(["fit", recipe(callbacks=[export("native")], model=model), "--ckpt_path=start.ckpt"]) == 0
    assert_same_logits(reloaded("zoo"), base)
    assert 0 < (reloaded("native").lm_head.weight - base.lm_head.weight).abs().max() < 0.003
    for folder in ("zoo", "native"):
        assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATE

    shutil.move("base", "moved")
    assert "name its tokenizer" in error_of(capsys, "checkpoint", "convert", "start.mdl", "lost")
    convert("start.mdl", "found", "--tokenizer", "moved")
    assert transformers.AutoTokenizer.from_pretrained("found")("w7 w9").input_ids == [7, 9]
    add_tokenizer("large", 62)
    assert "62 tokens" in error_of(capsys, "checkpoint", "convert", "start.mdl", "lost", "--tokenizer", "large")


def test_a_lightning_checkpoint_stays_whole_between_ckpt_and_mdl(base):
    assert main(["fit", recipe()]) == 0
    source = "out/checkpoints/epoch=0-step=2.ckpt"
    convert(source, "a.mdl")
    convert("a.mdl", "b.ckpt")
    torch.testing.assert_close(*(torch.load(each)["optimizer_states"][0]["state"] for each in (source, "b.ckpt")))
    for name, start in (("resumed", ["--ckpt_path=a.mdl"]), ("whole", [])):
        assert main(["fit", "recipe.yaml", "--trainer.max_steps=3", f"--trainer.default_root_dir={name}", *start]) == 0
    assert checkpoint("diff", *(f"{name}/checkpoints/epoch=0-step=3.ckpt" for name in ("resumed", "whole"))) == 0


@pytest.mark.parametrize(
    ("implementation", "overrides", "message"),
    [
        ("native", {"pos_scaling_facter": 2}, "no key 'pos_scaling_facter'. Did you mean 'pos_scaling_factor'"),
        ("native", {"vocab_size": 70}, r"overrides: .*another shape.*word_embeddings"),
        ("native", {"share_embedding_weights": True}, "would drop the pretrained head"),
        ("transformers", {"atention_dropout": 0.1}, "Did you mean 'attention_dropout'"),
        ("transformers", {"mlp_bias": True}, "lacks 6 weights"),
        ("transformers", {"dtype": "bfloat16"}, "`precision` decides"),
    ],
)
def test_wrong_overrides(implementation, overrides, message):
    tiny("llama", "hf")
    with pytest.raises(ValueError, match=message):
        PretrainedModel(pretrained="hf", implementation=implementation, overrides=overrides)


def test_what_would_stop_an_export_is_found_before_training(base, capsys):
    assert "phase 1 exports to export too" in error_of(capsys, "fit", recipe(callbacks=[export()], phases=[{}, {}]))
    last = {"trainer.callbacks": [export()], "model.overrides": {"rotary_dim": 4}}
    assert "rotary_dim=4" in error_of(capsys, "fit", recipe(phases=[{}, last]))
    assert "overwrite=True" in error_of(capsys, "fit", recipe(callbacks=[export("base")]))
    assert not list(Path().glob("out/**/*.ckpt"))
    with pytest.raises(ValueError, match="the model is a BoringModel"):
        L.Trainer(callbacks=[ExportToHuggingFace("export")], logger=False, accelerator="cpu").fit(BoringModel())
    assert main(["fit", recipe(callbacks=[export()]), "--trainer.fast_dev_run=true"]) == 0
    assert not Path("export").exists()


@pytest.mark.slow
@BOTH
@pytest.mark.parametrize("kind", FAMILIES)
def test_every_family_trains_in_full_and_then_with_lora_and_exports(kind, implementation, base):
    shutil.rmtree("base")
    tiny(kind, "base")
    callbacks = [spec("callbacks.Lora", lora_params=LORA), export()]
    assert main(["fit", recipe(implementation, phases=[{}, {"trainer.callbacks": callbacks}])]) == 0
    assert_same_logits(reloaded("export"), trained("out/checkpoints/phase-2.ckpt", LORA, implementation=implementation))
    first, second = (torch.load(f"out/checkpoints/phase-{number}.ckpt")["state_dict"] for number in (1, 2))
    torch.testing.assert_close({name: second[name] for name in first}, first, rtol=0, atol=0)
    assert checkpoint("diff", "out/checkpoints/phase-2.ckpt", "export") == 0


@pytest.mark.slow
@BOTH
@pytest.mark.parametrize("option", ["devices=2", "strategy.transfer=copy", "precision=bf16-true", "strategy=auto"])
def test_the_export_is_the_last_checkpoint_however_the_run_computes(option, implementation, base):
    run = fit_in_a_process(recipe(implementation, [export()]), f"--trainer.{option}")
    assert run.returncode == 0, run.stderr
    assert checkpoint("diff", "out/checkpoints/epoch=0-step=2.ckpt", "export") == 0
    assert checkpoint("diff", "base", "export") == 1


STOPPER = """
import os, signal, lightning

class Stop(lightning.Callback):
    def on_train_batch_start(self, *_):
        if os.path.exists("stop"):
            os.remove("stop")
            os.kill(os.getpid(), signal.SIGTERM)
"""


@pytest.mark.slow
@BOTH
def test_a_stopped_phase_exports_nothing_until_it_has_resumed_and_finished(implementation, base):
    Path("stopper.py").write_text(STOPPER)
    last = {"model.overrides": LONGER[implementation], "trainer.callbacks": [{"class_path": "stopper.Stop"}, export()]}
    path = recipe(implementation, phases=[{}, last])
    Path("stop").touch()
    assert "last-sigterm.ckpt" in fit_in_a_process(path).stderr
    assert not Path("export").exists()
    assert "phase 2 of 2: fit, from" in fit_in_a_process(path).stderr
    Path("export").rename("resumed")
    assert main(["fit", path, "--trainer.default_root_dir=unbroken"]) == 0
    assert files("resumed") == files("export")
