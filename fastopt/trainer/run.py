"""What an attached optimizer does in a trainer's run: it is built, clips, is evaluated, and leaves its result."""

import math
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from torch import nn
from transformers import Trainer, TrainerCallback

from fastopt.compat import trainer as internals
from fastopt.core.formats import HALVES
from fastopt.trainer.recipe import Recipe


class Run(TrainerCallback):
    def __init__(self, trainer: Trainer, recipe: Recipe) -> None:
        self._trainer: Any = trainer
        self._recipe, self._is_training = recipe, False
        self._optimizer: Any = None

    def install(self) -> None:
        trainer = self._trainer
        trainer.optimizer_cls_and_kwargs = (self._factory, {})
        internals.add_first_callback(trainer, self)  # since others may save the model when training ends
        trainer.train = update_wrapper(partial(self._train, trainer.train), trainer.train)
        trainer.evaluation_loop = partial(self._evaluation_loop, trainer.evaluation_loop)
        if self._clips:
            internals.leave_gradients_alone(trainer)
            trainer.log = partial(self._log, trainer.log)

    @property
    def _clips(self) -> bool:
        """A step on flat buffers sees only part of the gradients, unless the user says where the rest are."""
        return not internals.has_flat_buffers(self._trainer) or "max_grad_norm" in self._recipe.keywords

    @property
    def _averages(self) -> bool:
        return any("ema_decay" in group for group in self._optimizer.param_groups)

    def _factory(self) -> Callable[[nn.Module], Any]:
        return self._build

    def _build(self, model: nn.Module) -> Any:
        trainer, arguments = self._trainer, self._trainer.args
        # An infinite limit still gives the norm for the log.
        max_norm = (
            (arguments.max_grad_norm if (arguments.max_grad_norm or 0) > 0 else math.inf) if self._clips else None
        )
        self._optimizer = self._recipe.build(model, set(trainer.get_decay_parameter_names(model)), arguments, max_norm)
        return self._optimizer

    def _train(self, train: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        try:
            return train(*arguments, **keywords)
        finally:
            self._is_training = False  # no callback hears of an interrupt

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._optimizer is None or internals.unwrapped_optimizer(self._trainer) is not self._optimizer:
            raise RuntimeError(
                'This trainer has made or been given another optimizer than attach\'s. Take "optimizer" out of any '
                "DeepSpeed config, do not set trainer.optimizer, and let create_optimizer call that of Trainer."
            )
        if self._averages and internals.has_flat_buffers(self._trainer):
            raise RuntimeError("The average cannot be put into FSDP1's or DeepSpeed's flat buffers. Use FSDP2 or DDP.")
        if args.load_best_model_at_end and args.save_only_model and self._holds_part_of_the_model():
            raise RuntimeError(
                "With save_only_model, the best checkpoint would lack the average or the remainders, which the "
                "optimizer holds. Turn off save_only_model or load_best_model_at_end."
            )
        self._is_training = True

    def _holds_part_of_the_model(self) -> bool:
        has_halves = any(param.dtype in HALVES for group in self._optimizer.param_groups for param in group["params"])
        return self._averages or (has_halves and self._optimizer.compensate not in (False, "stochastic"))

    def _evaluation_loop(self, loop: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if not (self._is_training and self._averages):
            return loop(*arguments, **keywords)
        with self._optimizer.using_ema_weights():
            return loop(*arguments, **keywords)

    def _log(self, log: Callable[..., None], logs: dict[str, float], *arguments: Any, **keywords: Any) -> None:
        if "loss" in logs and self._trainer.accelerator.optimizer_step_was_skipped:
            logs["grad_norm"] = math.inf  # the scaler has not called the step
        elif "loss" in logs and (norm := getattr(self._optimizer, "grad_norm", None)) is not None:
            logs["grad_norm"] = norm.item()
        log(logs, *arguments, **keywords)

    def on_train_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._is_training = False
        if self._trainer.is_deepspeed_enabled or not self._holds_part_of_the_model():
            return
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            internals.load_optimizer(self._trainer, state.best_model_checkpoint)
        self._optimizer._leave_result_in_the_model()
