"""Write tests/fixtures/traps/: files that give wrong weights to a reader who is not careful.

Wherever a file holds the weights of `linear()`, those are the right ones to load.
"""

import argparse
import collections
import dataclasses
import io
import pickle
import shutil
import struct
import tarfile
import zipfile
from pathlib import Path

import numpy
import torch
import torch.distributed.checkpoint as dcp
from make_fixtures import rezip
from safetensors.torch import save_file
from torch import distributed, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.nn.utils import parametrizations, prune
from torch.package import PackageExporter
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
        "meta_beside": {**right, "unused": torch.empty(2, device="meta")},
        "saved_twice": {"model": right, "state_dict": right},
        "sparse_beside": {**right, "adjacency": torch.eye(2).to_sparse()},
    }
    beside = {
        "losses": {"model_state_dict": right, "losses": [torch.tensor(0.3), torch.tensor(0.2)]},
        "metrics": {"state_dict": right, "metrics": {"accuracy": torch.tensor(0.9)}},
        "adam_G": {"generator": right, "adam_G": optimizer.state_dict()},
        "numpy_rng": {"model": right, "numpy_rng": ("MT19937", numpy.arange(4, dtype="u4"))},
        "args": {"model": right, "args": argparse.Namespace(class_weights=torch.ones(2))},
        "hyper_parameters": {"state_dict": right, "hyper_parameters": {"weight": torch.ones(2)}},
        "random_states": {
            "model": right,
            "random_states": {"cpu": torch.get_rng_state()[:8].clone()},
        },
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
    dcp.save(right, storage_writer=dcp.HuggingFaceStorageWriter(str(OUT / "whole")), no_dist=True)
    # Rank 0 of 2, with no other process.
    distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    mesh = init_device_mesh("cpu", (2,))
    local = {k: DTensor.from_local(v[:1].clone(), mesh, [Shard(0)]) for k, v in right.items()}
    save_all(".", {"dtensor": local})
    writer = dcp.HuggingFaceStorageWriter(str(OUT / "rank_0"), save_distributed=True)
    dcp.save(local, storage_writer=writer, no_dist=True)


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


def computed():
    """Each file has a weight in parts. expected.safetensors has what Python computes from them."""

    def prune_half(layer, name="weight"):
        return prune.l1_unstructured(layer, name, 0.5)

    wrappers = {
        "rows": nn.utils.weight_norm,
        "last": lambda layer: nn.utils.weight_norm(layer, dim=2),
        "whole": lambda layer: nn.utils.weight_norm(layer, dim=None),
        "parametrized": parametrizations.weight_norm,
        "parametrized_middle": lambda layer: parametrizations.weight_norm(layer, dim=1),
        "pruned": lambda layer: prune_half(prune_half(layer), "bias"),
    }
    expected = {}
    for name, wrap in wrappers.items():
        model = nn.Sequential(wrap(nn.Conv1d(3, 3, 3)))
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(torch.rand_like(parameter))
            model(torch.ones(1, 3, 3))
        save_all("computed", {name: {"model": model.state_dict()}})
        expected |= {f"{name}.weight": model[0].weight, f"{name}.bias": model[0].bias}
    save_file({k: v.detach() for k, v in expected.items()}, OUT / "computed/expected.safetensors")


class FromXla:
    """Pickles as a tensor on an XLA device does, in Tensor._reduce_ex_internal."""

    def __init__(self, tensor, through_numpy):
        self.tensor, self.through_numpy = tensor, through_numpy

    def __reduce__(self):
        rest = (self.tensor.dtype, "xla:0", False)
        if self.through_numpy:
            return torch._utils._rebuild_device_tensor_from_numpy, (
                self.tensor.float().numpy(),
                *rest,
            )
        return torch._utils._rebuild_device_tensor_from_cpu_tensor, (self.tensor, *rest)


def write_tar(path, members):
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))


def save_as_tar(path):
    """torch no longer writes this format. The weight is transposed, and the bias is in a view."""
    weight, bias = linear().state_dict().values()
    data = torch.cat([weight.t().flatten(), torch.zeros(1), bias])

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return {id(weight): "10", id(bias): "11"}.get(id(value))

        def reducer_override(self, value):
            if not isinstance(value, nn.Parameter):
                return NotImplemented
            return nn.Parameter, (), (bias, None, collections.OrderedDict(), True, False)

    def dumps(value):
        return pickle.dumps(value, protocol=2)

    main = io.BytesIO()
    Pickler(main, 2).dump(collections.OrderedDict({"0.weight": weight, "0.bias": nn.Parameter()}))
    storages = dumps(1) + dumps((1, "cpu", torch.FloatStorage)) + struct.pack("<q", len(data))
    storages += data.numpy().tobytes() + dumps([(2, 1, 6, 3)])
    tensors = dumps(2) + dumps((10, 1, torch.FloatTensor)) + struct.pack("<6q", 2, 2, 3, 1, 2, 0)
    tensors += dumps((11, 2, torch.FloatTensor)) + struct.pack("<4q", 1, 2, 1, 1)
    write_tar(path, {"pickle": main.getvalue(), "tensors": tensors, "storages": storages})


def unusual():
    right = linear().state_dict()
    halves = {name: value.bfloat16() for name, value in right.items()}
    files = {
        "xla": {name: FromXla(value, False) for name, value in right.items()},
        "xla_numpy": {name: FromXla(value, True) for name, value in halves.items()},
        "compiled_block": nn.Sequential(torch.compile(linear()[0], backend="eager")).state_dict(),
        "parallel_block": nn.DataParallel(nn.Sequential(nn.DataParallel(linear()[0]))).state_dict(),
        "checkpointed_block": dict(
            nn.Sequential(checkpoint_wrapper(linear()[0])).named_parameters()
        ),
    }
    save_all("unusual", files)
    save_as_tar(OUT / "unusual/tar.pt")
    for name in ("tar", "xla", "xla_numpy"):
        loaded = torch.load(OUT / f"unusual/{name}.pt", map_location="cpu", weights_only=False)
        assert all(torch.equal(loaded[key].float(), right[key]) for key in right)
    save_all(".", {"one_element": {"scale": torch.tensor([2.5])}})


def not_weights():
    folder = OUT / "not_weights"
    folder.mkdir()
    write_tar(folder / "speech.nemo", {"./model_config.yaml": b"", "./model_weights.ckpt": b""})
    with PackageExporter(folder / "package.pt") as package:
        package.extern("**")
        package.save_pickle("model", "data.pkl", linear())
    torch.jit.freeze(torch.jit.script(linear().eval())).save(folder / "frozen.pt")
    # Its debug records have the paths of this machine's Python files.
    whole = zipfile.ZipFile(io.BytesIO((folder / "frozen.pt").read_bytes()))
    with zipfile.ZipFile(folder / "frozen.pt", "w") as stripped:
        for record in whole.namelist():
            if not record.endswith(".debug_pkl"):
                stripped.writestr(record, whole.read(record))
    (folder / "pickle.pt").write_bytes(pickle.dumps({"bias": [1.0, 2.0]}))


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
    computed()
    unusual()
    not_weights()
