"""What is timed: workloads, each a set of contenders that take turns on the same tensors."""

import functools
import importlib
import itertools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

import fastopt
from bench import models
from fastopt.first_order import registry

KERNELS, REFERENCE, YARDSTICK = "fastopt kernels", "fastopt reference", "torch.optim fused"
REPLAYED = ", graph replay"
ALGORITHMS = {"LAMB" if cls is fastopt.Lamb else cls.__name__: cls for cls in registry.by_algorithm().values()}
BYTES_PER_ELEMENT = {  # at float32 and at bf16 with its remainder; RangerLars's is the mean of five steps
    "AdamW": (28, 26),
    "LAMB": (44, 40),
    "RAdam": (28, 26),
    "RangerLars": (41.6, 39.6),
}
SMALLER = {  # each format's options, and its bytes moved for a bf16 element
    "8-bit": ({"moments": "8bit"}, {"AdamW": 14.5, "LAMB": 22.75, "RAdam": 14.5, "RangerLars": 22.35}),
    "8-bit, stochastic": ({"moments": "8bit", "compensate": "stochastic"}, {"AdamW": 10.5, "LAMB": 16.75}),
}
ONE_GROUP, A_GROUP_EACH = "one group", "a group each"
SOME_MISSING, ONE_REPLACED = "a random tenth without a gradient", "one `.data` replaced"


class Runner(NamedTuple):
    run: Callable[[], object]
    prepare: Callable[[], object] | None = None  # before each run, and not timed
    warm: bool = False  # whether another contender's warm-up has served it too
    optimizer: Any = None  # whose memory is to be measured


@dataclass
class Contender:
    algorithm: str
    name: str
    build: Callable[[Any], Runner]  # given the workload's tensors
    timed: bool = True  # False where only its launches can be counted
    bytes_moved: float | None = None
    turns: int | None = None  # fewer than its workload's, where one takes long
    visible: bool = True  # False where it launches kernels that cannot be counted from Python


@dataclass
class Workload:
    suite: str
    name: str
    tensors: Callable[[], Any]
    contenders: list[Contender]
    passes: int = 5  # each contender's turns
    rounds: int = 1  # in a turn
    burst: int = 1  # calls in a round
    counted: bool = True
    late: bool = False  # slow to compile, and so run after all others
    facts: dict[str, Any] = field(default_factory=dict)


def _parameters(shapes: models.Shapes, device: torch.device, dtype=torch.float32) -> list[nn.Parameter]:
    params = [nn.Parameter(0.1 * torch.randn(shape, device=device, dtype=dtype)) for shape in shapes]
    for param in params:
        param.grad = 0.01 * torch.randn_like(param)
    return params


def _load(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def _warmed_up(cls: Any, params: list[nn.Parameter], change: str = ONE_GROUP, **options) -> torch.optim.Optimizer:
    groups = [{"params": [p]} for p in params] if change == A_GROUP_EACH else params
    optimizer = (_load(cls) if isinstance(cls, str) else cls)(groups, **{"lr": 1e-3} | options)
    optimizer.step()
    for holder in (*optimizer.state.values(), *optimizer.param_groups):
        if "step" in holder:
            holder["step"] += 99  # past RAdam's cheaper first steps
    return optimizer


def _scheduler(optimizer: torch.optim.Optimizer) -> Callable[[], None]:
    rates = itertools.cycle([1e-3, 0.9e-3, 0.8e-3])

    def new_rate() -> None:
        rate = next(rates)
        for group in optimizer.param_groups:
            group["lr"] = rate if isinstance(group["lr"], float) else group["lr"].fill_(rate)

    return new_rate


def stepping(cls: Any, **options) -> Callable[[Any], Runner]:
    """An optimizer's step, with a new learning rate each time. `cls` may be the path of a class to import."""

    def build(params: list[nn.Parameter]) -> Runner:
        optimizer = _warmed_up(cls, params, **options)
        new_rate = _scheduler(optimizer)
        return Runner(lambda: (new_rate(), optimizer.step()), optimizer=optimizer)

    return build


def changing(cls: Any, change: str, **options) -> Callable[[Any], Runner]:
    """The same with new gradient tensors too, and the change that is named."""

    def build(params: list[nn.Parameter]) -> Runner:
        grads, draw = [0.01 * torch.randn_like(param) for param in params], random.Random(0)
        for param, grad in zip(params, grads):
            param.grad = grad
        optimizer = _warmed_up(cls, params, change, **options)
        new_rate = _scheduler(optimizer)

        def prepare() -> None:
            new_rate()
            for param, grad in zip(params, grads):
                param.grad = grad.clone()
            for param in draw.sample(params, len(params) // 10) if change == SOME_MISSING else ():
                param.grad = None
            if change == ONE_REPLACED:
                param = draw.choice(params)
                param.data = param.data.clone()

        return Runner(optimizer.step, prepare)

    return build


def replaying(cls: Any, **options) -> Callable[[Any], Runner]:
    """A step that is captured in a CUDA graph, which leaves the device's time alone."""

    def build(params: list[nn.Parameter]) -> Runner:
        optimizer = _warmed_up(cls, params, lr=torch.tensor(1e-3, device=params[0].device), **options)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            optimizer.step()
        return Runner(lambda: (optimizer, graph.replay()))  # the graph writes to its state

    return build


def _compiled(path: str) -> Callable[[Any], Runner]:
    def build(params: list[nn.Parameter]) -> Runner:
        lr = torch.tensor(1e-3, device=params[0].device)
        return Runner(torch.compile(_warmed_up(path, params, lr=lr, capturable=True).step))

    return build


def _ours(algorithm: str, name: str) -> Callable[[Any], Runner]:
    return stepping(ALGORITHMS[algorithm], backend="triton" if name == KERNELS else "reference")


def _peers(algorithm: str, on_gpu: bool) -> Iterator[Contender]:
    if algorithm == "LAMB":
        yield Contender(algorithm, "timm foreach", stepping("timm.optim.Lamb", foreach=True))
        yield Contender(algorithm, "timm loop", stepping("timm.optim.Lamb", foreach=False))
        if on_gpu:
            yield Contender(algorithm, "apex", stepping("apex.optimizers.FusedLAMB"), visible=False)
    elif algorithm in ("RAdam", "AdamW"):
        path = f"torch.optim.{algorithm}"
        if algorithm == "AdamW":
            yield Contender(algorithm, YARDSTICK, stepping(path, fused=True))
            if on_gpu:
                yield Contender(
                    algorithm, YARDSTICK + REPLAYED, replaying(path, fused=True, capturable=True), visible=False
                )
        yield Contender(algorithm, "torch.optim foreach", stepping(path, foreach=True))
        yield Contender(algorithm, "torch.optim loop", stepping(path, foreach=False))
        # Left to choose, optimi takes its loop for `nn.Parameter`s.
        yield Contender(algorithm, "optimi", stepping(f"optimi.{algorithm}", triton=on_gpu), visible=not on_gpu)


def _elements(shapes: models.Shapes) -> int:
    return sum(map(math.prod, shapes))


def steps(device: torch.device, sizes: dict[str, models.Shapes]) -> Iterator[Workload]:
    on_gpu = device.type == "cuda"
    dtypes = [torch.float32, torch.bfloat16][: 1 + on_gpu]
    # A family at a time, so that few optimizers' states are in memory together.
    with_norms = [name for name, cls in ALGORITHMS.items() if cls._algorithm.needs_norms]
    families = [with_norms, *([name] for name in ALGORITHMS if name not in with_norms)]
    for (model, shapes), dtype, family in itertools.product(sizes.items(), dtypes, families):
        contenders = []
        for algorithm in family:
            contenders.append(Contender(algorithm, KERNELS, _ours(algorithm, KERNELS), timed=on_gpu))
            if on_gpu:
                known = BYTES_PER_ELEMENT.get(algorithm)
                moved, build = (
                    known and _elements(shapes) * known[dtype != torch.float32],
                    replaying(ALGORITHMS[algorithm]),
                )
                contenders.append(Contender(algorithm, KERNELS + REPLAYED, build, bytes_moved=moved, visible=False))
            contenders.append(Contender(algorithm, REFERENCE, _ours(algorithm, REFERENCE)))
            contenders += _peers(algorithm, on_gpu)
        name, slow = f"{model}, {str(dtype).removeprefix('torch.')}", model == "GPT-2" and not on_gpu
        burst = 10 if on_gpu else 1 if slow else 5  # five steps hold one of Lookahead's
        tensors = functools.partial(_parameters, shapes, device, dtype)
        yield Workload("step", name, tensors, contenders, passes=3 if slow else 5, burst=burst)
    if on_gpu:
        contenders = [
            Contender("AdamW", "torch.optim compiled", _compiled("torch.optim.AdamW"), visible=False),
            Contender("RAdam", "torch.optim compiled", _compiled("torch.optim.RAdam"), visible=False),
            Contender("LAMB", "DeepSpeed", stepping("deepspeed.ops.lamb.FusedLamb", weight_decay=0.01), visible=False),
        ]
        for contender in contenders:
            tensors = functools.partial(_parameters, sizes["GPT-2"], device)
            yield Workload("step", "GPT-2, float32", tensors, [contender], burst=10, late=True)


def small_states(device: torch.device, name: str, shapes: models.Shapes) -> Iterator[Workload]:
    """Steps of bf16 weights with 8-bit moments, and the memory that each optimizer keeps."""
    on_gpu, tensors = device.type == "cuda", functools.partial(_parameters, shapes, device, torch.bfloat16)
    facts = {"parameters": _elements(shapes)}
    peers = {
        "AdamW": [("AdamW", YARDSTICK, stepping("torch.optim.AdamW", fused=True))],
        "LAMB": [("LAMB", "timm foreach", stepping("timm.optim.Lamb", foreach=True))],
    }
    peers["AdamW"].append(("AdamW, 8-bit", "bitsandbytes", stepping("bitsandbytes.optim.AdamW8bit")))
    peers["LAMB"].append(("LAMB, 8-bit", "bitsandbytes", stepping("bitsandbytes.optim.LAMB8bit")))
    for algorithm, cls in ALGORITHMS.items():
        contenders = [Contender(algorithm, KERNELS if on_gpu else REFERENCE, stepping(cls))]
        for suffix, (options, traffic) in SMALLER.items():
            if algorithm in traffic:
                label, moved = f"{algorithm}, {suffix}", traffic[algorithm] * facts["parameters"]
                contenders.append(Contender(label, KERNELS, stepping(cls, **options, backend="triton"), timed=on_gpu))
                if on_gpu:
                    build = replaying(cls, **options)
                    contenders.append(Contender(label, KERNELS + REPLAYED, build, bytes_moved=moved, visible=False))
                else:
                    contenders.append(Contender(label, REFERENCE, stepping(cls, **options)))
        contenders += [Contender(*peer, visible=peer[1] != "bitsandbytes") for peer in peers.get(algorithm, ())]
        yield Workload("8-bit", name, tensors, contenders, passes=3, burst=10 if on_gpu else 1, facts=facts)
    compiled = [
        Contender(label, "torchao, compiled", stepping("torchao.optim.AdamW8bit", **options), visible=False)
        for label, options in (("AdamW, 8-bit", {}), ("AdamW, 8-bit, stochastic", {"bf16_stochastic_round": True}))
    ]
    yield Workload("8-bit", name, tensors, compiled, passes=3, burst=10 if on_gpu else 1, late=True, facts=facts)


def model_sizes(device: torch.device, shapes: models.Shapes) -> Iterator[Workload]:
    name = KERNELS if device.type == "cuda" else REFERENCE
    for divisor in (100, 10, 1):
        scaled = [(max(1, math.prod(shape) // divisor),) for shape in shapes]
        contenders = [Contender(algorithm, name, _ours(algorithm, name)) for algorithm in ALGORITHMS]
        contenders += [next(_peers(algorithm, False)) for algorithm in ("AdamW", "LAMB", "RAdam")]
        tensors, facts = functools.partial(_parameters, scaled, device), {"elements": _elements(scaled)}
        yield Workload("size", f"{facts['elements']:,} elements", tensors, contenders, facts=facts)


def host_times(device: torch.device, counts: tuple[int, ...]) -> Iterator[Workload]:
    """On one-element tensors, where nothing but the host's work is left."""
    cases = [*itertools.product(counts, (ONE_GROUP, A_GROUP_EACH)), (400, SOME_MISSING), (400, ONE_REPLACED)]
    for count, change in cases:
        contenders = [
            Contender(name, KERNELS, changing(cls, change, backend="triton")) for name, cls in ALGORITHMS.items()
        ]
        contenders.append(Contender("AdamW", YARDSTICK, changing("torch.optim.AdamW", change, fused=True)))
        tensors, facts = functools.partial(_parameters, [(1,)] * count, device), {"tensors": count, "change": change}
        rounds = max(5, 3000 // count)
        yield Workload(
            "host", f"{count:,} tensors, {change}", tensors, contenders, passes=15, rounds=rounds, facts=facts
        )
    for suffix, unreached in (("", 0.0), (", each missing a random tenth", 0.1)):
        contenders = [
            Contender(name, KERNELS, _merging(name, KERNELS, unreached)) for name in ("GradVac", "MetaBalance")
        ]
        contenders.append(Contender("GradVac", "TorchJD", functools.partial(_torchjd, "GradVac")))
        tensors = functools.partial(_task_gradients, [(1,)] * 161, 4, device)
        yield Workload("host", f"161 tensors, 4 tasks{suffix}", tensors, contenders, passes=15, rounds=20)


def _task_gradients(shapes: models.Shapes, tasks: int, device: torch.device) -> list[tuple[nn.Parameter, list]]:
    return [(p, [torch.randn_like(p) for _ in range(tasks)]) for p in _parameters(shapes, device)]


def _merging(algorithm: str, name: str, unreached: float = 0.0) -> Callable[[Any], Runner]:
    def build(pairs: list[tuple[nn.Parameter, list]]) -> Runner:
        params, tasks = [param for param, _ in pairs], len(pairs[0][1])
        backend = "triton" if name == KERNELS else "reference"
        if algorithm == "MetaBalance":
            method = fastopt.MetaBalance(params, backend=backend)
        else:
            method = getattr(fastopt, algorithm)(torch.optim.SGD(params), tasks, backend=backend)

        draw = random.Random(0)

        def loss(task: int) -> torch.Tensor:
            return _Given.apply([None if draw.random() < unreached else grads[task] for _, grads in pairs], *params)

        def prepare() -> None:
            method.zero_grad()
            method.backward(list(map(loss, range(tasks))))

        return Runner(method.merge, prepare)

    return build


class _Given(torch.autograd.Function):
    """A loss whose gradients are already at hand."""

    @staticmethod
    def forward(ctx, grads, *params):
        ctx.grads = grads
        return params[0].new_zeros(())

    @staticmethod
    def backward(ctx, _):
        return None, *ctx.grads


def _torchjd(name: str, pairs: list[tuple[nn.Parameter, list]]) -> Runner:
    jac_to_grad, aggregator = _load("torchjd.autojac.jac_to_grad"), _load(f"torchjd.aggregation.{name}")()
    params, jacobians = [param for param, _ in pairs], [torch.stack(grads) for _, grads in pairs]

    def prepare() -> None:
        for param, jacobian in zip(params, jacobians):
            param.grad, param.jac = None, jacobian

    return Runner(lambda: jac_to_grad(params, aggregator), prepare)


def merges(device: torch.device, shapes: models.Shapes) -> Iterator[Workload]:
    for tasks in (2, 4, 8):
        moved, contenders = (8 * tasks + 4) * _elements(shapes), []
        for algorithm in ("MetaBalance", "GradVac", "UPGrad"):
            contenders.append(Contender(algorithm, KERNELS, _merging(algorithm, KERNELS), device.type == "cuda", moved))
            contenders.append(Contender(algorithm, REFERENCE, _merging(algorithm, REFERENCE)))
        contenders += [Contender(name, "TorchJD", functools.partial(_torchjd, name)) for name in ("GradVac", "UPGrad")]
        tensors = functools.partial(_task_gradients, shapes, tasks, device)
        yield Workload("merge", f"ResNet-50, {tasks} tasks", tensors, contenders, passes=3)


def _tables(rows: int, device: torch.device) -> tuple[nn.ModuleList, torch.Tensor]:
    """Two tables, and for each of 4 tasks the rows of its batch. Those are the same rows at any size."""
    tables = nn.ModuleList(nn.Embedding(rows, 64, sparse=True, device=device) for _ in range(2))
    batches = torch.randint(30_000, (4, 2, 1024), generator=torch.Generator().manual_seed(0))
    return tables, (batches % rows).to(device)


def _sparse(balances: bool, shared: tuple[nn.ModuleList, torch.Tensor]) -> Runner:
    """The backward passes too, since the plain sum has no other work."""
    (users, items), batches = shared
    method = fastopt.MetaBalance(shared[0].parameters())

    def run() -> None:
        losses = [(users(batch[0]) * items(batch[1])).sum(1).sigmoid().mean() for batch in batches]
        if balances:
            method.step(losses)
        else:
            sum(losses).backward()
            for table in (users, items):
                table.weight.grad = table.weight.grad.coalesce()  # as the merge does, and SparseAdam must

    return Runner(run, method.zero_grad)


def sparse_merges(device: torch.device, rows: int) -> Iterator[Workload]:
    for size in (rows, 10 * rows):
        contenders = [
            Contender("MetaBalance", REFERENCE, functools.partial(_sparse, True)),
            Contender("MetaBalance", "the plain sparse sum", functools.partial(_sparse, False)),
        ]
        tensors = functools.partial(_tables, size, device)
        yield Workload("sparse", f"2 tables of {size:,} rows, 4 tasks", tensors, contenders, passes=10, rounds=10)


def _task_batches(calls: list[list[int]] | None, shared: dict[str, Any]) -> Runner:
    model = models.resnet18(shared["width"]).to(shared["images"].device)
    method = fastopt.GradVac(model.parameters(), 4)

    def loss() -> torch.Tensor:
        return nn.functional.cross_entropy(model(shared["images"]), shared["labels"])

    def run() -> None:
        for tasks in calls:
            method.backward({task: loss() for task in tasks})
        method.merge()

    return Runner(run if calls else lambda: loss().backward(), method.zero_grad)


def task_memory(device: torch.device, width: int, batch: int) -> Iterator[Workload]:
    forms = {"a call for each task": [[0], [1], [2], [3]], "one call": [[0, 1, 2, 3]]}
    contenders = [Contender("GradVac", name, functools.partial(_task_batches, calls)) for name, calls in forms.items()]
    contenders.append(Contender("one task alone", "loss.backward()", functools.partial(_task_batches, None)))
    tensors = functools.partial(_images, batch, width, device)
    yield Workload("tasks", f"ResNet-18 of width {width}, 4 batches of {batch}", tensors, contenders, passes=1)


def _images(batch: int, width: int, device: torch.device) -> dict[str, Any]:
    images, labels = torch.randn(batch, 3, 32, 32, device=device), torch.randint(10, (batch,), device=device)
    return {"images": images, "labels": labels, "width": width}


def _training(optimizer: torch.optim.Optimizer, model: nn.Module, shared: dict[str, Any]) -> Callable[[], object]:
    def closure() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(shared["images"]), shared["labels"]).backward()

    return lambda: optimizer.step(closure)


def _sgd(shared: dict[str, Any]) -> Runner:
    model = models.resnet18(shared["width"]).to(shared["images"].device)
    return Runner(_training(torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9), model, shared))


def _second_order(shape: str, captures: bool, inverts: bool, shared: dict[str, Any]) -> Runner:
    """A shape's contenders share one optimizer, and tell it which kind of step to take."""
    warm = shape in shared
    if not warm:
        shapes = {"Conv2d": shape, "Linear": shape, "BatchNorm2d": "Diag"}
        curvature = {"damping": 0.03, "ema_decay": 0.1}
        model = models.resnet18(shared["width"]).to(shared["images"].device)
        shared[shape] = fastopt.SecondOrderOptimizer(model, "Cov", shapes, curvature, lr=1e-4, momentum=0.9)
    optimizer = shared[shape]

    def prepare() -> None:
        optimizer.curvature_interval = 1 if captures else 10**9
        optimizer.inverse_interval = 1 if inverts else 10**9

    return Runner(_training(optimizer, optimizer.model, shared), prepare, warm)


def training_steps(device: torch.device, width: int, batch: int) -> Iterator[Workload]:
    """Whole steps, forward and backward included."""
    few = None if device.type == "cuda" else 1  # an inversion takes a CPU half a minute, and weighs 1%
    contenders = [
        Contender("K-FAC", "inverting step", functools.partial(_second_order, "Kron", True, True), turns=few),
        Contender("K-FAC", "capturing step", functools.partial(_second_order, "Kron", True, False), turns=few),
        Contender("K-FAC", "plain step", functools.partial(_second_order, "Kron", False, False)),
        Contender("SGD", "torch.optim with momentum", _sgd),
    ]
    tensors = functools.partial(_images, batch, width, device)
    yield Workload("training", f"ResNet-18, batch {batch}", tensors, contenders, passes=3, counted=False)


def training_memory(device: torch.device, width: int, batch: int) -> Iterator[Workload]:
    for size in (batch, 10 * batch):
        contenders = [
            Contender(name, "capturing step", functools.partial(_second_order, shape, True, False))
            for name, shape in (("K-FAC", "Kron"), ("Diag", "Diag"))
        ]
        contenders.append(Contender("SGD", "torch.optim with momentum", _sgd))
        tensors = functools.partial(_images, size, width, device)
        yield Workload("memory", f"ResNet-18 of width {width}, batch {size}", tensors, contenders, passes=1)


def tunings(device: torch.device, sizes: dict[str, models.Shapes]) -> Iterator[Workload]:
    from fastopt.kernels.tuning import TUNING

    def tuned(algorithm: str, warps: int, chunk: int, params: list[nn.Parameter]) -> Runner:
        before = vars(TUNING).copy()
        vars(TUNING).update(warps=warps, min_chunk=chunk, max_programs=2**30)
        try:
            # Its tables keep the constants that they were made with.
            return (replaying if device.type == "cuda" else stepping)(ALGORITHMS[algorithm], backend="triton")(params)
        finally:
            vars(TUNING).update(before)

    for (model, shapes), algorithm in itertools.product(sizes.items(), ("LAMB", "AdamW")):
        contenders = [
            Contender(algorithm, f"warps={warps}, chunk={chunk}", functools.partial(tuned, algorithm, warps, chunk))
            for warps, chunk in itertools.product((2, 4, 8), (2048, 4096, 8192, 32768))
        ]
        tensors = functools.partial(_parameters, shapes, device)
        yield Workload("tune", f"{model}, {algorithm}", tensors, contenders, burst=10, counted=False)


def _model_for_8_bits(device: torch.device, quick: bool) -> tuple[str, models.Shapes]:
    if quick or device.type == "cuda":
        return "GPT-2, bfloat16", [(64, 64)] if quick else models.gpt2()
    return "One block of GPT-2, bfloat16", models.gpt2()[2:14]


def select(device: torch.device, suites: list[str], quick: bool) -> list[Workload]:
    """With `quick`, everything is tiny: that exercises the code and measures nothing."""
    sizes = {name: [(40, 30), (7,)] if quick else shapes() for name, shapes in models.MODELS.items()}
    available = {
        "step": steps(device, sizes),
        "host": host_times(device, (161,) if quick else (16, 161, 1610)),
        "8-bit": small_states(device, *_model_for_8_bits(device, quick)),
        "size": model_sizes(device, sizes["ResNet-50"]),
        "merge": merges(device, sizes["ResNet-50"]),
        "sparse": sparse_merges(device, 100 if quick else 300_000),
        "tasks": task_memory(device, *((2, 2) if quick else (16, 64))),
        "training": training_steps(device, *((2, 4) if quick else (64, 128))),
        "memory": training_memory(device, *((2, 2) if quick else (16, 16))),
        "tune": tunings(device, sizes),
    }
    workloads = sorted((each for suite in suites for each in available[suite]), key=lambda workload: workload.late)
    for workload in workloads if quick else ():
        workload.passes, workload.rounds, workload.burst = 2, 1, min(workload.burst, 2)
    return workloads
