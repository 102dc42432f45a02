"""The plan of a recipe as one page, with no script and nothing to fetch."""

from collections.abc import Mapping
from html import escape
from typing import Any

from lightning_wse.wafer import _charts
from lightning_wse.wafer._projection import Job
from lightning_wse.wafer._report import sections

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 920px; margin: 2em auto;
  padding: 0 1em; overflow-wrap: anywhere }
h2 { border-top: 1px solid #ccd2da; padding-top: 1em; margin-top: 1.5em }
h3 { margin: 1.4em 0 .4em; font-size: 1em }
th { text-align: left; vertical-align: top; font-weight: normal; color: #566070; width: 7.5em; min-width: 7.5em }
figure { margin: 0; overflow-x: auto }
svg { min-width: 640px; display: block }
figcaption, text { font-size: 13px; color: #566070; fill: #566070 }
i { display: inline-block; width: .8em; height: .8em; margin: 0 .25em 0 .6em; background: currentColor }
rect, circle { fill: currentColor }
polyline { fill: none; stroke: currentColor; stroke-width: 2 }
.rule { stroke: #ccd2da }
.forward { opacity: .6 }
.compute, .growing_batch { color: #0b66b3 }
.link, .fixed_batch { color: #d9660b }
.overhead { color: #6b7280 }
"""
_TIMELINE = """One micro-batch, forward (pale) and then backward. A layer's colour shows what limits it:
<i class="compute"></i>compute <i class="link"></i>link <i class="overhead"></i>overhead. Point at one for its name."""
_SCALING = """<i class="fixed_batch"></i>The same batch, as far as it can be split
<i class="growing_batch"></i>A batch that grows with the systems. No measurement backs more than two systems."""


def page(title: str, phases: Mapping[str, tuple[dict[str, Any], Job | None]]) -> str:
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>Plan of {escape(title)}</title><style>{_STYLE}</style><h1>Plan of {escape(title)}</h1>",
        "<p>Figures for Cerebras systems are projections from published measurements. Nothing has run on one.</p>",
    ]
    for name, (plan, job) in phases.items():
        counts = f"{plan['parameters']:,} parameters, of which {plan['trainable_parameters']:,} train."
        parts.append(f"<h2>{escape(name)}</h2><p>{counts}</p>")
        for heading, rows in sections(plan).items():
            cells = "".join(f"<tr><th>{key}<td>{escape(text)}" for key, text in rows.items())
            parts.append(f"<h3>{escape(heading)}</h3><table>{cells}</table>")
        if job is not None:
            parts.append(_figure("Projected timeline of the layers", _charts.timeline(job), _TIMELINE))
            parts.append(_figure("Projected scaling", _charts.scaling_plot(job), _SCALING))
    return "\n".join([*parts, "</html>\n"])


def _figure(heading: str, picture: str, caption: str) -> str:
    return f"<h3>{heading}</h3><figure>{picture}<figcaption>{caption}</figcaption></figure>"
