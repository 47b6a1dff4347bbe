"""Writes that no version counter shows give a plain run's result, or an error."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from scrimp import memory
from scrimp.autograd import checkpoint
from scrimp.memory._profile.ops import traits_of
from scrimp.memory._saved.checksum import Checksum
from tests.memory.savers import SAVERS, WIDTH, assert_as_plain, blocks, two_steps
from tests.support import cuda_stand_in
from tests.support.tensors import assert_equal

each_saver = pytest.mark.parametrize("saver", SAVERS)
REFUSALS = "modified by an inplace operation|got other results"


def _with_norm(block):
    block.norm = nn.BatchNorm1d(WIDTH)


def _with_wide_norm(block):
    block.norm = nn.BatchNorm1d(64 * WIDTH)


def _with_instance_norm(block):
    block.norm = nn.InstanceNorm1d(WIDTH, track_running_stats=True)


def _with_centre(shape):
    return lambda block: block.register_buffer("centre", torch.zeros(shape))


def _reads_statistics(block, x):
    y = block.linear(x).view(-1, block.norm.num_features)
    return (y - block.norm.running_mean + block.norm(y) * block.norm.running_var.sqrt()).view_as(x)


def _reads_instance_statistics(block, x):
    y = block.norm(block.linear(x).view(8, WIDTH, -1)).view_as(x)
    return y + block.norm.running_mean


def _makes_its_statistics(block, x):
    mean, variance = torch.rand(WIDTH), torch.rand(WIDTH)
    y = block.linear(x) + mean
    return F.batch_norm(y, mean, variance, training=True) + mean


def _moving_average(block, x):
    y = block.linear(x) - block.centre
    block.centre.data.lerp_(y.detach()[: len(block.centre)], 0.5)
    return y


def _rebinds_its_average(block, x):
    y = block.linear(x) - block.centre
    block.centre = (block.centre + y.detach().mean(0)) / 2
    return y


def _writes_after_saving(write):
    def act(block, x):
        y = block.linear(x)
        z = (y + 1).sin() + y.sin()
        write(y)
        return z

    return act


PROGRAMS = {
    "rrelu": (lambda block, x: F.rrelu(block.linear(x), training=True), None),
    "statistics": (_reads_statistics, _with_norm),
    "large statistics": (_reads_statistics, _with_wide_norm),
    "instance statistics": (_reads_instance_statistics, _with_instance_norm),
    "statistics that are activations": (_makes_its_statistics, None),
    "a small average through .data": (_moving_average, _with_centre((1, WIDTH))),
    "a large average through .data": (_moving_average, _with_centre((256, WIDTH))),
    "an average that is assigned": (_rebinds_its_average, _with_centre(WIDTH)),
    "spectral norm": (lambda b, x: b.linear(x), nn.utils.parametrizations.spectral_norm),
    ".data": (_writes_after_saving(lambda y: y.data.neg_().sub_(2)), None),
    "numpy": (_writes_after_saving(lambda y: y.detach().numpy().fill(2)), None),
    "dlpack": (_writes_after_saving(lambda y: torch.from_dlpack(y.detach()).fill_(2)), None),
}


@each_saver
@pytest.mark.parametrize("name", PROGRAMS)
def test_writes_during_the_forward(name, saver, tmp_path):
    assert_as_plain(saver, blocks(*PROGRAMS[name]), tmp_path, budget="80%")


@each_saver
def test_a_small_buffer_may_change_before_the_backward(saver, tmp_path):
    def change(model, _):
        for block in model:
            block.centre.data.add_(1)

    model = blocks(lambda block, x: block.linear(x) - block.centre, _with_centre(WIDTH))
    assert_as_plain(saver, model, tmp_path, change)


@each_saver
def test_a_saved_output_may_change_before_the_backward(saver, tmp_path):
    model = blocks(lambda block, x: block.linear(x)).append(nn.Tanh())

    def change(_, output):
        output.data.mul_(0.1).add_(0.8)

    assert_as_plain(saver, model, tmp_path, change)


@pytest.mark.parametrize("saver", ["fit", "checkpoint"])
@pytest.mark.parametrize("name", ["weight", "bias", "centre"])
def test_a_replay_refuses_one_element_that_has_changed(saver, name, tmp_path):
    def change(model, _):
        for block in model:
            getattr(block, name).data.view(-1)[3] += 1

    model = blocks(lambda block, x: block.linear(x) - block.centre, _with_centre((1024, WIDTH)))
    for block in model:
        block.act = lambda block, x: block.linear(x) - block.centre[:256]
    with pytest.raises(RuntimeError, match=REFUSALS):
        two_steps(saver, model, tmp_path, change, "40%")


def test_a_replay_refuses_an_activation_that_the_program_has_changed(tmp_path):
    def act(block, x):
        block.kept = block.linear(x)
        return block.kept + 1

    def change(model, _):
        for block in model:
            block.kept.data.zero_()

    with pytest.raises(RuntimeError, match="that the forward made has been modified"):
        two_steps("fit", blocks(act), tmp_path, change)


@pytest.mark.parametrize("saver", ["fit", "offload", "compress"])
def test_memory_that_numpy_fills_again_for_each_layer(saver, tmp_path):
    shared = np.zeros(WIDTH, dtype=np.float32)
    tensor = torch.from_numpy(shared)

    def act(block, x):
        shared[:] = torch.randn(WIDTH).tolist()
        return block.linear(x) + tensor

    assert_as_plain(saver, blocks(act), tmp_path)


@pytest.mark.parametrize(
    "block", [memory.offload_activations, lambda _: memory.compress_activations(8)]
)
def test_a_saved_array_is_read_when_the_backward_runs(block, tmp_path):
    array, layer = np.zeros((256, WIDTH), dtype=np.float32), nn.Linear(WIDTH, 1)
    with block(tmp_path):
        loss = layer(torch.from_numpy(array)).sum()
    array[:] = 1
    assert_equal(torch.autograd.grad(loss, layer.weight)[0], torch.full((1, WIDTH), 256.0))


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_an_op_whose_results_depend_on_requires_grad(tmp_path, monkeypatch):
    adjacency = (torch.rand(256, 256) < 0.1).float().to_sparse_csr()
    model = blocks(lambda block, x: torch.sparse.mm(adjacency, block.linear(x), "amax"))
    assert_as_plain("fit", model, tmp_path, budget="70%")
    # One that is not known to be such an op is refused before its backward reads the result.
    monkeypatch.setattr(
        traits_of(torch.ops.aten._sparse_mm_reduce_impl.default), "is_replayable", True
    )
    with pytest.raises(RuntimeError, match="got a smaller result"):
        two_steps("fit", model, tmp_path, budget="40%")


def test_checkpoint_reruns_from_the_same_state_and_changes_none(tmp_path):
    def run(call):
        torch.manual_seed(1)
        norm, generator = nn.BatchNorm1d(WIDTH), torch.Generator().manual_seed(2)
        mean, variance, x = torch.zeros(WIDTH), torch.ones(WIDTH), torch.randn(8, WIDTH)

        def function(mean, variance, generator):
            y = F.batch_norm(norm(x), mean, variance, training=True)
            return (y * torch.rand(WIDTH, generator=generator)).sin()

        loss = (call(function, mean, variance, generator) * call(norm.forward, x)).sum()
        norm.eval()
        for _ in range(2):
            loss.backward(retain_graph=True)
        assert not norm.training
        return norm.weight.grad, mean, variance, generator.get_state(), *norm.buffers()

    plain = run(lambda function, *args: function(*args))
    assert_equal(run(lambda *args: checkpoint(*args, to=tmp_path)), plain)


@pytest.mark.parametrize("is_gpu", [False, True])
@pytest.mark.parametrize("span", [range(3, 5), range(5, 3000), range(3, 50_001)])
def test_a_checksum_covers_its_span_and_no_more(span, is_gpu):
    data = torch.randint(255, (60_000,), dtype=torch.uint8)
    storage = data.untyped_storage()
    with cuda_stand_in.use() if is_gpu else torch.no_grad():
        checksum = Checksum(storage, span)
        data[[span.start - 1, span.stop]] += 1
        for position in (span.start, span[len(span) // 2], span.stop - 1):
            checksum.require_same(storage, ValueError)
            data[position] += 1
            with pytest.raises(ValueError):
                checksum.require_same(storage, ValueError)
            data[position] -= 1


def test_a_checksum_notices_rows_that_are_shuffled_and_a_sample_notices_a_whole_update():
    data = torch.randn(1024, 1024)
    storage, span = data.untyped_storage(), range(data.nbytes)
    for is_sampled, change in ((False, lambda: data.flip(0)), (True, lambda: data * 0.999)):
        checksum = Checksum(storage, span, is_sampled=is_sampled)
        checksum.require_same(storage, ValueError)
        data.copy_(change())
        with pytest.raises(ValueError):
            checksum.require_same(storage, ValueError)
