import pytest
import torch
from torch.testing import assert_close

from scrimp import _local_ops, _ops, reference
from scrimp._local_ops import OuterRule
from scrimp.optim._state import convert_flat
from tests.support import backends
from tests.support.tensors import DTYPES, SIZES, Arena, assert_equal, assert_same_bits

pytestmark = pytest.mark.kernels


def rows_of(codec, count=1):
    return _ops.Rows([64] * count, [0] * count) if codec == "balanced1" else _ops.NO_ROWS


def empty_packet(size, codec):
    if codec == "float32":
        return torch.zeros(4 * size, dtype=torch.uint8)
    return torch.zeros_like(reference.encode(torch.ones(size), None, codec))


@pytest.mark.parametrize("codec", ["balanced1", "onebit", "float8", "float32"])
@pytest.mark.parametrize("anchor_dtype", DTYPES[:2])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_delta_is_encoded_as_a_plain_input_is(each_device, dtype, anchor_dtype, codec):
    arena, sizes = Arena(each_device), SIZES[:-1:2]
    weights, anchors, owed = (
        [torch.randn(n).to(d) for n in sizes] for d in (dtype, anchor_dtype, torch.float32)
    )

    def placed(tensors):
        return [arena.put(tensor, offset=i % 3) for i, tensor in enumerate(tensors)]

    def call(inputs):
        packets = [arena.put(empty_packet(n, codec)) for n in sizes]
        rows = rows_of(codec, len(sizes))
        return _ops.EncodeCall(placed(inputs), placed(owed), packets, 1.5, 0.5, 7, rows=rows)

    fused, apart = call(weights), call(list(map(reference.delta, weights, anchors)))
    _local_ops.encode_delta(fused, placed(anchors), codec)
    _ops.encode(apart, codec)
    assert_equal(
        [fused.packets, fused.residuals, fused.inputs], [apart.packets, apart.residuals, weights]
    )
    arena.assert_intact()


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("momentum", [0.0, 0.5])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_outer_step_matches_its_reference(each_device, dtype, momentum, is_late):
    arena, sizes, kinds = (
        Arena(each_device),
        SIZES[1:-1:2],
        (torch.float32, torch.float32, dtype, dtype),
    )
    expected = [[torch.randn(n).to(kind) for n in sizes] for kind in kinds]
    anchors, momenta, weights, sent = (
        [arena.put(t, i % 3) for i, t in enumerate(e)] for e in expected
    )
    packets = [reference.encode(torch.randn(n), None, "onebit") for n in sizes]
    arrays = anchors, momenta * bool(momentum), weights, sent * is_late
    _local_ops.outer_step(
        OuterRule(0.7, momentum), list(map(arena.put, packets)), "onebit", *arrays
    )
    for packet, anchor, velocity, weight, earlier in zip(packets, *expected, strict=True):
        mean, velocity = (
            reference.decode(packet, len(anchor), "onebit"),
            velocity if momentum else velocity.clone(),
        )
        reference.outer_step(
            mean, anchor, velocity, weight, 0.7, momentum, earlier if is_late else None
        )
    assert_equal([anchors, momenta, weights, sent], expected)
    arena.assert_intact()


def test_the_reference_is_torchs_nesterov_step():
    anchor, theirs = torch.randn(9).repeat(2, 1)
    velocity, outer = torch.zeros(9), torch.optim.SGD([theirs], 0.7, 0.9, nesterov=True)
    for mean in torch.randn(3, 9):
        theirs.grad = -mean
        outer.step()
        reference.outer_step(mean, anchor, velocity, torch.zeros(9), 0.7, 0.9)
    assert_close(anchor, theirs)


@pytest.mark.parametrize(("bits", "gap"), [(16, 2**-7), (8, 2**-4), (4, 1 / 2)])
def test_small_state_is_rounded_without_bias_and_alike_everywhere(each_device, bits, gap):
    size, results = 5000, []
    packed = convert_flat(torch.randn(size) * 1e-3, 32, bits, size, True)
    mean, start = torch.full((size,), 1e-3), torch.ones(size, dtype=torch.bfloat16)
    wanted = [start.float(), convert_flat(packed, bits, 32, size, True), torch.zeros(size)]
    reference.outer_step(mean, *wanted, 1.0, 0.5)

    def run(device):
        arrays = [[array.to(device, copy=True)] for array in (start, packed, wanted[2])]
        packets = [mean.view(torch.uint8).to(device)]
        _local_ops.outer_step(OuterRule(1.0, 0.5, bits), packets, "float32", *arrays, step=3)
        results.append([array.cpu() for [array] in arrays])

    run(each_device)
    with backends.baseline() as cpu:
        run(cpu)
        anchor, velocity, weights = results[0]
        assert_close(
            convert_flat(velocity, bits, 32, size, True), wanted[1], rtol=gap, atol=gap * 1e-3
        )
    for pair in zip(*results, strict=True):
        assert_same_bits(*pair)
    assert_equal(weights, anchor.float())
    assert_close(weights, wanted[0], rtol=0, atol=2**-7)
    # Rounding to nearest would have left the anchors at 1.
    assert_close(weights.mean(), wanted[0].mean(), rtol=0, atol=2e-4)


def test_refusals():
    one, packet, rule = torch.ones(4), torch.zeros(16, dtype=torch.uint8), OuterRule(1.0, 0.5)
    with pytest.raises(ValueError, match="momenta"):
        _local_ops.outer_step(rule, [packet], "float32", [one], [], [one.clone()])
    with pytest.raises(ValueError, match="anchor 0"):
        _local_ops.outer_step(rule, [packet], "float32", [one], [one.clone()], [one])
    with pytest.raises(ValueError, match="anchor 0"):
        _local_ops.encode_delta(_ops.EncodeCall([one], [], [packet]), [torch.ones(5)], "float32")
