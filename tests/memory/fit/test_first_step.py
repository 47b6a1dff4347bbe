"""A first step measures itself with the profiler, so here the operating system is the judge."""

import torch

from bench.memory import models
from bench.memory.peak import peak_rise
from bench.ranks import on_ranks
from scrimp import memory
from tests.memory.fit import zoo
from tests.memory.fit.helpers import TOLERANCE, Case


def _shares_of_budget(device):
    torch.set_num_threads(1)
    image = torch.randn(8, 8, 128, 128)
    u_net = Case(zoo.UNet(), lambda model, _: model(image=image)["mask"].sum())
    chain, shares = models.chain(device, 8192, 32), {}
    for name, case, share in (("u-net", u_net, 0.7), ("chain", chain, 0.06)):
        # Code that runs for the first time is paged in, and Linux counts that too.
        plan = memory.fit(case.model, "80%")
        case.step()
        plan.remove()
        plain = peak_rise(case.step, device)
        for budget in (int(share * plain), f"{share:.0%}"):
            memory.fit(case.model, budget)
            shares[name, budget] = (
                max(peak_rise(case.step, device) for _ in range(2)) / plain / share
            )
    return shares


def test_the_budget_holds_from_the_first_step(monkeypatch):
    # The new process hands freed tensors back to Linux, so that reuse cannot hide a peak.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    shares = on_ranks(_shares_of_budget, 1, torch.device("cpu"))
    assert all(0.7 < share <= TOLERANCE for share in shares.values()), shares
