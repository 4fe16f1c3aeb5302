"""What every first-order class shares: its keywords, its step, and what a user may do with its weights."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastopt.compat import callers, fsdp
from fastopt.compat.dynamo import never_compiled
from fastopt.compat.grad_scaler import leave_scaling_to, scale_and_overflow
from fastopt.core import checks, config, cuda, sharding
from fastopt.core.batch import Operands
from fastopt.core.checkpoint import Reading, StateDict
from fastopt.core.declarations import STEP, Algorithm, Group
from fastopt.core.formats import REMAINDER
from fastopt.core.model import Model
from fastopt.core.optimizer import Optimizer, forwarded, run_closure
from fastopt.core.state import Member
from fastopt.first_order import averaging, clipping, driver, float32_weights, formats, weights
from fastopt.first_order.algorithms import Algorithms, need_whole_tensors
from fastopt.first_order.declarations import Part, Shortcut, Step
from fastopt.first_order.seeds import Seeds
from fastopt.first_order.substitution import Substitution
from fastopt.reference.average import AVERAGE, AVERAGE_SLOTS

_GRAD = attrgetter("grad")


class FirstOrderOptimizer(Optimizer):
    """A subclass names its `_algorithm`, and passes on its settings as `defaults`, and any `**options`.

    One with several algorithms lists the others in `_other_algorithms`, and overrides `_algorithm_of`.

    Args:
        max_grad_norm: The norm to which all gradients together are clipped inside the step, or `None` for no clipping.
            `math.inf` only measures their norm G. It holds for every group, and is an attribute too.
        skip_nonfinite: Whether a step whose G is not finite changes nothing, not even a counter. It suits bfloat16
            runs, which have no scaler to do that.
        clip_group: The process group over which to add up G², if each rank's optimizer has only some of the gradients.
            Give plain tensors that all of its ranks have a group with `"replicated": True`, so that they count once.
        ema_decay: The share of its old value that a running average of each weight keeps at a step, or `None` for no
            average. If it is given it becomes a key of each group. `using_ema_weights` puts the average into the model.
        ema_warmup: Whether that share is at most (1 + n) / (10 + n) after n updates, as in diffusers, so that a short
            run's average forgets its first weights.
        fused_amp: Whether the step itself unscales the gradients and skips after an overflow when a `GradScaler` calls
            it. float16 weights need this.
        moments: `"float32"`, or `"8bit"` to keep m and v of large tensors in 2.25 bytes an element instead of 8.

    Attributes:
        grad_norm: The last G, as a tensor on the parameters' device. It is `None` until G has been computed.
    """

    _algorithm: ClassVar[Algorithm]
    _other_algorithms: ClassVar[tuple[Algorithm, ...]] = ()
    _other_keys: ClassVar[tuple[str, ...]] = ()  # the settings that `_config_for` reads and no Config names
    _shortcut: ClassVar[Shortcut | None] = None  # for backend="auto", where the kernels cannot run
    _replicas: sharding.GroupHandle | None = None  # ranks that have the same matrices, and share the work on them

    compensate, moments = forwarded("_formats", "compensate"), forwarded("_formats", "moments")
    _clip_group = forwarded("_clipper", "group")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if hasattr(cls, "_algorithm"):
            cls._counter = cls._algorithm.group_counter
            cls._needs_whole_tensors = need_whole_tensors(cls.__name__, (cls._algorithm, *cls._other_algorithms))

    def __init__(
        self,
        params: Any,
        defaults: Group,
        *,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        clip_group: Any = None,
        ema_decay: float | None = None,
        ema_warmup: bool = True,
        compensate: bool | str = True,
        fused_amp: bool = False,
        moments: str = "float32",
        **options: Any,
    ) -> None:
        zero_group = callers.zero_group()
        self._algorithms = Algorithms((self._algorithm, *self._other_algorithms), self._other_keys)
        self._formats = formats.FirstOrderFormats(compensate, moments, self._algorithms.slots)
        self._clipper = clipping.Clipper(zero_group if clip_group is None else clip_group)
        self._weights = weights.Weights(is_a_partition=zero_group is not None and zero_group.size() > 1)
        self._seeds = Seeds()
        defaults = defaults | ({} if ema_decay is None else {"ema_decay": ema_decay})
        defaults = defaults | ({} if checks.flag("ema_warmup", ema_warmup) else {"ema_warmup": False})
        super().__init__(params, defaults, self._formats, **options)
        self._buffer_average = averaging.BufferAverage(Model(None) if self._weights.is_a_partition else self._model)

        clipping.limits(max_grad_norm, skip_nonfinite)
        self.max_grad_norm, self.skip_nonfinite = max_grad_norm, bool(skip_nonfinite)
        self.grad_norm: Tensor | None = None
        self._fused_amp = checks.flag("fused_amp", fused_amp)
        leave_scaling_to(self, self._fused_amp)
        if clip_group is not None or self._replicas is not None:
            self._model.listen_for_ddp()

    # A step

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
        self._weights.refuse_inside_a_block("step")
        self._writing.refuse_if_interrupted(self._notices.owner)  # before a closure clears the gradients
        result = run_closure(closure)
        self._step()
        return result

    @never_compiled  # addresses cannot be traced
    def _step(self) -> None:
        self._update(self._host_states())
        self._writing.end()

    def _update(self, host_states: Mapping[int, Any]) -> Callable[[], Tensor | None]:
        """Read the settings, bind the plan, build what it runs, and only then write.

        It returns a function that says whether the step was skipped, as `clipping.is_skipped` does.
        """
        parts, averages = self._parts(), averaging.of_groups(self.param_groups)
        limits = clipping.limits(self.max_grad_norm, self.skip_nonfinite)
        params, groups = self._params_and_groups()
        if self._model.module is not None:
            self._check_the_model(params, communicates=limits is not None and self._clipper.group is not None)

        operands = Operands(params, groups, {"grad": list(map(_GRAD, params))})
        switches = self._routing() + [each is not None for each in averages]
        moments = [group.get("moments", self._formats.moments) for group in self.param_groups]
        with torch.set_grad_enabled(False), self._planned(operands, switches, moments, limits is None) as plan:
            is_capturing = cuda.is_in_a_capture()
            driver.check_streams(self._notices.owner, plan, is_capturing)
            clip = None if limits is None else self._clipper.clipping(plan, params, *limits)
            shortcut = self._shortcut if self.backend == "auto" else None
            step = Step(*scale_and_overflow(self), clip, averages, shortcut, self._replicas, host_states)
            driver.dry_run(plan, parts, step, self.backend)

            started = driver.Run(plan, parts, step, self._clipper.sum_over_all)
            is_skipped = partial(clipping.is_skipped, step, started.square)
            self._writing.begin(is_skipped)
            self._planner.is_captured |= is_capturing
            if self._formats.compensate == formats.STOCHASTIC and not is_capturing:
                self._seeds.draw(plan, is_skipped)
            started.finish()
            if averages and averages[0] and self._buffer_average.layers and any(p.grad is not None for p in params):
                self._buffer_average.update(self.param_groups[0], averages[0], is_skipped())
            self._overwrites.note_step(plan.with_remainders)
            if clip is not None:
                self.grad_norm = clip.grad_norm
        return is_skipped

    def _check_the_model(self, params: list[Tensor], communicates: bool) -> None:
        if self._weights.is_a_partition:  # which may have only idle parameters, and which ZeRO can join
            return
        self._model.refuse_if_only_newer_ones_train(self._notices.owner, params)
        if communicates:
            self._notices.of_uneven_inputs(self._model.ddp_wrappers())

    # Settings

    def _settings_for(self, algorithm: Algorithm, group: Group) -> Group:
        """The group, with its settings under the names of that algorithm's Config."""
        return group

    def _config_for(self, algorithm: Algorithm, group: Group) -> Any:
        if checks.flag("differentiable", group.get("differentiable")):
            raise ValueError("differentiable=True is not supported, as the step is in place. Use torch.optim's class.")
        return config.read(algorithm.config, self._settings_for(algorithm, group))

    def _config(self, group: Group) -> Any:
        averaging.of_group(group)
        self._formats.moments_of(group)
        if checks.flag("replicated", group.get("replicated")) and self._weights.is_a_partition:
            raise ValueError('ZeroRedundancyOptimizer gives each parameter to one rank. Leave out "replicated".')
        return [self._config_for(algorithm, group) for algorithm in self._algorithms.each]

    def _parts(self) -> dict[str, Part]:
        return self._algorithms.parts(self.param_groups, self._config_for)

    # Which algorithm steps each parameter, with which state

    def _algorithm_of(self, param: Tensor, group: Group) -> Algorithm:
        return self._algorithm

    def _has_many_matrices(self, param: Tensor, group: Group) -> bool:
        """Whether the tensor has a matrix for each index of its leading axes, and is not one matrix."""
        return False

    def _host_states(self) -> Mapping[int, Any]:
        """By a matrix's place among the parameters, a NamedTuple of what its equations need and no sweep reads."""
        return {}

    def _routing(self) -> list[Any]:
        """Whatever the parameters' algorithms and slots depend on. A change in it makes a new plan."""
        switches = self._algorithms.switches(self.param_groups)
        return switches if self._clipper.group is None else [*switches, *map(self._is_replicated, self.param_groups)]

    def _is_replicated(self, group: Group) -> bool:
        return self._clipper.group is not None and bool(checks.flag("replicated", group.get("replicated")))

    def _member(self, param: Tensor, group: Group) -> Member:
        algorithm = self._algorithm_of(param, group)
        has_many_matrices = None if algorithm.elementwise else self._has_many_matrices(param, group)
        slots = [slot for slot in algorithm.slots if slot.kind != "group counter"]
        slots = [slot for slot in slots if not slot.only_if or self._settings_for(algorithm, group).get(slot.only_if)]
        slots += () if group.get("ema_decay") is None else AVERAGE_SLOTS
        is_coded = self._formats.has_8_bit_moments(param, group, has_many_matrices)
        stored = self._formats.stored(param, slots, is_coded, any(slot.key == STEP.key for slot in algorithm.slots))
        return Member(param, group, stored, algorithm.name, has_many_matrices, self._is_replicated(group))

    def _order(self, params: list[Tensor]) -> Iterable[int]:
        """All ranks share the order, if they exchange sums or matrices by it."""
        has_sums = self._needs_whole_tensors or self.compensate == formats.STOCHASTIC
        if self._replicas is not None or (has_sums and any(map(sharding.is_sharded_type, params))):
            return self._model.agreed_order(params, self.param_groups)
        return range(len(params))

    def _check_operands(self, operands: Operands) -> None:
        """An algorithm that takes flat buffers may have been asked for what does not."""
        is_flat = self._has_flat_buffers()
        needs_the_norm = clipping.limits(self.max_grad_norm, self.skip_nonfinite) is not None
        if is_flat and (needs_the_norm or averaging.of_groups(self.param_groups)) and callers.is_deepspeed():
            raise RuntimeError(
                f"DeepSpeed steps {self._name} on one flat buffer at a time, so it can neither take the norm of all "
                "gradients nor average the model's weights. Leave out max_grad_norm, skip_nonfinite and ema_decay, and "
                'set DeepSpeed\'s "gradient_clipping".'
            )
        has_own_norm = needs_the_norm and self._clipper.group is None and sharding.world_size() > 1
        if has_own_norm and not self._needs_whole_tensors and (is_flat or any(map(fsdp.is_flattened, operands.params))):
            raise RuntimeError(
                f"{self._name} has flat parameters, as under FSDP1, so each rank would take the norm of its own share "
                "of the gradients. Pass the ranks that hold the shares as clip_group=."
            )
        asks = [self._formats.moments_of(group) == "8bit" for group in self.param_groups]
        if message := formats.lost_8_bits([p for p, group in zip(operands.params, operands.groups) if asks[group]]):
            self._notices.say(message, subject="8bit")

    # Checkpoints

    def _fill_state(self) -> None:
        super()._fill_state()
        self._buffer_average.provide(self.param_groups[0])

    def _save_own(self, state_dict: StateDict) -> None:
        self._weights.refuse_inside_a_block("state_dict", "A run could not resume from a {method}() inside {block}()")

    def _read_own(self, state_dict: StateDict) -> Reading:
        self._weights.refuse_inside_a_block("load_state_dict")
        averaging.check_checkpoint(state_dict)
        if warning := self._buffer_average.read(self.param_groups[0], state_dict["param_groups"][0]):
            self._notices.say(warning)
        return Reading(state_dict)

    # The weights

    def _prepare_to_write_state(self) -> None:
        super()._prepare_to_write_state()
        self._buffer_average.provide(self.param_groups[0])
        float32_weights.add_stray_remainders(self._params(), self.state, self._overwrites)

    def using_ema_weights(self) -> AbstractContextManager[None]:
        """Put the average of the weights into the model for the length of a `with` block, to validate or save it.

        A `model.state_dict()` from inside keeps the average, with `model=` that of BatchNorm's statistics too. A tensor
        that has no average yet stays as it is. On leaving, also by an exception, the model has its own weights again at
        their own addresses, and with `model=` its own buffers. Inside, the optimizer refuses to step, load or save.

        A CUDA graph of a forward pass sees the average only if the step is captured too. Under FSDP2, entering and
        leaving reshards the modules. Under FSDP1 and `ZeroRedundancyOptimizer`, the block is refused.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2)
            >>> optimizer = fastopt.AdamW(model.parameters(), ema_decay=0.999)
            >>> with optimizer.using_ema_weights():
            ...     output = model(torch.randn(4, 8))
        """
        has_an_average = any(AVERAGE.key in self.state.get(param, ()) for param in self._params())
        if not has_an_average and not any("ema_decay" in group for group in self.param_groups):
            raise RuntimeError(f"This {self._name} keeps no average of the weights. Build it with an ema_decay.")
        return self._using(weights.THE_AVERAGE)

    @contextmanager
    def _using(self, others: weights.OtherWeights) -> Iterator[None]:
        self._follow_replaced_parameters()
        states = {param: self.state.get(param, {}) for param in self._params()}
        buffers = self._buffer_average.averages(self.param_groups[0]) if others == weights.THE_AVERAGE else {}
        substitution = Substitution(
            states, self._model.modules() or self._buffer_average.layers, self._planner.is_captured
        )
        overwritten = set(self._overwrites.weights())
        matching = [param for param, state in states.items() if REMAINDER.key in state and param not in overwritten]
        try:
            with self._weights.using(others, states, substitution, buffers):
                yield
        finally:
            self._overwrites.note_matching(matching)

    @torch.no_grad()
    def _leave_result_in_the_model(self) -> None:
        """End a run so that the model alone holds what was learned."""
        self._follow_replaced_parameters()
        params = self._params()
        in_order = [params[place] for place in self._model.agreed_order(params, self.param_groups)]
        weights.leave_in_the_model(list(dict.fromkeys(in_order)), self.state, self._overwrites)
        self._buffer_average.leave_in_the_model(self.param_groups[0])

    @never_compiled
    def float32_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """Return `model.state_dict()` with each 16-bit parameter in float32, including what rounding dropped from it.

        Buffers keep their dtypes, tied weights stay tied, and DTensors stay DTensors. A weight that has been loaded or
        overwritten since the last step is exported as it stands, unless the optimizer has been loaded too, or the write
        went through `.data`. Under `ZeroRedundancyOptimizer` it is refused: load the consolidated checkpoint into a
        plain optimizer, and export from that.

        Args:
            model: The module whose parameters the optimizer trains.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2, dtype=torch.bfloat16)
            >>> optimizer = fastopt.AdamW(model.parameters())
            >>> optimizer.float32_state_dict(model)["weight"].dtype
            torch.float32
        """
        self._follow_replaced_parameters()
        float32_weights.add_stray_remainders(self._params(), self.state, self._overwrites)
        return self._weights.exported(model, self.state, self._overwrites)

    @never_compiled
    def load_float32_state_dict(self, model: nn.Module, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Load weights as `model.load_state_dict` does, and keep what rounding to 16 bits drops from trained ones.

        It works before the first step too. A frozen parameter has no state, and is only rounded. No other state
        changes, so in the middle of a run, RangerLars's slow weights still pull toward the old weights.

        Args:
            model: The module whose parameters the optimizer trains.
            state_dict: The model's weights, usually in float32.
            strict: Whether a missing or extra name is an error.

        Example:
            >>> import torch, fastopt
            >>> model = torch.nn.Linear(8, 2, dtype=torch.bfloat16)
            >>> optimizer = fastopt.AdamW(model.parameters())
            >>> optimizer.load_float32_state_dict(model, torch.nn.Linear(8, 2).state_dict())
            <All keys matched successfully>
        """
        self._weights.refuse_inside_a_block("load_float32_state_dict")
        return float32_weights.load(model, state_dict, strict, self._remainders(), self._overwrites)
