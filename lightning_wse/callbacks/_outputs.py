"""What a step returns, as the dict that Model Zoo's hooks receive."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_wse.callbacks._base import Outputs


def as_outputs(result: Any) -> Outputs:
    if result is None:
        return {}
    if isinstance(result, Mapping):
        return dict(result)
    if isinstance(result, Tensor) and result.numel() == 1:
        return {"loss": result}
    if isinstance(result, (tuple, list)) and len(result) == 2 and "loss" in as_outputs(result[0]):
        return {"loss": result[0], "logits": result[1]}
    return {"output": result}


def as_result(outputs: Outputs, result: Any) -> Any:
    """``result`` with the edits that hooks made to its ``outputs``."""
    before = as_outputs(result)
    if before.keys() == outputs.keys() and all(before[key] is outputs[key] for key in before):
        return result
    return outputs["loss"] if isinstance(result, Tensor) and outputs.keys() == {"loss"} else outputs
