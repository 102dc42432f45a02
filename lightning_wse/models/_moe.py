"""A mixture of experts in place of the feed-forward network."""

import dataclasses
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_wse._checks import check_choice, check_limit, check_sizes
from lightning_wse.models._experts import FusedExperts, SeparateExperts
from lightning_wse.models._feed_forward import NONLINEARITIES
from lightning_wse.models._initializers import InitializerLike, InitializerSpec, parse_initializer
from lightning_wse.models._routing import Routing
from lightning_wse.models._weights import linear

_MOST_EXPERTS = 4096


@dataclasses.dataclass(kw_only=True)
class MoEConfig:
    """How many experts there are, and how tokens reach them. No token is dropped.

    Args:
        num_experts: Routed experts.
        top_k: How many of them a token uses.
        num_shared_experts: Further experts that every token uses, with weight 1.
        routing_algorithm: `hash` sends a token to the expert `input_id % num_experts`.
        router_selection_nonlinearity: Turns the router's logits into the scores that choose experts. None is `softmax`.
        router_weighting_nonlinearity: Turns them into the weights of the chosen experts. None uses the scores.
        normalize_expert_weights: Whether those weights are divided by their sum plus `null_expert_bias`.
        null_expert_bias: Acts as the score of one more chosen expert, whose output is 0.
        sinkhorn_n_iters: Rounds of normalisation for `sinkhorn`.
        router_fp32: Whether the router's logits are cast to fp32.
        load_balancing_loss_coef: Factor on the load-balancing loss, which is added in training.
        gate_initializer: For the router.
        moe_implementation: `optimized` keeps a layer's experts in one tensor, and `functional` in separate modules.
    """

    num_experts: int = 0
    top_k: int = 1
    num_shared_experts: int | None = None
    routing_algorithm: Literal["learned", "hash"] = "learned"
    router_selection_nonlinearity: Literal["softmax", "sigmoid", "sinkhorn"] | None = None
    router_weighting_nonlinearity: Literal["softmax", "sigmoid"] | None = None
    normalize_expert_weights: bool = True
    null_expert_bias: float | None = 0.0
    sinkhorn_n_iters: int = 1
    router_fp32: bool = True
    load_balancing_loss_coef: float | None = 0.0
    gate_initializer: InitializerSpec | None = None
    moe_implementation: Literal["optimized", "functional"] = "optimized"

    def __post_init__(self) -> None:
        selection, weighting = self.router_selection_nonlinearity, self.router_weighting_nonlinearity
        check_choice("routing_algorithm", self.routing_algorithm, ("learned", "hash"))
        check_choice("router_selection_nonlinearity", selection, ("softmax", "sigmoid", "sinkhorn", None))
        check_choice("router_weighting_nonlinearity", weighting, ("softmax", "sigmoid", None))
        check_choice("moe_implementation", self.moe_implementation, ("optimized", "functional"))
        check_sizes(top_k=self.top_k, sinkhorn_n_iters=self.sinkhorn_n_iters)
        for name in ("num_experts", "num_shared_experts", "null_expert_bias", "load_balancing_loss_coef"):
            if not (getattr(self, name) or 0) >= 0:
                raise ValueError(f"{name} must be at least 0, not {getattr(self, name)!r}.")
        check_limit("num_experts plus num_shared_experts", self.total_experts, _MOST_EXPERTS)
        if self.total_experts > 1 and self.top_k > self.num_experts:
            raise ValueError(f"top_k is {self.top_k}, but num_experts is only {self.num_experts}.")
        if self.null_expert_bias and not self.normalize_expert_weights:
            raise ValueError("null_expert_bias needs normalize_expert_weights, since it is a part of the divisor.")
        if selection == "sinkhorn" and self.load_balancing_loss_coef:
            raise ValueError("load_balancing_loss_coef must be 0 with sinkhorn, whose scores have no gradient.")
        if self.routing_algorithm == "hash":
            unfit = {
                "top_k": self.top_k > 1,
                "num_shared_experts": self.num_shared_experts,
                "load_balancing_loss_coef": self.load_balancing_loss_coef,
                "router_selection_nonlinearity": selection,
                "router_weighting_nonlinearity": weighting,
            }
            if names := [name for name, value in unfit.items() if value]:
                raise ValueError(
                    f"routing_algorithm='hash' picks one expert by the token's id. Remove {', '.join(names)}."
                )

    @property
    def total_experts(self) -> int:
        return self.num_experts + (self.num_shared_experts or 0)


class SparseMoEBlock(nn.Module):
    """Sends each token of `[batch, sequence, hidden_size]` through a few feed-forward networks, and mixes the results.

    Args:
        hidden_size: Width of the input and the result.
        filter_size: Width inside each expert.
        moe: The experts and their routing.
        nonlinearity: The experts' activation.
        use_bias: Whether the experts have biases.
        kernel_initializer: For the weights.
        output_layer_initializer: For each expert's second layer instead.
    """

    def __init__(
        self,
        hidden_size: int,
        filter_size: int,
        moe: MoEConfig,
        nonlinearity: str = "gelu",
        use_bias: bool = False,
        *,
        kernel_initializer: InitializerLike = "xavier_uniform",
        output_layer_initializer: InitializerLike | None = None,
    ) -> None:
        super().__init__()
        check_sizes(hidden_size=hidden_size, filter_size=filter_size, num_experts=moe.num_experts)
        check_choice("nonlinearity", nonlinearity, NONLINEARITIES)
        fill = parse_initializer("kernel_initializer", kernel_initializer)
        fills = fill, parse_initializer("output_layer_initializer", output_layer_initializer or fill)
        self.moe = moe
        fill_gate = parse_initializer("gate_initializer", moe.gate_initializer or fill)
        self.gate = linear(hidden_size, moe.num_experts, bias=False, initializer=fill_gate)
        layout = FusedExperts if moe.moe_implementation == "optimized" else SeparateExperts
        self.experts = layout(moe.total_experts, hidden_size, filter_size, nonlinearity, use_bias, fills)

    def forward(self, x: Tensor, routing: Routing | None = None) -> Tensor:
        moe = self.moe
        scores, chosen, weights = self._hash(x, routing) if moe.routing_algorithm == "hash" else self._choose(x)
        if routing is not None:
            routing.record(scores, chosen)
        if moe.normalize_expert_weights:
            total = weights.sum(dim=-1, keepdim=True) + (moe.null_expert_bias or 0)
            weights = weights / total.clamp(min=torch.finfo(total.dtype).tiny)
        if moe.num_shared_experts:
            shared = torch.arange(moe.num_experts, moe.total_experts, device=chosen.device)
            chosen = torch.cat((chosen, shared.expand(*chosen.shape[:-1], -1)), dim=-1)
            weights = F.pad(weights, (0, moe.num_shared_experts), value=1.0)
        order = chosen.flatten().argsort(stable=True)
        if x.is_meta:  # Only the work is being counted, which is the same whichever experts do it.
            counts = [chosen[..., 0].numel()] * chosen.shape[-1]
        else:
            counts = chosen.flatten().bincount(minlength=moe.total_experts).tolist()
        # Copies, then permutations: backward adds to no row twice, and so is repeatable on a GPU too.
        copies = x[..., None, :].expand(*chosen.shape, -1).flatten(0, -2)
        # Not views: streaming would bring all of the tokens back for each expert's backward.
        parts = [part.clone() for part in copies.index_select(0, order).split(counts)]
        results = torch.cat(self.experts(parts)).index_select(0, order.argsort())
        return (results.unflatten(0, chosen.shape) * weights[..., None].to(results.dtype)).sum(dim=-2)

    def _choose(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Every expert's score, the chosen experts, and their weights."""
        moe, logits = self.moe, self.gate(x)
        compute_type = logits.dtype
        if moe.router_fp32:
            logits = logits.to(torch.promote_types(compute_type, torch.float32))
        scores = self._score(logits, moe.router_selection_nonlinearity)
        chosen = scores.to(compute_type).topk(moe.top_k, dim=-1).indices
        weights = (
            self._score(logits, moe.router_weighting_nonlinearity) if moe.router_weighting_nonlinearity else scores
        )
        return scores, chosen, weights.gather(-1, chosen)

    def _score(self, logits: Tensor, nonlinearity: str | None) -> Tensor:
        if nonlinearity != "sinkhorn":
            return logits.sigmoid() if nonlinearity == "sigmoid" else logits.softmax(dim=-1)
        logits = logits.detach()
        for _ in range(self.moe.sinkhorn_n_iters):
            logits = logits.log_softmax(dim=-1).log_softmax(dim=-2)
        return logits.exp()

    def _hash(self, x: Tensor, routing: Routing | None) -> tuple[Tensor, Tensor, Tensor]:
        if routing is None:
            raise ValueError("Hash routing needs the tokens. Pass routing=Routing(input_ids).")
        chosen = routing.input_ids.long() % self.moe.num_experts
        return F.one_hot(chosen, self.moe.num_experts).to(x.dtype), chosen[..., None], x.new_ones(*chosen.shape, 1)
