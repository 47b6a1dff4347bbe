"""Judges that share nothing with `fit`: a plain twin of the model, and torch's profiler."""

import copy
import gc
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from scrimp import memory

TOLERANCE = 1.03


@dataclass
class Case:
    model: nn.Module
    loss: Any
    """Takes the model and the step's number."""
    share: float = 0.5
    """Of the plain peak: a budget that can be met, but not by keeping everything."""

    def step(self, model=None, number=0):
        loss = self.loss(self.model if model is None else model, number)
        loss.backward()
        return loss.detach()


def allocations(work):
    """The peak of what `work` allocates, and its largest allocation, in bytes."""
    gc.collect()  # Garbage that was freed during the work would lower the count.
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(itertools.accumulate(sizes, initial=0)), max(sizes, default=0)


def profiled_peak(work):
    return allocations(work)[0]


def plain_peak(case):
    """With the gradients already allocated."""
    case.step()
    return profiled_peak(case.step)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def state_of(model):
    gradients = {f"{n}.grad": p.grad for n, p in model.named_parameters() if p.grad is not None}
    return {**model.state_dict(), **gradients, "random state": torch.get_rng_state()}


def assert_exact(case, budget, *, steps=3, run=Case.step, **options):
    """Each step has to leave the model and the random state as its plain twin's does."""
    twin = copy.deepcopy(case.model)
    for param, copied in zip(case.model.parameters(), twin.parameters(), strict=True):
        copied.grad = copy.deepcopy(param.grad)
    plan = memory.fit(case.model, budget, **options)
    for number in range(steps):
        outcomes = []
        for model in (case.model, twin):
            model.zero_grad(set_to_none=False)
            torch.manual_seed(number)
            outcomes.append({"result": run(case, model, number), **state_of(model)})
        assert_identical(*outcomes)
    return plan


def totals(plan):
    """The last row of the report's table, by column."""
    header, *rows = (line.split("  ") for line in plan.report().splitlines())
    [total] = (row for row in rows if row[0] == "total")
    names, cells = ([cell.strip() for cell in row[1:] if cell] for row in (header, total))
    return dict(zip(names, cells, strict=True))
