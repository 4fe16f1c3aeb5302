"""No result may depend on finding an object in the heap, which `gc.freeze()` hides."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import fastopt
from tests.multi_task.support import build
from tests.stacks.support import assert_same_on_all_ranks, joined, own, sharded, whole
from tests.support import assert_close, each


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
    gc.freeze()
    with pytest.raises(RuntimeError, match="model="):
        merged(method_for(cls, model), model)
    gc.get_objects = None
    assert_close(merged(method_for(cls, model, model=model), model), expected)


@each([fastopt.MetaBalance, fastopt.GradVacAMP])
@pytest.mark.parametrize("call", CALLS)
def test_after_a_freeze_the_search_refuses_and_a_named_model_needs_none(cls, call, ranks):
    ranks(2, check_a_named_model, cls, call)


def check_an_earlier_freeze():
    gc.freeze()
    single = TwoHeads()
    expected = merged(method_for(fastopt.GradVac, single, process_group=False), single, whole)
    for model in map(TwoHeads, CALLS):
        model.never_called = nn.LazyLinear(2)
        assert_close(merged(method_for(fastopt.GradVac, model), model)[:-2], expected)


def test_a_freeze_from_before_the_model_hides_nothing(ranks):
    ranks(2, check_an_earlier_freeze)


def check_refusals_after_a_freeze():
    for message, wrap in {
        "static_graph": lambda: DistributedDataParallel(TwoHeads(), static_graph=True),
        "no_sync": lambda: DistributedDataParallel(TwoHeads("reentrant")),
        "set_requires_gradient_sync": lambda: sharded(TwoHeads(), []),
    }.items():
        model = wrap()
        if message.startswith("set"):
            model.set_requires_gradient_sync(False)
        gc.freeze()
        with pytest.raises(RuntimeError, match=message):
            merged(fastopt.MetaBalance(model.parameters(), model=model), model)


def test_a_named_models_wrapper_is_checked(ranks):
    ranks(2, check_refusals_after_a_freeze)


def check_later_changes(call, named):
    """The ranks reach different new heads of equal shapes and values, which only the model tells apart."""
    model = TwoHeads(call)
    method = method_for(fastopt.PCGrad, model, model=model if named else None)
    merged(method, model)
    model.spares = nn.ModuleList(nn.Linear(4, 1, bias=False) for _ in range(2))
    for spare in model.spares:
        nn.init.ones_(spare.weight)
    x = model.trunk(joined(0))
    method.backward([x.mean(), CALLS[call](model.spares[dist.get_rank()], x).sum() * (1 + dist.get_rank())])
    method.merge()
    assert_close([spare.weight.grad[0] for spare in model.spares], [x.sum(0) / 2, x.sum(0)], 1e-5)
    if not named:
        wrapped = DistributedDataParallel(model, static_graph=True)
        with pytest.raises(RuntimeError, match="static_graph"):
            merged(method, wrapped)


@pytest.mark.parametrize("call", ["plain", "reentrant"])
@pytest.mark.parametrize("named", [False, True])
def test_heads_and_wrappers_that_come_later_are_noticed(call, named, ranks):
    ranks(2, check_later_changes, call, named)


def check_a_dropped_wrapper():
    model = TwoHeads()
    wrapped, method = DistributedDataParallel(model, static_graph=True), method_for(fastopt.GradVac, model)
    with pytest.raises(RuntimeError, match="static_graph"):
        merged(method, wrapped)
    wrapped = weakref.ref(wrapped)
    gc.collect()
    assert wrapped() is None
    assert_same_on_all_ranks(merged(method, model))


def test_a_dropped_wrapper_is_let_go(ranks):
    ranks(2, check_a_dropped_wrapper)


def test_another_models_gradients_are_never_touched():
    model, other, seen = TwoHeads("reentrant"), nn.Linear(2, 2), []
    other.weight.grad = grad = torch.ones(2, 2)
    model.trunk.weight.register_hook(lambda _: seen.append(other.weight.grad is grad))
    merged(method_for(fastopt.GradVac, model), model, torch.Tensor.cpu)
    assert seen == [True, True]


def test_model_must_be_a_module():
    with pytest.raises(TypeError, match=r"takes an nn\.Module"):
        fastopt.MetaBalance(TwoHeads().parameters(), model=[TwoHeads()])


def check_second_order(how):
    from torch.distributed._composable import replicate

    model = TwoHeads()
    with torch._dynamo.config.patch(optimize_ddp="python_reducer" if how == "python reducer" else True):
        wrapped = replicate(model) if how == "replicate" else DistributedDataParallel(model)
    optimizer = fastopt.SecondOrderOptimizer(wrapped if how == "outside" else model, "Cov", {}, {"damping": 0.1})
    before = model.trunk.weight.detach().clone()
    gc.freeze()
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
def test_second_order_under_ddp_is_refused_after_a_freeze(how, ranks):
    ranks(2, check_second_order, how)
