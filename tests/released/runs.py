"""Short runs of every class through the public interface, which a release records and later code resumes.

To record a release, put its checkout first on the path:

    PYTHONPATH=RELEASE python tests/released/runs.py tests/released/format3.pt
"""

import copy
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
    "AdamW": {"lr": 0.02, "weight_decay": 0.1},
    "NvLamb": {"lr": 0.02, "use_nvlamb": True},
    "FusedLAMB": {"lr": 0.02, "adam_w_mode": False, "max_grad_norm": 2.0},
    "Lamb": {"lr": 0.02, "caution": True, "decoupled_decay": True, "corrected_weight_decay": True},
    "RAdam": {"lr": 0.02, "weight_decay": 0.1, "decoupled_weight_decay": True},
    "RangerLars": {"lr": 0.02, "weight_decay": 0.1, "k": 2},
    "Muon": {"lr": 0.02, "momentum": 0.5, "adjust_lr_fn": "match_rms_adamw"},
    "MetaBalance": {"relax_factor": 0.5},
    "GradVac": {"beta": 0.3, "group_by": "param_group", "seed": 5},
    "PCGrad": {"reduction": "mean", "seed": 5},
    "GradVacAMP": {"beta": 0.3, "DEVICE": "cpu"},
    "UPGrad": {"group_by": "param_group"},
    "GradientSurgery": {},
    "KFAC": {"lr": 0.02, "curvature_interval": 2, "inverse_interval": 2, "max_factor_size": 3},
    "SecondOrderOptimizer": {"curv_type": "Cov", **_CURVATURE, **_CHAIN, "acc_steps": 2, "inverse_interval": 2},
    "DistributedSecondOrderOptimizer": {"curv_type": "Cov", **_CURVATURE, **_CHAIN},
}
FIRST_ORDER = ("AdamW", "NvLamb", "FusedLAMB", "Lamb", "RAdam", "RangerLars")
WRAPPERS = ("GradVac", "PCGrad", "GradVacAMP", "UPGrad", "GradientSurgery")
WITH_CURVATURE = ("KFAC", "SecondOrderOptimizer")
FORMATS = [  # beyond the default ones: the classes, a dtype and the options
    (FIRST_ORDER, "float32", {"moments": "8bit"}),
    (FIRST_ORDER, "bfloat16", {"moments": "8bit"}),
    (FIRST_ORDER, "bfloat16", {"moments": "8bit", "compensate": "stochastic"}),
    (FIRST_ORDER, "float16", {"compensate": "stochastic"}),
    (FIRST_ORDER + WITH_CURVATURE, "bfloat16", {"compensate": False}),
    (("AdamW",), "bfloat16", {"amsgrad": True}),
    (("MetaBalance", *WRAPPERS), "float32", {"num_tasks": ["main", "left", "right"]}),
    (("Muon",), "bfloat16", {"moments": "8bit", "compensate": "stochastic"}),
    (("KFAC",), "float32", {"moments": "8bit", "max_factor_size": 16}),
    (("KFAC",), "float32", {"orthogonalize": True}),
    (("KFAC",), "bfloat16", {"orthogonalize": True}),
    (("Muon", "KFAC"), "bfloat16", {"compensate": "stochastic"}),
    (("AdamW", "Lamb", "RangerLars", "Muon", "KFAC"), "bfloat16", {"ema_decay": 0.75}),
    (("AdamW",), "float32", {"ema_decay": 0.75, "max_grad_norm": 1.0}),
]
NOISE_WIDTH = 53  # the parameters of the narrow model; a wider one's gradients repeat


class Evening(nn.Module):
    """A weighting with state of its own."""

    def __init__(self):
        super().__init__()
        self.register_buffer("squares", torch.zeros(TASKS, dtype=torch.float64))

    def forward(self, gram):
        self.squares = gram.diagonal() + self.squares.to(gram) / 2
        return 0.5 + (1 + self.squares).rsqrt()


def new_model(dtype, options=()):
    inputs, width = (128, 32) if "moments" in options else (4, 5)  # only a large matrix gets 8 bits
    return nn.Sequential(nn.Linear(inputs, width), nn.LayerNorm(width), nn.Tanh(), nn.Linear(width, 3)).to(
        DTYPES[dtype]
    )


def new_optimizer(name, model, **options):
    cls, arguments = getattr(fastopt, name), ARGUMENTS[name] | options
    if name.endswith(WITH_CURVATURE):
        return cls(model, **arguments)
    groups = [{"params": list(model[:2].parameters())}, {"params": list(model[2:].parameters()), "lr": 0.01}]
    if name in WRAPPERS:
        own = {"weighting": Evening()} if name == "GradientSurgery" else {}
        return cls(optimizer=fastopt.RAdam(groups, lr=0.02), **{"num_tasks": TASKS} | own | arguments)
    return cls(groups, **arguments)


def take_steps(optimizer, model, noise):
    """`noise` has a row for each step. Only the second-order classes need a real forward pass."""
    params = list(model.parameters())
    for row in noise.to(params[0]):
        optimizer.zero_grad()
        if isinstance(optimizer, fastopt.SecondOrderOptimizer | fastopt.KFAC):
            inputs = row.flatten()[torch.arange(8 * model[0].in_features) % row.numel()].view(8, -1)
            optimizer.step(lambda x=inputs: F.mse_loss(model(x).float(), x[:, :3].float()).backward())
            continue
        weights = torch.cat([param.flatten() for param in params])
        losses = list(row[:, torch.arange(len(weights)) % NOISE_WIDTH] @ weights)
        if hasattr(optimizer, "backward"):
            optimizer.backward(losses)
        else:
            losses[0].backward()
        optimizer.step()
        if isinstance(optimizer, fastopt.MetaBalance):
            torch.optim.SGD(params, lr=2**-6).step()


def record(name, dtype, options, rank=0):
    torch.manual_seed(0)
    model = new_model(dtype, options)
    optimizer = new_optimizer(name, model, **options)
    torch.manual_seed(rank + 1)
    noise = torch.randn(STEPS, TASKS, NOISE_WIDTH).bfloat16()
    take_steps(optimizer, model, noise[:SAVED_AT])
    run = {"name": name, "dtype": dtype, "options": options, "noise": noise[SAVED_AT:].clone()}
    run |= copy.deepcopy({"weights": model.state_dict(), "state_dict": optimizer.state_dict()})
    if name.startswith("Distributed"):
        run["full_state_dict"] = optimizer.full_state_dict()
    take_steps(optimizer, model, run["noise"])
    final_state = {} if "moments" in options else optimizer.state_dict()["state"]  # which would double the file
    return run | {"final_weights": model.state_dict(), "final_state": final_state}


def _record_on_a_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=RANKS, rank=rank)
    recorded = [record("DistributedSecondOrderOptimizer", dtype, {}, rank) for dtype in DTYPES]
    torch.save(recorded, Path(folder, str(rank)))
    dist.destroy_process_group()


def main(path):
    names = [name for name in ARGUMENTS if not name.startswith("Distributed")]
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_record_on_a_rank, (folder,), RANKS)
        on_ranks = [torch.load(Path(folder, str(rank))) for rank in range(RANKS)]
    formats = [(names, dtype, {}) for dtype in DTYPES] + FORMATS
    release = {
        "runs": [record(name, dtype, options) for classes, dtype, options in formats for name in classes],
        "runs_on_ranks": on_ranks,
    }
    torch.save(release, path)
    print(f"Recorded {Path(fastopt.__file__).parent} in {path}")


if __name__ == "__main__":
    main(sys.argv[1])
