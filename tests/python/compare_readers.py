"""compare_readers.py BIGTORCH PATH...: check `bigtorch convert` against what Python reads."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file


def flatten(value, name=""):
    if isinstance(value, torch.Tensor):
        return {name or "tensor": value}
    items = enumerate(value) if isinstance(value, list | tuple) else getattr(value, "items", list)()
    return {
        inner: tensor
        for key, item in items
        for inner, tensor in flatten(item, f"{name}.{key}" if name else str(key)).items()
    }


def read(path):
    if path.suffix == ".json":
        files = json.loads(path.read_text())["weight_map"]
        shards = {file: read(path.parent / file) for file in set(files.values())}
        return {name: shards[file][name] for name, file in files.items()}
    return load_file(path) if path.suffix == ".safetensors" else flatten(torch.load(path))


def same(a, b):
    raw = [torch.empty(t.numel(), dtype=t.dtype).copy_(t.detach().flatten()) for t in (a, b)]
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(
        *(t.view(torch.uint8) for t in raw)
    )


if __name__ == "__main__":
    for path in map(Path, sys.argv[2:]):
        with tempfile.TemporaryDirectory() as out:
            command = [sys.argv[1], "convert", path, out, "--key", "", "--max-shard-size", "1TB"]
            subprocess.run(command, check=True, capture_output=True)
            ours, theirs = load_file(f"{out}/model.safetensors"), read(path)
            assert ours.keys() == theirs.keys(), path
            assert all(same(ours[name], theirs[name]) for name in theirs), path
    print(f"{len(sys.argv) - 2} checkpoints read the same")
