"""Drop-in PyTorch optimizers whose steps are fused Triton kernels.

The names in `__all__` are the public interface. Every submodule is internal.
"""

from fastopt.first_order.adamw import AdamW
from fastopt.first_order.lamb import FusedLAMB, Lamb, NvLamb
from fastopt.first_order.radam import RAdam
from fastopt.first_order.rangerlars import RangerLars
from fastopt.matrix.kfac.optimizer import KFAC
from fastopt.matrix.muon.optimizer import Muon
from fastopt.multi_task.gradvac import GradVac, GradVacAMP, PCGrad
from fastopt.multi_task.metabalance import MetaBalance
from fastopt.multi_task.surgery import GradientSurgery
from fastopt.multi_task.upgrad import UPGrad
from fastopt.timm_registry import register_with_timm
from fastopt.torchsso.distributed import DistributedSecondOrderOptimizer
from fastopt.torchsso.fisher import get_closure_for_fisher
from fastopt.torchsso.optimizer import SecondOrderOptimizer
from fastopt.trainer.attach import attach

__version__ = "0.2.0"

__all__ = [
    "KFAC",
    "AdamW",
    "DistributedSecondOrderOptimizer",
    "FusedLAMB",
    "GradVac",
    "GradVacAMP",
    "GradientSurgery",
    "Lamb",
    "MetaBalance",
    "Muon",
    "NvLamb",
    "PCGrad",
    "RAdam",
    "RangerLars",
    "SecondOrderOptimizer",
    "UPGrad",
    "attach",
    "get_closure_for_fisher",
    "register_with_timm",
]
