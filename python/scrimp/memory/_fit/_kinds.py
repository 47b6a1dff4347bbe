"""Remembers, for each kind of call, its latest trace and the courses found for it."""

import operator
from collections import OrderedDict
from dataclasses import dataclass, field

from scrimp._planner import Effort
from scrimp.memory._fit._budget import Limit
from scrimp.memory._fit._course import Course, find_course, plain_peak
from scrimp.memory._fit._meter import can_count_memory
from scrimp.memory._fit._models import Signature
from scrimp.memory._fit._trace import Situation, Trace

_MOST_KINDS = 64
_MOST_COURSES = 4
_LONGEST_PROBATION = 64
# Smaller inputs may bring other kernels, with other temporaries.
_LENDABLE_SHARE = 0.9


@dataclass
class Kind:
    """Calls that look alike from outside. Their paths may still depend on the data."""

    trace: Trace | None = None
    surprises: int = 0
    """How often a step has left the course that it began on."""
    streak: int = 0
    courses: dict[Situation, Course] = field(default_factory=dict)
    _plain_peak: tuple[Situation, int] | None = None

    def keep(self, trace: Trace, *, is_surprise: bool) -> None:
        old = self.trace
        is_same = old is not None and [op.key for op in old.ops] == [op.key for op in trace.ops]
        self.trace, self.streak = trace, 1 + self.streak * is_same
        self.surprises += is_surprise
        self.courses.clear()
        self._plain_peak = None

    def foreseeable_trace(self) -> Trace | None:
        """A search is wasted on a path that will not recur, so each surprise doubles the wait."""
        trace = self.trace
        if trace is None or not (trace.has_run and trace.is_repeatable):
            return None
        if not trace.is_measured and can_count_memory(trace.setting.device):
            return None
        return trace if self.streak >= min(2**self.surprises // 2, _LONGEST_PROBATION) else None

    def course(self, limit: Limit, effort: Effort, situation: Situation) -> Course:
        assert self.trace is not None
        course = self.courses.get(situation)
        if course is None or not (limit.share or _still_suits(course, limit.nbytes)):
            if len(self.courses) >= _MOST_COURSES:
                self.courses.clear()
            course = self.courses[situation] = find_course(self.trace, situation, limit, effort)
        return course

    def course_to_lend(self, limit: Limit) -> Course | None:
        """Its course, if that is to keep everything, with room to spare. It never searches."""
        assert self.trace is not None
        situation = self.trace.situation()
        if self._plain_peak is None or self._plain_peak[0] != situation:
            self._plain_peak = situation, plain_peak(self.trace, situation)
        if limit.share < 1 and self._plain_peak[1] > _LENDABLE_SHARE * limit.nbytes:
            return None
        course = self.course(limit, Effort.GRID, situation)
        return course if course.is_plain else None


def _still_suits(course: Course, budget: int) -> bool:
    """Free memory drifts from step to step, which is no reason to search again."""
    is_close = course.is_plain or budget <= 1.1 * course.budget
    return budget == course.budget or (course.fits and course.peak <= budget and is_close)


class Kinds:
    def __init__(self) -> None:
        self._kinds: OrderedDict[Signature, Kind] = OrderedDict()

    def __getitem__(self, signature: Signature) -> Kind:
        kind = self._kinds.setdefault(signature, Kind())
        self._kinds.move_to_end(signature)
        if len(self._kinds) > _MOST_KINDS:
            self._kinds.popitem(last=False)
        return kind

    def next_larger(self, signature: Signature) -> Kind | None:
        """For a new kind: the smallest with a settled path whose inputs are nowhere smaller."""
        if signature in self._kinds:
            return None
        larger = [
            known
            for known, kind in self._kinds.items()
            if known.rest == signature.rest
            and all(map(operator.ge, known.sizes, signature.sizes))
            and kind.foreseeable_trace()
            and not kind.surprises
        ]
        return self[min(larger, key=lambda known: sum(known.sizes))] if larger else None
