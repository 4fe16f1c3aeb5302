"""A recipe: Hugging Face's Trainer with GradVac, PCGrad or MetaBalance.

The model's output has a "losses" entry with one loss per task. Pass a GradVac as both `method` and the
optimizer, or a MetaBalance as `method` beside an ordinary optimizer. On several ranks, give the method
`model=model`. Use bf16 or float32, not fp16.
"""

from pathlib import Path

import torch
from transformers import Trainer

import fastopt


class MultiTaskTrainer(Trainer):
    def __init__(self, *args, method, **kwargs):
        super().__init__(*args, **kwargs)
        if self.args.fp16:
            raise ValueError("Trainer's loss scaler would not see these backward passes. Use bf16=True.")
        self.method = method

    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        with self.compute_loss_context_manager():
            losses = model(**self._prepare_inputs(inputs))["losses"]
        losses = [loss / self.current_gradient_accumulation_steps for loss in losses]
        self.method.backward(losses)
        if self.accelerator.sync_gradients:
            self.method.merge()  # before Trainer clips
        return sum(losses).detach()

    # Trainer saves its optimizer, which a GradVac is. A MetaBalance is saved beside it.

    def _save_optimizer_and_scheduler(self, output_dir):
        super()._save_optimizer_and_scheduler(output_dir)
        if isinstance(self.method, fastopt.MetaBalance) and self.args.should_save:
            torch.save(self.method.state_dict(), Path(output_dir, "metabalance.pt"))

    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        if isinstance(self.method, fastopt.MetaBalance) and checkpoint is not None:
            self.method.load_state_dict(torch.load(Path(checkpoint, "metabalance.pt"), "cpu", weights_only=True))
