"""The forecast's arithmetic, and what it counts. `python -m bench forecast` checks its times."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from scrimp.codecs import OneBit
from scrimp.distributed import Advice, Forecast, LinkSpeed, StepCosts, will_it_pay
from tests.distributed.helpers import sharded, weights_of
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal

KERNELS = {"encode": 0.02, "decode": 0.01, "update": 0.08, "apply": 0.01, "per_rank": 0.0}
KNOWN = Forecast(
    measured_ranks=2,
    batch_size=4096,
    seconds_per_row=1e-3,
    seconds_per_batch=0.1,
    link=LinkSpeed(1e8, latency=1e-3, overlap=0.0),
    exact=StepCosts(**KERNELS, packet_bytes=8e8, buckets=4),
    compressed=StepCosts(**KERNELS, packet_bytes=2.4e7, buckets=4),
)


def test_a_step_under_local_steps():
    far = dataclasses.replace(KNOWN, link=LinkSpeed(6e6, latency=0.2))
    parts = dataclasses.astuple(far.predict_local(4, 10))
    assert parts == pytest.approx((1.124, 0.094, 0.001, 0.3, 0.06, 0))
    assert far.predict_local(4, 10, overlap=True).seconds == pytest.approx(1.218)


@pytest.mark.parametrize(
    ("link", "text"),
    [
        (LinkSpeed(1e10), "exact traffic"),
        (LinkSpeed(2e8), "ShardedOptimizer, at one bit a step"),
        (LinkSpeed(2e8, latency=0.1), "LocalSteps(optimizer, every=16)"),
        (LinkSpeed(6e6, latency=0.2), "LocalSteps(optimizer, every=16, overlap=True)"),
        (LinkSpeed(3e5, latency=0.2), "LocalSteps(optimizer, every=60, overlap=True)"),
    ],
)
def test_the_advice_follows_the_link(link, text):
    forecast = dataclasses.replace(KNOWN, link=link, measured_ranks=4)
    advice = forecast.recommend(4)
    assert (
        isinstance(advice, Advice)
        and advice.seconds <= forecast.predict(4, compressed=False).seconds
    )
    assert str(advice) == text and f"Recommended: {text}," in str(forecast)


def test_the_parts_of_a_step():
    assert dataclasses.astuple(KNOWN.predict(4)) == pytest.approx(
        (1.124, 0.06, 0.01, 0.18, 0.03, 0)
    )
    assert KNOWN.predict(4, compressed=False, rows=100).seconds == pytest.approx(6.29)
    assert KNOWN.predict(1).seconds == pytest.approx(4.316)
    assert [KNOWN.predict(k).limit for k in (4, 1024)] == ["compute", "latency"]
    free = dataclasses.replace(KNOWN, link=LinkSpeed(1e8, latency=0.0))
    assert free.predict(4).hidden == pytest.approx(0.045)
    assert free.predict(4, double_buffer=True).seconds == pytest.approx(1.184)
    uneven = dataclasses.replace(KNOWN, link=LinkSpeed(1e8, packet_bytes_per_second=2e8))
    assert [uneven.predict(4, compressed=c).bandwidth for c in (False, True)] == [6, 0.09]
    with pytest.raises(ValueError, match="ranks is 0"):
        KNOWN.predict(0)
    with pytest.raises(ValueError, match="speed must be above 0"):
        LinkSpeed(0)


def test_the_papers_node_count_and_the_verdict():
    assert KNOWN.best_ranks == pytest.approx((2.048 + 0.08) / (0.24 - 0.04))
    text = str(KNOWN)
    assert "pays on 2 ranks: 2.65x" in text and "node count: 11." in text
    assert "bytes from 25 ranks" in text and "rows from 4" in text
    assert text.splitlines()[7].split() == ["4", "7,214", "1,394", "5.18x", "1,394", "compute"]
    fast = dataclasses.replace(KNOWN, link=LinkSpeed(1e11))
    assert fast.best_ranks is None and "does not pay" in str(fast)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 512), nn.BatchNorm1d(512), nn.Dropout(), nn.Linear(512, 8))


def test_one_process_can_suppose_a_link():
    model, x = network(), torch.randn(16, 256)

    def backward(rows):
        model(rows).sum().backward()

    forecast = will_it_pay(model, backward, x, torch.optim.Adam, link=LinkSpeed(1e3), repeats=1)
    assert forecast.speedup(8) == pytest.approx(27, rel=0.1)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (16, {}, "one rank has no link"),
        (16, {"link": 1e3}, "pass a LinkSpeed"),
        (16, {"link": LinkSpeed(1), "overlap": True}, "does not take overlap"),
        (0, {"link": LinkSpeed(1)}, "rows is 0"),
    ],
)
def test_bad_input_is_named(rows, options, message):
    model = network()
    with pytest.raises((TypeError, ValueError), match=message):
        will_it_pay(model, lambda x: model(x).sum().backward(), torch.randn(rows, 256), **options)


def test_a_forward_alone_is_refused():
    model = network()
    with pytest.raises((TypeError, ValueError), match="left no gradients"):
        will_it_pay(model, model, torch.randn(16, 256), link=LinkSpeed(1))


def measured(device):
    model, x = DistributedDataParallel(network()), torch.randn(16, 256)

    def backward(rows):
        model(rows).square().sum().backward()

    def everything():
        return weights_of(model), [b.clone() for b in model.buffers()], torch.get_rng_state()

    before, options = everything(), {"codec": OneBit(), "bucket_size": 1 << 16}
    forecast = will_it_pay(model, backward, x, repeats=1, **options)
    assert_equal(everything(), before)
    assert all(param.grad is None for param in model.parameters())
    with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
        will_it_pay(model, lambda rows: 1 / dist.get_rank(), x)

    # The bytes that it expects are those that a real step sends.
    optimizer = sharded(model.parameters(), "AdamW", **options)
    optimizer.attach(model)
    backward(x)
    sent = optimizer.stats()["bytes_sent"]
    optimizer.step()
    expected = forecast.predict(2).bandwidth * forecast.link.speed(compressed=True)
    assert optimizer.stats()["bytes_sent"] - sent == pytest.approx(expected, rel=0.01)
    assert (forecast.batch_size, forecast.compressed.buckets) == (32, 3)
    return str(forecast)


def test_the_ranks_get_one_forecast_and_keep_their_model():
    first, second = on_ranks(measured, 2)
    assert first == second
