"""The contract that every exchange keeps, whatever it carries and whoever owns the elements."""

import copy

import pytest
import torch
from torch.testing import assert_close

from scrimp.codecs import Balanced, Exact, OneBit, Rotated
from scrimp.distributed import LowRank, ShardedOptimizer, merge_state_dicts
from scrimp.distributed._checkpoint import full_state, rank_state
from scrimp.distributed._comm.mesh import Mesh
from scrimp.distributed._exchange.low_rank import Bases, LowRankExchange
from scrimp.distributed._exchange.partition import fsdp_rows, stripes
from scrimp.distributed._exchange.reduce_scatter import ReduceScatterExchange
from scrimp.distributed._exchange.striped import StripedExchange
from scrimp.distributed._exchange.table import ParamState, RuleState, ShardTable
from scrimp.distributed._recipe import Route
from tests.support.tensors import assert_equal
from tests.support.threads import on_threads

SHAPES = ((36, 45), (12,), (24, 30))
KINDS = {
    "stripes": (StripedExchange, stripes, Route(Rotated(1), OneBit())),
    "balanced": (StripedExchange, stripes, Route(Balanced(1), Balanced(2))),
    "balanced reduce-scatter": (ReduceScatterExchange, fsdp_rows, Route(Balanced(1), Exact())),
    "whole matrices": (StripedExchange, stripes, Route(Rotated(1), OneBit())),
    "low rank": (LowRankExchange, stripes, None),
    "reduce-scatter": (ReduceScatterExchange, fsdp_rows, Route(Rotated(1), Exact())),
}
VOTING = [kind for kind in KINDS if "reduce-scatter" not in kind]


def values(step, rank):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return {n: torch.randn(shape, generator=generator).view(-1) for n, shape in enumerate(SHAPES)}


def new_entry(kind, number):
    param = torch.empty(SHAPES[number])
    entry = ParamState(number, param, KINDS[kind][2] or Bases(LowRank(2)).route(param))
    entry.whole_cost = entry.size * (kind == "whole matrices" and param.dim() == 2)
    return entry


def build(comm, kind):
    exchange, partitioner, route = KINDS[kind]
    rule = RuleState() if route else Bases(LowRank(2))
    table = ShardTable(
        comm.rank, comm.size, comm.device, 1024, torch.float32, rule, "", partitioner
    )
    table.place_new([new_entry(kind, number) for number in range(len(SHAPES))])
    for entry in table.params.values():
        table.complete(entry, {})
    return exchange(Mesh(comm), table, 0)


def averaged(exchange, step):
    """Each rank's estimate of the elements that it gets, and zeros elsewhere."""
    comm, tensors = exchange.comm, values(step, exchange.comm.rank)
    outputs = {number: torch.zeros_like(tensor) for number, tensor in tensors.items()}
    if isinstance(exchange, ReduceScatterExchange):
        exchange.submit({n: tensor.view(comm.size, -1) for n, tensor in tensors.items()})
        exchange.average(tensors, {n: o.view(comm.size, -1)[comm.rank] for n, o in outputs.items()})
        return [comm.all_reduce(output) for output in outputs.values()]
    exchange.submit(tensors)
    exchange.average(exchange.vote(len(SHAPES), list).used, outputs)
    return list(outputs.values())


def owed(exchange):
    totals = []
    for entry in exchange.table.params.values():
        total = entry.state.get("residual", torch.zeros(entry.size)) / exchange.comm.size
        for piece in entry.pieces if "owner_residual" in entry.state else ():
            total[piece.span] += entry.state["owner_residual"][piece.owned_span]
        totals.append(exchange.comm.all_reduce(total))
    return totals


def totals_of(exchange, steps):
    history = [averaged(exchange, step) for step in steps]
    return [sum(column) for column in zip(*history, strict=True)]


def exact_totals(ranks_by_step):
    return [
        sum(values(step, r)[n] / k for step, k in enumerate(ranks_by_step) for r in range(k))
        for n in range(len(SHAPES))
    ]


@pytest.mark.parametrize("ranks", [1, 3, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_what_arrived_and_what_is_owed_add_up_to_the_mean(kind, ranks):
    def run(comm):
        exchange = build(comm, kind)
        return totals_of(exchange, range(4)), owed(exchange), exchange.counts.steps

    results = on_threads(run, ranks)
    arrived, residuals, steps = results[0]
    assert_equal([result[0] for result in results], [arrived] * ranks)
    assert steps == 4 and residuals[0].norm() > 1
    assert_close(torch._foreach_add(arrived, residuals), exact_totals([ranks] * 4))


@pytest.mark.parametrize("kind", VOTING)
def test_a_vote_that_fails_leaves_the_exchange_ready_for_the_next_step(kind):
    def run(comm):
        exchange = build(comm, kind)
        exchange.submit({0: torch.full((36 * 45,), torch.inf if comm.rank == 1 else 1.0)})
        vote = exchange.vote(len(SHAPES), list)
        assert (vote.is_finite, vote.is_own_finite) == (False, comm.rank != 1)
        exchange.submit(values(9, comm.rank))
        with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
            exchange.vote(len(SHAPES), lambda: [str(0 / (comm.rank - 2))])
        with pytest.raises(ValueError, match="rank 0 has 0, and rank 1 has 1"):
            exchange.vote(len(SHAPES), lambda: [str(comm.rank)])
        assert (exchange.counts.steps, exchange.counts.skipped_steps) == (0, 1)
        assert_equal(averaged(exchange, 0), averaged(build(comm, kind), 0))

    on_threads(run, 3)


@pytest.mark.parametrize("kind", ["stripes", "balanced", "low rank"])
def test_other_members_take_over_with_nothing_lost(kind):
    def first(comm):
        exchange = build(comm, kind)
        arrived = totals_of(exchange, range(2))
        parts, record = rank_state.save(exchange.table, exchange.counts, [{}])
        part = {comm.rank: {"state": parts, "exchange": record}}
        return arrived, full_state.merge(part, comm.all_reduce, ())

    def second(comm, saved):
        exchange, saved = build(comm, kind), copy.deepcopy(saved)
        loading = exchange.table, saved, saved["state"], [{}], lambda n: new_entry(kind, n)
        exchange.restart(*rank_state.load(*loading))
        return torch._foreach_add(totals_of(exchange, range(2, 4)), owed(exchange))

    arrived, saved = on_threads(first, 3)[0]
    rest = on_threads(second, 2, saved)[0]
    assert_close(torch._foreach_add(arrived, rest), exact_totals([3, 3, 2, 2]))


class WithHistory(torch.optim.Optimizer):
    """Elementwise, but its state has a row for each of the last two gradients."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self):
        for param in self.param_groups[0]["params"]:
            state = self.state[param]
            last = state.get("history", [torch.zeros_like(param)])[0]
            state["history"] = torch.stack([param.grad, last])
            param.sub_(state["history"].sum(0), alpha=self.param_groups[0]["lr"])


def test_state_that_does_not_go_by_element_is_not_taken_from_one_rank():
    def run(comm):
        param = torch.zeros(1024, requires_grad=True)
        optimizer = ShardedOptimizer([param], WithHistory, lr=0.1, process_group=comm)
        param.grad = torch.arange(1024.0)
        optimizer.step()
        return optimizer.state_dict()

    with pytest.raises(ValueError, match=r"cannot merge the history .* shape \(2, 512\)"):
        merge_state_dicts(on_threads(run, 2))
