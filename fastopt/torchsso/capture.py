"""Turning the signals of one batch into each layer's statistics."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from fastopt.compat import autograd, grad_scaler
from fastopt.compat.matmul_precision import full_precision
from fastopt.core import gradients
from fastopt.core.declarations import working_dtype
from fastopt.curvature import layers as kinds
from fastopt.curvature import taps
from fastopt.curvature.signals import Call
from fastopt.torchsso import samples
from fastopt.torchsso.accumulation import Accumulation, Measured
from fastopt.torchsso.layer import ModelLayer
from fastopt.torchsso.shapes import Roles

_ALTERED = (
    "Layer {!r} does not compute what its base class does, which its curvature assumes. Name it in skip_layers if the "
    "difference matters."
)
_UNCERTAIN = (
    "Layer {!r} was given an input of the shape {}, in which the batch's {} samples cannot be told apart for certain, "
    "so its curvature is approximate. Put the samples on its first axis, name it in skip_layers, or use fastopt.KFAC."
)
_GRAPHED = (
    "A module from torch.cuda.make_graphed_callables allows one backward pass for each forward pass, and this "
    'curvature needs several. Leave it out of the CUDA graph, or use curv_type="Cov".'
)


class _Site(taps.Site):
    batch: int
    forward: samples.Forward
    sizes: tuple[int, ...]  # of the axes that could be the batch's
    is_transposed: bool
    training: bool


@dataclass
class _Tally:
    """A layer's statistics for one batch, while they are being summed."""

    batch: int
    backward: int | None  # autograd's number for the pass
    accumulates: bool
    roles: Roles
    statistics: list[Tensor] | None = None
    waiting: list[Call] = field(default_factory=list)
    seen: set[_Site] = field(default_factory=set)
    finished: bool = False
    samples: int = 0
    rows: int = 0


class Recorder(taps.Listener):
    """Turns the passes through a model into one batch's statistics for each layer."""

    def __init__(self, layers: Sequence[ModelLayer], model: nn.Module, scaler: Any, ordinary: bool) -> None:
        """`ordinary`: whether the user's own backward pass defines the curvature, or only `run_passes`."""
        super().__init__()
        self.scaler, self.passes_run = scaler, False
        self.differentiated: set[ModelLayer] = set()  # whose gradient has a part that their signals do not show
        self._model, self._ordinary, self._is_running_passes = model, ordinary, False
        self._time_first, self._may_be_time_first = samples.time_first_layers(model), samples.may_be_time_first(model)
        self._tallies: dict[ModelLayer, _Tally] = {}
        self._batch, self._backpropagated = 0, False
        self._forward = self._last_forward = samples.Forward()
        self._calls: Counter[ModelLayer] = Counter()
        self._accumulation = Accumulation()
        self._in_grad: dict[ModelLayer, _Tally] = {}  # the tallies of the latest batch that `.grad` has
        self._remarks: dict[tuple[ModelLayer, str], str] = {}  # one of each kind for a layer
        self._compared: set[ModelLayer] = set()
        self._samples: int | None = None
        self.attach([layer for layer in layers if layer.shape is not None], model)

    def warnings(self) -> list[str]:
        return list(self._remarks.values())

    def reset(self) -> None:
        """Batches whose gradients are still in `.grad` stay, as Lightning runs only the last one in the closure."""
        self._tallies, self.passes_run, self.differentiated = {}, False, set()
        self._drop_spent_batches()
        self._next_batch()

    def forget_gradients(self) -> None:
        self._accumulation.is_spent = True

    def _drop_spent_batches(self) -> None:
        if self._accumulation.is_spent:
            self._accumulation, self._in_grad = Accumulation(), {}

    def _next_batch(self) -> None:
        self._batch, self._backpropagated, self._calls = self._batch + 1, False, Counter()
        self._forward = samples.Forward()

    def note_model(self, inputs: Any, output: Any) -> None:
        super().note_model(inputs, output)
        self._forward.note_model(inputs, output)
        self._forward = samples.Forward()

    def note_derivative(self, site: _Site) -> None:
        if self._ordinary:
            self.differentiated.add(site.layer)

    def site_for(self, layer: ModelLayer, x: Tensor, output: Any) -> _Site | None:
        module: Any = layer.module
        trainable = [param for name in layer.names if (param := getattr(module, name)).requires_grad]
        if not trainable or layer.kind is None:
            return None
        if not isinstance(output, Tensor):
            raise _mismatch(layer)
        shape = layer.kind.batched(module, output.detach()).shape
        site = _Site(self, layer, trainable[0])
        site.sizes = shape[:-1] if layer.kind.has_positions_first else shape[:1]
        site.is_transposed = len(site.sizes) > 1 and x.stride(0) < x.stride(1)
        if autograd.current_backward_pass() is None:  # not activation checkpointing's second forward pass
            if self._backpropagated:
                self._next_batch()
                self.differentiated = set()
            self._calls[layer] += 1
            self._last_forward = self._forward
            if layer not in self._compared:
                self._compared.add(layer)
                if not kinds.acts_as_its_base(module, x, output):
                    self._remarks[layer, _ALTERED] = _ALTERED.format(layer.name)
        site.batch, site.forward, site.training = self._batch, self._last_forward, module.training
        site.forward.note_call(site, site.sizes)
        if module in self._time_first and len(site.sizes) == 2:
            site.forward.known = site.sizes[1]
        return site

    def hear(self, site: Any, saved: Any, g: Tensor) -> Tensor:
        if self._is_running_passes:
            self.record(site, saved.saved_tensors[0], g.detach(), accumulates=False)
        elif (
            not self._ordinary and not autograd.is_batched(g) and autograd.fate_of_gradient(site.param) == "accumulated"
        ):
            self._backpropagated = True
            self._accumulate(site)
        return super().hear(site, saved, g) if self._ordinary else g

    def record(self, site: _Site, x: Tensor, g: Tensor, accumulates: bool) -> None:
        layer: ModelLayer = site.layer
        self._backpropagated = True
        tally, backward = self._tallies.get(layer), autograd.current_backward_pass()
        if tally is not None and tally.backward == backward and tally.batch != site.batch:
            raise RuntimeError(
                f"Layer {layer.name!r} was called both before and after another backward pass, so its calls cannot "
                "be joined. Run every forward pass of this loss after that one."
            )
        if tally is not None and tally.accumulates and not accumulates and not tally.finished:
            return  # such as a gradient that is only logged
        if accumulates:
            self._accumulate(site)
        if tally is None or tally.batch != site.batch or tally.finished or site in tally.seen:
            roles = layer.roles_of([getattr(layer.module, name) for name in layer.names])
            tally = self._tallies[layer] = _Tally(site.batch, backward, accumulates, roles)
        if accumulates:
            self._in_grad[layer] = tally
        tally.seen.add(site)
        if g.numel() == 0 or not tally.roles:
            return
        with torch.no_grad(), full_precision(g.device):
            tally.waiting.append(self._call(site, x, g, working_dtype(site.param.dtype)))
            if len(tally.waiting) == self._calls[layer] and site.batch == self._batch:
                self._add_waiting(layer, tally)  # now, so that the signals can be freed

    def _accumulate(self, site: _Site) -> None:
        self._drop_spent_batches()
        with torch.no_grad():
            if self._accumulation.begins_another_batch(site):
                self._accumulation.close_batch(self._measured(self._in_grad), site, can_join=self._ordinary)
                self._in_grad = {}
        self._accumulation.add_call(site)

    def _call(self, site: _Site, x: Tensor, g: Tensor, dtype: torch.dtype) -> Call:
        """The signals, with the samples on their first axis as far as they can be found."""
        layer, module, kind = site.layer, site.layer.module, site.layer.kind
        site.forward.known = site.forward.known or self._samples
        if module in self._time_first and len(site.sizes) == 2:
            found = samples.Arrangement(site.sizes[1], axis=1)
        else:
            found = site.forward.arrangement(site.sizes, site.is_transposed, self._may_be_time_first)
        if not found.is_certain or (found.is_flattened and layer.shape.needs_each_sample):
            self._remarks.setdefault((layer, _UNCERTAIN), _UNCERTAIN.format(layer.name, tuple(x.shape), found.samples))
        x, g = kind.batched(module, x), kind.batched(module, g)
        x = kind.prepared(module, x.to(dtype), site.training) if kind.elementwise else x
        x, g = found.of(x, kind.has_positions_first), found.of(g, kind.has_positions_first)
        gain = torch.full((len(g),), found.samples, dtype=dtype, device=g.device)
        if (scale := grad_scaler.scale_of(self.scaler)) is not None:
            gain /= scale.to(gain)
        return Call(module, kind, x, g, dtype, gain, found.samples)

    def _add_waiting(self, layer: ModelLayer, tally: _Tally) -> None:
        if not (calls := tally.waiting):
            return
        assert layer.shape is not None
        if len({len(call.g) for call in calls}) > 1:
            raise RuntimeError(
                f"Layer {layer.name!r} was called with different batch sizes in one pass, so its calls cannot count "
                "as positions of the same samples. Name it in skip_layers."
            )
        with torch.no_grad(), full_precision(calls[0].g.device):
            if not kinds.is_stock(calls[0].module) and not all(map(Call.matches_its_layer, calls)):
                raise _mismatch(layer)
            statistics = tally.statistics or layer.shape.zeros(tally.roles)
            layer.shape.add(statistics, tally.roles, calls, first_pass=tally.statistics is None)
        tally.samples, tally.rows = calls[0].samples, sum(len(call.g) * call.positions for call in calls)
        tally.statistics, tally.waiting = statistics, []  # only now, so that a step can be tried again

    def run_passes(self, output: Tensor, passes: Iterable[Tensor]) -> None:
        """Sum the curvature over backward passes, each of which is a gradient for `output`."""
        self._tallies = {}
        survey = autograd.survey([output])
        behind_graphs = autograd.survey(GradientEdge(node, 0) for node in survey.graphed)
        if any(leaf is self.anchor for leaf in behind_graphs.leaves):
            raise RuntimeError(_GRAPHED)
        leaves = [*survey.leaves, *self._model.parameters()]
        scale = grad_scaler.scale_of(self.scaler)
        try:
            self._is_running_passes, self._samples = True, len(output)
            for seed in passes:
                seed = (seed if scale is None else seed * scale.to(seed.device)).to(output.dtype)
                with gradients.SetAside(leaves) as aside:  # a custom function may run a backward pass of its own
                    if survey.checkpoints:
                        with autograd.surveying_recomputations(survey.checkpoints, lambda g: aside.add(g.leaves)):
                            output.backward(seed, retain_graph=True)
                    else:
                        torch.autograd.grad(output, self.anchor, seed, retain_graph=True, allow_unused=True)
                for layer, tally in self._tallies.items():
                    self._add_waiting(layer, tally)
                    tally.seen.clear()
        finally:
            self._is_running_passes, self._samples = False, None

    def statistics(self) -> dict[ModelLayer, list[Tensor]]:
        """The statistics of the batches in `.grad`, for each layer that they reached. They must not be written."""
        found = {layer: each.statistics for layer, each in self._measured(self._tallies).items()}
        if self._ordinary and not any(self._tallies.get(layer) is tally for layer, tally in self._in_grad.items()):
            return found
        joined = self._accumulation.joined(self._measured(self._in_grad))
        return found | {layer: each for layer, each in joined.items() if layer not in self.differentiated}

    def _measured(self, tallies: dict[ModelLayer, _Tally]) -> dict[ModelLayer, Measured]:
        found = {}
        for layer, tally in tallies.items():
            if layer in self.differentiated:
                continue
            self._add_waiting(layer, tally)
            if tally.statistics is not None and layer.shape is not None and layer.is_for(tally.roles):
                if not tally.finished:
                    layer.shape.finish(tally.statistics)
                    tally.finished = True
                found[layer] = Measured(tally.statistics, tally.samples, tally.rows)
        return found


def _mismatch(layer: ModelLayer) -> RuntimeError:
    return RuntimeError(
        f"Layer {layer.name!r} changes the shapes that its base class takes or gives, so its curvature cannot be "
        "worked out from them. Name it in skip_layers."
    )
