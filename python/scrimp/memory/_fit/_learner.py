"""Runs a forward of a kind not seen before, measures it, and leaves a trace."""

import threading
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from scrimp import _ops
from scrimp._swap.port import SMALLEST_SWAPPED
from scrimp._torch_private import recording as _private
from scrimp.memory._fit._budget import Limit
from scrimp.memory._fit._evictor import Evictor
from scrimp.memory._fit._meter import can_count_memory
from scrimp.memory._fit._nodes import Origin, Save, reachable, survey
from scrimp.memory._fit._records import Op
from scrimp.memory._fit._replay import mark_lost
from scrimp.memory._fit._stash import Stash
from scrimp.memory._fit._tape import Tape
from scrimp.memory._fit._trace import Setting, Trace, TracedOp
from scrimp.memory._fit._traits import Traits
from scrimp.memory._tolerance import Tolerance

# The rest is for what a first run adds: the tape, libraries' caches, and guesses that fall short.
_USABLE = 0.88


class Learner:
    def __init__(
        self, setting: Setting, tape: Tape, stash: Stash, limit: Limit, hook: object
    ) -> None:
        """`hook` packs our saved tensors. Under any other, the model is saving its own way."""
        self._setting, self._tape, self._stash, self._limit = setting, tape, stash, limit
        self._ops: list[TracedOp] = []
        self._losses: dict[int, tuple[Tolerance, int]] = {}
        self.evictor = Evictor(tape, stash, setting, self._ops, self._losses)
        self.peak = self._unplanned_peak = 0
        self._is_measured = can_count_memory(setting.device)
        self._own_hook, self._latest_hook, self._regions = hook, hook, 0
        self._modules, self._thread = [""], threading.get_ident()
        self._module_hooks = [
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ]

    def take_over(self, trace: Trace, matched_ops: int) -> None:
        """Carries on from a step that followed `trace` up to here."""
        tape = self._tape
        for op, traced in zip(tape.ops[:matched_ops], trace.ops, strict=False):
            if op.key != traced.key:
                break
            self._ops.append(traced)
        self._losses |= {i: loss for i, loss in trace.losses.items() if i < len(tape.values)}
        self._regions = max((op.region for op in self._ops), default=0)
        for buffer in list(tape.buffers.values()):
            is_fixed = not tape.is_replayable(buffer.value)
            if (buffer.is_saved or is_fixed) and (storage := buffer()) is not None:
                tape.held[buffer.value] = storage
        mark_lost(tape, self._stash)
        for index, storage in tape.held.items():
            self.evictor.watch(index)
            value = tape.values[index]
            if (
                value.released is None
                and index < len(trace.values)
                and _private.is_only_holder(storage)
            ):
                released = trace.values[index].released
                value.released = min(len(tape.ops) - 1, max(value.op, released or len(tape.ops)))
        saved = {index for _, index, _ in trace.saves if 0 <= index < len(tape.values)}
        self.evictor.given_up = sum(tape.values[i].nbytes for i in saved - tape.held.keys())

    def close(self) -> None:
        for handle in self._module_hooks:
            handle.remove()
        self._own_hook = self._latest_hook = None

    def run(self, op: Op, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tape, costs = self._tape, self._setting.costs
        cost = costs.of_op(traits, args, kwargs)
        self._note_unseen_ops(op.index)
        self._ops.append(
            TracedOp(op.key, op.inputs, op.is_replayable, cost, self._modules[-1], self._region())
        )
        self.make_room(cost.output_bytes + cost.scratch)
        result = costs.run(cost, traits, args, kwargs)
        top = tape.live + cost.output_bytes + cost.scratch * cost.is_measured
        self.peak = max(self.peak, top + self._stash.nbytes)
        self._unplanned_peak = max(self._unplanned_peak, top + self.evictor.given_up)
        return result

    def make_room(self, needed: int) -> None:
        """A share is of what a plain step would have needed so far, which only grows."""
        if self._limit.share < 1:
            usable = int(_USABLE * self._limit.given(self._unplanned_peak))
            self.evictor.make_room(needed, usable - self._setting.reserve)

    def hold(self, index: int) -> None:
        if index not in self._tape.held:
            self._tape.held[index] = self._tape.storage(index)
            self.evictor.watch(index)

    def reopen(self, index: int) -> None:
        """Holds a value that has been handed to the program again."""
        if index in self._stash:
            self._stash.discard(index)
        self._tape.held.pop(index, None)
        self.hold(index)

    def allow_loss(self, index: int, tensor: Tensor, allowed: Tolerance) -> None:
        """A value can lose only what the most delicate of its users allows."""
        value = self._tape.values[index]
        is_suited = tensor.dtype == value.dtype and value.dtype in _ops.FLOAT_TYPES
        if not is_suited or value.nbytes < SMALLEST_SWAPPED:
            allowed = Tolerance.NONE
        if index not in self._losses or allowed < self._losses[index][0]:
            with _private.without_dispatch_modes():
                storage, stasher = tensor.untyped_storage(), self._setting.stasher
                nbytes = stasher.lossy_bytes(value, storage, allowed) if allowed else 0
            self._losses[index] = allowed, nbytes

    def finish(
        self,
        outputs: Sequence[Tensor],
        first_sequence: int,
        saves: Sequence[Save],
        save_keys: list[tuple[int, int, int]],
        is_repeatable: bool,
    ) -> tuple[Trace, dict[int, Node]]:
        tape = self._tape
        self.close()
        self.evictor.poll(everything=True)
        self._note_unseen_ops(len(tape.ops))
        nodes = reachable((t.grad_fn for t in outputs if t.grad_fn is not None), first_sequence)
        origins: dict[int, Origin] = {}
        for op, traced in zip(tape.ops, self._ops, strict=True):
            if traced.cost is not None:
                origin = origins.setdefault(op.sequence - 1, Origin(op.index, traced.cost))
                origin.made_bytes += traced.cost.output_bytes
        facts, sinks, stages = survey(nodes, outputs, saves, origins, self._setting.costs)
        trace = Trace(
            self._setting,
            self._ops,
            tape.values,
            save_keys,
            stages,
            facts,
            sinks,
            self._losses,
            tape.copied_state,
            self._is_measured,
            is_repeatable,
        )
        return trace, nodes

    def _note_unseen_ops(self, count: int) -> None:
        """The tape adds an op wherever it finds that some kernel has bypassed it."""
        for op in self._tape.ops[len(self._ops) : count]:
            self._ops.append(TracedOp(op.key, op.inputs, False, None, self._modules[-1], 0))
            self.evictor.watch(op.outputs[0][0])

    def _region(self) -> int:
        hook = _private.innermost_pack_hook()
        self._regions += hook is not self._latest_hook and hook is not self._own_hook
        self._latest_hook = hook
        return 0 if hook is self._own_hook else self._regions

    def _enter(self, module: nn.Module, _: object) -> None:
        if threading.get_ident() == self._thread:
            self._modules.append(self._setting.names.get(id(module), self._modules[-1]))

    def _leave(self, *_: object) -> None:
        if threading.get_ident() == self._thread and len(self._modules) > 1:
            self._modules.pop()
