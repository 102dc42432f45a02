"""What cannot work on streamed weights. Each is named before the first step, with the way out."""

import torch
from lightning.pytorch.plugins import BitsandbytesPrecision, DeepSpeedPrecision, FSDPPrecision, Precision
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.nn import Module
from torch.optim import Optimizer

_PRECISIONS = {
    BitsandbytesPrecision: "it quantizes weights by moving them to a GPU for good. Use precision='bf16-true' instead",
    DeepSpeedPrecision: "it needs DeepSpeed's engine. Remove it, and give its value to the Trainer as precision=",
    FSDPPrecision: "it leaves casting and clipping to FSDP. Remove it, and give its value to the Trainer as precision=",
}
# Known by name, since some are slow to import and others are seldom installed.
_WRAPPERS = {
    "torch.nn.parallel.distributed.DistributedDataParallel",
    "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel",
}
_CUDA_OPTIMIZERS = (
    "apex.optimizers.",
    "apex.contrib.optimizers.",
    "deepspeed.ops.adam.fused_adam.",
    "deepspeed.ops.lamb.",
    "transformer_engine.pytorch.optimizers.",
)
_REPLICAS = "For data parallelism, give the Trainer devices= and num_nodes="


def check_precision(plugin: Precision) -> None:
    for kind, reason in _PRECISIONS.items():
        if isinstance(plugin, kind):
            raise _refusal(f"the plugin {type(plugin).__name__}", reason)


def check_model(model: Module, device: torch.device) -> None:
    for name, module in model.named_modules(prefix=type(model).__name__):
        if _lineage(module) & _WRAPPERS:
            raise _refusal(
                f"the {type(module).__name__} wrapper at {name}",
                f"it manages the weights and gradients itself. Remove the wrapper. {_REPLICAS}",
            )
        if device.type != "cpu" and isinstance(module, torch.jit.ScriptModule) and any(module.named_parameters()):
            raise _refusal(
                f"the TorchScript module {name} on a GPU",
                "its weights cannot be sent to code that runs outside Python. Train the original module instead",
            )
        places = set(map(str, vars(module).get("hf_device_map", {}).values()))
        if len(places) > 1 or "disk" in places:
            raise _refusal(
                f"the device_map of {name}",
                f"it spreads the weights over {', '.join(sorted(places))}. Leave device_map out, and call "
                "from_pretrained under `trainer.init_module()`, which loads into MemoryX",
            )
    for name, parameter in model.named_parameters(prefix=type(model).__name__):
        if "torch.distributed.tensor.DTensor" in _lineage(parameter):
            raise _refusal(
                f"the DTensor {name}",
                "MemoryX holds only whole tensors, so it would not stream. Remove the calls of fully_shard, "
                f"parallelize_module or distribute_tensor. {_REPLICAS}",
            )


def check_optimizer(optimizer: Optimizer, device: torch.device) -> None:
    name, lineage = type(optimizer).__name__, _lineage(optimizer)
    if any(each.startswith(_CUDA_OPTIMIZERS) for each in lineage):
        raise _refusal(
            f"the optimizer {name}",
            "it has only CUDA kernels, and the update runs on the host. Use one from torch.optim, such as AdamW",
        )
    if any(group.get("capturable") for group in optimizer.param_groups):
        raise _refusal(f"{name}(capturable=True)", "the update runs on the host, outside CUDA graphs. Leave it out")
    if device.type != "cpu" and any(each.endswith(".ZeroRedundancyOptimizer") for each in lineage):
        raise _refusal(
            f"{name} on a GPU", "NCCL cannot broadcast weights that are on the host. Use its optimizer_class directly"
        )


def _lineage(value: object) -> set[str]:
    return {f"{kind.__module__}.{kind.__name__}" for kind in type(value).__mro__}


def _refusal(what: str, reason: str) -> MisconfigurationException:
    return MisconfigurationException(f"WSEStrategy cannot use {what}: {reason}.")
