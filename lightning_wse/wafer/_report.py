"""A projection and a local estimate, in words."""

from typing import Any

from lightning_wse.streaming._sizes import format_size
from lightning_wse.wafer._systems import SYSTEMS

Rows = dict[str, str]

_LIMITS = {"compute": "compute", "link": "the link to MemoryX", "overhead": "the overhead of each layer"}
_TIERS = {"host": "host memory", "disk": "disk", None: "none: this strategy does not stream"}


def duration(seconds: float) -> str:
    for unit, size, least in (("days", 86400, 2), ("h", 3600, 2), ("min", 60, 2), ("s", 1, 1)):
        if seconds >= least * size:
            return f"{number(seconds / size)} {unit}"
    return f"{number(seconds * 1000)} ms"


def number(value: float) -> str:
    """To three digits."""
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def projection_title(projection: dict[str, Any]) -> str:
    return f"Projected on {projection['num_csx']} x {projection['system']} (a model, not a measurement)"


def projection_rows(projection: dict[str, Any]) -> Rows:
    own = projection
    low, high = map(number, own["samples_per_second_range"])
    tokens = f" of {own['sequence_length']:,} tokens" if own["sequence_length"] else ""
    spills = own["activation_bytes"] > SYSTEMS[own["system"]].sram_gigabytes * 10**9
    sent, returned = (format_size(own[f"streamed_{way}_bytes"]) for way in ("in", "out"))
    rows = {
        "batch": f"{own['batch_size']:,} samples{tokens}; {own['micro_batch_size']:,} at a time on each system",
        "work": f"{own['flops_per_step']:.3g} FLOP a step, at {own['flops_utilization']:.0%} of the dense peak",
        "streamed": f"{sent} in and {returned} out a step",
        "MemoryX": own.get("memoryx_bytes") and format_size(own["memoryx_bytes"]),
        "activations": f"{format_size(own['activation_bytes'])} on each system{', more than its SRAM' * spills}",
        "step": f"{duration(own['step_seconds'])}, limited by {_LIMITS[own['limited_by']]}",
        "samples/s": f"{number(own['samples_per_second'])} (likely {low} to {high})",
        "tokens/s": own["tokens_per_second"] and number(own["tokens_per_second"]),
        "to finish": own["steps"] and f"{duration(own['seconds_to_finish'])} for {own['steps']:,} steps",
        "caution": own["unbacked"] and f"the range is a guess. No measurement backs {'; '.join(own['unbacked'])}",
    }
    return {name: text for name, text in rows.items() if text}


def local_title(local: dict[str, Any]) -> str:
    return f"Estimated for this machine's {'GPU' if local['device'] == 'cuda' else 'CPU'}"


def local_rows(local: dict[str, Any]) -> Rows:
    step, least = local["step_seconds"], "at least " * (not local["fits"])
    sizes = (format_size(local[key]) for key in ("needed_bytes", "available_bytes"))
    rows = {
        "tier": _TIERS[local["tier"]],
        "fits": "{}: it needs {}, and {} is available".format("yes" if local["fits"] else "no", *sizes),
        "peak RSS": format_size(local["peak_rss_bytes"]) + ", without activations" * (not step),
        "step": step and f"{least}{duration(step)}, in micro-batches of {local['micro_batch_size']:,}",
        "to finish": local.get("seconds_to_finish") and least + duration(local["seconds_to_finish"]),
    }
    return {name: text for name, text in rows.items() if text}


def sections(plan: dict[str, Any]) -> dict[str, Rows]:
    projection, local = plan["projection"], plan.get("local")
    found = {projection_title(projection): projection_rows(projection)} if projection else {}
    return found | ({local_title(local): local_rows(local)} if local else {})


def as_text(plan: dict[str, Any]) -> str:
    lines = []
    for title, rows in sections(plan).items():
        lines += [f"  {title}", *(f"    {name:<12} {text}" for name, text in rows.items())]
    return "\n".join(lines)
