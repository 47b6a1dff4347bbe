"""`memory.fit` against a plain step and checkpoints: peaks, times, and its own overheads."""

import argparse
import importlib.util
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from bench.memory import budget_limits, budget_plot, models
from bench.memory.budget_contenders import Peaks, build
from bench.memory.drift import Timing, between_baselines
from bench.memory.peak import keeping_memory, peak_rise, returning_memory
from bench.ranks import on_ranks
from scrimp.bench.report import Row, writable_file
from scrimp.bench.timing import seconds_a_call

_SHARES = (70, 50, 35, 25, 18, 13)
_COMPARISONS: dict[str, tuple[Callable[[torch.device], models.Workload], list[str]]] = {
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    cases = [*_COMPARISONS, *_LIMITS]
    parser.add_argument("--budget-cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--budget-rounds", type=int, default=5, help="0 measures only peaks")
    parser.add_argument(
        "--budget-timed", nargs="+", metavar="CONTENDER", help="times only these, beside plain"
    )
    parser.add_argument(
        "--budget-peaks", type=writable_file, metavar="FILE", help="keeps peaks for a later run"
    )
    parser.add_argument("--budget-plot", type=writable_file, metavar="FILE", help="draws the curve")


def run(arguments: argparse.Namespace) -> list[Row]:
    if arguments.budget_plot:
        if "curve" not in arguments.budget_cases or arguments.budget_rounds < 1:
            raise SystemExit("--budget-plot needs the case `curve`, and at least one round")
        if not importlib.util.find_spec("matplotlib"):
            raise SystemExit("--budget-plot needs matplotlib: pip install 'scrimp[plot]'")
    rows: list[Row] = []
    for case in arguments.budget_cases:
        print(f"measuring {case}", file=sys.stderr)
        if case in _LIMITS:
            rows += _LIMITS[case](arguments.device)
            continue
        peaks = _remembered_peaks(case, arguments.device, arguments.budget_peaks)
        rounds, names = arguments.budget_rounds, arguments.budget_timed or _COMPARISONS[case][1]
        if unknown := set(names) - set(_COMPARISONS[case][1]):
            raise SystemExit(f"{case} has no {unknown}; choose among {_COMPARISONS[case][1]}")
        times = {}
        if rounds:
            with keeping_memory():
                found = on_ranks(_times, 1, arguments.device, case, names, peaks, rounds)
            times = {name: Timing(*values) for name, values in found.items()}
        rows += (_row(case, name, peaks, times) for name in peaks)
        if case == "curve" and arguments.budget_plot:
            budget_plot.draw(peaks, times, arguments.budget_plot)
    return rows


def _row(case: str, name: str, peaks: Peaks, times: dict[str, Timing]) -> Row:
    (first, later, budget), timing = peaks[name], times.get(name)
    return {
        "op": case,
        "contender": name,
        "ms": 1e3 * timing.seconds if timing else None,
        "peak, MiB": later / 2**20,
        "% of plain": 100 * later / peaks["plain"][1],
        "% more time": 100 * (timing.ratio - 1) if timing else None,
        "least": 100 * (timing.least - 1) if timing else None,
        "most": 100 * (timing.most - 1) if timing else None,
        "% of budget": 100 * later / budget if budget else None,
        "first step, % of budget": 100 * first / budget if budget else None,
    }


def _remembered_peaks(case: str, device: torch.device, path: Path | None) -> Peaks:
    def known() -> dict[str, Peaks]:
        return dict(json.loads(path.read_text())) if path and path.exists() else {}

    if (key := f"{case} on {device}") in known():
        return known()[key]
    with returning_memory():
        peaks = on_ranks(_peaks, 1, device, case)
    if path:
        path.write_text(json.dumps(known() | {key: peaks}))
    return peaks


def _workload(case: str, device: torch.device) -> models.Workload:
    torch.manual_seed(0)
    workload = _COMPARISONS[case][0](device)
    workload.step()  # From here on the gradients are allocated.
    return workload


def _peaks(device: torch.device, case: str) -> Peaks:
    workload = _workload(case, device)
    plain = peak_rise(workload.step, device)
    peaks = {"plain": [plain, plain, 0]}
    for name in _COMPARISONS[case][1]:
        step, budget = build(name, workload, peaks)
        peaks[name] = [peak_rise(step, device), peak_rise(step, device), budget]
    return peaks


def _times(
    device: torch.device, case: str, names: list[str], peaks: Peaks, rounds: int
) -> dict[str, list[float]]:
    workload = _workload(case, device)
    steps: dict[str, Callable[[], None]] = {"plain": workload.step}
    for name in names:
        steps[name], budget = build(name, workload, peaks)
        # A budget's search is at the start of its second step.
        for _ in range(2 if budget else 1):
            steps[name]()
    timers = {name: partial(seconds_a_call, step, device) for name, step in steps.items()}
    return {name: list(each) for name, each in between_baselines(timers, "plain", rounds).items()}
