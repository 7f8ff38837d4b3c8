"""Draws time over the limit against tokens, with a panel for each layer. See docs/side-by-side.md."""

import argparse
import math
from collections import defaultdict
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .side_by_side.report import OURS
from .side_by_side.suite import ROW_COLUMNS, layer_name, read_lines

COLUMNS = 3
RATIO_TICKS = (1, 1.5, 2, 3, 5, 10, 20)
MARKERS = "s^vD<>PX"

Curves = dict[str, dict[str, dict[int, float]]]  # By layer, contender and token count


def read_curves(paths: list[Path]) -> Curves:
    """A later file replaces an earlier one's points. Within a file the fastest right config counts."""
    curves: Curves = defaultdict(lambda: defaultdict(dict))
    for path in paths:
        fastest: dict[tuple[str, str, int], float] = defaultdict(lambda: math.inf)
        for line in read_lines(path, (*ROW_COLUMNS, "limit_us", "time_us", "status")):
            if line["status"] == "ok":
                point = layer_name(line), line.get("contender", OURS), int(line["tokens"])
                fastest[point] = min(fastest[point], float(line["time_us"]) / float(line["limit_us"]))
        for (layer, contender, tokens), ratio in fastest.items():
            curves[layer][contender][tokens] = ratio
    return curves


def draw(curves: Curves) -> Figure:
    rows = math.ceil(len(curves) / COLUMNS)
    figure = Figure(figsize=(10, 0.6 + 2.5 * rows), layout="constrained")
    peers = sorted({name for layer in curves.values() for name in layer} - {OURS})
    styles = {OURS: {"color": "black", "marker": "o", "linewidth": 2.2, "zorder": 3}}
    for index, name in enumerate(peers):
        styles[name] = {"color": f"C{index}", "marker": MARKERS[index % len(MARKERS)], "linewidth": 1}
    legend = {}
    for index, (layer, contenders) in enumerate(curves.items()):
        axes = figure.add_subplot(rows, COLUMNS, index + 1, title=layer, xscale="log", yscale="log")
        for name, points in contenders.items():
            (legend[name],) = axes.plot(*zip(*sorted(points.items())), markersize=3.5, **styles[name])
        tokens = sorted({count for points in contenders.values() for count in points})
        top = axes.get_ylim()[1]
        axes.set_xticks(tokens, [f"{count // 1024}k" if count % 1024 == 0 else str(count) for count in tokens])
        axes.set_yticks(RATIO_TICKS, [f"{tick:g}" for tick in RATIO_TICKS])
        axes.set_ylim(min(axes.get_ylim()[0], 0.97), top)
        axes.minorticks_off()
        axes.grid(color="0.9")
    figure.supxlabel("Tokens")
    figure.supylabel("Time over the limit (lower is better)")
    names = [name for name in styles if name in legend]
    figure.legend([legend[name] for name in names], names, loc="outside upper center", ncols=5, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.plot", description="Plots time over the limit against tokens.")
    parser.add_argument("results", nargs="+", type=Path, help="CSV files of bench.side_by_side or `moejit bench --csv`")
    parser.add_argument("--output", required=True, type=Path, help="an .svg or .png file")
    options = parser.parse_args()
    # Text stays text and ids are fixed, so an SVG is small and changes only with its figures.
    matplotlib.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False})
    try:
        if not (curves := read_curves(options.results)):
            parser.error("no line has the status ok")
        draw(curves).savefig(options.output, metadata={"Date": None})
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
