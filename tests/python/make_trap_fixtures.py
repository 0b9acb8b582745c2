"""Write tests/fixtures/traps/: files that give wrong weights to a reader who is not careful.

Wherever a file holds the weights of `linear()`, those are the right ones to load.
"""

import argparse
import collections
import dataclasses
import io
import shutil
import zipfile
from pathlib import Path

import numpy
import torch
import torch.distributed.checkpoint as dcp
from make_fixtures import rezip
from safetensors.torch import save_file
from torch import distributed, nn
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.nn.utils import parametrizations, prune
from torch.testing._internal.distributed.fake_pg import FakeStore

OUT = Path(__file__).parent.parent / "fixtures/traps"


def linear():
    """tests/formats/traps.h has the same values."""
    model = nn.Sequential(nn.Linear(3, 2))
    model.load_state_dict({"0.weight": torch.arange(6.0).view(2, 3) / 4, "0.bias": -torch.ones(2)})
    return model


def save_all(folder, files, **options):
    (OUT / folder).mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        torch.save(value, OUT / folder / f"{name}.pt", **options)


def nested():
    right = linear().state_dict()
    other = {name: value + 1 for name, value in right.items()}
    wider = nn.Sequential(nn.Linear(5, 2)).state_dict()
    trained = linear()
    optimizer = torch.optim.Adam(trained.parameters())
    trained(torch.ones(3)).sum().backward()
    optimizer.step()
    two_fit = {
        "upscaler": {"upscaler": right, "teacher": other},
        "flat_and_ema": {**right, "ema": other},
        "model_and_upscaler": {"model": right, "upscaler": other},
        "wrapped_and_ema": {"model": {"module." + k: v for k, v in right.items()}, "ema": other},
    }
    one_fits = {
        "upscaler": {"upscaler": right, "model": wider},
        "flat": {**right, "ema": wider},
        "ema": {"model": wider, "ema": right},
        "saved_twice": {"model": right, "state_dict": right},
        "sparse_beside": {**right, "adjacency": torch.eye(2).to_sparse()},
    }
    beside = {
        "losses": {"model_state_dict": right, "losses": [torch.tensor(0.3), torch.tensor(0.2)]},
        "metrics": {"state_dict": right, "metrics": {"accuracy": torch.tensor(0.9)}},
        "adam_G": {"generator": right, "adam_G": optimizer.state_dict()},
        "numpy_rng": {"model": right, "numpy_rng": ("MT19937", numpy.arange(4, dtype="u4"))},
        "args": {"model": right, "args": argparse.Namespace(class_weights=torch.ones(2))},
        "best_loss": {"model": right, "best_loss": torch.tensor(0.1)},
    }
    save_all("two_fit", two_fit)
    save_all("one_fits", one_fits)
    save_all("beside", beside)


@dataclasses.dataclass
class Learner:
    model: nn.Module


@dataclasses.dataclass(slots=True)
class Slots:
    model: dict


def hidden():
    right = linear().state_dict()
    arrays = {name: value.numpy() for name, value in right.items()}
    unusual = {"0.weight": numpy.asfortranarray(arrays["0.weight"])}
    unusual["0.bias"] = arrays["0.bias"].astype(">f4")
    files = {
        "compiled": torch.compile(linear(), backend="eager"),
        "fx": torch.fx.symbolic_trace(linear()),
        "namespace": argparse.Namespace(model=right),
        "dataclass": Learner(linear()),
        "slots": Slots(right),
        "userdict": collections.UserDict(right),
        "mixed": {"0.weight": right["0.weight"], "0": argparse.Namespace(bias=right["0.bias"])},
        "numpy_mixed": {**right, "0.bias": arrays["0.bias"]},
    }
    save_all("hidden", files)
    for protocol in (2, 4, 5):
        save_all("hidden", {f"numpy_{protocol}": {"model": unusual}}, pickle_protocol=protocol)
    unregistered = linear()
    unregistered[0].gain = torch.ones(2)
    queue = {"recent": collections.deque([torch.ones(1), torch.zeros(1)])}
    save_all(".", {"unregistered": unregistered, "queue": queue})


def distributed_checkpoints():
    right = linear().state_dict()
    dcp.save(right, checkpoint_id=OUT / "dcp", no_dist=True)
    dcp.save(right, storage_writer=dcp.HuggingFaceStorageWriter(str(OUT / "whole")), no_dist=True)
    # Rank 0 of 2, with no other process.
    distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    mesh = init_device_mesh("cpu", (2,))
    local = {k: DTensor.from_local(v[:1].clone(), mesh, [Shard(0)]) for k, v in right.items()}
    save_all(".", {"dtensor": local})
    writer = dcp.HuggingFaceStorageWriter(str(OUT / "rank_0"), save_distributed=True)
    dcp.save(local, storage_writer=writer, no_dist=True)
    # It records the folder's absolute path, and no test reads it.
    (OUT / "dcp/.metadata").unlink()


def reparametrised():
    wrappers = {
        "weight_norm": nn.utils.weight_norm,
        "spectral_norm": nn.utils.spectral_norm,
        "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        "parametrized_weight_norm": parametrizations.weight_norm,
        "parametrized_spectral_norm": parametrizations.spectral_norm,
    }
    (OUT / "reparametrised").mkdir()
    for name, wrap in wrappers.items():
        state = nn.Sequential(wrap(linear()[0])).state_dict()
        save_file(state, OUT / f"reparametrised/{name}.safetensors")


def deflated_large():
    stored = io.BytesIO()
    torch.save({"w": torch.arange(2_400_000, dtype=torch.int32) // 49_999}, stored)
    rezip(stored, OUT / "deflated_large.pt", method=zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    torch.manual_seed(0)
    shutil.rmtree(OUT, ignore_errors=True)
    nested()
    hidden()
    distributed_checkpoints()
    reparametrised()
    deflated_large()
