"""Gives every rank the first rank's weights and buffers."""

import collections
import itertools
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_wse.streaming._pager import Pager
from lightning_wse.streaming._store import Store
from lightning_wse.streaming._tensors import Layout, is_dense, is_plain
from lightning_wse.streaming.swarmx._groups import Group
from lightning_wse.streaming.swarmx._loans import PIECE, pieces, same_bytes


def check_same_model(everyone: Group, tensors: Iterable[tuple[str, Tensor]]) -> None:
    described = []
    for name, tensor in tensors:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"{name!r} belongs to a lazy module, which each rank would initialise differently. With several "
                "ranks, run one batch through the model before training."
            )
        strides = f" with strides {Layout.like(tensor).stride}" if isinstance(tensor, torch.nn.Parameter) else ""
        described.append(f"{name!r}, a {tensor.dtype} tensor of shape {tuple(tensor.shape)}{strides}")
    first, *others = everyone.gather(described)
    for rank, other in enumerate(others, 1):
        for ours, theirs in itertools.zip_longest(first, other, fillvalue="nothing more"):
            if ours != theirs:
                raise ValueError(f"Every rank must build the same model. Rank 0 has {ours}; rank {rank} has {theirs}.")


def broadcast_weights(everyone: Group, weights: Iterable[Tensor], store: Store, pager: Pager) -> None:
    """Only what differs is written, so that a weight mapped from a file need not be copied on every rank."""
    buffer = torch.empty(PIECE, dtype=torch.uint8)
    for weight in weights:
        if not is_plain(weight):
            broadcast_buffers([weight])
            continue
        own = pieces(weight)
        for index in range(len(own)):
            received = buffer[: len(own[index])]
            if everyone.rank == 0:
                with pager.holding([own[index]] if store.holds(weight) else [], learn=False):
                    received.copy_(own[index])
                store.page_out(own[index])
            dist.broadcast(received, 0, everyone.handle)
            if everyone.rank and not same_bytes(own[index], received, store, pager):
                if not store.holds(weight):
                    del own  # Its views would keep the weight's old memory alive.
                    store.adopt([weight], pager.copy)
                    own = pieces(weight)
                pager.copy(own[index], received)


def broadcast_buffers(buffers: Iterable[Tensor]) -> None:
    """On the default group, where a GPU's buffers need not leave it. Autograd does not count it as an edit."""
    kinds = collections.defaultdict(list)
    for buffer in buffers:
        if buffer.numel() and not buffer.is_sparse:
            kinds[buffer.dtype, buffer.device].append(buffer.data)
    for kind in kinds.values():
        flat = torch.cat([buffer.reshape(-1) for buffer in kind])
        dist.broadcast(flat.view(torch.uint8), 0)
        if dist.get_rank():
            for buffer, values in zip(kind, flat.split([buffer.numel() for buffer in kind]), strict=True):
                # An expanded buffer cannot be written, and is usually constant.
                if is_dense(buffer) or not torch.equal(buffer, values.view(buffer.shape)):
                    buffer.copy_(values.view(buffer.shape))
