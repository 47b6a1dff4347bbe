"""Smaller forms of a tensor: masks and indices exactly, and anything else with loss.

None of these makes a temporary of the tensor's size, or draws from torch's random generators.
"""

import enum
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from numbers import Real

import torch
from torch import Tensor

from scrimp import _ops
from scrimp._layout import Order, element_span, is_dense, memory_order, ordered, require_supported

# The most elements that are copied at once, to or from a tensor with gaps.
_MOST_COPIED = 1 << 18
# Most tensors show within this many elements that they are not masks.
_GLANCE = 4096
# The kernels hold an index in an fp32.
_INDEX_LIMIT = 1 << 24
_calls = itertools.count()


class Tolerance(enum.IntEnum):
    """How much rounding the backward can stand in a saved tensor."""

    NONE = 0
    LITTLE = 1
    ANY = 2

    def bits(self, asked: int | None) -> int | None:
        """How many bits it gets when the user has asked for these."""
        return asked if self == Tolerance.ANY or asked is None else 8


def pieces(tensor: Tensor) -> list[Tensor]:
    """Views that cover the tensor, and depend only on its shape and strides.

    There is one, flat and contiguous, unless the tensor has gaps. An expanded dimension is
    covered once.
    """
    if tensor.numel() == 0:
        return []
    if tensor.is_contiguous():
        return [tensor.view(-1)]
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    distinct = tensor.as_strided([size if stride else 1 for size, stride in dims], tensor.stride())
    span = len(element_span(tensor))
    if span <= distinct.numel():
        return [tensor.as_strided((span,), (1,))]
    return list(_split(ordered(distinct, memory_order(distinct))))


def _split(view: Tensor) -> Iterator[Tensor]:
    row = view.numel() // len(view)
    if row <= _MOST_COPIED:
        yield from view.split(_MOST_COPIED // row)
    else:
        for part in view:
            yield from _split(part)


class Packed:
    """A tensor in fewer bytes, on the same device. It holds no reference to the original."""

    def __init__(self, like: Tensor) -> None:
        self._shape, self._strides = like.shape, like.stride()
        self._dtype, self._device = like.dtype, like.device
        self._decoders: list[tuple[Callable[..., None], int | None]] = []
        self.nbytes = 0
        """The device memory that this holds."""

    def _add_piece(
        self, decode: Callable[..., None], *operands: Tensor | float, noise_key: int | None = None
    ) -> None:
        self._decoders.append((partial(decode, *operands), noise_key))
        self.nbytes += sum(o.nbytes for o in operands if isinstance(o, Tensor))

    def unpack(self, subtract_noise: bool = False) -> Tensor:
        """A new tensor with the original's shape, dtype and strides, at storage offset 0.

        `subtract_noise` takes away the noise that random rounding added, which halves the squared
        error. Zeros stay zero as before, but other elements may leave their block's range by half a
        step, and so change sign: that suits a product, and not a ReLU. Other forms have no noise.
        """
        result = torch.empty_strided(
            self._shape, self._strides, dtype=self._dtype, device=self._device
        )
        for piece, (decode, key) in zip(pieces(result), self._decoders, strict=True):
            if subtract_noise and key is not None:
                decode = partial(decode, key=key)
            if piece.is_contiguous():
                decode(piece)
            else:
                decode(staged := piece.new_empty(piece.shape))
                piece.copy_(staged)
        return result


def _suits_kernels(x: Tensor, *dtypes: torch.dtype) -> bool:
    return x.dtype in dtypes and x.layout == torch.strided and (x.is_cpu or x.is_cuda)


def _one_constant(constants: Tensor) -> float | None:
    low, high = (float(end) for end in constants.aminmax())
    constant = high or low
    return constant if ((constants == 0) | (constants == constant)).all() else None


def pack_mask(x: Tensor) -> Packed | None:
    """`x` exactly, at one bit an element, or **None if `x` is not a mask**.

    A mask is bool, or is float32, bfloat16 or float16 and holds only +0 and one other number, as
    the one that dropout saves on a CPU does. Telling that of floats waits for a GPU.
    """
    if not _suits_kernels(x, torch.bool, *_ops.FLOAT_TYPES):
        return None
    packed = Packed(x)
    for piece in pieces(x.detach()):
        flat = piece.contiguous().view(-1)
        if x.dtype == torch.bool:
            packed._add_piece(_ops.unpack_mask, _ops.pack_mask(flat)[0], 1.0)
            continue
        if len(flat) > 16 * _GLANCE and _one_constant(_ops.pack_mask(flat[:_GLANCE])[1]) is None:
            return None
        mask, constants = _ops.pack_mask(flat)
        if (constant := _one_constant(constants)) is None:
            return None
        packed._add_piece(_ops.unpack_mask, mask, constant)
    return packed


def pack_indices(x: Tensor) -> Packed | None:
    """`x` exactly, in as few bits as it varies by, or None unless it is dense int64 in [0, 2^24).

    Max pooling's indices stay inside one window at each position, whatever the image and channel,
    and so take about 5 bits in place of 64. This waits for a GPU.
    """
    if not (_suits_kernels(x, torch.int64) and x.numel() and is_dense(x)):
        return None
    # Leading dimensions share their bases: a batch of images' first two, and more while the bases
    # would be large beside the codes.
    splits = range(2 if x.dim() > 3 else 1, x.dim())
    leading = tuple(range(next((n for n in splits if math.prod(x.shape[:n]) >= 32), x.dim())))
    # torch's amin is ten times slower on int64 than on pairs of int32.
    words = pieces(x)[0].view(torch.int32)
    words = words.as_strided((*x.shape, 2), (*(2 * stride for stride in x.stride()), 1))
    least_words = words.amin(leading, keepdim=True) if leading else words
    least, most = least_words[..., 0], x.amax(leading, keepdim=True)
    low, high, spread = torch.stack([least_words.min(), most.max(), (most - least).max()]).tolist()
    if low < 0 or high >= _INDEX_LIMIT or spread.bit_length() > _ops.MOST_CODE_BITS:
        return None
    packed, least, bits = Packed(x), least.float(), spread.bit_length()
    bases = partial(_bases_in_memory_order, shape=x.shape, order=memory_order(x))

    def decode(planes: Tensor, least: Tensor, output: Tensor) -> None:
        _ops.unpack_indices(planes, bases(least), bits, output)

    packed._add_piece(decode, _ops.pack_indices(pieces(x)[0], bases(least), bits), least)
    return packed


def _bases_in_memory_order(least: Tensor, shape: torch.Size, order: Order) -> Tensor:
    """One period of `least` expanded to `shape`, and a block more."""
    bases = ordered(least.expand(shape), order)
    while bases.dim() and (bases.stride(0) == 0 or len(bases) == 1):
        bases = bases[0]
    period = bases.reshape(-1)
    return torch.cat([period, period[torch.arange(_ops.BLOCK, device=least.device) % len(period)]])


def check_precision(bits: int | None, error_bound: float | None) -> None:
    """Raises unless exactly one of the two is given, and is one that `quantize` takes."""
    if (bits is None) == (error_bound is None):
        raise ValueError(
            f"got bits={bits!r} and error_bound={error_bound!r}; pass exactly one, such as bits=4"
        )
    if bits is not None and not (isinstance(bits, int) and bits in (2, 4, 8)):
        raise ValueError(f"bits is {bits!r}, but must be 2, 4 or 8")
    is_number = isinstance(error_bound, Real) and not isinstance(error_bound, bool)
    if error_bound is not None and not (is_number and 0 < error_bound < math.inf):
        raise ValueError(f"error_bound is {error_bound!r}, but must be a positive, finite number")


def quantize(x: Tensor, bits: int | None = None, error_bound: float | None = None) -> Packed:
    """`x`, of float32, bfloat16 or float16, with each block of 256 rounded within its own range.

    With `bits` (2, 4 or 8), rounding is random and right on average, and a block that holds an inf
    or NaN comes back all NaN. The noise follows from torch's seed and the number of earlier calls.

    With `error_bound`, every element comes back within that distance, and an inf or NaN as itself.
    Each block takes the bits that it needs, so the size depends on the values and a GPU is waited
    for. Where no code is fine enough the block is stored as it is, which costs 12 bytes more.

    Either way, a finite tensor with no negative element keeps its zeros zero and the rest positive.
    """
    check_precision(bits, error_bound)
    require_supported(x, "x")
    packed = Packed(x)
    for piece in pieces(x.detach()):
        if bits is not None:
            key = (torch.initial_seed() * 0x9E3779B97F4A7C15 + next(_calls)) % (1 << 63)
            records = _ops.quantize(piece.contiguous(), bits, key)
            packed._add_piece(_ops.dequantize, records, bits, noise_key=key)
        elif error_bound is not None:
            records, plane_ends = _ops.quantize_within(piece.contiguous(), float(error_bound))
            packed._add_piece(_ops.dequantize, records, plane_ends)
    return packed
