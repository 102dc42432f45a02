"""Checks what a read hook returns, and applies the settings of its semantic regions."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from lightning_wse.data._preprocess._config import Processing
from lightning_wse.data._preprocess._errors import BadRecord

_SHAPE = "the read hook must return a list of {'type': role, 'content': [{region: text}]}"
_KEYS = {"type", "content", "fields", "semantic_loss_weight", "semantic_drop_mask", "semantic_attention_mask"}


class Region(NamedTuple):
    text: Any  # In NLG it may be token ids.
    # None leaves it to the mode.
    weight: int | None = None
    # From attention.
    is_hidden: bool = False
    # Then `text` is the image's name or bytes.
    is_image: bool = False
    name: str = "text"


class Turn(NamedTuple):
    role: str
    regions: list[Region]
    # What else the chat template gets with the message.
    fields: Mapping[str, Any] = MappingProxyType({})

    @property
    def text(self) -> str:
        return "".join(region.text for region in self.regions)

    def weighted(self, default: int) -> list[Region]:
        regions = self.regions or [Region("")]
        return [each._replace(weight=default) if each.weight is None else each for each in regions]

    def stripped(self, *, start: bool = True, end: bool = True) -> "Turn":
        regions = list(self.regions)
        for wanted, at, strip in ((start, 0, str.lstrip), (end, -1, str.rstrip)):
            while wanted and regions and not strip(regions[at].text):
                del regions[at]
            if wanted and regions:
                regions[at] = regions[at]._replace(text=strip(regions[at].text))
        return self._replace(regions=regions)


def turns_of(returned: Any, settings: Processing, *, takes_ids: bool, takes_images: bool) -> list[Turn]:
    if not isinstance(returned, list) or not all(isinstance(each, dict) for each in returned):
        raise BadRecord(f"{_SHAPE}, and returned {returned!r:.80}.")
    turns = []
    for each in returned:
        if unknown := each.keys() - _KEYS:
            raise BadRecord(f"a turn has the key {unknown.pop()!r}, and may have only {', '.join(sorted(_KEYS))}.")
        if (regions := _regions(each, settings, takes_ids, takes_images)) or not each["content"]:
            turns.append(Turn(str(each.get("type", "text")), regions, each.get("fields") or {}))
    return turns


def names_in(returned: list[dict[str, Any]]) -> set[str]:
    """Of its roles and regions."""
    return {name for turn in returned for each in turn["content"] for name in (*each, turn.get("type", ""))}


def _regions(turn: dict[str, Any], settings: Processing, takes_ids: bool, takes_images: bool) -> list[Region]:
    content = turn.get("content")
    if not isinstance(content, list) or not all(isinstance(each, dict) and len(each) == 1 for each in content):
        raise BadRecord(f"{_SHAPE}, and a turn's content is {content!r:.80}.")

    def setting(key: str, index: int, name: str, default: Any) -> Any:
        own = turn.get(key)
        if own is not None and not (isinstance(own, list) and len(own) == len(content)):
            raise BadRecord(f"a turn's {key} must list one value for each of its {len(content)} regions.")
        by_name = getattr(settings, key)
        return own[index] if own is not None else by_name.get(name, by_name.get(turn.get("type"), default))

    regions = []
    for index, [(name, text)] in enumerate(each.items() for each in content):
        if setting("semantic_drop_mask", index, name, False):
            continue
        weight = setting("semantic_loss_weight", index, name, None)
        is_image, is_hidden = name == "image", not setting("semantic_attention_mask", index, name, True)
        if (is_image or is_hidden) and not takes_images:
            raise BadRecord(
                f"the region {name!r} is an image or is hidden from attention, which needs dataset.is_multimodal."
            )
        if weight is not None and not (isinstance(weight, (int, float)) and 0 <= weight < 2**31 and weight % 1 == 0):
            raise BadRecord(f"the region {name!r} has the loss weight {weight!r}, and the mask holds whole numbers.")
        are_ids = takes_ids and isinstance(text, list) and all(type(each) is int and 0 <= each < 2**31 for each in text)
        if not (isinstance(text, str) or are_ids or is_image):
            raise BadRecord(f"the region {name!r} must be text{' or token ids' * takes_ids}, and is {text!r:.60}.")
        regions.append(Region(text, None if weight is None else int(weight), is_hidden, is_image, name))
    return regions
