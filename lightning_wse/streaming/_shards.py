"""Moves between whole tensors and DTensors. Each function leaves ordinary tensors as they are."""

from typing import Any

from torch import Tensor


def is_split(tensor: Any) -> bool:
    """Without importing DTensor, which takes a second."""
    return hasattr(tensor, "full_tensor")


def whole(tensor: Any) -> Any:
    """Every rank of the tensor's group must call it."""
    return tensor.detach().full_tensor() if is_split(tensor) else tensor


def local(tensor: Any) -> Tensor:
    part: Tensor = tensor.detach().to_local() if is_split(tensor) else tensor
    return part


def split_like(other: Any, tensor: Any) -> Any:
    """This rank's part of ``tensor``, if that is a whole tensor with the shape of a split one."""
    if not is_split(other) or is_split(tensor) or getattr(tensor, "shape", None) != other.shape:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, other.device_mesh, other.placements, src_data_rank=None).clone()
