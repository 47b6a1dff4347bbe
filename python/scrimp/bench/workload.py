"""The tensors that the benchmarks run on."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_WIDTH = 768
_GPT2_LAYER = (
    *[(_WIDTH,)] * 2,
    *((_WIDTH, 3 * _WIDTH), (3 * _WIDTH,), (_WIDTH, _WIDTH)),
    *[(_WIDTH,)] * 3,
    *((_WIDTH, 4 * _WIDTH), (4 * _WIDTH,), (4 * _WIDTH, _WIDTH), (_WIDTH,)),
)
DEFAULT_SIZE = 8 * sum(map(math.prod, _GPT2_LAYER))
# Results are checked on this many tensors from the front: one of each shape.
CHECKED = len(_GPT2_LAYER)


@dataclass
class Contender:
    """Something to time. A case lists ours first, and then the peer to compare with."""

    name: str
    run: Callable[[], object]
    bytes_moved: float = 0
    """For ours: the least traffic to memory that the job needs."""
    state_bytes_per_element: float | None = None


def gpt2_tensors(
    size: int, device: torch.device, dtype: torch.dtype = torch.float32
) -> list[Tensor]:
    """Random tensors in the shapes of GPT-2's layers, with `size` elements in all."""
    tensors = []
    for shape in itertools.cycle(_GPT2_LAYER):
        fitting = shape if math.prod(shape) <= size else (size,)
        tensors.append(torch.randn(fitting, device=device, dtype=dtype))
        size -= tensors[-1].numel()
        if size == 0:
            break
    return tensors
