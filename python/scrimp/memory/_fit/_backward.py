"""Starts each backward of a step on a course that suits what is really there."""

import warnings
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import UntypedStorage
from torch.autograd.graph import Node

from scrimp import _torch_private
from scrimp._planner import ABSENT, RAW, Effort
from scrimp._torch_private import recording as _private
from scrimp.memory._fit import _probes
from scrimp.memory._fit._budget import Limit, size_text
from scrimp.memory._fit._course import Course, find_course, lowest_course, stage_floor
from scrimp.memory._fit._evictor import Evictor
from scrimp.memory._fit._handles import Handle
from scrimp.memory._fit._meter import can_count_memory
from scrimp.memory._fit._nodes import reachable
from scrimp.memory._fit._refusal import refusal
from scrimp.memory._fit._replay import mark_lost, recover, replaying
from scrimp.memory._fit._runner import HandlesByStage, Runner, convert
from scrimp.memory._fit._stash import Stash
from scrimp.memory._fit._tape import Tape
from scrimp.memory._fit._trace import Situation, Trace
from scrimp.memory._saved import Guard

_TOLERANCE = 1.03


class Backward:
    def __init__(
        self, tape: Tape, stash: Stash, trace: Trace, handles: HandlesByStage, limit: Limit
    ) -> None:
        self._tape, self._stash, self._trace = tape, stash, trace
        self._handles, self._limit = handles, limit
        self.course: Course | None = None
        """Set if the forward has followed one."""
        self.evictor: Evictor | None = None
        """Set if it has not."""
        self.is_partial = False
        """Whether the tape began late, so that its trace cannot tell what is reachable."""
        self._new_gradients = trace.situation().new_gradients
        self._runner: Runner | None = None
        self._number: int | None = None
        self._guards: dict[int, Guard] = {}
        self._guard_survivors()

    def prepare(self, stage: int) -> None:
        if self._number != (number := _torch_private.backward_number()):
            with replaying():
                self._runner = self._begin()
            self._number = number
        assert self._runner is not None
        self._runner.advance(stage)

    def storage_for(self, handle: Handle) -> UntypedStorage:
        if handle.ready is None and _torch_private.backward_number() >= 0:
            self.prepare(handle.stage)
        handle.is_used = True
        if handle.ready is not None:
            return handle.ready
        with replaying():
            return recover(self._tape, self._stash, handle.buffer.value)

    def check_reachable(self, forward_peak: int, nodes: Mapping[int, Node]) -> None:
        """Raises at the forward's end, if the budget is already known to be too small."""
        trace, hopeful = self._trace, Situation(self._new_gradients, frozenset())
        held = replace(hopeful, pinned=frozenset(self._guards))
        if self._limit.share >= 1 or self.is_partial or not trace.nodes:
            return
        floor = max(forward_peak, stage_floor(trace, trace.stages(hopeful, 0, 0)) + trace.fixed)
        if floor <= self._budget(held):
            return
        with replaying():
            self._rehearse(nodes, self._budget(held))
        if lowest_course(trace, hopeful, self._budget(held), 0).peak > self._budget(held):
            raise refusal(trace, held, self._budget(held))
        self._warn_if_over(forward_peak, self._budget(held))

    def _budget(self, situation: Situation) -> int:
        return self._limit.given(self._trace.unplanned_peak(situation) if self._limit.share else 0)

    def _survivors(self) -> Iterator[tuple[int, UntypedStorage]]:
        """What the program still holds of the forward's values."""
        for buffer in list(self._tape.buffers.values()):
            if (storage := buffer()) is not None and not _private.is_only_holder(storage):
                yield buffer.value, storage

    def _guard_survivors(self) -> None:
        """The program may change these before the backward, and a replay must not read that."""
        tape = self._tape
        for index, storage in self._survivors():
            buffer = tape.buffers[id(storage)]
            if (tensor := buffer.tensor()) is not None and not tensor.is_inference():
                self._guards[index] = Guard(tensor)
            elif index in tape.held and not buffer.is_saved:
                tape.hold_copy(index, storage)

    def _begin(self) -> Runner:
        tape, trace = self._tape, self._trace
        self._stash.settle(0)
        is_first = self._runner is None
        if self._runner is not None:
            self._runner.take_back()
        pinned, elsewhere = set(), 0
        changed = {index for index, guard in self._guards.items() if guard.is_changed()}
        for index, storage in self._survivors():
            if index in self._guards and index not in changed:
                pinned.add(index)
                tape.held[index] = storage
            elif tape.held.get(index) is storage and index not in changed:
                pinned.add(index)
            else:
                elsewhere += tape.values[index].nbytes
        keeps_graph = _private.backward_keeps_graph()
        course = self.course if is_first and not changed else None
        if keeps_graph and not all(op.is_pure for op in tape.ops if op.outputs):
            course = None
        if is_first:
            if not (pinned <= trace.pinned and elsewhere <= trace.held_elsewhere):
                course = None
            trace.pinned, trace.held_elsewhere = trace.pinned - changed | pinned, elsewhere
        if course is None:
            for index in changed:
                tape.held.pop(index, None)
                if index in self._stash:
                    self._stash.discard(index)
            course = self._replan(pinned, elsewhere, keeps_graph, is_first)
        trace.has_run, self.evictor = True, None
        return Runner(tape, self._stash, course, self._handles, keeps_graph)

    def _replan(
        self, pinned: set[int], elsewhere: int, keeps_graph: bool, is_first: bool
    ) -> Course:
        tape, stash, trace = self._tape, self._stash, self._trace
        whole = Situation(self._new_gradients, frozenset(pinned), elsewhere)
        start = whole
        if not is_first:
            # The gradients that an earlier backward made are still there, and still count.
            now = trace.situation().new_gradients
            made = {~i for i, is_new in enumerate(now) if self._new_gradients[i] and not is_new}
            sizes = {
                e.target: e.nbytes for n in trace.nodes for e in n.edges if e and e.target in made
            }
            start = Situation(now, whole.pinned, elsewhere + sum(sizes.values()))
        for index in pinned:
            if index in stash:
                stash.discard(index)

        def rehearse(budget: int) -> Situation:
            first = trace.nodes[-1].sequence
            self._rehearse(reachable([_private.running_node()], first), budget)
            return self._resumed(start, keeps_graph)

        may_rehearse = rehearse if self.evictor is not None else None
        course = find_course(
            trace, self._resumed(start, keeps_graph), self._limit, Effort.GREEDY, may_rehearse
        )
        is_in_doubt = is_first and not (course.fits or self.is_partial)
        if is_in_doubt and not lowest_course(trace, whole, course.budget, 0).fits:
            raise refusal(trace, whole, course.budget)
        self._warn_if_over(course.peak, course.budget)
        for index, form in enumerate(course.forms):
            if form == ABSENT and (tape.is_replayable(index) or not keeps_graph):
                tape.held.pop(index, None)
                if index in stash:
                    stash.discard(index)
        convert(tape, stash, course, list(tape.held))
        stash.settle(0)
        return course

    def _resumed(self, start: Situation, keeps_graph: bool) -> Situation:
        tape, stash = self._tape, self._stash
        mark_lost(tape, stash)
        replayable = [op.is_replayable for op in tape.ops]
        present = [
            RAW if index in tape.held else stash.form(index) if index in stash else ABSENT
            for index in range(len(tape.values))
        ]
        uses = []
        for references in self._handles:
            wanted = {h.buffer.value for r in references if (h := r()) and h.ready is None}
            uses.append(
                [i for i in wanted if present[i] != ABSENT or replayable[tape.values[i].op]]
            )
        lasting = {i for i in tape.held if keeps_graph and not replayable[tape.values[i].op]}
        return replace(
            start, pinned=start.pinned | lasting, present=present, replayable=replayable, uses=uses
        )

    def _rehearse(self, nodes: Mapping[int, Node], budget: int) -> None:
        """Measures the nodes whose guesses matter, on zeros where their tensors are gone."""
        trace, tape = self._trace, self._tape
        if self.evictor is None or not can_count_memory(tape.device):
            return
        for facts in trace.nodes:
            node, cost = nodes.get(facts.sequence), facts.cost
            if (
                node is None
                or cost is None
                or cost.is_measured
                or trace.doubt(facts) <= budget // 64
            ):
                continue
            # The user's own code may have effects, and so may the unpacking of a checkpoint.
            if isinstance(node, _private.CustomNode) or (
                facts.op >= 0 and trace.ops[facts.op].region
            ):
                continue
            needed = trace.own_bytes(facts.stage) + sum(cost.incoming) + cost.extra + cost.doubt
            self.evictor.make_room(needed + trace.fixed, budget * 3 // 4)
            handles = [handle for each in self._handles[facts.stage] if (handle := each())]
            for handle in handles:
                index = handle.buffer.value
                ready = tape.held.get(index) or handle.buffer()
                handle.ready = ready or _zeros(tape.values[index].nbytes, tape.device)
            if all(handle.ready for handle in handles):
                _probes.rehearse(node, facts, trace.setting.costs)
            for handle in handles:
                handle.ready, handle.is_used = None, False

    def _warn_if_over(self, peak: int, budget: int) -> None:
        if peak > _TOLERANCE * budget:
            warnings.warn(
                f"this step could not be foreseen, and needs {size_text(peak)} of a budget of "
                f"{size_text(budget)}",
                stacklevel=2,
            )

    def attach_probes(self, nodes: Mapping[int, Node]) -> None:
        """The graph may outlive its saved tensors, and must not keep the tape alive."""
        trace, prepare = self._trace, partial(_prepare_if_alive, weakref.ref(self))
        for facts in trace.nodes:
            if facts.cost is not None and (
                facts.root_slots or facts.cost.doubt or not facts.cost.is_measured
            ):
                _probes.attach(nodes[facts.sequence], facts, trace.setting.costs, prepare)
        trace.has_run |= not any(self._handles)


def _prepare_if_alive(reference: weakref.ref[Backward], stage: int) -> None:
    if (backward := reference()) is not None:
        backward.prepare(stage)


def _zeros(nbytes: int, device: torch.device) -> UntypedStorage:
    return torch.zeros(nbytes, dtype=torch.uint8, device=device).untyped_storage()
