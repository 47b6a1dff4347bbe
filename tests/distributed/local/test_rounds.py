"""Rounds among fixed ranks."""

import datetime
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import scrimp
from scrimp.codecs import Exact, OneBit
from scrimp.distributed import LocalSteps
from tests.distributed.helpers import Net
from tests.distributed.local.helpers import (
    assert_all_equal,
    loss_of,
    network,
    simulate,
    start,
    train,
    weights,
)
from tests.support.own_codec import Halves
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal


def exact_rounds(_, everies, lr, momentum):
    every = everies[dist.get_rank()]
    options = {"codec": Exact(), "outer_lr": lr, "outer_momentum": momentum}
    model, optimizer = start(every, seed=dist.get_rank(), **options)
    train(model, optimizer, range(3 * every))
    assert optimizer.rounds == 3
    return weights(model)


@pytest.mark.parametrize(
    ("everies", "lr", "momentum"), [([4, 4], 1, 0), ([3, 3, 3], 0.7, 0.8), ([2, 6, 3], 1.0, 0.5)]
)
def test_exact_deltas_give_diloco_weighted_by_work(everies, lr, momentum):
    found = on_ranks(exact_rounds, len(everies), everies, lr, momentum)
    assert_all_equal(found)
    assert_close(found[0], simulate(everies, 3, lr, momentum), rtol=0, atol=2e-5)


def late_rounds(_):
    model, optimizer = start(4, codec=Exact(), overlap=True, fragments=2, outer_momentum=0)
    first, fragments = optimizer._rounds.turn, optimizer._rounds.fragments
    train(model, optimizer, range(9))
    return weights(model), [fragments[first].numbers, fragments[1 - first].numbers]


def test_a_late_fragment_keeps_the_steps_since_it_was_sent():
    found = on_ranks(late_rounds, 2)
    models, sent, fragments = [network(), network()], None, found[0][1]
    optimizers = [torch.optim.AdamW(model.parameters(), lr=0.01) for model in models]
    for step in range(9):
        for rank in range(2):
            train(models[rank], optimizers[rank], [step], rank)
        if step % 2:
            for number in fragments[(step // 2 - 1) % 2] if sent else ():
                mean = (sent[0][number] + sent[1][number]) / 2
                for model, own in zip(models, sent, strict=True):
                    list(model.parameters())[number].data += mean - own[number]
            sent = list(map(weights, models))
    assert_close([each for each, _ in found], list(map(weights, models)), rtol=0, atol=2e-5)


def learn(_, options, dtype, folder):
    options = options | ({"offload": folder} if "offload" in options else {})
    model = network(dist.get_rank()).to(dtype)
    optimizer = LocalSteps(scrimp.optim.AdamW(model.parameters(), lr=0.01), 6, **options)
    losses = train(model, optimizer, range(170))
    optimizer.flush()
    assert sum(losses[-10:]) < 0.4 * sum(losses[:10]), losses
    return weights(model), optimizer.stats()


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"overlap": True}, torch.float32),
        ({"overlap": True, "fragments": 3}, torch.bfloat16),
        ({"codec": OneBit(), "outer_momentum": 0}, torch.bfloat16),
        ({"codec": Halves()}, torch.float32),
        (
            {"anchor_dtype": torch.bfloat16, "residual_dtype": torch.bfloat16, "state_bits": 4},
            torch.float32,
        ),
    ],
    ids=str,
)
def test_it_learns_and_a_flush_leaves_the_same_bits(options, dtype, tmp_path):
    assert_all_equal([found for found, _ in on_ranks(learn, 3, options, dtype, tmp_path)])


@pytest.mark.parametrize("overlap", [False, True])
def test_offloading_changes_no_bit(overlap, tmp_path):
    options = {"overlap": overlap, "state_bits": 8}
    runs = [
        on_ranks(learn, 2, options | more, torch.float32, tmp_path) for more in ({}, {"offload": 1})
    ]
    assert_equal(runs[0][1][0], runs[1][1][0])


def count_bytes(_):
    model = nn.Linear(1024, 1024)
    optimizer = LocalSteps(torch.optim.SGD(model.parameters(), lr=0.1), 16)
    before = optimizer.stats()["bytes_sent"]
    for step in range(32):
        model(torch.randn(1024)).sum().backward()
        optimizer.step()
        assert (optimizer.stats()["bytes_sent"] > before) == (step >= 15)
    return optimizer.stats()["bytes_sent"] - before, optimizer.stats()["state_bytes"]


def test_traffic_and_state():
    (sent, state), _ = on_ranks(count_bytes, 2)
    # Each of two ranks sends half of the packets up, and half down.
    assert 0.07 < 8 * sent / 32 / (1025 * 1024) < 0.072
    assert state == pytest.approx(14 * 1025 * 1024, rel=1e-3)


def uneven_ends(_, overlap):
    model, optimizer = start(overlap=overlap)
    train(model, optimizer, range([0, 5, 14][dist.get_rank()]))
    optimizer.flush()
    found, sent = weights(model), optimizer.stats()["bytes_sent"]
    optimizer.flush()
    assert_equal(weights(model), found)
    assert optimizer.stats()["bytes_sent"] - sent < 100
    return found


@pytest.mark.parametrize("overlap", [False, True])
def test_a_rank_that_ends_early_stays_for_the_others(overlap):
    found = on_ranks(uneven_ends, 3, overlap)
    assert_all_equal(found)
    assert not torch.equal(found[0][0], weights(network())[0])


def poisoned(_, kind, overlap):
    model = network()
    optimizer = LocalSteps(kind(model.parameters(), lr=0.01), 4, codec=Exact(), overlap=overlap)
    train(model, optimizer, range(2))
    if dist.get_rank() == 1:
        for param in model.parameters():
            param.grad.fill_(torch.nan)
        optimizer.inner.step()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(model, optimizer, range(2, 4))
        first = weights(model)
        train(model, optimizer, range(4, 12))
        optimizer.flush()
    assert ["inf or NaN" in str(w.message) for w in caught] == [True] * dist.get_rank()
    assert optimizer.stats()["resets"] == dist.get_rank()
    return first, weights(model)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("kind", [scrimp.optim.AdamW, torch.optim.Adagrad])
def test_a_nan_stays_on_its_rank_which_starts_again(kind, overlap):
    found = on_ranks(poisoned, 2, kind, overlap)
    assert_all_equal([last for _, last in found])
    if not overlap:
        assert_close(found[0][0], simulate([4], 1, inner=kind), rtol=0, atol=2e-5)


def scaled(_, kind):
    """One rank overflows in one step, which is then a step with no movement."""
    found = []
    for has_scaler in (False, True):
        model, scaler = network(), torch.amp.GradScaler("cpu", 1024.0, enabled=has_scaler)
        optimizer = LocalSteps(kind(model.parameters(), lr=0.01), 3)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        for step in range(6):
            optimizer.zero_grad()
            if step != 1 or dist.get_rank() or has_scaler:
                factor = torch.inf if step == 1 and not dist.get_rank() else 1
                scaler.scale(loss_of(model, step, dist.get_rank()) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
        assert optimizer.inner.param_groups[0]["lr"] == 0.01 / 8 and optimizer.rounds == 2
        found.append(weights(model))
    assert_equal(*found)


@pytest.mark.parametrize("kind", [scrimp.optim.AdamW, torch.optim.AdamW])
def test_a_scaler_and_a_scheduler(kind):
    on_ranks(scaled, 2, kind)


def odd_model(_):
    model = Net()
    model.mark += dist.get_rank()
    extra = nn.Parameter(torch.randn(5, dtype=torch.complex64) + dist.get_rank())
    optimizer = LocalSteps(torch.optim.AdamW(model.parameters()), 2, overlap=True)
    frozen = model.last.bias.clone()
    for step in range(9):
        if step == 3:
            assert_equal(model.last.bias, frozen)
            model.last.bias.requires_grad_()
        if step == 6:
            optimizer.add_param_group({"params": [extra]})
        optimizer.zero_grad()
        (model(step, uses_optional=dist.get_rank() == 0) + extra.abs().sum()).backward()
        optimizer.step()
    optimizer.load_state_dict(optimizer.full_state_dict())
    assert model.mark == dist.get_rank() and model.last.bias != frozen
    return [*weights(model), extra.detach()]


def test_tied_frozen_unused_and_added_parameters_and_buffers():
    assert_all_equal(on_ranks(odd_model, 2))


def loaded_late(_):
    model, optimizer = start(codec=Exact(), seed=5)
    model.load_state_dict(network().state_dict())
    train(model, optimizer, range(4))
    assert_close(weights(model), simulate([4, 4], 1), rtol=0, atol=2e-5)
    model, optimizer = start(outer_momentum=0, codec=Exact())
    train(model, optimizer, range(3))
    optimizer.flush()
    model.load_state_dict(network(7).state_dict())
    anchors = optimizer.state_dict()["local_steps"]["shared"]["params"]
    assert_equal(anchors[0]["anchor"], weights(network(7))[0].flatten())
    model, optimizer = start()
    model.load_state_dict(network(dist.get_rank()).state_dict())
    with pytest.raises(ValueError, match=r"the ranks differ.*anchor sums to"):
        train(model, optimizer, range(4))


def test_weights_that_are_loaded_outside_a_round():
    on_ranks(loaded_late, 2)


def stalled(_, overlap):
    group = dist.new_group(timeout=datetime.timedelta(seconds=1))
    dist.barrier()
    model, optimizer = start(2, process_group=group, overlap=overlap)
    if dist.get_rank() == 0:
        began = time.monotonic()
        with pytest.raises(ConnectionError, match="died, has stalled"):
            train(model, optimizer, range(2))
        assert time.monotonic() - began < 10
        anchors = optimizer.state_dict()["local_steps"]["shared"]["params"]
        assert_equal(anchors[0]["anchor"], weights(network())[0].flatten())
    dist.barrier()


@pytest.mark.parametrize("overlap", [False, True])
def test_a_lost_rank_is_an_error_within_the_timeout(overlap):
    on_ranks(stalled, 2, overlap, fresh=True)


def refusals(_):
    for options, message in [
        ({"every": 0}, "every is 0"),
        ({"every": 2.5}, "every is 2.5"),
        ({"outer_lr": float("nan")}, "outer_lr is nan"),
        ({"outer_momentum": 1}, "outer_momentum is 1"),
        ({"state_bits": 3}, "state_bits is 3"),
        ({"anchor_dtype": torch.float16}, "anchor_dtype"),
        ({"fragments": 2}, "add that"),
        ({"fragments": 9, "overlap": True}, "6 parameters"),
        ({"step_weight": 0}, "step_weight is 0"),
        ({"codec": "onebit"}, "pass an instance"),
        ({"manager": "here"}, "manager is a str"),
        ({"outer_lr": 1 + dist.get_rank()}, "rank 0 has outer_lr=1.0"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            start(**options)
    with pytest.raises(TypeError, match="pass the optimizer"):
        LocalSteps(network().parameters())
    with pytest.raises(TypeError, match="float64"):
        LocalSteps(torch.optim.SGD(network().double().parameters()))
    with pytest.warns(UserWarning, match="second beta is 0.95"):
        LocalSteps(scrimp.optim.Muon(scrimp.optim.muon_groups(network())))
    wrapper = nn.parallel.DistributedDataParallel(network())
    with pytest.warns(UserWarning, match="save nothing"):
        optimizer = LocalSteps(torch.optim.SGD(wrapper.parameters()))
    optimizer.inner.add_param_group({"params": [torch.ones(1)]})
    with pytest.raises(RuntimeError, match="through the LocalSteps"):
        optimizer.step()


def test_refusals_and_warnings():
    on_ranks(refusals, 2)


def stepped_bare(_):
    model, optimizer = start()
    with pytest.warns(UserWarning, match="stepped by itself"):
        train(model, optimizer.inner, range(1))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train(model, optimizer, range(4))


def test_a_loop_that_still_steps_the_inner_optimizer_is_warned():
    on_ranks(stepped_bare, 1)
