"""The table and the plot of gpu_linear.py's timings."""

from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean
from typing import TypedDict

from matplotlib.figure import Figure


class Shape(TypedDict):
    layer: str
    m: int
    n: int
    k: int
    microseconds: dict[str, float]
    changed: list[str]  # the kernels whose first row differs from that row alone


class Report(TypedDict):
    card: str
    torch: str
    cuda: str | None
    shapes: list[Shape]


BANDS = [(1, 64), (65, 1023), (1024, 8192)]
# Each kernel, and the default cuBLAS that it is measured against.
BASELINES = {
    "samebits": "cuBLAS",
    "samebits shards=8": "cuBLAS",
    "cuBLAS no split-K": "cuBLAS",
    "fixed-tile Triton": "cuBLAS",
    "samebits fp16": "cuBLAS fp16",
    "samebits [K, N]": "cuBLAS [K, N]",
}
PLOTTED = {
    "samebits": "#0b62a4",
    "samebits shards=8": "#5aaee0",
    "cuBLAS no split-K": "#7a7a7a",
    "fixed-tile Triton": "#d9731a",
}


def speeds(shapes: Iterable[Shape], kernel: str, baseline: str) -> list[float]:
    return [s["microseconds"][baseline] / s["microseconds"][kernel] for s in shapes]


def table(shapes: list[Shape], baselines: dict[str, str], edges: list[tuple[int, int]]) -> str:
    """The geometric mean of each kernel's speed in each band of M, and its worst."""
    bands = {f"M {low}-{high}": [s for s in shapes if low <= s["m"] <= high] for low, high in edges}
    bands = {name: band for name, band in bands.items() if band}
    lines = [" " * 22 + "".join(f"{name:>15}" for name in bands)]
    for kernel, baseline in baselines.items():
        of_bands = [speeds(band, kernel, baseline) for band in bands.values()]
        cells = [f"{geometric_mean(values):.3f} ({min(values):.2f})" for values in of_bands]
        lines.append(f"{kernel:22}" + "".join(f"{cell:>15}" for cell in cells))
    return "\n".join(lines)


def summary(shapes: list[Shape]) -> str:
    lines = ["Speed over default cuBLAS: geometric mean (worst shape)"]
    lines.append(table(shapes, BASELINES, BANDS))
    lines.append("Shapes at which a row's bits differ from that row's alone")
    for kernel in ("cuBLAS", *PLOTTED):
        changed = [s for s in shapes if kernel in s["changed"]]
        lines.append(f"{kernel}: {len(changed)} of {len(shapes)}")
        for layer in dict.fromkeys(s["layer"] for s in changed):
            lines.append(f"  {layer}: M = {[s['m'] for s in changed if s['layer'] == layer]}")
    return "\n".join(lines)


def plot(shapes: list[Shape], card: str, path: Path) -> None:
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    rows = sorted({s["m"] for s in shapes})
    axes.axhline(1, color="black", linewidth=0.8, label="default cuBLAS")
    for kernel, colour in PLOTTED.items():
        by_rows = [speeds((s for s in shapes if s["m"] == m), kernel, "cuBLAS") for m in rows]
        axes.plot(rows, [geometric_mean(v) for v in by_rows], ".-", color=colour, label=kernel)
        if kernel == "samebits":
            lows, highs = ([extreme(v) for v in by_rows] for extreme in (min, max))
            axes.fill_between(rows, lows, highs, color=colour, alpha=0.1, label="its range")
    layers = len({s["layer"] for s in shapes})
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set(xlabel="M (rows)", ylabel="speed over default cuBLAS", ylim=(0, None))
    axes.set_title(f"bf16 linear on {card}, geometric mean of {layers} layers")
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)
