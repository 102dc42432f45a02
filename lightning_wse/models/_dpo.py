"""Direct preference optimization: a decoder learns to prefer one answer, measured against a frozen copy of itself."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_wse._checks import check_positive
from lightning_wse._schema import filled
from lightning_wse._summaries import summarize_mean
from lightning_wse.models._loading import allocate
from lightning_wse.models._loss import ratio
from lightning_wse.models._metrics import _Ratio
from lightning_wse.models._nested import OF_THE_LOSS, decoder_model, without_idle
from lightning_wse.models._parametrization import lr_adjustment_groups
from lightning_wse.models._zoo_model import ZooModel, entries
from lightning_wse.models._zoo_models import DecoderModel

_POLICY, _REFERENCE = "policy_model.", "ref_model."
_ROWS = ("input_ids", "attention_mask", "labels")
# The tag of each figure in training, and in evaluation.
_TAGS = {
    "chosen_rewards": "eval/rewards_chosen",
    "rejected_rewards": "eval/rewards_rejected",
    "reward_accuracies": "eval/rewards_accuracies",
    "reward_margins": "eval/rewards_margins",
    "policy_chosen_logps": "eval/logps_chosen",
    "policy_rejected_logps": "eval/logps_rejected",
}


@dataclass(kw_only=True)
class _Objective:
    beta: float = 0.1
    reference_free: bool = False
    loss_type: Literal["sigmoid", "hinge", "ipo", "dpop"] = "sigmoid"
    disable_dropout: bool = True
    dpop_penalty_weight: float = 5.0


@dataclass(kw_only=True)
class DPOConfig:
    """The arguments of `DPOModel`.

    Args:
        policy_model: A decoder's `name` and keys, or the arguments of `PretrainedModel`.
        dpo: `beta`, `loss_type` (`sigmoid`, `hinge`, `ipo` or `dpop`), `dpop_penalty_weight`, `reference_free` and
            `disable_dropout`.
        compute_eval_metrics: Whether evaluation also gives rewards and log-probabilities.
    """

    policy_model: dict[str, Any]
    dpo: dict[str, Any] | None = None
    compute_eval_metrics: bool = True


class _Mean(_Ratio):
    def update(self, values: Tensor) -> None:
        self._add(values, torch.ones_like(values))


class DPOModel(ZooModel):
    """Trains `policy_model` on pairs of answers. `ref_model` starts with the same weights, and stays frozen."""

    def __init__(self, **keys: Any) -> None:
        super().__init__(DPOConfig(**keys))
        self._objective = objective = filled(_Objective, self.config.dpo, "dpo")
        check_positive(**{"dpo.beta": objective.beta})
        if not objective.dpop_penalty_weight >= 0:
            raise ValueError(f"dpo.dpop_penalty_weight must be 0 or more, not {objective.dpop_penalty_weight}.")
        if objective.loss_type != "dpop" and objective.dpop_penalty_weight != _Objective.dpop_penalty_weight:
            warnings.warn("Setting dpo.dpop_penalty_weight has no effect without loss_type='dpop'.", stacklevel=2)
        self.policy_model = decoder_model(self.config.policy_model, "policy_model")
        if (moe := self.policy_model.model.config.moe) and moe.load_balancing_loss_coef:
            warnings.warn("policy_model.moe.load_balancing_loss_coef has no effect on the loss of DPO.", stacklevel=2)
        self.ref_model = _copy_of(self.policy_model, self.config.policy_model).requires_grad_(False)
        vars(self.ref_model)["_stays_frozen"] = True
        if objective.disable_dropout:
            _switch_off_dropout(self.policy_model)
        self.register_load_state_dict_pre_hook(_before_load)

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        """The mean loss of a batch: `input_ids`, `attention_mask` and `labels`, after `chosen_` and `rejected_`."""
        if self.policy_model.model._z_loss_weight:
            raise ValueError("ZLoss adds to the next-token loss, which a DPOModel does not train on. Leave it out.")
        rows = entries(batch, *(f"{side}_{row}" for row in _ROWS for side in ("chosen", "rejected")))
        if len(shapes := {tuple(each.shape) for each in rows}) > 1:
            raise ValueError(f"The tensors of a batch must share one shape; found {sorted(shapes)}. Pad both answers.")
        # One pass over both answers, so that each weight is streamed once.
        both = {name: torch.cat(rows[2 * index : 2 * index + 2]) for index, name in enumerate(_ROWS)}
        with torch.no_grad(), _evaluating(self.ref_model):
            reference = self._log_probabilities(self.ref_model, both)
        policy = self._log_probabilities(self.policy_model, both)
        self._report(policy.detach(), reference)
        return self._losses(policy, reference).mean()

    def _log_probabilities(self, model: DecoderModel, batch: Mapping[str, Tensor]) -> Tensor:
        """`[2, pairs]`, with the chosen answers first."""
        sums = -model.model(batch, output_token_losses=True)[1].sum(dim=1)
        if self._objective.loss_type == "ipo":
            sums = ratio(sums, batch["attention_mask"].sum(dim=1).to(sums))
        return sums.view(2, -1)

    def _losses(self, policy: Tensor, reference: Tensor) -> Tensor:
        objective = self._objective
        lead = policy[0] - policy[1]
        if not objective.reference_free:
            lead = lead - (reference[0] - reference[1])
        if objective.loss_type == "hinge":
            return F.relu(1 - objective.beta * lead)
        if objective.loss_type == "ipo":
            return (lead - 0.5 / objective.beta).square()
        if objective.loss_type == "dpop":
            lead = lead - objective.dpop_penalty_weight * F.relu(reference[0] - policy[0])
        return -F.logsigmoid(objective.beta * lead)

    def _report(self, policy: Tensor, reference: Tensor) -> None:
        chosen, rejected = self._objective.beta * (policy - reference)
        figures = (chosen, rejected, (chosen > rejected).float(), chosen - rejected, *policy)
        for (tag, eval_tag), values in zip(_TAGS.items(), figures, strict=True):
            if self.training:
                summarize_mean(tag, values)
            self._update(eval_tag, values)

    def lr_adjustment_groups(self) -> dict[str, tuple[list[str], float]]:
        """The policy's: for each group, globs on parameter names and a factor on the learning rate."""
        return lr_adjustment_groups(self.policy_model.model.config)

    def _new_metrics(self) -> dict[str, Metric]:
        return {tag: _Mean() for tag in _TAGS.values() if self.config.compute_eval_metrics}

    @classmethod
    def _from_file(cls, keys: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        policy, idle = without_idle(keys.get("policy_model"), "policy_model", OF_THE_LOSS)
        return (keys if policy is None else keys | {"policy_model": policy}), idle


def _copy_of(policy: DecoderModel, section: Mapping[str, Any]) -> DecoderModel:
    """Built and not deep-copied, since registration is what places a parameter in MemoryX."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The policy has given them.
        if "pretrained" in section:
            return decoder_model(section, "policy_model")
        with torch.device("meta"):
            reference = decoder_model(section, "policy_model")
    allocate(reference)
    for own, original in zip(reference.parameters(), policy.parameters(), strict=True):
        if not (own.is_meta or original.is_meta):
            own.detach().copy_(original.detach())
    return reference


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Without `eval`, in which transformers' models choose their kernels again, and fail on the meta device."""
    training = [each for each in model.modules() if each.training]
    try:
        for each in training:
            each.training = False
        yield
    finally:
        for each in training:
            each.training = True


def _switch_off_dropout(model: DecoderModel) -> None:
    """Eval mode would do more than that. transformers' layers keep some rates as numbers, or read their config."""
    theirs = getattr(model.model, "lm", None)
    for holder in (*model.modules(), *([] if theirs is None else [theirs.config.get_text_config()])):
        if isinstance(holder, nn.Dropout):
            holder.p = 0.0
        for name, value in list(vars(holder).items()):
            if "drop" in name and isinstance(value, float):
                setattr(holder, name, 0.0)


def policy_in(weights: Mapping[str, Any]) -> Mapping[str, Any]:
    """Of a `DPOModel`'s weights, the policy's, named as a decoder's. Any others pass as they are."""
    bare = {name.removeprefix("model."): each for name, each in weights.items()}
    return {name.removeprefix(_POLICY): each for name, each in bare.items() if name.startswith(_POLICY)} or weights


def as_weights_of(model: nn.Module, saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """One decoder's weights start both halves of a `DPOModel`, and a decoder takes the policy's."""
    if isinstance(model, DecoderModel):
        return policy_in(saved)
    if not isinstance(model, DPOModel) or any(name.removeprefix("model.").startswith(_REFERENCE) for name in saved):
        return saved
    single = {f"model.{name.removeprefix('model.')}": each for name, each in policy_in(saved).items()}
    return {half + name: each for half in (_POLICY, _REFERENCE) for name, each in single.items()}


def _before_load(model: DPOModel, state: dict[str, Any], prefix: str, *_: Any) -> None:
    own = {name.removeprefix(prefix): each for name, each in state.items() if name.startswith(prefix)}
    if not any(name.startswith((_POLICY, _REFERENCE)) for name in own):
        for name in own:
            del state[prefix + name]
        state.update({prefix + name: each for name, each in as_weights_of(model, own).items()})
