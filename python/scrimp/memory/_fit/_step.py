"""One taped forward. It follows a course while it matches the course's trace, and learns after."""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from scrimp._torch_private import recording as _private
from scrimp.memory._fit._backward import Backward
from scrimp.memory._fit._budget import Limit
from scrimp.memory._fit._bypass import unwatch
from scrimp.memory._fit._course import LOSS_COPIES, Course
from scrimp.memory._fit._handles import Handle
from scrimp.memory._fit._learner import Learner
from scrimp.memory._fit._nodes import Save
from scrimp.memory._fit._records import WRITTEN, Op, has_storage
from scrimp.memory._fit._replay import recover, replaying
from scrimp.memory._fit._runner import convert
from scrimp.memory._fit._stash import Stash
from scrimp.memory._fit._tape import Tape
from scrimp.memory._fit._trace import Setting, Trace
from scrimp.memory._fit._traits import Traits
from scrimp.memory._saved import Kept
from scrimp.memory._tolerance import Tolerance


class Step:
    """Only its handles keep it alive, so its memory goes when the graph does."""

    def __init__(self, setting: Setting, limit: Limit, course: Course | None, hook: object) -> None:
        self._setting, self._limit, self._course, self._hook = setting, limit, course, hook
        self.tape, self._stash = Tape(setting.device), Stash(setting.stasher)
        self._learner = None if course else Learner(setting, self.tape, self._stash, limit, hook)
        self._backward: Backward | None = None
        self._stashings = deque(course.stashings if course else ())
        self.tape.wanted = course.holds if course else None
        self._first_sequence = _private.next_sequence_number()
        self._saves: list[tuple[int, int, weakref.ref[Handle] | None]] = []
        self._save_keys: list[tuple[int, int, int]] = []
        self._is_repeatable, self._is_partial = True, False

    @classmethod
    def late(cls, course: Course, limit: Limit, hook: object, saves: int, more: int) -> "Step":
        """For the rest of a forward that kept no tape, and has left its course after `saves`.

        What it has saved so far stays, with `more` bytes and the output of the op under way.
        """
        trace = course.trace
        ops = trace.saves[saves][0] if saves < len(trace.saves) else len(trace.ops)
        output = max((value.nbytes for value in trace.values if value.op <= ops), default=0)
        left = Limit(max(1, course.budget - course.forward_live[ops] - more - output))
        step = cls(trace.setting, limit if limit.share else left, None, hook)
        step._is_partial = True
        step._first_sequence -= 1
        return step

    @property
    def has_saved(self) -> bool:
        return bool(self._saves)

    def run(self, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tape, course = self.tape, self._course
        if course is None:
            return self._learn(traits, args, kwargs)
        while self._stashings and self._stashings[0][0] < len(tape.ops):
            convert(tape, self._stash, course, [self._stashings.popleft()[1]])
        op = tape.begin(traits, args, kwargs)
        if op.index >= len(course.trace.ops) or op.key != course.trace.ops[op.index].key:
            self._diverge(op.index)
            return self._learn(traits, args, kwargs, op)
        result = traits.call(*args, **kwargs)
        tape.end(op, args, kwargs, result)
        for index, _ in op.outputs:
            if index in course.holds:
                tape.held[index] = tape.storage(index)
        # The program may hold more than it did, or a compressed value may have grown.
        excess = tape.live - tape.copied_state + self._stash.nbytes - course.forward_live[op.index]
        if excess > course.budget >> 6:
            self._diverge(op.index + 1)
        return result

    def _learn(
        self, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any], op: Op | None = None
    ) -> Any:
        tape, learner = self.tape, self._learner
        assert learner is not None
        if op is None:
            learner.evictor.poll()
            op = tape.begin(traits, args, kwargs)
        for index in op.inputs if op.is_replayable else ():
            if not tape.is_replayable(index):
                learner.hold(index)
        result = learner.run(op, traits, args, kwargs)
        tape.end(op, args, kwargs, result)
        for index, position in op.outputs:
            if position == WRITTEN and tape.homes[index].is_saved:
                learner.hold(index)
        return result

    def _diverge(self, matched_ops: int) -> None:
        assert self._course is not None
        self._learner = Learner(self._setting, self.tape, self._stash, self._limit, self._hook)
        self._learner.take_over(self._course.trace, matched_ops)
        self._course = self.tape.wanted = None

    def see_view(self, tensor: Tensor, *, is_returned: bool) -> None:
        """Of a tensor that a custom function is returning as it got it, or has returned."""
        storage = tensor.untyped_storage() if has_storage(tensor) else None
        buffer = self.tape.buffers.get(id(storage))
        if storage is None or buffer is None or buffer.is_watched:
            return
        if is_returned:
            buffer.is_returned = True
        else:
            self.tape.inspect(tensor, storage, buffer)

    def pack(self, tensor: Tensor, tolerance: Callable[[Tensor], Tolerance] | None) -> Kept:
        tape = self.tape
        is_dense = has_storage(tensor)
        buffer = tape.buffers.get(id(tensor.untyped_storage())) if is_dense else None
        if buffer is not None:
            tape.inspect(tensor, tensor.untyped_storage(), buffer)
            buffer.is_saved = True
        index, count = -1 if buffer is None else buffer.value, tensor.numel()
        key, position = (len(tape.ops), index, count), len(self._saves)
        if (course := self._course) is not None:
            if position >= len(course.trace.saves) or key != course.trace.saves[position]:
                self._diverge(len(tape.ops))
            elif index >= 0 and index in course.trace.overwritten:
                # The course counts on a write that has yet to come.
                tape.held[index] = tensor.untyped_storage()
        if buffer is not None and self._learner is not None:
            self._learner.hold(index)
            if tolerance is not None:
                self._learner.allow_loss(index, tensor, tolerance(tensor))
        handle = None if buffer is None else Handle(tensor, buffer, self)
        sequence = _private.next_sequence_number() - 1
        self._save_keys.append(key)
        self._saves.append(
            (sequence, count * tensor.itemsize, None if handle is None else weakref.ref(handle))
        )
        return handle or Kept(tensor)

    def fetch(self, handle: Handle) -> Tensor:
        if self._backward is not None:
            return handle.view.over(self._backward.storage_for(handle))
        # A backward inside the forward, whose ops are recorded like any others.
        if self._course is not None:
            self._diverge(len(self.tape.ops))
        assert self._learner is not None
        self._is_repeatable, index = False, handle.buffer.value
        with _private.without_dispatch_modes(), replaying():
            storage = self.tape.homes[index]()
            if storage is None:
                self._learner.make_room(2 * self.tape.values[index].nbytes)
                storage = recover(self.tape, self._stash, index)
            tensor = handle.view.over(storage)
        self.tape.adopt(index, tensor)
        self._learner.reopen(index)
        return tensor

    def abandon(self) -> None:
        if self._learner is not None:
            self._learner.close()
        self._hook = None
        for buffer in list(self.tape.buffers.values()):
            if buffer.is_watched:
                unwatch(buffer)

    def finish(self, outputs: Sequence[Tensor], keep: Callable[[Trace], None]) -> None:
        """Readies the backward. If the step has learnt a trace, it goes to `keep`."""
        tape = self.tape
        if (course := self._course) is not None:
            counts = len(course.trace.ops), len(course.trace.saves)
            if counts != (len(tape.ops), len(self._saves)):
                self._diverge(len(tape.ops))
        self.abandon()
        if (course := self._course) is not None:
            self._backward = self._make_backward(course.trace)
            self._backward.course = course
            with replaying():
                convert(tape, self._stash, course, [index for _, index in self._stashings])
            return
        learner = self._learner
        assert learner is not None
        survivors = (buffer.tensor() for buffer in list(tape.buffers.values()))
        outputs = [*outputs, *(tensor for tensor in survivors if tensor is not None)]
        saves = [
            Save(sequence, nbytes, handle.buffer.value if (handle := weak and weak()) else -1)
            for sequence, nbytes, weak in self._saves
        ]
        is_repeatable = self._is_repeatable and not self._is_partial
        trace, nodes = learner.finish(
            outputs, self._first_sequence, saves, self._save_keys, is_repeatable
        )
        keep(trace)
        self._backward = backward = self._make_backward(trace)
        backward.evictor, backward.is_partial = learner.evictor, not is_repeatable
        with replaying():
            # A loss and its gradient come before anything of ours runs again.
            learner.make_room(LOSS_COPIES * trace.output_bytes())
        backward.check_reachable(learner.peak, nodes)
        backward.attach_probes(nodes)

    def _make_backward(self, trace: Trace) -> Backward:
        handles: list[list[weakref.ref[Handle]]] = [[] for _ in trace.uses]
        for (_, _, weak), stage in zip(self._saves, trace.save_stages, strict=True):
            if weak is not None and (handle := weak()) is not None:
                handle.stage = stage
                handles[stage].append(weak)
        return Backward(self.tape, self._stash, trace, handles, self._limit)
