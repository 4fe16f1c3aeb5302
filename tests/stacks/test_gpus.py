"""The cases of this folder with a GPU for each rank. On a mock there is no NCCL, and only gloo runs."""

import pytest
import torch

import fastopt
from tests.stacks import test_first_order, test_kfac, test_multi_task, test_second_order
from tests.support import ALGORITHMS

pytestmark = [pytest.mark.kernel, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")]


@pytest.fixture(params=["nccl", "gloo"])
def transport(request):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the GPUs are old")
    if request.param == "nccl" and "Mock" in torch.cuda.get_device_name():
        pytest.skip("the mock has no NCCL")
    return request.param


def check_first_order(stack, backend):
    for cls in ALGORITHMS:
        test_first_order.check_stack(cls, stack, backend)


def check_multi_task(stack, backend):
    for cls in (fastopt.MetaBalance, fastopt.GradVac, fastopt.UPGrad):
        test_multi_task.check_stack(cls, stack, backend)


@pytest.mark.parametrize("stack", ["ddp", "fsdp", "zero"])
def test_first_order_ranks_equal_one_process(stack, transport, ranks):
    ranks(2, check_first_order, stack, "triton", on_gpus=transport)


@pytest.mark.parametrize("stack", ["ddp", "fsdp"])
def test_multi_task_ranks_equal_one_process(stack, transport, ranks):
    ranks(2, check_multi_task, stack, "triton", on_gpus=transport)


def test_kfac_ranks_equal_one_process(transport, ranks, tmp_path):
    ranks(2, test_kfac.check_equal, tmp_path, "triton", on_gpus=transport)


def test_second_order_ranks_equal_one_process(transport, ranks):
    ranks(2, test_second_order.check_equal, "Cov", "Kron", 2, "triton", on_gpus=transport)
