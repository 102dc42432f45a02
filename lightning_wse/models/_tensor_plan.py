"""Which of a decoder's layers can be split between the ranks of a tensor-parallel group."""

from typing import Literal, NamedTuple

from torch import nn

from lightning_wse.models._decoder import Decoder

_ATTENTION = {f"self_attn.proj_{name}_dense_layer": "outputs" for name in "qkv"}
_ATTENTION |= {"self_attn.proj_output_dense_layer": "inputs"}
_FEED_FORWARD = {"ffn.ffn.0.linear_layer": "outputs", "ffn.ffn.0.linear_layer_for_glu": "outputs"}
_FEED_FORWARD |= {"ffn.ffn.1.linear_layer": "inputs"}


class TensorPlan(NamedTuple):
    # Each pair of layers splits the first's outputs and the second's inputs, and so needs one sum over the ranks.
    layers: dict[nn.Module, Literal["outputs", "inputs"]]
    # What stays whole on every rank, and why.
    notices: list[str]


def tensor_plan(model: nn.Module, size: int) -> TensorPlan:
    decoders = [each for each in model.modules() if isinstance(each, Decoder)]
    if not decoders:
        raise ValueError(
            f"tensor_parallel_size: only the native decoder can be split, and this {type(model).__name__} holds none."
        )
    plan = TensorPlan({}, [])
    for decoder in decoders:
        if any(hasattr(each, "_lora") or "forward" in vars(each) for each in decoder.modules()):
            raise ValueError("tensor_parallel_size: layers with LoRA or int8 cannot be split. Leave one of them out.")
        for part, (names, reason) in _parts(decoder, size).items():
            if reason:
                plan.notices.append(f"{part} is not split, since {reason}")
                continue
            for block in decoder.transformer_decoder.layers:
                plan.layers.update({layer: names[name] for name, layer in block.named_modules() if name in names})
    if not plan.layers:
        raise ValueError(f"tensor_parallel_size: nothing is left to split. {'; '.join(plan.notices)}.")
    return plan


def _parts(decoder: Decoder, size: int) -> dict[str, tuple[dict, str | None]]:
    config = decoder.config
    attention = feed_forward = None
    if config.position_embedding_type in ("alibi", "relative"):
        attention = f"the {config.position_embedding_type} biases of all heads are made together"
    elif config.num_kv_groups % size:
        attention = f"{size} ranks cannot share its {config.num_kv_groups} key and value heads"
    if config.moe:
        feed_forward = "it is a mixture of experts"
    elif config.filter_size % size:
        feed_forward = f"{size} ranks cannot share its width of {config.filter_size}"
    return {"attention": (_ATTENTION, attention), "the feed-forward network": (_FEED_FORWARD, feed_forward)}
