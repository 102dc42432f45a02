"""The lines that open a run."""

from lightning.pytorch.accelerators import Accelerator

from lightning_wse.plugin._accelerator import WSEAccelerator
from lightning_wse.streaming._engine import Engine
from lightning_wse.streaming._placement import Placement
from lightning_wse.streaming._sizes import format_size
from lightning_wse.wafer._systems import SYSTEMS


def summarize(engine: Engine, placement: Placement, accelerator: Accelerator, ranks: int) -> str:
    budget = f"budget {format_size(engine.budget)}" if engine.streams else "computes on host memory in place"
    rows = {
        "MemoryX": "host memory" if placement.folder is None else f"disk, in {placement.folder}",
        "needed": str(placement.needed),
        "available": format_size(placement.available),
        "device": f"{engine.device}, {'computes on copies, ' if engine.copies else ''}{budget}",
    }
    if ranks > 1:
        rows["SwarmX"] = f"{ranks} replicas; the sizes above are those of one node"
    if isinstance(accelerator, WSEAccelerator):
        rows["modelling"] = f"{SYSTEMS[accelerator.system]}; no Cerebras hardware is used"
    title = f"Weight streaming for {placement.needed.parameters:,} parameters"
    return "\n".join([title, *(f"  {name:<10} {text}" for name, text in rows.items())])
