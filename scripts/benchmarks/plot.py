# SPDX-License-Identifier: GPL-2.0
"""The READ shapes as a bar chart, in SVG."""

from .layer import Pair, Shape

_LEFT, _TOP, _UNIT, _ROW, _WIDTH = 250, 34, 380, 16, 720
_COLOURS = {"sg": "#2b6cb0", "bvec": "#c05621"}


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def svg(results: dict[Shape, Pair]) -> str:
    shapes = [shape for shape in results if shape.is_headline and shape.direction == "read"]
    shapes.sort(key=lambda s: (s.device, s.source, s.layout == "adjacent", s.pages))
    height = _TOP + _ROW * len(shapes) + 12
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}"'
        ' font-family="sans-serif" font-size="12">',
        "<!-- SPDX-License-Identifier: GPL-2.0 -->",
        '<rect width="100%" height="100%" fill="white"/>',
        _text(8, 18, "Instructions for one READ, as a share of ib_core's"),
        _text(_LEFT + _UNIT, _TOP - 8, "ib_core", "middle"),
        f'<path d="M{_LEFT + _UNIT} {_TOP - 4}V{height - 8}" stroke="gray" stroke-dasharray="3"/>',
    ]
    for row, shape in enumerate(shapes):
        y, ratio = _TOP + _ROW * row, results[shape].ratio
        parts += [
            _text(_LEFT - 8, y + 11, f"{shape.device}; {shape.source}; {shape.size}", "end"),
            f'<rect x="{_LEFT}" y="{y + 1}" width="{ratio * _UNIT:.0f}" height="{_ROW - 3}"'
            f' fill="{_COLOURS[shape.source]}"/>',
            _text(_WIDTH - 8, y + 11, f"{ratio:.2f}", "end"),
        ]
    return "\n".join([*parts, "</svg>\n"])
