"""`attach`: checking the call, and setting the trainer up."""

from typing import Any

from fastopt.trainer.recipe import Recipe


def attach(trainer: Any, optimizer: str | type = "AdamW", **keywords: Any) -> None:
    """Make a transformers `Trainer`, or one of TRL's, train with a fastopt optimizer.

    The optimizer is built when the trainer would build its own. Its rate, betas, ε, weight decay and clipping come from
    the trainer's arguments. When `train()` returns, the model holds what was learned: the average if there is an
    `ema_decay`, and 16-bit weights rounded stochastically from their exact values.

    Args:
        trainer: A trainer that has no optimizer yet.
        optimizer: A first-order class, `Muon` or `KFAC`, or the name of one.
        keywords: Arguments of that class. They override the trainer's.

    Example:
        >>> import torch, fastopt
        >>> model = torch.nn.Linear(8, 2)
        >>> from transformers import Trainer, TrainingArguments
        >>> from tempfile import mkdtemp
        >>> trainer = Trainer(model, TrainingArguments(mkdtemp(), learning_rate=2e-5))
        >>> fastopt.attach(trainer, "AdamW", moments="8bit")
        >>> trainer.create_optimizer().param_groups[0]["lr"]
        2e-05
    """
    from fastopt.trainer.run import Run, Trainer

    if not isinstance(trainer, Trainer):
        raise TypeError(f"attach takes a Trainer of transformers or TRL, not a {type(trainer).__name__}.")
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        raise ValueError(
            "This trainer already has an optimizer. Build it without optimizers= or optimizer_cls_and_kwargs=, and "
            "call attach once, before train()."
        )
    Run(trainer, Recipe(optimizer, keywords)).install()
