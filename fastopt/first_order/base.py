"""The step that every first-order class shares."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor

from fastopt.compat import callers
from fastopt.compat.dynamo import never_compiled
from fastopt.compat.grad_scaler import leave_scaling_to, scale_and_overflow
from fastopt.core import checks, cuda, driver, saving
from fastopt.core.batch import Operands
from fastopt.core.declarations import Slot
from fastopt.core.groups import Group
from fastopt.core.plan import Plan
from fastopt.core.stages import Shortcut, Step
from fastopt.first_order import skipping
from fastopt.first_order.average import WithAverage
from fastopt.first_order.clipping import WithClipping
from fastopt.first_order.storage import WithFormats

_GRAD = attrgetter("grad")


class FirstOrderOptimizer(WithAverage, WithClipping, WithFormats):
    """A subclass names its `_algorithm`, and passes its settings on as `defaults`."""

    _shortcut: ClassVar[Shortcut | None] = None  # for backend="auto", where the kernels cannot run

    def __init__(
        self,
        params: Any,
        defaults: Group,
        backend: str,
        compensate: bool | str,
        fused_amp: bool,
        moments: str = "float32",
        *,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        clip_group: Any = None,
        ema_decay: float | None = None,
    ) -> None:
        self._is_a_partition = (group := callers.zero_group()) is not None and group.size() > 1
        self._set_up_algorithms()
        self._set_up_formats(moments)
        super().__init__(
            params, defaults | ({} if ema_decay is None else {"ema_decay": ema_decay}), backend, compensate
        )
        self._set_up_clipping(max_grad_norm, skip_nonfinite, clip_group)
        self._fused_amp = checks.flag("fused_amp", fused_amp)
        leave_scaling_to(self, self._fused_amp)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. `.grad` is left as it is.

        Returns:
            What `closure` returned, or `None`.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> optimizer = fastopt.AdamW(model.parameters())
            >>> model(torch.randn(4, 8)).square().mean().backward()
            >>> optimizer.step()
        """
        self._refuse_with_other_weights("step")
        result = self._run_closure(closure)
        self._step()
        return result

    def _slots(self, param: Tensor, group: Group) -> Sequence[Slot]:
        return [*super()._slots(param, group), *self._slots_of_the_average(group)]

    def _refuse_flat_buffers(self) -> None:
        needs_all_tensors = not self._needs_whole_tensors and (self._needs_the_norm() or self._ema_decays())
        if needs_all_tensors and callers.is_deepspeed() and self._has_flat_buffers():
            raise RuntimeError(
                f"DeepSpeed steps {self._name} on one flat buffer at a time, so it can neither take the norm of all "
                "gradients nor average the model's weights. Leave out max_grad_norm, skip_nonfinite and ema_decay, and "
                'set DeepSpeed\'s "gradient_clipping".'
            )
        super()._refuse_flat_buffers()

    def _refuse_a_partial_capture(self, plan: Plan) -> None:
        for batch in plan.batches:
            if not cuda.is_capturing(batch.device):
                raise RuntimeError(
                    f"{self._name} has parameters on {batch.device}, which a replay of this CUDA graph would not step. "
                    "Give them an optimizer of their own, and step that outside the graph."
                )

    @never_compiled  # addresses cannot be traced
    def _step(self) -> None:
        self._update()

    def _update(self, host_states: Mapping[int, Any] = {}, before_writing: Callable[[], None] | None = None) -> Step:
        """`before_writing` is called once nothing more can be refused."""
        parts, ema_decays, needs_the_norm = self._parts(), self._ema_decays(), self._needs_the_norm()
        params, groups = self._params_and_groups()
        operands = Operands(params, groups, {"grad": list(map(_GRAD, params))})
        switches = self._routing() + [decay is not None for decay in ema_decays]
        moments = [group.get("moments", self.moments) for group in self.param_groups]
        with torch.set_grad_enabled(False), self._planned(operands, switches, moments, needs_the_norm) as plan:
            is_captured = cuda.is_in_a_capture()
            if is_captured:
                self._refuse_a_partial_capture(plan)
            driver.check_streams(self._name, plan)
            seeded = self._seeds.draw(plan) if self._seeds.are_due and not is_captured else []
            clipping = self._clipping(plan) if needs_the_norm else None
            shortcut = self._shortcut if self.backend == "auto" else None
            step = Step(*scale_and_overflow(self), clipping, ema_decays, shortcut, self._replicas, host_states)
            driver.dry_run(plan, parts, step, self.backend)
            if before_writing is not None:
                before_writing()
            driver.run(plan, parts, step, self._sum_over_all)
            if seeded and not saving.differs(skipping.was_skipped(step)):
                self._seeds.settle(seeded)
        return step
