"""Double buffering, against a single process that applies each update one step late."""

import copy
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from scrimp.codecs import Exact
from scrimp.distributed import merge_state_dicts
from scrimp.distributed._comm.mesh import ProcessGroupCommunicator
from tests.distributed.helpers import Net, gradients, new_params, sharded, train, weights_of
from tests.support import backends
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal, assert_same_tree

RULES = [
    ("AdamW", torch.optim.AdamW, {"weight_decay": 0.3}),
    ("SGD", torch.optim.SGD, {"weight_decay": 0.3, "momentum": 0.9}),
    (torch.optim.NAdam, torch.optim.NAdam, {"weight_decay": 0.3}),
]


def loss_of(params, step, rank):
    """Its gradient depends on the weights, so an update at the wrong time shows."""
    targets = gradients(step, rank)
    return sum((p - t.to(p)).square().sum() for p, t in zip(params, targets, strict=True))


def delayed_reference(kind, options, ranks, steps):
    params, history, norms, late = new_params(), [], [], None
    optimizer = kind(params, **options)
    for step in range(steps + 1):
        now = torch.autograd.grad(sum(loss_of(params, step, r) for r in ranks) / len(ranks), params)
        if late is not None:
            for param, gradient in zip(params, late, strict=True):
                param.grad = gradient
            norms.append(nn.utils.clip_grad_norm_(params, 50.0))
            optimizer.param_groups[0]["lr"] = 0.1 * 0.8 ** (step - 1)
            optimizer.step()
        late = now
        history.append([param.detach().clone() for param in params])
    return history, norms


def follows_the_reference(device, ranks, group):
    for ours, theirs, options in RULES:
        params, history, norms = new_params(device), [], []
        settings = {"codec": Exact(), "max_grad_norm": 50.0, "process_group": group}
        optimizer = sharded(params, ours, double_buffer=True, **settings | options)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        for step in range(5):
            optimizer.zero_grad()
            loss_of(params, step, dist.get_rank()).backward()
            optimizer.step()
            schedule.step()
            # The caller's own collective must not cross those of the other thread.
            count = torch.ones(3)
            dist.all_reduce(count, group=group)
            assert count.tolist() == [len(ranks)] * 3
            history.append([param.detach().clone() for param in params])
            norms.append(optimizer.grad_norm)
        optimizer.flush()
        optimizer.flush()
        expected = delayed_reference(theirs, options, ranks, 5)
        actual = [*history, params], [*norms[1:], optimizer.grad_norm]
        assert_close(actual, expected, check_device=False)
        assert norms[0] is None and min(expected[1]) > 50


def on_all_ranks(device):
    follows_the_reference(device, range(3), None)


def on_a_subgroup(device):
    # Rank 0 has joined more groups than its partner, and rank 1 makes none of ours.
    dist.new_group([0, 1])
    pair = dist.new_group([0, 2])
    if dist.get_rank() != 1:
        follows_the_reference(device, [0, 2], pair)
    dist.barrier(dist.new_group())


@pytest.mark.parametrize("backend", backends.parameters(backends.KINDS))
@pytest.mark.parametrize("work", [on_all_ranks, on_a_subgroup])
def test_each_update_comes_exactly_one_step_late(backend, work):
    on_ranks(work, 3, backend=backend)


def against_a_prompt_run(device):
    ours, plain = (new_params(device, dtype=torch.bfloat16) for _ in range(2))
    options = {"name": "AdamW", "state_bits": 8, "warmup_steps": 1, "max_grad_norm": 1.0}
    late, prompt = sharded(ours, double_buffer=True, **options), sharded(plain, **options)
    assert_equal(train(late, ours, range(5)), train(prompt, plain, range(4)))
    late.flush()
    assert_equal(ours, train(prompt, plain, [4]))
    return ours


@pytest.mark.parametrize("backend", backends.parameters(backends.KINDS))
def test_given_the_same_gradients_the_delay_changes_no_bit(backend):
    results = on_ranks(against_a_prompt_run, 3, backend=backend)
    assert_equal(results, [results[0]] * 3)


def finished(optimizer, params, steps):
    train(optimizer, params, steps)
    optimizer.flush()
    return [param.detach().clone() for param in params]


def resumed(weights, saved, **options):
    params = [w.clone().requires_grad_() for w in weights]
    optimizer = sharded(params, **options)
    optimizer.load_state_dict(saved)
    return optimizer, params


def checkpoints(device, folder):
    for dtype, name in ((torch.float32, "AdamW"), (torch.bfloat16, torch.optim.Adam)):
        options = {"name": name, "double_buffer": True, "weight_decay": 0.3}
        params = new_params(dtype=dtype)
        first = sharded(params, **options)
        weights = train(first, params, range(3))
        if dist.get_rank() == 0:
            first.state_dict()  # Alone, and so without communicating.
        saved = copy.deepcopy(first.state_dict())
        assert_equal(params, weights)
        second, twins = resumed(weights, saved, **options)
        assert_same_tree(second.state_dict(), saved)

        dcp.save(first.state_dict(), checkpoint_id=folder / str(dtype))
        template = sharded(new_params(dtype=dtype), **options).state_dict()
        dcp.load(template, checkpoint_id=folder / str(dtype))
        others = [
            (second, twins),
            resumed(weights, template, **options),
            resumed(weights, saved, **options | {"double_buffer": False}),
        ]
        expected = finished(first, params, range(3, 6))
        for other in others:
            assert_equal(finished(*other, range(3, 6)), expected)


def test_checkpoints_lose_nothing_in_flight(tmp_path):
    on_ranks(checkpoints, 2, tmp_path)


def resharded(device):
    # On one rank, from two: what was in flight arrives, and nothing else moves.
    params = new_params()
    optimizer = sharded(params, "AdamW", double_buffer=True, weight_decay=0.3)
    weights, parts = train(optimizer, params, range(3)), [None, None]
    whole, (alone, _) = optimizer.full_state_dict(), dist.new_subgroups(1)
    dist.all_gather_object(parts, optimizer.state_dict())
    assert_close(merge_state_dicts(parts)["pending"], whole["pending"])
    optimizer.flush()
    single, twins = resumed(weights, whole, name="AdamW", process_group=alone)
    single.flush()
    assert_equal(twins, params)
    assert not torch.equal(twins[0], weights[0])

    # Loading drops what the run before had in flight.
    train(optimizer, params, [3])
    optimizer.load_state_dict(whole)
    with torch.no_grad():
        torch._foreach_copy_(params, weights)
    optimizer.flush()
    assert_equal(params, twins)


def test_the_update_in_flight_moves_to_another_world_size():
    on_ranks(resharded, 2)


def with_a_slow_thread(device):
    # Rank 0's thread sends nothing until it is waited for, while rank 1's runs ahead.
    params = new_params()
    optimizer = sharded(params, "AdamW", double_buffer=True)
    saving, reduce, wait = threading.Event(), optimizer._exchange.reduce, optimizer._timing.wait

    def held_reduce(reducer):
        assert dist.get_rank() == 1 or saving.wait(30)
        reduce(reducer)

    optimizer._exchange.reduce = held_reduce
    train(optimizer, params, [0])
    with pytest.raises(RuntimeError, match="before the exchange in the background"):
        optimizer._mesh.comm.all_reduce(torch.ones(1))
    optimizer._timing.wait = lambda: (saving.set(), wait())
    updates = [each["update"] for each in optimizer.full_state_dict()["pending"]["params"].values()]
    optimizer.flush()
    kept = 1 - 0.1 * optimizer.defaults["weight_decay"]
    assert_close(params, [kept * p + u for p, u in zip(new_params(), updates, strict=True)])


def test_a_full_state_waits_for_the_other_threads_collectives():
    on_ranks(with_a_slow_thread, 2)


def model_run(*, scales=False, wraps=False, flushes_alone=False):
    model = net = Net()
    scaler = torch.amp.GradScaler("cpu", 256.0, growth_interval=2, enabled=scales)
    optimizer = sharded(net.parameters(), "AdamW", lr=0.01, double_buffer=True)
    if wraps:
        model = DistributedDataParallel(net)
        optimizer.attach(model)
    for step in range(5):
        optimizer.zero_grad()
        scaler.scale(model(step, uses_optional=step > 0 and step % 2 != dist.get_rank())).backward()
        if flushes_alone and dist.get_rank() == 0:
            optimizer.flush()
        scaler.step(optimizer)
        scaler.update()
        net.last.bias.requires_grad_(step >= 2)
    optimizer.flush()
    return weights_of(net)


def beside_other_features(device, feature):
    expected = model_run()
    assert_equal(model_run(**{feature: True}), expected)
    return expected


@pytest.mark.parametrize("feature", ["scales", "wraps", "flushes_alone"])
def test_a_scaler_a_wrapper_or_a_lone_flush_changes_nothing(feature):
    assert_equal(*on_ranks(beside_other_features, 2, feature))


def refusals(device):
    with pytest.raises(ValueError, match="overlap=True and double_buffer=True"):
        sharded(new_params(), overlap=True, double_buffer=True)
    with pytest.raises(
        ValueError, match=r"double_buffer=False, and rank 1 has.*double_buffer=True"
    ):
        sharded(new_params(), double_buffer=dist.get_rank() == 1)


def test_overlap_and_ranks_that_differ_are_refused():
    on_ranks(refusals, 2)


def with_a_skip_and_a_new_group(device):
    # A skipped batch adds nothing, and the update before it still arrives.
    ours, plain = new_params(), new_params()
    late, prompt = sharded(ours[:4], double_buffer=True), sharded(plain[:4])
    train(late, ours, [0])
    ours[0].grad[0, 0] = torch.inf if dist.get_rank() else 0
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        late.step()
    assert_equal(ours, train(prompt, plain, [0]))
    train(late, ours, [1])
    train(prompt, plain, [1])
    late.add_param_group({"params": ours[4:]})
    prompt.add_param_group({"params": plain[4:]})
    assert_equal(finished(late, ours, [2]), train(prompt, plain, [2]))


def test_skips_and_new_groups():
    on_ranks(with_a_skip_and_a_new_group, 2)


def held_up(device):
    # step() returns while the second stage is held up, and edits after it do not reach the owner.
    ours, plain, gate = new_params(), new_params(), threading.Event()
    options = {"name": "SGD", "weight_decay": 0.5, "codec": Exact()}
    late, prompt = sharded(ours, double_buffer=True, **options), sharded(plain, **options)

    class Gated(ProcessGroupCommunicator):
        def wait(self, work):
            assert threading.current_thread() is threading.main_thread() or gate.wait(30)
            super().wait(work)

    late._mesh.comm.__class__ = Gated
    start = train(late, ours, [0])
    assert late.stats()["steps"] == 1
    late.param_groups[0]["lr"] = 7.0
    with torch.no_grad():
        torch._foreach_zero_(ours)
    gate.set()
    late.flush()
    assert_close(ours, [a - b for a, b in zip(train(prompt, plain, [0]), start, strict=True)])

    train(late, ours, [1])  # The process ends with this in flight.


def test_step_returns_before_the_owner_has_run():
    on_ranks(held_up, 2, fresh=True)
