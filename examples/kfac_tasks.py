"""Seven small jobs for `examples/kfac.py`. Each gives a model, its data as rows, and the loss of some rows."""

from collections.abc import Callable
from itertools import pairwise
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F


def _text():
    """The bytes of the reference pages that ship with Python."""
    text = torch.tensor(list("".join(topics[key] for key in sorted(topics)).encode("ascii", "ignore")))
    return text[: len(text) // 64 * 64].view(-1, 64)


def _language_task(model):
    return model, _text(), lambda rows: model(rows, labels=rows).loss


def _next_byte_task(model):
    return model, _text(), lambda rows: F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 128, "n_positions": 64, "n_embd": 64, "n_layer": 2, "n_head": 4}
    zeros = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"], 0)
    return _language_task(GPT2LMHeadModel(GPT2Config(**sizes, **zeros)))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 2}
    return _language_task(LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, use_cache=False)))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(128, 64)
        self.lstm = nn.LSTM(64, 96, num_layers=2, batch_first=True)
        self.head = nn.Linear(96, 128)

    def forward(self, rows):
        return self.head(self.lstm(self.tokens(rows))[0])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(128, 64), nn.Embedding(63, 64)
        layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(64), enable_nested_tensor=False)
        self.head = nn.Linear(64, 128)

    def forward(self, rows):
        mask = nn.Transformer.generate_square_subsequent_mask(63)
        return self.head(self.encoder(self.tokens(rows) + self.positions.weight, mask, is_causal=True))


def lstm():
    return _next_byte_task(Recurrent())


def encoder():
    return _next_byte_task(Encoder())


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


def vit():
    from timm.models.vision_transformer import VisionTransformer

    model = VisionTransformer(img_size=8, patch_size=2, in_chans=1, num_classes=10, embed_dim=48, depth=2, num_heads=4)
    return model, _digits(), lambda rows: F.cross_entropy(model(rows[:, :64].view(-1, 1, 8, 8)), rows[:, 64].long())


class Task(NamedTuple):
    build: Callable
    batch: int
    steps: int
    rates: tuple[float, ...]


TASKS = {
    "gpt2": Task(gpt2, 32, 150, (0.0025, 0.005, 0.01, 0.02, 0.04, 0.08)),
    "llama": Task(llama, 32, 150, (0.00125, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08)),
    "lstm": Task(lstm, 32, 150, (0.005, 0.01, 0.02, 0.04, 0.08, 0.16)),
    "encoder": Task(encoder, 32, 150, (0.0025, 0.005, 0.01, 0.02, 0.04, 0.08)),
    "vit": Task(vit, 64, 80, (0.001, 0.003, 0.01, 0.03, 0.1)),
    "autoencoder": Task(autoencoder, 256, 150, (0.003, 0.01, 0.03, 0.1, 0.3)),
    "convnet": Task(convnet, 128, 80, (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)),
}
