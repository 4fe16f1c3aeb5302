"""The backward passes whose statistics add up to the Gauss-Newton matrix of a mean of per-sample losses."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fastopt.compat.autograd import is_product_with
from fastopt.core.declarations import scalar_dtype, working_dtype

_MANY_OUTPUTS = 1000
_ADVICE = "With curv_type='Hessian', the closure must call loss.backward(create_graph=True) and return (loss, output)"


def loss_and_output(result: Any, grads: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    if not (isinstance(result, tuple | list) and len(result) == 2 and all(isinstance(t, Tensor) for t in result)):
        raise RuntimeError(f"{_ADVICE}; it returned a {type(result).__name__}.")
    loss, output = result
    if not (loss.numel() == 1 and output.dim() > 0 and loss.requires_grad and output.requires_grad):
        raise RuntimeError(f"{_ADVICE}: a scalar and the model's output, neither of them detached.")
    if not any(grad.requires_grad for grad in grads):
        raise RuntimeError(f"{_ADVICE}; its gradients have no graph.")
    return loss, output


def warning_of_many_passes(output: Tensor) -> str | None:
    """An exact Fisher matrix is a Gauss-Newton matrix too."""
    if (columns := math.prod(output.shape[1:])) <= _MANY_OUTPUTS:
        return None
    return (
        f"An exact Fisher or Gauss-Newton matrix takes a backward pass for each of the {columns:,} outputs. Use "
        "'Fisher' with approx_type='mc', or 'Cov'."
    )


def with_random_signs(passes: Iterable[Tensor], device: torch.device, seed: int) -> Iterator[Tensor]:
    """Give each sample a sign in each pass, which changes nothing unless a layer couples the samples.

    BatchNorm in training mode does, and would cancel what they share. With signs, its curvature is right on average.
    """
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed)
    for grad in passes:
        shape = (len(grad), *[1] * (grad.dim() - 1))
        yield grad * (2 * torch.randint(2, shape, generator=generator, device=device) - 1)


def passes(loss: Tensor, output: Tensor, scale: Tensor | None) -> Iterator[Tensor]:
    """The columns of S / N, where S[n] S[n]ᵀ is N · ∂²L/∂output[n]² without its negative eigenvalues."""
    samples = len(output)
    with torch.enable_grad():
        (slope,) = torch.autograd.grad(loss, output, create_graph=True, allow_unused=True)
        if slope is None:
            raise RuntimeError(f"{_ADVICE}; the loss was not computed from that output.")
        columns = []
        for column in slope.reshape(samples, -1).T:
            found = None
            if column.requires_grad:
                (found,) = torch.autograd.grad(column.sum(), output, retain_graph=True, allow_unused=True)
            columns.append((torch.zeros_like(output) if found is None else found).reshape(samples, -1))
    hessian = samples * torch.stack(columns, 2).to(scalar_dtype(output.device))
    if scale is not None and is_product_with(loss, scale):  # the closure returned `scaler.scale(loss)`
        hessian /= scale
    values, vectors = torch.linalg.eigh(hessian.nan_to_num(0, 0, 0))
    factor = vectors * values.clamp(min=0).sqrt()[:, None] + 0 * hessian  # what was not finite stays so
    for column in (factor / samples).to(working_dtype(output.dtype)).unbind(2):
        yield column.reshape(output.shape)
