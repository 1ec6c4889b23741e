# SPDX-License-Identifier: GPL-2.0
"""The shapes with real DMA as a bar chart, in SVG."""

from . import dma

_LEFT, _TOP, _UNIT, _BAR, _WIDTH = 140, 58, 480, 8, 720
_COLOURS = {"direct": "#2b6cb0", "lazy": "#c05621", "strict": "#718096"}
_ROW = _BAR * len(_COLOURS) + 8


def _text(x: float, y: float, words: str, anchor: str = "start", fill: str = "black") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{fill}">{words}</text>'


def _ratio(results: dma.Results, memory: str, kind: str) -> float:
    return dma.mean(dma.select(results, lambda s: (s.memory, s.dma) == (memory, kind)))


def svg(results: dma.Results) -> str:
    rows = list(dict.fromkeys(shape.memory for shape in dma.select(results, lambda _: True)))
    height = _TOP + _ROW * len(rows) + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}"'
        ' font-family="sans-serif" font-size="12">',
        "<!-- SPDX-License-Identifier: GPL-2.0 -->",
        '<rect width="100%" height="100%" fill="white"/>',
        _text(
            8, 18, "Instructions as a share of ib_core's; mean of profiles, lists and directions"
        ),
        _text(_LEFT + _UNIT, _TOP - 10, "ib_core", "middle"),
        f'<path d="M{_LEFT + _UNIT} {_TOP - 6}V{height - 8}" stroke="gray" stroke-dasharray="3"/>',
    ]
    for column, (kind, colour) in enumerate(_COLOURS.items()):
        parts.append(_text(_LEFT + 110 * column, _TOP - 14, dma.KINDS[kind], fill=colour))
    for row, memory in enumerate(rows):
        y = _TOP + _ROW * row
        parts.append(_text(_LEFT - 8, y + 16, memory, "end"))
        for bar, (kind, colour) in enumerate(_COLOURS.items()):
            parts.append(
                f'<rect x="{_LEFT}" y="{y + _BAR * bar}" height="{_BAR - 1}" fill="{colour}"'
                f' width="{_ratio(results, memory, kind) * _UNIT:.0f}"/>'
            )
    return "\n".join([*parts, "</svg>\n"])
