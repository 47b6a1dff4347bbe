"""Explains a schedule to the user: as a table, as a plot, or as the reason for a refusal."""

import math
import re
from collections import Counter, defaultdict
from os import PathLike

from scrimp._planner import (
    ABSENT,
    FORWARD,
    LOSSY,
    PACKED,
    RAW,
    REPLAY,
    REPLAY_IN_PLACE,
    STAGE,
    SWAPPED,
    Effort,
)
from scrimp._table import aligned
from scrimp.memory._planning.budget import BudgetError, Limit, size_text
from scrimp.memory._planning.schedule import Planner, Schedule, StartState
from scrimp.memory._profile.trace import Trace

NOTHING_YET = "No step has run under this budget yet, so there is no plan to show."

_COLUMNS = {
    RAW: "kept",
    ABSENT: "recomputed",
    PACKED: "packed",
    SWAPPED: "swapped",
    LOSSY: "compressed",
}
_MOST_ROWS = 12


def table(schedule: Schedule, limit: Limit) -> str:
    trace = schedule.planner.trace
    saved = {index for uses in trace.uses for index in uses}
    by_module: dict[str, Counter[int]] = defaultdict(Counter)
    for index, (value, form) in enumerate(zip(trace.values, schedule.forms, strict=True)):
        if index in saved or (form != ABSENT and index not in schedule.start.pinned):
            # Repeated blocks share a row.
            name = re.sub(r"(?<![^.])\d+(?![^.])", "*", trace.ops[value.op].module)
            by_module[name or "(top level)"][form] += value.nbytes
    largest = sorted(by_module, key=lambda name: -by_module[name].total())[:_MOST_ROWS]
    rows = {name: sizes for name, sizes in by_module.items() if name in largest and sizes.total()}
    if len(by_module) > len(largest):
        others = [sizes for name, sizes in by_module.items() if name not in largest]
        rows[f"{len(others)} more"] = sum(others, Counter())
    rows["total"] = sum(by_module.values(), Counter())

    forms = [form for form in _COLUMNS if form != LOSSY or schedule.planner.context.forms.precision]
    lines = [["module", *(_COLUMNS[form] for form in forms)]]
    for name, sizes in rows.items():
        lines.append([name, *(size_text(sizes[form]) if sizes[form] else "-" for form in forms)])

    plain = sum(op.seconds for op in trace.ops) + sum(n.cost.seconds for n in trace.nodes if n.cost)
    unplanned = size_text(schedule.planner.problem(schedule.start).unplanned_peak())
    peak, budget = size_text(schedule.peak), size_text(schedule.budget)
    basis, sharded = _basis(trace, schedule.budget, limit), schedule.planner.context.units.reserve
    return "\n".join(
        [
            *aligned(lines, left=[0]),
            "",
            *([f"the budget is {basis}"] if basis else []),
            *([f"FSDP's weights, gradients and buffers take {size_text(sharded)}"] * bool(sharded)),
            *schedule.planner.context.flight.explanation(),
            f"predicted peak: {peak} of a budget of {budget}; {unplanned} without a plan",
            f"predicted time: {1000 * (plain + schedule.seconds):.1f} ms, "
            f"{schedule.seconds / (plain or 1):.1%} more than without a plan",
        ]
    )


def _basis(trace: Trace, budget: int, limit: Limit) -> str:
    """What a percentage is a share of. Nothing for a budget in bytes."""
    if not limit.share:
        return ""
    whole = f"{size_text(budget / limit.share)}, the peak of the largest step so far"
    text = f"{100 * limit.share:g}% of {whole if limit.share < 1 else 'the peak'} without a plan"
    return text + ", but with the model's own checkpointing on" * trace.has_checkpoints


def plot(schedule: Schedule, path: str | PathLike[str]) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Plan.plot needs matplotlib; run `pip install matplotlib`") from error
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    unplanned = schedule.planner.fastest(schedule.start, Limit(share=1.0), Effort.GRID)
    for label, shown in (("without a plan", unplanned), ("planned", schedule)):
        axes.step(*_memory_over_time(shown), where="post", label=label)
    axes.axhline(schedule.budget / 2**20, color="gray", linestyle="--", label="budget")
    axes.set(xlabel="predicted time, ms", ylabel="memory, MiB", ylim=0)
    axes.legend()
    figure.savefig(path)


def _memory_over_time(schedule: Schedule) -> tuple[list[float], list[float]]:
    trace = schedule.planner.trace
    stage_seconds: dict[int, float] = defaultdict(float)
    for node in trace.nodes:
        stage_seconds[node.stage] += node.cost.seconds if node.cost else 0
    times, levels, now = [], [], 0.0
    for action, target, live in schedule.timeline:
        if action == STAGE:
            seconds = stage_seconds[target]
        elif action in (FORWARD, REPLAY, REPLAY_IN_PLACE) and target < len(trace.ops):
            seconds = trace.ops[target].seconds
        else:
            continue
        times.append(1000 * now)
        levels.append((live + schedule.planner.fixed_bytes) / 2**20)
        now += seconds
    return times, levels


def refusal(planner: Planner, start: StartState, budget: int, limit: Limit) -> BudgetError:
    """Says why the budget cannot be met, and what can."""
    # Costs that are still guesses are those of small nodes, or of a step under the user's profiler.
    schedule = planner.lowest(start, budget)
    aside = 0 if limit.share else planner.context.flight.gradient_bytes
    # A first step has no schedule to follow yet, so it needs a little more than this one's peak.
    lowest, budget = math.ceil(1.02 * schedule.peak) + aside, budget + aside
    message = (
        f"a budget of {size_text(budget)} cannot be met: the lowest reachable peak is "
        f"{size_text(lowest, round_up=True)} ({lowest} bytes), set by {_explain_peak(schedule)}. "
    )
    message += "".join(f"Here {line}. " for line in planner.context.flight.explanation()[:1])
    held = sum(planner.trace.values[index].nbytes for index in start.pinned)
    if held > 0.05 * lowest:
        freed = planner.lowest(start._replace(pinned=frozenset()), budget).peak
        if freed < 0.95 * schedule.peak:
            message += (
                f"It is {size_text(1.02 * freed, round_up=True)} if the program drops the "
                "forward's outputs before the backward. "
            )
    if basis := _basis(planner.trace, budget, limit):
        message += f"The budget is {basis}. "
    if planner.trace.has_checkpoints:
        message += (
            "memory.fit cannot plan inside a checkpoint, so turn checkpointing off, as "
            "gradient_checkpointing_disable() does in transformers. Or else raise the budget"
        )
    elif limit.share:
        share = min(100, math.ceil(100 * limit.share * lowest / max(1, budget)))
        message += f'Raise the share to "{share}%", pass bytes, or start with the largest batch'
    else:
        message += "Raise the budget, or use a smaller batch"
    return BudgetError(message, budget, lowest)


def _explain_peak(schedule: Schedule) -> str:
    trace = schedule.planner.trace
    position = max(range(len(schedule.timeline)), key=lambda i: schedule.timeline[i][2])
    action, target, _ = schedule.timeline[position]
    parts = {}
    if action in (FORWARD, REPLAY, REPLAY_IN_PLACE):
        op = trace.ops[min(target, len(trace.ops) - 1)]
        where = f"the {'forward' if action == FORWARD else 'recomputation'} of {op.label}"
        made = sum(v.nbytes for v in trace.values if v.op == target and v.overwrites < 0)
        parts["its inputs and outputs"] = made + sum(trace.values[i].nbytes for i in {*op.inputs})
        parts["its temporaries"] = op.cost.scratch if op.cost and op.cost.is_measured else 0
    if action != FORWARD:
        index = next(t for a, t, _ in schedule.timeline[position:] if a == STAGE)
        base, extra, tallest = schedule.stages[index]
        parts["gradients"] = base - schedule.start.held_elsewhere
        if action not in (REPLAY, REPLAY_IN_PLACE):
            node = trace.nodes[tallest]
            module = trace.ops[node.op].module if node.op >= 0 else ""
            where = f"{node.name} in {module or 'the model'}"
            parts["its saved tensors"] = trace.used_bytes(index)
            parts["its results and temporaries"] = extra
    rest = schedule.peak - sum(parts.values())
    parts["other tensors that the program holds or that cannot be made again"] = rest
    listed = (f"{size_text(n)} for {what}" for what, n in parts.items() if n > schedule.peak // 100)
    return f"{where}: {', '.join(listed)}"
