"""chart.py FIGURES.json OUT.png: draw the time per token with RAM squeezed."""

import json
import sys
from pathlib import Path

from matplotlib import pyplot


def main() -> None:
    figures = json.loads(Path(sys.argv[1]).read_text())
    rows = {
        title: results
        for title, results in figures.items()
        if title.startswith("Token, llama, budget") and "RAM left" in title
    }
    figure, axes = pyplot.subplots(figsize=(7, 3.2), layout="constrained")
    contenders = ("bigtorch", "transformers", "accelerate", "llama.cpp")
    names = [name for name in contenders if any(name in row for row in rows.values())]
    step = 1 / (len(names) + 1)
    for place, name in enumerate(names):
        seconds = {
            i: row[name]["s_per_token"] for i, row in enumerate(rows.values()) if name in row
        }
        middles = [i + (place + 1) * step - 0.5 for i in seconds]
        bars = axes.bar(middles, list(seconds.values()), 0.95 * step, label=name)
        axes.bar_label(bars, fmt="%.2f")
    axes.set_xticks(range(len(rows)), ["\n".join(title.split(", ")[2:]) for title in rows])
    axes.set(
        ylabel="seconds per token", title="A 4.15 GB Llama that does not fit (lower is better)"
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(y=0.1)
    figure.legend(frameon=False, loc="outside lower center", ncols=4)
    figure.savefig(sys.argv[2], dpi=110)


if __name__ == "__main__":
    main()
