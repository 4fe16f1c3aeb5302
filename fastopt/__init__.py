"""Drop-in PyTorch optimizers whose steps are fused Triton kernels.

The names in `__all__` are the public interface. Every submodule is internal.
"""

from fastopt.first_order.lamb import FusedLAMB, Lamb, NvLamb
from fastopt.first_order.radam import RAdam
from fastopt.first_order.rangerlars import RangerLars
from fastopt.multi_task.gradvac import GradVac, GradVacAMP, PCGrad
from fastopt.multi_task.metabalance import MetaBalance

__version__ = "0.1.0"

__all__ = [
    "FusedLAMB",
    "GradVac",
    "GradVacAMP",
    "Lamb",
    "MetaBalance",
    "NvLamb",
    "PCGrad",
    "RAdam",
    "RangerLars",
]
