"""The two kernels that end a round of local steps, beside the separate ops that they fuse."""

from functools import partial

import torch
from torch.testing import assert_close

from scrimp import _local_ops, _ops, reference
from scrimp.bench._balanced_cases import balanced_packets
from scrimp.bench._kernel_cases import flat_tensors
from scrimp.bench.workload import CHECKED, Case, Contender, total_bytes
from scrimp.codecs import Balanced

_NAME, _WIDTH, _RULE = "balanced1", 768, _local_ops.OuterRule(1.0, 0.5)


def _encode_delta(size: int, device: torch.device, dtype: torch.dtype) -> list[Contender]:
    weights, anchors, residuals = (
        flat_tensors(size, device, d) for d in (dtype, *[torch.float32] * 2)
    )
    rows = _ops.Rows([_WIDTH] * len(weights), [0] * len(weights))
    packets = balanced_packets(anchors, rows)
    call = partial(_ops.EncodeCall, residuals=residuals, packets=packets, rows=rows)
    call = partial(call, share=Balanced.residual_share)
    triples = zip(weights[:CHECKED], anchors, residuals, strict=False)
    totals = [reference.delta(weight, anchor) + residual for weight, anchor, residual in triples]
    moved = (12 + dtype.itemsize) * size + total_bytes(packets)
    ours = Contender(
        "scrimp", partial(_local_ops.encode_delta, call(weights), anchors, _NAME), moved
    )
    ours.run()
    for total, packet, residual in zip(totals, packets, residuals, strict=False):
        assert_close(reference.decode(packet, len(total), _NAME, _WIDTH) + residual, total)

    def apart() -> None:
        _ops.encode(call([w - a for w, a in zip(weights, anchors, strict=True)]), _NAME)

    return [ours, Contender("subtract, then encode", apart)]


def _outer_step(size: int, device: torch.device, dtype: torch.dtype) -> list[Contender]:
    weights, anchors, momenta = (
        flat_tensors(size, device, d) for d in (dtype, *[torch.float32] * 2)
    )
    rows = _ops.Rows([_WIDTH] * len(weights), [0] * len(weights))
    means = flat_tensors(size, device)
    packets, arrays = balanced_packets(means, rows), (anchors, momenta, weights)
    expected = [[array.clone() for array in each[:CHECKED]] for each in arrays]
    moved = (16 + dtype.itemsize) * size + total_bytes(packets)
    ours = Contender(
        "scrimp", partial(_local_ops.outer_step, _RULE, packets, _NAME, *arrays, rows=rows), moved
    )
    ours.run()
    for packet, anchor, velocity, weight in zip(packets, *expected, strict=False):
        mean = reference.decode(packet, len(anchor), _NAME, _WIDTH)
        reference.outer_step(mean, anchor, velocity, weight, _RULE.lr, _RULE.momentum)
    assert_close([each[:CHECKED] for each in arrays], expected)
    outer = torch.optim.SGD(
        anchors, _RULE.lr, _RULE.momentum, nesterov=True, maximize=True, fused=True
    )

    def apart() -> None:
        _ops.decode(packets, means, _NAME, rows)
        for anchor, mean in zip(anchors, means, strict=True):
            anchor.grad = mean
        outer.step()
        for weight, anchor in zip(weights, anchors, strict=True):
            weight.copy_(anchor)

    return [ours, Contender("decode, SGD and copy", apart)]


CASES: dict[str, Case] = {"encode-delta": _encode_delta, "outer-step": _outer_step}
