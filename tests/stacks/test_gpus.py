"""The cases of this folder with a GPU for each rank. On a mock there is no NCCL, and only gloo runs.

As "cuda:gloo" it serves only tensors on a GPU, as NCCL does.
"""

import gc
import itertools
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fastopt
from fastopt.core import backends
from tests.stacks import (
    test_first_order,
    test_kfac,
    test_multi_task,
    test_muon,
    test_second_order,
    test_whole_checkpoints,
    test_whole_step,
)
from tests.support import ALGORITHMS, IS_UNSUPPORTED_GPU, ROOT, assert_close, randn

pytestmark = [pytest.mark.kernel, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")]


@pytest.fixture(params=["nccl", "cuda:gloo"])
def transport(request):
    if IS_UNSUPPORTED_GPU:
        pytest.skip("the GPUs are old, or not NVIDIA's")
    if request.param == "nccl" and "Mock" in torch.cuda.get_device_name():
        pytest.skip("the mock has no NCCL")
    return request.param


# A rank takes long to start on a GPU, so each test has several stacks.


def check_the_manuals_offloading():
    page = (ROOT / "docs" / "training-stacks.md").read_text()
    (recipe,) = [code for code in re.findall(r"```py\n(.*?)```", page, re.DOTALL) if "CPUOffloadPolicy" in code]

    def blocks():
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))).bfloat16()
        model.layers = list(model)
        return model

    before, names = torch.cuda.memory_allocated(), {"model": blocks()}
    exec(recipe, names)
    model, optimizer, single = names["model"], names["optimizer"], blocks().cuda()
    options = {"lr": optimizer.defaults["lr"], "max_grad_norm": optimizer.max_grad_norm, "moments": optimizer.moments}
    reference, single_bytes = fastopt.AdamW(single.parameters(), **options), sum(p.nbytes for p in single.parameters())
    for step in range(2):
        rows = randn(4, 256, seed=step, dtype=torch.bfloat16)
        for each_model, each_optimizer in ((model, optimizer), (single, reference)):
            each_optimizer.zero_grad()
            (100 * each_model(rows)).square().mean().backward()
            each_optimizer.step()
    assert {batch.backend for batch in optimizer._planner.plan.batches} == {backends.COMPILED}
    assert_close(optimizer.grad_norm.cuda(), reference.grad_norm, 1e-3)
    for shard, param in zip(model.parameters(), single.parameters()):
        assert (shard.to_local() != param.cpu().chunk(2)[dist.get_rank()]).float().mean() < 0.01

    del single, reference, each_model, each_optimizer, param
    gc.collect()
    assert torch.cuda.memory_allocated() - before < single_bytes / 100


def check_first_order(backend):
    for stack, cls in itertools.product(("ddp", "fsdp", "zero"), ALGORITHMS):
        test_first_order.check_stack(cls, stack, backend)
    test_whole_step.check_stack(fastopt.AdamW, "fsdp", backend)
    test_muon.check_rows(backend)
    test_muon.check_offloaded_shards()
    check_the_manuals_offloading()
    test_whole_checkpoints.check_fsdp2([(fastopt.AdamW, {})])
    test_whole_checkpoints.check_ddp()
    test_whole_checkpoints.check_remainders_under_ddp()


def check_multi_task(backend):
    for stack, cls in itertools.product(("ddp", "fsdp"), (fastopt.MetaBalance, fastopt.GradVac, fastopt.UPGrad)):
        test_multi_task.check_stack(cls, stack, backend)


def check_curvature(folder, backend):
    test_kfac.check_equal(folder, backend)
    test_second_order.check_equal("Cov", "Kron", 2, backend)


def test_first_order_ranks_equal_one_process(transport, ranks):
    ranks(2, check_first_order, "triton", on_gpus=transport)


def test_multi_task_ranks_equal_one_process(transport, ranks):
    ranks(2, check_multi_task, "triton", on_gpus=transport)


def test_both_second_order_classes_ranks_equal_one_process(transport, ranks, tmp_path):
    ranks(2, check_curvature, tmp_path, "triton", on_gpus=transport)


def test_trainer_under_fsdp2_equals_its_own_optimizer_and_resumes(transport, ranks, tmp_path):
    from tests.trainer.test_ranks import check_trainer

    ranks(2, check_trainer, tmp_path, True, on_gpus=transport)
