"""Whether the smaller formats save the memory that they were chosen for."""

from torch import Tensor, nn

from fastopt.core.formats import suits_8_bits

FLOAT32_COPIES = (
    'compensate="stochastic" saves nothing here, since the parameters have been replaced by flat float32 buffers, as '
    "under DeepSpeed. To keep the weights in 16 bits, use DDP or FSDP2."
)


def lost_8_bits(params: list[Tensor]) -> str | None:
    """A warning, if most elements of the parameters that ask for 8-bit moments do not get them."""
    trained = [p for p in params if (p.requires_grad or p.grad is not None) and not nn.parameter.is_lazy(p)]
    total, coded = sum(map(Tensor.numel, trained)), sum(map(Tensor.numel, filter(suits_8_bits, trained)))
    if 2 * coded >= total:
        return None
    if all(param.dim() == 1 for param in trained):
        cause = "These are all vectors. If FSDP1 or DeepSpeed's ZeRO has flattened them, use FSDP2 or DDP instead"
    else:
        cause = (
            "It takes a real tensor of at most 32 bits, with two or more axes, at least 4,096 elements, and rows whose "
            'length is a multiple of 32. Give the others a group with "moments": "float32"'
        )
    return f'moments="8bit" applies to only {coded / total:.0%} of the elements, and the rest save no memory. {cause}.'
