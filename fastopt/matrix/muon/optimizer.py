"""Muon."""

from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from fastopt.compat.dynamo import never_compiled
from fastopt.core import checks, sharding
from fastopt.core.batch import Operands
from fastopt.core.checkpoint import Reading, StateDict
from fastopt.core.declarations import Algorithm, Group
from fastopt.core.docstrings import documented
from fastopt.core.model import listed_layers
from fastopt.first_order.base import FirstOrderOptimizer
from fastopt.first_order.fused_adamw import FUSED_ADAMW
from fastopt.matrix import routing
from fastopt.matrix.muon import summary
from fastopt.matrix.muon.replicas import Pairing
from fastopt.reference.adamw import ADAMW, PLAIN_ADAMW
from fastopt.reference.muon import MUON, QUINTIC

# With an eps of 1e-7, a gradient of norm 1e-9 would get 7% of its step.
_FOR_A_MODEL: dict[str, Any] = {"adjust_lr_fn": "match_rms_adamw", "eps": 1e-15}
_CYCLED = "cycled_momentum"  # the last value that a scheduler gave a group's momentum and β₁


@documented
class Muon(FirstOrderOptimizer):
    """Steps each matrix along its orthogonalised momentum, and every other tensor as AdamW does.

    It replaces `torch.optim.Muon`, whose checkpoints it reads and writes. For a whole model, start from `for_model`.

    A tensor with fewer than two axes takes AdamW's step, as does any in a group with `"use_muon": False`. One with more
    than two needs its group to have `"matrices": "flatten"`, as for a convolution, or `"batch"`, as for experts.

    Formula:
        B ← μ · B + (1 − μ) · g,  U = (1 − μ) · g + μ · B
        X = U / max(‖U‖, ε), and then `ns_steps` times: A = X Xᵀ,  X ← a · X + (b · A + k · A²) · X
        θ ← (1 − lr · λ) · θ − lr · s · X

    Args:
        momentum: μ, the share of its old value that B keeps at a step.
        nesterov: Whether U is as above. Otherwise it is B.
        ns_coefficients: a, b and k of the Newton–Schulz iteration, or a list with those three for each of its steps.
        eps: ε. A matrix whose U has a smaller norm takes a shorter step.
        ns_steps: The number of steps of the iteration.
        adjust_lr_fn: The scale s for r rows and c columns. It is √max(1, r/c) for `None` or `"original"`,
            0.2 · √max(r, c) for `"match_rms_adamw"`, and √(r/c) for `"spectral_unclamped"`.
        betas: β₁ and β₂ of the tensors that take AdamW's step.
        adam_eps: Their ε.
        process_group: Ranks that have the same weights and gradients, as under DDP, and are to share the matrices out.
            With `None`, each rank does all the work. Sharded matrices are always shared out, and need no group.
        moments: `"float32"`, or `"8bit"` to keep each moment of a large tensor in 1.125 bytes an element instead of 4.

    Example:
        >>> import torch, fastopt
        >>> model = torch.nn.Linear(8, 2)
        >>> optimizer = fastopt.Muon(model.parameters(), lr=0.02)
        >>> model(torch.randn(4, 8)).square().mean().backward()
        >>> optimizer.step()

    Paper:
        Jordan et al., "Muon: An Optimizer for Hidden Layers in Neural Networks", 2024.
        https://kellerjordan.github.io/posts/muon/
        Liu et al., "Muon is Scalable for LLM Training", 2025. https://arxiv.org/abs/2502.16982
    """

    _algorithm, _other_algorithms = MUON, (ADAMW,)
    _other_keys = ("adam_eps",)
    _hallmarks = ("ns_steps", "ns_coefficients")
    _shortcut = FUSED_ADAMW
    _dtypes = checks.FLOATS_AND_COMPLEX
    _process_group = property(attrgetter("_replicas"))

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[float] | Sequence[Sequence[float]] = QUINTIC,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        betas: tuple[float, float] = (0.9, 0.95),
        adam_eps: float = 1e-8,
        process_group: Any = None,
        **options: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "betas": betas,
            "adam_eps": adam_eps,
            "use_muon": True,
            "matrices": None,
            _CYCLED: None,
        }
        self._skip_layers: list[str | type] = []
        self._replicas = None if process_group in (None, False) else sharding.GroupHandle(process_group)
        self._pairing = None if self._replicas is None else Pairing(self._replicas)
        super().__init__(params, defaults, **options)

    @classmethod
    def for_model(
        cls,
        model: nn.Module,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        *,
        skip_layers: Collection[str | type] = (),
        **keywords: Any,
    ) -> "Muon":
        """Build the optimizer for all of a model's trainable parameters, sorted by the modules that hold them.

        The weights of linear layers, convolutions without groups, attention and transformers' experts take Muon's step.
        Embeddings, the output layer and all others take AdamW's, with no decay if they have fewer than two axes.
        `adjust_lr_fn` is `"match_rms_adamw"` and `eps` is 1e-15, so AdamW's rate and decay are the place to start.

        Args:
            model: The module to train, after any adapters have been added and it has been sharded.
            skip_layers: Names or classes of modules that take AdamW's step, as do the modules inside them.
            keywords: Any other arguments of `Muon`.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 2))
            >>> optimizer = fastopt.Muon.for_model(model, lr=3e-3)
        """
        checks.model("Muon.for_model", model)
        trained = [param for param in model.parameters() if param.requires_grad]
        if any(map(nn.parameter.is_lazy, trained)):
            raise ValueError("The model has lazy layers, whose shapes are not known. Run it once, and then call this.")
        if not trained:
            raise ValueError("The model has no parameter that requires a gradient. Unfreeze those to be trained.")
        groups = [
            {"params": [param for param in trained if param.dim() >= 2]},
            {"params": [param for param in trained if param.dim() < 2], "weight_decay": 0.0},
        ]
        return cls._for_groups_of(model, groups, skip_layers, lr=lr, weight_decay=weight_decay, **keywords)

    @classmethod
    def _for_groups_of(cls, model: nn.Module, groups: Any, skip_layers: Any = (), **keywords: Any) -> "Muon":
        skip_layers = listed_layers(skip_layers)
        split = routing.split_groups(groups, routing.routes(model, skip_layers))
        optimizer = cls(split, model=model, **_FOR_A_MODEL | keywords)
        optimizer._skip_layers = skip_layers
        if not any(group["use_muon"] for group in optimizer.param_groups):
            optimizer._notices.say(
                "Muon has found no hidden matrix in this model, so every parameter takes AdamW's step. "
                "print(optimizer.summary()) says why. To choose the matrices yourself, pass groups to Muon(...)."
            )
        return optimizer

    def summary(self) -> str:
        """Return a table of the model's layers, with the method that each gets, why, and the bytes of its state.

        An optimizer that was given no model, or a copy of any, lists its parameters instead.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 2))
            >>> print(fastopt.Muon.for_model(model).summary())
            layer  class   gets   why                 state bytes
            0      Linear  Muon   a matrix of 16 × 8          644
            1      Linear  AdamW  the output layer            280
            total                 1 layer gets Muon           924
        """
        members = {param: self._member(param, group) for group in self.param_groups for param in group["params"]}
        if (model := self._model.module) is None:
            return summary.of_parameters(members, self.param_groups)
        return summary.of_layers(members, model, routing.routes(model, self._skip_layers))

    # Which tensors take which step

    def _algorithm_of(self, param: Tensor, group: Group) -> Algorithm:
        return MUON if param.dim() >= 2 and group["use_muon"] else ADAMW

    def _has_many_matrices(self, param: Tensor, group: Group) -> bool:
        return param.dim() > 2 and bool(group["use_muon"]) and group["matrices"] == "batch"

    def _check_members(self, group: Group) -> None:
        if not group["use_muon"] and group["eps"] not in (self.defaults["eps"], group["adam_eps"]):
            self._notices.say('Muon ignores "eps" in a group that takes AdamW\'s step. Give it as "adam_eps".')
        for param in group["params"]:
            checks.not_flattened(self._name, param)
            if param.requires_grad:
                self._check_axes(param, group)

    def _check_operands(self, operands: Operands) -> None:
        for param, place in zip(operands.params, operands.groups):
            if param.grad is not None:
                self._check_axes(param, self.param_groups[place])
        super()._check_operands(operands)

    def _check_axes(self, param: Tensor, group: Group) -> None:
        if param.dim() > 2 and group["use_muon"] and group["matrices"] is None:
            raise ValueError(
                f"Muon cannot tell how to read {checks.describe(param)} as matrices. Give its group "
                '"matrices": "flatten" for one matrix of [first axis, the rest], as for a convolution, or "matrices": '
                '"batch" for a matrix at each index of the leading axes, as for experts. "use_muon": False gives it '
                "AdamW's step, and Muon.for_model(model) makes such groups for you."
            )

    # Settings

    def _settings_for(self, algorithm: Algorithm, group: Group) -> Group:
        return group | PLAIN_ADAMW | {"eps": group["adam_eps"]} if algorithm == ADAMW else group

    def _config_for(self, algorithm: Algorithm, group: Group) -> Any:
        checks.NON_NEGATIVE.check("adam_eps", group["adam_eps"])
        c = super()._config_for(algorithm, group)
        if algorithm == MUON and len(c.polynomials) != c.ns_steps:
            allowed = f"3 values, or 3 for each of the {c.ns_steps} ns_steps"
            raise checks.invalid("ns_coefficients", group["ns_coefficients"], allowed)
        return c

    def _config(self, group: Group) -> Any:
        _check_routing(group)
        return super()._config(group)

    def _routing(self) -> list[Any]:
        return super()._routing() + list(map(_check_routing, self.param_groups))

    def _read_own(self, state_dict: StateDict) -> Reading:
        for group, saved in zip(self.param_groups, state_dict["param_groups"]):
            if "max_momentum" in saved and "betas" not in saved:  # PyTorch's, whose scheduler writes the momentum
                saved[_CYCLED] = group["betas"][0]
        return super()._read_own(state_dict)

    # A step

    @never_compiled
    def _step(self) -> None:
        for group in self.param_groups:
            if "max_momentum" in group:
                _follow_cycled_momentum(group)
        if self._pairing is not None:
            self._notices.of_uneven_inputs(self._model.ddp_wrappers())
            if self._pairing.update(self._whole_matrices()):
                self._planner.plan = None  # which has them in the last order
        super()._step()

    def _whole_matrices(self) -> list[Tensor]:
        members = ((param, group) for group in self.param_groups for param in group["params"])
        matrices = (param for param, group in members if self._algorithm_of(param, group) == MUON)
        return [matrix for matrix in dict.fromkeys(matrices) if not sharding.is_sharded_type(matrix)]

    def _order(self, params: list[Tensor]) -> Iterable[int]:
        paired = {} if self._pairing is None else self._pairing.places
        return sorted(super()._order(params), key=lambda place: paired.get(params[place], -1))


def _check_routing(group: Group) -> tuple[bool, str | None]:
    matrices = checks.choice("matrices", group["matrices"], ("flatten", "batch", None))
    return checks.flag("use_muon", group["use_muon"]), matrices


def _follow_cycled_momentum(group: Group) -> None:
    """`OneCycleLR` and `CyclicLR` write either β₁ or the momentum. They would cycle both in two optimizers."""
    beta1, beta2 = checks.pair("betas", group["betas"])
    momentum_has_moved = group[_CYCLED] is not None and group["momentum"] != group[_CYCLED]
    value = group["momentum"] if momentum_has_moved else beta1
    group.update({"momentum": value, "betas": (value, beta2), _CYCLED: value})
