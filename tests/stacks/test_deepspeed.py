"""The real DeepSpeed, on CPUs. Its ZeRO steps flat float32 partitions in place of the parameters."""

import importlib.util
import os

import pytest
import torch
import torch.distributed as dist

import fastopt
from tests.stacks.support import fit, joined, loss_of, network, own, weights, whole
from tests.support import assert_close, assert_same

pytestmark = pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs DeepSpeed")
OPTIONS = {"lr": 0.05, "weight_decay": 0.1}


def groups_of(model):
    matrices, biases = ([param for param in model.parameters() if param.dim() == dim] for dim in (2, 1))
    return [{"params": matrices}, {"params": biases, "weight_decay": 0.0}]


def engine_for(make, stage):
    os.environ |= {"DS_ACCELERATOR": "cpu", "LOCAL_RANK": str(dist.get_rank())}
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which it would compile
    config = {
        "train_micro_batch_size_per_gpu": 6,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
    }
    model = network()
    return deepspeed.initialize(model=model, optimizer=make(model), config=config)[0]


def train(engine, steps):
    import deepspeed

    for step in steps:
        engine.backward(loss_of(engine, own(joined(step))))
        engine.step()
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        return weights(engine.module)


def check_stage(stage, folder):
    for name in ("AdamW", "RAdam"):
        cls = getattr(fastopt, name)
        engine, resumed = (engine_for(lambda model, cls=cls: cls(groups_of(model), **OPTIONS), stage) for _ in range(2))
        train(engine, range(3))
        engine.save_checkpoint(folder)
        resumed.load_checkpoint(folder)
        result, single = train(engine, range(3, 8)), network()
        assert_same(train(resumed, range(3, 8)), result)
        plain = getattr(torch.optim, name)(groups_of(single), **OPTIONS)
        assert_close(result, fit(single, plain, range(8), whole), 2e-6)

    for make in (lambda m: fastopt.Lamb(groups_of(m)), lambda m: fastopt.RangerLars(m.parameters()), fastopt.KFAC):
        with pytest.raises(RuntimeError, match="replaced by flat buffers"):
            train(engine_for(make, stage), range(1))
    with pytest.raises(RuntimeError, match="replaced by flat buffers"):
        engine = engine_for(lambda m: fastopt.UPGrad(fastopt.AdamW(m.parameters()), 2), stage)
        engine.client_optimizer.backward([loss_of(engine, joined(0))] * 2)
    for options in ({"max_grad_norm": 1.0, "clip_group": dist.group.WORLD}, {"ema_decay": 0.9}):
        with pytest.raises(RuntimeError, match="one flat buffer at a time"):
            train(engine_for(lambda model, options=options: fastopt.AdamW(groups_of(model), **options), stage), [0])
    with pytest.warns(UserWarning, match="only 0%"):
        train(engine_for(lambda m: fastopt.AdamW(groups_of(m), moments="8bit", compensate="stochastic"), stage), [0, 1])


def check_stages(folder):
    for stage in (1, 2, 3):
        check_stage(stage, folder / str(stage))


def test_adamw_and_radam_train_and_resume_under_zero_and_the_others_are_refused(ranks, tmp_path):
    ranks(2, check_stages, tmp_path)
