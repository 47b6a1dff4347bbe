from dataclasses import dataclass
from typing import ClassVar

import torch

from scrimp.codecs._codec import Codec

_FORMATS = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}


@dataclass(frozen=True)
class Exact(Codec):
    """No compression: the elements travel in their own dtype."""

    lossless: ClassVar[bool] = True

    def packet_format(self, dtype: torch.dtype) -> str:
        return _FORMATS[dtype]

    def packet_bytes(self, size: int, dtype: torch.dtype) -> int:
        return size * dtype.itemsize
