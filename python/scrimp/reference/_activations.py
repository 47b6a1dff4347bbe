"""The formats of saved masks, indices and quantized activations."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_BLOCK = 256


def pack_mask(x: Tensor) -> Tensor:
    """A bit for each element that is not zero, little-endian, in whole blocks."""
    bits = pad((x.reshape(-1) != 0).to(torch.uint8), (0, -x.numel() % _BLOCK)).view(-1, 8)
    return (bits << torch.arange(8, dtype=torch.uint8, device=x.device)).sum(1, dtype=torch.uint8)


def unpack_mask(mask: Tensor, size: int) -> Tensor:
    shifts = torch.arange(8, dtype=torch.uint8, device=mask.device)
    return (mask[:, None] >> shifts & 1).view(-1)[:size].bool()


def activation_levels(x: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The float64 levels just below and above each finite element, one of which it rounds to."""
    flat = x.reshape(-1).double()
    blocks = torch.cat([flat, flat[-1:].expand(-len(flat) % _BLOCK)]).view(-1, _BLOCK)
    low, high = blocks.aminmax(dim=1, keepdim=True)
    keeps_zeros = (low == 0) & (high > 0)
    low = torch.where(keeps_zeros, blocks.where(blocks > 0, high).amin(1, keepdim=True), low)
    step = (high - low) / (2**bits - 1 - keeps_zeros.long())
    steps = ((blocks - low) / step).where(step > 0, 0)
    below, above = (
        (low + rounded * step).where(blocks >= low, 0).view(-1)[: len(flat)].view(x.shape)
        for rounded in (steps.floor(), steps.ceil())
    )
    return below, above


def unpack_codes(planes: Tensor, bits: int) -> Tensor:
    """Rows of 256 integers, from rows of 32 * `bits` bytes: bytes, a nibble, then single bits."""
    codes = planes.new_zeros(len(planes), _BLOCK, dtype=torch.int32)
    done = 0
    for width in [8] * (bits // 8) + [4] * (bits % 8 // 4) + [1] * (bits % 4):
        piece = planes[:, 32 * done : 32 * (done + width)]
        if width == 4:
            piece = torch.cat([piece & 15, piece >> 4], 1)
        elif width == 1:
            piece = unpack_mask(piece.reshape(-1), codes.numel()).view(-1, _BLOCK)
        codes |= piece.int() << done
        done += width
    return codes


def dequantize(records: Tensor, size: int, bits: int) -> Tensor:
    """fp32 values from records of a fixed width, each an fp32 range and then its codes."""
    rows = records.view(-1, 8 + 32 * bits)
    low, signed_high = rows[:, :8].contiguous().view(torch.float32).split(1, dim=1)
    first = (signed_high < low).float()
    high = signed_high * (1 - 2 * first)
    steps = unpack_codes(rows[:, 8:], bits) - first
    half_way = steps * ((high / 2 - low / 2) / (2**bits - 1 - first))
    values: Tensor = torch.minimum(low + half_way + half_way, high).where(steps >= 0, 0)
    return values.where(low.isfinite() & high.isfinite(), torch.nan).view(-1)[:size]
