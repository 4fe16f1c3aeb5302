"""Runs of a bfloat16 model under FSDP2, which a release saves with `torch.distributed.checkpoint`.

To record a release, put its checkout first on the path:

    PYTHONPATH=RELEASE python tests/released/sharded_runs.py tests/released/format3_sharded.pt
"""

import inspect
import math
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._pytree import tree_map_only

import fastopt

SAVED_AT, STEPS, RANKS = 3, 6, 2
PARTS = ("model", "optimizer")
RUNS = [("AdamW", {}), ("RAdam", {}), ("Lamb", {}), ("RangerLars", {"k": 2}), ("AdamW", {"moments": "8bit"})]
RUNS += [("Muon", {}), ("AdamW", {"ema_decay": 0.75}), ("KFAC", {}), ("KFAC", {"orthogonalize": True})]
RUNS += [(name, {"compensate": "stochastic"}) for name in ("AdamW", "Lamb", "Muon")]


def build(name, options):
    """Its odd numbers of rows shard unevenly. It is whole without a process group, and for KFAC."""
    torch.manual_seed(0)
    if name == "KFAC":
        model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3)).bfloat16()
        return model, fastopt.KFAC(model, lr=0.02, curvature_interval=2, inverse_interval=2, **options)
    model = nn.Linear(*((128, 33) if "moments" in options else (4, 5)), dtype=torch.bfloat16)
    if dist.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return model, getattr(fastopt, name)(model.parameters(), lr=0.02, weight_decay=0.1, **options)


def _pattern(shape, step):
    return ((torch.arange(math.prod(shape)) * 37 + step * 11) % 61 - 30).view(shape).bfloat16() / 16


def take_steps(optimizer, model, steps):
    """On gradients that bfloat16 holds exactly, and that no generator has a part in."""
    for step in steps:
        if isinstance(optimizer, fastopt.KFAC):  # which measures the curvature in this pass
            model(_pattern((16, 4), step)).backward(_pattern((16, 3), step))
        for param in model.parameters():
            grad = _pattern(param.shape, step)
            is_cut = isinstance(param, DTensor)
            param.grad = distribute_tensor(grad, param.device_mesh, param.placements) if is_cut else grad
        optimizer.step()
    optimizer.zero_grad()


def _whole(tensor):
    if not isinstance(tensor, DTensor):
        return tensor.detach().clone()
    shards = [None] * dist.get_world_size()
    dist.all_gather_object(shards, tensor.to_local().detach())  # as objects, since gloo has no int16
    return torch.cat(shards)


def whole_weights(model):
    return tree_map_only(torch.Tensor, _whole, dict(model.state_dict()))


def whole_state(optimizer):
    return tree_map_only(torch.Tensor, _whole, optimizer.state_dict())


def _record(name, options, folder):
    model, optimizer = build(name, options)
    take_steps(optimizer, model, range(SAVED_AT))
    dcp.save(dict(zip(PARTS, get_state_dict(model, optimizer))), checkpoint_id=folder)
    run = {"name": name, "dtype": "bfloat16", "options": options, "state": whole_state(optimizer)}
    take_steps(optimizer, model, range(SAVED_AT, STEPS))
    files = {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}
    return run | {"files": files, "final_weights": whole_weights(model)}


def _record_on_a_rank(rank, folder, path):
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=RANKS, rank=rank)
    os.chdir(folder)  # a checkpoint names its own folder
    offered = [
        (name, options)
        for name, options in RUNS
        if hasattr(fastopt, name) and options.keys() <= inspect.signature(getattr(fastopt, name)).parameters.keys()
    ]
    recorded = [_record(*run, f"run{index}") for index, run in enumerate(offered)]
    if rank == 0:
        torch.save(recorded, path)
    dist.destroy_process_group()
    os._exit(0)  # gloo's threads outlive this, and can abort a Python that is shutting down


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(_record_on_a_rank, (scratch, Path(sys.argv[1]).resolve()), RANKS)
    print(f"Recorded {Path(fastopt.__file__).parent} in {sys.argv[1]}")
