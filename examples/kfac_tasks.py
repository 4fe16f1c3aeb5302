"""Three small jobs for `examples/kfac.py`. Each gives a model, its data as rows, and the loss of some rows."""

from collections.abc import Callable
from itertools import pairwise
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F


def gpt2():
    """On the bytes of the reference pages that ship with Python."""
    from transformers import GPT2Config, GPT2LMHeadModel

    text = torch.tensor(list("".join(topics[key] for key in sorted(topics)).encode("ascii", "ignore")))
    sizes = {"vocab_size": 128, "n_positions": 64, "n_embd": 64, "n_layer": 2, "n_head": 4}
    zeros = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"], 0)
    model = GPT2LMHeadModel(GPT2Config(**sizes, **zeros))
    return model, text[: len(text) // 64 * 64].view(-1, 64), lambda rows: model(rows, labels=rows).loss


def _digits():
    """Pixels, and then the label. `examples/digits.py` credits the data."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    return torch.cat([images / 16, labels[:, None]], 1).float()


def autoencoder():
    widths = [64, 128, 64, 32, 8, 32, 64, 128, 64]
    model = nn.Sequential(*[layer for sides in pairwise(widths) for layer in (nn.Linear(*sides), nn.Tanh())][:-1])
    return model, _digits()[:, :64], lambda rows: (model(rows) - rows).square().sum(1).mean()


def convnet():
    model = nn.Sequential(nn.Unflatten(1, (1, 8, 8)))
    for before, after in pairwise([1, 16, 32, 32]):
        model.extend([nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(4, after), nn.ReLU()])
    model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)])
    return model, _digits(), lambda rows: F.cross_entropy(model(rows[:, :64]), rows[:, 64].long())


class Task(NamedTuple):
    build: Callable
    batch: int
    steps: dict[str, int]  # for each optimizer
    rates: tuple[float, ...]


TASKS = {
    "gpt2": Task(gpt2, 32, {"AdamW": 600, "KFAC": 300}, (0.0025, 0.005, 0.01, 0.02, 0.04)),
    "autoencoder": Task(autoencoder, 256, {"AdamW": 600, "KFAC": 150}, (0.003, 0.01, 0.03, 0.1)),
    "convnet": Task(convnet, 128, {"AdamW": 200, "KFAC": 80}, (0.003, 0.01, 0.03, 0.1, 0.3)),
}
