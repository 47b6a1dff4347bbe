"""Packets are flat uint8 tensors, and `codec` names their format: "onebit", "rotated1", "qsgd4",
"topk3", "float32" and so on. The random formats draw on torch's generator, and take no key.
Only "balanced1" and its kin read `width`, the length of a row. Column scales are the caller's."""

import torch
from torch import Tensor

from scrimp.reference import _balanced
from scrimp.reference._blocks import DECODERS as _DECODERS
from scrimp.reference._blocks import ENCODERS as _ENCODERS

BLOCK = 256
_SIGN_BYTES = BLOCK // 8


def _blocks(flat: Tensor) -> Tensor:
    padding = -flat.numel() % BLOCK
    return (torch.nn.functional.pad(flat, (0, padding)) if padding else flat).view(-1, BLOCK)


def _bit_numbers(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)


def _family(codec: str) -> str:
    return codec.rstrip("0123456789")


def _width(codec: str) -> int:
    return int(codec[len(_family(codec)) :])


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of flat `x`: which elements are >= 0, and the two means, in x's dtype."""
    blocks = _blocks(x)
    is_high = blocks >= 0
    low_count = BLOCK - is_high.sum(1)
    starts = torch.arange(blocks.shape[0], device=x.device) * BLOCK
    high_count = (x.numel() - starts).clamp(max=BLOCK) - low_count
    low = blocks.clamp(max=0).sum(1) / low_count.clamp(min=1)
    high = blocks.clamp(min=0).sum(1) / high_count.clamp(min=1)
    return is_high, torch.stack([low, high], 1)


def encode(x: Tensor, residual: Tensor | None, codec: str, width: int = 64) -> Tensor:
    """The packet for `x + residual`. What it loses is left in `residual`."""
    total = (x.float() if residual is None else x.float() + residual).reshape(-1)
    if codec == "onebit":
        is_high, means = quantize(total)
        bits = is_high.view(-1, _SIGN_BYTES, 8).to(torch.uint8) << _bit_numbers(x)
        packet = torch.cat([bits.sum(2, dtype=torch.uint8), means.view(torch.uint8)], 1).view(-1)
        decoded = torch.where(is_high, means[:, 1:], means[:, :1]).view(-1)[: x.numel()]
    elif codec == "float8":
        packet = _balanced.encode_float8(total)
        decoded = decode(packet, x.numel(), codec)
    elif _family(codec) == "balanced":
        packet = _balanced.encode_balanced(total, _width(codec), width).view(-1)
        decoded = decode(packet, x.numel(), codec, width)
    elif _family(codec) in _ENCODERS:
        packet = _ENCODERS[_family(codec)](_blocks(total), _width(codec)).view(-1)
        decoded = decode(packet, x.numel(), codec)
    else:
        decoded = total.to(getattr(torch, codec), copy=True)
        packet = decoded.view(torch.uint8)
    if residual is not None:
        residual.copy_((total - decoded).view(residual.shape))
    return packet


def decode(packet: Tensor, size: int, codec: str, width: int = 64, first_column: int = 0) -> Tensor:
    """The `size` fp32 elements of a packet."""
    if codec == "float8":
        return _balanced.decode_float8(packet, size)
    if _family(codec) == "balanced":
        return _balanced.decode_balanced(packet, size, _width(codec), width, first_column)
    if _family(codec) in _DECODERS:
        return _DECODERS[_family(codec)](packet, _width(codec)).view(-1)[:size]
    if codec != "onebit":
        return packet.clone().view(getattr(torch, codec)).float()
    records = packet.view(-1, _SIGN_BYTES + 8)
    is_high = (records[:, :_SIGN_BYTES, None] >> _bit_numbers(packet) & 1).view(-1, BLOCK).bool()
    means = records[:, _SIGN_BYTES:].reshape(-1).clone().view(torch.float32).view(-1, 2)
    return torch.where(is_high, means[:, 1:], means[:, :1]).view(-1)[:size]


def decode_mean(packets: Tensor, size: int, codec: str, width: int = 64) -> Tensor:
    """The mean of a matrix with a packet in each row: the sum, in order, of each row's share."""
    share = torch.tensor(1.0) / len(packets)
    mean = decode(packets[0], size, codec, width) * share
    for packet in packets[1:]:
        mean += decode(packet, size, codec, width) * share
    return mean


def decode_add(
    packet: Tensor, weights: Tensor, codec: str, keep: float = 1.0, width: int = 64
) -> None:
    """weights = weights * keep + the decoded packet, rounded to nearest."""
    update = decode(packet, weights.numel(), codec, width).view(weights.shape)
    weights.copy_(weights.float() * keep + update)
