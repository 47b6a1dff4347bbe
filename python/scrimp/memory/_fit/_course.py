"""Asks the planner for a course."""

import math
from collections.abc import Callable

from scrimp import _planner
from scrimp._planner import (
    FORWARD,
    FREE,
    LOAD,
    RAW,
    STAGE,
    SWAPPED,
    Effort,
)
from scrimp.memory._fit._budget import Limit
from scrimp.memory._fit._trace import Situation, Stage, Trace

# Room for what is not a tensor, if the budget has it: more in a step that is also being measured.
_USABLE = {False: 0.99, True: 0.94}
_LESSER_CAUTIONS = (0.9, 0.5, 0.0)
LOSS_COPIES = 5
"""About what a loss makes of the outputs. A plan leaves room for it where that is cheap."""


class Course:
    """A plan for one trace and budget, arranged for a step to follow."""

    def __init__(
        self,
        trace: Trace,
        situation: Situation,
        budget: int,
        result: _planner.Result,
        stages: list[Stage],
        window: int = 0,
    ) -> None:
        self.trace, self.situation, self.budget, self.stages = trace, situation, budget, stages
        self.peak, self.seconds, self.forms = (
            result.peak + trace.fixed,
            result.seconds,
            result.forms(),
        )
        self.window = window
        self.timeline = result.instructions()
        self.forward_live = [live for action, _, live in self.timeline if action == FORWARD]
        self.instructions = [row[:2] for row in self.timeline if row[0] != FORWARD]
        self.stage_ends: list[int] = []
        for position, (action, _) in enumerate(self.instructions):
            if action == STAGE:
                self.stage_ends.append(position + 1)
            elif action == FREE and self.stage_ends and self.stage_ends[-1] == position:
                self.stage_ends[-1] += 1
        self.swapped_loads = [
            i for a, i in self.instructions if a == LOAD and self.forms[i] == SWAPPED
        ]
        self.is_plain = all(action in (STAGE, FREE) for action, _ in self.instructions)

        self.saved_counts = [count for _, _, count in trace.saves]
        self.holds = {index for index, form in enumerate(self.forms) if form >= RAW}
        self.stashings = sorted(
            (math.inf if value.released is None else value.released, index)
            for index, (value, form) in enumerate(zip(trace.values, self.forms, strict=True))
            if form > RAW
        )
        """The values to convert, each after the op at which the program lets go of it."""

    @property
    def fits(self) -> bool:
        return self.peak <= self.budget


def find_course(
    trace: Trace,
    situation: Situation,
    limit: Limit,
    effort: Effort,
    rehearse: Callable[[int], Situation] | None = None,
) -> Course:
    """The fastest that fits, or else the lowest.

    Guessed costs get less allowance only if nothing fits otherwise, and `rehearse`, which measures
    them, has not helped.
    """

    def attempt(caution: float, usable: float, *, is_last: bool = False) -> Course | None:
        budget = limit.given(trace.unplanned_peak(situation) if limit.share else 0)
        spare = max((1 - usable) * budget, min(trace.tape_bytes, budget / 16)) if usable < 1 else 0
        room = 1 << 62 if limit.share >= 1 else max(0, int(budget - spare) - trace.fixed)
        # With no room to spare, each copy is waited for.
        window = trace.setting.stasher.window(budget) if usable < 1 else 0
        stages = trace.stages(situation, room, caution)
        if not is_last and stage_floor(trace, stages) > room:
            return None
        graph = trace.graph(situation, stages, window, caution)
        if usable < 1 and situation.present is None and graph.unplanned_peak() > room:
            loss = min(LOSS_COPIES * trace.output_bytes(), budget // 3)
            stages[0] = stages[0]._replace(extra=max(stages[0].extra, loss - stages[0].base))
            graph = trace.graph(situation, stages, window, caution)
        result = graph.search(room, effort)
        if result.peak > room and not is_last:
            return None
        if limit.share >= 1:
            budget = max(budget, result.peak + trace.fixed)
        return Course(trace, situation, budget, result, stages, window)

    if (
        situation.present is None
        and not limit.share
        and plain_peak(trace, situation) <= limit.nbytes
    ):
        # A step that needs no plan keeps no tape, and so needs no room to spare.
        usable = 1.0
    else:
        usable = _USABLE[situation.present is not None]
    course = attempt(math.inf, usable)
    if course is None and rehearse is not None:
        situation = rehearse(limit.given(trace.unplanned_peak(situation)))
        course = attempt(math.inf, usable)
    course = course or attempt(math.inf, 1.0)
    for caution in _LESSER_CAUTIONS:
        course = course or attempt(caution, 1.0, is_last=not caution)
    assert course is not None
    return course


def plain_peak(trace: Trace, situation: Situation) -> int:
    """With every guess allowed in full."""
    stages = trace.stages(situation, 0, math.inf)
    return trace.graph(situation, stages, 0, math.inf).unplanned_peak() + trace.fixed


def stage_floor(trace: Trace, stages: list[Stage]) -> int:
    """No plan gets below what a single node needs."""
    return max(base + extra + trace.own_bytes(i) for i, (base, extra, _) in enumerate(stages))


def lowest_course(trace: Trace, situation: Situation, budget: int, caution: float) -> Course:
    whole = Situation(situation.new_gradients, situation.pinned, situation.held_elsewhere)
    stages = trace.stages(whole, 0, caution)
    result = trace.graph(whole, stages, 0, caution).search(0, Effort.GRID)
    return Course(trace, whole, budget, result, stages)
