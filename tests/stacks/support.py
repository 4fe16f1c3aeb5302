import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_map_only

from tests.support import DEVICE, assert_same, randn, through_disk

ROWS = 12  # of a joined batch, which 1, 2, 3 or 4 ranks divide evenly


def network():
    """Its three rows shard unevenly, and its last layer's one row leaves most ranks an empty shard."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3, bias=False), nn.Tanh(), nn.Linear(3, 1)).to(DEVICE)


def joined(step):
    return 3 * randn(ROWS, 4, seed=step)


def own(rows):
    return rows.chunk(dist.get_world_size())[dist.get_rank()]


def loss_of(model, rows):
    return (model(rows) - 2 * rows[:, :1]).square().mean()


def fit(model, optimizer, steps, part=own):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, part(joined(step))).backward()
        optimizer.step()
    optimizer.zero_grad()
    return weights(model)


def whole(rows):
    return rows


def weights(model):
    return [(p.full_tensor() if hasattr(p, "full_tensor") else p).detach().clone() for p in model.parameters()]


def sharded(model, layers, replicas=1):
    size = dist.get_world_size()
    shape, names = ((size,), ("shard",)) if replicas == 1 else ((replicas, size // replicas), ("replicate", "shard"))
    mesh = init_device_mesh(DEVICE.type, shape, mesh_dim_names=names)
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    return model


def zero_checkpoint(optimizer):
    """A `ZeroRedundancyOptimizer`'s whole state, saved by the first rank and given to every rank."""
    optimizer.consolidate_state_dict()
    saved = [through_disk(optimizer.state_dict()) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(saved)
    return saved[0]


def assert_same_on_all_ranks(value):
    value, values = tree_map_only(torch.Tensor, torch.Tensor.cpu, value), [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    assert_same(values, [value] * len(values))
