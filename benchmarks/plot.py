"""Draws the runs of a comparison as two rows of bars, in SVG."""

from html import escape

_LABELS, _PANEL, _GAP, _ROW, _TOP = 190, 220, 70, 28, 40


def bars(panels: dict[str, dict[str, float]], ours: set[str]) -> str:
    """Each panel has a title, and a value for each run."""
    names = list(next(iter(panels.values())))
    width, height = _LABELS + len(panels) * (_PANEL + _GAP), _TOP + len(names) * _ROW + 8
    shapes = [f'<rect width="{width}" height="{height}" fill="white"/>']
    for row, name in enumerate(names):
        shapes.append(f'<text x="{_LABELS - 10}" y="{_TOP + row * _ROW + 15}" text-anchor="end">{escape(name)}</text>')
    for column, (title, values) in enumerate(panels.items()):
        left = _LABELS + column * (_PANEL + _GAP)
        shapes.append(f'<text x="{left}" y="24" font-weight="bold">{escape(title)}</text>')
        for row, (name, value) in enumerate(values.items()):
            top, length = _TOP + row * _ROW, _PANEL * value / max(values.values())
            colour = "#d95f02" if name in ours else "#8a94a0"
            shapes.append(f'<rect x="{left}" y="{top}" width="{length:.1f}" height="20" fill="{colour}"/>')
            shapes.append(f'<text x="{left + length + 6:.1f}" y="{top + 15}">{value:.3g}</text>')
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, *shapes, "</svg>\n"])
