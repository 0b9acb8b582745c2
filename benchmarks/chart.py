"""chart.py FIGURES.json OUT.png: draw each row's ratio to its best peer, from run.py --json."""

import json
import sys
from pathlib import Path

from matplotlib import pyplot, ticker


def main() -> None:
    groups = json.loads(Path(sys.argv[1]).read_text())
    ratios = {
        group: {title: row["ratio"] for title, row in rows.items() if row["ratio"]}
        for group, rows in groups.items()
        if group.startswith(("A token", "A prompt", "A start"))
    }
    heights = [len(rows) + 0.5 for rows in ratios.values()]
    size = (7.5, 0.27 * sum(heights) + 1)
    figure, panels = pyplot.subplots(
        len(ratios), sharex=True, height_ratios=heights, figsize=size, layout="constrained"
    )
    for axes, (group, rows) in zip(panels, ratios.items(), strict=True):
        colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in rows.values()]
        bars = axes.barh(list(rows), [ratio - 1 for ratio in rows.values()], left=1, color=colours)
        axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in rows.values()], padding=3, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.invert_yaxis()
        axes.set_title(group, loc="left", fontsize=10, fontweight="bold")
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right", "left"]].set_visible(False)
    lowest, *_, highest = sorted(ratio for rows in ratios.values() for ratio in rows.values())
    panels[-1].set_xscale("log", base=2)
    panels[-1].set(
        xlim=(lowest / 1.8, 1.8 * highest), xlabel="The best peer's time over bigtorch's"
    )
    panels[-1].xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}x"))
    figure.savefig(sys.argv[2], dpi=100)


if __name__ == "__main__":
    main()
