"""Print the figures for pools in docs/performance.md. Run nothing else meanwhile."""

import argparse
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

import machine
from make_models import made
from rows import EXPORTER, GRANITE_BUDGET, SENTENCE, SPARE_RAM

HERE = Path(__file__).parent
PROGRAMS = {
    "whisper-small": "openai/whisper-small",
    "flan-t5-base": "google/flan-t5-base",
    "smollm2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}


def show(title: str, *command: str | Path) -> None:
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(f"{title}: {output}", flush=True)


def download(model: str) -> Path:
    return Path(snapshot_download(model, allow_patterns=["*.safetensors", "*.json", "*.txt"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=["three", "t5", "threads", "experts"])
    parser.add_argument("--bin", type=Path, default=Path("build/bin"))
    parser.add_argument("--models", type=Path, default=Path(".deps/models"))
    args = parser.parse_args()
    programs = args.models / "programs"
    programs.mkdir(parents=True, exist_ok=True)
    for name, model in PROGRAMS.items():
        if not (programs / f"{name}.pt2").exists():
            show(name, sys.executable, HERE / EXPORTER, download(model), programs / f"{name}.pt2")

    bench = args.bin / "bigtorch-bench-pools"
    for task in args.tasks:
        if task != "experts":
            show(task, bench, task, made(args.models / "llama") if task == "threads" else programs)
            continue
        with machine.squeezed(GRANITE_BUDGET + SPARE_RAM):
            machine.evict(download(PROGRAMS["granite"]))
            show(task, bench, task, programs, SENTENCE, str(GRANITE_BUDGET))


if __name__ == "__main__":
    main()
