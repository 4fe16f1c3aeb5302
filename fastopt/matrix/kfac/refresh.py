"""One update's new factors and inverses, held back until it is known that the update is taken."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fastopt.curvature import factorise
from fastopt.curvature.factorise import Damped
from fastopt.curvature.inversion import Inversion
from fastopt.matrix.kfac import factors, rounding, watchdog
from fastopt.matrix.kfac.capture import FactorSums
from fastopt.matrix.kfac.layers import Layer
from fastopt.matrix.kfac.overdue import Overdue
from fastopt.matrix.kfac.ranks import Ranks


class FactorRefresh:
    """`measure` and `invert` only queue work. The host then reads the `questions` in one wait, and calls `settle`."""

    def __init__(self, groups: Mapping[Layer, dict[str, Any]], states: Mapping[Any, Any], ranks: Ranks) -> None:
        self._groups, self._states, self._ranks = groups, states, ranks
        self.entries = {layer: factors.conformed(layer, states.get(layer.weight, {})) for layer in groups}
        self.missed: list[Layer] | None = None  # on a step that measures, the layers that it has not reached
        self.late: list[Layer] = []
        self.is_due = False  # whether it measures or inverts
        self.misses: dict[Layer, Tensor] = {}
        self.unheard: set[Layer] = set()  # with a gradient and no sums at all
        self.stale: list[Layer] = []
        self.warnings: list[str] = []
        self._inversion: Inversion[Layer] | None = None
        self._errors: dict[Layer, Tensor] = {}
        self._flags: dict[str, dict[Layer, Tensor]] = {"stale": {}, "noisy": {}}

    def measure(self, sums: FactorSums, misses: Mapping[Layer, Tensor]) -> None:
        """Blend the sums into the running averages, and count on from `misses`."""
        self.missed = [layer for layer in self._groups if not was_reached(layer, sums, self._ranks)]
        sums = self._over_all_ranks(sums, self._groups)
        for layer, group in self._groups.items():
            if layer in sums:
                was_usable = factors.blend(layer, self.entries[layer], sums[layer], float(group["factor_decay"]))
            if (grad := layer.weight.grad) is None or not layer.weight.requires_grad:
                continue
            # An idle expert's gradient is zero.
            self.misses[layer] = grad.any().int() + (misses[layer].to(grad.device) if layer in misses else 0)
            if layer in sums:
                self.misses[layer].masked_fill_(was_usable, 0)
            else:
                self.unheard.add(layer)

    def make_up(self, sums: FactorSums, overdue: Overdue) -> None:
        """Blend in the sums of the overdue layers that this step has reached."""
        self.late = [layer for layer in self._groups if layer.is_overdue and was_reached(layer, sums, self._ranks)]
        sums = self._over_all_ranks(sums, self.late)
        for layer in self.late:
            decay = float(self._groups[layer]["factor_decay"])
            factors.blend(layer, self.entries[layer], sums[layer], decay, only_if=overdue.flag_of(layer))

    def _over_all_ranks(self, sums: FactorSums, layers: Iterable[Layer]) -> FactorSums:
        if not self._ranks.averages:
            return sums
        # In copies, so that a step can be tried again.
        sums = {each: list(map(Tensor.clone, sums[each])) if each in sums else each.blank_sums() for each in layers}
        self._ranks.add_up([total for totals in sums.values() for total in totals])
        return sums

    def commit(self, was_skipped: Tensor | None) -> None:
        """Store the entries. If the step may have been skipped, only `make_up` may have changed them."""
        for layer, entries in self.entries.items():
            state = self._states[layer.weight]
            if was_skipped is not None and layer in self.late:
                old, keeps = factors.conformed(layer, state), was_skipped.to(layer.weight.device)
                entries = entries | {f.average: old[f.average].where(keeps, entries[f.average]) for f in layer.factors}
            state.update(entries)

    def ask_for_stale_layers(self, misses: Mapping[Layer, Tensor]) -> None:
        self._flags["stale"] = {layer: count >= watchdog.PATIENCE for layer, count in {**misses, **self.misses}.items()}

    def invert(self, errors: Mapping[Layer, float], orthogonalize: bool) -> None:
        """`errors` has the rounding error that this rank knows of, for each layer."""
        problems = {layer: self._problems(layer) for layer in self.entries}
        started = {
            layer: factors.has_started(layer.inputs, entries) & factors.has_started(layer.outputs, entries)
            for layer, entries in self.entries.items()
        }
        # A rank that has not reached a layer knows of no autocast there, so the error is the mean of those who do.
        reports = {layer: _report(layer, error) for layer, error in errors.items() if error or self._ranks.averages}
        extra_sums = [tensor for report in reports.values() for tensor in report]
        self._inversion = Inversion(problems, started, functools.partial(self._ranks.shared_out, extra_sums=extra_sums))

        for layer, (total, reporting_ranks) in reports.items():
            self._errors[layer] = total / reporting_ranks.clamp(min=1)
            inverses = layer.inverses(self._inversion.first_tries(layer))
            grad = torch.zeros_like(layer.weight) if layer.weight.grad is None else layer.weight.grad
            moment = layer.as_matrix(rounding.next_moment(grad.to(layer.dtype), self._states.get(layer.weight, {})))
            self._flags["noisy"][layer] = rounding.is_too_noisy(moment, inverses, self._errors[layer], orthogonalize)

    def _problems(self, layer: Layer) -> list[Damped]:
        averages = [self.entries[layer][factor.average] for factor in layer.factors]
        return [Damped(average, average.new_full((), float(self._groups[layer]["damping"]))) for average in averages]

    def questions(self) -> list[Tensor]:
        flags = [flag for by_layer in self._flags.values() for flag in by_layer.values()]
        return flags + (self._inversion.questions() if self._inversion else [])

    def settle(self, answers: Iterator[float], orthogonalize: bool) -> None:
        raised = {name: [layer for layer in by_layer if next(answers)] for name, by_layer in self._flags.items()}
        raised = {name: [layer for layer in layers if not layer.weight.is_meta] for name, layers in raised.items()}
        self.stale = raised["stale"]
        if self._inversion is None:
            return
        inverses, failed = self._inversion.settle(answers)
        noisy = {layer: inverses[layer] for layer in raised["noisy"] if layer in inverses}
        inverses |= self._with_more_damping(noisy, orthogonalize)
        for layer, blocks in inverses.items():
            self.entries[layer] |= {factor.inverse: block for factor, block in zip(layer.factors, blocks)}
            self.entries[layer][factors.READY] = True
        self.warnings += [watchdog.NOT_INVERTED.format(layer.name) for layer in failed]

    def _with_more_damping(
        self, inverses: Mapping[Layer, list[Tensor]], orthogonalize: bool
    ) -> dict[Layer, list[Tensor]]:
        """Invert again. What has been inverted once cannot fail with more damping, so nothing waits."""
        problems = []
        for layer, blocks in inverses.items():
            for (average, damping), inverse in zip(self._problems(layer), blocks):
                enough = rounding.enough_damping(average, inverse, self._errors[layer], orthogonalize)
                problems.append(Damped(average, torch.maximum(damping, enough)))
        solutions = iter(self._ranks.shared_out(problems, factorise.invert) if problems else ())
        return {layer: [next(solutions)[0] for _ in blocks] for layer, blocks in inverses.items()}


def was_reached(layer: Layer, sums: FactorSums, ranks: Ranks) -> bool:
    """Ranks must agree without asking each other, and DDP gives a gradient to all of them or to none."""
    return layer.weight.grad is not None if ranks.averages else layer in sums


def _report(layer: Layer, error: float) -> tuple[Tensor, Tensor]:
    """The error, and 1 if there is any, as tensors for the ranks to add up."""
    scalar = functools.partial(torch.full, (), dtype=layer.dtype, device=layer.weight.device)
    return scalar(error), scalar(error > 0)
