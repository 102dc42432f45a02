"""Going on from trained or converted weights: under other settings, and after an export has failed."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from hf_models import assert_same_logits, checkpoint, convert, edit, error_of, reloaded
from hf_recipes import LONGER, LORA, export, recipe, spec, zoo_trainer
from lightning import Callback

from lightning_wse.cli import main
from lightning_wse.models._drift import DriftWarning

pytestmark = pytest.mark.filterwarnings("error::lightning_wse.models._drift.DriftWarning")
DROPPED = {"native": "pos_scaling_factor was 2 and is now 1.0", "transformers": "'factor': 2.0"}


@pytest.mark.parametrize("implementation", ["native", pytest.param("transformers", marks=pytest.mark.slow)])
def test_a_phase_that_drops_the_scaling_is_told_once_and_before_any_training(implementation, base, capsys):
    longer = {"model.overrides": LONGER[implementation]}
    assert main(["fit", recipe(implementation, phases=[longer, longer, {}])]) == 0
    before, _, after = capsys.readouterr().err.partition("phase 1 of 3")
    assert (before.count("other settings"), after.count("other settings")) == (1, 0)
    assert "phase 3: model: the weights of phase 2" in before
    assert DROPPED[implementation] in before
    assert "max_position_embeddings was 64 and is now 32" in before

    start = ["--ckpt_path=out/checkpoints/phase-2.ckpt", "--trainer.default_root_dir=next"]
    assert main(["fit", recipe(implementation, phases=[{}]), *start]) == 0
    assert "max_position_embeddings was 64" in capsys.readouterr().err.partition("phase 1 of 1")[0]


def test_another_alpha_for_trained_adapters_is_told(base, capsys):
    phases = [{"trainer.callbacks": [spec("callbacks.Lora", lora_params=LORA | {"alpha": each})]} for each in (4, 16)]
    assert main(["config", "validate", recipe(phases=phases)]) == 0
    assert "alpha / r was 2.0 and is now 8.0" in capsys.readouterr().err


@pytest.mark.slow
def test_a_model_zoo_file_tells_the_same(base, capsys):
    model = {"name": "lightning_wse.models.PretrainedModel", "pretrained": "base"}
    phases = [zoo_trainer(model | {"overrides": LONGER["native"]}, 0.1), zoo_trainer(model, 0.1)]
    Path("zoo.yaml").write_text(json.dumps({"trainer": phases}))
    assert main(["fit", "zoo.yaml"]) == 0
    assert DROPPED["native"] in capsys.readouterr().err.partition("phase 1 of 2")[0]
    shutil.move("out", "earlier")
    Path("zoo.yaml").write_text(json.dumps(zoo_trainer(model, 0.1, ckpt_path="earlier/checkpoint_2.mdl")))
    with pytest.warns(DriftWarning, match=DROPPED["native"]):
        assert main(["fit", "zoo.yaml"]) == 0


@pytest.mark.parametrize("start", ["start.ckpt", "start.mdl"])
def test_a_pretrained_recipe_starts_from_converted_weights_and_tells_of_their_theta(start, base):
    shutil.copytree("base", "other")
    edit("other/config.json", rope_parameters={"rope_theta": 50.0})
    convert("other", start)
    with pytest.warns(DriftWarning, match="rope_theta was 50.0 and is now 10000.0"):
        assert main(["fit", recipe(callbacks=[export()]), f"--ckpt_path={start}", "--model.optimizer.lr=0"]) == 0
    assert_same_logits(reloaded("export"), base)


class Intruder(Callback):
    def on_train_batch_end(self, *_):
        Path("export").mkdir(exist_ok=True)
        Path("export/notes.txt").touch()


@pytest.mark.slow
def test_a_failed_export_keeps_its_phase_and_an_absent_one_is_told(base, capsys):
    last = {"trainer.callbacks": [{"class_path": f"{__name__}.Intruder"}, export()]}
    command = ["fit", recipe(phases=[{}, last]), "--trainer.enable_checkpointing=false"]
    assert "training is kept in out/checkpoints/phase-2.ckpt" in error_of(capsys, *command).replace(
        f"{Path.cwd()}/", ""
    )
    shutil.copy("out/checkpoints/phase-2.ckpt", "kept.ckpt")
    shutil.rmtree("export")
    # It would intrude again if a batch were trained.
    assert main(command) == 0
    assert checkpoint("diff", "kept.ckpt", "export") == 0

    shutil.move("export", "moved")
    capsys.readouterr()
    assert main(command) == 0
    assert main(shlex.split(capsys.readouterr().err.partition("Run: lightning-wse")[2].splitlines()[0])) == 0
    assert_same_logits(reloaded("export"), reloaded("moved"))


def test_validate_finds_two_phases_with_one_export(base, capsys):
    path = recipe(callbacks=[export()], phases=[{}, {}])
    assert "phase 1 exports to export too" in error_of(capsys, "config", "validate", path)
