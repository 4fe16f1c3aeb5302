"""Train with LAMB under FSDP2, and resume from torch.distributed.checkpoint, also on another number of ranks.

torchrun --standalone --nproc-per-node 2 -m examples.fsdp --steps 20
torchrun --standalone --nproc-per-node 2 -m examples.fsdp --steps 40    # goes on from step 20
"""

import argparse
import itertools
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F

import fastopt
from examples import digits


def training_state(model, optimizer, step):
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state, "step": step}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--checkpoint", type=Path, default=Path("results/fsdp"))
    arguments = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun, as --help shows")
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    (images, labels), _ = digits.load()
    model = digits.convnet(seed=0)
    for module in (model[2], model[5], model):
        fully_shard(module, mesh=mesh)
    optimizer = fastopt.Lamb(model.parameters(), lr=0.03)

    state = training_state(model, optimizer, 0)
    if (arguments.checkpoint / ".metadata").exists():
        dcp.load(state, checkpoint_id=arguments.checkpoint)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    step = state["step"]
    for rows in itertools.islice(digits.batches(128, seed=0), step, arguments.steps):
        own = rows.tensor_split(dist.get_world_size())[dist.get_rank()]
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images[own].to(device)), labels[own].to(device))
        loss.backward()
        optimizer.step()
        step += 1
        if dist.get_rank() == 0 and step % 5 == 0:
            print(f"step {step}: loss {loss.item():.6f} on rank 0, gradient norm {optimizer.grad_norm.item():.6f}")
    dcp.save(training_state(model, optimizer, step), checkpoint_id=arguments.checkpoint)
    dist.destroy_process_group()
    # A mesh keeps gloo's threads alive, and one that frees a tensor while Python shuts down aborts the process.
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
