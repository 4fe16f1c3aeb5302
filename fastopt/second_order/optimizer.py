"""SecondOrderOptimizer: its closures, its cycle of calls, and the order of an update."""

import itertools
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastopt.compat import ddp, grad_scaler
from fastopt.compat.dynamo import never_compiled
from fastopt.compat.modules import is_batch_norm
from fastopt.compat.tensors import norm_of_each
from fastopt.core import checks, sharding
from fastopt.core.declarations import Slot
from fastopt.core.optimizer import Group, Optimizer
from fastopt.second_order import checkpoint, config, gauss_newton
from fastopt.second_order.block import Block
from fastopt.second_order.capture import Recorder, full_precision
from fastopt.second_order.cycle import Sums
from fastopt.second_order.model import blocks_of
from fastopt.second_order.precondition import Preconditioner
from fastopt.second_order.refresh import Refresh
from fastopt.second_order.update import Update

_UNCALLED = (
    "Layer {!r} got a gradient without being called, so its preconditioner is the identity. "
    "Name it in skip_layers to silence this."
)


class SecondOrderOptimizer(grad_scaler.RefusesScalerStep, Optimizer):
    """Multiplies each layer's gradient by the inverse of its damped, running curvature; replaces torchsso's.

    `curv_type` is "Cov", "Fisher" or "Hessian" (Gauss-Newton), and `curv_shapes` maps a layer's class name to
    "Kron" (K-FAC: Martens and Grosse, 2015), "Diag" or "" for a full block. The loss must be a mean over the
    batch. docs/second-order.md describes every argument.
    """

    def __init__(
        self,
        model: nn.Module,
        curv_type: str,
        curv_shapes: Mapping[str, str] | None,
        curv_kwargs: dict[str, Any] | None,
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
        backend: str = "auto",
        compensate: bool = True,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"{self._name} takes the model, an nn.Module, not a {type(model).__name__}.")
        self.model, self.scaler = model, scaler
        self.curv_type = checks.choice("curv_type", curv_type, ("Cov", "Fisher", "Hessian"))
        self.update_inv, self.precondition_grad = update_inv, precondition_grad
        self.acc_steps, self.kl_clip = acc_steps, kl_clip
        self.curvature_interval, self.inverse_interval = curvature_interval, inverse_interval
        self._check_attributes()
        self._progress = checkpoint.Progress()
        self._warned: set[str] = set()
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
        self._check_parameters(model.parameters())
        found = blocks_of(model, curv_shapes or {}, skip_layers)
        self._blocks = [block for block, _ in found]
        unregularised = {"l2_reg": 0.0, "weight_decay": 0.0, "normalizing_weights": False} if non_reg_for_bn else {}
        groups = [{"params": params} | (unregularised if is_batch_norm(b.module) else {}) for b, params in found]
        super().__init__(groups, defaults, backend, compensate)
        has_matrices = any(block.is_matrix for block in self._blocks)
        if has_matrices and (defaults["use_max_ema"] or defaults["use_sqrt_ema"]):
            self._warn_once("use_max_ema and use_sqrt_ema act on Diag only; Kron and full blocks ignore them.")
        self._attach()

    def _attach(self) -> None:
        self._preconditioner, self._has_stepped = Preconditioner(), False
        self._recorder = Recorder(self._blocks, self.model, self.scaler, ordinary=self.curv_type == "Cov")
        self._schedule_capture()

    def close(self) -> None:
        """Remove the hooks from the model, as dropping the optimizer does. It cannot step afterwards."""
        self._recorder.close()
        self._recorder.reset()

    def is_updated(self) -> bool:
        """Whether no cycle of `acc_steps` calls is part-way through."""
        return self._progress.sums.calls == 0

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._recorder.forget_gradients()
        super().zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters from outside the model. Their preconditioner is the identity."""
        super().add_param_group(param_group)
        if len(self._blocks) < len(self.param_groups):
            self._blocks.append(Block(f"group {len(self._blocks)}", None, []))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Run `closure`, which clears the gradients and runs forward and backward, and return its result.

        Every `acc_steps`-th call updates. Without a closure it updates at once, from `.grad` and the
        statistics of the last backward pass.
        """
        self._begin(closure is not None)
        result = self._run_closure(closure)
        self._finish(result, closure is not None)
        return result

    # Checks

    def _config(self, group: Group) -> Any:
        return config.group_config(group, self._progress.updates + 1)

    def _slots(self, group: Group) -> Sequence[Slot]:
        return (Slot("momentum_buffer"), Slot("grad_ema"))

    def _check_attributes(self) -> None:
        for name in ("acc_steps", "curvature_interval", "inverse_interval"):
            checks.integer(name, getattr(self, name))
        if self.kl_clip is not None:
            checks.POSITIVE.check("kl_clip", self.kl_clip)

    def _check_parameters(self, params: Iterable[Tensor]) -> None:
        for param in params:
            checks.not_flattened(self._name, param)
            if sharding.is_sharded_type(param):
                raise RuntimeError(
                    f"{self._name} needs whole layers, not FSDP2's or other DTensor shards. Give each rank the whole "
                    "model and use DistributedSecondOrderOptimizer."
                )

    def _check_wrappers(self) -> None:
        """Once, at the first step. A DDP wrapper outside the model shows only when the layers run inside it."""
        self._refuse_a_calling_scaler()
        self._check_parameters(self.model.parameters())
        inside = (module for module in self.model.modules() if isinstance(module, nn.parallel.DistributedDataParallel))
        self._refuse_ddp([*inside, *ddp.reducing_in_python(self._listing()[0])])

    def _refuse_ddp(self, wrappers: Iterable[Any]) -> None:
        for wrapper in wrappers:
            if wrapper.process_group.size() > 1 and set(wrapper.parameters()).intersection(self._listing()[0]):
                raise RuntimeError(
                    "Under DDP each rank would build its own curvature, and the ranks would drift apart. "
                    "Use DistributedSecondOrderOptimizer, which needs no DDP."
                )

    def _scaler_step_error(self) -> Exception:
        return RuntimeError(
            f"scaler.step(optimizer) cannot unscale the curvature. Pass scaler= to {self._name}, scale the "
            "loss in the closure, and call optimizer.step(closure)."
        )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    # One call

    def _schedule_capture(self) -> None:
        self._recorder.active = self._progress.updates % self.curvature_interval == 0

    @never_compiled
    def _begin(self, has_closure: bool) -> None:
        if not self._recorder.close.alive:
            raise RuntimeError(f"This {self._name} has been closed. Build a new one, and load its state_dict().")
        if not self._has_stepped:
            self._check_wrappers()
            self._has_stepped = True
        self._refuse_capture(self.param_groups[0]["params"])
        self._check_attributes()
        self._follow_model()
        self._schedule_capture()
        self._recorder.scaler = self.scaler
        if has_closure:
            self._recorder.reset()

    def _follow_model(self) -> None:
        for block, group in zip(self._blocks, self.param_groups):
            roles = list(block.roles)
            block.follow(group["params"])
            if roles != list(block.roles):
                self._progress.sums.statistics.pop(block, None)

    def _add_curvature_passes(self, output: Tensor, passes: Iterable[Any], shared_labels: bool) -> None:
        """`passes` is not started on an update that captures nothing."""
        if self._recorder.active:
            later = itertools.dropwhile(lambda module: module is not self._blocks[0].module, self.model.modules())
            next(later, None)
            if shared_labels and any(is_batch_norm(module) and module.training for module in later):
                self._warn_once(
                    "A BatchNorm layer in training mode couples the samples, so the exact Fisher and Gauss-Newton "
                    "passes understate the curvature of the layers before it. Use 'Fisher' with approx_type='mc'."
                )
            self._recorder.run_passes(output, passes)
        self._recorder.passes_run = True

    @never_compiled
    def _finish(self, result: Any, has_closure: bool) -> None:
        grads = {p: p.grad for p in self._listing()[0] if p.requires_grad and p.grad is not None}
        try:
            if self.curv_type == "Hessian" and has_closure:
                loss, output = gauss_newton.loss_and_output(result, grads.values())
                passes = gauss_newton.passes(loss, output, grad_scaler.scale_of(self.scaler))
                self._add_curvature_passes(output, passes, shared_labels=True)
        finally:
            for param, grad in grads.items():
                if grad.requires_grad:  # its graph would otherwise live on, in a cycle with the parameter
                    grads[param] = param.grad = grad.detach()
        if self.curv_type != "Cov" and not self._recorder.passes_run:
            wanted = "get_closure_for_fisher(...)" if self.curv_type == "Fisher" else "a closure"
            raise RuntimeError(f"With curv_type={self.curv_type!r}, step() must be given {wanted}.")
        self._refuse_ddp(self._recorder.ddp_wrappers)
        for param, grad in grads.items():
            checks.steppable(self._name, param, self._dtypes)
            checks.gradient(self._name, param, grad, self._dtypes)
        configs = list(map(self._config, self.param_groups))

        for name in self._recorder.altered:
            self._warn_once(
                f"Layer {name!r} does not compute what its base class does, which its curvature assumes. "
                "Name it in skip_layers if the difference matters."
            )
        if self._recorder.accumulated:
            self._warn_once(
                "Several backward passes were summed in .grad, but the curvature is of the last one's loss alone, "
                "which must be an undivided mean. Add the losses first, or accumulate with acc_steps and step(closure)."
            )
        self._recorder.forget_gradients()

        progress = self._progress
        with torch.no_grad(), full_precision(self._listing()[0][0].device):
            grad_scaler.undo_unscale(self.scaler, self, list(grads.values()))
            sums = Sums(1, grads, self._recorder.statistics() if self._recorder.active else {})
            if has_closure and (self.acc_steps > 1 or progress.sums.calls):
                sums = progress.sums.plus(sums)
                if sums.calls < self.acc_steps:
                    progress.sums = sums
                    return
            failed = self._update(sums, configs)
        if has_closure:
            progress.sums = Sums()
        self._schedule_capture()
        for message in failed:
            self._warn_once(message)

    # One update

    def _update(self, sums: Sums, configs: list[Any]) -> list[str]:
        """Returns its warnings, which must not interrupt it even where they are errors."""
        scale = grad_scaler.scale_of(self.scaler)
        overflow = None if scale is None else _overflowed(list(sums.grads.values()), scale)
        sums, overflow = self._gathered(sums, overflow)
        owned = dict(list(zip(self._blocks, self.param_groups))[self._owned()])
        groups = {block: group for block, group in owned.items() if any(p in sums.grads for p in group["params"])}
        statistics = sums.mean_statistics()
        uncalled = [b for b in groups if b.shape is not None and self._recorder.active and b not in statistics]
        curved = {block: group for block, group in groups.items() if block.shape is not None and block not in uncalled}
        due = self.update_inv and self._progress.updates % self.inverse_interval == 0
        refresh = Refresh(curved, statistics, due)

        answers = iter(_read(([] if scale is None else [overflow, scale]) + refresh.questions()))
        overflowed, loss_scale = (False, 1.0) if scale is None else (next(answers), next(answers))
        if not overflowed:
            refresh.settle(answers)
            inverses = {block: refresh.inverse_of(block) for block in curved if self.precondition_grad}
            update = Update(
                owned, dict(zip(self._blocks, configs)), sums, inverses, 1 / (sums.calls * loss_scale), self.kl_clip
            )
            with self._planned(update.operands) as plan:
                update.try_kernels(plan, self.backend)
                refresh.commit()
                update.run(plan, self._preconditioner, self._sum_over_ranks)
            self._progress.updates += 1
            self._share_parameters()
        if overflow is not None:
            grad_scaler.update(self.scaler, self, overflow)
        return [_UNCALLED.format(block.name) for block in uncalled] + refresh.warnings()

    # What several ranks change

    def _owned(self) -> slice:
        """The layers that this process updates."""
        return slice(0, len(self._blocks))

    def _place(self) -> tuple[int, int]:
        """This process's rank, and the number of ranks."""
        return 0, 1

    def _gathered(self, sums: Sums, overflow: Tensor | None) -> tuple[Sums, Tensor | None]:
        return sums, overflow

    def _sum_over_ranks(self, value: Tensor | None) -> Tensor | None:
        return value

    def _share_parameters(self) -> None:
        pass

    # Checkpoints

    def _own_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        self._follow_model()
        return checkpoint.extended(self, state_dict)

    def _load(self, state_dict: dict[str, Any]) -> None:
        self._follow_model()
        common, commit = checkpoint.parsed(self, state_dict)
        super()._load(common)
        commit()
        self._recorder.reset()
        self._schedule_capture()

    def __getstate__(self) -> dict[str, Any]:
        return {
            key: value for key, value in super().__getstate__().items() if key not in ("_recorder", "_preconditioner")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._attach()


def _overflowed(grads: list[Tensor], scale: Tensor) -> Tensor:
    peaks = norm_of_each([grad for grad in grads if grad.numel()] or [scale], torch.inf)
    # 0 · x is NaN if x is not finite, and otherwise 0.
    return torch.stack([peak.to(scale.device) for peak in peaks]).mul(0).any()


def _read(flags: list[Any]) -> list[float]:
    """Scalars as floats, in one wait for the device."""
    if not flags or flags[0].is_meta:
        return [1.0] * len(flags)
    return torch.stack([flag.to(flags[0].device) for flag in flags]).tolist()
