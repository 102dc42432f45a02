"""The report's two pictures, as SVG."""

import math
from collections.abc import Sequence
from html import escape
from typing import Any

from lightning_wse.wafer._projection import MOST_SYSTEMS, Job, LayerTime, layer_times, scaling
from lightning_wse.wafer._report import duration, number

_WIDTH, _LEFT, _RIGHT = 880, 100, 32
_PLOT = _WIDTH - _LEFT - _RIGHT
_LANES = ("wafer", "weights in", "gradients out")


def _svg(label: str, height: int, shapes: Sequence[str]) -> str:
    return f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{label}">{"".join(shapes)}</svg>'


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _rule(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line class="rule" x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"/>'


def timeline(job: Job) -> str:
    """One micro-batch: forward through the layers, and back."""
    times = layer_times(job)
    total, start = sum(each.seconds for each in times), 0.0
    turns: list[tuple[LayerTime, str, float]] = [(each, "forward", each.forward_share) for each in times]
    turns += [(each, "backward", 1 - each.forward_share) for each in reversed(times) if each.forward_share < 1]
    shapes = [_text(_LEFT - 8, 30 + 36 * lane, name, "end") for lane, name in enumerate(_LANES)]
    for layer, turn, share in turns:
        seconds, speed = layer.seconds * share, job.system.link_bytes_per_second
        sent = layer.bytes_in / (1 if layer.forward_share == 1 else 2) / speed
        busy = (seconds, sent, layer.bytes_out / speed * (turn == "backward"))
        for lane, length in enumerate(busy):
            kind = "link" if lane else layer.limit
            hint = f"{layer.name}, {turn}: {duration(length / job.passes)}" + f", limited by {kind}" * (not lane)
            x, width = _LEFT + _PLOT * start / total, _PLOT * min(length, seconds) / total
            shapes += [
                f'<rect class="{kind} {turn}" x="{x:.2f}" y="{12 + 36 * lane}" height="28" '
                f'width="{max(width * 0.88, width - 1, 0.4):.2f}"><title>{escape(hint)}</title></rect>'
            ] * bool(length)
        start += seconds
    for quarter in range(5):
        x = _LEFT + _PLOT * quarter / 4
        shapes += [_rule(x, 116, x, 122), _text(x, 136, duration(total / job.passes * quarter / 4) if quarter else "0")]
    return _svg("The time of each layer", 144, [_rule(_LEFT, 116, _LEFT + _PLOT, 116), *shapes])


def scaling_plot(job: Job) -> str:
    points = scaling(job)
    rates = [each[key] for each in points for key in ("fixed_batch", "growing_batch") if each[key]]
    low, high = math.floor(math.log10(min(rates))), math.floor(math.log10(max(rates))) + 1

    def across(systems: int) -> float:
        return _LEFT + _PLOT * math.log(systems, MOST_SYSTEMS)

    def up(rate: float) -> float:
        return 270 - 240 * (math.log10(rate) - low) / (high - low)

    shapes = [_text(_LEFT - 8, 14, "samples/s", "end"), _text(_LEFT + _PLOT / 2, 312, f"{job.system.name} systems")]
    for rate in (10.0**power for power in range(low, high + 1)):
        shapes += [_rule(_LEFT, up(rate), _LEFT + _PLOT, up(rate)), _text(_LEFT - 8, up(rate) + 4, number(rate), "end")]
    shapes += [_text(across(each["num_csx"]), 290, str(each["num_csx"])) for each in points]
    for key in ("growing_batch", "fixed_batch"):
        own: list[tuple[Any, float]] = [(each["num_csx"], each[key]) for each in points if each[key]]
        line = " ".join(f"{across(systems):.1f},{up(rate):.1f}" for systems, rate in own)
        shapes.append(f'<polyline class="{key}" points="{line}"/>')
        shapes += [
            f'<circle class="{key}" cx="{across(systems):.1f}" cy="{up(rate):.1f}" r="4">'
            f"<title>{systems}: {number(rate)} samples/s</title></circle>"
            for systems, rate in own
        ]
    return _svg("Samples a second, by the number of systems", 320, shapes)
