"""Says why a budget cannot be met, and what can."""

import math
from dataclasses import replace

from scrimp._planner import FORWARD, REPLAY, REPLAY_IN_PLACE, STAGE
from scrimp.memory._fit._budget import BudgetError, size_text
from scrimp.memory._fit._course import Course, lowest_course
from scrimp.memory._fit._trace import Situation, Trace


def refusal(trace: Trace, situation: Situation, budget: int) -> BudgetError:
    # Guesses that are left belong to small nodes, or to a step that the profiler kept from us.
    course = lowest_course(trace, situation, budget, 0)
    # The step that finds this course out starts from elsewhere, and needs a little more.
    lowest = math.ceil(1.02 * course.peak)
    message = (
        f"a budget of {size_text(budget)} cannot be met: the lowest reachable peak is "
        f"{size_text(lowest, round_up=True)} ({lowest} bytes), set by {_explain_peak(course)}. "
    )
    held = sum(trace.values[index].nbytes for index in situation.pinned)
    if held > 0.05 * lowest:
        freed = lowest_course(trace, replace(situation, pinned=frozenset()), budget, 0).peak
        if freed < 0.95 * course.peak:
            message += (
                f"It is {size_text(1.02 * freed, round_up=True)} if the program drops the "
                "forward's outputs before the backward. "
            )
    return BudgetError(message + "Raise the budget, or use a smaller batch", budget, lowest)


def _explain_peak(course: Course) -> str:
    trace = course.trace
    position = max(range(len(course.timeline)), key=lambda i: course.timeline[i][2])
    action, target, _ = course.timeline[position]
    parts = {}
    if action == FORWARD or action in (REPLAY, REPLAY_IN_PLACE):
        op = trace.ops[min(target, len(trace.ops) - 1)]
        where = f"the {'forward' if action == FORWARD else 'recomputation'} of {op.label}"
        made = sum(v.nbytes for v in trace.values if v.op == target and v.overwrites < 0)
        parts["its inputs and outputs"] = made + sum(trace.values[i].nbytes for i in {*op.inputs})
        parts["its temporaries"] = op.cost.scratch if op.cost and op.cost.is_measured else 0
    if action != FORWARD:
        index = next(t for a, t, _ in course.timeline[position:] if a == STAGE)
        stage = course.stages[index]
        parts["gradients"] = stage.base - course.situation.held_elsewhere
        if action not in (REPLAY, REPLAY_IN_PLACE):
            node = trace.nodes[stage.node]
            module = trace.ops[node.op].module if node.op >= 0 else ""
            where = f"{node.name} in {module or 'the model'}"
            parts["its saved tensors"] = trace.own_bytes(index)
            parts["its results and temporaries"] = stage.extra
    parts["other tensors that the program holds or that cannot be made again"] = course.peak - sum(
        parts.values()
    )
    listed = (f"{size_text(n)} for {what}" for what, n in parts.items() if n > course.peak // 100)
    return f"{where}: {', '.join(listed)}"
