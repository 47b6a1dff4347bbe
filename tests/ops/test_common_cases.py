"""Each specialised kernel writes the bits that the general kernel writes."""

import contextlib
import itertools
from functools import partial

import pytest
import torch

from scrimp import _C, _local_ops, _ops, reference
from tests.ops.test_step_kernels import RULES, counters, new_call
from tests.support import backends
from tests.support.tensors import Arena, assert_same_bits

pytestmark = pytest.mark.kernels

FLOATS = (torch.float32, torch.bfloat16)
WIDTHS = (32, 16, 8, 4)
CODECS = ("onebit", "rotated1", "rotated2", "rotated4", "balanced1")
# Blocks of one row and of two, at many columns.
WIDTH = 300
# Whole blocks for more than one thread block and one chunk of a sum, and then a partial block.
SIZE = 17 * 256 + 77
GENERAL = -1


def values(dtype=torch.float32, *, finite=False):
    """Gaussian, but for a few blocks that take the kernels' rare branches."""
    x, info = torch.randn(SIZE), torch.finfo(dtype)
    blocks = x[: 9 * 256].view(9, 256)
    blocks[1] = 0
    blocks[2] *= info.tiny
    blocks[3] *= 1e-15
    blocks[4].relu_()
    blocks[5] = -blocks[5].abs()
    blocks[6, ::3] = -0.0
    if not finite:
        blocks[7] = (torch.rand(256) * 2 - 1) * info.max
        blocks[7, 0] = info.max
        blocks[8, 100] = torch.inf
    return x.to(dtype)


def rows_for(codec, count, arena=None):
    if codec != "balanced1":
        return _ops.NO_ROWS
    scales = [arena.put(_ops.column_table(torch.randn(WIDTH).exp()))] * count if arena else []
    return _ops.Rows([WIDTH] * count, [0] * count, scales)


def packets_of(codec, ranks):
    rows = [torch.empty_like(reference.encode(torch.ones(SIZE), None, codec)) for _ in range(ranks)]
    with backends.baseline():
        _ops.encode(
            _ops.EncodeCall([values() for _ in rows], [], rows, rows=rows_for(codec, ranks)), codec
        )
    return torch.stack(rows)


def packed(data, decoded):
    """The values, and the bytes of the blocks with no NaN. A NaN's sign is left to the hardware."""
    has_nan = torch.stack([block.isnan().any() for block in decoded.split(256)])
    return [decoded, data.cpu().view(len(has_nan), -1)[~has_nan]]


def packet_and_values(packet, codec):
    return packed(packet, reference.decode(packet.cpu(), SIZE, codec, WIDTH))


def state_of(call):
    for slot, column in enumerate(call.state):
        for array in column:
            if call.state_bits > 8:
                yield array
            else:
                unpacked = reference.unpack_state(array.cpu(), SIZE, call.state_bits, slot != 1)
                yield from packed(array, unpacked)


def step(case, bits, dtype, arena, offset=0):
    call = new_call(case, arena, [values(dtype)], bits, offset)
    steps = counters(call)
    for _ in range(2):
        _ops.step(call, [arena.put(values(dtype), offset)], steps)
    return [*call.weights, *state_of(call)]


def owner_step(case, bits, codec, arena):
    call = new_call(case, arena, [values(finite=True)], bits)
    residual, update = arena.put(values(finite=True)), arena.put(packets_of(codec, 1)[0])
    share = 1.0 if codec == "onebit" else 0.25
    for t, scale in ((1, 1.0), (2, 0.3)):
        received = [arena.put(packets_of(codec, 3))]
        arguments = call, received, codec, [t], [residual], [update], codec
        _ops.owner_step(*arguments, scale=scale, share=share, rows=rows_for(codec, 1, arena))
    return [residual, *packet_and_values(update, codec), *state_of(call)]


def encode(codec, dtype, arena):
    x, residual, packet = map(arena.put, (values(dtype), values(), packets_of(codec, 1)[0]))
    share = 1.0 if codec == "onebit" else 0.25
    _ops.encode(
        _ops.EncodeCall(
            [x], [residual], [packet], 0.7, share, 5, [3], [512], rows_for(codec, 1, arena)
        ),
        codec,
    )
    return [residual, *packet_and_values(packet, codec)]


def decode(codec, dtype, arena):
    outputs = [arena.put(values(dtype)) for _ in range(2)]
    _ops.decode(
        [arena.put(packets_of(codec, ranks)) for ranks in (1, 3)],
        outputs,
        codec,
        rows_for(codec, 2, arena),
    )
    return outputs


def decode_add(codec, dtype, arena):
    weights, packets = arena.put(values(dtype)), arena.put(packets_of(codec, 2))
    _ops.decode_add(
        [packets],
        [weights],
        codec,
        keep=0.9,
        stochastic=True,
        step=2,
        rows=rows_for(codec, 1, arena),
    )
    return [weights]


def encode_delta(dtype, arena):
    weights, anchor, residual = map(arena.put, (values(dtype), values(), values()))
    packet, rows = arena.put(packets_of("balanced1", 1)[0]), rows_for("balanced1", 1)
    call = _ops.EncodeCall([weights], [residual], [packet], 0.7, 0.25, 5, [3], [512], rows)
    _local_ops.encode_delta(call, [anchor], "balanced1")
    return [residual, *packet_and_values(packet, "balanced1")]


def outer_step(dtype, is_late, arena):
    arrays = [[arena.put(values(each))] for each in (torch.float32, torch.float32, dtype, dtype)]
    packets, rule = [arena.put(packets_of("balanced1", 2))], _local_ops.OuterRule(0.7, 0.5)
    rows = rows_for("balanced1", 1)
    _local_ops.outer_step(rule, packets, "balanced1", *arrays[: 3 + is_late], rows=rows)
    return [array for [array] in arrays]


def sum_squares(dtype, arena):
    return [_ops.sum_squares([arena.put(values(dtype, finite=True))], arena.device)]


def mean_squares(codec, arena):
    rows = torch.stack(
        [reference.encode(values(finite=True), None, codec, WIDTH) for _ in range(3)]
    )
    return [
        _ops.mean_squares(
            [arena.put(rows)], codec, [SIZE], cross_terms_only=True, rows=rows_for(codec, 1, arena)
        )
    ]


def pack_mask(dtype, arena):
    x = values().gt(0).to(dtype)
    x[-1] = 2
    return list(_ops.pack_mask(arena.put(x)))


def random_mask(arena):
    return arena.put(reference.pack_mask(torch.rand(SIZE) < 0.5))


def unpack_mask(dtype, arena):
    output = arena.put(torch.empty(SIZE, dtype=dtype))
    _ops.unpack_mask(random_mask(arena), 1.0, output)
    return [output]


def relu(dtype, arena):
    x, output = arena.put(values(dtype)), arena.put(values(dtype))
    return [_ops.relu(x, output), output]


def apply_mask(dtype, scale, arena):
    x, output = arena.put(values(dtype)), arena.put(values(dtype))
    _ops.apply_mask(x, output, random_mask(arena), scale)
    return [output]


def quantize(dtype, bits, arena):
    return [_ops.quantize(arena.put(values(dtype)), bits, 7)]


def dequantize(dtype, bits, key, arena):
    with backends.baseline():
        records = _ops.quantize(values(dtype), bits, 7)
    output = arena.put(values(dtype))
    _ops.dequantize(arena.put(records), bits, output, key)
    return [output]


def each(function, *choices):
    return [partial(function, *chosen) for chosen in itertools.product(*choices)]


# In the order of each kernel's list of cases. Two of these rules have coupled weight decay.
WITH_MOMENTUM = ("sgd-damped", "adagrad-momentum", "adamw")
CASES = {
    "step": [
        *(partial(step, c, b, d) for d in FLOATS for b in WIDTHS for c in WITH_MOMENTUM),
        *each(step, ["sgd"], [32], FLOATS),
        *each(step, ["adagrad", "rmsprop"], [32], FLOATS[:1]),
        *(partial(step, "lion", b, d) for d in FLOATS for b in WIDTHS),
    ],
    "owner_step": [
        *(
            partial(owner_step, c, b, p)
            for p in ("onebit", "balanced1")
            for b in WIDTHS
            for c in WITH_MOMENTUM
        ),
        *each(owner_step, ["adamw"], [32, 8], ["rotated1"]),
    ],
    **{
        op.__name__: [partial(op, codec, dtype) for dtype in FLOATS for codec in CODECS]
        for op in (encode, decode, decode_add)
    },
    "encode_delta": each(encode_delta, FLOATS),
    "outer_step": each(outer_step, FLOATS, [False, True])[:3],
    "sum_squares": each(sum_squares, FLOATS),
    "mean_squares": each(mean_squares, ["onebit", "rotated1", "balanced1"]),
    "pack_mask": each(pack_mask, [*FLOATS, torch.bool]),
    "unpack_mask": each(unpack_mask, [*FLOATS, torch.bool]),
    "relu": each(relu, FLOATS),
    "apply_mask": each(apply_mask, FLOATS, [1.25, None]),
    "quantize": each(quantize, FLOATS, [2, 4, 8]),
    "dequantize": each(dequantize, FLOATS, [2, 4, 8], [None, 7]),
}


@pytest.fixture(params=backends.parameters(["avx2", "avx512", "emulated-shuffled", "cuda"]))
def specialised_device(request):
    """x86's baseline build has only the general kernel."""
    with backends.use(request.param) as device:
        yield device


def controls():
    if _ops.library is torch.ops.scrimp:
        return _C.use_common_cases, _C.last_case
    return backends.emulator().emulator_use_common_cases, backends.emulator().emulator_last_case


@contextlib.contextmanager
def only_the_general_kernel():
    use_common_cases, _ = controls()
    use_common_cases(False)
    try:
        yield
    finally:
        use_common_cases(True)


def results(run, device):
    """What `run` writes, and the case that its last kernel chose."""
    torch.manual_seed(0)
    arena = Arena(device)
    written = run(arena)
    arena.assert_intact()
    # The sign and payload of a NaN depend on the order of an instruction's operands.
    plain = [t.masked_fill(t.isnan(), torch.nan) if t.is_floating_point() else t for t in written]
    return plain, controls()[1]()


def assert_matches_the_general_kernel(run, device, number):
    with only_the_general_kernel():
        expected, chosen = results(run, device)
    assert chosen == GENERAL
    actual, chosen = results(run, device)
    assert chosen == number
    for ours, general in zip(actual, expected, strict=True):
        assert_same_bits(ours, general)


@pytest.mark.parametrize(("op", "number"), [(op, n) for op in CASES for n in range(len(CASES[op]))])
def test_a_common_case_matches_the_general_kernel(specialised_device, op, number):
    assert_matches_the_general_kernel(CASES[op][number], specialised_device, number)


@pytest.mark.parametrize("case", ["amsgrad", "rmsprop-centered", "ademamix"])
def test_other_rules_take_the_general_kernel(specialised_device, case):
    assert len(RULES[case][2]) == 3
    assert results(partial(step, case, 8, torch.float32), specialised_device)[1] == GENERAL


def test_a_gpu_takes_misaligned_arrays_to_the_general_kernel(device):
    run = partial(step, "adamw", 32, torch.float32)
    aligned, misaligned = results(run, device), results(partial(run, offset=1), device)
    is_gpu = device.type == "cuda" or _ops.library is not torch.ops.scrimp
    assert misaligned[1] == (GENERAL if is_gpu else aligned[1])
    for a, b in zip(aligned[0], misaligned[0], strict=True):
        assert_same_bits(a, b)


def test_one_call_may_mix_cases_over_several_launches(device):
    dtypes = (torch.float32, torch.bfloat16, torch.float32, torch.float16, torch.float32)
    weights = [torch.randn(i % 7 * 64 + i % 2).to(dtypes[i % 5]) for i in range(620)]
    gradients = [torch.randn_like(w) for w in weights]

    def stepped(device):
        call = new_call("sgd-damped", Arena(device), weights)
        _ops.step(call, [g.to(device) for g in gradients], counters(call))
        return call.weights

    with backends.baseline() as cpu:
        expected = stepped(cpu)
    for a, b in zip(stepped(device), expected, strict=True):
        assert_same_bits(a, b)


@pytest.mark.parametrize("blocks", [3 * 8192 + 1, 3 * 8192 + 3])
def test_a_large_launch_gives_each_warp_several_blocks(device, blocks):
    size = blocks * 256 + 9
    mask, output = reference.pack_mask(expected := torch.rand(size) < 0.5), torch.ones(size + 1)
    output = output.to(device)
    _ops.unpack_mask(mask.to(device), 3.0, output[:size])
    assert_same_bits(output, torch.cat([expected * 3.0, torch.ones(1)]))
