"""The default codec with its column scales, beside `Rotated(1)` on the same tensors."""

from functools import partial

import torch
from torch import Tensor
from torch.testing import assert_close

from scrimp import _ops, reference
from scrimp.bench._kernel_cases import flat_tensors, packets_of
from scrimp.bench.workload import CHECKED, Case, Contender, total_bytes
from scrimp.codecs import Balanced, Rotated

_NAME = "balanced1"


def scaled_rows(tensors: list[Tensor], width: int) -> _ops.Rows:
    """Takes each tensor for rows of `width`, and gives its columns random scales."""
    tables = [_ops.column_table(torch.rand(width, device=t.device) + 0.5) for t in tensors]
    return _ops.Rows([width] * len(tensors), [0] * len(tensors), tables)


def balanced_packets(tensors: list[Tensor], rows: _ops.Rows) -> list[Tensor]:
    """The rows must be so long that they cost no bytes."""
    packets = packets_of(Rotated(1), tensors)
    _ops.encode(_ops.EncodeCall(tensors, [], packets, rows=rows), _NAME)
    return packets


def reference_mean(packets: Tensor, size: int, rows: _ops.Rows, number: int) -> Tensor:
    width = rows.widths[number]
    scales = rows.scales[number][torch.arange(size, device=packets.device) % width]
    return reference.decode_mean(torch.atleast_2d(packets), size, _NAME, width) * scales


def _encode(width: int, size: int, device: torch.device, dtype: torch.dtype) -> list[Contender]:
    inputs, residuals = flat_tensors(size, device, dtype), flat_tensors(size, device)
    rows, share = scaled_rows(inputs, width), Balanced.residual_share
    packets = balanced_packets(inputs, rows)
    call = partial(_ops.EncodeCall, inputs, residuals, packets, share=share)
    totals = [x + r for x, r in zip(inputs[:CHECKED], residuals, strict=False)]
    moved = (8 + dtype.itemsize) * size + total_bytes(packets)
    ours = Contender("scrimp", partial(_ops.encode, call(rows=rows), _NAME), moved)
    ours.run()
    for i, total in enumerate(totals):
        assert_close(reference_mean(packets[i], len(total), rows, i) + residuals[i], total)
    matrices = [x[: len(x) // width * width] for x in inputs]
    measure = partial(_ops.column_squares, matrices, list(rows.widths), list(rows.scales))
    return [
        ours,
        Contender("Rotated(1)", partial(_ops.encode, call(), "rotated1")),
        Contender("measuring the columns, once in 32 steps", measure),
    ]


def _decode_add(width: int, size: int, device: torch.device, dtype: torch.dtype) -> list[Contender]:
    updates, weights = flat_tensors(size, device), flat_tensors(size, device, dtype)
    # An update has no scales for its columns.
    rows = scaled_rows(updates, width)._replace(scales=())
    packets, rotated = balanced_packets(updates, rows), packets_of(Rotated(1), updates)
    expected = [w.clone() for w in weights[:CHECKED]]
    moved = 2 * total_bytes(weights) + total_bytes(packets)
    ours = Contender("scrimp", partial(_ops.decode_add, packets, weights, _NAME, rows=rows), moved)
    ours.run()
    for packet, weight, wanted in zip(packets, weights, expected, strict=False):
        reference.decode_add(packet, wanted, _NAME, width=width)
        assert_close(weight, wanted)
    return [ours, Contender("Rotated(1)", partial(_ops.decode_add, rotated, weights, "rotated1"))]


# At these widths a block has a part of one row, of one or two, and four whole ones.
CASES: dict[str, Case] = {
    **{f"encode-balanced1-{width}": partial(_encode, width) for width in (768, 576, 64)},
    "decode-add-balanced1-576": partial(_decode_add, 576),
}
