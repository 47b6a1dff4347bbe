"""Muon's Newton-Schulz iteration, which sets all of a matrix's singular values to about 1.

It runs on many matrices of one shape at once. The products are torch's.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from scrimp import _muon_ops
from scrimp.optim._rule import Group

# The most elements in a batch, unless one matrix has more. A CPU gains only on what fits its
# cache, and a GPU until it is full.
_BATCH_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 25}
# What torch.cpu.get_capabilities calls the instructions for bf16 products, on x86 and on Arm.
_BF16_INSTRUCTIONS = ("avx512_bf16", "amx_bf16", "bf16")


class Matrices(NamedTuple):
    """How a parameter's elements, in their usual order, are read as a stack of matrices."""

    depth: int
    rows: int
    columns: int

    @classmethod
    def of(cls, shape: tuple[int, ...], group: Group) -> "Matrices":
        if is_stack(shape, group):
            return cls(math.prod(shape[:-2]), *shape[-2:])
        return cls(1, shape[0], math.prod(shape[1:]))

    @property
    def cost(self) -> int:
        """The multiplications in one iteration."""
        short, long = sorted((self.rows, self.columns))
        return self.depth * short * short * (2 * long + short)

    def rate_factor(self, group: Group) -> float:
        """What `adjust_lr_fn` multiplies the learning rate by."""
        sides = max(self.rows, 1), max(self.columns, 1)
        outputs, inputs = reversed(sides) if group["transposed"] else sides
        if group["adjust_lr_fn"] == "match_rms_adamw":
            return 0.2 * math.sqrt(max(sides))
        least = 0 if group["adjust_lr_fn"] == "spectral_unclamped" else 1
        return math.sqrt(max(least, outputs / inputs))


def is_stack(shape: tuple[int, ...], group: Group) -> bool:
    """Whether its last two dimensions are the matrices. Otherwise it is a convolution's kernel."""
    return len(shape) == 3 if group["flatten"] is None else not group["flatten"]


def product_dtype(group: Group, device: torch.device) -> torch.dtype:
    """bf16, as in torch, unless the device would have to imitate that, which is slow."""
    chosen: torch.dtype | None = group["ns_dtype"]
    if chosen is not None:
        return chosen
    if device.type == "cuda":
        is_fast = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        capabilities: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
        has_library = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
        is_fast = bool(has_library) and any(map(capabilities.get, _BF16_INSTRUCTIONS))
    return torch.bfloat16 if is_fast else torch.float32


def batch_length(size: int, device: torch.device) -> int:
    """How many tensors of this many elements make a batch."""
    return max(1, _BATCH_ELEMENTS[device.type] // max(size, 1))


def positions_by_kind(kinds: Iterable[Hashable]) -> Iterator[list[int]]:
    """For each kind, in the order of first appearance, the positions that have it."""
    found: dict[Hashable, list[int]] = {}
    for position, kind in enumerate(kinds):
        found.setdefault(kind, []).append(position)
    yield from found.values()


def orthogonalize_(tensor: Tensor, matrices: Matrices, group: Group) -> None:
    """In place, for a contiguous tensor that holds any number of such matrices."""
    if tensor.numel() == 0:
        return
    stack = tensor.view(-1, matrices.rows, matrices.columns)
    for batch in stack.split(batch_length(matrices.rows * matrices.columns, stack.device)):
        _iterate(batch, group)


def _iterate(stack: Tensor, group: Group) -> None:
    (a, b, c), steps = group["ns_coefficients"], group["ns_steps"]
    depth, rows, columns = stack.shape
    # The iterate moves between two buffers, and has to end in the caller's.
    x, following = (
        (torch.empty_like(stack), stack) if steps % 2 else (stack, torch.empty_like(stack))
    )
    gram, polynomial = stack.new_empty(2, depth, *[min(rows, columns)] * 2)
    _muon_ops.normalize(stack, x, group["eps"])
    # With out=, autocast leaves the products alone.
    for _ in range(steps):
        torch.bmm(*((x.mT, x) if rows > columns else (x, x.mT)), out=gram)
        if c == 0:  # On a CPU, torch 2.13's baddbmm is wrong for bf16 with alpha=0.
            torch.mul(gram, b, out=polynomial)
        else:
            torch.baddbmm(gram, gram, gram, beta=b, alpha=c, out=polynomial)
        factors = (x, polynomial) if rows > columns else (polynomial, x)
        torch.baddbmm(x, *factors, beta=a, out=following)
        x, following = following, x
