"""Renames and rearranges weights between our decoder and a family's files. Nothing is read until it is loaded."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_wse.models._config import DecoderConfig
from lightning_wse.models._deferred import Deferred, Weights, check_shapes, derived, held
from lightning_wse.models._dtypes import widened
from lightning_wse.models._hf._families import FAMILIES, native_keys
from lightning_wse.models._hf._family import QKV, Layout
from lightning_wse.models._keys import HEAD, TABLE, config_of, expected_weights
from lightning_wse.models._positions import alibi_slopes

SLOPES = "embedding_layer.position_embed_helper.slopes"
_BLOCK = re.compile(r"transformer_decoder\.layers\.(\d+)\.(.+)")
_FUSED_EXPERTS = re.compile(r"(.+\.experts)\.fused_ffns\.(.+)\.expert_weights")
_EXPERT = re.compile(r"(.+\.experts)\.experts\.(\d+)\.ffn\.(.+)\.weight")
# Constants that older releases of transformers saved.
_BUFFERS = re.compile(r"\.(attn|attention)\.(bias|masked_bias|embed_positions)$|\.rotary_emb\.inv_freq$")


def is_buffer(name: str) -> bool:
    """Of a file's tensors, one that is no weight. It may be a mask, and infinite."""
    return bool(_BUFFERS.search(name))


def to_theirs(weights: Weights, ours: DecoderConfig, layout: Layout) -> Weights:
    """A tied head is left out, as in transformers' files."""
    weights = _separate_experts(weights)
    result = {}
    for name, parts in _links(weights, ours, layout).items():
        change = functools.partial(_joined, parts[0], ours, layout)
        result[name] = derived(change, *(weights[part] for part in parts))
    return result


def to_ours(stored: Weights, config: Mapping[str, Any], *, fused_experts: bool = True) -> Weights:
    """``stored`` has the names of a file, or of a transformers model in memory."""
    ours = config_of(native_keys(config))
    layout = FAMILIES[config["model_type"]].layout(ours)
    expected = _separate_experts(expected_weights(ours))
    stored = _respelled(stored, ours, layout)
    check_shapes(stored, to_theirs(expected, ours, layout))
    found = {}
    for name, parts in _links(expected, ours, layout).items():
        for part in parts:
            found[part] = derived(functools.partial(_part, part, len(parts) > 1, ours, layout), stored[name])
    if SLOPES in expected:
        found[SLOPES] = held(torch.tensor(alibi_slopes(ours.num_heads), dtype=torch.float32, device="cpu"))
    by_tie = {expected[name]: each for name, each in found.items()}
    weights = {name: by_tie[each] for name, each in expected.items()}
    return _fuse_experts(weights) if fused_experts else weights


def _links(weights: Weights, ours: DecoderConfig, layout: Layout) -> dict[str, list[str]]:
    """Our names for each of theirs."""
    links: dict[str, list[str]] = {}
    for name in weights:
        layer, _, kind = name.rpartition(".")
        if name == SLOPES or layer == "transformer_decoder.norm" or (name == HEAD and ours.share_embedding_weights):
            continue
        if block := _BLOCK.fullmatch(layer):
            theirs = f"{layout.base}.{layout.blocks}.{block[1]}.{layout.inner[block[2]]}"
        else:
            theirs = layout.head if layer == "lm_head" else f"{layout.base}.{layout.outer[layer]}"
        links.setdefault(f"{theirs}.{kind}", []).append(name)
    # Queries come first, whatever the order in a checkpoint.
    return {theirs: sorted(names, key=lambda name: _projection(name) or 0) for theirs, names in links.items()}


def _projection(name: str) -> int | None:
    """0 for queries, 1 for keys and 2 for values."""
    return next((index for index, each in enumerate(QKV) if each in name), None)


def _joined(name: str, ours: DecoderConfig, layout: Layout, *parts: Tensor) -> Tensor:
    """``name`` is that of the first part."""
    if (first := _projection(name)) is not None:
        parts = tuple(_paired(each, index, ours, layout, back=False) for index, each in enumerate(parts, first))
    groups = ours.num_kv_groups if layout.by_group else 1
    whole = parts[0] if len(parts) == 1 else torch.cat([x.unflatten(0, (groups, -1)) for x in parts], 1).flatten(0, 1)
    if layout.norm_offset and _is_norm(name):
        return widened(whole) - 1
    return whole.t() if layout.transposed and _BLOCK.fullmatch(name) else whole


def _part(name: str, fused: bool, ours: DecoderConfig, layout: Layout, whole: Tensor) -> Tensor:
    if layout.norm_offset and _is_norm(name):
        return widened(whole) + 1
    if layout.transposed and _BLOCK.fullmatch(name):
        whole = whole.t()
    if (index := _projection(name)) is None:
        return whole
    if fused:
        groups = ours.num_kv_groups if layout.by_group else 1
        rows = [heads * ours.head_size // groups for heads in (ours.num_heads, ours.num_kv_groups, ours.num_kv_groups)]
        whole = whole.unflatten(0, (groups, -1)).split(rows, dim=1)[index].flatten(0, 1)
    return _paired(whole, index, ours, layout, back=True)


def _is_norm(name: str) -> bool:
    return name.startswith("ln_f") or ".norm" in name


def _paired(rows: Tensor, projection: int, ours: DecoderConfig, layout: Layout, *, back: bool) -> Tensor:
    """Moves the rotary pairs of queries and keys from neighbouring rows to the two halves of each head, or back."""
    if projection == 2 or not layout.half_split or ours.position_embedding_type != "rotary":
        return rows
    heads, turned = rows.unflatten(0, (-1, ours.head_size)), ours.rotary_dim or 0
    moved = heads[:, :turned].unflatten(1, (2, -1) if back else (-1, 2)).transpose(1, 2).flatten(1, 2)
    return (moved if turned == ours.head_size else torch.cat((moved, heads[:, turned:]), 1)).flatten(0, 1)


def _separate_experts(weights: Weights) -> Weights:
    result = {}
    for name, each in weights.items():
        if fused := _FUSED_EXPERTS.fullmatch(name):
            for index in range(each.shape[1]):
                pick = functools.partial(torch.select, dim=1, index=index)
                result[f"{fused[1]}.experts.{index}.ffn.{fused[2]}.weight"] = derived(pick, each)
        else:
            result[name] = each
    return result


def _fuse_experts(weights: Weights) -> Weights:
    parts: dict[str, list[Deferred]] = {}
    for name, each in weights.items():
        expert = _EXPERT.fullmatch(name)
        parts.setdefault(f"{expert[1]}.fused_ffns.{expert[3]}.expert_weights" if expert else name, []).append(each)
    return {name: each[0] if name in weights else _stacked(each) for name, each in parts.items()}


def _stacked(experts: list[Deferred]) -> Deferred:
    """torch.stack would hold every expert twice."""
    first = experts[0]
    like = torch.empty((len(experts), *first.shape), dtype=first.dtype, device="meta").transpose(0, 1)

    def load() -> Tensor:
        whole = torch.empty_like(like, device="cpu")
        for index, each in enumerate(experts):
            whole[:, index] = each.load()
        return whole

    return Deferred(like, load)


def _respelled(stored: Weights, ours: DecoderConfig, layout: Layout) -> Weights:
    """Under the names that ``to_theirs`` gives."""
    result = {}
    for name, each in stored.items():
        layer, _, kind = name.rpartition(".")
        if layer in ("lm_head", layout.head):
            result[f"{layout.head}.{kind}"] = each
        elif not is_buffer(name):
            # A file may hold the model without its head, as GPT-2's does.
            name = f"{layout.base}.{name.removeprefix(f'{layout.base}.')}"
            result |= _as_saved_by_mixtral(name, each) if ours.moe else {name: each}
    head, table = f"{layout.head}.weight", f"{layout.base}.{layout.outer[TABLE.removesuffix('.weight')]}.weight"
    if ours.share_embedding_weights and head in result:
        spare = result.pop(head)
        if result.setdefault(table, spare) is not spare and not torch.equal(spare.load(), result[table].load()):
            raise ValueError(f"tie_word_embeddings is true, but {head} differs from {table}. Set it to false.")
    return result


def _as_saved_by_mixtral(name: str, weight: Deferred) -> Weights:
    """In memory, transformers keeps the experts of a block in two tensors."""
    prefix, _, last = name.replace(".mlp.", ".block_sparse_moe.").rpartition(".")
    parts = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}.get(last)
    if parts is None:
        return {f"{prefix}.{last}": weight}

    def pick(expert: int, half: int, tensor: Tensor) -> Tensor:
        return tensor[expert].chunk(len(parts))[half]

    return {
        f"{prefix}.{expert}.{part}.weight": derived(functools.partial(pick, expert, half), weight)
        for expert in range(weight.shape[0])
        for half, part in enumerate(parts)
    }
