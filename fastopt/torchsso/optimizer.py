"""SecondOrderOptimizer: its settings, and the order of one call of `step`."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from fastopt.compat import grad_scaler
from fastopt.compat.dynamo import never_compiled
from fastopt.compat.matmul_precision import full_precision
from fastopt.compat.optimizer import then
from fastopt.core import checks
from fastopt.core.checkpoint import Reading, StateDict
from fastopt.core.declarations import Group, Slot
from fastopt.core.docstrings import documented, documented_as
from fastopt.core.formats import Formats
from fastopt.core.optimizer import Optimizer, forwarded, run_closure
from fastopt.core.state import Member
from fastopt.core.writing import end_writing
from fastopt.curvature import factorise
from fastopt.curvature.hooks import Hooks, refuse_shards
from fastopt.curvature.layers import is_batch_norm
from fastopt.first_order import float32_weights
from fastopt.first_order.base import FirstOrderOptimizer
from fastopt.torchsso import checkpoint, config, gauss_newton
from fastopt.torchsso.capture import Recorder
from fastopt.torchsso.cycle import CycleSums
from fastopt.torchsso.layer import ModelLayer
from fastopt.torchsso.model import layers_of
from fastopt.torchsso.precondition import Preconditioner
from fastopt.torchsso.ranks import OneProcess
from fastopt.torchsso.refresh import CurvatureRefresh
from fastopt.torchsso.update import ChainUpdate

_SLOTS = (Slot("momentum_buffer"), Slot("grad_ema"))
_UNREGULARISED = {"l2_reg": 0.0, "weight_decay": 0.0, "normalizing_weights": False}


@documented
class SecondOrderOptimizer(Optimizer):
    """Multiplies each layer's gradient by the inverse of its damped, running curvature. It replaces torchsso's class.

    The loss must be a mean over the batch. Each module with parameters becomes one group. For new work, use `KFAC`.

    Formula:
        d = g + l2_reg · θ, and then momentum, the average and LARS, each if its type is "raw"
        d ← P(d) = (C + (damping + l2_reg) · I)⁻¹ d, for the curvature C. "Kron" splits the damping between two factors
        d ← d + weight_decay · θ, and then momentum, the average, bias correction and LARS, if "preconditioned"
        θ ← θ − lr · d

    Args:
        model: The module to train. The optimizer puts hooks on its layers.
        curv_type: `"Cov"` for the covariance of per-sample gradients, `"Fisher"` for the same with the model's own
            labels, or `"Hessian"` for the Gauss-Newton matrix.
        curv_shapes: A mapping from names of modules or of their classes to `"Kron"` (two Kronecker factors), `"Diag"`
            (a value for each parameter) or `""` (the full block).
        curv_kwargs: A mapping with any of `damping` (1e-7, which is too small for most networks), `ema_decay` (1, the
            weight of the new batch in the running curvature), `use_max_ema` and `use_sqrt_ema` (whether `"Diag"`
            inverts the running maximum, and its square root) and `pi_type` (only `"tracenorm"`).
        momentum: μ in m ← μ · m + d.
        momentum_type: `"raw"` to apply momentum before P, or `"preconditioned"` to apply it afterwards.
        grad_ema_decay: α, the weight of the new value in a running average of d. At 1 there is no average.
        grad_ema_type: `"raw"` or `"preconditioned"`, for that average.
        l2_reg: The L2 penalty, which is added to the gradient and to the damping.
        weight_decay: The decay that is added after P.
        normalizing_weights: Whether to rescale each weight to the norm `weight_scale` after an update.
        weight_scale: That norm. `None` is the square root of twice the weight's number of rows.
        acc_steps: The number of calls of `step(closure)` whose mean makes one update.
        non_reg_for_bn: Whether BatchNorm layers are spared the penalty, the decay and the rescaling.
        bias_correction: Whether to multiply d by κ / (1 − (1 − α)ᵗ), where κ is 1 − (1 − ema_decay)ᵗ, or its root with
            `use_sqrt_ema`. This is a warm-up, and not Adam's correction.
        lars: Whether to give d the norm of θ, if that is above 0.01.
        lars_type: `"raw"` or `"preconditioned"`, for that scaling.
        update_inv: Whether to form new inverses. It is also an attribute, which you may change during a run.
        precondition_grad: Whether to apply P. It is an attribute too.
        backend: `"auto"` runs the Triton kernels on an NVIDIA GPU, and the pure-PyTorch reference elsewhere. `"triton"`
            or `"reference"` insists on one of them. This class has no compiled form.
        kl_clip: If it is given, every d is multiplied after P by min(1, √(kl_clip / Σ lr² · ⟨P(d), d⟩)).
        scaler: A `GradScaler`. The closure scales its loss and may call `unscale_` to clip, and `step` does the rest.

    Example:
        >>> import torch, fastopt
        >>> model = torch.nn.Linear(8, 2)
        >>> optimizer = fastopt.SecondOrderOptimizer(model, "Cov", {"Linear": "Kron"}, {"damping": 0.1})
        >>> model(torch.randn(4, 8)).square().mean().backward()
        >>> optimizer.step()

    Paper:
        Martens and Grosse, "Optimizing Neural Networks with Kronecker-factored Approximate Curvature", 2015.
        https://arxiv.org/abs/1503.05671
    """

    update_inv, precondition_grad = forwarded("_progress", "update_inv"), forwarded("_progress", "precondition_grad")
    compensate = forwarded("_keeper", "formats", "compensate")
    _backends = ("auto", "triton", "reference")  # its time is that of its matrix products, so nothing is compiled
    _ranks = OneProcess()
    _needs_the_model = True
    _made_by_attaching = ("_hooks", "_preconditioner")
    _listener = forwarded("_hooks", "listener")

    def __init__(
        self,
        model: nn.Module,
        curv_type: str,
        curv_shapes: Mapping[str, str] | None,
        curv_kwargs: Mapping[str, Any] | None,
        lr: float | Tensor = 0.01,
        momentum: float = 0.0,
        momentum_type: str = "preconditioned",
        grad_ema_decay: float = 1.0,
        grad_ema_type: str = "raw",
        l2_reg: float = 0.0,
        weight_decay: float = 0.0,
        normalizing_weights: bool = False,
        weight_scale: float | None = None,
        acc_steps: int = 1,
        non_reg_for_bn: bool = False,
        bias_correction: bool = False,
        lars: bool = False,
        lars_type: str = "preconditioned",
        update_inv: bool = True,
        precondition_grad: bool = True,
        *,
        curvature_interval: int = 1,
        inverse_interval: int = 1,
        kl_clip: float | None = None,
        skip_layers: Collection[str | type] = (),
        scaler: torch.amp.GradScaler | None = None,
        compensate: bool = True,
        **options: Any,
    ) -> None:
        checks.model(self._name, model)
        self.model, self.scaler = model, scaler
        self.curv_type = checks.choice("curv_type", curv_type, ("Cov", "Fisher", "Hessian"))
        self.acc_steps, self.kl_clip = acc_steps, kl_clip
        self.curvature_interval, self.inverse_interval = curvature_interval, inverse_interval
        self._progress = checkpoint.Progress(update_inv, precondition_grad)
        self._check_attributes()
        defaults = config.curvature_settings(curv_kwargs) | {
            "lr": lr,
            "momentum": momentum,
            "momentum_type": momentum_type,
            "grad_ema_decay": grad_ema_decay,
            "grad_ema_type": grad_ema_type,
            "l2_reg": l2_reg,
            "weight_decay": weight_decay,
            "normalizing_weights": normalizing_weights,
            "weight_scale": weight_scale,
            "bias_correction": bias_correction,
            "lars": lars,
            "lars_type": lars_type,
        }
        self._check_group(defaults)
        self._refuse_shards()
        found = layers_of(model, checks.mapping("curv_shapes", curv_shapes), skip_layers)
        self._layers = [layer for layer, _ in found]
        unregularised = _UNREGULARISED if checks.flag("non_reg_for_bn", non_reg_for_bn) else {}
        groups = [
            {"params": params} | (unregularised if is_batch_norm(layer.module) else {}) for layer, params in found
        ]
        super().__init__(groups, defaults, Formats(compensate), model=model, **options)
        has_matrices = any(layer.shape and not layer.keeps_maxima for layer in self._layers)
        if has_matrices and (defaults["use_max_ema"] or defaults["use_sqrt_ema"]):
            self._notices.say("use_max_ema and use_sqrt_ema act on Diag only; Kron and full blocks ignore them.")
        self._attach()

    def _attach(self) -> None:
        recorder = Recorder(self._layers, self.model, self.scaler, ordinary=self.curv_type == "Cov")
        self._hooks, self._has_stepped = Hooks(self._name, self._model, recorder), False
        self._preconditioner = Preconditioner()
        self._schedule_capture()

    @documented_as(Hooks.close)
    def close(self) -> None:
        self._hooks.close()

    def is_updated(self) -> bool:
        """Return whether the last cycle of `acc_steps` calls is complete, so that no gradient waits for an update.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> optimizer = fastopt.SecondOrderOptimizer(model, "Cov", {}, {"damping": 0.1}, acc_steps=2)
            >>> optimizer.step(lambda: model(torch.randn(4, 8)).square().mean().backward())
            >>> optimizer.is_updated()
            False
        """
        return self._progress.sums.calls == 0

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients. The sums of an unfinished cycle of `acc_steps` calls are kept.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> optimizer = fastopt.SecondOrderOptimizer(model, "Cov", {"Linear": "Kron"}, {"damping": 0.1})
            >>> model(torch.randn(4, 8)).square().mean().backward()
            >>> optimizer.zero_grad()
            >>> model.weight.grad is None
            True
        """
        self._listener.forget_gradients()
        super().zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters from outside the model. They get no curvature.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> optimizer = fastopt.SecondOrderOptimizer(model, "Cov", {"Linear": "Kron"}, {"damping": 0.1})
            >>> optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(()))]})
        """
        super().add_param_group(param_group)
        if len(self._layers) < len(self.param_groups):
            self._layers.append(ModelLayer(f"group {len(self._layers)}", None, []))

    @then(end_writing)
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Run the closure, and update the parameters on every `acc_steps`-th call. `.grad` then holds d.

        Args:
            closure: A function that clears the gradients and runs the forward and backward passes. Without one, the
                update is made at once, from `.grad` and the statistics of its backward passes.

        Returns:
            What `closure` returned, or `None`.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> optimizer = fastopt.SecondOrderOptimizer(model, "Cov", {"Linear": "Kron"}, {"damping": 0.1})
            >>> def closure():
            ...     optimizer.zero_grad()
            ...     model(torch.randn(4, 8)).square().mean().backward()
            >>> optimizer.step(closure)
        """
        self._begin(closure is not None)
        result = run_closure(closure)
        self._finish(result, closure is not None)
        return result

    @never_compiled
    @documented_as(FirstOrderOptimizer.float32_state_dict)
    def float32_state_dict(self, model: nn.Module) -> dict[str, Any]:
        self._follow_replaced_parameters()
        float32_weights.add_stray_remainders(self._params(), self.state, self._overwrites)
        return float32_weights.state_dict(model, self._float32_weight)

    def _prepare_to_write_state(self) -> None:
        super()._prepare_to_write_state()
        float32_weights.add_stray_remainders(self._params(), self.state, self._overwrites)

    def _float32_weight(self, param: Tensor) -> Tensor:
        return float32_weights.exact_in(self.state, self._overwrites)(param)

    @never_compiled
    @documented_as(FirstOrderOptimizer.load_float32_state_dict)
    def load_float32_state_dict(self, model: nn.Module, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        return float32_weights.load(model, state_dict, strict, self._remainders(), self._overwrites)

    # Checks

    def _config(self, group: Group) -> Any:
        return config.group_config(group, self._progress.updates + 1)

    def _member(self, param: Tensor, group: Group) -> Member:
        return Member(param, group, (*_SLOTS, *self._keeper.formats.slots_of_weight(param)))

    def _check_attributes(self) -> None:
        for name in ("acc_steps", "curvature_interval", "inverse_interval"):
            checks.integer(name, getattr(self, name))
        for name in ("update_inv", "precondition_grad"):
            checks.flag(name, getattr(self, name))
        if self.kl_clip is not None:
            checks.POSITIVE.check("kl_clip", self.kl_clip)

    def _refuse_shards(self) -> None:
        refuse_shards(self._name, self.model, "Give each rank the whole model and use DistributedSecondOrderOptimizer")

    def _check_first_step(self) -> None:
        """Wrappers may come after the optimizer is built."""
        if grad_scaler.is_stepping():
            raise self._scaler_step_error()
        self._refuse_shards()
        self._check_ddp()

    def _check_ddp(self) -> None:
        for wrapper in self._hooks.ddp_wrappers():
            if wrapper.process_group.size() > 1 and set(wrapper.parameters()).intersection(self._params()):
                raise RuntimeError(
                    "Under DDP each rank would build its own curvature, and the ranks would drift apart. "
                    "Use DistributedSecondOrderOptimizer, which needs no DDP, or KFAC."
                )

    def _scaler_step_error(self) -> Exception:
        return RuntimeError(
            f"scaler.step(optimizer) cannot unscale the curvature. Pass scaler= to {self._name}, scale the "
            "loss in the closure, and call optimizer.step(closure)."
        )

    # One call

    def _schedule_capture(self) -> None:
        self._listener.active = self._progress.updates % self.curvature_interval == 0

    @never_compiled
    def _begin(self, has_closure: bool) -> None:
        self._hooks.refuse_if_closed()
        self._writing.refuse_if_interrupted(self._name)
        if not self._has_stepped:
            self._check_first_step()
            self._has_stepped = True
        self._refuse_capture(self.param_groups[0]["params"])
        self._refuse_flat_buffers()
        self._check_attributes()
        self._follow_model()
        self._schedule_capture()
        self._listener.scaler = self.scaler
        if has_closure:
            self._listener.reset()

    def _follow_model(self) -> None:
        """A layer's curvature is part of its state, and starts afresh when that does."""
        for layer, group in zip(self._layers, self.param_groups):
            has_started_afresh = layer.follow(group["params"])
            if has_started_afresh:
                self._progress.sums.statistics.pop(layer, None)
            if layer.running is not None and not any(map(self.state.get, group["params"])):
                self._follow_replaced_parameters()
                if not any(map(self.state.get, group["params"])):
                    layer.forget()

    def _fill_state(self) -> None:
        self._follow_model()  # while it still shows what has been cleared
        super()._fill_state()

    def _add_curvature_passes(self, output: Tensor, passes: Iterable[Any], is_exact: bool) -> None:
        """`passes` is not started on an update that captures nothing."""
        if self._listener.active:
            if is_exact:
                if message := gauss_newton.warning_of_many_passes(output):
                    self._notices.say(message)
                passes = gauss_newton.with_random_signs(passes, output.device, self._seed_of_this_call())
            self._listener.run_passes(output, passes)
        self._listener.passes_run = True

    def _seed_of_this_call(self) -> int:
        """A resumed run draws the same signs, and the global generator is left alone."""
        return self._progress.updates * self.acc_steps + self._progress.sums.calls

    @never_compiled
    def _finish(self, result: Any, has_closure: bool) -> None:
        grads = {p: p.grad for p in self._params() if p.requires_grad and p.grad is not None}
        try:
            if self.curv_type == "Hessian" and has_closure:
                loss, output = gauss_newton.loss_and_output(result, grads.values())
                passes = gauss_newton.passes(loss, output, grad_scaler.scale_of(self.scaler))
                self._add_curvature_passes(output, passes, is_exact=True)
        finally:
            for param, grad in grads.items():
                if grad.requires_grad:  # its graph would otherwise live on, in a cycle with the parameter
                    grads[param] = param.grad = grad.detach()
        if self.curv_type != "Cov" and not self._listener.passes_run:
            wanted = "get_closure_for_fisher(...)" if self.curv_type == "Fisher" else "a closure"
            raise RuntimeError(f"With curv_type={self.curv_type!r}, step() must be given {wanted}.")
        self._check_ddp()  # which the closure's passes may have shown
        self._model.refuse_if_only_newer_ones_train(self._name, self._params())
        for param, grad in grads.items():
            checks.steppable(self._name, param, self._dtypes)
            checks.gradient(self._name, param, grad, self._dtypes)
        configs = list(map(self._config, self.param_groups))

        for message in self._listener.warnings():
            self._notices.say(message)

        progress = self._progress
        with torch.no_grad(), full_precision(self._params()[0].device):
            grad_scaler.undo_unscale(self.scaler, self, list(grads.values()))
            sums = CycleSums(1, grads, self._listener.statistics() if self._listener.active else {})
            if has_closure and (self.acc_steps > 1 or progress.sums.calls):
                sums = progress.sums.plus(sums)
                if sums.calls < self.acc_steps:
                    progress.sums = sums
                    self._listener.forget_gradients()
                    return
            failed = self._update(sums, configs)
        self._listener.forget_gradients()
        if has_closure:
            progress.sums = CycleSums()
        self._schedule_capture()
        for message in failed:
            self._writing.end()  # a warning that is raised as an error says so itself
            self._notices.say(message)

    # One update

    def _update(self, sums: CycleSums, configs: list[Any]) -> list[str]:
        """Make one update and return its warnings, which must not interrupt it even where they are errors."""
        ranks, recorder, grouped = self._ranks, self._listener, list(zip(self._layers, self.param_groups))
        scale = grad_scaler.scale_of(self.scaler)
        overflow = None if scale is None else sums.overflowed(scale)
        sums, overflow = ranks.gathered(grouped, sums, overflow, recorder.active)
        owned = dict(grouped[index] for index in ranks.owned(self._layers))
        due = self.update_inv and self._progress.updates % self.inverse_interval == 0
        refresh = CurvatureRefresh(owned, sums, recorder.active, due)

        scaling = [] if scale is None else [cast(Tensor, overflow), scale]
        answers = iter(factorise.read(scaling + refresh.questions()))  # the update's one wait for the device
        overflowed, loss_scale = (False, 1.0) if scale is None else (next(answers), next(answers))
        if not overflowed:
            refresh.settle(answers)
            inverses = refresh.preconditioners() if self.precondition_grad else {}
            factor = 1 / (sums.calls * loss_scale)
            update = ChainUpdate(owned, dict(zip(self._layers, configs)), sums, inverses, factor, self.kl_clip)
            with self._planned(update.operands) as plan:
                update.try_kernels(plan, self.backend)
                self._writing.begin()
                refresh.commit()
                update.run(plan, self._preconditioner, functools.partial(ranks.total, grouped))
            self._progress.updates += 1
            ranks.share_parameters(grouped)
            self._overwrites.note_step(plan.with_remainders)
        if overflow is not None:
            grad_scaler.update(self.scaler, self, overflow)
        return refresh.warnings(recorder.differentiated)

    # Checkpoints

    def _run(self) -> checkpoint.RunState:
        owned, rank_and_size = self._ranks.owned(self._layers), self._ranks.rank_and_size()
        return checkpoint.RunState(
            self._layers, self.param_groups, owned, rank_and_size, self.acc_steps, self._progress
        )

    def _stateful_groups(self) -> list[Group]:
        return [self.param_groups[index] for index in self._ranks.owned(self._layers)]

    def _save_own(self, state_dict: StateDict) -> None:
        self._follow_model()
        checkpoint.extend(self._run(), state_dict)

    def _read_own(self, state_dict: StateDict) -> Reading:
        self._follow_model()
        common, take_on = checkpoint.parsed(self._run(), state_dict)

        def commit() -> None:
            take_on()
            self._listener.forget_gradients()
            self._listener.reset()
            self._schedule_capture()

        return Reading(common, commit)


grad_scaler.refuse_the_question(SecondOrderOptimizer, SecondOrderOptimizer._scaler_step_error)
