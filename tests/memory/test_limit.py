"""`memory.limit`, judged by Linux's count of this process and by a plain run's bits."""

import contextlib
import copy
import dataclasses
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from bench.memory.peak import Baseline, status_bytes
from scrimp import memory, optim
from scrimp._swap.tensor import is_offloaded
from scrimp.distributed import ShardedOptimizer
from scrimp.memory._job.choice import Measure, Sizes, cheapest
from tests.memory.language_models import batch, language_model
from tests.support import cuda_stand_in
from tests.support.ranks import on_ranks

MIB = 1 << 20
BACKWARD, LOSS, RECOMPUTATION, STATE, WEIGHTS = Measure
pytestmark = pytest.mark.filterwarnings("error:.*over its limit")


def resident():
    """It also resets the process's peak."""
    Baseline(torch.device("cpu"))
    return status_bytes("VmRSS")


class Deep(nn.Module):
    """At its full size it has 64 MiB of weights, and about as much of activations."""

    def __init__(self, width=1024, depth=16):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.width = nn.BatchNorm1d(width), width
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))

    def forward(self, rows):
        x = nn.functional.dropout(self.norm(torch.randn(rows.shape[0], self.width)), 0.1)
        for layer in self.layers:
            x = x + layer(x).sin().cos().sin().cos().sin().cos().tanh() * random.random()
        return x.square().mean()


def train(model, optimizer, parts=1, clips=False):
    for rows in (128, 100):
        for _ in range(parts):
            model(torch.empty(rows)).backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=False)
        optimizer.step()
        optimizer.zero_grad()


def digest(model):
    return {k: v.flatten()[::97].clone() for k, v in model.state_dict().items()}


def limited(model, optimizer, nbytes, directory, **options):
    def rehearsal():
        return model(torch.empty(128))

    return memory.limit(model, optimizer, nbytes, rehearsal, offload=directory, **options)


def start(**options):
    random.seed(0)
    model = Deep(**options)
    return model, optim.AdamW(model.parameters())


@pytest.fixture(scope="module", autouse=True)
def warm(tmp_path_factory):
    """Code that runs for the first time takes memory, which would shift the limits below."""
    model, optimizer = start(width=64, depth=2)
    with contextlib.suppress(memory.BudgetError):
        limited(model, optimizer, 1, tmp_path_factory.mktemp("swap"))


@pytest.mark.parametrize(
    ("room", "loop", "expected"),
    [
        (400, {}, []),
        (245, {}, [BACKWARD]),
        (185, {}, [BACKWARD, RECOMPUTATION]),
        (110, {}, [BACKWARD, RECOMPUTATION, STATE]),
        (180, {"parts": 2, "clips": True}, [RECOMPUTATION, STATE]),
        (90, {"parts": 2, "clips": True}, [RECOMPUTATION, STATE, WEIGHTS]),
    ],
    ids=str,
)
def test_it_takes_the_cheapest_measures_and_keeps_the_limit_and_the_bits(
    tmp_path, capsys, room, loop, expected
):
    model, optimizer = start()
    train(model, optimizer, **loop)
    plain = digest(model)
    model, optimizer = start()
    limit = resident() + room * MIB
    job = limited(model, optimizer, limit, tmp_path, may_step_in_backward=not loop)
    train(model, optimizer, **loop)
    with torch.no_grad():
        model.eval()(torch.empty(128))
    assert status_bytes("VmHWM") <= limit
    assert isinstance(job, memory.Job)
    assert job.measures == tuple(measure.value for measure in expected)
    assert_close(digest(model), plain, rtol=0, atol=0)
    printed = capsys.readouterr().out
    assert printed == job.report() + "\n"
    assert printed.count(" yes: ") == len(expected)
    assert ("pass may_step_in_backward=True" in printed) == bool(loop)


def test_a_refusal_changes_nothing_and_its_least_limit_is_met(tmp_path):
    model, optimizer = start()
    before, states = digest(model), (torch.get_rng_state(), random.getstate())
    with pytest.raises(memory.BudgetError, match="the least that can is") as refusal:
        limited(model, optimizer, "1MiB", tmp_path)
    least = refusal.value.lowest
    assert all(type(p) is nn.Parameter and p.grad is None for p in model.parameters())
    assert_close(digest(model), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    assert not any(module._forward_pre_hooks for module in model.modules())
    with pytest.raises(memory.BudgetError):
        limited(model, optimizer, least - 48 * MIB, tmp_path)
    limited(model, optimizer, least, tmp_path)
    resident()
    train(model, optimizer)
    assert status_bytes("VmHWM") <= least


def test_the_rehearsal_leaves_room_for_state_that_exists(tmp_path):
    model, optimizer = start()
    train(model, optimizer)
    limit = resident() + 48 * MIB
    limited(model, optimizer, limit, tmp_path, may_step_in_backward=True)
    assert status_bytes("VmHWM") <= limit


def test_state_that_exists_is_moved_and_removal_restores_the_options(tmp_path):
    model, optimizer = start()
    train(model, optimizer)
    moment = optimizer.state[model.layers[0].weight]["exp_avg"].clone()
    job = limited(model, optimizer, resident() - 16 * MIB, tmp_path, may_step_in_backward=True)
    moved = optimizer.state[model.layers[0].weight]["exp_avg"]
    assert is_offloaded(moved) and torch.equal(moved.loaded(), moment)
    job.remove()
    assert [optimizer.param_groups[0][k] for k in ("offload", "step_in_backward")] == [None, False]
    model(torch.empty(4)).backward()
    assert all(param.grad is not None for param in model.parameters())
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_the_optimizers_own_options_keep_their_meaning(tmp_path):
    model = Deep(64, 2)
    before = digest(model)
    eager = optim.AdamW(model.parameters(), step_in_backward=True)
    job = limited(model, eager, "100GiB", tmp_path)
    assert job.measures == (BACKWARD.value,) and eager.param_groups[0]["step_in_backward"]
    assert_close(digest(model), before, rtol=0, atol=0)
    clipping = optim.AdamW(model.parameters(), max_grad_norm=1.0)
    job = limited(model, clipping, "100GiB", tmp_path, may_step_in_backward=True)
    assert "no: max_grad_norm needs every gradient" in job.report()
    copy.deepcopy(model)(torch.empty(4)).backward()


def test_a_program_that_outgrows_its_limit_is_told_once(tmp_path):
    model, optimizer = start(width=64, depth=2)
    limited(model, optimizer, resident() + 64 * MIB, tmp_path)
    held = torch.ones(80 * MIB, dtype=torch.uint8)
    with pytest.warns(UserWarning, match="over its limit") as caught:
        train(model, optimizer)
    assert len(caught) == 1 and held.all()


@pytest.mark.parametrize(("room", "is_chunked"), [(1000, False), (120, True)])
def test_a_language_models_loss_is_chunked_only_if_need_be(tmp_path, room, is_chunked):
    model, inputs = language_model(vocab_size=65536), batch(128)
    optimizer, limit = optim.AdamW(model.parameters()), resident() + room * MIB
    job = memory.limit(model, optimizer, limit, lambda: model(**inputs).loss, offload=tmp_path)
    assert job.measures == (LOSS.value,) * is_chunked
    output = model(**inputs)
    assert (type(output.logits) is not torch.Tensor) == is_chunked
    output.loss.backward()
    optimizer.step()
    assert status_bytes("VmHWM") <= limit


def test_a_loss_that_cannot_be_chunked_is_reported(tmp_path):
    model = language_model()
    model.loss_function = lambda logits, **_: logits.logsumexp(-1).mean()
    optimizer = optim.AdamW(model.parameters())
    job = memory.limit(model, optimizer, "100GiB", lambda: model(**batch()).loss)
    assert "no: LlamaForCausalLM calls logsumexp" in job.report()


def test_every_limit_from_the_least_up_has_measures_and_more_room_never_needs_dearer_ones():
    sizes = Sizes(*(n * MIB for n in (900, 500, 1000, 0, 48, 200, 800, 500, 10)))
    allowed = set(Measure) - {WEIGHTS}
    least = sizes.need(allowed, is_last_resort=True)
    assert cheapest(sizes, allowed, least - 1) is None
    chosen = [cheapest(sizes, allowed, limit) for limit in range(least, 5000 * MIB, 10 * MIB)]
    dearest = [max(map(list(Measure).index, measures), default=-1) for measures in chosen]
    assert dearest == sorted(dearest, reverse=True) and set(dearest) == {-1, 0, 1, 2, 3}
    assert LOSS not in cheapest(dataclasses.replace(sizes, logits=0), {STATE}, 2400 * MIB)


def test_an_exchange_between_steps_shares_the_activations_memory():
    sizes = Sizes(*(n * MIB for n in (900, 500, 1000, 0, 48, 200, 800, 0, 10)))
    small, large = (dataclasses.replace(sizes, between=n * MIB) for n in (700, 2000))
    assert small.need([]) == sizes.need([])
    assert large.need([]) == sizes.fixed([]) + (2000 + 500) * MIB


def test_on_a_gpu_it_counts_the_allocators_bytes(tmp_path):
    model, optimizer = start(width=64, depth=2)
    with cuda_stand_in.use() as cuda:
        cuda.allocate(40 * MIB)
        job = limited(model, optimizer, "100MiB", tmp_path)
        train(model, optimizer)
        assert job.measures == () and "the process" not in job.report()
        cuda.allocate(40 * MIB)
        with pytest.raises(memory.BudgetError):
            limited(model, optimizer, "100MiB", tmp_path)


def _on_two_ranks(_, directory):
    found = []
    for is_limited in (False, True):
        random.seed(0)
        model = DistributedDataParallel(Deep(1024, 8))
        optimizer = ShardedOptimizer(model.parameters(), optim.AdamW)
        optimizer.attach(model)
        torch.manual_seed(dist.get_rank())
        limit = resident() + 115 * MIB
        if is_limited:
            job = limited(model.module, optimizer, limit, directory)
            assert "no: the ranks have to average" in job.report()
        train(model, optimizer)
        found.append(digest(model))
    assert status_bytes("VmHWM") <= limit
    assert_close(*found, rtol=0, atol=0)


def test_a_sharded_optimizer(tmp_path):
    on_ranks(_on_two_ranks, 2, tmp_path)


def test_weights_that_are_mapped_and_unread_count(tmp_path):
    model, optimizer = start()
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    model.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    optimizer, limit = optim.AdamW(model.parameters()), resident() + 90 * MIB
    limited(model, optimizer, limit, tmp_path, may_step_in_backward=True)
    train(model, optimizer)
    assert status_bytes("VmHWM") <= limit


def test_a_rehearsal_leaves_what_lies_outside_the_model(tmp_path):
    model, optimizer = start(width=8, depth=1)
    gain = torch.ones((), requires_grad=True)
    memory.limit(model, optimizer, "100GiB", lambda: gain * model(torch.empty(4))).remove()
    assert gain.grad is None
    first, *rest = model.parameters()
    other = optim.SGD([first], step_in_backward=True)
    with pytest.raises(ValueError, match="another optimizer"):
        memory.limit(model, optim.SGD(rest), "100GiB", lambda: model(torch.empty(4)))
    assert not other.state


def test_bad_arguments(tmp_path):
    model, optimizer = start(width=8, depth=1)
    good = {"model": model, "optimizer": optimizer, "memory": "100GiB"}
    good["rehearsal"] = lambda: model(torch.empty(4))
    for change, error, message in [
        ({"memory": "50%"}, ValueError, "only memory.fit takes"),
        ({"memory": "lots"}, ValueError, "memory is 'lots'"),
        ({"optimizer": torch.optim.AdamW(model.parameters())}, TypeError, "scrimp.optim"),
        ({"optimizer": optim.AdamW(Deep(8, 1).parameters())}, ValueError, "of this model"),
        ({"rehearsal": torch.empty(4)}, TypeError, "pass a function"),
        ({"rehearsal": lambda: model(torch.empty(4)).item()}, TypeError, "returned a float"),
        ({"offload": "cpu"}, ValueError, "directory on a disk"),
        ({"offload": tmp_path / "missing"}, OSError, "missing"),
    ]:
        with pytest.raises(error, match=message):
            memory.limit(**good | change)
    model(torch.empty(4)).backward()
    with pytest.raises(ValueError, match="zero_grad"):
        memory.limit(**good)


def test_kfac_is_refused_with_a_reason():
    model = nn.Linear(8, 8)
    optimizer = optim.KFAC(model, optim.SGD(model.parameters()))
    with pytest.raises(TypeError, match=r"is a KFAC.*memory\.fit"):
        memory.limit(model, optimizer, "4GiB", lambda: model(torch.ones(8)).sum())
