"""The Balanced kernels, and the measure of a matrix's columns."""

import pytest
import torch
from hypothesis import given, strategies
from torch.testing import assert_close

from scrimp import _ops, reference
from scrimp.codecs import Balanced, Rotated
from scrimp.codecs._codec import matrix_width
from tests.support import backends
from tests.support.tensors import (
    DTYPES,
    Arena,
    assert_equal,
    assert_same_bits,
    awkward,
)

pytestmark = pytest.mark.kernels
# Around each count of words for the rows' codes, and around a block.
WIDTHS = (1, 2, 3, 8, 9, 23, 24, 32, 63, 64, 65, 85, 96, 255, 256, 257, 576, 1031)


def encoded(x, bits, width, device, column=0, scales=(), residual=None, arena=None):
    arena, rows = arena or Arena(device), _ops.Rows([width], [column], scales)
    packet = arena.put(reference.encode(torch.ones(len(x)), None, f"balanced{bits}", width))
    residuals = [] if residual is None else [residual]
    _ops.encode(_ops.EncodeCall([arena.put(x)], residuals, [packet], rows=rows), f"balanced{bits}")
    return packet, rows


def skewed(rows, width):
    return torch.randn(rows, width) * 10 ** (torch.rand(rows, 1) * 3 - 2)


@given(
    x=awkward(),
    bits=strategies.sampled_from([1, 2, 4]),
    width=strategies.sampled_from(WIDTHS),
    start=strategies.integers(0, 40),
)
def test_awkward_values_decode_to_the_same_bits_everywhere(each_device, x, bits, width, start):
    x, column, name, arena = x / 1024, start * 256 % width, f"balanced{bits}", Arena(each_device)
    scales = 2 ** (torch.rand(width) * 4 - 2)
    residual, output = (arena.put(torch.zeros(len(x)), start % 4) for _ in range(2))
    table = arena.put(_ops.column_table(scales))
    packet, rows = encoded(x, bits, width, each_device, column, [table], residual, arena)
    _ops.decode([packet], [output], name, rows)
    arena.assert_intact()
    expected = reference.decode(packet.cpu(), len(x), name, width, column)
    expected *= scales[(torch.arange(len(x)) + column) % width]
    assert_equal(output, expected)
    assert_close(residual.cpu(), x - expected, rtol=1e-6, atol=1e-40)
    with backends.baseline():
        plain = torch.empty(len(x))
        _ops.decode([packet.cpu()], [plain], name, rows._replace(scales=[table.cpu()]))
    assert_same_bits(output, plain)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(("bits", "scale"), [(1, 1.0), (1, 2.0**-80), (2, 2.0**80), (4, 1.0)])
def test_packets_match_the_reference_at_the_same_seeds(each_device, width, bits, scale):
    size, column = 9 * 256 + 100, 512 % width
    row = (torch.arange(size) + column) // width
    loudness = 2.0 ** torch.randint(-16, 1, (size,)) * (torch.rand(size) < 0.8)
    x = torch.randn(size) * loudness[row] * scale
    records = encoded(x, bits, width, each_device, column)[0].cpu().view(10, -1)
    word = records[:, 32 * bits : 32 * bits + 3].long()
    seeds = (word << torch.tensor([0, 8, 16])).sum(1, keepdim=True) % (1 << 20)
    expected = reference.encode_balanced(x, bits, width, column, seeds)
    # A block of zeros has any planes, and a scale of zero.
    is_sent = torch.stack([block.any() for block in x.split(256)])
    assert_equal(records[is_sent], expected[is_sent])
    assert not reference.decode(records[~is_sent], size, f"balanced{bits}", width).any()


@pytest.mark.parametrize("width", [8, 48, 64, 100, 576])
def test_each_rows_error_follows_that_row(device, width):
    x = skewed(60, width).to(device)
    x[::7] = 0

    def errors(codec):
        decoded = torch.stack([codec.decode(codec.encode(x, key=key)) for key in range(8)])
        return (decoded - x).square().mean((0, 2)).sqrt().cpu()

    sizes = x.square().mean(1).sqrt().cpu()
    assert (errors(Balanced()) <= 1.6 * sizes).all()
    assert (errors(Rotated()) > 10 * sizes)[sizes > 0].any()


def test_scales_keep_a_loud_column_from_drowning_the_others(device):
    scales = torch.ones(96).index_fill(0, torch.tensor([5, 70]), 1000)
    x, output = torch.randn(200, 96) * scales, torch.empty(200, 96, device=device)
    packet, rows = encoded(x.view(-1), 1, 96, device, scales=[_ops.column_table(scales).to(device)])
    _ops.decode([packet], [output], "balanced1", rows)
    errors = (output.cpu() - x).square().mean(0).sqrt()
    assert_close(errors / scales, torch.full((96,), 0.76), rtol=0.2, atol=0)


def test_the_mean_of_many_packets_is_the_input(device):
    x, copies = skewed(8, 192).to(device), 400
    decoded = Balanced().decode(Balanced().encode(x.repeat(copies, 1))).view(copies, 8, 192)
    assert ((decoded.mean(0) - x).norm(dim=1) < 2 / copies**0.5 * x.norm(dim=1)).all()


def test_a_row_too_quiet_to_send_waits_in_the_residual_until_it_is_not(device):
    x = torch.randn(4, 64, device=device)
    x[2] *= 3e-5
    residual, codec = torch.zeros_like(x), Balanced(4)
    sent = [codec.decode(codec.encode(x, residual))[2] for _ in range(100)]
    assert not sent[0].any()
    assert (sum(sent) - 100 * x[2]).norm() < 10 * x[2].norm()


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize("width", [8, 64, 300])
def test_an_inf_or_nan_reaches_the_receiver_and_not_the_residual(each_device, bad, width):
    x = torch.randn(1024 // width + 1, width, device=each_device)
    x.view(-1)[400], residual = bad, torch.ones_like(x)
    decoded = Balanced().decode(Balanced().encode(x, residual)).view(-1)
    assert decoded[256:512].isnan().all() and decoded[:256].isfinite().all()
    assert (residual.view(-1)[256:512] == 1).all() and residual.isfinite().all()


@pytest.mark.parametrize("width", [9, 64, 300])
@pytest.mark.parametrize(("up", "down"), [("balanced1",) * 2, ("balanced2", "rotated1")])
def test_the_owner_scales_the_gradients_columns_and_not_the_updates(each_device, width, up, down):
    size, scales = 3 * 300, torch.randn(width).exp()
    packets = torch.stack([reference.encode(torch.randn(size), None, up, width) for _ in range(3)])
    received, rows = (
        packets.to(each_device),
        [[width], [0], [_ops.column_table(scales).to(each_device)]],
    )
    weights, residual = torch.zeros(2, size, device=each_device)
    update = reference.encode(torch.ones(size), None, down, width).to(each_device)
    call = _ops.RuleCall("sgd", [0.1, 0, 0, 0, 0, 0, 0, 0], 32, [weights], keys=[0], starts=[0])
    _ops.owner_step(call, [received], up, [1], [residual], [update], down, rows=_ops.Rows(*rows))
    mean = reference.decode_mean(packets, size, up, width) * scales[torch.arange(size) % width]
    assert_close(reference.decode(update.cpu(), size, down, width) + residual.cpu(), -0.1 * mean)
    assert residual.norm() < 0.1 * mean.norm()
    total = _ops.mean_squares([received], up, [size], cross_terms_only=False, rows=_ops.Rows(*rows))
    assert_close(total.item(), mean.double().square().sum().item(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_scaled", [False, True])
def test_the_columns_squares_match_the_reference(each_device, dtype, is_scaled):
    shapes, arena = [(0, 5), (1, 1), (3, 700), (40, 64), (700, 9), (17, 257)], Arena(each_device)
    matrices = [(skewed(*shape) * (torch.rand(shape[0], 1) < 0.7)).to(dtype) for shape in shapes]
    matrices[3][[4, 9], 7] = torch.tensor([torch.inf, torch.nan], dtype=dtype)
    scales = [torch.randn(width).exp() if is_scaled else None for _, width in shapes]
    tables = [arena.put(_ops.column_table(each)) for each in scales if each is not None]
    found = _ops.column_squares([arena.put(m) for m in matrices], [w for _, w in shapes], tables)
    arena.assert_intact()
    expected = torch.cat(list(map(reference.column_squares, matrices, scales)))
    assert_close(found.cpu(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("codec", "rows", "message"),
    [
        ("balanced1", ([], [], []), "got 0 widths for 1 tensors"),
        ("balanced1", ([0], [0], []), "width 0 is 0, but must be from 1"),
        ("balanced1", ([64], [64], []), "first column 0 is 64, where no block"),
        ("balanced1", ([64], [3], []), "first column 0 is 3, where no block"),
        ("balanced1", ([8], [0], []), "has 36 bytes, but 256 elements in balanced1 .* take 52"),
        ("balanced1", ([64], [0], [torch.ones(64)]), "scales 0 has 64 elements, but must have 640"),
        ("rotated1", ([64], [0], []), "for packets that are not balanced"),
    ],
)
def test_rows_that_do_not_fit_are_refused(codec, rows, message):
    packet, output = torch.zeros(36, dtype=torch.uint8), torch.ones(256)
    with pytest.raises(ValueError, match=message):
        _ops.decode([packet], [output], codec, _ops.Rows(*rows))
    assert_equal(output, torch.ones(256))


@pytest.mark.parametrize(
    ("shape", "width"),
    [
        ((10, 7), 7),
        ((64, 3, 3, 3), 27),
        ((64, 32, 3, 3), 288),
        ((64, 96, 1, 1), 96),
        ((8, 128, 64), 64),
        ((1, 197, 768), 768),
        ((50_000, 1), 1),
        *((shape, None) for shape in [(), (100,), (1, 100), (3, 0), (2, 1 << 21)]),
    ],
)
def test_which_dimensions_make_a_row(shape, width):
    assert matrix_width(shape) == width
