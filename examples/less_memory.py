"""What 8-bit moments and stochastic weights cost in held-out loss, for a small transformer that learns from text.

The text is the reference pages that ship with Python. All three runs of a seed share their start, batches and rates.
Run: python -m examples.less_memory
"""

import argparse
import statistics
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional as F

import fastopt

RUNS = {
    "float32 state": (torch.float32, {}),
    "8-bit moments": (torch.float32, {"moments": "8bit"}),
    "8-bit moments, stochastic bf16 weights": (torch.bfloat16, {"moments": "8bit", "compensate": "stochastic"}),
}
CHARACTERS, LENGTH, WIDTH, BATCH = 128, 64, 64, 32


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.characters, self.positions = nn.Embedding(CHARACTERS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        options = {"nhead": 4, "dim_feedforward": 4 * WIDTH, "dropout": 0.0, "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, **options) for _ in range(2))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CHARACTERS))

    def forward(self, rows):
        """The loss of predicting each next character."""
        x = self.characters(rows[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, x.device, x.dtype)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return F.cross_entropy(self.head(x).float().flatten(0, 1), rows[:, 1:].flatten())


def load(device):
    """Rows of text for training, and the last tenth, which is held out. A repeated paragraph counts once."""
    paragraphs = dict.fromkeys(" ".join(each.split()) for name in sorted(topics) for each in topics[name].split("\n\n"))
    text = torch.tensor(list(" ".join(paragraphs).encode("ascii", "ignore")), device=device)
    split = len(text) * 9 // 10
    return text[:split].unfold(0, LENGTH + 1, 1), text[split:].unfold(0, LENGTH + 1, LENGTH)


def train(cls, lr, dtype, options, steps, seed, training, held_out):
    """The held-out loss, and the bytes that weights, gradients and state take for each parameter."""
    torch.manual_seed(seed)
    model = Transformer().to(training.device, dtype)
    optimizer = cls(model.parameters(), lr=lr, weight_decay=0.01, **options)
    warm_up = max(1, steps // 10)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / warm_up, 1 - step / steps))
    for rows in torch.randint(len(training), (steps, BATCH)):
        optimizer.zero_grad()
        model(training[rows]).backward()
        optimizer.step()
        schedule.step()
    params = list(model.parameters())
    size = sum(tensor.nbytes for param in params for tensor in (param, param.grad, *optimizer.state[param].values()))
    with torch.no_grad():
        return model(held_out).item(), size / sum(map(torch.numel, params))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", default="AdamW", choices=["AdamW", "Lamb", "RAdam", "RangerLars"])
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3)
    arguments, data = parser.parse_args(), load("cuda" if torch.cuda.is_available() else "cpu")
    cls, baseline = getattr(fastopt, arguments.optimizer), None
    print(f"{'':40}{'bytes':>6}{'held-out loss':>15}{'change':>8}  by seed")
    for name, (dtype, options) in RUNS.items():
        runs = (
            train(cls, arguments.lr, dtype, options, arguments.steps, seed, *data) for seed in range(arguments.seeds)
        )
        losses, sizes = zip(*runs)
        mean = statistics.mean(losses)
        baseline, by_seed = baseline or mean, " ".join(f"{loss:.4f}" for loss in losses)
        print(f"{name:40}{sizes[0]:6.2f}{mean:15.4f}{mean / baseline - 1:+8.2%}  {by_seed}", flush=True)


if __name__ == "__main__":
    main()
