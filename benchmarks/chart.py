"""Draws docs/performance.svg from the tables in docs/performance.md."""

from itertools import takewhile
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

PAGE = Path(__file__).resolve().parent.parent / "docs" / "performance.md"
COLOURS = ("#1f6fb4", "#e8913a")


def table(*first_columns: str) -> list[list[str]]:
    lines = PAGE.read_text().splitlines()
    start = next(
        n for n, text in enumerate(lines) if text.startswith(f"| {' | '.join(first_columns)} |")
    )
    return [line[2:-2].split(" | ") for line in takewhile(bool, lines[start + 2 :])]


def draw(axes: Axes, title: str, labels: list[str], series: dict[str, list[str]]) -> None:
    for n, (name, cells) in enumerate(series.items()):
        places, ratios = [at + 0.4 * n - 0.2 for at in range(len(labels))], [*map(float, cells)]
        bars = axes.barh(places, [r - 1 for r in ratios], 0.4, 1, color=COLOURS[n], label=name)
        axes.bar_label(bars, cells, padding=2, fontsize=7)
    axes.set_xscale("log", base=2)
    axes.set_xticks([0.5, 1, 2, 4, 8, 16], ["0.5", "1", "2", "4", "8", "16"])
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlim=(0.35, 24), ylim=(len(labels) - 0.4, -0.6))
    axes.set_title(title, loc="left", fontweight="bold")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)


def main() -> None:
    matplotlib.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "opwire"})
    calls = [each for each in table("Peer", "Size") if not each[0].startswith("opwire")]
    ops = table("Core op")
    figure = Figure((8, 9), layout="constrained")
    upper, lower = figure.subplots(2, height_ratios=[len(calls) / 2, len(ops)])
    by_size = {size: [c[-1] for c in calls if c[1] == size] for size in ("16 floats", "64 MiB")}
    draw(upper, "Whole calls over TCP", [each[0] for each in calls[::2]], by_size)
    labels = [f"{op.partition('_with_logits')[0]}, {size}".strip(", ") for op, size, *_ in ops]
    peers = {"torch": [each[-2] for each in ops], "torch with reuse": [each[-1] for each in ops]}
    draw(lower, "Large ops on 2 CPU cores", labels, peers)
    lower.set_xlabel("The peer's time / opwire's. To the right of 1, opwire is faster.")
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
