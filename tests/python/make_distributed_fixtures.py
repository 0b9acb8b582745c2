"""Write tests/fixtures/distributed/: checkpoints that two real ranks save, sharded unevenly."""

import copy
import multiprocessing
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import distributed, nn
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh

OUT = Path(__file__).resolve().parent.parent / "fixtures/distributed"


def save_layouts(mesh):
    """The same tensors through each writer. expected.safetensors has them whole."""
    torch.manual_seed(0)
    layouts = {
        "rows": (torch.randn(5, 4), Shard(0)),
        "columns": (torch.randn(4, 7).bfloat16(), Shard(1)),
        "one_row": (torch.randn(1, 4), Shard(0)),
        "replicated": (torch.randn(4), Replicate()),
        "nothing": (torch.zeros(0, 3), Shard(0)),
    }
    whole = {name: tensor for name, (tensor, _) in layouts.items()} | {"steps": torch.tensor(7)}
    state = whole | {name: distribute_tensor(t, mesh, [how]) for name, (t, how) in layouts.items()}
    if distributed.get_rank() == 0:
        save_file(whole, "expected.safetensors")
    as_safetensors = dcp.FileSystemWriter(
        "safetensors", serialization_format=SerializationFormat.SAFETENSORS
    )
    dcp.save(state | {"epoch": 3}, storage_writer=as_safetensors)
    dcp.save(
        state, storage_writer=dcp.HuggingFaceStorageWriter("hugging_face", save_distributed=True)
    )
    dcp.save(state, storage_writer=dcp.FileSystemWriter("threads", thread_count=3))
    dcp.save(state, checkpoint_id="no_collectives", use_collectives=False)
    dcp.save(
        {"own": torch.tensor([distributed.get_rank()])},
        checkpoint_id="disagreeing",
        use_collectives=False,
    )
    # torch.save keeps the strides of a chunk.
    by_columns = state["rows"].to_local().t().contiguous().t()
    state["rows"] = DTensor.from_local(by_columns, mesh, [Shard(0)], shape=(5, 4), stride=(4, 1))
    dcp.save(state, checkpoint_id="plain")


def save_quantised(mesh):
    """Scaled fp8, whose values are in dequantised.safetensors."""
    torch.manual_seed(0)
    codes, scales = torch.randn(3, 4).to(torch.float8_e4m3fn), torch.rand(3, 1)
    parts = {"layer.weight": (codes, Shard(1)), "layer.weight_scale": (scales, Shard(0))}
    state = {
        name: distribute_tensor(tensor, mesh, [how], src_data_rank=None)
        for name, (tensor, how) in parts.items()
    }
    dcp.save(state, checkpoint_id="quantised")
    if distributed.get_rank() == 0:
        save_file({"layer.weight": codes.float() * scales}, "dequantised.safetensors")


def save_training(mesh):
    """One step of FSDP, saved as PyTorch's recipe does. Its output for `input` is `output`."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3))
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    batch = torch.randn(2, 6)
    model(batch).sum().backward()
    optimizer.step()
    weights, optimizer_state = get_state_dict(model, optimizer)
    dcp.save(
        {"app": {"model": weights, "optim": optimizer_state}, "step": 1}, checkpoint_id="training"
    )
    expected = {name: value.full_tensor() for name, value in weights.items()}
    with torch.no_grad():
        run = {"input": batch, "output": model(batch)}
    if distributed.get_rank() == 0:
        save_file(expected, "trained.safetensors")
        save_file(run, "trained_run.safetensors")


def run_rank(rank, store):
    distributed.init_process_group(
        "gloo", store=distributed.FileStore(store, 2), rank=rank, world_size=2
    )
    mesh = init_device_mesh("cpu", (2,))
    save_layouts(mesh)
    save_quantised(mesh)
    save_training(mesh)
    distributed.barrier()
    distributed.destroy_process_group()


def save_damaged_metadata():
    """Each stands for plain/.metadata, with one defect in the last chunk of `rows`."""
    original = dcp.FileSystemReader("plain").read_metadata()
    Path("damaged").mkdir()
    for defect in ("gap", "overlap", "other_shape", "unplaced", "compressed", "outside"):
        metadata = copy.deepcopy(original)
        rows = metadata.state_dict_metadata["rows"]
        index = dcp.metadata.MetadataIndex("rows", rows.chunks[1].offsets)
        place = metadata.storage_data[index]
        if defect == "gap":
            del rows.chunks[1]
        elif defect == "overlap":
            rows.chunks[1].offsets = torch.Size([2, 0])
            metadata.storage_data[dcp.metadata.MetadataIndex("rows", [2, 0])] = place
        elif defect == "other_shape":
            rows.chunks[1].sizes = torch.Size([1, 4])
        elif defect == "unplaced":
            del metadata.storage_data[index]
        elif defect == "compressed":
            place.transform_descriptors = ["stream.zstd/1"]
        else:
            place.relative_path = "../" + place.relative_path
        Path("damaged", defect).write_bytes(pickle.dumps(metadata))


if __name__ == "__main__":
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir()
    # The metadata records the folder's name as it is given.
    os.chdir(OUT)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as scratch:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=run_rank, args=(rank, f"{scratch}/store")) for rank in (0, 1)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    assert all(process.exitcode == 0 for process in ranks)
    save_damaged_metadata()
