"""The largest batch in a budget, and what recording and searching cost on the host."""

import time
from collections.abc import Callable
from typing import Any

import torch

from bench.memory import models
from bench.memory.peak import peak_rise
from bench.ranks import on_ranks
from scrimp import memory
from scrimp._torch_private import DispatchMode
from scrimp.bench.report import Row
from scrimp.bench.timing import interleaved_medians

_PLAIN_BATCH = 8


def largest_batch(device: torch.device) -> list[Row]:
    return on_ranks(_largest_batch, 1, device)


def _largest_batch(device: torch.device) -> list[Row]:
    """The budget is what a plain step of ResNet-50 needs for `_PLAIN_BATCH` images."""
    plain = models.resnet50(device, _PLAIN_BATCH)
    plain.step()
    budget = peak_rise(plain.step, device)
    batch, allowed = _PLAIN_BATCH, 1
    while True:
        trial = models.resnet50(device, batch)
        trial.model = plain.twin().model
        memory.fit(trial.model, allowed)
        try:
            peaks = [peak_rise(trial.step, device) for _ in range(2)]
            break
        except memory.BudgetError as error:
            # The first attempt is meant to fail, and tells how much each image needs.
            batch, allowed = batch * budget // error.lowest, budget
    return [
        {
            "op": "resnet50",
            "contender": f"fit, batch {batch} in the plain peak of {_PLAIN_BATCH}",
            "peak, MiB": peaks[1] / 2**20,
            "% of budget": 100 * peaks[1] / budget,
            "first step, % of budget": 100 * peaks[0] / budget,
        }
    ]


class _Counting(DispatchMode):
    """The least that any dispatch mode costs."""

    count = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **(kwargs or {}))


def recording(device: torch.device) -> list[Row]:
    """The forward of a BERT so small that its time is all the host's."""
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32, "vocab_size": 50}
    plain = models.bert(device, 2, 8, **sizes)
    plain.step()

    def under_a_mode() -> int:
        with _Counting() as mode:  # type: ignore[no-untyped-call]
            plain.loss(plain.model)
        return int(mode.count)

    def under(budget: str) -> Callable[[], object]:
        twin = plain.twin()
        memory.fit(twin.model, budget)
        twin.step()
        return lambda: twin.loss(twin.model)

    forwards: dict[str, Callable[[], object]] = {
        "plain": lambda: plain.loss(plain.model),
        "an empty dispatch mode": under_a_mode,
        "fit, recording": under("50%"),
        "fit, already met": under("2MiB"),
        "fit, ample": under("1GiB"),
    }
    times, ops = interleaved_medians(forwards, device, 200), under_a_mode()
    return [
        {
            "op": f"forward of {ops} ops",
            "contender": name,
            "ms": 1e3 * seconds,
            "us more an op": 1e6 * (seconds - times["plain"]) / ops,
        }
        for name, seconds in times.items()
    ]


def search(device: torch.device) -> list[Row]:
    """Each layer of the chain is two ops. A report runs the search that a second step would."""
    rows: list[Row] = []
    for ops in (2_000, 20_000):
        for budget in ("50%", "2%"):
            workload = models.chain(device, 64, 16, ops // 2)
            workload.step()
            plan = memory.fit(workload.model, budget)
            workload.step()
            start = time.perf_counter()
            plan.report()
            ms = 1e3 * (time.perf_counter() - start)
            rows.append({"op": f"search over {ops} ops", "contender": f"fit {budget}", "ms": ms})
    return rows
