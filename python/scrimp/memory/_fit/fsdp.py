"""Keeps a tape's replays inside the FSDP2 unit whose weights they read.

FSDP frees a unit's weights after its forward, and gathers them again for its backward. A replay
cannot gather them itself, since each rank has its own plan and a collective needs them all. So
whatever leaves a unit is kept or stored, and never made again. Only the unit's own backward then
asks for its ops, and by that time the weights are back in the storages that the tape knows.
"""

import sys
import weakref
from types import FrameType
from typing import Any

from torch import nn

from scrimp._planner import SWAPPED
from scrimp.memory._fit.tape import Tape
from scrimp.memory._profile.ops import tensors_of
from scrimp.memory._saved.undo import Undo
from scrimp.memory._saved.weights import follow_modules


class UnitWatch:
    """Follows the calls of units in one forward, from its creation until `close`."""

    def __init__(self, tape: Tape) -> None:
        self._tape, calls, self._undo = tape, _Calls(tape), Undo()
        # If an interrupt keeps `close` from being called, the hooks go when this object does.
        weakref.finalize(self, self._undo.run)
        follow_modules(self._undo, calls.enter, calls.leave)

    def close(self) -> None:
        self._undo.run()

    def is_fsdps_own(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether an op only moves weights. The tape leaves those out, as if they came before."""
        if not _is_called_by_fsdp(sys._getframe(1).f_back):
            return False
        self._tape.ceiling.look_again()
        return not any(map(self._tape.store.buffer_of, tensors_of((args, [*kwargs.values()]))))


class _Calls:
    def __init__(self, tape: Tape) -> None:
        self._tape, self._units = tape, tape.context.units
        self._first_values: list[int] = []

    def enter(self, module: nn.Module) -> None:
        if module in self._units:
            self._first_values.append(self._tape.store.count)

    def leave(self, module: nn.Module) -> None:
        if module in self._units:
            self._units.learn(module)
            # The tape may have started inside this unit.
            first = self._first_values.pop() if self._first_values else 0
            for buffer, _ in self._tape.store.survivors(first):
                # One that is being swapped out is held by the swapper, and not by the program.
                if self._tape.store.form(buffer.value) != SWAPPED:
                    self._tape.cut(buffer)


def _is_called_by_fsdp(frame: FrameType | None) -> bool:
    """Directly or through torch's other functions, but not through a module's forward."""
    while frame is not None:
        name = frame.f_globals.get("__name__", "")
        if name.startswith(("torch.distributed.fsdp", "torch.distributed._composable")):
            return True
        if not name.startswith("torch.") or name.startswith("torch.nn.modules"):
            return False
        frame = frame.f_back
    return False
