"""Trainer on two ranks. accelerate shards only on GPUs, so `tests/stacks/test_gpus.py` runs the checks of FSDP2."""

import os

import torch
import torch.distributed as dist

from tests.stacks.support import assert_same_on_all_ranks
from tests.support import DEVICE, assert_close, assert_same
from tests.trainer.support import attached, llama, logged, trained, trainer_for


def check_trainer(folder, is_sharded):
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    stack = {"use_cpu": DEVICE.type == "cpu", "ddp_backend": "gloo", "adam_epsilon": 1e-4, "logging_steps": 1}
    stack |= {"fsdp": True, "fsdp_config": {"version": 2}} if is_sharded else {}

    expected = trained(theirs := trainer_for(llama(), folder, **stack, optim="adamw_torch", max_steps=2))
    assert_close(trained(ours := attached(trainer_for(llama(), folder, **stack, max_steps=2))), expected, 2e-6)
    assert_close(logged(ours, "grad_norm"), logged(theirs, "grad_norm"), 1e-4)
    assert hasattr(ours.model.lm_head.weight, "full_tensor") == is_sharded and ours.args.world_size == 2

    def averaged(optimizer):
        every_step = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
        trainer = trainer_for(llama(torch.bfloat16), folder / optimizer, **stack, **every_step, max_steps=2)
        return attached(trainer, optimizer, ema_decay=0.5, moments="8bit")

    for optimizer in ("AdamW", "Muon") if is_sharded else ("AdamW", "KFAC"):
        result = trained(averaged(optimizer))
        assert_same_on_all_ranks(result)
        assert_same(trained(averaged(optimizer), folder / optimizer / "checkpoint-1"), result)


def test_under_ddp_it_equals_trainers_own_optimizer_and_resumes(ranks, tmp_path):
    ranks(2, check_trainer, tmp_path, False)
