"""`memory.fit` against a plain step and checkpoints: peaks, times, and its own overheads."""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

from bench.memory import budget_limits, budget_plot, models
from bench.memory.contender import Contender, Make, tensor_peak
from bench.memory.drift import Timing, between_baselines
from scrimp.bench.report import Row, picture_file, positive

_SHARES = (70, 50, 35, 25, 18, 13)
_COMPARISONS: dict[str, tuple[Make, list[str]]] = {
    "resnet50": (models.resnet50, ["checkpoint", "fit 110", "fit 60", "fit checkpoint"]),
    "bert": (models.bert, ["checkpoint", "fit 110", "fit 50", "fit 25", "fit checkpoint"]),
    "gpt2": (models.gpt2, ["checkpoint", "fit checkpoint"]),
    "chain": (models.chain, ["fit 6", "fit 110"]),
    "curve": (
        models.small_bert,
        [
            *("checkpoint", "selective", "fit 110"),
            *(f"{search} {share}" for search in ("fit", "grid") for share in _SHARES),
            *(f"compile {share}" for share in (100, 50, 20, 5)),
        ],
    ),
}
_LIMITS = {
    "batch": budget_limits.largest_batch,
    "recording": budget_limits.recording,
    "search": budget_limits.search,
}


class _Outcome(NamedTuple):
    first_peak: int
    """Of its first two steps, which measure and search under a budget."""
    peak: int
    """Of the steps that were timed."""
    budget: int
    timing: Timing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    cases = [*_COMPARISONS, *_LIMITS]
    parser.add_argument("--budget-cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--budget-rounds", type=positive, default=5)
    parser.add_argument(
        "--budget-timed", nargs="+", metavar="CONTENDER", help="runs only these, beside plain"
    )
    parser.add_argument(
        "--budget-cpu-time", action="store_true", help="in place of the clock's, on a busy machine"
    )
    parser.add_argument("--budget-plot", type=picture_file, metavar="FILE", help="draws the curve")


def run(arguments: argparse.Namespace) -> Iterator[Row]:
    if arguments.budget_plot and "curve" not in arguments.budget_cases:
        raise SystemExit("--budget-plot needs the case `curve`")
    for case in arguments.budget_cases:
        print(f"measuring {case}", file=sys.stderr)
        if case in _LIMITS:
            yield from _LIMITS[case](arguments.device)
            continue
        make, offered = _COMPARISONS[case]
        if unknown := set(names := arguments.budget_timed or offered) - set(offered):
            raise SystemExit(f"{case} has no {unknown}; choose among {offered}")
        outcomes = _compare(make, names, arguments)
        yield from (_row(case, name, each, outcomes["plain"]) for name, each in outcomes.items())
        if case == "curve" and arguments.budget_plot:
            points = {name: (each.peak, each.timing.ratio) for name, each in outcomes.items()}
            budget_plot.draw(points, arguments.budget_plot)


def _row(case: str, name: str, outcome: _Outcome, plain: _Outcome) -> Row:
    first, later, budget, timing = outcome
    return {
        "op": case,
        "contender": name,
        "ms": 1e3 * timing.seconds,
        "peak, MiB": later / 2**20,
        "% of plain": 100 * later / plain.peak,
        "% more time": 100 * (timing.ratio - 1),
        "least": 100 * (timing.least - 1),
        "most": 100 * (timing.most - 1),
        "budget, MiB": budget / 2**20 if budget else None,
        "% of budget": 100 * later / budget if budget else None,
        "first steps, % of budget": 100 * first / budget if budget else None,
    }


def _compare(make: Make, names: list[str], arguments: argparse.Namespace) -> dict[str, _Outcome]:
    """A budget is a percentage of what a plain step allocates, or what checkpoints allocate."""
    device, allocated = arguments.device, cache(partial(tensor_peak, make, arguments.device))
    peaks: dict[str, list[int]] = defaultdict(list)
    plain_seconds: list[float] = []

    def step(contender: Contender, name: str) -> float:
        measured = contender.step()
        peaks[name].append(measured.peak)
        taken = measured.cpu_seconds if arguments.budget_cpu_time else measured.seconds
        if name == "plain":
            plain_seconds.append(taken)
        return taken

    outcomes = {}
    with Contender(make, device, "plain") as plain:
        first_peak = max(plain.step().peak for _ in range(2))
        for name in names:
            kind, _, amount = name.partition(" ")
            budget = 0
            if kind in ("fit", "grid"):
                is_share = amount.isdigit()
                budget = allocated("plain") * int(amount) // 100 if is_share else allocated(amount)
            with Contender(make, device, name, budget) as rival:
                first = max(rival.step().peak for _ in range(2))
                timers = {"plain": partial(step, plain, "plain"), name: partial(step, rival, name)}
                timing = between_baselines(timers, "plain", arguments.budget_rounds)[name]
            outcomes[name] = _Outcome(first, max(peaks[name]), budget, timing)
    timing = Timing(statistics.median(plain_seconds), 1, 1, 1)
    return {"plain": _Outcome(first_peak, max(peaks["plain"]), 0, timing), **outcomes}
