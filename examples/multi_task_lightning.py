"""A recipe: Lightning's manual optimization with GradVac, PCGrad or MetaBalance.

The model's output has a "losses" entry with one loss per task. `make_optimizers(model)` returns
`[GradVac(...)]`, or `[MetaBalance(...), optimizer]`. On several ranks, give the method `model=model`.
Use bf16 or float32, not "16-mixed".
"""

import lightning
import torch


class MultiTaskModule(lightning.LightningModule):
    def __init__(self, model, make_optimizers, max_norm=1.0):
        super().__init__()
        self.automatic_optimization = False
        self.model, self.make_optimizers, self.max_norm = model, make_optimizers, max_norm

    def configure_optimizers(self):
        if self.trainer.precision == "16-mixed":
            raise ValueError('Lightning\'s loss scaler would not see these backward passes. Use "bf16-mixed".')
        return self.make_optimizers(self.model)

    def training_step(self, batch):
        both = self.optimizers()
        method, optimizer = both if isinstance(both, list) else (both, both)
        method.backward(self.model(batch)["losses"])
        method.merge()
        torch.nn.utils.clip_grad_norm_(self.parameters(), self.max_norm)
        optimizer.step()
        optimizer.zero_grad()
