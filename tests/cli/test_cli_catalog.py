"""`config list` and `config pull`, from the checkout and from a wheel."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from cli_workspace import printed_config, refusal, workspace  # noqa: F401

from lightning_wse.cli import main

ROOT = Path(__file__).resolve().parents[2]
RECIPES = sorted((ROOT / "recipes").glob("*.yaml"))
QUICKSTART = ROOT / "recipes" / "quickstart.yaml"

pytestmark = pytest.mark.usefixtures("workspace")


def test_help_names_every_command(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    text = " ".join(capsys.readouterr().out.split())
    for command in ("fit", "validate", "test", "predict", "config list", "config pull"):
        assert command in text


def test_list_gives_each_recipe_with_its_description(capsys):
    assert main(["config", "list"]) == 0
    listed = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert {name: f"# {text}" for name, text in listed.items()} == {
        path.stem: path.read_text().splitlines()[0] for path in RECIPES
    }


def test_pulled_quickstart_parses(capsys):
    assert main(["config", "pull", "quickstart"]) == 0
    assert printed_config(capsys, "quickstart.yaml")["trainer"]["strategy"]["init_args"]["memoryx"] == "disk"


def test_pull_spares_an_edited_file(capsys):
    pull, pulled = ["config", "pull", "quickstart"], Path("quickstart.yaml")
    assert main(pull) == main(pull) == 0
    pulled.write_text("edited")
    assert "--force" in refusal(capsys, *pull)
    assert pulled.read_text() == "edited"
    assert main([*pull, "--force"]) == 0
    assert pulled.read_bytes() == QUICKSTART.read_bytes()


@pytest.mark.parametrize("name", ["quickstrat", "../quickstart"])
def test_unknown_name_lists_the_valid_ones(capsys, name):
    assert "quickstart" in refusal(capsys, "config", "pull", name).partition("Choose from")[2]


@pytest.mark.slow
def test_wheel_built_from_the_sdist_serves_the_recipes():
    # A copy keeps the build's litter out of the checkout.
    for folder in ("lightning_wse", "recipes"):
        shutil.copytree(ROOT / folder, Path("source", folder), symlinks=True)
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, "source")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir=dist", "source"], check=True)
    shutil.rmtree("source")
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        wheel.extractall("site")
    assert Path("site/lightning_wse/py.typed").is_file()
    packed = sorted(Path("site/lightning_wse/cli/recipes").iterdir())
    assert [path.name for path in packed] == [path.name for path in RECIPES]

    # The mark shows that the wheel answers, and not the checkout's editable install.
    marked = QUICKSTART.read_text() + "# from the wheel\n"
    Path("site/lightning_wse/cli/recipes/quickstart.yaml").write_text(marked)
    command = [sys.executable, "-m", "lightning_wse", "config", "pull", "quickstart"]
    subprocess.run(command, check=True, env={**os.environ, "PYTHONPATH": "site"})
    assert Path("quickstart.yaml").read_text() == marked


def test_import_does_not_load_lm_eval():
    code = "import sys, lightning_wse, lightning_wse.cli; assert 'lm_eval' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
