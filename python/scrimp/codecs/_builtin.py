"""The codecs that have kernels. All work on blocks of 256 elements."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from scrimp import _local_ops, _ops
from scrimp._ops import BLOCK, block_count
from scrimp.codecs._codec import Codec, row_width

_PLANE_BYTES = BLOCK // 8
_FLOAT_FORMATS = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
# An unbiased codec's loss is nearly as large as its input. Sent all at once it would swamp the
# next gradient; spread over several steps it still cancels, and adds little noise to each.
_GRADUAL_SHARE = 0.3


class KernelCodec(Codec):
    """A codec whose `packet_format` the kernels know, so that they can fuse it with a step."""

    @abstractmethod
    def packet_format(self, dtype: torch.dtype) -> str: ...

    def compress(self, x: Tensor, key: int) -> Tensor:
        """The bytes that `encode` makes of `x`, with no residual."""
        return self.encode(x, key=key).data

    def decompress(self, data: Tensor, size: int) -> Tensor:
        """The `size` fp32 elements that the bytes in `data` stand for."""
        output = data.new_empty(size, dtype=torch.float32)
        _ops.decode([data], [output], self.packet_format(torch.float32), self._rows_of([output]))
        return output

    def _write(self, call: _ops.EncodeCall) -> None:
        _ops.encode(call, self.packet_format(call.inputs[0].dtype))

    def _write_deltas(self, call: _ops.EncodeCall, anchors: list[Tensor]) -> None:
        _local_ops.encode_delta(call, anchors, self.packet_format(torch.float32))

    def _for_kernels(
        self, packets: list[Tensor], sizes: list[int], dtype: torch.dtype
    ) -> tuple[list[Tensor], str]:
        return packets, self.packet_format(dtype)


@dataclass(frozen=True)
class Exact(KernelCodec):
    """No compression: the elements travel in their own dtype."""

    lossless = True
    is_random = False

    def packet_format(self, dtype: torch.dtype) -> str:
        """The dtype's name, such as `bfloat16`."""
        return _FLOAT_FORMATS[dtype]

    def packet_bytes(self, size: int, dtype: torch.dtype) -> int:
        """As many bytes as the elements take in memory."""
        return size * dtype.itemsize


@dataclass(frozen=True)
class OneBit(KernelCodec):
    """Seide et al.'s 1-bit quantizer, at 1.25 bits an element.

    An element sends only whether it is negative. In each block the negative elements decode to
    their mean, and the others to theirs. Training needs the residual.
    """

    is_random = False

    def packet_format(self, dtype: torch.dtype) -> str:
        """`onebit`, for every dtype."""
        return "onebit"

    def packet_bytes(self, size: int, dtype: torch.dtype) -> int:
        """40 bytes a block: its signs and its two means."""
        return block_count(size) * (_PLANE_BYTES + 8)


@dataclass(frozen=True)
class Rotated(KernelCodec):
    """A random rotation of each block, then 1, 2 or 4 `bits` an element, plus an eighth of a bit.

    It is right on average unless a few elements dominate a block. The residual repays that bias.
    """

    bits: int = 1
    residual_share = _GRADUAL_SHARE

    def __post_init__(self) -> None:
        if type(self.bits) is not int or self.bits not in (1, 2, 4):
            raise ValueError(f"Rotated got bits={self.bits!r}; choose 1, 2 or 4")

    def packet_format(self, dtype: torch.dtype) -> str:
        """`rotated` and the bits, such as `rotated1`, for every dtype."""
        return f"rotated{self.bits}"

    def packet_bytes(self, size: int, dtype: torch.dtype) -> int:
        """32 bytes a block for each bit, and 4 more."""
        return block_count(size) * (self.bits * _PLANE_BYTES + 4)


@dataclass(frozen=True)
class Balanced(KernelCodec):
    """`Rotated`, for matrices whose rows and columns differ in scale.

    Each row's error is in proportion to that row, and a row of zeros decodes to zeros. Under
    `scrimp.distributed` the ranks also agree on a scale for each column. It takes 1, 2 or 4 `bits`
    an element, plus an eighth of a bit. Rows of under 96 elements may take more.
    """

    bits: int = 1
    residual_share = _GRADUAL_SHARE
    _has_rows = True

    def __post_init__(self) -> None:
        if type(self.bits) is not int or self.bits not in (1, 2, 4):
            raise ValueError(f"Balanced got bits={self.bits!r}; choose 1, 2 or 4")

    def packet_format(self, dtype: torch.dtype) -> str:
        """`balanced` and the bits, such as `balanced1`, for every dtype."""
        return f"balanced{self.bits}"

    def packet_bytes(self, size: int, dtype: torch.dtype) -> int:
        """For a vector, or rows that are long enough: 32 bytes a block for each bit, and 4 more."""
        return self._bytes_in_rows(size, dtype, row_width([size]))

    def _bytes_in_rows(self, size: int, dtype: torch.dtype, width: int) -> int:
        # The first word has the codes of four rows, and each further one those of eight.
        most_rows = -((math.gcd(width, BLOCK) - BLOCK) // width) + 1
        return block_count(size) * (self.bits * _PLANE_BYTES + 4 + (most_rows + 3) // 8 * 4)


@dataclass(frozen=True)
class Float8(KernelCodec):
    """A byte an element: a float that is rounded at random, so that it is right on average.

    Each element is off by under a quarter of itself, unless it is under 2^-31 of the largest in
    its block. Then it decodes to zero.
    """

    def packet_format(self, dtype: torch.dtype) -> str:
        """`float8`, for every dtype."""
        return "float8"

    def packet_bytes(self, size: int, dtype: torch.dtype) -> int:
        """A byte an element, up to a multiple of 4, and 4 more for each block."""
        return 4 * (block_count(size) + (size + 3) // 4)


@dataclass(frozen=True)
class QSGD(KernelCodec):
    """Rounds at random to 2^bits - 1 even levels that reach the block's largest magnitude.

    It is right on average, and takes 2 to 8 `bits` an element, plus an eighth of a bit.
    """

    bits: int = 4
    residual_share = _GRADUAL_SHARE

    def __post_init__(self) -> None:
        if type(self.bits) is not int or not 2 <= self.bits <= 8:
            raise ValueError(f"QSGD got bits={self.bits!r}; choose from 2 to 8")

    def packet_format(self, dtype: torch.dtype) -> str:
        """`qsgd` and the bits, such as `qsgd4`, for every dtype."""
        return f"qsgd{self.bits}"

    def packet_bytes(self, size: int, dtype: torch.dtype) -> int:
        """32 bytes a block for each bit, and 4 more."""
        return block_count(size) * (self.bits * _PLANE_BYTES + 4)


@dataclass(frozen=True)
class TopK(KernelCodec):
    """Keeps the largest magnitudes of each block, at 5 bytes each: `ratio` of 256, rounded up.

    Training needs the residual.
    """

    ratio: float = 0.01
    is_random = False

    def __post_init__(self) -> None:
        if not (isinstance(self.ratio, Real) and 0 < float(self.ratio) <= 1):
            raise ValueError(f"TopK got ratio={self.ratio!r}; choose one above 0, up to 1")

    @property
    def kept(self) -> int:
        """How many elements of a block are sent."""
        return math.ceil(self.ratio * BLOCK)

    def packet_format(self, dtype: torch.dtype) -> str:
        """`topk` and how many are `kept`, such as `topk3`, for every dtype."""
        return f"topk{self.kept}"

    def packet_bytes(self, size: int, dtype: torch.dtype) -> int:
        """5 bytes for each element kept, with each block padded to a multiple of 4."""
        return block_count(size) * 4 * (self.kept + (self.kept + 3) // 4)
