"""A recipe: Hugging Face's Trainer with an optimizer that clips inside its step.

Give the optimizer `max_grad_norm=1.0`, and `TrainingArguments` `max_grad_norm=0`. Even then, Trainer itself would read
and rewrite every gradient, only to log their norm.
"""

from transformers import Trainer


class ClippingInTheStepTrainer(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        if self.args.max_grad_norm > 0:
            raise ValueError("Trainer would clip too. Pass max_grad_norm=0 to TrainingArguments.")

    def _get_grad_norm(self, model, grad_norm=None):
        return None

    def log(self, logs, *args, **kwargs):
        optimizer = getattr(self.optimizer, "optimizer", self.optimizer)  # inside accelerate's wrapper
        if "loss" in logs and optimizer.grad_norm is not None:
            logs["grad_norm"] = optimizer.grad_norm.item()
        super().log(logs, *args, **kwargs)
