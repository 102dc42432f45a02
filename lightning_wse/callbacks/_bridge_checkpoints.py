"""Model Zoo's checkpoint hooks, around a strategy's saving and loading."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from lightning_wse.callbacks._plain_view import PlainView

# Model Zoo's names for Lightning's entries.
ALIASES = {"model": "state_dict", "optimizer": "optimizer_states", "schedulers": "lr_schedulers"}


@contextlib.contextmanager
def _with_aliases(checkpoint: dict[str, Any]) -> Iterator[None]:
    """Replacing or deleting an entry under its Model Zoo name does the same to Lightning's."""
    shown = {alias: checkpoint[key] for alias, key in ALIASES.items() if key in checkpoint and alias not in checkpoint}
    if len(optimizers := shown.pop("optimizer", ())) == 1:
        shown["optimizer"] = optimizers[0]
    checkpoint.update(shown)
    yield
    for alias, before in shown.items():
        if alias not in checkpoint:
            # Lightning insists on the entry, and leaves fresh what an empty one has no state for.
            checkpoint[ALIASES[alias]] = {} if alias == "model" else []
        elif (after := checkpoint.pop(alias)) is not before:
            checkpoint[ALIASES[alias]] = [after] if alias == "optimizer" else after


def save(
    view: PlainView, write: Callable[..., None], checkpoint: dict, filepath: Any, *args: Any, **kwargs: Any
) -> None:
    with _with_aliases(checkpoint):
        view.call("on_save_checkpoint", checkpoint)
        view.call("postprocess_checkpoint", checkpoint)
    write(checkpoint, filepath, *args, **kwargs)
    view.call("on_after_save_checkpoint", str(filepath))


def read(view: PlainView, load: Callable[..., dict], checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict:
    view.call("on_before_load_checkpoint", str(checkpoint_path))
    checkpoint = load(checkpoint_path, *args, **kwargs)
    with _with_aliases(checkpoint):
        view.call("preprocess_checkpoint", checkpoint)
    return checkpoint


def restore(view: PlainView, load_model: Callable[..., None], checkpoint: dict, *args: Any, **kwargs: Any) -> None:
    """Lightning's own `on_load_checkpoint` is skipped for a file that holds only weights."""
    load_model(checkpoint, *args, **kwargs)
    with _with_aliases(checkpoint):
        view.call("on_load_checkpoint", checkpoint)
