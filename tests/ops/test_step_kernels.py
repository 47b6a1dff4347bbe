import pytest
import torch
from hypothesis import given, strategies
from torch.testing import assert_close

from scrimp import _ops, reference
from scrimp.codecs import QSGD, Exact, OneBit, Rotated, TopK
from scrimp.optim._state import flat_dtype, flat_length
from tests.support import backends
from tests.support.tensors import DTYPES, SIZES, Arena, assert_equal, assert_same_bits, awkward

pytestmark = pytest.mark.kernels

# The rule, its hyperparameters, and which of the three arrays of state it uses.
RULES = {
    "sgd": ("sgd", [0.1, 0, 0, 0, 0, 0, 0.5, 0], ()),
    "sgd-damped": ("sgd", [0.1, 0.1, 0, 1, 0, 0.9, 0.5, 0], (0,)),
    "sgd-nesterov": ("sgd", [0.1, 0, 0, 0, 0, 0.9, 0, 1], (0,)),
    "adagrad": ("adagrad", [0.1, 0, 0, 0, 0, 0.3, 1e-2, 0], (1,)),
    "adagrad-momentum": ("adagrad", [0.1, 0.1, 0, 0, 0, 0, 1e-2, 0.9], (0, 1)),
    "rmsprop": ("rmsprop", [0.01, 0, 0, 0, 0, 0.9, 1e-2, 0, 0], (1,)),
    "rmsprop-centered": ("rmsprop", [0.01, 0.1, 0, 0, 0, 0.9, 1e-2, 0.5, 1], (0, 1, 2)),
    "adamw": ("adam", [0.1, 0.1, 1, 0, 0, 0.9, 0.999, 1e-2, 0], (0, 1)),
    "amsgrad": ("adam", [0.1, 0.1, 0, 1, 0, 0.8, 0.6, 1e-2, 1], (0, 1, 2)),
    "lion": ("lion", [0.1, 0.1, 1, 0, 0, 0.9, 0.8], (0,)),
    "ademamix": ("ademamix", [0.1, 0.1, 1, 0, 0, 0.5, 0.9, 0.99, 3, 1e-2, 2, 3], (0, 1, 2)),
}


def new_call(case, arena, weights, bits=32, offset=0):
    rule, hyper, slots = RULES[case]
    call = _ops.RuleCall(rule, hyper, bits, [arena.put(w, offset) for w in weights])
    call.keys, call.starts = list(range(len(weights))), [0] * len(weights)
    for slot in slots:
        for w in weights:
            zeros = torch.zeros(flat_length(len(w), bits), dtype=flat_dtype(bits))
            call.state[slot].append(arena.put(zeros, offset if bits > 8 else 4 * offset))
    return call


def counters(call):
    return [torch.zeros((), device=w.device) for w in call.weights]


def assert_state_close(call, states):
    for slot, column in enumerate(call.state):
        for actual, expected in zip(column, states, strict=False):
            assert_close(actual.cpu(), expected[slot].float(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("case", RULES)
@pytest.mark.parametrize(
    ("dtype", "offset"), [*((d, 0) for d in DTYPES), (DTYPES[0], 1), (DTYPES[1], 5)]
)
def test_step_matches_the_reference(each_device, case, dtype, offset):
    arena, sizes = Arena(each_device), SIZES[:-1]
    call = new_call(case, arena, [torch.randn(size).to(dtype) for size in sizes], offset=offset)
    states = [torch.zeros(3, size, dtype=torch.float64) for size in sizes]
    steps = counters(call)
    for t in (1, 2, 3):
        gradients = [torch.randn(size).to(dtype) for size in sizes]
        expected = [w.to("cpu", copy=True) for w in call.weights]
        _ops.step(call, [arena.put(g, offset) for g in gradients], steps, stochastic=False)
        for weights, gradient, state in zip(expected, gradients, states, strict=True):
            reference.step(call.rule, call.hyper, weights, gradient, state, t)
        assert_close(call.weights, expected, check_device=False)
        assert_state_close(call, states)
    assert_equal(steps, [torch.tensor(3.0)] * len(sizes))
    arena.assert_intact()


@pytest.mark.parametrize(
    "case", ["sgd-damped", "adagrad-momentum", "rmsprop-centered", "amsgrad", "lion", "ademamix"]
)
@pytest.mark.parametrize("bits", [32, 16, 8, 4])
def test_every_back_end_steps_to_the_same_bits(each_device, case, bits):
    weights = [torch.randn(size).to(dtype) for size in (1, 700, 5000) for dtype in DTYPES]
    gradients = [[torch.randn_like(w) for w in weights] for _ in range(3)]

    def results(device):
        arena = Arena(device)
        call = new_call(case, arena, weights, bits)
        steps = counters(call)
        for row in gradients:
            _ops.step(call, [g.to(device) for g in row], steps)
        arena.assert_intact()
        return [*call.weights, *(array for column in call.state for array in column)]

    with backends.baseline() as cpu:
        expected = results(cpu)
    assert_equal(results(each_device), expected)


@given(
    gradient=awkward(),
    bits=strategies.sampled_from([32, 16, 8, 4]),
    offset=strategies.integers(0, 9),
)
def test_awkward_gradients_give_the_reference_weights(each_device, gradient, bits, offset):
    arena, weights = Arena(each_device), torch.ones(len(gradient))
    call = new_call("sgd-nesterov", arena, [weights], bits, offset)
    gradient = gradient / 2
    _ops.step(call, [arena.put(gradient, offset)], counters(call))
    reference.step(call.rule, call.hyper, weights, gradient, torch.zeros(3, len(weights)), 1)
    assert_close(call.weights[0].cpu(), weights)
    arena.assert_intact()


def test_the_thread_count_changes_nothing():
    weights, gradient = torch.randn(300_000).bfloat16(), torch.randn(300_000)
    results, before = [], torch.get_num_threads()
    for threads in (1, 3, before):
        torch.set_num_threads(threads)
        call = new_call("adamw", Arena("cpu"), [weights], 8)
        _ops.step(call, [gradient], counters(call))
        results.append([call.weights, call.state, _ops.sum_squares([gradient], gradient.device)])
    assert_equal(results[0], results[1])


def test_a_slice_rounds_as_it_would_within_the_whole(each_device):
    weights, gradient = torch.randn(3000).bfloat16(), torch.randn(3000, device=each_device)
    whole = new_call("sgd", Arena(each_device), [weights])
    part = new_call("sgd", Arena(each_device), [weights[777:]])
    part.starts = [777]
    _ops.step(whole, [gradient], counters(whole))
    _ops.step(part, [gradient[777:]], counters(part))
    assert_same_bits(part.weights[0], whole.weights[0][777:])


def test_scalars_are_read_from_tensors(each_device):
    weights, gradient = torch.randn(600), torch.randn(600)
    call = new_call("adamw", Arena(each_device), [weights])
    hyper = [*call.hyper[:4], 2.0, *call.hyper[5:]]

    def live(value, dtype=torch.float32):
        return torch.tensor(value, dtype=dtype, device=each_device)

    call.hyper = [live(hyper[0]), *hyper[1:6], live(hyper[6], torch.float64), *hyper[7:]]
    steps, scaled = counters(call), [gradient.to(each_device) * 8]
    scalars = {"grad_norm": live(20.0), "loss_scale": live(8.0)}
    _ops.step(call, scaled, steps, **scalars, found_inf=live(1.0))
    assert_equal([call.weights[0], steps[0]], [weights, torch.tensor(0.0)])
    assert not call.state[0][0].any()

    _ops.step(call, scaled, steps, **scalars, found_inf=live(0.0))
    state = torch.zeros(3, 600, dtype=torch.float64)
    reference.step("adam", hyper, weights, gradient, state, 1, grad_norm=20.0)
    assert_close(call.weights[0].cpu(), weights)
    assert_state_close(call, [state])


@pytest.mark.parametrize(
    "case", ["sgd-damped", "adagrad-momentum", "rmsprop-centered", "adamw", "ademamix"]
)
@pytest.mark.parametrize(("codec", "ranks"), [("onebit", 1), ("onebit", 3), ("float32", 2)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_owner_step_matches_the_reference(each_device, case, codec, ranks, dtype):
    arena, sizes = Arena(each_device), (0, 1, 255, 256, 257, 1025, 4500)
    weights = [torch.randn(size).to(dtype) for size in sizes]
    call = new_call(case, arena, weights)
    states = [torch.zeros(3, size) for size in sizes]
    residuals = [arena.put(torch.zeros(size)) for size in sizes]
    for t in (1, 2, 3):
        packets = [
            torch.stack([reference.encode(torch.randn(size), None, codec) for _ in range(ranks)])
            for size in sizes
        ]
        updates = [arena.put(torch.zeros_like(rows[0])) for rows in packets]
        carried = [r.to("cpu", copy=True) for r in residuals]
        received = [arena.put(rows) for rows in packets]
        _ops.owner_step(call, received, codec, [t] * len(sizes), residuals, updates, codec)
        for i, size in enumerate(sizes):
            arguments = weights[i], packets[i], states[i], t, carried[i], codec
            wanted = reference.owner_step(call.rule, call.hyper, *arguments)
            assert_close(*(reference.decode(p, size, codec) for p in (updates[i].cpu(), wanted)))
        assert_close(residuals, carried, check_device=False)
        assert_state_close(call, states)
    assert_equal(call.weights, weights)
    arena.assert_intact()


@pytest.mark.parametrize("dtype", DTYPES)
def test_sum_squares(each_device, dtype):
    arena = Arena(each_device)
    tensors = [arena.put(torch.randn(size).to(dtype), size % 2) for size in SIZES]
    for chosen in (tensors, [], *([tensor] for tensor in tensors)):
        total = _ops.sum_squares(chosen, each_device).item()
        assert total == pytest.approx(reference.sum_squares(chosen), rel=1e-6)


def test_sum_squares_of_more_chunks_than_threads_add_up(each_device):
    tensors = [torch.tensor([float(i)], device=each_device) for i in range(1100)]
    assert _ops.sum_squares(tensors, each_device).item() == sum(i * i for i in range(1100))


@pytest.mark.parametrize("codec", [Exact(), OneBit(), Rotated(1), QSGD(4), TopK(0.5)], ids=repr)
@pytest.mark.parametrize("cross_terms_only", [False, True])
def test_mean_squares(each_device, codec, cross_terms_only):
    name, options = codec.packet_format(torch.float32), {"cross_terms_only": cross_terms_only}
    sizes = [1, 255, 256, 4097]
    matrices = [
        torch.stack(
            [codec.encode(torch.randn(size, device=each_device) + 1).data for _ in range(3)]
        )
        for size in sizes
    ]
    pairs = zip(matrices, sizes, strict=True)
    expected = sum(reference.mean_squares(m.cpu(), size, name, **options) for m, size in pairs)
    assert _ops.mean_squares(matrices, name, sizes, **options).item() == pytest.approx(
        expected, rel=1e-6
    )
