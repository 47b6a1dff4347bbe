"""Gives each node of a backward its saved tensors, by a schedule that suits what is there."""

import operator
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import UntypedStorage
from torch.autograd.graph import Node

from scrimp import _planner, _torch_private
from scrimp._planner import ABSENT, RAW, SWAPPED, Effort
from scrimp._tape import Handle
from scrimp._torch_private import recording as _private
from scrimp._torch_private.compiling import has_pure_backward
from scrimp.memory._fit.store import ValueStore
from scrimp.memory._fit.tape import Tape, replaying
from scrimp.memory._planning.budget import Limit, size_text
from scrimp.memory._planning.report import refusal
from scrimp.memory._planning.schedule import Planner, Remains, Schedule, StartState
from scrimp.memory._profile.meter import can_count_memory
from scrimp.memory._profile.nodes import reachable
from scrimp.memory._saved.guards import Guard

_TOLERANCE = 1.03
# A node may ask for its tensors in another order than it saved them.
_NEARBY_STAGES = 4


class Handles:
    """The handles of one step, by stage. The graph owns them, so these references are weak."""

    def __init__(self, planner: Planner, saved: Sequence[weakref.ref[Handle] | None]) -> None:
        self._positions, self._saved = planner.saves_by_stage, saved

    def __getitem__(self, stage: int) -> list[Handle]:
        saved = map(self._saved.__getitem__, self._positions[stage])
        return [handle for each in saved if each and (handle := each()) is not None]

    def __iter__(self) -> Iterator[list[Handle]]:
        return map(self.__getitem__, range(len(self._positions)))


class _Executor:
    """Carries out a schedule for one backward. It owns the position in that schedule."""

    def __init__(self, tape: Tape, schedule: Schedule, handles: Handles, keeps_graph: bool) -> None:
        self._tape, self._store, self._schedule = tape, tape.store, schedule
        self._handles, self._keeps_graph = handles, keeps_graph
        self._position = self._loaded = self._prefetched = 0
        self._served: list[weakref.ref[Handle]] = []
        self._passed: deque[tuple[int, weakref.ref[Handle]]] = deque()
        tape.ceiling.look_again()

    def advance(self, stage: int) -> None:
        """Makes what the stage reads, and lends it to the stage's handles."""
        end, tape, store = self._schedule.stage_ends[stage], self._tape, self._store
        if self._position >= end:
            return
        self.take_back()
        # A node that has not run by now is on a branch that the loss does not use.
        while self._passed and stage - self._passed[0][0] > _NEARBY_STAGES:
            if (handle := self._passed.popleft()[1]()) is not None:
                handle.lend(None)
        with replaying():
            while self._position < end:
                action, target = self._schedule.backward[self._position]
                if action == _planner.FREE:
                    store.free(target)
                elif action == _planner.STAGE:
                    self._serve(target, stage)
                elif action == _planner.LOAD:
                    self._expect(store.nbytes(target))
                    # What turned out not to be a mask was never packed, and may have been freed.
                    store.hold(target, tape.recover(target))
                    if self._schedule.forms[target] == SWAPPED:
                        self._loaded += 1
                        self._prefetch()
                elif action != _planner.DISCARD:
                    self._replay(target, action == _planner.REPLAY_IN_PLACE)
                elif tape.maker(target).is_replayable or not self._keeps_graph:
                    store.discard(target)
                self._position += 1
            self._prefetch()
        self._expect(self._schedule.stage_bytes[stage])

    def _expect(self, nbytes: int) -> None:
        self._tape.ceiling.before(nbytes, self._schedule.budget)

    def take_back(self) -> None:
        """A graph that is kept does not let go of its handles, so their tensors would pile up."""
        while self._served:
            if (handle := self._served.pop()()) is not None:
                handle.take_back_if_used()

    def _replay(self, op: int, in_place: bool) -> None:
        tape, store = self._tape, self._store
        recorded = tape.op(op)
        # A stage that this backward skips may belong to a unit that FSDP has freed again.
        if tape.context.units and (
            tape.reads_freed_memory(recorded) or not store.held.keys() >= {*recorded.inputs}
        ):
            return
        self._expect(self._schedule.op_bytes[op])
        for index, storage in tape.replay(recorded, store.held, in_place=in_place).items():
            if index not in store.held:
                store.hold(index, storage)

    def _serve(self, stage: int, running: int) -> None:
        """A stage that this backward skips may run in another, and keeps what that will need."""
        is_wanted = running - stage <= _NEARBY_STAGES
        for handle in self._handles[stage]:
            index = handle.value
            if handle.storage is None and (is_wanted or not self._tape.maker(index).is_pure):
                handle.lend(self._store.held.get(index))
                self._served.append(weakref.ref(handle))
                if stage < running and self._tape.maker(index).is_pure:
                    self._passed.append((stage, self._served[-1]))

    def _prefetch(self) -> None:
        if not (loads := self._schedule.swapped_loads):
            return
        self._prefetched = max(self._prefetched, self._loaded)
        room = self._schedule.window
        room -= sum(map(self._store.nbytes, loads[self._loaded : self._prefetched]))
        while self._prefetched < len(loads):
            room -= self._store.nbytes(index := loads[self._prefetched])
            if room < 0:
                return
            self._store.prefetch(index)
            self._prefetched += 1


def convert(store: ValueStore, schedule: Schedule, indices: Sequence[int]) -> None:
    """Gives held values the forms that the schedule has chosen for them."""
    for index in indices:
        if index in store.held and schedule.forms[index] > RAW:
            store.convert(index, schedule.forms[index])
            store.settle(schedule.window)


class Backward:
    """Serves every backward through the graph of one finished forward.

    `get_ready` is called once, as the forward ends. The first `storage_for` of each backward then
    looks at what the program still holds, chooses a schedule and starts an executor on it.
    """

    def __init__(self, tape: Tape, planner: Planner, handles: Handles, limit: Limit) -> None:
        self._tape, self._store, self._planner = tape, tape.store, planner
        self._handles, self._limit = handles, limit
        self._lacking = planner.lacking()
        self._new_gradients = planner.start_state(self._lacking).new_gradients
        self._executor: _Executor | None = None
        self._number: int | None = None
        # The program may change what it holds before the backward, and a replay must not read that.
        self._guards: dict[int, Guard] = {}
        for buffer, storage in self._store.survivors():
            tape.guard(buffer.value, storage)
            if (tensor := buffer.tensor()) is not None and not tensor.is_inference():
                self._guards[buffer.value] = Guard(tensor)
            elif buffer.value in self._store.held and not buffer.is_saved:
                self._store.hold_copy(buffer.value)

    def get_ready(self) -> None:
        raise NotImplementedError

    def _first_schedule(self, start: StartState, is_foreseen: bool, keeps_graph: bool) -> Schedule:
        """`is_foreseen` says that the program holds no more than before, and changed nothing."""
        raise NotImplementedError

    def storage_for(self, handle: Handle) -> UntypedStorage:
        if handle.storage is None and _torch_private.backward_number() >= 0:
            self.prepare(self._planner.trace.save_stages[handle.position])
        if handle.storage is not None:
            return handle.storage
        with replaying():
            return self._tape.recover(handle.value)

    def prepare(self, stage: int) -> None:
        if self._executor is None or self._number != _torch_private.backward_number():
            with replaying():
                self._executor, self._number = self._begin(), _torch_private.backward_number()
        self._executor.advance(stage)

    def _begin(self) -> _Executor:
        store, keeps_graph = self._store, _private.backward_keeps_graph()
        store.settle(0)
        if self._executor is not None:
            self._executor.take_back()
        changed = {index for index, guard in self._guards.items() if guard.is_changed()}
        for index in changed:
            store.drop(index)
        start = self._start_state(changed)
        if self._executor is None:
            # `optimizer.accumulate()` around the backward alone keeps what was to be freed.
            expected, now = start.new_gradients, self._planner.start_state(self._lacking)
            self._new_gradients = now.new_gradients
            start = start._replace(new_gradients=now.new_gradients)
            is_foreseen = self._planner.observe_program(start, changed) and not changed
            is_foreseen &= all(map(operator.le, start.new_gradients, expected))
            schedule = self._first_schedule(start, is_foreseen, keeps_graph)
        else:
            schedule = self._adopt(self._search(self._later(start), keeps_graph), keeps_graph)
        self._planner.observe_run(store.non_masks)
        return _Executor(self._tape, schedule, self._handles, keeps_graph)

    def _start_state(self, changed: set[int]) -> StartState:
        """Holds what the program still has, since that costs nothing."""
        store, pinned, elsewhere = self._store, set(), 0
        for buffer, storage in store.survivors():
            index = buffer.value
            if index not in changed and (index in self._guards or store.held.get(index) is storage):
                pinned.add(index)
                store.hold(index, storage)
            else:
                elsewhere += store.nbytes(index)
        return StartState(self._new_gradients, frozenset(pinned), elsewhere)

    def _later(self, start: StartState) -> StartState:
        """The gradients that an earlier backward made are still there, and still count."""
        now = self._planner.start_state().new_gradients
        made = {~i for i, is_new in enumerate(now) if self._new_gradients[i] and not is_new}
        edges = (edge for node in self._planner.trace.nodes for edge in node.edges if edge)
        sizes = {edge.target: edge.nbytes for edge in edges if edge.target in made}
        return StartState(now, start.pinned, start.held_elsewhere + sum(sizes.values()))

    def _remains(self, start: StartState, keeps_graph: bool) -> tuple[StartState, Remains]:
        tape, store = self._tape, self._store
        for index in start.pinned:
            store.discard(index)
        tape.mark_lost()
        forms = list(map(store.form, range(len(store.values))))
        wanted = ({h.value for h in stage if h.storage is None} for stage in self._handles)
        uses = [[i for i in w if forms[i] != ABSENT or tape.maker(i).is_replayable] for w in wanted]
        # What cannot be made again has to last for the next backward.
        lasting = {i for i in store.held if keeps_graph and not tape.maker(i).is_replayable}
        remains = Remains(forms, [op.is_replayable for op in tape.ops], uses)
        elsewhere = start.held_elsewhere + tape.context.flight.held_beside(store)
        return start._replace(pinned=start.pinned | lasting, held_elsewhere=elsewhere), remains

    def _search(self, start: StartState, keeps_graph: bool) -> Schedule:
        start, remains = self._remains(start, keeps_graph)
        return self._planner.fastest(start, self._limit, Effort.GREEDY, remains)

    def _refuse_if_hopeless(self, schedule: Schedule, start: StartState) -> None:
        """A backward that overshoots may still belong to a step that can be planned to fit."""
        if schedule.fits or not self._planner.trace.is_repeatable:
            return
        pairs = zip(self._store.values, self._planner.trace.values, strict=True)
        if any(value.nbytes < traced.nbytes for value, traced in pairs):
            return  # The trace is of a larger step.
        if not self._planner.lowest(start, schedule.budget).fits:
            raise refusal(self._planner, start, schedule.budget, self._limit)

    def _adopt(self, schedule: Schedule, keeps_graph: bool) -> Schedule:
        """Puts each value in the form that a schedule for this backward alone starts from."""
        _warn_if_over(schedule.peak, schedule.budget)
        for index, form in enumerate(schedule.forms):
            if form == ABSENT and (self._tape.maker(index).is_replayable or not keeps_graph):
                self._store.drop(index)
        convert(self._store, schedule, list(self._store.held))
        self._store.settle(0)
        return schedule


class ScheduledBackward(Backward):
    """Follows the schedule that its forward followed, unless the program has done something new."""

    def __init__(self, tape: Tape, schedule: Schedule, handles: Handles, limit: Limit) -> None:
        super().__init__(tape, schedule.planner, handles, limit)
        self._schedule = schedule

    def get_ready(self) -> None:
        with replaying():
            convert(self._store, self._schedule, [index for _, index in self._schedule.conversions])

    def _first_schedule(self, start: StartState, is_foreseen: bool, keeps_graph: bool) -> Schedule:
        # The schedule frees values for good, which a second backward must be able to make again.
        if is_foreseen and not (
            keeps_graph and any(o.outputs and not o.is_pure for o in self._tape.ops)
        ):
            return self._schedule
        self._refuse_if_hopeless(schedule := self._search(start, keeps_graph), start)
        return self._adopt(schedule, keeps_graph)


class ProfilingBackward(Backward):
    """Follows a forward that had no schedule. It measures its nodes, and searches quickly."""

    def __init__(
        self,
        tape: Tape,
        planner: Planner,
        handles: Handles,
        limit: Limit,
        make_room: Callable[..., None],
        forward_peak: int,
        nodes: Mapping[int, Node],
    ) -> None:
        super().__init__(tape, planner, handles, limit)
        self._make_room, self._forward_peak, self._nodes = make_room, forward_peak, nodes

    def get_ready(self) -> None:
        # The graph holds this object, which must not hold the graph.
        planner, nodes, self._nodes = self._planner, self._nodes, {}
        with replaying():
            # A loss and its gradient come before anything of ours runs again.
            self._make_room(_planner.LOSS_COPIES * planner.trace.output_bytes)
        planner.observe_non_masks(self._store.non_masks)
        self._watch_hooks()
        if self._limit.share < 1 and planner.trace.is_repeatable and planner.trace.nodes:
            self._require_reachable(nodes)
            self._leave_room_for_others()
        # The graph may outlive its saved tensors, and must not keep the tape alive.
        alive = weakref.ref(self)

        def prepare(stage: int) -> None:
            if (backward := alive()) is not None:
                backward.prepare(stage)

        for node in planner.trace.nodes:
            if node.cost and (
                node.root_slots or node.cost.uncertainty or not node.cost.is_measured
            ):
                planner.context.costs.measure_as_it_runs(nodes[node.sequence], node, prepare)
        if not any(self._handles):
            planner.observe_run(set())

    def _leave_room_for_others(self) -> None:
        """What the steps in flight hold has to leave room for the backward of any one of them."""
        if (count := self._planner.context.flight.count) > 1:
            planner, start = self._planner, StartState(self._new_gradients)
            lowest = planner.lowest(start, planner.problem(start).budget(self._limit))
            # With no schedule, a step may keep the wrong values, so it takes half of its share.
            spare = max(0, lowest.budget - lowest.peak) // (2 * count)
            with replaying():
                self._make_room(0, lowest.forward_live[-1] + spare)

    def _watch_hooks(self) -> None:
        """Hooks not yet seen to free their gradients are relied on only if nothing else fits."""
        planner, start = self._planner, StartState(self._new_gradients)
        unseen = planner.context.hooks.watch(leaf for leaf in planner.leaves() if leaf is not None)
        if unseen and not planner.lowest(start, planner.problem(start).budget(self._limit)).fits:
            planner.context.hooks.assume_freed(unseen)
            self._new_gradients = planner.start_state(self._lacking).new_gradients

    def _require_reachable(self, nodes: Mapping[int, Node]) -> None:
        """Raises at the forward's end, if the budget is already known to be too small."""
        planner, hopeful = self._planner, StartState(self._new_gradients)
        held = hopeful._replace(pinned=frozenset(self._guards))
        budget = planner.problem(held).budget(self._limit)
        if max(self._forward_peak, planner.problem(hopeful).floor()) <= budget:
            return
        with replaying():
            self._rehearse(nodes, budget)
        budget = planner.problem(held).budget(self._limit)
        if not planner.lowest(hopeful, budget).fits:
            # A storage can outlive the tensor that it was made for, as that of logits does.
            alive = held.pinned | {buffer.value for buffer, _ in self._store.survivors()}
            raise refusal(planner, held._replace(pinned=alive), budget, self._limit)
        _warn_if_over(self._forward_peak, budget)

    def _first_schedule(self, start: StartState, is_foreseen: bool, keeps_graph: bool) -> Schedule:
        planner = self._planner
        resumed, remains = self._remains(start, keeps_graph)
        if (schedule := planner.safest(resumed, self._limit, remains)) is None:
            nodes = reachable([_private.running_node()], planner.trace.nodes[-1].sequence)
            self._rehearse(nodes, planner.problem(resumed).budget(self._limit))
            self._refuse_if_hopeless(schedule := self._search(start, keeps_graph), start)
        return self._adopt(schedule, keeps_graph)

    def _rehearse(self, nodes: Mapping[int, Node], budget: int) -> None:
        """Measures the nodes whose guesses matter, on zeros where their tensors are gone."""
        planner, store = self._planner, self._store
        trace, device, costs = planner.trace, planner.context.device, planner.context.costs
        # Under FSDP a node would find its weights freed.
        for traced in trace.nodes if can_count_memory(device) and not planner.context.units else ():
            node, cost = nodes.get(traced.sequence), traced.cost
            if not (node and cost) or cost.is_measured or costs.uncertainty(traced) <= budget // 64:
                continue
            # The user's own code may have effects, and so may the unpacking of a checkpoint.
            is_in_checkpoint = traced.op >= 0 and trace.ops[traced.op].region
            if is_in_checkpoint or (
                isinstance(node, _private.CustomNode) and not has_pure_backward(node)
            ):
                continue
            needed = sum(cost.incoming) + cost.extra + cost.uncertainty + planner.fixed_bytes
            self._make_room(trace.used_bytes(traced.stage) + needed, budget * 3 // 4)
            handles = self._handles[traced.stage]
            for handle in handles:
                index = handle.value
                nbytes = store.nbytes(index)
                handle.lend(
                    store.held.get(index) or handle.buffer.storage() or _zeros(nbytes, device)
                )
            if all(handle.storage for handle in handles):
                costs.rehearse(node, traced)
            for handle in handles:
                handle.lend(None)


def _warn_if_over(peak: int, budget: int) -> None:
    if peak > _TOLERANCE * budget:
        warnings.warn(
            f"this step could not be foreseen, and needs {size_text(peak)} of a budget of "
            f"{size_text(budget)}",
            stacklevel=2,
        )


def _zeros(nbytes: int, device: torch.device) -> UntypedStorage:
    return torch.zeros(nbytes, dtype=torch.uint8, device=device).untyped_storage()
