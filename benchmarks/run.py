"""Print the benchmark table, with the peers beside bigtorch. Run nothing else meanwhile."""

import argparse
import json
import math
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import machine
import rows
from rows import Row, Run

HERE = Path(__file__).parent
Figures = dict[str, float]
# A warm run that read more than this from the disk was not warm, and is repeated.
WARM_BYTES = 50_000_000


def become_first_victim() -> None:
    Path("/proc/self/oom_score_adj").write_text("1000")


def parse(output: str) -> Figures:
    if output.startswith("["):
        test = min(json.loads(output), key=lambda settings: settings["avg_ns"])
        seconds = test["avg_ns"] / 1e9
        each = seconds / (test["n_gen"] or test["n_prompt"])
        return {"s_per_token": each, "mean_s_per_token": each, "prompt_s": seconds}
    figures = json.loads(output.splitlines()[-1])
    if "ready_s" in figures:
        figures["prompt_s"] = figures["ready_s"] - figures["load_s"]
    return {key: value for key, value in figures.items() if isinstance(value, int | float)}


def is_far_behind(run: Run, row: Row, samples: dict[Run, list[Figures]]) -> bool:
    """More runs of such a peer would not change the row's ratio."""
    times = {peer: [ran[row.metric] for ran in samples[peer] if ran] for peer in row.peers}
    best = min((statistics.median(each) for each in times.values() if each), default=math.inf)
    return min(times.get(run) or [0]) > 1.5 * best


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.samples: dict[tuple[Run, bool, int | None, int], list[Figures]] = {}

    def folder(self, model: str) -> Path:
        folder: Path = self.args.models / model
        if not (folder / ".ready").exists():
            print(f"making {folder}", file=sys.stderr)
            make = [sys.executable, str(HERE / "make_models.py"), str(self.args.models), model]
            subprocess.run(make, check=True, stdout=sys.stderr)
            os.sync()
        return folder

    def run_once(self, run: Run, row: Row) -> Figures:
        folders = {word: self.folder(model) for word, model in run.models().items()}
        for folder in folders.values():
            (machine.evict if row.cold else machine.warm)(folder)
        with tempfile.TemporaryDirectory(dir=self.args.models) as scratch:
            places = folders | {"OUT": Path(scratch, "out")}
            words = [
                re.sub("^(MODEL|DRAFT|OUT)", lambda found: str(places[found[0]]), word)
                for word in shlex.split(run.command)
            ]
            claim = row.fresh_bytes(run)
            if words[0].endswith(".py"):
                words[:1] = [sys.executable, str(HERE / words[0])]
            else:
                machine.claim_free_memory(claim)
            path = f"{run.programs or self.args.bin}:{os.environ['PATH']}"
            start = time.perf_counter()
            done = subprocess.run(
                words,
                env=os.environ | {"TMPDIR": scratch, "PATH": path, "CLAIM_BYTES": str(claim)},
                capture_output=True,
                text=True,
                preexec_fn=become_first_victim,
                check=False,
            )
            seconds = time.perf_counter() - start
        if done.returncode != 0:
            print(f"{run.name} ended with {done.returncode}: {done.stderr[-500:]}", file=sys.stderr)
            return {}
        return {"process_s": seconds} if row.metric == "process_s" else parse(done.stdout)

    def measure(self, row: Row) -> dict[str, Figures]:
        """Medians. The contenders take turns, and rows share the runs that they have in common."""
        runs = row.ours + row.peers
        samples = {
            run: self.samples.setdefault((run, row.cold, row.leave, row.fresh_bytes(run)), [])
            for run in runs
        }
        for run in runs:
            for model in run.models().values():
                self.folder(model)
        with machine.squeezed(row.leave):
            for run in runs * self.args.repeats:
                if len(samples[run]) == self.args.repeats or is_far_behind(run, row, samples):
                    continue
                figures = self.run_once(run, row)
                if not row.cold and figures.get("disk_read_bytes", 0) > WARM_BYTES:
                    figures = self.run_once(run, row)
                if figures and row.cold and run.model and run in row.ours:
                    figures["disk_rate"] = machine.direct_read_rate(self.folder(run.model))
                samples[run].append(figures)
        finished = {run.name: [figures for figures in samples[run] if figures] for run in runs}
        return {
            name: {key: statistics.median(figures[key] for figures in ran) for key in ran[0]}
            for name, ran in finished.items()
            if ran
        }


def table_line(row: Row, results: dict[str, Figures]) -> tuple[str, float | None]:
    """The line, and the best peer's time over that of our first run, which has default options."""

    def seconds(run: Run) -> float:
        return results.get(run.name, {}).get(row.metric, math.inf)

    def cell(run: Run) -> str:
        if run.name not in results:
            return f"{run.name}: no result"
        peak = results[run.name].get("peak_rss_bytes")
        label = "" if run.name == "bigtorch" else f"{run.name} "
        return f"{label}{seconds(run):.3g}" + (f" ({peak / 1e9:.2f})" if peak else "")

    peers = sorted(row.peers, key=seconds)
    ratio = seconds(peers[0]) / seconds(row.ours[0]) if peers and row.ours else None
    shown = "" if ratio is None else f"{ratio:.2f}x" if ratio >= 1 else f"**{ratio:.2f}x**"
    first, best, others = (
        "; ".join(map(cell, runs)) for runs in (row.ours[:1], peers[:1], row.ours[1:] + peers[1:])
    )
    rates = [f"{own['disk_rate'] / 1e9:.1f}" for own in results.values() if "disk_rate" in own]
    return f"| {' | '.join([row.title, first, best, shown, others, *(rates[:1] or [''])])} |", ratio


def with_contenders(row: Row, args: argparse.Namespace) -> Row:
    def chosen(runs: list[Run]) -> list[Run]:
        return [run for run in runs if re.fullmatch(args.contenders, run.name)]

    ours = chosen(row.ours)
    peers = [] if args.no_peers else chosen(row.peers)
    if args.baseline:
        ours += [replace(run, name=f"baseline {run.name}", programs=args.baseline) for run in ours]
    return replace(row, ours=ours, peers=peers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"))
    parser.add_argument("--baseline", type=Path, help="another build's bin, to take turns with")
    parser.add_argument("--models", type=Path, default=Path(".deps/models"), help="needs 40 GB")
    parser.add_argument("--only", default="", help='a regular expression for "GROUP: TITLE"')
    parser.add_argument("--contenders", default=".*", help="a regular expression for whole names")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--gpu", action="store_true", help="the GPU's rows instead")
    parser.add_argument("--json", type=Path, help="also write every figure here, for chart.py")
    args = parser.parse_args()
    args.models.mkdir(parents=True, exist_ok=True)
    bench = Bench(args)

    print(
        "| Work | bigtorch | Best peer | Ratio | Others | Disk, GB/s |", "|---" * 6 + "|", sep="\n"
    )
    report: dict[str, dict[str, object]] = {}
    for group, all_rows in ({"GPU": rows.gpu_rows()} if args.gpu else rows.cpu_groups()).items():
        for row in (with_contenders(row, args) for row in all_rows):
            if not re.search(args.only, f"{group}: {row.title}") or not row.ours + row.peers:
                continue
            if group not in report:
                print(f"| **{group}** |" + " |" * 5)
            results = bench.measure(row)
            line, ratio = table_line(row, results)
            print(line, flush=True)
            report.setdefault(group, {})[row.title] = {"ratio": ratio, "figures": results}
            if args.json:
                args.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
