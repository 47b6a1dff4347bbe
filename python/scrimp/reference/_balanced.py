"""The Balanced and Float8 formats, and the measure of a matrix's columns."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from scrimp.reference._blocks import BLOCK, rotate, typed, unrotate

_SEED_BITS, _LEVEL_CODE = 20, 13


def _rows(blocks: int, width: int, first_column: int, device: torch.device) -> Tensor:
    """Each element's row, counted from the first in its block."""
    rows = (torch.arange(blocks * BLOCK, device=device).view(-1, BLOCK) + first_column) // width
    return rows - rows[:, :1]


def _more_words(width: int) -> int:
    starts = range(0, width, math.gcd(width, BLOCK))
    most_rows = max((start + BLOCK - 1) // width + 1 for start in starts)
    return max(0, math.ceil((most_rows - 4) / 8))


def _factors(codes: Tensor, rows: Tensor, size: int) -> Tensor:
    is_real = torch.arange(rows.numel(), device=rows.device).view_as(rows) < size
    is_one_row = (rows * is_real).amax(1, keepdim=True) == 0
    factors = torch.where(codes == 0, 0, 2.0 ** (codes - _LEVEL_CODE).double()).gather(1, rows)
    return torch.where(is_one_row, 1, factors)


def encode_balanced(
    x: Tensor, bits: int, width: int, first_column: int = 0, seeds: Tensor | None = None
) -> Tensor:
    """The records for flat `x` in rows of `width`, with a column of 20-bit `seeds` or random ones.

    Divide `x` by its columns' scales first.
    """
    blocks = pad(x, (0, -len(x) % BLOCK)).view(-1, BLOCK).double()
    is_real = pad(torch.ones_like(x), (0, -len(x) % BLOCK)).view_as(blocks).double()
    rows, places = _rows(len(blocks), width, first_column, x.device), 4 + 8 * _more_words(width)
    sums = blocks.new_zeros(len(blocks), places).scatter_add(1, rows, blocks.square())
    counts = torch.zeros_like(sums).scatter_add(1, rows, is_real)
    ratios = sums / counts / (sums.sum(1, keepdim=True) / counts.sum(1, keepdim=True))
    codes = (ratios.log2() / 2 + 0.5 + _LEVEL_CODE).floor().nan_to_num(15).clamp(0, 15).long()
    is_sent = (counts > 0) & ((counts > 0).sum(1, keepdim=True) > 1)
    if seeds is None:
        seeds = torch.randint(1 << _SEED_BITS, (len(blocks), 1), device=x.device)
    shifts = 4 * torch.arange(5, device=x.device)
    nibbles = seeds >> shifts & 15
    nibbles[:, :4] = torch.where(is_sent[:, :4], codes[:, :4], nibbles[:, :4])
    seeds = (nibbles << shifts).sum(1, keepdim=True)
    factors = _factors(codes, rows, len(x))
    records = rotate(torch.where(factors > 0, blocks / factors, 0), bits, seeds, _SEED_BITS)
    later = (codes * is_sent)[:, 4:]
    return torch.cat([records, (later[:, ::2] | later[:, 1::2] << 4).to(torch.uint8)], 1)


def decode_balanced(packet: Tensor, size: int, bits: int, width: int, first_column: int) -> Tensor:
    planes = 32 * bits
    records = packet.view(-1, planes + 4 + 4 * _more_words(width))
    turned, scales = unrotate(records[:, : planes + 4], bits, _SEED_BITS)
    pairs = torch.cat([records[:, planes : planes + 2], records[:, planes + 4 :]], 1).long()
    codes = torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)
    factors = _factors(codes, _rows(len(records), width, first_column, packet.device), size)
    return (turned * (factors.float() * scales)).view(-1)[:size]


def encode_float8(x: Tensor) -> Tensor:
    blocks = pad(x, (0, -len(x) % BLOCK)).view(-1, BLOCK)
    sizes = blocks.abs().view(torch.int32).long()
    rounded = (sizes + torch.randint_like(sizes, 1 << 21) >> 21).clamp(max=1019)
    levels = torch.where(blocks.isfinite(), rounded, 1020 + 2 * blocks.isnan())
    bases = (levels.amax(1, keepdim=True) - 127).clamp(min=0)
    codes = (levels - bases).clamp(min=0) + 128 * blocks.signbit()
    records = torch.cat([typed(bases.int(), torch.uint8), codes.to(torch.uint8)], 1)
    return records.view(-1)[: 4 * (len(blocks) + math.ceil(len(x) / 4))]


def decode_float8(packet: Tensor, size: int) -> Tensor:
    records = pad(packet, (0, -len(packet) % (BLOCK + 4))).view(-1, BLOCK + 4)
    sizes = records[:, 4:].int() % 128
    values = (sizes + typed(records[:, :4], torch.int32) << 21).view(torch.float32)
    signed = torch.where(records[:, 4:] < 128, values, -values)
    return torch.where(sizes == 0, 0, signed).view(-1)[:size]


def column_squares(matrix: Tensor, scales: Tensor | None = None) -> Tensor:
    """The mean, over up to 16 groups of rows, of the sum of each column's sampled squares."""
    count, sums = len(matrix), []
    groups = min(max(count, 1), 16)
    for group in range(groups):
        rows = matrix[group * count // groups : (group + 1) * count // groups][:1024].float()
        norms = (rows if scales is None else rows / scales).square().sum(1, keepdim=True)
        is_taken = (norms[:, 0] >= torch.finfo(torch.float32).tiny) & norms[:, 0].isfinite()
        squares = rows.square() if scales is None else rows.square() / norms
        sums.append(squares[is_taken][:16].sum(0))
    return torch.stack(sums).mean(0)
