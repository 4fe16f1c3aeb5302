"""Private parts of `torch.nn`'s modules."""

from torch import nn


def is_batch_norm(module: nn.Module | None) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def padding_of(convolution: nn.Conv2d) -> list[int]:
    """As `F.pad` takes it, with "same" spelled out."""
    return convolution._reversed_padding_repeated_twice


def is_constructed(module: nn.Module) -> bool:
    """False until `nn.Module.__init__` has run, before which it cannot be asked for its children."""
    return "_modules" in vars(module)
