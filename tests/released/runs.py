"""Short runs of every class through the public interface, which a release records and later code resumes.

To record a release, put its checkout first on the path:

    PYTHONPATH=RELEASE python tests/released/runs.py tests/released/format1.pt
"""

import copy
import inspect
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import fastopt

SAVED_AT, STEPS = 3, 8  # in the middle of Lookahead's period, of an accumulation cycle, and of RAdam's warm-up
TASKS, RANKS = 3, 2
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_CURVATURE = {"curv_shapes": {"Linear": "Kron", "LayerNorm": "Diag"}, "curv_kwargs": {"damping": 0.1, "ema_decay": 0.6}}
_CHAIN = {"lr": 0.05, "momentum": 0.5, "grad_ema_decay": 0.7, "weight_decay": 0.01}
ARGUMENTS = {
    "NvLamb": {"lr": 0.02, "use_nvlamb": True},
    "FusedLAMB": {"lr": 0.02, "adam_w_mode": False, "max_grad_norm": 2.0},
    "Lamb": {"lr": 0.02, "caution": True, "decoupled_decay": True, "corrected_weight_decay": True},
    "RAdam": {"lr": 0.02, "weight_decay": 0.1, "decoupled_weight_decay": True},
    "RangerLars": {"lr": 0.02, "weight_decay": 0.1, "k": 2},
    "MetaBalance": {"relax_factor": 0.5},
    "GradVac": {"beta": 0.3, "group_by": "param_group", "seed": 5},
    "PCGrad": {"reduction": "mean", "seed": 5},
    "GradVacAMP": {"beta": 0.3, "DEVICE": "cpu"},
    "SecondOrderOptimizer": {"curv_type": "Cov", **_CURVATURE, **_CHAIN, "acc_steps": 2, "inverse_interval": 2},
    "DistributedSecondOrderOptimizer": {"curv_type": "Cov", **_CURVATURE, **_CHAIN},
}


def new_model(dtype):
    return nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, 3)).to(DTYPES[dtype])


def new_optimizer(name, model, **options):
    cls, arguments = getattr(fastopt, name), ARGUMENTS[name] | options
    if "SecondOrder" in name:
        return cls(model, **arguments)
    groups = [{"params": list(model[:2].parameters())}, {"params": list(model[2:].parameters()), "lr": 0.01}]
    if name in ("GradVac", "PCGrad", "GradVacAMP"):
        return cls(optimizer=fastopt.RAdam(groups, lr=0.02), num_tasks=TASKS, **arguments)
    return cls(groups, **arguments)


def take_steps(optimizer, model, noise):
    """`noise` has a row for each step. Only the second-order classes need a real forward pass."""
    params = list(model.parameters())
    for row in noise.to(params[0]):
        optimizer.zero_grad()
        if isinstance(optimizer, fastopt.SecondOrderOptimizer):
            inputs = row.flatten()[:32].view(8, 4)
            optimizer.step(lambda x=inputs: F.mse_loss(model(x).float(), x[:, :3].float()).backward())
            continue
        losses = list(row @ torch.cat([param.flatten() for param in params]))
        if hasattr(optimizer, "backward"):
            optimizer.backward(losses)
        else:
            losses[0].backward()
        optimizer.step()
        if isinstance(optimizer, fastopt.MetaBalance):
            torch.optim.SGD(params, lr=2**-6).step()


def record(name, dtype, rank=0):
    torch.manual_seed(0)
    model = new_model(dtype)
    optimizer = new_optimizer(name, model)
    torch.manual_seed(rank + 1)
    noise = torch.randn(STEPS, TASKS, sum(param.numel() for param in model.parameters())).bfloat16()
    take_steps(optimizer, model, noise[:SAVED_AT])
    run = {"name": name, "dtype": dtype, "noise": noise[SAVED_AT:].clone()}
    run |= copy.deepcopy({"weights": model.state_dict(), "state_dict": optimizer.state_dict()})
    if name.startswith("Distributed"):
        run["full_state_dict"] = optimizer.full_state_dict()
    take_steps(optimizer, model, run["noise"])
    return run | {"final_weights": model.state_dict(), "final_state": optimizer.state_dict()["state"]}


def _record_on_a_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=RANKS, rank=rank)
    torch.save([record("DistributedSecondOrderOptimizer", dtype, rank) for dtype in DTYPES], Path(folder, str(rank)))
    dist.destroy_process_group()


def signature_of(function):
    """Each parameter's name, kind and default."""
    return [(p.name, p.kind.name, repr(p.default)) for p in inspect.signature(function).parameters.values()]


def _signatures():
    """Of the public functions, the classes, and the methods that fastopt defines on them."""
    found = {}
    for name in fastopt.__all__:
        found[name] = signature_of(exported := getattr(fastopt, name))
        for method, function in inspect.getmembers(exported, inspect.isfunction):
            if not method.startswith("_") and function.__module__.startswith("fastopt"):
                found[f"{name}.{method}"] = signature_of(function)
    return found


def attributes_of(optimizer):
    return [name for name in dir(optimizer) if not name.startswith("_") and not hasattr(torch.optim.Optimizer, name)]


def main(path):
    names = [name for name in ARGUMENTS if not name.startswith("Distributed")]
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_record_on_a_rank, (folder,), RANKS)
        on_ranks = [torch.load(Path(folder, str(rank))) for rank in range(RANKS)]
    release = {
        "runs": [record(name, dtype) for name in names for dtype in DTYPES],
        "runs_on_ranks": on_ranks,
        "signatures": _signatures(),
        "attributes": {name: attributes_of(new_optimizer(name, new_model("float32"))) for name in names},
    }
    torch.save(release, path)
    print(f"Recorded {Path(fastopt.__file__).parent} in {path}")


if __name__ == "__main__":
    main(sys.argv[1])
