"""Each private API that `fastopt/compat` relies on. A failure here means that a new version has changed it."""

import ast
import copy
import ctypes
import functools
import itertools
import math
import pickle
import sys
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fastopt
from fastopt.compat import (
    autograd,
    callers,
    ddp,
    dtensor,
    dynamo,
    fsdp,
    grad_scaler,
    guards,
    joins,
    matmul_precision,
    modules,
    tensors,
    threads,
    transformers,
)
from fastopt.compat import hooks as accumulation_hooks
from fastopt.compat import optimizer as hooks
from tests.support import DEVICE, ROOT, assert_close, assert_same, parameters, run_python, train

NAMEDTUPLE_METHODS = {"_fields", "_field_defaults", "_make", "_replace", "_asdict"}


def test_no_private_name_of_another_package_is_used_outside_compat():
    paths = [path for folder in ("fastopt", "kernels", "reference") for path in (ROOT / folder).rglob("*.py")]
    trees = {path: list(ast.walk(ast.parse(path.read_text()))) for path in paths}
    own, found = set(NAMEDTUPLE_METHODS), []
    for node in (node for nodes in trees.values() for node in nodes):
        if isinstance(node, ast.FunctionDef):
            own.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            own.add(getattr(node, "attr", None) or getattr(node, "id", None))
    for path, nodes in trees.items():
        for node in nodes if path.parent.name != "compat" else ():
            names = [node.attr] if isinstance(node, ast.Attribute) else []
            if isinstance(node, ast.ImportFrom) and not node.module.startswith("fastopt"):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr"):
                names = [str(getattr(node.args[1], "value", ""))]
            found += [(path.name, name) for name in set(names) - own if name.startswith("_") and name[1] != "_"]
    assert not found


RENAMED = """
import torch, torch._C._dynamo.guards, torch.utils._foreach_utils, sys
names = {
    torch._C._dynamo.guards: ["TensorGuards"],
    torch.utils._foreach_utils: ["_get_fused_kernels_supported_devices"],
    sys.modules["torch.optim.optimizer"]: ["_global_optimizer_pre_hooks"],
    torch: ["_foreach_add", "_foreach_add_", "_foreach_div", "_foreach_norm", "_foreach_copy_", "_fused_adam_"],
}
hidden = [(module, name, vars(module).pop(name)) for module in names for name in names[module]]
import fastopt
for module, name, value in hidden:  # PyTorch itself needs them
    setattr(module, name, value)

from tests.compat import test_compat
test_compat.test_the_other_operations_on_tensors()
test_compat.check_adamw_notices_a_new_layout_and_runs_hooks()
"""


def check_adamw_notices_a_new_layout_and_runs_hooks():
    results = []
    for cls in (fastopt.AdamW, torch.optim.AdamW):
        params, steps = parameters([(3, 5), (4, 4)]), []
        optimizer = cls(params, lr=0.1)
        optimizer.register_step_post_hook(lambda *_, steps=steps: steps.append(1))
        train(optimizer, params, 3)
        params[1].data = params[1].data.T.contiguous().T
        results.append(train(optimizer, params, 2, 3))
        assert len(steps) == 5
    assert_close(*results)


def test_a_private_name_that_only_saves_time_may_be_renamed():
    run_python("-c", RENAMED)


def test_a_guard_tells_every_form_apart_and_keeps_nothing_alive():
    tensor = torch.ones(2, 2)
    check = functools.partial(guards.passes, guards.guard([tensor, torch.ones(3)]))
    reference = torch.utils.weak.TensorWeakRef(tensor)
    assert check(tensor.clone(), torch.zeros(3))
    others = [tensor.T, tensor.half(), tensor[:1], tensor[None], tensor.to("meta"), tensor.to_sparse(), None]
    others += [nn.Parameter(tensor), torch._neg_view(tensor), torch._efficientzerotensor(2, 2)]
    assert not any(check(other, torch.zeros(3)) for other in others)
    del tensor, others
    assert reference() is None


def test_pytorch_lends_its_threads_to_c_code():
    covered = []

    @ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
    def work(begin, end, _):
        covered.extend(range(begin, end))

    assert threads.PARALLEL_FOR(*map(ctypes.c_int64, (0, 7, 1)), work, None) == 0
    assert sorted(covered) == list(range(7))


def test_a_copy_of_many_tensors_never_mixes_dtypes_in_one_call():
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.append([{tensor.dtype for tensor in each} for each in args[:2]])
            return function(*args, **(kwargs or {}))

    dtypes, calls = [torch.float32, torch.bfloat16, torch.float32, torch.float32], []
    targets = [torch.zeros(2, dtype=dtype, device=DEVICE) for dtype in dtypes]
    sources = [torch.full((2,), value, dtype=dtype, device=DEVICE) for value, dtype in enumerate(dtypes[::-1])]
    with Watching():
        tensors.copy_each(targets, sources)
        tensors.copy_each([], [])
    assert [target.tolist() for target in targets] == [[value] * 2 for value in range(4)]
    assert [list(map(len, call)) for call in calls] == [[1, 1]] * 3


def test_the_other_operations_on_tensors():
    each = [torch.tensor([3.0, -4.0])]
    tensors.add_each_(each, tensors.divide_each(tensors.add_each(each, each), 2))
    assert tensors.norm_of_each(each, math.inf)[0] == 8
    assert tensors.map_tensors(torch.Tensor.tolist, {"a": (each, "b")}) == {"a": ([[6, -8]], "b")}
    assert tensors.is_zero_without_memory(torch._efficientzerotensor(2))
    assert not tensors.is_zero_without_memory(torch.zeros(2))


def test_a_function_stays_out_of_compiled_graphs():
    torch.compiler.reset()
    is_compiling = dynamo.never_compiled(lambda: torch.compiler.is_compiling())
    assert torch.compile(lambda x: (x + 1, torch.compiler.is_compiling(), is_compiling()), backend="eager")(
        torch.ones(1)
    )[1:] == (True, False)


def test_checkpoint_hooks_run_and_are_not_copied():
    optimizer, events = torch.optim.SGD(parameters()), []
    optimizer.register_state_dict_pre_hook(lambda _: events.append("saving"))
    optimizer.register_state_dict_post_hook(lambda _, saved: saved | {"saved": True})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved | {"loading": True})
    optimizer.register_load_state_dict_post_hook(lambda _: events.append("loaded"))
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    hooks.load_with_hooks(optimizer, hooks.save_with_hooks(optimizer, dict), events.append)
    assert events == ["saving", {"saved": True, "loading": True}, "loaded"]
    assert not any("hook" in key or callable(value) for key, value in hooks.attributes_to_copy(optimizer).items())


def check_shard_offsets():
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    rows = distribute_tensor(torch.zeros(5, 4), mesh, [Shard(0)])
    assert tuple(dtensor.shard_offsets(rows)) == (3 * mesh.get_rank(), 0)


def test_a_shard_knows_its_offsets(ranks):
    ranks(2, check_shard_offsets)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")  # in the inner checkpoint's first pass
def test_a_survey_finds_leaves_checkpoints_and_what_those_hide():
    x, outer, inner = (nn.Parameter(torch.ones(2)) for _ in range(3))

    def region(h):
        return checkpoint(lambda k: k * inner, h * outer, use_reentrant=True)

    loss, reports = checkpoint(region, x * 2, use_reentrant=True).sum(), []
    graph = autograd.survey([loss])
    assert list(map(id, graph.leaves)) == [id(x)] and len(graph.checkpoints) == 1
    with autograd.surveying_recomputations(graph.checkpoints, reports.append):
        loss.backward()
    assert [list(map(id, report.leaves)) for report in reports] == [[id(outer)], [id(inner)]]
    assert graph.checkpoints[0].run_function is region


def test_a_survey_finds_the_outputs_of_a_compiled_region():
    torch.compiler.reset()
    outputs = torch.compile(lambda x: (x.sin(), x.cos()), backend="aot_eager")(nn.Parameter(torch.ones(2)))
    assert [output for _, output in autograd.survey([outputs[1]]).compiled_outputs] == [1]


def test_stacks_and_products_are_recognised():
    x, scale = nn.Parameter(torch.ones(())), torch.tensor(2.0)
    square = x * x
    stack = torch.stack([square, torch.ones(())])
    first, constant = map(joins.element_behind, ((stack / 2 + 1).double().view(2)[-2].exp(), stack.unbind()[1]))
    assert (first.whole.node, first.place, first.origin.node, first.shape) == (stack.grad_fn, 0, square.grad_fn, ())
    assert (constant.place, constant.origin, joins.element_behind(square)) == (1, None, None)
    joined = torch.cat([stack, stack])
    assert [join for _, join in joins.joins_behind(joined.split(2)[0].sum())] == [joined.grad_fn, stack.grad_fn]
    assert not list(joins.joins_behind((joined[None] @ torch.ones(4, 2))[0, 0]))
    assert autograd.is_product_with(square * scale, scale) and not autograd.is_product_with(square, scale)


def test_autograds_state_is_seen():
    x, seen = nn.Parameter(torch.ones(())), []
    x.register_hook(lambda _: seen.append(autograd.current_backward_pass()))
    for _ in range(2):
        (x * 2).backward()
    assert autograd.current_backward_pass() is None and len(set(seen) - {None}) == 2
    assert torch.func.vmap(lambda row: row * autograd.is_transforming())(torch.ones(1)) == 1
    with torch.autograd.forward_ad.dual_level():
        assert autograd.is_transforming()
    assert not autograd.is_transforming()


def test_a_pass_tells_what_becomes_of_a_gradient():
    weight, other, seen = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(())), []
    loss = weight * other
    loss.register_hook(lambda _: seen.append(autograd.fate_of_gradient(weight)))
    loss.backward(retain_graph=True)
    for inputs in ([weight], [other]):
        loss.backward(inputs=inputs, retain_graph=True)
        torch.autograd.grad(loss, inputs, retain_graph=True)
    assert seen == ["accumulated", "accumulated", "returned", "not needed", "not needed"]


def test_a_pass_runs_until_it_ends_or_fails():
    leaf, passes = nn.Parameter(torch.ones(())), []
    leaf.register_hook(
        lambda grad: passes.append(autograd.Pass()) or grad * (passes[-1].is_running / (2 - len(passes)))
    )
    leaf.backward()
    with pytest.raises(ZeroDivisionError):
        leaf.backward()
    assert leaf.grad == 1 and [each.is_running for each in passes] == [False, False]


def test_a_reentrant_checkpoints_first_pass_is_told_from_evaluation():
    seen = []
    checkpoint(lambda x: x + (seen.append(autograd.is_inside_a_function()) or 1), parameters()[0], use_reentrant=True)
    for context in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with context():
            seen.append(autograd.is_inside_a_function())
    assert seen == [True, False, False, False]


def test_hooks_that_follow_accumulation_can_be_suspended_and_run():
    leaf, seen = nn.Parameter(torch.ones(())), []
    leaf.register_post_accumulate_grad_hook(lambda own: seen.append(own.grad.item()))
    resume = accumulation_hooks.suspend(leaf)
    leaf.backward()
    resume()
    leaf.backward()
    accumulation_hooks.run([leaf, torch.ones(())])
    assert seen == [2, 2]


def test_a_hidden_hook_runs_and_is_not_copied():
    class Double(modules.HiddenHook):
        def __call__(self, module, args, output):
            return 2 * output

    module, x = nn.Identity(), torch.ones(())
    remove = modules.add_hidden_hook(module, Double())
    assert [each(x) for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module)))] == [2, 1, 1]
    remove()
    assert module(x) == 1 and not vars(module._forward_hooks)


def test_a_step_is_finished_after_its_hooks_which_run_once():
    events = []

    class Finishing(torch.optim.SGD):
        @hooks.then(lambda _: events.append("finished"))
        def step(self):
            events.append("step")

    optimizer = Finishing(parameters())
    optimizer.register_step_post_hook(lambda *_: events.append("hook"))
    optimizer.step()
    assert events == ["step", "hook", "finished"]


TF32_SETTINGS = {
    "old high": lambda: torch.set_float32_matmul_precision("high"),
    "old medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allowed": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "forbidden": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False),
    "new for all": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    "new for cuda": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "new for mkldnn": lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
}
PRODUCTS = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)


def tf32_readings():
    """PyTorch raises at the old getters where the old and the new settings disagree."""
    found = [each.fp32_precision for each in PRODUCTS]
    for read in (torch.get_float32_matmul_precision, lambda: torch.backends.cuda.matmul.allow_tf32):
        try:
            found.append(read())
        except RuntimeError:
            found.append("raises")
    return found


@pytest.fixture
def default_tf32_settings():
    yield
    torch.set_float32_matmul_precision("highest")
    for each in (*PRODUCTS, torch.backends):
        each.fp32_precision = "none"


@pytest.mark.usefixtures("default_tf32_settings")
@pytest.mark.parametrize(("first", "second"), list(itertools.product(TF32_SETTINGS, repeat=2)))
def test_full_precision_turns_tf32_off_and_leaves_every_setting_as_it_was(first, second):
    TF32_SETTINGS[first](), TF32_SETTINGS[second]()
    before = tf32_readings()
    with matmul_precision.full_precision(DEVICE):
        assert tf32_readings()[2:] == ["highest", False] and {"ieee", "none"}.issuperset(tf32_readings()[:2])
    assert tf32_readings() == before


@pytest.mark.usefixtures("default_tf32_settings")
def test_full_precision_lasts_until_its_last_user_leaves():
    """Two GPUs' backward passes have a thread each, and need not leave in the order in which they came."""
    torch.backends.fp32_precision = "tf32"
    first, second = matmul_precision.full_precision(), matmul_precision.full_precision()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert tf32_readings()[0] == "ieee"
    second.__exit__(None, None, None)
    assert tf32_readings()[0] == "tf32"
    torch.backends.fp32_precision = "ieee"
    assert tf32_readings()[0] == "ieee"


def test_memory_that_another_tensor_or_library_has_is_told_from_a_tensors_own():
    own, shared = torch.ones(2, 2).T.data, torch.ones(4)
    assert not tensors.is_held_elsewhere(own) and not tensors.is_held_elsewhere(own.to_sparse())
    assert tensors.is_held_elsewhere(shared[1:].data)
    assert tensors.is_held_elsewhere(torch.frombuffer(bytearray(4), dtype=torch.float32))


def test_gpt2s_linear_layer_is_found():
    block = pytest.importorskip("transformers.models.gpt2.modeling_gpt2")
    assert transformers.conv1d() is block.Conv1D


def test_a_version_counts_writes_through_views_and_not_through_data():
    before = tensors.version_of(tensor := torch.zeros(2))
    tensor.detach()[:1].copy_(torch.ones(1))
    tensor.data.zero_()
    assert tensors.version_of(tensor) == before + 1


def test_a_scalers_scale_and_records():
    scaler, optimizer = torch.amp.GradScaler("cpu", init_scale=8.0), torch.optim.SGD([x := nn.Parameter(torch.ones(1))])
    assert grad_scaler.scale_of(scaler) is None and scaler.state_dict().keys() == grad_scaler.STATE.keys()
    assert grad_scaler.scale_for(scaler, [torch.ones(1, device="meta"), x]) == grad_scaler.scale_of(scaler) == 8
    wrapper, x.grad = types.SimpleNamespace(param_groups=optimizer.param_groups), torch.tensor([8.0])
    scaler.unscale_(wrapper)
    grad_scaler.hand_over(scaler, wrapper, optimizer)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.unscale_(optimizer)
    grad_scaler.undo_unscale(scaler, optimizer, [x.grad])
    grad_scaler.update(scaler, optimizer, overflow=torch.tensor(True))
    assert (x.grad, scaler.get_scale()) == (8, 4)


def test_a_scaler_leaves_scaling_to_an_optimizer_that_asks():
    scaler, optimizer = torch.amp.GradScaler("cpu", init_scale=8.0), torch.optim.SGD([x := nn.Parameter(torch.ones(1))])
    grad_scaler.leave_scaling_to(optimizer, True)
    optimizer.step = lambda: grad_scaler.scale_and_overflow(optimizer)
    scaler.scale(x.sum()).backward()
    assert scaler.step(optimizer) == (8, 0)


@pytest.mark.parametrize("route", ["at a later step", "through a wrapper"])
def test_a_scaler_that_steps_a_second_order_optimizer_is_noticed(route):
    model, scaler = nn.Linear(2, 2), torch.amp.GradScaler("cpu")
    stepped = optimizer = fastopt.SecondOrderOptimizer(model, "Cov", {"Linear": "Diag"}, {})
    scaler.scale(model(torch.ones(3, 2)).mean()).backward()
    if route == "at a later step":
        optimizer.step()
    else:
        stepped = types.SimpleNamespace(param_groups=optimizer.param_groups, step=optimizer.step)
    with pytest.raises(RuntimeError, match="Pass scaler="):
        scaler.step(stepped)


def test_no_warm_step_walks_the_stack(monkeypatch):
    model = nn.Linear(2, 2)
    params = list(model.parameters())
    first_order, second_order = fastopt.Lamb(params), fastopt.SecondOrderOptimizer(model, "Cov", {}, {"damping": 1.0})
    method = fastopt.GradVac(first_order, 2)
    for _ in range(2):
        before = model.weight.detach().clone()
        method.step(lambda: method.backward(model(torch.ones(3, 2)).mean(0)))
        second_order.step(lambda: model(torch.ones(3, 2)).mean().backward())
        monkeypatch.setattr(callers, "calling_object", None)
    assert not torch.equal(model.weight, before)


def test_accelerate_is_noticed_as_it_prepares_an_optimizer():
    accelerate, seen = pytest.importorskip("accelerate"), []
    optimizer = torch.optim.SGD(parameters())
    optimizer.register_state_dict_pre_hook(lambda _: seen.append(callers.is_being_prepared()))
    accelerate.Accelerator().prepare_optimizer(optimizer).state_dict()
    assert seen == [True, False]


def test_timms_registry_takes_a_class():
    timm = pytest.importorskip("timm.optim")
    fastopt.register_with_timm()
    ours, direct = parameters(), parameters()
    optimizer = timm.create_optimizer_v2(ours, "fastadamw", lr=0.1, eps=0.5)
    assert_same(train(optimizer, ours, 1), train(fastopt.AdamW(direct, lr=0.1, eps=0.5, weight_decay=0), direct, 1))


def check_ddp():
    from torch.distributed._composable import replicate

    model, seen = nn.Linear(2, 2), []
    model.register_forward_hook(lambda *_: seen.append(ddp.running()))
    wrapper = nn.parallel.DistributedDataParallel(model)
    with wrapper.no_sync():
        wrapper(torch.ones(2))
    assert not ddp.will_reduce_gradients(wrapper)
    wrapper(torch.ones(2)).sum().backward()
    model(torch.ones(2))
    assert ddp.will_reduce_gradients(wrapper) and seen == [wrapper, wrapper, None]
    assert not ddp.reducing_in_python(model.parameters())

    composed = replicate(nn.Sequential(nn.Linear(2, 2)))
    composed(torch.ones(2))
    assert [each.process_group.size() for each in ddp.composed(composed)] == [2] and not ddp.composed(model)
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        wrapper = nn.parallel.DistributedDataParallel(nn.Linear(2, 2, bias=False))
    assert ddp.reducing_in_python(wrapper.parameters()) == [wrapper]


def check_fsdp_and_zero():
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.optim import ZeroRedundancyOptimizer

    from tests.stacks.support import sharded

    model = sharded(nn.Linear(2, 2), [])
    assert fsdp.is_fully_sharded(model) and not fsdp.defers_gradient_sync(model)
    assert fsdp.modules_holding([model.bias]) == [model] and not fsdp.modules_holding([torch.ones(1)])
    assert list(map(id, fsdp.all_parameters())) == list(map(id, [model.weight, model.bias]))
    model(torch.ones(1, 2)).sum().backward()
    assert list(map(id, fsdp.all_parameters())) == list(map(id, [model.bias, model.weight]))
    model.set_requires_gradient_sync(False)
    assert fsdp.defers_gradient_sync(model) and not fsdp.is_fully_sharded(nn.Tanh())
    for original in (False, True):
        flat = FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"), use_orig_params=original)
        assert all(map(fsdp.is_flattened, flat.parameters())) and not fsdp.is_flattened(model.weight)

    def build(params, **options):
        groups.append(callers.zero_group())
        return torch.optim.SGD(params, **options)

    groups = []
    ZeroRedundancyOptimizer(nn.Linear(2, 2).parameters(), build, lr=0.1)
    assert groups == [dist.group.WORLD] and callers.zero_group() is None


@pytest.mark.parametrize("check", [check_ddp, check_fsdp_and_zero])
def test_the_distributed_wrappers(check, ranks):
    ranks(2, check)


@pytest.mark.parametrize("cls", [fastopt.AdamW, fastopt.RangerLars])
def test_each_kind_of_step_hook_and_the_profiler_see_a_step_once(cls):
    optimizer, calls = cls([torch.nn.Parameter(torch.ones(2))]), []
    module = sys.modules["torch.optim.optimizer"]
    registers = [module.register_optimizer_step_pre_hook, module.register_optimizer_step_post_hook]
    for register in (*registers, optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
        with register(lambda *_: calls.append(None)):
            optimizer.step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert len(calls) == 4
    assert [event.name for event in profile.events()].count(f"Optimizer.step#{cls.__name__}.step") == 1
    assert not any("record_function" in name for name in operations_of(optimizer.step))


def operations_of(call):
    names = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            names.append(str(function))
            return function(*args, **(kwargs or {}))

    with Recording():
        call()
    return names


def test_persistent_buffers_are_those_of_a_checkpoint():
    model = nn.Sequential(nn.BatchNorm1d(2, affine=False))
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    assert [f"0.{name}" for _, name, _ in modules.persistent_buffers(model.modules())] == list(model.state_dict())


@pytest.mark.usefixtures("trainer_on_one_gpu")
def test_trainers_clipping_callbacks_and_loading(tmp_path):
    from fastopt.compat import trainer as internals
    from tests.trainer.support import History, llama, logged, trained, trainer_for

    def moved(max_grad_norm):
        trainer = trainer_for(llama(), tmp_path, optim="sgd", max_grad_norm=max_grad_norm, max_steps=1, logging_steps=1)
        internals.leave_gradients_alone(trainer)
        weights = trained(trainer)
        assert not logged(trainer, "grad_norm") and not internals.has_flat_buffers(trainer)
        assert type(internals.unwrapped_optimizer(trainer)) is torch.optim.SGD
        return weights

    torch.testing.assert_close(moved(1e-6), moved(0), rtol=0, atol=0)
    trained(trainer := trainer_for(llama(), tmp_path, max_steps=2, save_strategy="steps", save_steps=1))
    internals.load_optimizer(trainer, str(tmp_path / "checkpoint-1"))
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {1}
    internals.add_first_callback(trainer, first := History())
    assert trainer.pop_callback(object) is first
