"""The four Trainer commands give what a plain LightningCLI gives."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cli_workspace import CHECKPOINT, RECIPE, printed_config, run, workspace  # noqa: F401
from lightning.pytorch.cli import LightningCLI

pytestmark = [pytest.mark.usefixtures("workspace"), pytest.mark.filterwarnings("ignore:LightningCLI's args")]


def run_plain(*args):
    sys.path.insert(0, str(Path.cwd()))
    LightningCLI(args=["fit", "--config=recipe.yaml", "--trainer.default_root_dir=plain", *args])
    return torch.load("report.pt")


def assert_same_run(actual, expected):
    torch.testing.assert_close(actual["weights"], expected["weights"], rtol=1e-4, atol=2e-5)
    torch.testing.assert_close(actual["data"], expected["data"], rtol=0, atol=0)
    assert actual["step"] == expected["step"]


@pytest.mark.parametrize(
    ("options", "strategy"),
    [
        ([], "WSEStrategy"),
        (["--trainer.strategy.memoryx=disk", "--trainer.strategy.memoryx_dir", "scratch"], "WSEStrategy"),
        (["--trainer.strategy=auto"], "SingleDeviceStrategy"),
    ],
)
def test_fit_equals_lightning_cli(options, strategy):
    ours, plain = run("fit", "--config", "recipe.yaml", *options), run_plain()
    assert ours["strategy"] == strategy
    assert ours["hparams"] == plain["hparams"]
    assert_same_run(ours, plain)


def test_true_half_precision_starts_from_the_same_weights_and_data():
    options = ["--trainer.precision=bf16-true", "--optimizer.lr=0"]
    ours, plain = run("fit", "recipe.yaml", *options), run_plain(*options)
    torch.testing.assert_close(ours["weights"], plain["weights"], rtol=0, atol=0)
    torch.testing.assert_close(ours["data"], plain["data"], rtol=0, atol=0)
    assert torch.get_default_dtype() == torch.float32


def test_optimizer_section_reaches_layers_made_in_configure_model():
    late = ["fit", "recipe.yaml", "--model=my_models.LateRegressor"]
    trained, untrained = run(*late)["weights"], run(*late, "--optimizer.lr=0")["weights"]
    assert len(trained) == 4
    assert not any(torch.equal(trained[name], untrained[name]) for name in trained)


def test_data_and_optimizer_sections_are_optional():
    Path("bare.yaml").write_text("model: my_models.SelfContained\n" + RECIPE[RECIPE.index("trainer:") :])
    assert run("fit", "bare.yaml", "--trainer.limit_val_batches=0")["step"] == 8


def test_saved_config_runs_again_and_is_not_overwritten():
    first = run("fit", "recipe.yaml", "--model.width=5")
    saved = Path("out/config.yaml").read_text()
    assert_same_run(run("fit", "out/config.yaml", "--trainer.enable_checkpointing=false"), first)
    assert Path("out/config.yaml").read_text() == saved
    assert "enable_checkpointing: false" in Path("out/config-1.yaml").read_text()


def test_checkpoint_serves_every_command_and_load_from_checkpoint():
    trained = run("fit", "recipe.yaml", "--model.width=5")
    for command in ("validate", "test", "predict"):
        with pytest.warns(UserWarning, match="checkpoint overrides model.init_args.width"):
            report = run(command, "recipe.yaml", "--ckpt_path", CHECKPOINT)
        assert report["stage"] == command
        torch.testing.assert_close(report["weights"], trained["weights"], rtol=0, atol=0)
    loaded = sys.modules["my_models"].Regressor.load_from_checkpoint(CHECKPOINT, map_location="cpu")
    torch.testing.assert_close(dict(loaded.state_dict()), trained["weights"], rtol=0, atol=0)


def test_resuming_equals_lightning_cli():
    run("fit", "recipe.yaml")
    options = [f"--ckpt_path={CHECKPOINT}", "--trainer.max_epochs=3"]
    resumed = run("fit", "recipe.yaml", *options)
    assert resumed["step"] == 12
    assert_same_run(resumed, run_plain("--trainer.max_epochs=3"))


def test_command_line_overrides_the_checkpoint():
    run("fit", "recipe.yaml", "--model.width=5")
    hparams = run("validate", "recipe.yaml", "--ckpt_path", CHECKPOINT, "--model.scale", "3")["hparams"]
    assert (hparams["width"], hparams["scale"]) == (5, 3)


def test_last_checkpoint_may_not_exist_yet():
    assert run("fit", "recipe.yaml", "--ckpt_path=last")["step"] == 8


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_hyperparameters_are_read_without_the_tensors():
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    ballast = torch.zeros(2**24)
    torch.save({"state_dict": {"ballast": ballast}, "hyper_parameters": {"fail_in": "init"}}, "big.ckpt")
    before = bytes_read()
    with pytest.raises(ValueError, match="own fault"):
        run("validate", "recipe.yaml", "--ckpt_path=big.ckpt")
    assert bytes_read() - before < ballast.nbytes / 2


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("", []),
        ("  strategy: wse\n", []),
        ("  strategy: ddp\n", ["--trainer.strategy", "wse"]),
        ("  strategy: {class_path: lightning_wse.WSEStrategy, init_args: {memoryx: host}}\n", []),
        ("  strategy: {init_args: {memoryx: host}}\n", []),
    ],
)
def test_strategy_options_apply_however_streaming_is_named(capsys, line, options):
    Path("recipe.yaml").write_text(RECIPE + line)
    config = printed_config(capsys, "recipe.yaml", *options, "--trainer.strategy.memoryx=disk")
    assert config["trainer"]["strategy"]["class_path"].endswith(".WSEStrategy")
    assert config["trainer"]["strategy"]["init_args"]["memoryx"] == "disk"


def test_accelerator_options_apply_to_its_name(capsys):
    Path("recipe.yaml").write_text(RECIPE.replace("accelerator: cpu", "accelerator: wse"))
    config = printed_config(capsys, "recipe.yaml", "--trainer.accelerator.system=CS-2")
    assert config["trainer"]["accelerator"]["init_args"]["system"] == "CS-2"


@pytest.mark.parametrize("strategy", ["auto", "{class_path: lightning.pytorch.strategies.SingleDeviceStrategy}"])
def test_another_strategy_in_the_file_is_respected(strategy):
    Path("recipe.yaml").write_text(f"{RECIPE}  strategy: {strategy}\n")
    assert run("fit", "recipe.yaml")["strategy"] == "SingleDeviceStrategy"


def test_recipes_merge_in_order_and_options_win(capsys):
    Path("more.yaml").write_text("trainer: {max_epochs: 5, max_steps: 9}")
    config = printed_config(capsys, "--trainer.max_steps", "-1", "-c", "recipe.yaml", "more.yaml")
    assert (config["trainer"]["max_epochs"], config["trainer"]["max_steps"]) == (5, -1)


def test_console_script_finds_classes_in_the_working_directory():
    subprocess.run([Path(sys.executable).with_name("lightning-wse"), "fit", "recipe.yaml"], check=True)
    assert torch.load("report.pt")["strategy"] == "WSEStrategy"
