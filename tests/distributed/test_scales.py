"""The default codec does not care how the rows and columns of a gradient are scaled."""

import copy
import json

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

import scrimp
from bench.models import Transformer
from scrimp.codecs import Exact, Rotated
from scrimp.distributed import ShardedOptimizer, compress, compress_fsdp
from tests.fixtures.make_exchanges_v1 import whole
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal
from tests.support.threads import on_threads

WAYS = ["sharded", "overlap", "double_buffer", "compress", "fsdp", "fsdp by columns"]


class Given(nn.Module):
    """Its gradients are its arguments."""

    def __init__(self, tensors):
        super().__init__()
        self.weights = nn.ParameterList(map(torch.zeros_like, tensors))

    def forward(self, gradients):
        return sum((w * g).sum() for w, g in zip(self.weights, gradients, strict=True))


class Run:
    """Under `ShardedOptimizer` the rule is Adam, and otherwise no rule follows the exchange."""

    def __init__(self, way, like, **options):
        self.model = self.caller = Given(like)
        if way == "compress":
            self.caller = DistributedDataParallel(self.model)
            self.exchange = compress(self.caller, bucket_size=4096, **options)
        elif way.startswith("fsdp"):
            mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
            by = Shard(1) if way != "fsdp" else None
            fully_shard(
                self.model, mesh=mesh, shard_placement_fn=lambda p: by if p.dim() > 1 else None
            )
            self.exchange = compress_fsdp(self.model, **options)
        else:
            options |= {} if way == "sharded" else {way: True}
            self.exchange = ShardedOptimizer(
                self.model.parameters(), scrimp.optim.Adam, lr=1.0, bucket_size=4096, **options
            )

    def step(self, gradients):
        """The new weights, or else the estimates of the mean gradients."""
        self.model.zero_grad()
        self.caller(gradients).backward()
        if not isinstance(self.exchange, ShardedOptimizer):
            return [whole(param.grad) for param in self.model.parameters()]
        self.exchange.step()
        self.exchange.flush()
        return list(map(whole, self.model.parameters()))

    def squares(self, first):
        """What `first`, the result of a first step, says that the gradients' squares were."""
        if not isinstance(self.exchange, ShardedOptimizer):
            return [estimate.square() for estimate in first]
        return [s["exp_avg_sq"] * 1000 for s in self.exchange.full_state_dict()["state"].values()]


def scales():
    """A matrix, a convolution in each layout and a vector, with loud inputs and loud outputs."""

    def loud(count):
        return torch.where(torch.arange(count) % 7 == 1, 300.0, 1.0)

    convolution = (loud(24)[:, None] * loud(8))[..., None, None].repeat(1, 1, 3, 3)
    channels_last = convolution.contiguous(memory_format=torch.channels_last)
    return [loud(40)[:, None] * loud(100), convolution, channels_last, loud(50)]


def noise(step, sizes):
    generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
    return [size * torch.randn(size.shape, generator=generator) for size in sizes]


def check_the_first_step(_, way):
    # FSDP takes only contiguous parameters.
    sizes = [s for s in scales() if s.is_contiguous() or not way.startswith("fsdp")]

    def loudness_of_quiet_elements(**options):
        run = Run(way, sizes, **options)
        squares = run.squares(run.step(noise(0, sizes)))
        return [each[size == 1].mean().item() for each, size in zip(squares, sizes, strict=True)]

    # The mean of two ranks' noise has a mean square of a half.
    assert all(0.3 < loudness < 3 for loudness in loudness_of_quiet_elements())
    assert all(loudness > 100 for loudness in loudness_of_quiet_elements(codec=Rotated()))


@pytest.mark.parametrize("way", WAYS)
def test_quiet_elements_are_not_drowned_even_in_the_first_step(way):
    on_ranks(check_the_first_step, 2, way)


def check_silent_and_waking_rows(_, way, width):
    is_awake = (torch.arange(64) % 3 == 0)[:, None].expand(64, width).clone()
    run, newcomer = Run(way, [is_awake.float()]), 16
    for step in range(45):
        # This is between two agreements.
        is_awake[newcomer] = step >= 40
        gradient = noise(step, [is_awake.float()])[0]
        gradient[newcomer] = 1000 * is_awake[newcomer]
        [result] = run.step([gradient])
        assert not result[~is_awake].any()
        if step == 40 and isinstance(run.exchange, ShardedOptimizer):
            assert result[newcomer].mean() < -0.1
            squares = run.exchange.full_state_dict()["state"][0]["exp_avg_sq"]
            assert squares[[newcomer - 1, newcomer + 2]].mean() < 0.1
        elif step == 40:
            assert 300 < result[newcomer].mean() < 2000
            assert result[[newcomer - 1, newcomer + 2]].square().mean() < 10


@pytest.mark.parametrize(("way", "width"), [("sharded", 4), *((way, 100) for way in WAYS[:5])])
def test_rows_of_zeros_never_move_and_one_that_wakes_moves_at_once(way, width):
    on_ranks(check_silent_and_waking_rows, 2, way, width)


def check_resuming(_, way):
    sizes = scales()[:2]
    first, second = Run(way, sizes), Run(way, sizes)
    for step in range(9):
        first.step(noise(step, sizes))
    second.model.load_state_dict(first.model.state_dict())
    second.exchange.load_state_dict(copy.deepcopy(first.exchange.state_dict()))
    for step in range(9, 14):
        assert_equal(second.step(noise(step, sizes)), first.step(noise(step, sizes)))


@pytest.mark.parametrize("way", WAYS)
def test_a_part_that_was_saved_between_agreements_resumes_to_the_same_bits(way):
    on_ranks(check_resuming, 2, way)


def trained(_, codec):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
    gains = torch.ones(16).index_fill(0, torch.tensor(0), 100)
    truth = torch.randn(16) / gains
    optimizer = ShardedOptimizer(model.parameters(), scrimp.optim.Adam, **codec)
    torch.manual_seed(1 + dist.get_rank())

    def loss(rows):
        x = torch.randn(rows, 16) * gains
        return (model(x)[:, 0] - x @ truth).square().mean()

    for step in range(800):
        optimizer.param_groups[0]["lr"] = 3e-3 * (1 - step / 800)
        optimizer.zero_grad()
        loss(64).backward()
        optimizer.step()
    return loss(4096).item()


def test_training_with_one_loud_input_ends_near_exact_training():
    exact, default = (on_ranks(trained, 2, codec)[0] for codec in ({"codec": Exact()}, {}))
    assert default < 1.5 * exact


def stepped(comm, steps, gradient=lambda step: torch.ones(8, 64), **options):
    param = torch.zeros(8, 64, requires_grad=True)
    optimizer = ShardedOptimizer([param], scrimp.optim.SGD, lr=1, process_group=comm, **options)
    for step in range(steps):
        param.grad = gradient(step)
        optimizer.step()
    return optimizer


def test_the_small_transformer_sends_26_times_fewer_bytes_with_its_scales():
    def bytes_in_an_interval(comm, codec):
        params, sent = list(Transformer().parameters()), []
        optimizer = ShardedOptimizer(params, scrimp.optim.SGD, process_group=comm, **codec)
        for param in params:
            param.grad = torch.ones_like(param)
        for _ in range(57):
            optimizer.step()
            sent.append(optimizer.stats()["bytes_sent"])
        return sent[-1] - sent[-33]

    exact, default = (on_threads(bytes_in_an_interval, 4, c) for c in ({"codec": Exact()}, {}))
    assert 26 * max(default) < min(exact)


def column_scales(optimizer):
    return optimizer._exchange.table.columns.tables[0][:64]


@pytest.mark.parametrize(
    ("is_loud", "expected"),
    [
        (lambda step: step > 30, [1, 8, 64]),
        (lambda step: step == 32, [1, 8, 8 / 2**0.5]),
        (lambda step: step < 30, [256, 8, 8 / 2**0.5]),
    ],
)
def test_scales_follow_a_change_and_are_never_left_far_too_high(is_loud, expected):
    def gradient(step):
        return torch.ones(8, 64).index_fill(1, torch.tensor(3), 256 if is_loud(step) else 1)

    def ratio(comm, steps):
        found = column_scales(stepped(comm, steps, gradient))
        return (found[3] / found[0]).item()

    ratios = [on_threads(ratio, 1, steps)[0] for steps in (32, 33, 65)]
    assert ratios == pytest.approx(expected, rel=0.2)


def fit_with_one_spike(comm):
    generator = torch.Generator().manual_seed(0)
    truth, param = torch.randn(16, 64, generator=generator), torch.zeros(16, 64, requires_grad=True)
    options = {"lr": 2.0, "max_grad_norm": 1.0, "process_group": comm}
    optimizer = ShardedOptimizer([param], scrimp.optim.SGD, **options)
    for step in range(150):
        x = torch.randn(64, 64, generator=generator)
        x[0, 3] = 300 if step == 32 else x[0, 3]
        optimizer.zero_grad()
        (x @ (param - truth).T).square().mean().backward()
        optimizer.step()
    return (param - truth).square().mean().item()


def test_a_spike_in_the_step_of_an_agreement_does_not_stop_the_training():
    # The error starts at 1. A scale that followed the spike all the way would leave it at 2.
    assert on_threads(fit_with_one_spike, 1)[0] < 1e-4


def uneven_backwards(_, **options):
    first, second = (torch.zeros(8, 64, requires_grad=True) for _ in range(2))
    optimizer = ShardedOptimizer([first, second], scrimp.optim.SGD, lr=0.1, **options)
    for step in range(2):
        optimizer.zero_grad()
        used = first + second if dist.get_rank() == 0 or step == 0 else first
        (loss := (used * noise(step, [torch.ones(8, 64)])[0]).sum()).backward()
        dist.all_reduce(loss.detach())
        optimizer.step()
    return first, second


def check_uneven_backwards(device):
    early = uneven_backwards(device, overlap=True, free_gradients=True)
    assert_equal(early, uneven_backwards(device))


def test_a_backward_does_not_wait_for_a_rank_that_is_in_another_collective():
    on_ranks(check_uneven_backwards, 2)


def test_a_long_complex_vector_costs_one_bit():
    def ratio(comm):
        param = torch.zeros(20_480, dtype=torch.cfloat, requires_grad=True)
        optimizer = ShardedOptimizer([param], scrimp.optim.SGD, process_group=comm)
        param.grad = torch.ones_like(param)
        optimizer.step()
        return optimizer.stats()["compression_ratio"]

    assert on_threads(ratio, 1) == pytest.approx([32 / 1.125])


def test_scales_start_after_the_warm_up_and_after_a_first_step_that_overflowed():
    def gradient(step):
        loud = torch.ones(8, 64).index_fill(1, torch.tensor(3), 1e4)
        return loud * (torch.inf if step == 2 else 1)

    def run(comm):
        with pytest.warns(RuntimeWarning, match="skipped a step"):
            found = column_scales(stepped(comm, 4, gradient, warmup_steps=2))
        return (found[3] / found[0]).item()

    assert on_threads(run, 1) == pytest.approx([1e4], rel=0.2)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_matrix_that_is_first_used_late_gets_its_scales_in_the_next_step(overlap):
    loud = torch.ones(8, 64).index_fill(1, torch.tensor(3), 1e4)

    def run(comm):
        late, other = (torch.zeros(8, 64, requires_grad=True) for _ in range(2))
        options = {"lr": 1, "overlap": overlap, "process_group": comm}
        optimizer = ShardedOptimizer([late, other], scrimp.optim.SGD, **options)
        for step in range(42):
            optimizer.zero_grad()
            (other + late * loud if step >= 40 else other).sum().backward()
            optimizer.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        found = column_scales(optimizer)
        return (found[3] / found[0]).item()

    assert on_threads(run, 1) == pytest.approx([1e4], rel=0.2)


@pytest.mark.parametrize("damage", [[0, "8080"], [0, "01" * 64], ["0", "80" * 64], 3])
def test_damaged_scales_are_refused_and_change_nothing(damage):
    def run(comm):
        optimizer = stepped(comm, 2)
        saved, before = copy.deepcopy(optimizer.state_dict()), column_scales(optimizer)
        record = json.loads(saved["param_groups"][0]["exchange"])
        saved["param_groups"][0]["exchange"] = json.dumps(record | {"column_scales": {0: damage}})
        with pytest.raises(ValueError, match="damaged"):
            optimizer.load_state_dict(saved)
        assert column_scales(optimizer).data_ptr() == before.data_ptr()

    on_threads(run, 1)


def test_ranks_that_loaded_different_forms_of_one_checkpoint_all_raise():
    def run(comm):
        optimizer = stepped(comm, 5)
        forms = optimizer.state_dict(), optimizer.full_state_dict()
        optimizer.load_state_dict(copy.deepcopy(forms[comm.rank]))
        with pytest.raises(ValueError, match=r"scales for 1 matrices.* for 0 matrices"):
            optimizer.step()

    on_threads(run, 2)
