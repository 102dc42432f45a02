"""The nesting of a .mdl file: its attribute ``__spec__``, a pickle of torch 2.4's ``TreeSpec``."""

import pickle
import struct
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

from lightning_wse.formats import _pickled
from lightning_wse.formats._pickled import MAX_DEPTH, Call

Keys = tuple[Any, ...]
_PYTREE = "torch.utils._pytree"
_KINDS = {"dict": dict, "list": list, "tuple": tuple, "OrderedDict": OrderedDict}


class Node(NamedTuple):
    """A container. None among its children is a leaf."""

    kind: type
    children: dict[Any, "Node | None"]


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


def dataset_name(keys: Keys) -> str:
    return quote(dotted(keys), safe="", errors="surrogatepass")


def flatten(value: Any, leaves: dict[Keys, Any], keys: Keys = ()) -> Node | None:
    """The nesting of ``value``. Its leaves are added to ``leaves``."""
    if not isinstance(value, (Mapping, list, tuple)):
        leaves[keys] = value
        return None
    if len(keys) >= MAX_DEPTH:
        raise ValueError(f"{dotted(keys[:5])!r} holds itself, or is nested more than {MAX_DEPTH} deep")
    kind = next((each for each in (OrderedDict, list, tuple) if isinstance(value, each)), dict)
    children = {}
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        if not isinstance(key, (str, int)):
            raise ValueError(f"{dotted(keys)!r} has a key of type {type(key).__name__}. Use strings or integers")
        key = str.__str__(key) if isinstance(key, str) else key if isinstance(key, bool) else int(key)
        children[key] = flatten(item, leaves, (*keys, key))
    return Node(kind, children)


def leaves_of(node: Node | None, keys: Keys = ()) -> Iterator[Keys]:
    if node is None:
        yield keys
    else:
        for key, child in node.children.items():
            yield from leaves_of(child, (*keys, key))


def unflatten(node: Node | None, leaves: Mapping[Keys, Any], keys: Keys = ()) -> Any:
    if node is None:
        return leaves[keys]
    items = {key: unflatten(child, leaves, (*keys, key)) for key, child in node.children.items()}
    return node.kind(items if issubclass(node.kind, dict) else items.values())


def encode(root: Node) -> bytes:
    out = [pickle.PROTO, b"\x04"]
    memo: dict[Any, bytes] = {}

    def recall(label: Any) -> bool:
        out.append(memo.get(label, b""))
        return label in memo

    def remember(label: Any) -> None:
        index = len(memo)
        memo[label] = pickle.BINGET + bytes([index]) if index < 256 else pickle.LONG_BINGET + struct.pack("<I", index)
        out.append(pickle.MEMOIZE)

    def scalar(value: Any) -> None:
        if isinstance(value, str):
            if not recall(value):
                text = value.encode(errors="surrogatepass")
                out.append(pickle.BINUNICODE + struct.pack("<I", len(text)) + text)
                remember(value)
        else:
            out.append(pickle.dumps(value, protocol=2)[2:-1])  # Without the header and the stop.

    def name(module: str, attribute: str) -> None:
        if not recall((module, attribute)):
            scalar(module)
            scalar(attribute)
            out.append(pickle.STACK_GLOBAL)
            remember((module, attribute))

    def spec(node: Node | None) -> tuple[int, int]:
        """Returns how many nodes and leaves it has."""
        if node is None and recall(None):
            return 1, 1
        name(_PYTREE, "LeafSpec" if node is None else "TreeSpec")
        out.append(pickle.EMPTY_TUPLE + pickle.NEWOBJ + pickle.EMPTY_DICT + pickle.MARK)
        scalar("type")
        if node is None:
            scalar(None)
        elif node.kind is OrderedDict:
            name("collections", "OrderedDict")
        else:
            name("dill._dill", "_load_type")
            scalar(node.kind.__name__)
            out.append(pickle.TUPLE1 + pickle.REDUCE)
        scalar("context")
        if node is not None and issubclass(node.kind, dict):
            out.append(pickle.EMPTY_LIST + pickle.MARK)
            for key in node.children:
                scalar(key)
            out.append(pickle.APPENDS)
        else:
            scalar(None)
        scalar("children_specs")
        out.append(pickle.EMPTY_LIST + pickle.MARK)
        counts = [spec(child) for child in node.children.values()] if node else []
        out.append(pickle.APPENDS)
        nodes, leaves = 1 + sum(each[0] for each in counts), sum(each[1] for each in counts) + (node is None)
        for item in ("num_nodes", nodes, "num_leaves", leaves, "num_children", len(counts)):
            scalar(item)
        out.append(pickle.SETITEMS + pickle.BUILD)
        if node is None:
            remember(None)
        return nodes, leaves

    spec(root)
    pickled = b"".join([*out, pickle.STOP])
    if len(pickled) > _pickled.MAX_BYTES:
        raise ValueError("it has too many entries. Keep long lists as arrays or tensors")
    return pickled


def decode(pickled: bytes) -> Node:
    """Raises ValueError."""
    budget = len(pickled)  # Each node takes a byte, unless the pickle repeats whole trees.

    def node(spec: Call, depth: int) -> Node | None:
        nonlocal budget
        budget -= 1
        if budget < 0 or depth > MAX_DEPTH:
            raise ValueError(f"it repeats itself, or is nested more than {MAX_DEPTH} deep")
        if spec.function == f"{_PYTREE}.LeafSpec":
            return None
        named, children = spec.state["type"], spec.state["children_specs"]
        kind = _KINDS[str.rpartition(named.arguments[0] if named.arguments else named.function, ".")[2]]
        keys = spec.state["context"] if issubclass(kind, dict) else range(len(children))
        if not all(isinstance(key, _pickled.SCALARS) for key in keys):
            raise ValueError("it has a key that is not a number or a string")
        return Node(kind, {key: node(child, depth + 1) for key, child in zip(keys, children, strict=True)})

    try:
        root = node(_pickled.parse(pickled), 0)
    except (LookupError, TypeError, AttributeError):
        root = None
    if root is None or not issubclass(root.kind, dict):
        raise ValueError("it does not describe a dictionary of dictionaries, lists and tuples")
    return root
