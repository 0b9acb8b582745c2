"""Checks what bigtorch_export.py takes from a GGUF file and from an image processor's config.

    check_exporter.py BIGTORCH_GENERATE_PROGRAM

It needs transformers and gguf, and downloads nothing.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "python"))
import bigtorch_export  # noqa: E402


def check_gguf(generate, file, program):
    """The exported graph gives the tokens of the C++ model, which the tests compare with Python."""
    model = bigtorch_export.empty_model(str(file), None, torch.float32)
    bigtorch_export.save_transformers(model, program)
    command = [generate, file, "--json", "--token-ids", "5,9,3,7,11", "--max-new-tokens", "24"]
    ported, exported = (
        json.loads(subprocess.check_output(command + more))["token_ids"]
        for more in ([], ["--program", program])
    )
    assert exported == ported, (file.name, exported, ported)


def check_image_sizes(folder):
    config = transformers.Dinov2Config(image_size=518, num_hidden_layers=1)
    config.save_pretrained(folder)
    for processor, sides in [
        (None, (518, 518)),
        ({"size": 98}, (98, 98)),
        ({"size": {"shortest_edge": 256}, "crop_size": {"height": 224, "width": 112}}, (224, 112)),
        ({"size": {"shortest_edge": 256}, "crop_size": 224, "do_center_crop": False}, (256, 256)),
        ({"size": {"longest_edge": 1024}}, (518, 518)),
    ]:
        if processor:
            (folder / "preprocessor_config.json").write_text(json.dumps(processor))
        model = bigtorch_export.empty_model(str(folder), None, torch.float32)
        shape = bigtorch_export.methods_of(model)["model"].kwargs["pixel_values"].shape
        assert shape[2:] == sides, (processor, shape)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        check_image_sizes(Path(name))
        for file in sorted((ROOT / "tests/fixtures/generate").glob("*.gguf")):
            check_gguf(sys.argv[1], file, Path(name) / "program.pt2")
    print("all match")
