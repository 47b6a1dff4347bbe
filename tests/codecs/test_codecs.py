import dataclasses

import pytest
import torch
from torch.testing import assert_close

from scrimp import reference
from scrimp.codecs import QSGD, Balanced, Exact, Float8, OneBit, Rotated, TopK
from scrimp.codecs._codec import row_width
from tests.support.own_codec import Halves
from tests.support.tensors import DTYPES, assert_equal

pytestmark = pytest.mark.kernels
codecs = pytest.mark.parametrize(
    "codec",
    [
        OneBit(),
        Exact(),
        Rotated(1),
        Rotated(2),
        Rotated(4),
        Balanced(1),
        Balanced(4),
        Float8(),
        QSGD(4),
        TopK(0.05),
        Halves(),
    ],
    ids=repr,
)


@codecs
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (5,), (7, 129), (2, 3, 5, 17)])
def test_nothing_is_lost_between_the_packet_and_the_residual(device, codec, dtype, shape):
    x, residual = torch.randn(shape, device=device).to(dtype), torch.randn(shape, device=device)
    original, total = x.clone(), x.float() + residual
    packet = codec.encode(x, residual)
    if isinstance(codec, Halves):
        exact = packet.data.view(torch.float16).float().view(shape)
    else:
        exact = reference.decode(packet.data, x.numel(), packet.format, row_width(shape)).view(
            shape
        )
    assert_close(exact + residual, total)
    assert_equal(codec.decode(packet), exact.to(dtype))
    assert_equal(x, original)
    assert packet.nbytes == packet.data.untyped_storage().nbytes()


@codecs
def test_a_block_of_zeros_decodes_to_zeros(device, codec):
    x = torch.randn(1000, device=device)
    x[256:512] = 0
    assert not codec.decode(codec.encode(x))[256:512].any()


@codecs
def test_strides_change_nothing(device, codec):
    x = torch.randn(40, 60, device=device)[::2].t()
    residual, expected = torch.ones_like(x), torch.ones(x.shape, device=device)
    assert not residual.is_contiguous()
    packet = codec.encode(x, residual, key=1)
    assert_equal(
        [packet.data, residual], [codec.encode(x.contiguous(), expected, key=1).data, expected]
    )
    expected = x + codec.decode(packet)
    codec.decode_add(packet, x)
    assert_equal(x, expected)


@codecs
def test_lists_and_means(device, codec):
    tensors = [torch.randn(300, device=device).to(dtype) for dtype in (*DTYPES, torch.float32)]
    packets = codec.encode_many(tensors)
    decoded = codec.decode_many(packets)
    assert_equal(decoded, [codec.decode(packet) for packet in packets])
    assert all(
        d.dtype == x.dtype and (d - x).norm() < x.norm()
        for d, x in zip(decoded, tensors, strict=True)
    )
    assert_close(codec.decode_mean(packets[::3]), (decoded[0] + decoded[3]) / 2)
    assert codec.encode_many([]) == codec.decode_many([]) == []


def test_one_bit_is_the_papers_quantizer(device):
    packet = OneBit().encode(torch.tensor([1.0, -2.0, 0.0, 5.0, -4.0], device=device))
    assert OneBit().decode(packet).tolist() == [2, -3, 2, 2, -3]
    assert OneBit().encode(torch.ones(1 << 16, device=device)).nbytes == (1 << 16) * 1.25 / 8


def test_the_residual_makes_the_sum_of_packets_follow_the_sum_of_inputs(device):
    x, residual = torch.randn(256, device=device), torch.zeros(256, device=device)
    sent = sum(OneBit().decode(OneBit().encode(x, residual)) for _ in range(200))
    assert_close(sent + residual, 200 * x, rtol=1e-4, atol=1e-3)
    assert (sent / 200 - x).norm() < 0.25 * (OneBit().decode(OneBit().encode(x)) - x).norm()


@pytest.mark.parametrize(
    ("x", "residual", "error", "message"),
    [
        (torch.ones(4).double(), None, TypeError, "x has dtype torch.float64"),
        (torch.ones(4).long(), None, TypeError, "x has dtype torch.int64"),
        ([1.0], None, TypeError, "x is a list"),
        (torch.ones(4).to_sparse(), None, TypeError, "to_dense"),
        (torch.ones(4, device="meta"), None, ValueError, "x is on meta"),
        (torch.ones(2, 3), torch.zeros(3, 2), ValueError, r"\(3, 2\) on cpu, but x has \(2, 3\)"),
        (torch.ones(4), torch.zeros(1).expand(4), ValueError, "expanded tensor"),
    ],
)
def test_bad_input_is_refused(x, residual, error, message):
    with pytest.raises(error, match=message):
        OneBit().encode(x, residual)


def test_cut_and_foreign_packets_are_refused(device):
    packet = OneBit().encode(torch.randn(300, device=device))
    weights = torch.ones(300, device=device)
    for bad, message in [
        (dataclasses.replace(packet, data=packet.data[:-1]), r"80 bytes.*\(79,\)"),
        (dataclasses.replace(packet, shape=(10**15,)), "made for another tensor"),
        (Exact().encode(weights[:20]), "reads 'onebit' packets, but this one is 'float32'"),
    ]:
        with pytest.raises(ValueError, match=message):
            OneBit().decode(bad)
        with pytest.raises(ValueError, match=message):
            OneBit().decode_add(bad, weights)
    with pytest.raises(TypeError, match="got a Tensor"):
        OneBit().decode(packet.data)
    with pytest.raises(ValueError, match="one shape and dtype"):
        OneBit().decode_mean([packet, OneBit().encode(weights[:299])])
    assert_equal(weights, torch.ones(300))


def test_changing_a_saved_tensor_makes_its_backward_raise(device):
    weights = torch.randn(10, device=device, requires_grad=True)
    loss = weights.square().sum()
    OneBit().decode_add(OneBit().encode(weights), weights)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
