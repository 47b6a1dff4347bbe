import contextlib
import gc
import random
import warnings

import pytest
import torch
from torch import nn

from scrimp._swap.port import Arrival, Port
from scrimp.autograd import checkpoint
from scrimp.memory import offload_activations
from tests.memory.swap_models import MODELS, gradients
from tests.support import swapping
from tests.support.tensors import assert_equal

MIB = 1 << 20


@pytest.fixture
def sent(monkeypatch):
    """The size of everything that is sent out."""
    sizes, ship = [], Port.ship
    monkeypatch.setattr(Port, "ship", lambda port, s: (sizes.append(s.nbytes), ship(port, s)))
    return sizes


def chain(x, length=16):
    for _ in range(length):
        x = x.sin()
    return x.sum()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("build", MODELS)
def test_gradients_keep_their_bits(route, build, autocast, sent):
    model, results = build().to(route.device), []
    for context in (contextlib.nullcontext(), offload_activations(route.to, max_in_flight=50_000)):
        torch.manual_seed(1)
        model.zero_grad()
        with context, torch.autocast(route.device.type, torch.bfloat16, enabled=autocast):
            loss = model()
        loss.backward(retain_graph=True)
        loss.backward()
        results.append(gradients(model))
    assert len(sent) >= 3
    assert_equal(*results)


def test_second_derivatives_inside_the_block(route):
    x, results = torch.randn(9999, device=route.device, requires_grad=True), []
    for context in (contextlib.nullcontext(), offload_activations(route.to, max_in_flight=0)):
        with context:
            [slope] = torch.autograd.grad(chain(x, 3), x, create_graph=True)
            results.append(torch.autograd.grad(slope.square().sum(), x))
    assert_equal(*results)


def test_the_peak_falls(route):
    x = torch.randn(MIB // 4, device=route.device, requires_grad=True)

    def step():
        with offload_activations(route.to, max_in_flight=2 * MIB):
            chain(x, 40).backward()

    assert swapping.allocated(lambda: chain(x, 40).backward(), route.device).peak >= 40 * MIB
    assert swapping.allocated(step, route.device).peak <= 8 * MIB


def test_one_copy_of_a_storage_and_none_of_a_weight(tmp_path, sent):
    layer, data = nn.Linear(256, 768), torch.randn(4096, 256)
    with offload_activations(tmp_path):
        query, key, value = layer(data[64:128].requires_grad_()).chunk(3, dim=1)
        (query @ key.t() @ value).sum().backward()
    assert sorted(sent) == [64 * 64 * 4, 64 * 256 * 4, 64 * 768 * 4]


@pytest.mark.parametrize("is_frozen", [False, True])
def test_autocasts_copies_of_weights_are_not_sent(tmp_path, sent, is_frozen):
    layer = nn.Linear(1024, 1024, bias=False).requires_grad_(not is_frozen)
    x, losses = torch.randn(4, 1024, requires_grad=True), []

    def forward(context):
        with context, torch.autocast("cpu"):
            losses.append(layer(x).square().sum())

    forward(contextlib.nullcontext())
    held = swapping.allocated(lambda: forward(offload_activations(tmp_path)), x.device).left
    assert not sent
    assert (held < MIB) == is_frozen
    assert_equal(*(torch.autograd.grad(loss, x) for loss in losses))


def test_what_the_backward_wants_next_is_already_on_its_way(tmp_path, monkeypatch):
    events, start, take = [], Arrival.__init__, Arrival.take
    monkeypatch.setattr(Arrival, "__init__", lambda *a: (events.append("fetch"), start(*a))[1])
    monkeypatch.setattr(Arrival, "take", lambda *a: (events.append("use"), take(*a))[1])
    with offload_activations(tmp_path, max_in_flight=2 * MIB):
        chain(torch.randn(MIB // 4, requires_grad=True), 6).backward()
    assert events == ["fetch"] * 2 + ["fetch", "use"] * 4 + ["use"] * 2


@pytest.mark.parametrize("size", [3, MIB])
def test_changing_a_saved_tensor_still_raises(route, size):
    x = torch.randn(size, device=route.device, requires_grad=True)
    with offload_activations(route.to):
        y = x.exp()
    y[:1].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("when", ["forward", "backward"])
def test_an_exception_leaks_nothing(tmp_path, error, when):
    def fail(*_):
        raise error

    layer, workers = nn.Linear(512, 512).requires_grad_(False), swapping.worker_count()
    layer.register_forward_hook(lambda *_: fail() if when == "forward" else None, prepend=True)

    def step():
        with pytest.raises(error), offload_activations(tmp_path), torch.autocast("cpu"):
            hidden = layer(torch.randn(512, 512, requires_grad=True).sin().sin())
            hidden.register_hook(fail)
            chain(hidden).backward()

    # The engine drops what it has queued when the next backward begins.
    assert swapping.allocated(lambda: (step(), gc.collect()), torch.device("cpu")).left < 99
    assert not swapping.swap_files(tmp_path)
    assert swapping.worker_count() == workers
    # The saved tensor lives only as long as its node.
    node = torch.ones(9999, requires_grad=True).exp().grad_fn
    assert node._raw_saved_result.unpack_hook is None


def test_a_thousand_steps_of_changing_shapes_stay_flat(tmp_path):
    context, choose, counts = offload_activations(tmp_path), random.Random(0), []
    for step in range(1000):
        with context:
            chain(torch.ones(choose.randrange(5000, 20000), requires_grad=True), 3).backward()
        if step in (99, 999):
            gc.collect()
            counts.append(len(gc.get_objects()))
    assert swapping.disk_bytes(tmp_path) <= 3 * 20480 * 4 + 8192
    assert counts[1] - counts[0] < 100


def test_a_lack_of_space_raises_in_the_forward(tmp_path):
    x = torch.randn(MIB, requires_grad=True)
    with swapping.file_size_limit(9 * MIB), pytest.raises(OSError, match="too large"):  # noqa: SIM117
        with offload_activations(tmp_path):
            chain(x)


def test_cpu_to_cpu_says_that_it_saves_nothing(tmp_path):
    x = torch.randn(9, requires_grad=True)
    with pytest.warns(UserWarning, match="saves nothing"), offload_activations("cpu"):
        chain(x).backward()
    with warnings.catch_warnings(), offload_activations(tmp_path):
        warnings.simplefilter("error")
        chain(x).backward()


@pytest.mark.parametrize("name", ["emulated-pinned", "emulated-file"])
def test_no_step_waits_for_the_whole_device(name, tmp_path):
    with swapping.use(name, tmp_path) as route:
        gc.collect()
        before = swapping.emulated().device_waits()
        for _ in range(3):
            with offload_activations(route.to):
                chain(torch.ones(MIB // 4, requires_grad=True), 3).backward()
        assert swapping.emulated().device_waits() == before


def test_checkpoint_passes_other_arguments_as_they_are(tmp_path):
    def note(x, shape, notes):
        notes.append(type(shape))
        return x.sin()

    notes = []
    checkpoint(note, torch.ones(2, requires_grad=True), torch.Size([2]), notes, to=tmp_path)
    assert notes == [torch.Size]


def test_checkpoint_keeps_nothing_on_the_device(route):
    def block(pair, *, scale):
        return nn.functional.dropout((pair[0] * pair[1] + scale).sin())

    def forward(run):
        torch.manual_seed(1)
        y = x
        for _ in range(24):
            y = run(block, (y, y.detach() + 1), scale=y * 0.5)
        return y.sum()

    def swapped(*args, **kwargs):
        return checkpoint(*args, to=route.to, **kwargs)

    x, losses = torch.rand(MIB // 4, device=route.device, requires_grad=True), []
    held = swapping.allocated(lambda: losses.append(forward(swapped)), route.device).left
    assert held <= 34 * MIB
    losses.append(forward(lambda fn, *args, **kwargs: fn(*args, **kwargs)))
    assert_equal(*(torch.autograd.grad(loss, x) for loss in losses))
