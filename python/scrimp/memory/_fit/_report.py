"""Shows a course: as a table, or as a plot of memory over the step."""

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
from scrimp.memory._fit._budget import Limit, size_text
from scrimp.memory._fit._course import Course, find_course

NOTHING_YET = "No step has run under this budget yet, so there is no plan to show."

_COLUMNS = {
    RAW: "kept",
    ABSENT: "recomputed",
    PACKED: "packed",
    SWAPPED: "swapped",
    LOSSY: "compressed",
}
_MOST_ROWS = 12


def table(course: Course) -> str:
    trace = course.trace
    saved = {index for uses in trace.uses for index in uses}
    by_module: dict[str, Counter[int]] = defaultdict(Counter)
    for index, (value, form) in enumerate(zip(trace.values, course.forms, strict=True)):
        if index in saved or (form != ABSENT and index not in course.situation.pinned):
            # Repeated blocks share a row.
            name = re.sub(r"(?<![^.])\d+(?![^.])", "*", trace.ops[value.op].module)
            by_module[name or "(top level)"][form] += value.nbytes
    largest = sorted(by_module, key=lambda name: -by_module[name].total())[:_MOST_ROWS]
    rows = {name: sizes for name, sizes in by_module.items() if name in largest and sizes.total()}
    if len(by_module) > len(largest):
        others = [sizes for name, sizes in by_module.items() if name not in largest]
        rows[f"{len(others)} more"] = sum(others, Counter())
    rows["total"] = sum(by_module.values(), Counter())

    forms = [form for form in _COLUMNS if form != LOSSY or trace.setting.stasher.precision]
    lines = [["module", *(_COLUMNS[form] for form in forms)]]
    for name, sizes in rows.items():
        lines.append([name, *(size_text(sizes[form]) if sizes[form] else "-" for form in forms)])
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    text = [
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines
    ]

    plain = sum(op.seconds for op in trace.ops) + sum(n.cost.seconds for n in trace.nodes if n.cost)
    unplanned = trace.unplanned_peak(course.situation)
    return "\n".join(
        [
            *text,
            "",
            f"predicted peak: {size_text(course.peak)} of a budget of {size_text(course.budget)}; "
            f"{size_text(unplanned)} without a plan",
            f"predicted time: {1000 * (plain + course.seconds):.1f} ms, "
            f"{course.seconds / (plain or 1):.1%} more than without a plan",
        ]
    )


def plot(course: Course, path: str | PathLike[str]) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Plan.plot needs matplotlib; run `pip install matplotlib`") from error
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    unplanned = find_course(course.trace, course.situation, Limit(share=1.0), Effort.GRID)
    for label, shown in (("without a plan", unplanned), ("planned", course)):
        axes.step(*_memory_over_time(shown), where="post", label=label)
    axes.axhline(course.budget / 2**20, color="gray", linestyle="--", label="budget")
    axes.set(xlabel="predicted time, ms", ylabel="memory, MiB", ylim=0)
    axes.legend()
    figure.savefig(path)


def _memory_over_time(course: Course) -> tuple[list[float], list[float]]:
    trace = course.trace
    stage_seconds: dict[int, float] = defaultdict(float)
    for node in trace.nodes:
        stage_seconds[node.stage] += node.cost.seconds if node.cost else 0
    times, levels, now = [], [], 0.0
    for action, target, live in course.timeline:
        if action == STAGE:
            seconds = stage_seconds[target]
        elif action in (FORWARD, REPLAY, REPLAY_IN_PLACE) and target < len(trace.ops):
            seconds = trace.ops[target].seconds
        else:
            continue
        times.append(1000 * now)
        levels.append((live + trace.fixed) / 2**20)
        now += seconds
    return times, levels
