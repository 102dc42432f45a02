"""How the tools that we compare with are set up."""

import os
import socket
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader


def _zero_infinity(folder: str, batch: int) -> dict[str, Any]:
    """Weights and optimizer state on disk, with DeepSpeed's own Adam kernel."""
    disk = {"device": "nvme", "nvme_path": folder}
    return {
        "train_micro_batch_size_per_gpu": batch,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
        "aio": {"block_size": 2**20, "queue_depth": 8, "intra_op_parallelism": 1},
        "zero_optimization": {
            "stage": 3,
            "offload_param": disk | {"buffer_count": 32, "buffer_size": 10**7, "max_in_cpu": 0},
            "offload_optimizer": disk | {"buffer_count": 4},
            "sub_group_size": 10**8,
            "reduce_bucket_size": 10**7,
            "stage3_prefetch_bucket_size": 3 * 10**7,
            "stage3_max_live_parameters": 10**8,
            "stage3_max_reuse_distance": 10**8,
        },
    }


def _merged(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return settings | {
        key: _merged(settings.get(key, {}), value) if isinstance(value, dict) else value
        for key, value in changes.items()
    }


def train_with_deepspeed(build: Callable[[], Any], loader: DataLoader, clock: Any, changes: dict[str, Any]) -> None:
    """In its own loop, because Lightning's DeepSpeedStrategy needs a GPU."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    os.environ.update(DS_ACCELERATOR="cpu", MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo")
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="1")
    import deepspeed

    deepspeed.init_distributed("gloo")
    with tempfile.TemporaryDirectory() as folder:
        model, config = build().model, _merged(_zero_infinity(folder, loader.batch_size), changes)
        engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
        clock.on_train_start()
        for tokens in loader:
            engine.backward(loss := engine(input_ids=tokens, labels=tokens).loss)
            engine.step()
            clock.note(loss)


class OffloadingStrategy(ModelParallelStrategy):
    """Lightning's own would move the offloaded weights to the GPU."""

    def __init__(self) -> None:
        super().__init__(1, 1, process_group_backend="cpu:gloo,cuda:nccl" if torch.cuda.is_available() else None)

    def model_to_device(self) -> None:
        for module in self.model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(self.root_device))


def shard_with_offload(model: Any, mesh: Any) -> None:
    """FSDP2, with weights, gradients and the optimizer on the host, and 16 bits on the wire."""
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    offload, precision = (
        CPUOffloadPolicy(torch.cuda.is_available()),
        MixedPrecisionPolicy(torch.bfloat16, torch.float32),
    )
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh, offload_policy=offload, mp_policy=precision)
