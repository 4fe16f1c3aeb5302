"""Capturing each layer's input and its output's gradient, in the passes that are backpropagated."""

import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fastopt.compat import autograd, ddp, grad_scaler
from fastopt.compat.dynamo import never_compiled
from fastopt.core import gradients, sharding
from fastopt.core.declarations import working_dtype
from fastopt.second_order import layers
from fastopt.second_order.block import Block
from fastopt.second_order.shapes import Call, Roles


def full_precision(device: torch.device) -> AbstractContextManager:
    return torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext()


@dataclass(eq=False)
class _Site:
    """One call of a layer in a forward pass."""

    recorder: "weakref.ref[Recorder]"
    block: Block
    batch: int
    training: bool


class _Tap(torch.autograd.Function):
    """Passes a layer's output on, and shows its gradient to the recorder.

    Unlike a module's or a tensor's backward hook, it survives an in-place activation, and autograd frees
    or recomputes the input that it saves. Differentiating for `anchor` runs every tap and no weight's gradient.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, anchor: Tensor, site: _Site) -> Tensor:
        ctx.site = site
        ctx.save_for_backward(x)
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple:  # type: ignore[override]
        recorder = ctx.site.recorder()
        if recorder is not None and recorder.listening and grad is not None:
            recorder.record(ctx.site, ctx.saved_tensors[0], grad.detach())
        return grad, None, None, None


class _Hook:
    """A forward hook that keeps no optimizer alive, and does nothing in a copy of the model."""

    def __init__(self, recorder: "Recorder | None" = None, index: int = 0) -> None:
        self.recorder, self.index = recorder and weakref.ref(recorder), index

    def __reduce__(self) -> tuple:
        return type(self), ()

    def __call__(self, module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
        recorder = self.recorder() if self.recorder else None
        if recorder is None or not recorder.active:
            return None
        return recorder.tap(self.index, module, args[0] if args else next(iter(kwargs.values())), output)


class _ModelHook(_Hook):
    """Notices DDP around the model, even if the layers with curvature are called outside its forward pass."""

    def __call__(self, *_: Any) -> None:  # type: ignore[override]
        if not torch.compiler.is_compiling() and self.recorder and (recorder := self.recorder()) is not None:
            recorder.note_ddp()


@dataclass
class _Tally:
    """A layer's statistics for one batch, while they are being summed."""

    batch: int
    backward: int | None  # autograd's number for the pass
    roles: Roles
    statistics: list[Tensor] | None = None
    waiting: list[Call] = field(default_factory=list)
    seen: set[_Site] = field(default_factory=set)
    finished: bool = False


class Recorder:
    """Turns the passes through a model into one batch's statistics for each block."""

    def __init__(self, blocks: Sequence[Block], model: nn.Module, scaler: Any, ordinary: bool) -> None:
        """`ordinary`: whether the user's own backward pass defines the curvature, or only `run_passes`."""
        self.blocks, self.scaler = [block for block in blocks if block.shape is not None], scaler
        self.listening = self.ordinary = ordinary
        self.active = True
        self.passes_run = False
        self.ddp_wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # those that the model has run inside
        self._model = model
        self._anchor = torch.zeros((), device="cpu", requires_grad=True)
        self._tallies: dict[Block, _Tally] = {}
        self._batch, self._backpropagated = 0, False
        self._calls: Counter[Block] = Counter()
        self._sizes: set[int] = set()
        self.accumulated = False  # whether `.grad` sums several batches, of which only the last is captured
        self._in_grad: set[Block] = set()
        self.altered: list[str] = []  # subclasses that compute something else
        self._compared: set[Block] = set()
        self._weights: Tensor | None = None
        handles = [
            block.module.register_forward_hook(_Hook(self, index), prepend=True, with_kwargs=True)
            for index, block in enumerate(self.blocks)
            if block.module is not None
        ]
        if sharding.is_distributed() and not isinstance(model, torch.jit.ScriptModule):
            handles.append(model.register_forward_hook(_ModelHook(self)))
        self.close = weakref.finalize(self, _remove, handles)

    def reset(self) -> None:
        self._tallies, self.passes_run = {}, False
        self._next_batch()

    def forget_gradients(self) -> None:
        self.accumulated, self._in_grad = False, set()

    def note_ddp(self) -> None:
        if (wrapper := ddp.running()) is not None:
            self.ddp_wrappers.add(wrapper)

    def _next_batch(self) -> None:
        self._batch, self._backpropagated, self._calls, self._sizes = self._batch + 1, False, Counter(), set()

    @never_compiled
    def tap(self, index: int, module: nn.Module, x: Tensor, output: Any) -> Tensor | None:
        block = self.blocks[index]
        if module is not block.module or block.kind is None:
            raise RuntimeError("A replica of the model was called, as under nn.DataParallel. Use torchrun instead.")
        roles = [getattr(module, name) for name in block.names]
        if not any(param.requires_grad for param in roles):
            return None
        self.note_ddp()
        if autograd.is_transforming():
            return None  # torch.func and forward-mode passes are the user's own analysis
        if not isinstance(output, Tensor):
            raise _mismatch(block)
        if autograd.current_backward_pass() is None:  # not activation checkpointing's second forward pass
            if self._backpropagated:
                self._next_batch()
            self._calls[block] += 1
            self._sizes.add(len(block.kind.batched(module, output.detach())))
            if block not in self._compared:
                self._compared.add(block)
                if not layers.acts_as_its_base(module, x, output):
                    self.altered.append(block.name)
        if not (torch.is_grad_enabled() and output.requires_grad):
            return None
        safe = layers.is_stock(module) and roles[0].requires_grad and x.dtype == output.dtype == roles[0].dtype
        x = x.detach() if safe and block.kind.saves_input(module, x) else x.detach().clone()
        return _Tap.apply(output, x, self._anchor, _Site(weakref.ref(self), block, self._batch, module.training))

    def record(self, site: _Site, x: Tensor, g: Tensor) -> None:
        block, module, kind = site.block, site.block.module, site.block.kind
        assert kind is not None
        self._backpropagated = True
        tally, backward = self._tallies.get(block), autograd.current_backward_pass()
        if tally is not None and tally.backward == backward and tally.batch != site.batch:
            raise RuntimeError(
                f"Layer {block.name!r} was called both before and after another backward pass, so its calls cannot "
                "be joined. Run every forward pass of this loss after that one."
            )
        if tally is None or tally.batch != site.batch or tally.finished or site in tally.seen:
            params = {name: getattr(module, name) for name in block.names}
            roles = {name: param for name, param in params.items() if param.requires_grad}
            tally = self._tallies[block] = _Tally(site.batch, backward, roles)
            self.accumulated |= block in self._in_grad and any(param.grad is not None for param in roles.values())
            self._in_grad.add(block)
        tally.seen.add(site)
        with torch.no_grad(), full_precision(g.device):
            x, g = kind.batched(module, x), kind.batched(module, g)
            if len(g) == 0 or not tally.roles:
                return
            dtype = working_dtype(next(iter(tally.roles.values())).dtype)
            gain = torch.full((len(g),), len(g), dtype=dtype, device=g.device)
            if self._weights is not None:
                gain *= self._weights.to(gain).sqrt()
            if (scale := grad_scaler.scale_of(self.scaler)) is not None:
                gain /= scale.to(gain)
            x = kind.prepared(module, x.to(dtype), site.training) if kind.elementwise else x
            tally.waiting.append(Call(module, kind, x, g, gain))
        if len(tally.waiting) == self._calls[block] and site.batch == self._batch:
            self._add_waiting(block, tally)  # now, so that the signals can be freed

    def _add_waiting(self, block: Block, tally: _Tally) -> None:
        calls, tally.waiting = tally.waiting, []
        if not calls:
            return
        assert block.shape is not None
        if len({len(call.g) for call in calls}) > 1:
            raise RuntimeError(
                f"Layer {block.name!r} was called with different batch sizes in one pass, so its calls cannot count "
                "as positions of the same samples. Name it in skip_layers."
            )
        with torch.no_grad(), full_precision(calls[0].g.device):
            if not layers.is_stock(calls[0].module) and not all(map(Call.fits_its_layer, calls)):
                raise _mismatch(block)
            first_pass = tally.statistics is None
            tally.statistics = tally.statistics or block.shape.zeros(tally.roles)
            block.shape.add(tally.statistics, tally.roles, calls, first_pass)

    def run_passes(self, output: Tensor, passes: Iterable[tuple[Tensor, Tensor | None]]) -> None:
        """Sum the curvature over backward passes, each a gradient for `output` and the samples' weights."""
        self._tallies = {}
        survey = autograd.survey([output])
        leaves = [*survey.leaves, *self._model.parameters()]
        scale = grad_scaler.scale_of(self.scaler)
        try:
            self.listening = True
            for seed, weights in passes:
                if weights is not None and self._sizes != {len(weights)}:
                    # Some layer's first axis is not the batch. Weighting here is the same for uncoupled samples.
                    seed, weights = seed * weights.sqrt()[:, None], None
                seed = (seed if scale is None else seed * scale.to(seed.device)).to(output.dtype)
                self._weights = weights
                with gradients.SetAside(leaves) as aside:  # a custom function may run a backward pass of its own
                    if survey.checkpoints:
                        with autograd.surveying_recomputations(survey.checkpoints, lambda g: aside.add(g.leaves)):
                            output.backward(seed, retain_graph=True)
                    else:
                        torch.autograd.grad(output, self._anchor, seed, retain_graph=True, allow_unused=True)
                for block, tally in self._tallies.items():
                    self._add_waiting(block, tally)
                    tally.seen.clear()
        finally:
            self.listening, self._weights = self.ordinary, None

    def statistics(self) -> dict[Block, list[Tensor]]:
        """The last batch's, for each layer that it reached. They must not be written."""
        found = {}
        for block, tally in self._tallies.items():
            self._add_waiting(block, tally)
            if tally.statistics is not None and block.shape is not None and tally.roles.keys() == block.roles.keys():
                if not tally.finished:
                    block.shape.finish(tally.statistics)
                    tally.finished = True
                found[block] = tally.statistics
        return found


def _remove(handles: list[Any]) -> None:
    for handle in handles:
        handle.remove()


def _mismatch(block: Block) -> RuntimeError:
    return RuntimeError(
        f"Layer {block.name!r} changes the shapes that its base class takes or gives, so its curvature cannot be "
        "worked out from them. Name it in skip_layers."
    )
