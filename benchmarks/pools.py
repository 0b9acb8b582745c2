"""Print the figures for pools in docs/performance.md. Run nothing else meanwhile."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

import machine
from make_models import made

HERE = Path(__file__).parent
PROGRAMS = {
    "whisper-small": "openai/whisper-small",
    "flan-t5-base": "google/flan-t5-base",
    "smollm2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
HALF_OF_GRANITE = 1_335_000_000
RAM_BESIDE_BUDGET = 800_000_000


def show(title: str, *command: str | Path) -> str:
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(f"{title}: {output}", flush=True)
    return output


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
            exporter = HERE.parent / "python/bigtorch_export.py"
            show(name, sys.executable, exporter, download(model), programs / f"{name}.pt2")

    bench = args.bin / "bigtorch-bench-pools"
    for task in args.tasks:
        if task != "experts":
            show(task, bench, task, made(args.models / "llama") if task == "threads" else programs)
            continue
        granite = download(PROGRAMS["granite"])
        with machine.squeezed(HALF_OF_GRANITE + RAM_BESIDE_BUDGET):
            machine.evict(granite)
            prompt = json.loads(show(task, bench, task, programs))["prompt"]
            machine.evict(granite)
            flags = f"--token-ids {','.join(map(str, prompt))} --max-new-tokens 12"
            flags += f" --max-memory cpu={HALF_OF_GRANITE}"
            peer: list[str | Path] = [sys.executable, HERE / "peer_generate.py"]
            show("transformers", *peer, "transformers", granite, *flags.split())


if __name__ == "__main__":
    main()
