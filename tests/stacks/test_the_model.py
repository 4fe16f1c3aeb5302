"""What `model=` tells on several ranks, and the ranks that are refused."""

import copy
import gc
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import fastopt
from tests import every_class
from tests.multi_task.support import build
from tests.stacks.support import joined, own, sharded, whole
from tests.support import assert_close, assert_same, clones, each


class Opaque(torch.autograd.Function):
    """A reentrant checkpoint that keeps its function under a name of its own."""

    @staticmethod
    def forward(ctx, module, x):
        ctx.module, ctx.x = module, x.detach().requires_grad_()
        return module(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.module(ctx.x).backward(grad)
        grad, ctx.x.grad = ctx.x.grad, None
        return None, grad


class OpaqueCheckpoint(Opaque):
    pass


CALLS = {
    "plain": lambda head, x: head(x),
    "reentrant": lambda head, x: checkpoint(head, x, use_reentrant=True),
    "opaque": OpaqueCheckpoint.apply,
    "unnamed": Opaque.apply,
    "nested": lambda head, x: OpaqueCheckpoint.apply(
        partial(checkpoint, partial(Opaque.apply, head), use_reentrant=True), x
    ),
}


class TwoHeads(nn.Module):
    def __init__(self, call="plain"):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.heads, self.call = nn.Linear(4, 4), nn.ModuleList(nn.Linear(4, 1) for _ in range(2)), call

    def forward(self, rows):
        x = self.trunk(rows).tanh()
        return [CALLS[self.call](head, x).square().mean() for head in self.heads]


def merged(method, model, part=own):
    model.zero_grad()
    method.backward(model(part(joined(0))))
    method.merge()
    return [param.grad for param in model.parameters()]


def method_for(cls, net, **options):
    return build(cls, list(net.trunk.parameters()), 2, **options)


def check_a_named_model(cls, call):
    single, model = TwoHeads(), TwoHeads(call)
    expected = merged(method_for(cls, single, process_group=False), single, whole)
    gc.get_objects = None
    with pytest.raises(RuntimeError, match=r"needs model=.*process_group=False"):
        merged(method_for(cls, model), model)
    model.never_called = nn.LazyLinear(2)
    assert_close(merged(method_for(cls, model, model=model), model)[:-2], expected)


@each([fastopt.MetaBalance, fastopt.GradVacAMP])
@pytest.mark.parametrize("call", CALLS)
def test_several_ranks_need_the_model_and_then_average_what_any_function_hides(cls, call, ranks):
    ranks(2, check_a_named_model, cls, call)


def check_wrappers():
    for message, call, options in (("static_graph", "plain", {"static_graph": True}), ("no_sync", "reentrant", {})):
        method = fastopt.MetaBalance((inner := TwoHeads(call)).parameters(), model=inner)
        with pytest.raises(RuntimeError, match=message):
            merged(method, DistributedDataParallel(inner, **options))
        assert not copy.deepcopy(inner)._forward_hooks
        del method
        gc.collect()
        assert not inner._forward_hooks


def test_a_wrapper_that_comes_later_is_heard_and_the_hook_for_that_goes_with_the_optimizer(ranks):
    ranks(2, check_wrappers)


def check_fsdp_without_a_model():
    single, model = TwoHeads(), sharded(TwoHeads(), [])
    expected = merged(method_for(fastopt.GradVac, single, process_group=False), single, whole)
    found = merged(method_for(fastopt.GradVac, model, process_group=False), model)
    assert_close([grad.full_tensor() for grad in found], expected)


def test_fsdp2_is_known_from_its_own_list_where_no_model_is_needed(ranks):
    ranks(2, check_fsdp_without_a_model)


def check_later_changes(call):
    """The ranks reach different new heads of equal shapes and values, which only the model tells apart."""
    model = TwoHeads(call)
    method = method_for(fastopt.PCGrad, model, model=model)
    merged(method, model)
    model.spares = nn.ModuleList(nn.Linear(4, 1, bias=False) for _ in range(2))
    for spare in model.spares:
        nn.init.ones_(spare.weight)
    x = model.trunk(joined(0))
    method.backward([x.mean(), CALLS[call](model.spares[dist.get_rank()], x).sum() * (1 + dist.get_rank())])
    method.merge()
    assert_close([spare.weight.grad[0] for spare in model.spares], [x.sum(0) / 2, x.sum(0)], 1e-5)


@pytest.mark.parametrize("call", ["plain", "reentrant"])
def test_heads_that_come_later_are_averaged(call, ranks):
    ranks(2, check_later_changes, call)


def check_groups_that_come_later():
    model = TwoHeads()
    method = method_for(fastopt.PCGrad, model, model=model)
    merged(method, model)
    a, b = model.weights = nn.ParameterList(torch.zeros(()) for _ in range(2))
    method.add_param_group({"params": [a, b] if dist.get_rank() else [b, a]})
    method.backward([a + 10 * b, None])
    method.merge()
    assert (a.grad, b.grad) == (1, 10)


def test_equal_parameters_that_are_added_in_different_orders_keep_their_gradients(ranks):
    ranks(2, check_groups_that_come_later)


def check_a_loose_parameter():
    model, loose = TwoHeads(), nn.Parameter(torch.zeros(()))
    method = method_for(fastopt.PCGrad, model, model=model)
    first, second = model(own(joined(0)))
    method.backward([first + 4 * loose if dist.get_rank() else first, second])
    with pytest.raises(RuntimeError, match="neither the optimizer nor its model="):
        method.merge()
    model.loose = loose
    method.merge()
    assert loose.grad == 2


def test_all_ranks_refuse_a_parameter_that_one_reaches_outside_the_model_and_nothing_is_lost(ranks):
    ranks(2, check_a_loose_parameter)


def check_an_ensemble():
    classes = (fastopt.PCGrad, fastopt.MetaBalance, fastopt.KFAC, fastopt.Muon, fastopt.DistributedSecondOrderOptimizer)
    for cls in classes:
        model = every_class.tiny_model()
        model[2].weight.data[1, 3] += dist.get_rank() * 1e-6
        before = clones(model.parameters())
        optimizer = every_class.build(cls, model, process_group=dist.group.WORLD)
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"process_group=False|each need a SecondOrderOptimizer"):
                every_class.fit(optimizer, model, [0])
        assert_same(clones(model.parameters()), before)
        if cls is not fastopt.DistributedSecondOrderOptimizer:
            every_class.fit(every_class.build(cls, model, process_group=False), model, range(1 + dist.get_rank()))


def test_ranks_with_weights_of_their_own_are_refused_with_advice_that_works(ranks):
    ranks(2, check_an_ensemble)


def check_order_by_the_model():
    """DTensors of one shape, which neither FSDP2 nor a name tells apart."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh, single = init_device_mesh("cpu", (2,)), nn.ParameterList(scale * joined(scale) for scale in (1, 9))
    model = nn.ParameterList(distribute_tensor(param.detach().clone(), mesh, [Shard(0)]) for param in single)
    for holder, order in ((single, 1), (model, -1 if dist.get_rank() else 1)):
        for param in holder:
            param.grad = param.detach().sin()
        fastopt.Lamb(list(holder)[::order], lr=0.1, model=holder).step()
    assert_close([param.full_tensor() for param in model], list(single))


def test_the_model_gives_the_order_of_shards(ranks):
    ranks(2, check_order_by_the_model)


def test_another_models_gradients_are_never_touched():
    model, other, seen = TwoHeads("reentrant"), nn.Linear(2, 2), []
    other.weight.grad = grad = torch.ones(2, 2)
    model.trunk.weight.register_hook(lambda _: seen.append(other.weight.grad is grad))
    merged(method_for(fastopt.GradVac, model), model, torch.Tensor.cpu)
    assert seen == [True, True]


def check_second_order(how):
    from torch.distributed._composable import replicate

    model = TwoHeads()
    with torch._dynamo.config.patch(optimize_ddp="python_reducer" if how == "python reducer" else True):
        wrapped = replicate(model) if how == "replicate" else DistributedDataParallel(model)
    optimizer = fastopt.SecondOrderOptimizer(wrapped if how == "outside" else model, "Cov", {}, {"damping": 0.1})
    before = model.trunk.weight.detach().clone()
    if how == "layers outside its forward":
        model.forward = torch.clone
        model.trunk(wrapped(own(joined(0)))).sum().backward()
    else:
        sum(wrapped(own(joined(0)))).backward()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="Use DistributedSecondOrderOptimizer"):
            optimizer.step()
    assert torch.equal(model.trunk.weight, before)


@pytest.mark.parametrize("how", ["outside", "inside", "replicate", "python reducer", "layers outside its forward"])
def test_second_order_under_ddp_is_refused(how, ranks):
    ranks(2, check_second_order, how)
