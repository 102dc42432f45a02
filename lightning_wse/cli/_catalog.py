"""``config list`` and ``config pull``: the recipes that ship with the package."""

from pathlib import Path

from lightning_wse.recipe._errors import UsageError

# In a checkout this is a link to the top-level folder; a build copies the files in its place.
_FOLDER = Path(__file__).parent / "recipes"


def list_recipes() -> None:
    """Print each recipe's name and the comment on its first line."""
    recipes = _recipes()
    width = max(map(len, recipes), default=0)
    for name, path in recipes.items():
        first_line = path.read_text(encoding="utf-8").partition("\n")[0]
        print(f"{name:{width}}  {first_line.lstrip('# ')}")


def pull_recipe(name: str, folder: Path, *, force: bool) -> None:
    """Copy a recipe into ``folder``, sparing a file that the user has edited."""
    recipes = _recipes()
    source = recipes.get(name.removesuffix(".yaml"))
    if source is None:
        raise UsageError(f"There is no recipe named {name!r}. Choose from: {', '.join(recipes)}.")
    target, content = folder / source.name, source.read_bytes()
    if not force and target.exists() and target.read_bytes() != content:
        raise UsageError(f"{target} exists and differs from the bundled recipe. Move it, or replace it with --force.")
    target.write_bytes(content)
    print(f"Wrote {target}. Run it with: lightning-wse fit --config {target}")


def _recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("*.yaml"))}
