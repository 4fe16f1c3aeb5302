"""What `attach` needs of transformers' Trainer that has no public means."""

from typing import Any


def leave_gradients_alone(trainer: Any) -> None:
    """Trainer clips, and even with `max_grad_norm=0` it passes over all gradients to log their norm."""
    for name in ("_clip_grad_norm", "_get_grad_norm"):
        getattr(trainer, name)  # so that a new name is an error, and no gradient is clipped twice
        setattr(trainer, name, _no_norm)


def _no_norm(*arguments: Any, **keywords: Any) -> None:
    return None


def add_first_callback(trainer: Any, callback: Any) -> None:
    trainer.callback_handler.callbacks.insert(0, callback)


def load_optimizer(trainer: Any, checkpoint: str) -> None:
    """`load_best_model_at_end` loads only the model."""
    trainer._load_optimizer_and_scheduler(checkpoint)


def has_flat_buffers(trainer: Any) -> bool:
    is_fsdp1 = trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version == 1
    return trainer.is_deepspeed_enabled or is_fsdp1


def unwrapped_optimizer(trainer: Any) -> Any:
    """The optimizer inside accelerate's wrappers, and DeepSpeed's."""
    optimizer = trainer.optimizer
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer
