"""Each kernel that is not an optimizer's step, beside the same job in plain torch."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.testing import assert_close

from scrimp import _ops, reference
from scrimp.bench.workload import CHECKED, Contender, gpt2_tensors
from scrimp.codecs import OneBit, TopK
from scrimp.codecs._builtin import KernelCodec
from scrimp.optim._state import flat_length

_RANKS = 4
_PACKET_BYTES = OneBit().packet_bytes(_ops.BLOCK, torch.float32) / _ops.BLOCK


def _flat_tensors(
    size: int, device: torch.device, dtype: torch.dtype = torch.float32
) -> list[Tensor]:
    return [tensor.view(-1) for tensor in gpt2_tensors(size, device, dtype)]


def _packets(tensors: list[Tensor]) -> list[Tensor]:
    return [packet.data for packet in OneBit().encode_many(tensors)]


def _rank_packets(size: int, device: torch.device) -> list[Tensor]:
    ranks = [_packets(_flat_tensors(size, device)) for _ in range(_RANKS)]
    return [torch.stack(rows) for rows in zip(*ranks, strict=True)]


def _peers(function: Callable[..., object], *columns: list[Any]) -> list[Contender]:
    """`function` on each row of the columns, compiled and eager."""

    def each(f: Callable[..., object]) -> Callable[[], object]:
        return lambda: [f(*row) for row in zip(*columns, strict=True)]

    torch.compiler.reset()
    compiled = torch.compile(function, dynamic=False)
    return [Contender("torch.compile", each(compiled)), Contender("eager torch", each(function))]


def encode(size: int, device: torch.device, dtype: torch.dtype) -> list[Contender]:
    inputs, residuals = _flat_tensors(size, device, dtype), _flat_tensors(size, device)
    packets, expected = _packets(inputs), [r.clone() for r in residuals[:CHECKED]]
    ours = Contender(
        "scrimp",
        lambda: _ops.encode(_ops.EncodeCall(inputs, residuals, packets), "onebit"),
        size * (8 + dtype.itemsize + _PACKET_BYTES),
    )
    ours.run()
    for x, residual, packet, carried in zip(inputs, residuals, packets, expected, strict=False):
        wanted = reference.encode(x, carried, "onebit")
        assert_close(*(reference.decode(p, len(x), "onebit") for p in (packet, wanted)))
        assert_close(residual, carried)
    return [ours, *_peers(lambda x, r: reference.encode(x, r, "onebit"), inputs, residuals)]


def encode_with(
    codec: KernelCodec, size: int, device: torch.device, dtype: torch.dtype
) -> list[Contender]:
    inputs, residuals = _flat_tensors(size, device, dtype), _flat_tensors(size, device)
    packets, name = [p.data for p in codec.encode_many(inputs)], codec.packet_format(torch.float32)
    call = _ops.EncodeCall(inputs, residuals, packets, share=codec.residual_share)
    totals = [x + r for x, r in zip(inputs[:CHECKED], residuals, strict=False)]
    moved = (8 + dtype.itemsize) * size + sum(map(len, packets))
    ours = Contender("scrimp", lambda: _ops.encode(call, name), moved)
    ours.run()
    for total, residual, packet in zip(totals, residuals, packets, strict=False):
        assert_close(reference.decode(packet, len(total), name) + residual, total)
    if not isinstance(codec, TopK):
        return [ours]

    def torch_topk() -> object:
        return [x.abs().topk(math.ceil(codec.ratio * len(x)), sorted=False) for x in inputs]

    return [ours, Contender("torch.topk alone", torch_topk)]


def _decode(
    size: int, device: torch.device, dtype: torch.dtype, packets: list[Tensor]
) -> list[Contender]:
    outputs = _flat_tensors(size, device, dtype)
    bytes_moved = size * (dtype.itemsize + len(packets[0]) * _PACKET_BYTES)
    ours = Contender("scrimp", lambda: _ops.decode(packets, outputs, "onebit"), bytes_moved)
    ours.run()
    for rows, output in zip(packets[:CHECKED], outputs, strict=False):
        assert_close(output, reference.decode_mean(rows, len(output), "onebit").to(dtype))

    def plain(rows: Tensor, output: Tensor) -> None:
        output.copy_(reference.decode_mean(rows, len(output), "onebit"))

    return [ours, *_peers(plain, packets, outputs)]


def decode(size: int, device: torch.device, dtype: torch.dtype) -> list[Contender]:
    return _decode(
        size, device, dtype, [packet[None] for packet in _packets(_flat_tensors(size, device))]
    )


def decode_mean(size: int, device: torch.device, dtype: torch.dtype) -> list[Contender]:
    return _decode(size, device, dtype, _rank_packets(size, device))


def decode_add(size: int, device: torch.device, dtype: torch.dtype) -> list[Contender]:
    packets, weights = _packets(_flat_tensors(size, device)), _flat_tensors(size, device, dtype)
    expected = [w.clone() for w in weights[:CHECKED]]
    ours = Contender(
        "scrimp",
        lambda: _ops.decode_add(packets, weights, "onebit"),
        size * (2 * dtype.itemsize + _PACKET_BYTES),
    )
    ours.run()
    for packet, weight, wanted in zip(packets, weights, expected, strict=False):
        reference.decode_add(packet, wanted, "onebit")
        assert_close(weight, wanted)
    return [ours, *_peers(lambda p, w: reference.decode_add(p, w, "onebit"), packets, weights)]


def owner_step(size: int, device: torch.device) -> list[Contender]:
    """Adagrad with momentum, on packets from four ranks."""
    hyper = [0.01, 0, 0, 0, 0, 0, 1e-10, 0.9]
    gradients, weights = _rank_packets(size, device), _flat_tensors(size, device)
    buffers, sums, residuals = ([torch.ones_like(w) for w in weights] for _ in range(3))
    updates, ones = _packets(weights), [1] * len(weights)
    call = _ops.RuleCall("adagrad", hyper, 32, weights, (buffers, sums, []), ones, ones)
    ours = Contender(
        "scrimp",
        lambda: _ops.owner_step(call, gradients, "onebit", ones, residuals, updates, "onebit"),
        size * (24 + (_RANKS + 1) * _PACKET_BYTES),
    )

    def plain(w: Tensor, rows: Tensor, buffer: Tensor, total: Tensor, residual: Tensor) -> Tensor:
        state = (buffer, total, total[:0])
        return reference.owner_step("adagrad", hyper, w, rows, state, 1, residual, "onebit")

    ours.run()
    for i, weight in enumerate(weights[:CHECKED]):
        expected = [torch.ones_like(weight) for _ in range(3)]
        wanted = plain(weight, gradients[i], *expected)
        assert_close([buffers[i], sums[i], residuals[i]], expected)
        assert_close(*(reference.decode(p, len(weight), "onebit") for p in (updates[i], wanted)))
    return [ours, *_peers(plain, weights, gradients, buffers, sums, residuals)]


def norm(size: int, device: torch.device, dtype: torch.dtype) -> list[Contender]:
    tensors = gpt2_tensors(size, device, dtype)
    ours = Contender("scrimp", lambda: _ops.sum_squares(tensors, device), size * dtype.itemsize)
    assert_close(
        _ops.sum_squares(tensors, device).item(), reference.sum_squares(tensors), rtol=1e-6, atol=0
    )
    return [ours, Contender("torch", lambda: torch.nn.utils.get_total_norm(tensors, foreach=True))]


def packet_norm(size: int, device: torch.device) -> list[Contender]:
    """What clipping needs of four ranks' packets."""
    packets, outputs = _rank_packets(size, device), _flat_tensors(size, device)
    sizes = list(map(len, outputs))

    def fused() -> Tensor:
        return _ops.mean_squares(packets, "onebit", sizes, cross_terms_only=True)

    def unfused() -> Tensor:
        _ops.decode(packets, outputs, "onebit")
        total = _ops.sum_squares(outputs, device)
        for rank in range(_RANKS):
            _ops.decode([rows[rank] for rows in packets], outputs, "onebit")
            total -= _ops.sum_squares(outputs, device) / _RANKS**2
        return total

    assert_close(fused(), unfused(), rtol=0, atol=1e-6 * size)
    moved = size * _RANKS * _PACKET_BYTES
    return [Contender("scrimp", fused, moved), Contender("decode, then norm", unfused)]


def unpack_state(size: int, device: torch.device) -> list[Contender]:
    values = torch.randn(size, device=device)
    packed = torch.empty(flat_length(size, 8), dtype=torch.uint8, device=device)
    _ops.convert_state(values, 32, packed, 8, size, True)
    ours = Contender(
        "scrimp",
        lambda: _ops.convert_state(packed, 8, values, 32, size, True),
        size * 4 + len(packed),
    )
    ours.run()
    front = min(size, 1 << 20)
    assert_close(
        values[:front], reference.unpack_state(packed[: flat_length(front, 8)], front, 8, True)
    )
    return [ours]
