"""Carries out a course's backward, one stage at a time, as autograd asks for saved tensors."""

import weakref
from collections.abc import Sequence

from scrimp._planner import DISCARD, FREE, LOAD, RAW, REPLAY_IN_PLACE, STAGE, SWAPPED
from scrimp.memory._fit._course import Course
from scrimp.memory._fit._handles import Handle
from scrimp.memory._fit._replay import recover, replay, replaying
from scrimp.memory._fit._stash import Stash
from scrimp.memory._fit._tape import Tape
from scrimp.memory._fit._trace import NO_LOSS

# A node may ask for its tensors in another order than it saved them.
_NEARBY_STAGES = 4

HandlesByStage = Sequence[list[weakref.ref[Handle]]]


class Runner:
    def __init__(
        self, tape: Tape, stash: Stash, course: Course, handles: HandlesByStage, keeps_graph: bool
    ) -> None:
        self._tape, self._stash, self._course = tape, stash, course
        self._handles, self._keeps_graph = handles, keeps_graph
        self._position = 0
        self._served: list[weakref.ref[Handle]] = []
        self._loaded = self._prefetched = 0

    def advance(self, stage: int) -> None:
        """Makes what the stage uses, and hands it to the stage's handles."""
        end, tape = self._course.stage_ends[stage], self._tape
        if self._position >= end:
            return
        self.take_back()
        held = tape.held
        with replaying():
            while self._position < end:
                action, target = self._course.instructions[self._position]
                if action == FREE:
                    held.pop(target, None)
                elif action == STAGE:
                    self._serve(target, is_wanted=stage - target <= _NEARBY_STAGES)
                elif action == LOAD:
                    self._load(target)
                elif action == DISCARD:
                    is_spare = tape.is_replayable(target)
                    if target in self._stash and (is_spare or not self._keeps_graph):
                        self._stash.discard(target)
                else:
                    self._replay(target, action == REPLAY_IN_PLACE)
                self._position += 1
            self._prefetch()

    def take_back(self) -> None:
        """A graph that is kept does not let go of its handles, so their tensors would pile up."""
        for reference in self._served:
            if (handle := reference()) is not None and handle.is_used:
                handle.ready, handle.is_used = None, False
        self._served.clear()

    def _replay(self, op: int, in_place: bool) -> None:
        tape = self._tape
        for index, storage in replay(tape, tape.ops[op], tape.held, in_place=in_place).items():
            tape.held.setdefault(index, storage)

    def _serve(self, stage: int, is_wanted: bool) -> None:
        """A stage that this backward skips may run in another, and keeps what that will need."""
        tape = self._tape
        for reference in self._handles[stage]:
            if (handle := reference()) is not None and handle.ready is None:
                index = handle.buffer.value
                if is_wanted or not tape.ops[tape.values[index].op].is_pure:
                    handle.ready = tape.held.get(index)
                    self._served.append(reference)

    def _load(self, index: int) -> None:
        # What turned out not to be a mask was never packed, and may have been freed since.
        self._tape.held[index] = recover(self._tape, self._stash, index)
        if self._course.forms[index] == SWAPPED:
            self._loaded += 1
            self._prefetch()

    def _prefetch(self) -> None:
        loads, values = self._course.swapped_loads, self._tape.values
        self._prefetched = max(self._prefetched, self._loaded)
        room = self._course.window
        room -= sum(values[index].nbytes for index in loads[self._loaded : self._prefetched])
        while self._prefetched < len(loads):
            room -= values[index := loads[self._prefetched]].nbytes
            if room < 0:
                return
            self._stash.prefetch(index)
            self._prefetched += 1


def convert(tape: Tape, stash: Stash, course: Course, indices: Sequence[int]) -> None:
    """Gives held values the forms that the course has chosen for them."""
    for index in indices:
        if index in tape.held and course.forms[index] > RAW:
            allowed = course.trace.losses.get(index, NO_LOSS)[0]
            if stash.put(index, course.forms[index], tape.values[index], tape.held[index], allowed):
                del tape.held[index]
                stash.settle(course.window)
            else:
                course.trace.values[index].is_mask = False
