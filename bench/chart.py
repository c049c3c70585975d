"""Draws berth's ratios to the stock node, each against its target, on a logarithmic scale."""

import math
from dataclasses import dataclass
from xml.sax.saxutils import escape

LEFT, DECADE, DECADES, ROW, TOP = 310, 130, 3, 26, 36


@dataclass(frozen=True)
class Bar:
    label: str
    ratio: float
    target: float


def position(ratio: float) -> int:
    return round(LEFT + DECADE * min(max(math.log10(ratio), 0), DECADES))


def text(x: int, y: int, words: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def draw(bars: list[Bar]) -> str:
    width, bottom = LEFT + DECADE * DECADES + 70, TOP + ROW * len(bars)
    box = f"0 0 {width} {bottom + 28}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{box}" style="font: 13px sans-serif">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(LEFT, 20, "Times better than the stock node. The mark is the target.", "start"),
    ]
    for ratio in (10**power for power in range(DECADES + 1)):
        parts.append(f'<path d="M{position(ratio)} {TOP}V{bottom}" stroke="#ddd"/>')
        parts.append(text(position(ratio), bottom + 18, f"{ratio:,}x", "middle"))
    for index, bar in enumerate(bars):
        y, end, mark = TOP + ROW * index, position(bar.ratio), position(bar.target)
        colour = "#3b7dbf" if bar.ratio >= bar.target else "#e0903c"
        parts += [
            text(LEFT - 8, y + 17, bar.label, "end"),
            f'<rect x="{LEFT}" y="{y + 5}" width="{end - LEFT}" height="16" fill="{colour}"/>',
            f'<path d="M{mark} {y + 2}v22" stroke="black" stroke-width="2"/>',
            text(max(end, mark) + 6, y + 17, f"{bar.ratio:.1f}x", "start"),
        ]
    return "\n".join([*parts, "</svg>\n"])
