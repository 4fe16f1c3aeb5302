"""KFAC: its settings, and the order of a step."""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from fastopt.compat.dynamo import never_compiled
from fastopt.compat.grad_scaler import scale_and_overflow
from fastopt.compat.matmul_precision import full_precision
from fastopt.compat.modules import own_weight
from fastopt.compat.optimizer import then
from fastopt.core import checks, validation
from fastopt.core.checkpoint import Reading, StateDict
from fastopt.core.declarations import Algorithm, Group, working_dtype
from fastopt.core.docstrings import documented, documented_as
from fastopt.core.model import first_places
from fastopt.core.optimizer import forwarded
from fastopt.core.state import differs
from fastopt.core.writing import end_writing
from fastopt.curvature import factorise
from fastopt.curvature.hooks import Hooks, refuse_shards
from fastopt.first_order import clipping
from fastopt.first_order.base import FirstOrderOptimizer
from fastopt.matrix import summary_table
from fastopt.matrix.kfac import checkpoint as kfac_checkpoint
from fastopt.matrix.kfac import factors, orthogonal, rounding, summary, watchdog
from fastopt.matrix.kfac.capture import Capture
from fastopt.matrix.kfac.clock import Clock
from fastopt.matrix.kfac.layers import Layer
from fastopt.matrix.kfac.overdue import Overdue
from fastopt.matrix.kfac.ranks import Ranks
from fastopt.matrix.kfac.refresh import FactorRefresh
from fastopt.matrix.kfac.routing import Routing
from fastopt.matrix.reading.routes import Rules
from fastopt.reference.adamw import ADAMW, PLAIN_ADAMW
from fastopt.reference.kfac import KFAC as GRAFTED_KFAC
from fastopt.reference.kfac import Inverses
from fastopt.reference.muon import MUON, QUINTIC, SPLIT_MUON
from fastopt.reference.orthogonal_kfac import ORTHOGONAL_KFAC

_MUON: Group = {
    "momentum": 0.95,
    "nesterov": True,
    "eps": 1e-15,
    "adjust_lr_fn": "match_rms_adamw",
    "cautious_wd": False,
    "holds_still": True,
    "ns_steps": 5,
    "ns_coefficients": QUINTIC,
}
_FIXED_SETTINGS: dict[Algorithm, Group] = {
    ADAMW: PLAIN_ADAMW | {"cautious_wd": False},
    MUON: _MUON,
    SPLIT_MUON: _MUON,
    ORTHOGONAL_KFAC: {"momentum": 0.95, "eps": 1e-15, "polynomials": (QUINTIC,) * 5},
}


class _HostState(NamedTuple):
    inverses: Inverses | None


@documented
class KFAC(FirstOrderOptimizer):
    """AdamW whose linear layers and convolutions step in K-FAC's direction, and so need fewer steps.

    K-FAC gives a weight's direction and AdamW the length of its step. With `orthogonalize`, the weight takes Muon's
    step on that direction instead. Every other parameter takes AdamW's step. The training loop is the usual one.
    Until a layer has inverses, it takes AdamW's step, or with `orthogonalize` Muon's.

    Formula:
        Ā and Ḡ are running averages of Σ a aᵀ and Σ g gᵀ, each divided by the mean of its diagonal,
        where a is an input of the layer and g is the gradient at its output
        m and v are AdamW's moments of the weight's gradient, and U is Muon's update of it
        d = (Ḡ + δI)⁻¹ · m · (Ā + δI)⁻¹, rescaled to the norm of AdamW's m̂ / (√v̂ + ε)
        or, with `orthogonalize`, Muon's iteration of (Ḡ + δI)⁻¹ · U · (Ā + δI)⁻¹, with a root mean square of 0.2
        θ ← (1 − lr · λ) · θ − lr · d

    Args:
        model: The module to train. The optimizer puts hooks on its layers.
        params: The parameters or groups to train, as for AdamW. `None` is all of the model's.
        damping: δ. A larger one brings the direction closer to that of m.
        factor_decay: The share of their old values that Ā and Ḡ keep when they are measured again.
        max_factor_size: A layer with more inputs or outputs than this has its factor cut into equal diagonal blocks.
            A layer that would need more than four takes AdamW's step.
        orthogonalize: Whether a preconditioned weight takes Muon's step, with Muon's U at a momentum of 0.95, and keeps
            one moment in place of two. A hidden matrix that cannot be preconditioned then takes Muon's step too, and an
            output layer that the model names, or that spans a vocabulary, takes AdamW's.

    Example:
        >>> import torch, fastopt
        >>> model = torch.nn.Linear(8, 2)
        >>> optimizer = fastopt.KFAC(model, lr=1e-3)
        >>> model(torch.randn(4, 8)).square().mean().backward()
        >>> optimizer.step()

    Paper:
        Martens and Grosse, "Optimizing Neural Networks with Kronecker-factored Approximate Curvature", 2015.
        https://arxiv.org/abs/1503.05671
        Agarwal et al., "Disentangling Adaptive Gradient Methods from Learning Rates", 2020.
        https://arxiv.org/abs/2002.11803
        Du and Su, "The Newton-Muon Optimizer", 2026. https://arxiv.org/abs/2604.01472
    """

    _algorithm, _other_algorithms = GRAFTED_KFAC, (ORTHOGONAL_KFAC, MUON, SPLIT_MUON, ADAMW)
    _other_keys = ("damping", "factor_decay")
    _dtypes = checks.FLOATS_AND_COMPLEX
    _needs_the_model = True
    _made_by_attaching = ("_hooks", "_watchdog")
    _listener = forwarded("_hooks", "listener")

    def __init__(
        self,
        model: nn.Module,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        params: ParamsT | None = None,
        damping: float = 0.1,
        factor_decay: float = 0.7,
        curvature_interval: int = 5,
        inverse_interval: int = 10,
        max_factor_size: int = 4096,
        skip_layers: Collection[str | type] = (),
        orthogonalize: bool = False,
        output_layers: Collection[str | type] | None = None,
        split: bool = True,
        process_group: Any = None,
        **options: Any,
    ) -> None:
        checks.model(self._name, model)
        self.model, self._clock, self._overdue, self._ranks = model, Clock(), Overdue(), Ranks(process_group)
        self._refuse_shards()
        self._curvature_interval = checks.integer("curvature_interval", curvature_interval)
        self._inverse_interval = checks.integer("inverse_interval", inverse_interval)
        self._routes = Routing(model, Rules.read(skip_layers, output_layers, split), max_factor_size, orthogonalize)
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"damping": damping, "factor_decay": factor_decay}
        params = model.parameters() if params is None else params
        super().__init__(params, defaults, model=model, **options)
        self._attach()

    @then(end_writing)
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and the curvature if that is due. `.grad` is left as it is.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> optimizer = fastopt.KFAC(model)
            >>> model(torch.randn(4, 8)).square().mean().backward()
            >>> optimizer.step()
        """
        return super().step(closure)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, and the curvature that was measured along with them.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> optimizer = fastopt.KFAC(model)
            >>> model(torch.randn(4, 8)).square().mean().backward()
            >>> optimizer.zero_grad()
            >>> model.weight.grad is None
            True
        """
        self._listener.forget_gradients()
        super().zero_grad(set_to_none)

    @documented_as(Hooks.close)
    def close(self) -> None:
        self._hooks.close()

    def add_param_group(self, param_group: Group) -> None:
        """Add a group of parameters. Those of the model's layers are preconditioned like any others.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> optimizer = fastopt.KFAC(model, params=[model.bias])
            >>> optimizer.add_param_group({"params": [model.weight], "damping": 0.3})
        """
        super().add_param_group(param_group)
        if hasattr(self, "_hooks"):  # and so not in the constructor
            self._follow_model()

    def summary(self) -> str:
        """Return a table of the model's layers, with the method that each gets, why, and the bytes of its state.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> print(fastopt.KFAC(model).summary())
            layer   class   gets   why                                state bytes
            Linear  Linear  K-FAC  factors of 8 inputs and 2 outputs          696
            total                  1 layer gets K-FAC                         696
        """
        self._follow_model()
        called = {layer.module for layer in self._listener.called}

        def why_waiting(layer: Layer) -> str:
            if self._clock.updates == 0 or self.state.get(layer.weight, {}).get(factors.READY):
                return ""
            if layer.module in called:
                return "called, but no inverses yet, as after a zero gradient"
            return "no inverses yet" if self._has_been_loaded else "not yet called on a step that measures"

        sizes = {
            param: summary_table.state_bytes(param, self._member(param, group).slots)
            for group in self.param_groups
            for param in group["params"]
        }
        interim = "Muon" if self._routes.orthogonalize else "AdamW"
        return summary.of_layers(
            self._routes.verdicts(self._params()), sizes, self._routes.with_muon, why_waiting, interim
        )

    # Settings

    @property
    def curvature_interval(self) -> int:
        """The updates between two measurements of the curvature. A new value holds from the next forward pass."""
        return self._curvature_interval

    @curvature_interval.setter
    def curvature_interval(self, interval: int) -> None:
        self._curvature_interval = checks.integer("curvature_interval", interval)
        self._settle_the_clock()

    @property
    def inverse_interval(self) -> int:
        """The updates between two inversions of the curvature."""
        return self._inverse_interval

    @inverse_interval.setter
    def inverse_interval(self, interval: int) -> None:
        self._inverse_interval = checks.integer("inverse_interval", interval)
        self._settle_the_clock()

    def _settings_for(self, algorithm: Algorithm, group: Group) -> Group:
        return group | _FIXED_SETTINGS.get(algorithm, {})

    def _config_for(self, algorithm: Algorithm, group: Group) -> Any:
        checks.NON_NEGATIVE.check("damping", group["damping"])
        checks.FRACTION.check("factor_decay", group["factor_decay"])
        return super()._config_for(algorithm, group)

    def _algorithm_of(self, param: Tensor, group: Group) -> Algorithm:
        return self._routes.algorithm_of(param)

    def _has_many_matrices(self, param: Tensor, group: Group) -> bool:
        return self._routes.has_many_matrices(param)

    def _routing(self) -> list[Any]:
        return [*super()._routing(), self._routes.preconditioned, self._routes.with_muon]

    # The model

    def _attach(self) -> None:
        self._watchdog, self._has_been_loaded = watchdog.Watchdog(), self._clock.updates > 0
        self._hooks, self._has_stepped = Hooks(self._name, self._model, Capture(self._layer_of)), False
        self._schedule_capture()
        self._follow_model()

    def _refuse_shards(self) -> None:
        refuse_shards(self._name, self.model, "Use DDP, or fastopt.Muon or fastopt.AdamW under FSDP2")

    def _follow_model(self, walks_the_modules: bool = True) -> list[Layer]:
        """The layers, which are found again if the model has changed."""
        params, routes = self._params(), self._routes
        if routes.is_outdated(params, walks_the_modules):
            self._refuse_shards()
            found = [verdict.layer for verdict in routes.verdicts(params) if verdict.layer is not None]
            watchdog.warn_of_large_factors(found, params, self._notices)
            routes.adopt(found, params)
            self._overdue.mark(routes.layers)
            if self._listener.close.alive:
                self._listener.attach(routes.layers)
        return routes.layers

    def _layer_of(self, module: nn.Module) -> Layer | None:
        """The layer of a module whose weight has changed, or None if that is only lent, as by `functional_call`."""
        if id(own_weight(module)) not in map(id, self._params()):
            return None
        return next((layer for layer in self._follow_model() if layer.module is module), None)

    def _check_ranks(self) -> None:
        """Wrappers may come after the optimizer is built."""
        wrappers = self._hooks.ddp_wrappers()
        for wrapper in wrappers:
            self._ranks.check_wrapper(wrapper)
        if self._ranks.averages:
            self._notices.of_uneven_inputs(wrappers)
        if not self._has_stepped:
            self._refuse_shards()
            self._ranks.check_same_weights(
                [layer.weight for layer in self._follow_model() if layer.weight.requires_grad]
            )
            self._has_stepped = True

    # A step

    def _is_due(self, interval: int) -> bool:
        return self._clock.updates % interval == 0

    def _schedule_capture(self) -> None:
        self._listener.measures = self._is_due(self.curvature_interval)
        self._listener.active = self._listener.measures or self._is_due(self.inverse_interval)
        self._overdue.mark(self._routes.layers)

    def _settle_the_clock(self) -> None:
        self._clock.settle(iter(factorise.read(self._clock.questions())))
        self._schedule_capture()

    @never_compiled
    def _step(self) -> None:
        self._hooks.refuse_if_closed()
        self._refuse_capture(self.param_groups[0]["params"])
        self._refuse_flat_buffers()
        self._check_ranks()
        self._parts()  # which checks the groups' settings
        params, groups = self._params_and_groups()
        # Walking all modules takes long, so it is done only where a new one's hook would be missed.
        is_before_measuring = (self._clock.updates + 1) % self.curvature_interval == 0
        layers = [layer for layer in self._follow_model(is_before_measuring) if layer.is_stepped]
        places = first_places(params)
        group_of = {layer: self.param_groups[groups[places[id(layer.weight)]]] for layer in layers}
        with torch.no_grad(), full_precision(*{param.device for param in params}):
            refresh, peak = self._refresh(group_of)

        host_states: dict[int, Any] = {
            places[key]: each.split for key, each in self._routes.with_muon.items() if key in places
        }
        for layer in layers:
            inverses = factors.inverses_in(layer, refresh.entries.get(layer) or self.state[layer.weight])
            host_states[places[id(layer.weight)]] = _HostState(inverses)
        if not self._routes.orthogonalize:
            ready = (place for place, state in host_states.items() if state.inverses is not None)
            self._routes.preconditioned = frozenset(id(params[place]) for place in ready)

        was_skipped = self._update(host_states)()
        is_skipped = peak is not None and not math.isfinite(peak)
        if refresh.is_due and was_skipped is not None:
            is_in_doubt = self.skip_nonfinite and (self._clipper.group is not None or (peak or 0) > clipping.SAFE_PEAK)
            is_skipped, was_skipped = is_in_doubt and differs(was_skipped), None
        if is_skipped:
            FactorRefresh(self._outdated(group_of), self.state, self._ranks).commit(None)
        else:
            self._commit(refresh, was_skipped)
        self._listener.reset()
        self._schedule_capture()
        if is_skipped:
            return

        is_all_adamw = not layers and not self._routes.with_muon and any(param.grad is not None for param in params)
        trained = [layer for layer in layers if layer.weight.requires_grad]
        silent = self._watchdog.warnings(trained, refresh.stale, self.state, self.curvature_interval)
        silent += [watchdog.NOTHING] if is_all_adamw else []
        for message in (*refresh.warnings, *silent):
            self._writing.end()  # a warning that is raised as an error says so itself
            self._notices.say(message)

    def _outdated(self, groups: dict[Layer, Group]) -> dict[Layer, Group]:
        """The layers whose state lacks its factors, or has them on another device."""
        return {
            each: groups[each] for each in groups if not factors.is_conformed(each, self.state.get(each.weight, {}))
        }

    def _refresh(self, groups: dict[Layer, Group]) -> tuple[FactorRefresh, float | None]:
        """This update's new entries of the state, and `clipping.peak_before_a_step` if that has been read."""
        outdated, peak = self._outdated(groups), None
        if not all(self.state.get(layer.weight) for layer in outdated):
            self._follow_replaced_parameters()
        if self._is_due(self.curvature_interval) or self._is_due(self.inverse_interval):
            refresh, grads = self._start_refreshing(groups), (param.grad for param in self._params())
            peak_on_device = clipping.peak_before_a_step(grads, self.skip_nonfinite, scale_and_overflow(self)[1])
            peaks = [] if peak_on_device is None else [peak_on_device.to(working_dtype(peak_on_device.dtype))]
            answers = iter(factorise.read([*self._clock.questions(), *peaks, *refresh.questions()]))
            is_on_time = self._clock.settle(answers)
            peak = next(answers) if peaks else None
            if is_on_time and math.isfinite(peak or 0):
                refresh.settle(answers, self._routes.orthogonalize)
                return refresh, peak

        overdue = {
            layer: group for layer, group in groups.items() if layer.is_overdue and layer.weight.grad is not None
        }
        refresh = FactorRefresh(outdated | overdue, self.state, self._ranks)
        if overdue:
            refresh.make_up(self._listener.sums(), self._overdue)
        return refresh, peak

    def _start_refreshing(self, groups: dict[Layer, Group]) -> FactorRefresh:
        refresh, inverts = FactorRefresh(groups, self.state, self._ranks), self._is_due(self.inverse_interval)
        refresh.is_due = True
        if self._is_due(self.curvature_interval):
            refresh.measure(self._listener.sums(), self._watchdog.misses)
        else:
            refresh.make_up(self._listener.sums(), self._overdue)
        if inverts or refresh.unheard - self._watchdog.reported:
            refresh.ask_for_stale_layers(self._watchdog.misses)
        if inverts:
            refresh.invert(
                {layer: self._rounding_error(layer, groups[layer]) for layer in groups}, self._routes.orthogonalize
            )
        return refresh

    def _commit(self, refresh: FactorRefresh, was_skipped: Tensor | None) -> None:
        with torch.no_grad():
            refresh.commit(was_skipped)
        self._watchdog.misses.update(refresh.misses)
        if refresh.missed is not None:
            self._overdue = Overdue(layer.weight for layer in refresh.missed)
        for layer in refresh.late:
            self._overdue.made_up_for(layer, was_skipped)
        self._clock.advance(was_skipped)

    def _rounding_error(self, layer: Layer, group: Group) -> float:
        weight: Any = layer.weight
        dtypes = [
            weight.dtype,
            getattr(weight.grad, "dtype", weight.dtype),
            self._listener.dtypes.get(layer, weight.dtype),
        ]
        return rounding.relative_error(dtypes, self._formats.has_8_bit_moments(weight, group))

    # Checkpoints

    def _fill_state(self) -> None:
        layers = self._follow_model()
        super()._fill_state()
        for layer in layers:
            if state := self.state.get(layer.weight):
                state.update(factors.conformed(layer, state))

    def _save_own(self, state_dict: StateDict) -> None:
        super()._save_own(state_dict)
        self._settle_the_clock()
        places = first_places(self._params())
        overdue = [places[id(weight)] for weight in self._overdue.weights() if id(weight) in places]
        kfac_checkpoint.put_updates(state_dict["param_groups"], self._clock.updates, overdue)

    def _load(self, state_dict: StateDict) -> None:
        """Each weight goes on with the step that it was taking."""
        own = self._routes.saved
        try:
            super()._load(state_dict)
        except BaseException:
            self._routes.saved = own
            self._follow_model()
            raise

    def _read_own(self, state_dict: StateDict) -> Reading:
        updates, overdue = kfac_checkpoint.take_updates(state_dict["param_groups"])
        saved = dict(validation.saved_states(self.param_groups, state_dict))
        if self._routes.orthogonalize:
            self._routes.saved = orthogonal.SavedRoutes.of(saved)
        layers, params = self._follow_model(), self._params()
        for member in self._members():
            kfac_checkpoint.match_moments(saved[member.param], member.slots)
        with_factors = [layer for layer in layers if factors.are_in(layer, saved[layer.weight])]
        for layer in with_factors:
            if problem := factors.validation_error(layer, saved[layer.weight]):
                raise ValueError(f"for layer {layer.name!r}, {problem}; match max_factor_size")

        def commit() -> None:
            for layer in with_factors:
                self.state[layer.weight].update(factors.conformed(layer, self.state[layer.weight]))
            self._clock, self._watchdog, self._has_been_loaded = Clock(updates), watchdog.Watchdog(), True
            self._overdue = Overdue(params[place] for place in overdue)
            self._listener.reset()
            self._schedule_capture()

        return super()._read_own(state_dict)._replace(commit=commit)
