"""What reports and traces call a layer."""

from collections.abc import Iterator

from torch import nn

_LISTS = (nn.ModuleList, nn.Sequential)


def layers_in(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The items of the outermost lists of modules and, around those, each module that has only its own weights."""
    children = [(key, child) for key, child in module.named_children() if next(child.parameters(), None) is not None]
    if not children:
        yield name or type(module).__name__, module
    for key, child in children:
        path = f"{name}.{key}".lstrip(".")
        if isinstance(module, _LISTS) and not isinstance(child, _LISTS):
            yield path, child
        else:
            yield from layers_in(child, path)
