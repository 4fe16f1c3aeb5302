"""Muon in float64, by way of the singular values, which shares no step with the iteration on matrices."""

import math

import pytest
import torch
from torch import nn

from tests.support import DEVICE

QUINTIC = (3.4445, -4.7750, 2.0315)
SCALES = {
    None: lambda r, c: math.sqrt(max(1, r / c)),
    "original": lambda r, c: math.sqrt(max(1, r / c)),
    "match_rms_adamw": lambda r, c: 0.2 * math.sqrt(max(r, c)),
    "spectral_unclamped": lambda r, c: math.sqrt(r / c),
}
LARGEST_ERROR = {"reference": 2e-5, "compiled": 2e-5, "triton": 0.01}
SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"num_key_value_heads": 1, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}


def orthogonalised(matrix, polynomials=(QUINTIC,) * 5, eps=1e-7):
    left, values, right = torch.linalg.svd(matrix.detach().cpu().double(), full_matrices=False)
    values = values / values.norm().clamp(min=eps)
    for a, b, k in polynomials:
        values = a * values + b * values**3 + k * values**5
    return (left * values @ right).to(matrix.device)


def first_step(matrix, adjustment=None, **iteration):
    """What a weight of zeros becomes, at a rate of 1."""
    return -SCALES[adjustment](*matrix.shape) * orthogonalised(matrix, **iteration)


def zeros(shapes, dtype=torch.float32):
    return [nn.Parameter(torch.zeros(shape, dtype=dtype, device=DEVICE)) for shape in shapes]


def error_of(actual, expected):
    return ((actual.detach().double() - expected).norm() / expected.norm()).item()


def assert_near(actual, expected, backend):
    error = error_of(actual, expected)
    assert error <= LARGEST_ERROR[backend], f"the error is {error:.2g} for a matrix of {tuple(expected.shape)}"


def language_model(family, head="ForCausalLM", **options):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    return getattr(transformers, family + head)(getattr(transformers, f"{family}Config")(**SMALL | options))
