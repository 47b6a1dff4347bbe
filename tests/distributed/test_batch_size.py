"""The search for a batch size, and the learning rate that follows it."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import scrimp
from scrimp.distributed import AutoBatchSize, LinearScaling, compress, compress_fsdp
from tests.distributed.divided import whole_weights
from tests.distributed.helpers import sharded
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal


def test_the_rate_climbs_to_the_linear_rule_beside_any_scheduler():
    param, rates = torch.zeros((), requires_grad=True), []
    optimizer = torch.optim.SGD([param], lr=1.0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    scaling = LinearScaling(optimizer, 8, warmup_steps=4)
    for step, size in enumerate([8, 24, 24, 48, 48, 48, 48, 48, 16]):
        if step == 4:
            saved = scaling.state_dict()
            scaling.remove()
            scaling = LinearScaling(optimizer, 8, warmup_steps=4)
            scaling.load_state_dict(saved)
        scaling.resize(size)
        param.data, param.grad = torch.zeros(()), torch.tensor(-1.0)
        optimizer.step()
        assert optimizer.param_groups[0]["lr"] == 0.5**step
        schedule.step()
        rates.append(param.item() / 0.5**step)
    assert rates == [1, 1.5, 2, 3, 4, 5, 6, 6, 2]
    root = LinearScaling(optimizer, 8, warmup_steps=0, power=0.5)
    root.resize(72)
    assert root.factor == 3


def bowl(rate, **options):
    """Gradient descent on w², which diverges once the scaled rate passes 1."""
    model = nn.Linear(1, 1, bias=False)
    model.register_buffer("expanded", torch.ones(1).expand(3))
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)

    def backward(rows):
        loss = model.weight.square().sum()
        loss.backward()
        return loss

    return model, backward, AutoBatchSize(model, optimizer, 4, warmup_steps=0, **options)


def test_it_keeps_the_largest_size_that_does_no_harm():
    model, backward, auto = bowl(0.01, growth=2, most_growth=128)
    assert auto.search(backward, range(2048), evaluate=lambda: model.weight.abs() > 0.1) == 256
    assert [trial.size for trial in auto.trials] == [4, 8, 16, 32, 64, 128, 256, 512]

    # By default the losses along the way count. They are a geometric series.
    for margin, expected in ((0.0, 4), (0.1, 6), (0.5, 8)):
        _, backward, auto = bowl(0.1, margin=margin)
        assert auto.search(backward, range(48)) == expected
        for trial in auto.trials:
            losses = [(1 - 0.2 * trial.size / 4) ** (2 * i) for i in range(48 // trial.size)]
            assert trial.loss == pytest.approx(sum(losses) / len(losses))
            assert trial.steps == len(losses)

    _, backward, auto = bowl(1e-4, largest=21, multiple_of=4, most_growth=100)
    assert auto.search(backward, range(400)) == 20 == auto.search(backward, [])


def test_real_failures_count_as_too_large():
    _, backward, auto = bowl(1e-4)

    def greedy(rows):
        torch.empty(1 << 60 if len(rows) == 8 else 1, dtype=torch.uint8)
        return backward(rows)

    assert auto.search(greedy, range(48)) == 6
    assert auto.trials[-1].failure == "out of memory"
    _, backward, auto = bowl(1e30)
    with pytest.warns(RuntimeWarning, match="stays 4: even that trial was not finite"):
        assert auto.search(backward, range(48)) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"largest": 3}, "largest is 3"),
        ({"growth": 1}, "growth is 1"),
        ({"margin": -1}, "margin is -1"),
        ({"power": 2}, "power is 2"),
        ({"also_restore": [3]}, "cannot restore a int"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bowl(0.1, **options)


def test_bad_input_is_named():
    model, backward, auto = bowl(0.1)
    with pytest.raises(ValueError, match=r"has 15 rows.*up to 8 needs 16"):
        auto.search(backward, range(15))
    with pytest.raises(ValueError, match="left no gradients"):
        auto.search(lambda rows: 1.0, range(16))
    with pytest.raises(ValueError, match="no rank gave a loss"):
        auto.search(lambda rows: backward(rows) and None, range(16))
    assert model.weight == 1 and auto.size == 4
    with pytest.raises(ValueError, match="not the model's"):
        AutoBatchSize(model, torch.optim.SGD(nn.Linear(1, 1).parameters()), 4)
    with pytest.raises(ValueError, match="step_in_backward"):
        AutoBatchSize(model, scrimp.optim.SGD(model.parameters(), step_in_backward=True), 4)


DDP = {"ddp": {}, "unused": {"find_unused_parameters": True}, "static": {"static_graph": True}}


def build(kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Dropout(0.1), nn.Linear(64, 1))
    if isinstance(kind, dict):
        return model, sharded(model.parameters(), "AdamW", lr=1e-3, state_bits=8, **kind)
    if kind == "fsdp":
        compress_fsdp(fully_shard(model))
    else:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True, **DDP[kind])
        compress(model)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-3)


def interrupted_run(kind, searches):
    model, optimizer = build(kind)
    scaler, own = torch.amp.GradScaler("cpu", 4.0, growth_interval=2), torch.Generator()
    scaler = scaler if kind == {} else torch.amp.GradScaler("cpu", enabled=False)
    auto = AutoBatchSize(model, optimizer, 4, warmup_steps=1, also_restore=[scaler, own])
    torch.manual_seed(dist.get_rank())
    random.seed(0)

    def backward(x):
        noise = random.random() + torch.rand((), generator=own)
        loss = (model(x)[:, 0] - x[:, 0] + noise).square().mean()
        scaler.scale(loss).backward()
        return loss

    def update():
        scaler.step(optimizer)
        scaler.update()

    def evaluate():
        model.eval()(torch.ones(2, 8))
        return auto.size  # Larger is worse, so the run goes on at the same size.

    data = torch.randn(24, 8)
    for step in range(4):
        if searches and step in (0, 3):
            gradients = [(p, p.grad, p.grad.clone()) for p in model.parameters() if step]
            assert auto.search(backward, data, update=update, evaluate=evaluate) == 4
            assert [trial.steps for trial in auto.trials] == [6, 4, 3]
            for param, same, values in gradients:
                assert param.grad is same
                assert torch.equal(param.grad, values)
        optimizer.zero_grad()
        backward(torch.randn(4, 8))
        update()
    return whole_weights(model), list(model.buffers()), scaler.get_scale()


def with_and_without_a_search(device, kind):
    assert_equal(interrupted_run(kind, True), interrupted_run(kind, False))


@pytest.mark.parametrize(
    "kind", [{}, {"overlap": True}, {"double_buffer": True}, "ddp", "unused", "fsdp"], ids=str
)
def test_a_search_leaves_no_trace(kind):
    on_ranks(with_and_without_a_search, 2, kind)


def with_a_failing_rank(device, kind, fail):
    model, optimizer = build(kind)
    auto = AutoBatchSize(model, optimizer, 4, warmup_steps=1, most_growth=3, margin=10)
    calls = []

    def backward(x):
        calls.append(len(x))
        loss = model(x).square().mean()
        if dist.get_rank() == 1 and calls.count(8) == 2:
            loss = fail(loss)
        loss.backward()
        return loss

    auto.search(backward, torch.randn(24, 8))
    optimizer.zero_grad()
    model(torch.randn(6, 8)).sum().backward()
    optimizer.step()
    return auto.size, [(trial.size, trial.loss, trial.failure) for trial in auto.trials]


def run_out_of_memory(loss):
    raise torch.OutOfMemoryError


def spoil_the_gradient(loss):
    loss.register_hook(lambda gradient: gradient * torch.nan)
    return loss


def spoil_the_loss(loss):
    return loss * torch.nan


@pytest.mark.parametrize("kind", [{"overlap": True}, {"double_buffer": True}, "ddp"], ids=str)
@pytest.mark.parametrize(
    ("fail", "failure"),
    [
        (run_out_of_memory, "out of memory"),
        (spoil_the_loss, "not finite"),
        (spoil_the_gradient, "not finite"),
    ],
)
def test_the_ranks_agree_when_one_fails(kind, fail, failure):
    (size, trials), second = on_ranks(with_a_failing_rank, 2, kind, fail)
    assert size == 6 and trials[-1] == (8, torch.inf, failure)
    assert second == (size, trials)


def with_errors(device):
    with pytest.raises(ValueError, match="static_graph=True"):
        with_a_failing_rank(device, "static", None)
    with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
        with_a_failing_rank(device, {}, lambda loss: 1 / 0)


def test_other_errors_reach_every_rank():
    on_ranks(with_errors, 2)


def under_ddp(device):
    model = DistributedDataParallel(nn.Linear(1, 1, bias=False))
    nn.init.zeros_(model.module.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    auto = AutoBatchSize(model, optimizer, 1, warmup_steps=0, power=0)
    pull = lambda x: model(x).mean().backward()  # noqa: E731
    data, weight = torch.full((4, 1), 1.0 + dist.get_rank()), model.module.weight
    auto.search(pull, data, evaluate=lambda: weight.square())
    assert_close([trial.loss for trial in auto.trials], [6.0**2, 3.0**2])
    with pytest.raises(ValueError, match="rank 0 has 8 rows, and rank 1 has 9 rows"):
        auto.search(pull, torch.ones(8 + dist.get_rank(), 1))
    with pytest.raises(ValueError, match="pass the wrapper"):
        AutoBatchSize(model.module, optimizer, 1, warmup_steps=0).search(pull, data)


def test_a_trial_under_ddp_trains_on_the_mean_gradient():
    on_ranks(under_ddp, 2)
