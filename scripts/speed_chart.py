"""Draws the README's chart. scripts/speed_page.py writes it to docs/speed.svg."""

from xml.sax.saxutils import escape

#: A bar for each group of benchmarks/workloads.toml, under the name of its family.
FAMILIES = {
    "Matrix products": {
        "matmul.large": "Large",
        "matmul.decode": "Decoding",
        "fused.epilogue": "Fused epilogue",
        "matmul.fp32": "Strict float32",
        "matmul.batched": "Small, in batches",
        "matmul.unaligned": "Unaligned",
    },
    "Convolution": {"conv.dense": "Dense", "conv.depthwise": "Depthwise", "conv.stem": "Stem"},
    "Sparse × dense": {"spmm.skewed": "Skewed graphs", "spmm.small": "Small graphs"},
    "Pruned weights": {"pruned.two_four": "2:4", "pruned.block": "Blocks"},
}
WIDTH, ROW, GAP, BARS_START, BARS_END = 680, 22, 10, 260, 625
# An image can't know its page's theme, so it brings its own paper.
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.paper { fill: #fff } .tie { fill: #afb8c1 } .gain { fill: #0969da } line { stroke: #59636e }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 }
  .paper { fill: #0d1117 } .tie { fill: #59636e } .gain { fill: #4493f8 } line { stroke: #9198a1 }
}
"""


def text(x: float, y: float, words: str, anchor: str = "start", bold: bool = False) -> str:
    weight = ' style="font-weight:600"' if bold else ""
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"{weight}>{escape(words)}</text>'


def bar(kind: str, left: float, right: float, baseline: float) -> str:
    return f'<rect class="{kind}" x="{left:.1f}" y="{baseline - 12}" width="{right - left:.1f}" height="15"/>'


def draw(speedups: dict[str, float]) -> str:
    largest = max(speedups[group] for groups in FAMILIES.values() for group in groups)
    unit = (BARS_END - BARS_START) / largest
    parity = BARS_START + unit
    parts = [text(12, 22, "Speedup on an H100", bold=True), text(parity, 22, "fastest peer", "middle")]
    y = 48
    for family, groups in FAMILIES.items():
        parts.append(text(12, y, family, bold=True))
        for group, label in groups.items():
            end = BARS_START + unit * speedups[group]
            parts += [text(BARS_START - 8, y, label, "end"), bar("tie", BARS_START, min(end, parity), y)]
            parts += [bar("gain", parity, end, y)] if end > parity else []
            parts.append(text(max(end, parity) + 6, y, f"{speedups[group]:.2f}×"))
            y += ROW
        y += GAP
    height = y - ROW + 4
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {height}">',
        f"<style>{STYLE}</style>",
        f'<rect class="paper" width="{WIDTH}" height="{height}" rx="6"/>',
        *parts,
        f'<line x1="{parity:.1f}" x2="{parity:.1f}" y1="28" y2="{height - 6}"/>',
        "</svg>\n",
    ]
    return "\n".join(lines)
