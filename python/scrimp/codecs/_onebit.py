from dataclasses import dataclass

import torch

from scrimp._ops import BLOCK, block_count
from scrimp.codecs._codec import Codec


@dataclass(frozen=True)
class OneBit(Codec):
    """Seide et al.'s 1-bit quantizer, at 1.25 bits an element.

    An element sends only whether it is negative. In each block of 256 the negative elements decode
    to their mean, and the others to theirs. Training needs the residual.
    """

    def packet_format(self, dtype: torch.dtype) -> str:
        return "onebit"

    def packet_bytes(self, size: int, dtype: torch.dtype) -> int:
        return block_count(size) * (BLOCK // 8 + 8)
