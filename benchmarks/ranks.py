#!/usr/bin/env python3
"""Times two ranks of one thread each against one process of two threads, on this machine.

It needs MPICH's mpiexec on PATH. The rows over TCP need root, iproute2 and network namespaces.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import network
from network import Link

# Without these, MPICH would notice that both ranks are on one host, and use shared memory.
OVER_TCP = {"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "tcp,self", "UCX_NET_DEVICES": network.DEVICE}


@dataclass
class Row:
    title: str
    ranks: int
    # Each rank's budget, as a part of the model's size.
    budget: float
    # None for shared memory.
    link: Link | None = None


ROWS = [
    Row("one process, resident", 1, 2),
    Row("two ranks, shared memory", 2, 0.6),
    Row("two ranks, TCP", 2, 0.6, Link()),
    Row("two ranks, TCP at 1 Gbit/s", 2, 0.6, Link(rate="rate 1gbit burst 4k")),
    Row("two ranks, TCP at 100 Mbit/s", 2, 0.6, Link(rate="rate 100mbit burst 2k")),
    Row("two ranks, TCP with 0.25 ms of delay", 2, 0.6, Link(delay=250e-6)),
    Row("two ranks, TCP with 2 ms of delay", 2, 0.6, Link(delay=2e-3)),
    Row("one process, streaming", 1, 0.4),
    Row("two ranks, streaming", 2, 0.2),
]


def launch(row: Row, program: list[str]) -> Any:
    command = ["mpiexec"]
    for name in network.HOSTS[: row.ranks]:
        inside = [] if row.link is None else ["ip", "netns", "exec", name]
        command += ["-n", "1", *inside, *program, ":"]
    environment = {**os.environ, "OMP_NUM_THREADS": str(2 // row.ranks)}
    if row.link is not None:
        environment |= OVER_TCP
    output = subprocess.run(command[:-1], env=environment, check=True, stdout=subprocess.PIPE)
    return json.loads(output.stdout)


def measure(row: Row, arguments: argparse.Namespace) -> dict[str, Any]:
    size = sum(file.stat().st_size for file in arguments.model.glob("*.safetensors"))
    program = [str(arguments.bin / "bigtorch-generate"), str(arguments.model), "--mpi", "--json"]
    program += ["--token-ids", "1", "--max-new-tokens", str(arguments.tokens)]
    program += ["--max-memory", f"cpu={int(size * row.budget)}"]
    with contextlib.nullcontext() if row.link is None else network.two_hosts(row.link):
        figures: dict[str, Any] = launch(row, program)
        print(row.title, figures["s_per_token"], file=sys.stderr)
        figures["sent"] = 0 if row.link is None else network.sent_bytes()
        figures["latency"] = launch(row, [str(arguments.bin / "bigtorch-bench-all-gather")])
    return figures


def show(row: Row, runs: list[dict[str, Any]], tokens: int) -> None:
    def most(figure: Any) -> float:
        return float(max(figure(rank) for run in runs for rank in run["ranks"]))

    seconds = [run["s_per_token"] for run in runs]
    cells = [
        row.title,
        f"{statistics.median(seconds):.3f} ({min(seconds):.3f} to {max(seconds):.3f})",
        f"{statistics.median(run['load_s'] for run in runs):.2f}",
        f"{statistics.median(run['latency'] for run in runs):.1f}",
        f"{runs[0]['sent'] / tokens / 1e6:.2f}",
        f"{most(lambda rank: rank['bytes_read']) / tokens / 1e6:.1f}",
        f"{most(lambda rank: rank['disk_read_bytes_per_token']) / 1e6:.1f}",
        f"{most(lambda rank: rank['peak_rss_bytes'] - rank['baseline_rss_bytes']) / 1e9:.3f}",
    ]
    print("|", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder of safetensors files")
    parser.add_argument("--bin", type=Path, default=Path("build/bin"))
    parser.add_argument("--only", default="", help="the rows whose titles match")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=12)
    arguments = parser.parse_args()

    rows = [row for row in ROWS if re.search(arguments.only, row.title)]
    runs: dict[str, list[dict[str, Any]]] = {row.title: [] for row in rows}
    for _ in range(arguments.repeats):
        for row in rows:
            runs[row.title].append(measure(row, arguments))
    print(
        "| Run | Token, s | Load, s | Latency, us | Sent a token, MB | Read a token, MB "
        "| From disk, MB | Growth of RSS, GB |"
    )
    for row in rows:
        show(row, runs[row.title], arguments.tokens)
    texts = {tuple(run["token_ids"]) for each in runs.values() for run in each}
    print(f"{len(texts)} different text(s)")


if __name__ == "__main__":
    main()
