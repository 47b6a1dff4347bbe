"""Whatever users do to an optimizer's state, groups and checkpoints acts as it does in torch."""

import copy
import json
import weakref

import pytest
import torch
from torch.testing import assert_close

import scrimp
from scrimp.codecs import Exact, OneBit
from scrimp.distributed import merge_state_dicts
from tests.distributed.helpers import gradients, new_params, sharded
from tests.support.tensors import assert_equal, assert_same_tree
from tests.support.threads import on_threads

RANKS = 2
TIMINGS = pytest.mark.parametrize("timing", [None, "overlap", "double_buffer"])


def steps(optimizer, ranks, numbers):
    """Through a backward, with the mean of those ranks' gradients."""
    for step in numbers:
        optimizer.zero_grad()
        params = [param for group in optimizer.param_groups for param in group["params"]]
        columns = zip(*(gradients(step, rank) for rank in ranks), strict=True)
        means = [sum(column) / len(ranks) for column in columns]
        torch.autograd.backward(params, means[: len(params)])
        optimizer.step()


def final_weights(optimizer):
    getattr(optimizer, "flush", list)()
    return [param.detach() for group in optimizer.param_groups for param in group["params"]]


def beside_torch(edit, name, plain, timing=None, count=5, **options):
    """The weights of each rank and of one plain process, with an edit halfway."""

    def run(optimizer, ranks):
        steps(optimizer, ranks, range(3))
        optimizer = edit(optimizer) or optimizer
        steps(optimizer, ranks, range(3, 6))
        return final_weights(optimizer)

    def on_rank(comm):
        settings = {"codec": Exact(), "process_group": comm} | ({timing: True} if timing else {})
        return run(sharded(new_params()[:count], name, **settings | options), [comm.rank])

    return on_threads(on_rank, RANKS), [
        run(plain(new_params()[:count], lr=0.1), range(RANKS))
    ] * RANKS


def each_moment(change):
    def edit(optimizer):
        for param, state in optimizer.state.items():
            for name in ("exp_avg", "exp_avg_sq"):
                state[name] = change(state[name], param)

    return edit


def restart_counts(optimizer):
    for state in optimizer.state.values():
        state["step"] = torch.tensor(0.0)


def forget_one(optimizer):
    del optimizer.state[optimizer.param_groups[0]["params"][0]]


def empty_each(optimizer):
    for state in optimizer.state.values():
        state.clear()


def new_mapping(optimizer):
    optimizer.state = type(optimizer.state)(dict)


def ramp(_, param):
    return torch.arange(1.0, param.numel() + 1).view(param.shape) / 100


STATE_EDITS = {
    "clear": lambda optimizer: optimizer.state.clear(),
    "new mapping": new_mapping,
    "forget one": forget_one,
    "empty each": empty_each,
    "halve in place": each_moment(lambda array, _: array.mul_(0.5)),
    "replace": each_moment(lambda array, _: array / 2),
    "in the parameter's shape": each_moment(ramp),
    "restart counts": restart_counts,
}


@TIMINGS
@pytest.mark.parametrize("name", ["Adam", torch.optim.Adam], ids=["fused", "torch"])
@pytest.mark.parametrize("edit", STATE_EDITS)
def test_an_edit_of_the_state_acts_as_in_torch(edit, name, timing):
    assert_close(*beside_torch(STATE_EDITS[edit], name, torch.optim.Adam, timing))


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_small_state_takes_moments_in_the_parameters_shape(bits):
    def run(comm):
        params = new_params()
        optimizer = sharded(params, "Adam", state_bits=bits, process_group=comm)
        steps(optimizer, [comm.rank], [0])
        each_moment(lambda _, param: torch.full_like(param, 0.25))(optimizer)
        return optimizer.full_state_dict()["state"]

    for number, state in on_threads(run, RANKS)[0].items():
        assert_close(state["exp_avg"], torch.full_like(new_params()[number], 0.25))


@TIMINGS
def test_an_edit_that_does_not_fit_raises_on_every_rank_and_can_be_undone(timing):
    def run(comm):
        params = new_params()
        optimizer = sharded(params, "Adam", process_group=comm, **{timing: True} if timing else {})
        steps(optimizer, [comm.rank], [0])
        before, state = copy.deepcopy(final_weights(optimizer)), optimizer.state[params[0]]
        kept = state["exp_avg"]
        state["exp_avg"] = torch.zeros(3) if comm.rank == 1 else kept
        with pytest.raises((ValueError, RuntimeError), match="parameter 0 no longer fits"):
            steps(optimizer, [comm.rank], [1])
        assert_equal(final_weights(optimizer), before)
        state["exp_avg"] = kept
        steps(optimizer, [comm.rank], [1])
        return final_weights(optimizer)

    assert_equal(*on_threads(run, RANKS))


def swap(keeps_state):
    def edit(optimizer):
        getattr(optimizer, "flush", list)()
        params = optimizer.param_groups[0]["params"]
        old, params[0] = params[0], torch.ones_like(params[0], requires_grad=True)
        state = optimizer.state.pop(old)
        if keeps_state:
            optimizer.state[params[0]] = state

    return edit


def append(optimizer):
    optimizer.param_groups[0]["params"].append(new_params()[4])


def drop_last(optimizer):
    getattr(optimizer, "flush", list)()
    optimizer.param_groups[0]["params"].pop()


@TIMINGS
@pytest.mark.parametrize("edit", [swap(True), swap(False), append, drop_last])
def test_parameters_that_are_swapped_added_or_dropped_train_as_in_torch(edit, timing):
    assert_close(*beside_torch(edit, "Adam", torch.optim.Adam, timing, count=4))


def test_ranks_that_swap_different_parameters_all_raise():
    def run(comm):
        params = [torch.zeros(9, requires_grad=True) for _ in range(RANKS)]
        optimizer = sharded(params, process_group=comm)
        optimizer.param_groups[0]["params"][comm.rank] = torch.ones(9, requires_grad=True)
        with pytest.raises(ValueError, match=r"new parameters \[0\], and rank 1 .* \[1\]"):
            optimizer.step()

    on_threads(run, RANKS)


def test_overlap_goes_on_after_a_swap_and_a_load():
    def run(comm):
        optimizer = sharded(new_params(), process_group=comm, overlap=True, free_gradients=True)
        saved = optimizer.state_dict()
        optimizer.param_groups[0]["params"][:] = params = new_params()
        optimizer.load_state_dict(saved)
        steps(optimizer, [comm.rank], range(2))
        assert all(param.grad is None for param in params)

    on_threads(run, RANKS)


def test_overlap_takes_a_parameter_up_again_after_swap_tensors():
    def run(comm):
        params = new_params()
        optimizer = sharded(params, process_group=comm, overlap=True, free_gradients=True)
        torch.utils.swap_tensors(params[0], torch.ones_like(params[0], requires_grad=True))
        steps(optimizer, [comm.rank], range(2))
        assert all(param.grad is None for param in params)

    on_threads(run, RANKS)


def test_a_swapped_parameter_starts_from_the_first_ranks_weights():
    def run(comm):
        optimizer = sharded(new_params(), process_group=comm)
        optimizer.param_groups[0]["params"][3] = new_params(seed=comm.rank + 1)[3]
        steps(optimizer, [comm.rank], [0])
        return final_weights(optimizer)

    assert_equal(*on_threads(run, RANKS))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda groups: groups[0]["params"].reverse(), "moved within param_groups"),
        (lambda groups: groups[1]["params"].insert(0, groups[0]["params"].pop()), "moved within"),
        (lambda groups: groups[0]["params"].pop(0), "removed from its middle"),
        (lambda groups: groups.pop(), "moved within param_groups"),
        (lambda g: g[0]["params"].__setitem__(0, torch.ones(3)), r"shape \(37, 45\).*\(3,\)"),
    ],
)
def test_edits_that_would_move_stripes_are_refused(edit, message):
    def run(comm):
        params = new_params()
        optimizer = sharded([{"params": params[:2]}, {"params": params[2:]}], process_group=comm)
        edit(optimizer.param_groups)
        with pytest.raises(ValueError, match=message):
            optimizer.step()

    on_threads(run, RANKS)


class CountsInGroups(torch.optim.Optimizer):
    """Its step shrinks with two counts, which it keeps in its group and not in its state."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        for group in self.param_groups:
            group["clock"] = torch.zeros(())

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            group["clock"].add_(1)
            for param in group["params"]:
                param.sub_(param.grad / (group["step"] + group["clock"]), alpha=group["lr"])


@TIMINGS
def test_counts_that_an_optimizer_keeps_in_its_groups_run_on_and_are_saved(timing):
    def detour(optimizer):
        weights, saved = copy.deepcopy((final_weights(optimizer), optimizer.state_dict()))
        assert saved["param_groups"][0]["step"] == saved["param_groups"][0]["clock"] == 3
        steps(optimizer, [0], [9])
        torch._foreach_copy_(final_weights(optimizer), weights)
        optimizer.load_state_dict(saved)

    assert_close(*beside_torch(detour, CountsInGroups, CountsInGroups, timing))


def test_a_checkpoint_from_before_the_first_count_starts_it_again():
    def run(comm):
        optimizer = sharded(new_params(), CountsInGroups, process_group=comm)
        saved = copy.deepcopy(optimizer.state_dict())
        steps(optimizer, [0], range(2))
        optimizer.load_state_dict(saved)
        steps(optimizer, [0], [0])
        return optimizer.param_groups[0]["step"], optimizer.param_groups[0]["clock"].item()

    assert on_threads(run, 1) == [(1, 1)]


def test_a_new_optimizer_shows_the_keys_that_its_constructor_puts_into_groups():
    [saved] = on_threads(
        lambda c: sharded(new_params(), CountsInGroups, process_group=c).state_dict(), 1
    )
    assert saved["param_groups"][0]["clock"] == 0


class OutOfPlace(torch.optim.Optimizer):
    """It replaces its state in each step, and counts in a tensor of one element."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            state = self.state[param]
            state["step"] = state.get("step", torch.zeros(1)) + 1
            state["total"] = state.get("total", 0) + param.grad
            param.sub_(state["total"] / state["step"][0], alpha=self.param_groups[0]["lr"])


@TIMINGS
def test_what_an_optimizer_does_to_its_own_state_is_no_edit(timing):
    def reload(optimizer):
        param = optimizer.param_groups[0]["params"][0]
        array = weakref.ref(optimizer.state[param]["total"])
        steps(optimizer, [0], [9])
        final_weights(optimizer)
        assert array() is None
        saved = getattr(optimizer, "full_state_dict", optimizer.state_dict)()
        optimizer.load_state_dict(saved)

    assert_close(*beside_torch(reload, OutOfPlace, OutOfPlace, timing))


def test_state_that_is_set_before_a_torch_optimizers_first_step_is_saved():
    def run(comm):
        params = new_params()
        optimizer = sharded(params, torch.optim.SGD, momentum=0.9, process_group=comm)
        optimizer.state[params[0]]["momentum_buffer"] = torch.ones_like(params[0])
        return optimizer.full_state_dict()["state"][0]["momentum_buffer"]

    assert_equal(on_threads(run, RANKS), [torch.ones(37, 45)] * RANKS)


def test_empty_state_is_not_taken_for_a_reset_in_an_optimizer_that_keeps_none():
    def run(comm):
        optimizer = sharded(new_params(), torch.optim.SGD, process_group=comm)
        steps(optimizer, [comm.rank], range(2))
        optimizer.state[optimizer.param_groups[0]["params"][0]]["note"] = None
        optimizer.step()
        return optimizer.full_state_dict()["pending"]["params"]

    assert all(owed["step"] == 3 for owed in on_threads(run, RANKS)[0].values())


def with_record(**changes):
    def damage(part, _):
        group = part["param_groups"][0]
        group["exchange"] = json.dumps(json.loads(group["exchange"]) | changes)
        return part

    return damage


def with_pending(**changes):
    return lambda _, full: full | {"pending": full["pending"] | changes}


def with_entry(**changes):
    def damage(part, _):
        next(iter(part["state"][0].values())).update(changes)
        return part

    return damage


DAMAGE = {
    "steps as text": with_pending(steps="1"),
    "negative skips": with_pending(skipped_steps=-1),
    "a clip of zero": with_pending(last_clips=[0.0]),
    "clips as a number": with_pending(last_clips=1.0),
    "a stray parameter": with_pending(params={9: {"step": 1}}),
    "a list of parameters": with_pending(params=[1]),
    "fractional steps": with_record(steps=1.5),
    "a rate of NaN": with_record(last_rates=[float("nan")]),
    "buckets of zero": with_record(bucket_size=0),
    "a parameter left out": with_record(placements=[[[0]]]),
    "no placements": with_record(placements=None),
    "a residual as a list": with_entry(residual=[0.0]),
    "an update with no share": with_entry(kept_share=None),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_refused_and_changes_nothing(damage):
    def run(comm):
        ours, twin = (sharded(new_params(), process_group=comm, double_buffer=True) for _ in "ab")
        steps(ours, [comm.rank], [0])
        wrong = DAMAGE[damage](*copy.deepcopy((ours.state_dict(), ours.full_state_dict())))
        steps(ours, [comm.rank], [1])
        with pytest.raises(ValueError, match="the checkpoint"):
            ours.load_state_dict(wrong)
        steps(ours, [comm.rank], [2])
        ours.flush()
        steps(twin, [comm.rank], range(3))
        twin.flush()
        assert_same_tree(ours.state_dict(), twin.state_dict())
        assert_equal(final_weights(ours), final_weights(twin))

    on_threads(run, RANKS)


def moved_after_a_drop(comm, rates, resume=None, **options):
    def build(param):
        return scrimp.distributed.ShardedOptimizer([param], process_group=comm, **options)

    param, generator = torch.zeros(64, 64, requires_grad=True), torch.Generator().manual_seed(0)
    optimizer = build(param)
    for step, rate in enumerate([0.1] * 20 + rates + [1e-6] * 10):
        optimizer.param_groups[0]["lr"] = rate
        if step == 20 and resume:
            saved, optimizer = copy.deepcopy(resume(optimizer)), build(param)
            optimizer.load_state_dict(saved)
        if step == 20 + len(rates):
            before = param.detach().clone()
        param.grad = torch.randn(64, 64, generator=generator)
        optimizer.step()
    return (param - before).std()


@pytest.mark.parametrize(
    ("rates", "options"),
    [
        ([], {}),
        ([], {"codec": OneBit()}),
        ([], {"optimizer_class": torch.optim.Adam}),
        ([0.0, 0.0], {}),
        ([0.1 * 0.6**k for k in range(1, 23)], {}),
        ([], {"resume": lambda optimizer: optimizer.state_dict()}),
        ([], {"resume": lambda optimizer: optimizer.full_state_dict()}),
        ([], {"resume": lambda optimizer: merge_state_dicts([optimizer.state_dict()])}),
    ],
)
def test_after_the_rate_drops_the_weights_move_at_the_new_scale(rates, options):
    options = {"optimizer_class": scrimp.optim.Adam} | options
    [ours] = on_threads(lambda comm: moved_after_a_drop(comm, rates, **options), 1)
    [exact] = on_threads(lambda c: moved_after_a_drop(c, rates, **options | {"codec": Exact()}), 1)
    assert ours < 3 * exact


def test_the_full_state_has_the_same_keys_whether_or_not_the_rate_has_dropped():
    def run(comm):
        optimizer = sharded(new_params(), process_group=comm)
        keys = optimizer.full_state_dict()["pending"].keys()
        steps(optimizer, [0], [0])
        optimizer.param_groups[0]["lr"] = 1e-6
        assert optimizer.full_state_dict()["pending"].keys() == keys

    on_threads(run, 1)
