"""Muon."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from fastopt.compat.dynamo import never_compiled
from fastopt.core import checkpoint, checks, sharding, validation
from fastopt.core.batch import Operands
from fastopt.core.checkpoint import Reading, StateDict
from fastopt.core.declarations import Algorithm, Group
from fastopt.core.docstrings import documented
from fastopt.core.optimizer import with_dicts_for_groups
from fastopt.first_order.base import FirstOrderOptimizer
from fastopt.first_order.fused_adamw import FUSED_ADAMW
from fastopt.matrix.muon import earlier_groups, sorting, splits, summary
from fastopt.matrix.muon.replicas import Pairing
from fastopt.matrix.muon.splits import Splits
from fastopt.matrix.reading.routes import Rules
from fastopt.reference.adamw import ADAMW, PLAIN_ADAMW
from fastopt.reference.muon import MUON, QUINTIC, SPLIT_MUON, Split

_PYTORCHS_EPS = 1e-7  # with which a gradient of norm 1e-9 gets 7% of its step. A model gets a smaller one
_CYCLED = "cycled_momentum"  # the last value that a scheduler gave a group's momentum and β₁


@documented
class Muon(FirstOrderOptimizer):
    """Steps each matrix along its orthogonalised momentum, and every other tensor as AdamW does.

    It replaces `torch.optim.Muon`, whose checkpoints it reads and writes. For a whole model, start from `for_model`.

    With `model=`, each group is split by what its parameters are in the model. Without it, a tensor with fewer than two
    axes takes AdamW's step, as does any in a group with `"use_muon": False`. One with more than two needs its group to
    have `"matrices": "flatten"`, as for a convolution, or `"batch"`, as for experts. A group's `"split_sizes"` cuts
    the rows of each of its matrices into parts that step apart.

    Formula:
        B ← μ · B + (1 − μ) · g,  U = (1 − μ) · g + μ · B
        X = U / max(‖U‖, ε), and then `ns_steps` times: A = X Xᵀ,  X ← a · X + (b · A + k · A²) · X
        θ ← (1 − lr · λ) · θ − lr · s · X

    Args:
        momentum: μ, the share of its old value that B keeps at a step.
        nesterov: Whether U is as above. Otherwise it is B.
        ns_coefficients: a, b and k of the Newton–Schulz iteration, or a list with those three for each of its steps.
        eps: ε. A matrix whose U has a smaller norm takes a shorter step. With a model, the default is 1e-15.
        ns_steps: The number of steps of the iteration.
        adjust_lr_fn: The scale s for r rows and c columns. It is √max(1, r/c) for `None` or `"original"`,
            0.2 · √max(r, c) for `"match_rms_adamw"`, and √(r/c) for `"spectral_unclamped"`. With a model, `None` is
            `"match_rms_adamw"`.
        betas: β₁ and β₂ of the tensors that take AdamW's step.
        adam_eps: Their ε.
        process_group: Ranks that have the same weights and gradients, as under DDP, and are to share the matrices out.
            With `None`, each rank does all the work. Sharded matrices are always shared out, and need no group.
        skip_layers: Names or classes of the model's modules that take AdamW's step, as do the modules inside them.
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

    _algorithm, _other_algorithms = MUON, (SPLIT_MUON, ADAMW)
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
        eps: float = _PYTORCHS_EPS,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        betas: tuple[float, float] = (0.9, 0.95),
        adam_eps: float = 1e-8,
        process_group: Any = None,
        cautious_wd: bool = False,
        skip_layers: Collection[str | type] = (),
        output_layers: Collection[str | type] | None = None,
        split: bool = True,
        **options: Any,
    ) -> None:
        self._rules, has_a_model = Rules.read(skip_layers, output_layers, split), options.get("model") is not None
        if has_a_model:
            eps, adjust_lr_fn = 1e-15 if eps is _PYTORCHS_EPS else eps, adjust_lr_fn or "match_rms_adamw"
        elif self._rules.skip_layers or self._rules.output_layers:
            raise ValueError("skip_layers and output_layers name a model's modules. Pass that model as model=.")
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
        defaults |= {"cautious_wd": True} if checks.flag("cautious_wd", cautious_wd) else {}
        self._splits, self._are_sorted, self._is_built = Splits(), has_a_model, False
        self._given: list[earlier_groups.Given] = []
        self._replicas = None if process_group in (None, False) else sharding.GroupHandle(process_group)
        self._pairing = None if self._replicas is None else Pairing(self._replicas)
        super().__init__(params, defaults, **options)
        self._is_built = True
        if has_a_model and not any(group["use_muon"] for group in self.param_groups):
            self._notices.say(
                "Muon has found no hidden matrix in this model, so every parameter takes AdamW's step. "
                'print(optimizer.summary()) says why. Name the output_layers, or give a group "use_muon": True.'
            )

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
        """Build the optimizer for all of a model's parameters, sorted by the modules that hold them.

        The weights of linear layers, convolutions without groups, attention, recurrent layers and transformers' experts
        take Muon's step. Embeddings, output layers and all others take AdamW's, with no decay if they have fewer than
        two axes. Muon's step has the size of AdamW's, so AdamW's rate and decay are the place to start.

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
        params = list(model.parameters())
        if any(map(nn.parameter.is_lazy, params)):
            raise ValueError("The model has lazy layers, whose shapes are not known. Run it once, and then call this.")
        if not any(param.requires_grad for param in params):
            raise ValueError("The model has no parameter that requires a gradient. Unfreeze those to be trained.")
        if keywords.get("adjust_lr_fn", "") is None:
            keywords["adjust_lr_fn"] = "original"
        groups: list[Group] = [
            {"params": [param for param in params if param.dim() >= 2]},
            {"params": [param for param in params if param.dim() < 2], "weight_decay": 0.0},
        ]
        groups = [group for group in groups if group["params"]]
        return cls(groups, lr=lr, weight_decay=weight_decay, model=model, skip_layers=skip_layers, **keywords)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group of parameters. With a model it is split as the first ones were, and may become several.

        A parameter of the model that is listed already, and has never been stepped, moves to the new group.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Sequential(torch.nn.Linear(8, 16).requires_grad_(False), torch.nn.Linear(16, 2))
            >>> optimizer = fastopt.Muon.for_model(model)
            >>> optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 1e-4})
        """
        ((group,), model) = with_dicts_for_groups([param_group]), self._model.module
        if not isinstance(group, dict) or model is None or isinstance(group["params"], set):
            return super().add_param_group(sorting.with_adamws_eps(group))
        if self._weights.is_a_partition:
            raise ValueError(
                "ZeroRedundancyOptimizer must have Muon's own groups. Give it those of Muon.for_model, and no model=."
            )
        group["params"] = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        self._follow_edited_groups()
        routes, groups = self._rules.routes(model), self.param_groups
        of_the_model = {param: route.split for param, route in routes.items() if group.get("split_sizes") is None}
        moving = self._never_stepped(map(sorting.tensor_of, group["params"])) if self._is_built else set()
        earlier, known = [dict(each) for each in groups], self._splits.by_param(groups)
        try:
            for each in groups if moving else ():
                sorting.remove_from(each, moving)
            for part in sorting.by_route(group, routes):
                super().add_param_group(sorting.with_adamws_eps(part))
        except BaseException:
            del groups[len(earlier) :]
            for each, before in zip(groups, earlier):
                each.update(before)
            raise
        added = {param: of_the_model.get(param) for each in groups[len(earlier) :] for param in each["params"]}
        self._splits = Splits.of(groups, known | added)
        self._given.append(earlier_groups.Given.of(group, model, is_initial=not self._is_built))
        for param in moving:
            self.state.pop(param, None)
        if moving:
            super()._follow_replaced_parameters()

    def _never_stepped(self, params: Iterable[Any]) -> set[Tensor]:
        wanted = set(map(id, params))
        members = (self._member(p, group) for group in self.param_groups for p in group["params"] if id(p) in wanted)
        return {member.param for member in members if checkpoint.is_blank([member], self.state, ())}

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
        self._follow_edited_groups()
        members = {param: self._member(param, group) for group in self.param_groups for param in group["params"]}
        parts = {param: self._split_of(param, member.group) for param, member in members.items()}
        if (model := self._model.module) is None:
            return summary.of_parameters(members, parts, self.param_groups)
        return summary.of_layers(members, parts, model, self._rules.routes(model))

    # Which tensors take which step

    def _algorithm_of(self, param: Tensor, group: Group) -> Algorithm:
        if param.dim() < 2 or not group["use_muon"]:
            return ADAMW
        return MUON if self._split_of(param, group) is None else SPLIT_MUON

    def _split_of(self, param: Tensor, group: Group) -> Split | None:
        return splits.by_hand(group) or self._splits.get(self.param_groups, param)

    def _follow_replaced_parameters(self) -> None:
        self._follow_edited_groups()
        super()._follow_replaced_parameters()

    def _follow_edited_groups(self) -> None:
        """Splits go by place, and the user may have filtered or reordered a group's parameters."""
        if (model := self._model.module) is None or not self._splits.by_place:
            return
        if self._roster.ids != list(map(id, self._params())):
            of_the_model = {
                param: route.split for param, route in self._rules._replace(split=True).routes(model).items()
            }
            self._splits = Splits.of(self.param_groups, self._splits.by_param(self.param_groups) | of_the_model)
            super()._follow_replaced_parameters()

    def _host_states(self) -> Mapping[int, Split]:
        return self._splits.of_each_place(self.param_groups)

    def _has_many_matrices(self, param: Tensor, group: Group) -> bool:
        return param.dim() > 2 and bool(group["use_muon"]) and group["matrices"] == "batch"

    def _check_members(self, group: Group) -> None:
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
        if self._algorithm_of(param, group) == SPLIT_MUON:
            splits.check(param, self._has_many_matrices(param, group), self._split_of(param, group))

    # Settings

    def _settings_for(self, algorithm: Algorithm, group: Group) -> Group:
        return group | PLAIN_ADAMW | {"eps": group["adam_eps"]} if algorithm == ADAMW else group

    def _config_for(self, algorithm: Algorithm, group: Group) -> Any:
        checks.NON_NEGATIVE.check("adam_eps", group["adam_eps"])
        c = super()._config_for(algorithm, group)
        if algorithm != ADAMW and len(c.polynomials) != c.ns_steps:
            allowed = f"3 values, or 3 for each of the {c.ns_steps} ns_steps"
            raise checks.invalid("ns_coefficients", group["ns_coefficients"], allowed)
        return c

    def _config(self, group: Group) -> Any:
        for key in ("algorithm", "kind"):
            if key in group:
                raise ValueError(
                    f'A group has "{key}": {group[key]!r}, as another package\'s would. Here "use_muon": False gives a '
                    "group AdamW's step, and True gives it Muon's."
                )
        _check_routing(group)
        return super()._config(group)

    def _routing(self) -> list[Any]:
        return [*super()._routing(), *map(_check_routing, self.param_groups), self._splits]

    # Checkpoints

    def _save_own(self, state_dict: StateDict) -> None:
        super()._save_own(state_dict)
        self._splits.save(state_dict["param_groups"], self._are_sorted)

    def _load(self, state_dict: StateDict) -> None:
        """A checkpoint that is not sorted as today goes on with the groups that it was saved with."""
        self._follow_edited_groups()
        own, own_splits = list(self.param_groups), self._splits
        with validation.refusing(self._name):
            validation.check_outline(state_dict)
            saved, model = state_dict["param_groups"], self._model.module
            if model is not None and not splits.has_splits(saved[0]):
                found = earlier_groups.matching(saved, self._given, model, self._rules)
                self.param_groups[:] = own if found is None else earlier_groups.with_settings(found, own, self.defaults)
        try:
            super()._load(state_dict)
        except BaseException:
            self.param_groups[:], self._splits = own, own_splits
            raise
        for param in {param for group in own for param in group["params"]}.difference(self._params()):
            self.state.pop(param, None)

    def _read_own(self, state_dict: StateDict) -> Reading:
        saved_groups = state_dict["param_groups"]
        are_sorted, loaded = splits.has_splits(saved_groups[0]), Splits.taken_from(saved_groups)
        if not all(0 <= index < len(self.param_groups[number]["params"]) for number, index in loaded.by_place):
            raise ValueError("it splits a matrix that it does not have")
        loaded = self._splits if loaded.are_like(self._splits) else loaded
        for (number, index), split in loaded.by_place.items():
            splits.check(self.param_groups[number]["params"][index], saved_groups[number]["matrices"] == "batch", split)
        for group, saved in zip(self.param_groups, saved_groups):
            if "max_momentum" in saved and "betas" not in saved:  # PyTorch's, whose scheduler writes the momentum
                saved[_CYCLED] = group["betas"][0]

        def commit() -> None:
            self._are_sorted, self._splits = are_sorted, loaded

        return super()._read_own(state_dict)._replace(commit=commit)

    # A step

    @never_compiled
    def _step(self) -> None:
        self._follow_edited_groups()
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
        matrices = (param for param, group in members if param.dim() >= 2 and group["use_muon"])
        return [matrix for matrix in dict.fromkeys(matrices) if not sharding.is_sharded_type(matrix)]

    def _order(self, params: list[Tensor]) -> Iterable[int]:
        paired = {} if self._pairing is None else self._pairing.places
        return sorted(super()._order(params), key=lambda place: paired.get(params[place], -1))


def _check_routing(group: Group) -> tuple[bool, str | None, Split | None]:
    matrices = checks.choice("matrices", group["matrices"], ("flatten", "batch", None))
    return checks.flag("use_muon", group["use_muon"]), matrices, splits.by_hand(group)


def _follow_cycled_momentum(group: Group) -> None:
    """`OneCycleLR` and `CyclicLR` write either β₁ or the momentum. They would cycle both in two optimizers."""
    beta1, beta2 = checks.pair("betas", group["betas"])
    momentum_has_moved = group[_CYCLED] is not None and group["momentum"] != group[_CYCLED]
    value = group["momentum"] if momentum_has_moved else beta1
    group.update({"momentum": value, "betas": (value, beta2), _CYCLED: value})
