import math

import pytest
import torch
from hypothesis import given, strategies
from torch.testing import assert_close

from scrimp import _ops, reference
from scrimp.codecs import OneBit
from tests.support import backends
from tests.support.tensors import DTYPES, SIZES, Arena, assert_equal, assert_same_bits, awkward

pytestmark = pytest.mark.kernels
offsets = strategies.integers(0, 9)


def empty_packet(size):
    return torch.zeros(OneBit().packet_bytes(size, torch.float32), dtype=torch.uint8)


def random_packets(count, size, codec):
    return torch.stack([reference.encode(torch.randn(size), None, codec) for _ in range(count)])


def assert_encodes(total, packet, residual):
    """The signs are exact, the means are float64's to fp32 accuracy, and the rest is carried."""
    is_high, means = reference.quantize(total.double())
    records = packet.cpu().view(-1, 40)
    bits = (records[:, :32, None] >> torch.arange(8) & 1).view(-1, 256).bool()
    assert_equal(bits, is_high)
    stored = records[:, 32:].reshape(-1).clone().view(torch.float32).view(-1, 2)
    assert_close(stored.double(), means, rtol=1e-6, atol=2e-45)
    if residual is not None:
        assert_equal(residual, total - reference.decode(packet.cpu(), len(total), "onebit"))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("offset", [0, 1])
def test_encode_takes_a_list_of_any_lengths(each_device, dtype, offset):
    arena = Arena(each_device)
    inputs = [torch.randn(size).to(dtype) for size in SIZES]
    before = [torch.randn(size) for size in SIZES]
    residuals = [arena.put(r, offset) for r in before]
    packets = [arena.put(empty_packet(size), 4 * offset) for size in SIZES]
    _ops.encode(
        _ops.EncodeCall([arena.put(x, offset) for x in inputs], residuals, packets, 0.25), "onebit"
    )
    for x, carried, packet, residual in zip(inputs, before, packets, residuals, strict=True):
        assert_encodes(x.float() * 0.25 + carried, packet, residual)
    arena.assert_intact()


@given(x=awkward(), offset=offsets, residual_offset=offsets)
def test_encode_survives_awkward_values(each_device, x, offset, residual_offset):
    arena = Arena(each_device)
    residual, packet = (
        arena.put(torch.zeros(len(x)), residual_offset),
        arena.put(empty_packet(len(x))),
    )
    _ops.encode(_ops.EncodeCall([arena.put(x, offset)], [residual], [packet]), "onebit")
    assert_encodes(x.float(), packet, residual)
    arena.assert_intact()


@given(x=awkward(), dtype=strategies.sampled_from(DTYPES), offset=offsets)
def test_a_packet_decodes_to_the_same_bits_everywhere(each_device, x, dtype, offset):
    def encoded(device):
        packet = empty_packet(len(x)).to(device)
        _ops.encode(_ops.EncodeCall([x.to(device)], [], [packet]), "onebit")
        return packet

    def decoded(packet, device):
        arena = Arena(device)
        output = arena.put(torch.ones(len(x), dtype=dtype), offset)
        _ops.decode([packet.to(device)], [output], "onebit")
        arena.assert_intact()
        return output

    with backends.baseline() as cpu:
        theirs = encoded(cpu)
    for packet in (theirs, encoded(each_device)):
        with backends.baseline() as cpu:
            expected = decoded(packet, cpu)
        assert_same_bits(decoded(packet, each_device), expected)
        assert_same_bits(expected, reference.decode(packet.cpu(), len(x), "onebit").to(dtype))


@pytest.mark.parametrize("name", backends.INSTRUCTION_SETS[1:])
@given(x=awkward())
def test_instruction_sets_encode_the_same_bytes(name, x):
    with backends.baseline():
        expected = OneBit().encode(x).data
    with backends.use(name):
        assert_equal(OneBit().encode(x).data, expected)


@pytest.mark.parametrize(
    "codec", ["onebit", "float32", "bfloat16", "float16", "rotated1", "rotated4", "qsgd3", "topk5"]
)
@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_decode_averages_rows(each_device, codec, count):
    arena, sizes = Arena(each_device), SIZES[1:-1]
    packets = [random_packets(count, size, codec) for size in sizes]
    # As in a received bucket, the rows lie apart.
    spread = [arena.put(torch.cat([rows, rows], 1))[:, : rows.shape[1]] for rows in packets]
    outputs = [arena.put(torch.zeros(size)) for size in sizes]
    _ops.decode(spread, outputs, codec)
    for rows, output in zip(packets, outputs, strict=True):
        assert_equal(output, reference.decode_mean(rows, len(output), codec))
    arena.assert_intact()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("offset", [0, 3])
def test_decode_add(each_device, dtype, offset):
    arena = Arena(each_device)
    packets = [random_packets(1, size, "onebit")[0] for size in SIZES]
    expected = [torch.randn(size).to(dtype) for size in SIZES]
    weights = [arena.put(w, offset) for w in expected]
    _ops.decode_add([arena.put(p) for p in packets], weights, "onebit", keep=0.99)
    for packet, wanted in zip(packets, expected, strict=True):
        reference.decode_add(packet, wanted, "onebit", keep=0.99)
    assert_equal(weights, expected)
    arena.assert_intact()


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_16_bit_value_converts_as_torch_does(each_device, dtype):
    narrow = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    wide = torch.empty(2**16, device=each_device)
    _ops.decode([narrow.view(torch.uint8).to(each_device)], [wide], str(dtype)[6:])
    assert_close(wide.cpu(), narrow.float(), rtol=0, atol=0, equal_nan=True)

    # Ties, and the floats on each side of them.
    finite = narrow[narrow.isfinite()].double().sort().values
    ties = torch.cat(
        [(finite[1:] + finite[:-1]) / 2, torch.tensor([65520, 3.4e38, math.inf])]
    ).float()
    values = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
    rounded = torch.empty(len(values), dtype=dtype, device=each_device)
    _ops.decode([values.view(torch.uint8).to(each_device)], [rounded], "float32")
    assert_close(rounded.cpu(), values.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("codec", ["onebit", "float32", "rotated1", "qsgd4", "topk3"])
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_a_bad_block_shows_in_the_packet_and_spares_its_residual(each_device, codec, bad):
    x, before = torch.randn(700), torch.randn(700)
    x[300] = bad
    packet = reference.encode(before, None, codec).to(each_device).zero_()
    residual = before.to(each_device, copy=True)
    _ops.encode(_ops.EncodeCall([x.to(each_device)], [residual], [packet]), codec)
    decoded = reference.decode(packet.cpu(), 700, codec)
    expected = x + before - decoded
    expected[256:512] = before[256:512]
    assert_close(residual.cpu(), expected)
    assert not decoded[300].isfinite()
    assert decoded[:256].isfinite().all() and decoded[512:].isfinite().all()


def test_more_tensors_than_one_launch_holds(each_device):
    inputs = [torch.randn(size % 300) for size in range(0, 2000, 7)]
    packets = [empty_packet(len(x)).to(each_device) for x in inputs]
    _ops.encode(_ops.EncodeCall([x.to(each_device) for x in inputs], [], packets), "onebit")
    for x, packet in zip(inputs, packets, strict=True):
        assert_encodes(x, packet, None)


def test_a_tensor_listed_twice_is_written_twice_in_order(each_device):
    weights, update = (
        torch.zeros(100_000, device=each_device),
        torch.ones(100_000, device=each_device),
    )
    _ops.decode_add([update.view(torch.uint8)] * 3, [weights] * 3, "float32", keep=2.0)
    assert_equal(weights, torch.full((100_000,), 7.0))
