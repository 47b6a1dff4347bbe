"""The Rotated, QSGD, Float8 and TopK kernels."""

import pytest
import torch
from hypothesis import given, strategies
from torch.testing import assert_close

from scrimp import _ops, reference
from scrimp.codecs import QSGD, Balanced, Float8, OneBit, Rotated, TopK
from tests.support import backends
from tests.support.tensors import DTYPES, Arena, assert_equal, assert_same_bits, awkward

pytestmark = pytest.mark.kernels
CODECS = [
    Rotated(1),
    Rotated(2),
    Rotated(4),
    QSGD(2),
    QSGD(4),
    QSGD(7),
    Float8(),
    TopK(0.01),
    TopK(0.2),
]


@given(codec=strategies.sampled_from(CODECS), x=awkward(), offset=strategies.integers(0, 5))
def test_awkward_values_decode_to_the_same_bits_everywhere(each_device, codec, x, offset):
    # A rotation's noise can be several times the largest element, and has to fit too.
    x, name, arena = (
        x / 64 if isinstance(codec, Rotated) else x,
        codec.packet_format(x.dtype),
        Arena(each_device),
    )
    packet = arena.put(
        torch.zeros(codec.packet_bytes(len(x), x.dtype), dtype=torch.uint8), 4 * offset
    )
    residual, output = (arena.put(torch.zeros(len(x)), offset) for _ in range(2))
    _ops.encode(_ops.EncodeCall([arena.put(x, offset)], [residual], [packet]), name)
    _ops.decode([packet], [output], name)
    arena.assert_intact()
    assert_equal([output, residual], [(d := reference.decode(packet.cpu(), len(x), name)), x - d])
    with backends.baseline():
        assert_same_bits(output, codec.decompress(packet.cpu(), len(x)))


@pytest.mark.parametrize("bits", [1, 2, 4])
@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e25])
def test_rotated_matches_the_reference_at_the_same_seeds(each_device, bits, scale):
    # Odd sums of whole numbers: no rotated element is zero, where the sign would be anyone's.
    blocks = torch.randint(-500, 500, (12, 256)) * 2.0
    blocks[:, 0] += 1
    blocks *= 2.0 ** round(torch.tensor(scale).log2().item())
    records = Rotated(bits).encode(blocks.to(each_device), key=3).data.cpu().view(12, -1)
    seeds = records[:, -4:-3].long() + 256 * records[:, -3:-2].long()
    assert len(seeds.unique()) == 12
    assert_equal(records, reference.encode_rotated(blocks, bits, seeds))


@pytest.mark.parametrize("bits", range(2, 9))
def test_qsgd_rounds_to_a_neighbouring_level(each_device, bits):
    x = torch.randn(5, 256) * (torch.rand(5, 256) < 0.9)
    step = x.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    levels = QSGD(bits).decode(QSGD(bits).encode(x.to(each_device))).cpu() / step
    assert_close(levels, levels.round())
    assert ((levels - x / step).abs() < 1).all() and not levels[x == 0].any()


def test_float8_rounds_to_a_neighbouring_level_whatever_the_other_elements(each_device):
    x = torch.randn(1001).sign() * 2 ** (torch.rand(1001) * 30 - 40) * (torch.rand(1001) < 0.9)
    decoded = Float8().decode(Float8().encode(x.to(each_device))).cpu()
    gaps = 2 ** (x.abs().log2().floor() - 2)
    below, above = (
        round_(x / gaps).mul(gaps).nan_to_num(0) for round_ in (torch.floor, torch.ceil)
    )
    assert ((decoded == below) | (decoded == above)).all()
    assert 0.4 < (decoded > x).float().mean() < 0.5


def test_float8_keeps_what_is_not_finite_and_makes_nothing_so(each_device):
    top = torch.finfo(torch.float32).max
    x = torch.tensor([top, -top, torch.inf, -torch.inf, torch.nan], device=each_device)
    decoded = Float8().decode(Float8().encode(x))
    assert_equal(decoded.tolist()[:4], [1.75 * 2.0**127, -1.75 * 2.0**127, torch.inf, -torch.inf])
    assert decoded[4].isnan()


@given(x=awkward(), ratio=strategies.sampled_from([0.001, 0.01, 0.1, 1.0]))
def test_topk_matches_the_reference(each_device, x, ratio):
    packet = TopK(ratio).encode(x.to(each_device))
    assert_equal(packet.data, reference.encode(x, None, packet.format))


@pytest.mark.parametrize(
    ("codec", "error"),
    [
        (Rotated(1), 0.76),
        (Rotated(2), 0.37),
        (Rotated(4), 0.11),
        (QSGD(4), None),
        (Float8(), 0.075),
    ],
)
def test_the_mean_of_many_packets_is_the_input(device, codec, error):
    x, copies = torch.randn(256), 400
    # Rounding at random between levels a step apart adds a sixth of its square.
    error = error or x.abs().max() / 7 / 6**0.5 / x.square().mean().sqrt()
    decoded = codec.decode(codec.encode(x.repeat(copies, 1).to(device))).cpu()
    assert (decoded - x).norm() / copies**0.5 < 1.05 * error * x.norm()
    assert (decoded.mean(0) - x).norm() < 1.5 * error / copies**0.5 * x.norm()


@pytest.mark.parametrize("codec", [Rotated(), QSGD()], ids=repr)
def test_the_key_decides_the_packet(device, codec):
    x, before = torch.randn(1000, device=device), torch.get_rng_state()
    assert_equal(codec.encode(x, key=5).data, codec.encode(x, key=5).data)
    assert not torch.equal(codec.encode(x, key=5).data, codec.encode(x, key=6).data)
    assert_equal(torch.get_rng_state(), before)
    assert not torch.equal(codec.encode(x).data, codec.encode(x).data)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_only_a_share_of_the_residual_is_sent_and_the_rest_waits(each_device, dtype):
    x, before = torch.randn(700), torch.randn(700).to(dtype)
    residual, packet = before.to(each_device, copy=True), OneBit().encode(x.to(each_device)).data
    _ops.encode(_ops.EncodeCall([x.to(each_device)], [residual], [packet], share=0.25), "onebit")
    decoded = reference.decode(packet.cpu(), 700, "onebit")
    assert_close(
        decoded, reference.decode(reference.encode(x + before / 4, None, "onebit"), 700, "onebit")
    )
    assert_close(residual.cpu(), (x + before - decoded).to(dtype))


@pytest.mark.parametrize("codec", ["rotated1", "qsgd4", "topk9", "float8"])
def test_the_owners_step_reads_and_writes_them(each_device, codec):
    packets = torch.stack([reference.encode(torch.randn(700), None, codec) for _ in range(3)])
    weights, residual = torch.zeros(2, 700, device=each_device)
    update = packets[0].to(each_device, copy=True)
    call = _ops.RuleCall("sgd", [0.1, 0, 0, 0, 0, 0, 0, 0], 32, [weights], keys=[0], starts=[0])
    _ops.owner_step(
        call, [packets.to(each_device)], codec, [1], [residual], [update], codec, scale=0.5
    )
    wanted = -0.05 * reference.decode_mean(packets, 700, codec)
    assert_close(reference.decode(update.cpu(), 700, codec) + residual.cpu(), wanted)
    assert residual.norm() < 0.9 * wanted.norm()


@pytest.mark.parametrize(
    "build",
    [
        lambda: Rotated(3),
        lambda: Balanced(3),
        lambda: QSGD(1),
        lambda: QSGD(4.0),
        lambda: TopK(0),
        lambda: TopK(2),
    ],
)
def test_bad_settings_are_refused(build):
    with pytest.raises(ValueError, match=r"got (bits|ratio)=.*choose"):
        build()


@pytest.mark.parametrize("codec", [Rotated(), QSGD(2)], ids=repr)
def test_two_keys_errors_are_uncorrelated(device, codec):
    x = torch.randn(1 << 16, device=device)
    errors = torch.stack([codec.decode(codec.encode(x, key=key)) - x for key in range(6)])
    assert (errors.corrcoef().cpu() - torch.eye(6)).abs().max() < 0.02


def test_the_residual_repays_the_bias_of_rotating_a_spiky_block(device):
    x, residual = torch.randn(256, device=device) ** 3, torch.zeros(256, device=device)
    sent = sum(Rotated().decode(Rotated().encode(x, residual)) for _ in range(200))
    assert (sent / 200 - x).norm() < 0.01 * x.norm()
