"""Compares an exported SmolLM2 in fp32 with the C++ port and with transformers.

exported.py BIN_FOLDER WORK_FOLDER prepare|tokens|memory|open|70b

Run "prepare" once. BIN_FOLDER has bigtorch-generate and bigtorch-bench.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
EXPORT = [sys.executable, str(HERE.parent / "python/bigtorch_export.py")]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def figures(command: list[str]) -> dict[str, float]:
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return dict(json.loads(output.splitlines()[-1]))


def generate(args: argparse.Namespace, contender: str, prompt: int, new: int) -> dict[str, float]:
    ours = [str(args.bin / "bigtorch-generate"), "--json"]
    command = {
        "exported": [*ours, "--program", str(args.work / "smollm2.pt2")],
        "port": ours,
        "transformers": [sys.executable, str(HERE / "peer_generate.py"), "transformers"],
    }[contender]
    ids = ",".join(str(100 + i) for i in range(prompt))
    options = ["--dtype", "float32", "--token-ids", ids, "--max-new-tokens", str(new)]
    return figures([*command, str(args.work / "smollm2"), *options])


def prepare(args: argparse.Namespace) -> None:
    from transformers import AutoModelForCausalLM

    # With fp32 on disk, no contender's peak comes from a cast in its load.
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    model.save_pretrained(args.work / "smollm2")
    subprocess.run([*EXPORT, MODEL, args.work / "smollm2.pt2"], check=True)


def tokens(args: argparse.Namespace) -> None:
    seconds: dict[str, list[float]] = {"exported": [], "port": [], "transformers": []}
    for _ in range(args.repeats):
        for contender, samples in seconds.items():
            samples.append(generate(args, contender, 16, 48)["s_per_token"])
    for contender, samples in seconds.items():
        ratio = statistics.median(samples) / statistics.median(seconds["port"])
        print(f"{contender}: {statistics.median(samples):.4f} s a token, {ratio:.2f} of the port's")


def memory(args: argparse.Namespace) -> None:
    for contender in ("exported", "transformers"):
        short, long = (generate(args, contender, n, 1)["peak_rss_bytes"] for n in (1, 1024))
        print(f"{contender}: 1,024 tokens add {(long - short) / 1e6:.0f} MB to the peak")


def open_program(args: argparse.Namespace) -> None:
    command = [str(args.bin / "bigtorch-bench"), "open_program", str(args.work / "smollm2.pt2")]
    seconds = [figures(command)["load_s"] for _ in range(args.repeats)]
    print(f"opening takes {statistics.median(seconds):.3f} s")


def export_70b(args: argparse.Namespace) -> None:
    make = [sys.executable, str(HERE / "make_models.py"), str(args.work), "llama-70b"]
    subprocess.run(make, check=True)
    subprocess.run([*EXPORT, args.work / "llama-70b", args.work / "llama-70b.pt2"], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    size = (args.work / "llama-70b.pt2").stat().st_size
    print(f"the export peaks at {peak / 1e9:.2f} GB, and writes {size / 1e6:.1f} MB")


if __name__ == "__main__":
    tasks = {
        "prepare": prepare,
        "tokens": tokens,
        "memory": memory,
        "open": open_program,
        "70b": export_70b,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    tasks[arguments.task](arguments)
