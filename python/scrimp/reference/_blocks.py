"""The Rotated, QSGD and TopK formats. Encoders take and decoders give one block a row."""

from collections.abc import Callable

import torch
from torch import Tensor

BLOCK = 256
_LOW_32 = 0xFFFFFFFF
_SPACING = {1: 1.5958, 2: 0.9957, 4: 0.3352}


def _numbers(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


def typed(columns: Tensor, dtype: torch.dtype) -> Tensor:
    width = columns.shape[1] * columns.element_size() // dtype.itemsize
    return columns.reshape(-1).clone().view(dtype).view(len(columns), width)


def _pack_planes(codes: Tensor, bits: int) -> Tensor:
    planes = codes[:, None] >> _numbers(bits, codes).flip(0)[:, None] & 1
    return (planes.view(-1, 32 * bits, 8) << _numbers(8, codes)).sum(2).to(torch.uint8)


def _unpack_planes(packet: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Each block's codes, and the four bytes that follow them."""
    records = packet.view(-1, 32 * bits + 4)
    planes = (records[:, :-4, None] >> _numbers(8, packet) & 1).view(-1, bits, BLOCK)
    return (planes << _numbers(bits, packet).flip(0)[:, None]).sum(1), records[:, -4:]


def _hadamard(like: Tensor) -> Tensor:
    matrix = like.new_ones(1, 1, dtype=torch.float64)
    while len(matrix) < BLOCK:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    return matrix


def _signs(seeds: Tensor) -> Tensor:
    mixed = _numbers(BLOCK, seeds) * 0x9E3779B9 + (seeds + 1) * 0x7FEB352D & _LOW_32
    return 1 - 2 * (((mixed ^ mixed >> 15) * 0x846CA68B & _LOW_32) >> 31)


def encode_rotated(blocks: Tensor, bits: int, seeds: Tensor | None = None) -> Tensor:
    """The records for rows of 256 elements, with a column of 16-bit `seeds` or random ones."""
    if seeds is None:
        seeds = torch.randint(1 << 16, (len(blocks), 1), device=blocks.device)
    return rotate(blocks, bits, seeds, 16)


def rotate(blocks: Tensor, bits: int, seeds: Tensor, seed_bits: int) -> Tensor:
    """Each block's planes, and the word that holds its scale above its seed."""
    turned = blocks.double() * _signs(seeds) @ _hadamard(blocks)
    squares = blocks.double().square().sum(1, keepdim=True)
    steps = (turned / (_SPACING[bits] * squares.sqrt())).nan_to_num(0)
    codes = (steps.floor() + 2 ** (bits - 1)).clamp(0, 2**bits - 1).long()
    overlap = (turned * (codes - (2**bits - 1) / 2)).sum(1, keepdim=True)
    scale_bits = (squares / overlap).nan_to_num(0).float().view(torch.int32).long()
    words = (2 * scale_bits + (1 << seed_bits - 1) >> seed_bits << seed_bits | seeds).to(
        torch.int32
    )
    return torch.cat([_pack_planes(codes, bits), typed(words, torch.uint8)], 1)


def unrotate(packet: Tensor, bits: int, seed_bits: int) -> tuple[Tensor, Tensor]:
    """The blocks before they are scaled, and a column of their scales."""
    codes, tail = _unpack_planes(packet.contiguous(), bits)
    words = typed(tail, torch.int32).long() & _LOW_32
    scales = (words >> seed_bits << seed_bits - 1).to(torch.int32).view(torch.float32)
    turned = (codes.double() - (2**bits - 1) / 2) @ _hadamard(packet)
    return turned.float() * _signs(words % (1 << seed_bits)), scales


def _decode_rotated(packet: Tensor, bits: int) -> Tensor:
    return torch.mul(*unrotate(packet, bits, 16))


def _encode_qsgd(blocks: Tensor, bits: int) -> Tensor:
    top = 2 ** (bits - 1) - 1
    steps = (blocks.abs().amax(1, keepdim=True) / top).clamp(min=torch.finfo(torch.float32).tiny)
    levels = (blocks / steps + torch.rand_like(blocks)).floor().clamp(-top, top).long()
    return torch.cat([_pack_planes(levels + top + 1, bits), typed(steps, torch.uint8)], 1)


def _decode_qsgd(packet: Tensor, bits: int) -> Tensor:
    codes, tail = _unpack_planes(packet, bits)
    values: Tensor = (codes - 2 ** (bits - 1)) * typed(tail, torch.float32)
    return values


def _encode_topk(blocks: Tensor, kept: int) -> Tensor:
    positions = blocks.abs().argsort(dim=1, descending=True, stable=True)[:, :kept]
    padded = torch.nn.functional.pad(positions, (0, -kept % 4)).to(torch.uint8)
    return torch.cat([typed(blocks.gather(1, positions), torch.uint8), padded], 1)


def _decode_topk(packet: Tensor, kept: int) -> Tensor:
    records = packet.view(-1, 5 * kept + -kept % 4)
    values, positions = (
        typed(records[:, : 4 * kept], torch.float32),
        records[:, 4 * kept : 5 * kept],
    )
    return values.new_zeros(len(records), BLOCK).scatter_(1, positions.long(), values)


_Coder = Callable[[Tensor, int], Tensor]
ENCODERS: dict[str, _Coder] = {
    "rotated": encode_rotated,
    "qsgd": _encode_qsgd,
    "topk": _encode_topk,
}
DECODERS: dict[str, _Coder] = {
    "rotated": _decode_rotated,
    "qsgd": _decode_qsgd,
    "topk": _decode_topk,
}
