import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import scrimp
from scrimp import memory
from tests.memory.fit import zoo
from tests.memory.fit.helpers import TOLERANCE, assert_identical, profiled_peak, totals
from tests.support.ranks import on_ranks


def _trained(wrapping, budget):
    torch.manual_seed(0)
    case = zoo.dropout()
    model = DistributedDataParallel(case.model) if wrapping == "ddp" else case.model
    if wrapping == "ddp":
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    else:
        optimizer = scrimp.distributed.ShardedOptimizer(
            model.parameters(), scrimp.optim.AdamW, overlap=wrapping == "overlap"
        )
    plan = budget and memory.fit(model, budget)
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        optimizer.zero_grad()
        case.step(model)
        optimizer.step()
    assert not plan or totals(plan)["recomputed"] != "-"
    return case.model.state_dict()


def _with_and_without_a_budget(_, wrapping):
    assert_identical(_trained(wrapping, "30%"), _trained(wrapping, None))


@pytest.mark.parametrize("wrapping", ["ddp", "sharded", "overlap"])
def test_replicas_train_to_the_same_bits(wrapping):
    on_ranks(_with_and_without_a_budget, 2, wrapping)


def _with_freed_gradients(_):
    """The gradients take 4 MiB in all."""
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(16)))
    optimizer = scrimp.distributed.ShardedOptimizer(
        model.parameters(), scrimp.optim.SGD, overlap=True, free_gradients=True, bucket_size=1 << 17
    )
    memory.fit(model, budget := 2 << 20)

    def step():
        model(torch.randn(4, 256)).sum().backward()

    for _ in range(2):
        step()
        optimizer.step()
    assert profiled_peak(step) <= TOLERANCE * budget
    optimizer.step()
    with pytest.raises(memory.BudgetError, match="for gradients"), optimizer.no_sync():
        step()


def test_gradients_that_overlap_frees_are_not_charged():
    on_ranks(_with_freed_gradients, 2)
