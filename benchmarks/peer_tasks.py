"""peer_tasks.py TASK [ARGUMENT...]: the Python side of tasks.cpp.

Each task prepares, then returns the work to time. What is saved is synced, as bigtorch does.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from stopwatch import Stopwatch

Work = Callable[[], object]


def empty_linears(count: int, width: int) -> nn.Module:
    with accelerate.init_empty_weights():
        return nn.Sequential(*[nn.Linear(width, width) for _ in range(count)])


def init_linear() -> Work:
    empty_linears(1, 1)
    return lambda: empty_linears(1000, 10_000)


def init_llama(folder: str) -> Work:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(folder)

    def work() -> object:
        with accelerate.init_empty_weights():
            return AutoModelForCausalLM.from_config(config)

    work()  # Pays for the lazy imports.
    return work


def cast(folder: str, dtype: torch.dtype = torch.float32) -> Callable[[], Any]:
    from transformers import AutoModelForCausalLM

    init_llama(folder)
    return lambda: AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def in_memory(folder: str) -> Any:
    model = cast(folder, torch.bfloat16)()
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model


def plan(tensors: str) -> Work:
    model = nn.Sequential(*[empty_linears(100, 8) for _ in range(int(tensors) // 200)])
    share = accelerate.utils.compute_module_sizes(model)[""] // 4
    return lambda: accelerate.infer_auto_device_map(model, {0: share, 1: share, "cpu": share})


def tiny(folder: str, tensors: str) -> Work:
    model = empty_linears(int(tensors) // 2, 8)
    half = {"cpu": accelerate.utils.compute_module_sizes(model)[""] // 2}
    scratch = tempfile.mkdtemp()
    return lambda: accelerate.load_checkpoint_and_dispatch(
        model, f"{folder}/model.safetensors", "auto", half, offload_folder=scratch
    )


def read(folder: str, reader: str) -> Work:
    """Into memory that the process owns, so a mapped or lent tensor is copied."""
    files = sorted(map(str, Path(folder).glob("*.bin" if reader == "torch" else "*.safetensors")))
    if reader == "torch":
        return lambda: [torch.load(file) for file in files]
    if reader == "safetensors":
        return lambda: [tensor.clone() for file in files for tensor in load_file(file).values()]
    if reader == "fastsafetensors":
        from fastsafetensors import fastsafe_open

        def fast() -> object:
            opened = fastsafe_open(files, nogds=True)
            return opened, [opened.get_tensor(name) for name in opened.keys()]  # noqa: SIM118

        return fast
    from runai_model_streamer import SafetensorsStreamer

    def stream() -> object:
        with SafetensorsStreamer() as streamer:
            streamer.stream_files(files)
            return [tensor.clone() for _, tensor in streamer.get_tensors()]

    return stream


def save(folder: str, out: str) -> Work:
    model = in_memory(folder)

    def work() -> None:
        model.save_pretrained(out)
        os.sync()

    return work


def convert(folder: str, out: str) -> Work:
    def work() -> None:
        Path(out).mkdir()
        for file in Path(folder).glob("*.bin"):
            save_file(torch.load(file, mmap=True), f"{out}/{file.stem}.safetensors")
        os.sync()

    return work


def flatten(folder: str) -> Work:
    parameters = list(in_memory(folder).requires_grad_(False).parameters())
    return lambda: nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(parameters), parameters
    )


def pinned_copy(size: str) -> Work:
    source = torch.zeros(int(size), dtype=torch.uint8, pin_memory=True)
    target = source.cuda()
    return lambda: target.copy_(source)


if __name__ == "__main__":
    task = globals()[sys.argv[1]](*sys.argv[2:])
    watch = Stopwatch()
    kept = task()
    watch.mark()
    watch.report()
