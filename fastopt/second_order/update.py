"""One update's way through the chain: the raw stage, the matrix preconditioners, and the final stage."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fastopt.core import gradients
from fastopt.core.plan import Plan, Roster
from fastopt.core.rates import rates_on
from fastopt.reference.chain import Chain, Settings
from fastopt.second_order import settings
from fastopt.second_order.block import Block
from fastopt.second_order.cycle import Sums, blank
from fastopt.second_order.precondition import Preconditioner
from fastopt.second_order.shapes import MatrixShape


class Update:
    def __init__(
        self,
        groups: Mapping[Block, dict[str, Any]],
        group_settings: Mapping[Block, Settings],
        sums: Sums,
        inverses: Mapping[Block, list[Tensor] | None],
        factor: float,
        kl_clip: float | None,
    ) -> None:
        """Lay the update out, and change nothing. A block that is not in `inverses` gets the identity."""
        params: list[Any] = []
        given: dict[str, list[Any]] = {"direction": [], "divisor": [], "grad": []}
        tensor_settings = []
        self._by_matrix: dict[Block, list[Tensor | None]] = {}
        self._rates = {block: own.lr for block, own in group_settings.items()}
        for block, group in groups.items():
            inverse = inverses.get(block)
            by_matrix = inverse is not None and isinstance(block.shape, MatrixShape)
            divisors = dict(zip(block.roles, inverse)) if inverse and not by_matrix else {}
            directions = {}
            for role, param in zip(block.names or [""] * len(group["params"]), group["params"]):
                if (grad := sums.grads.get(param)) is not None:
                    directions[role] = grad if sums.owned else blank(param)
                    params.append(param)
                    for column, tensor in zip(given.values(), (directions[role], divisors.get(role), param.grad)):
                        column.append(tensor)
                    tensor_settings.append(settings.for_tensor(group_settings[block], group, role, param, by_matrix))
            if by_matrix:
                self._by_matrix[block] = [directions.get(role) for role in block.roles]
        given["output"] = gradients.outputs(params, given["grad"])
        self.roster = Roster(params, list(range(len(params))), given)
        self._chain = Chain(tensor_settings, factor, sums.owned, None if kl_clip is None else float(kl_clip))

    def run(
        self, plan: Plan, preconditioner: Preconditioner, sum_over_ranks: Callable[[Tensor | None], Tensor | None]
    ) -> None:
        chain, clips = self._chain, self._chain.kl_clip is not None
        chains = [chain._replace(settings=rates_on(part.batch.device, [*chain.settings])) for part in plan.parts]
        terms = [part.function("chain", "raw_stage")(part.batch, own) for part, own in zip(plan.parts, chains)]
        products = preconditioner.apply(self._by_matrix, clips)
        kl_sum = sum_over_ranks(self._kl_sum(terms, products)) if clips else None
        for part, own, term in zip(plan.parts, chains, terms):
            part.function("chain", "final_stage")(part.batch, own, None if kl_sum is None else kl_sum.to(term))
        torch.autograd.graph.increment_version(self.roster.params)
        gradients.deliver(self.roster.params, self.roster.given["grad"], self.roster.given["output"])

    def _kl_sum(self, terms: list[Tensor], products: Mapping[Block, Tensor]) -> Tensor | None:
        """Σ η²⟨P(d), d⟩, from the chain's terms and the matrix preconditioners' products."""
        if not terms:
            return None
        total = terms[0]
        for term in terms[1:]:
            total = total + term.to(total)
        for block, product in products.items():
            rate, product = self._rates[block], product.to(total.device)
            if isinstance(rate, Tensor):
                total = total + rate.to(total).reshape(()) ** 2 * product
            else:
                total = total.add(product, alpha=rate**2)
        return total
