"""bf16 matrix products at a usable speed, on a processor that has no bf16 instructions.

There torch's own take over ten times as long as fp32 ones. These do what a tensor core does: bf16
operands, sums in fp32, and one rounding to bf16. Nothing that uses them is timed.
"""

import functools
import warnings

import torch
from torch import Tensor


def _mm(a: Tensor, b: Tensor) -> Tensor:
    # With out=, these are other ops than the ones that they stand in for.
    return torch.mm(_widened(a), _widened(b), out=_widened(a.new_empty(0))).to(a.dtype)


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    operands, result = map(_widened, (bias, a, b)), _widened(a.new_empty(0))
    return torch.addmm(*operands, beta=beta, alpha=alpha, out=result).to(a.dtype)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


@functools.cache
def install() -> torch.library.Library:
    """For the rest of this process."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl("mm", _mm, "CPU")
        library.impl("addmm", _addmm, "CPU")
    return library
