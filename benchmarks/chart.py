"""A bar chart of speed ratios, as SVG that reads on a light or a dark page."""

from collections.abc import Mapping
from xml.sax.saxutils import escape

_LEFT, _UNIT, _ROW = 250, 130, 22  # pixels: for names, for a ratio of one, and for a bar
_COLOURS = ("#3b82c4", "#d9822b", "#5a9e6f")


def chart(sets: Mapping[str, Mapping[str, float]]) -> str:
    """`sets` maps a title to each model's ratio."""
    marks, y = [], 30
    for (title, ratios), colour in zip(sets.items(), _COLOURS):
        marks.append(f'<text x="8" y="{y + 15}" font-weight="bold">{escape(title)}</text>')
        for name, ratio in ratios.items():
            width = round(ratio * _UNIT)
            marks += [
                f'<text x="{_LEFT - 8}" y="{y + 15}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{_LEFT}" y="{y + 3}" width="{width}" height="16" fill="{colour}"/>',
                f'<text x="{_LEFT + max(width, _UNIT) + 6}" y="{y + 15}">{ratio:.2f}×</text>',
            ]
            y += _ROW
        y += _ROW // 2
    level = _LEFT + _UNIT
    marks += [
        f'<path d="M{level} 24V{y}" stroke="#808890" stroke-dasharray="3"/>',
        f'<text x="{level}" y="16" text-anchor="middle">the fastest peer</text>',
    ]
    longest = max(ratio for ratios in sets.values() for ratio in ratios.values())
    size = f'width="{_LEFT + round(max(longest, 1.5) * _UNIT) + 60}" height="{y}"'
    style = 'font-family="sans-serif" font-size="13" fill="#808890"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', *marks, "</svg>\n"]
    )
