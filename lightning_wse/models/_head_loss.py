"""The output head and the cross-entropy together, so that a large batch's logits never exist all at once."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_wse.models._attention import softcap
from lightning_wse.models._dtypes import compute_type
from lightning_wse.models._loss import cross_entropy, log_partition
from lightning_wse.models._parts import forward_hooks, is_observed, recomputed
from lightning_wse.streaming._advice import advice
from lightning_wse.streaming._kernels import is_handling
from lightning_wse.streaming._torch import uncompiled

# The most logits that are held at once.
_MOST = {"cpu": 2**26, "cuda": 2**28}
# Tokens by ids. A CPU's tile stays in its cache, and a GPU's is large enough to hide the launches.
_TILE = {"cpu": (1024, 1024), "cuda": (8192, 8192)}


_Results = tuple[Tensor, Tensor | None, Tensor | None]


class Finish(NamedTuple):
    """What lies between the head and the loss."""

    scale: float
    cap: float | None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else softcap(logits, self.cap)


def head_loss(
    head: nn.Module, finish: Finish, x: Tensor, labels: Tensor, vocab_size: int, predicts: bool, sums: bool
) -> _Results:
    """Each token's cross-entropy, the likeliest ids if it ``predicts``, and the logits' logsumexp if it ``sums``."""

    def whole(x: Tensor, labels: Tensor) -> _Results:
        logits = finish(head(x))
        ids = logits.detach().argmax(dim=-1) if predicts else None
        return cross_entropy(logits, labels), ids, log_partition(logits) if sums else None

    most = _MOST.get(x.device.type)
    if most is None or labels.numel() * vocab_size <= most or is_observed(head):
        return whole(x, labels)
    rows, targets = x.flatten(0, 1), labels.flatten().long()
    if _is_plain_product(head):
        losses, ids, totals = _in_tiles(head, rows, targets, finish, predicts)
    else:
        losses, ids, totals = _in_rows(whole, rows, targets, max(most // vocab_size, 1))
    shape = labels.shape
    return losses.view(shape), ids.view(shape) if predicts else None, totals.view(shape) if sums else None


@uncompiled
def _is_plain_product(head: nn.Module) -> bool:
    is_plain = type(head) is nn.Linear and not (forward_hooks(head) or "forward" in vars(head) or is_handling())
    # An autograd Function is sent its arguments whole, where a call of the layer is split to fit.
    return is_plain and not advice().is_too_large(cast(Tensor, head.weight))


def _in_rows(whole: Callable[..., Any], rows: Tensor, targets: Tensor, size: int) -> list[Any]:
    """For a head that has to be called, such as one with an adapter."""
    parts = zip(rows[None].split(size, 1), targets[None].split(size, 1), strict=True)
    results = zip(*(recomputed(whole, *part) for part in parts), strict=True)
    return [None if each[0] is None else torch.cat(each, 1) for each in results]


@uncompiled  # A compiler would unroll thousands of tiles.
def _in_tiles(head: nn.Module, rows: Tensor, *others: Any) -> Any:
    dtype = compute_type(rows)
    with torch.autocast(rows.device.type, enabled=False):
        return advice().in_place_of(head, lambda: _TiledLoss.apply(rows.to(dtype), head.weight, head.bias, *others))


def _slices(length: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, length, size)]


class _Tiles(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    labels: Tensor
    finish: Finish

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.x.dtype, torch.float32)

    def columns(self) -> Iterator[tuple[slice, Tensor]]:
        """The outer loop, so that a streamed weight is read once and its gradient is written once."""
        for ids in _slices(len(self.weight), _TILE[self.x.device.type][1]):
            yield ids, self.weight[ids].to(self.x.dtype)

    def rows(self, ids: slice, weight: Tensor) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """The tokens, their logits, the column of each label, and whether the label is in this tile at all."""
        bias = None if self.bias is None else self.bias[ids].to(self.x.dtype)
        offsets = (self.labels - ids.start)[:, None]
        columns = offsets.clamp(0, len(weight) - 1)
        inside = (columns == offsets).to(self.wide)
        for tokens in _slices(len(self.x), _TILE[self.x.device.type][0]):
            logits = self.finish(F.linear(self.x[tokens], weight, bias)).to(self.wide)
            yield tokens, logits, columns[tokens], inside[tokens]


class _TiledLoss(torch.autograd.Function):
    """Backward computes each tile again, from the log of each token's sum of exponentials."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, finish: Finish, predicts: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        tiles = _Tiles(x, weight, bias, labels, finish)
        peaks = x.new_full((len(x), 1), -torch.inf, dtype=tiles.wide)
        sums, chosen, likeliest = torch.zeros_like(peaks), torch.zeros_like(peaks), torch.zeros_like(labels)[:, None]
        for ids, part in tiles.columns():
            for tokens, logits, columns, inside in tiles.rows(ids, part):
                chosen[tokens].addcmul_(logits.gather(1, columns), inside)
                if predicts:
                    top, where = logits.max(dim=1, keepdim=True)
                    likeliest[tokens] = torch.where(top > peaks[tokens], where + ids.start, likeliest[tokens])
                else:
                    top = logits.amax(dim=1, keepdim=True)
                top = torch.maximum(top, peaks[tokens])
                sums[tokens].mul_((peaks[tokens] - top).exp_()).add_(logits.sub_(top).exp_().sum(1, keepdim=True))
                peaks[tokens] = top
        totals = sums.log_().add_(peaks)
        ctx.save_for_backward(x, weight, bias, labels, totals)
        ctx.finish = finish
        ctx.set_materialize_grads(False)
        return (totals - chosen).flatten() * (labels >= 0), likeliest.flatten(), totals.flatten().clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor, _: Any, of_totals: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, bias, labels, totals = ctx.saved_tensors
        tiles, finish = _Tiles(x, weight, bias, labels, ctx.finish), ctx.finish
        factors = (gradient * (labels >= 0))[:, None] * finish.scale
        of_x = torch.zeros_like(x, dtype=tiles.wide)
        of_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        of_bias = torch.zeros_like(bias, dtype=tiles.wide) if ctx.needs_input_grad[2] else None
        with torch.autocast(x.device.type, enabled=False):
            for ids, part in tiles.columns():
                of_part = torch.zeros_like(part, dtype=tiles.wide)
                for tokens, logits, columns, inside in tiles.rows(ids, part):
                    slopes = 1 if finish.cap is None else 1 - (logits / finish.cap).square()
                    chances = logits.sub_(totals[tokens]).exp_()
                    extra = None if of_totals is None else chances * (of_totals[tokens, None] * finish.scale * slopes)
                    errors = chances.scatter_add_(1, columns, -inside).mul_(factors[tokens] * slopes)
                    if extra is not None:
                        errors.add_(extra)
                    if of_bias is not None:
                        of_bias[ids].add_(errors.sum(dim=0))
                    errors = errors.to(x.dtype)
                    _add_product(of_x[tokens], errors, part)
                    if of_weight is not None:
                        _add_product(of_part, errors.T, x[tokens])
                if of_weight is not None:
                    of_weight[ids] = of_part
        return of_x, of_weight, of_bias, None, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    total.addmm_(left, right) if total.dtype == left.dtype else total.add_(left @ right)
