"""check_saved_files.py BIGTORCH: read what that program saves with Python's safetensors."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy
import safetensors
from safetensors.numpy import load_file, save_file

FIXTURES = Path(__file__).parent.parent / "fixtures"


def convert(source, folder, *options):
    subprocess.run([sys.argv[1], "convert", source, folder, *options], check=True)
    return folder


def check_every_dtype(work):
    """From torch.save's file to what Python's safetensors wrote for the same tensors. Raw bytes
    are compared, since NumPy lacks bf16 and fp8."""
    saved = convert(FIXTURES / "dtypes.pt", work / "dtypes") / "model.safetensors"
    ours = dict(safetensors.deserialize(saved.read_bytes()))
    theirs = dict(safetensors.deserialize((FIXTURES / "dtypes.safetensors").read_bytes()))
    assert len(theirs) > 10
    assert ours == theirs


def check_shards_with_a_cast(work):
    random = numpy.random.default_rng(0)
    shapes = {"matrix": (300, 70), 'caf\u00e9 "odd"': (5001,), "scalar": (), "nothing": (0, 3)}
    source = {name: numpy.asarray(random.normal(size=s), "float32") for name, s in shapes.items()}
    expected = {name: array.astype("float16") for name, array in source.items()}
    source["steps"] = expected["steps"] = random.integers(1 << 60, size=3000)
    save_file(source, work / "source.safetensors")
    options = ["--dtype", "fp16", "--max-shard-size", "45kB"]
    folder = convert(work / "source.safetensors", work / "shards", *options)

    index = json.loads((folder / "model.safetensors.index.json").read_text())
    shards = {file: load_file(folder / file) for file in set(index["weight_map"].values())}
    assert len(shards) > 1
    assert index["weight_map"].keys() == expected.keys()
    assert index["metadata"]["total_size"] == sum(array.nbytes for array in expected.values())
    for name, file in index["weight_map"].items():
        numpy.testing.assert_array_equal(shards[file][name], expected[name], strict=True)
        # transformers looks for this mark.
        with safetensors.safe_open(folder / file, "numpy") as opened:
            assert opened.metadata()["format"] == "pt"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        check_every_dtype(Path(scratch))
        check_shards_with_a_cast(Path(scratch))
    print(f"safetensors {safetensors.__version__} reads the saved files")
