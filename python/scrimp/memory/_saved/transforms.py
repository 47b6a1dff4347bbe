"""Lets `torch.func.grad`, `vjp`, `jacrev` and `hessian` run inside our hooks on saved tensors.

torch refuses to start one while any such hooks are on, and offers no callback before it checks. A
profile function sees the call coming, and takes the hooks off until it returns. What it saves is
then kept, as in a plain run.

A profile function slows Python down. So it is on only the first time that a given model or piece of
code runs, and after that only if that has been seen to use a transform.
"""

import sys
import threading
from types import FrameType
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from scrimp._torch_private import recording as _private
from scrimp.memory._saved.undo import Undo

_REMEDY = (
    "\nscrimp takes its hooks off for these, but had not seen this code use one before, or found a "
    "Python profiler running. Run the step again, with no such profiler"
)

_uses_transforms: Any = WeakIdKeyDictionary()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.lifted: list[list[Any]] = []
        self.transforms = 0


_thread = _Thread()


def _on_event(frame: FrameType, event: str, _: object) -> None:
    if frame.f_code is _private.TRANSFORM_CODE:
        if event == "call":
            _thread.transforms += 1
            _thread.lifted.append(_private.lift_saved_hooks())
        elif event == "return" and _thread.lifted:
            _private.push_saved_hooks(_thread.lifted.pop())


def _stop_watching() -> None:
    if sys.getprofile() is _on_event:
        sys.setprofile(None)


def expect_no_transforms(user: object) -> None:
    """Spares its first run the profile function, which would slow a compiler down severalfold."""
    _uses_transforms.setdefault(user, False)


class TransformWatch:
    """For one block of code: `consider` each model or function that it runs, then `conclude`."""

    def __init__(self, undo: Undo) -> None:
        self._undo, self._transforms = undo, _thread.transforms
        self._unknown: list[object] = []
        self._first: object = None

    def consider(self, user: object) -> None:
        self._first = user if self._first is None else self._first
        if _uses_transforms.get(user, True):
            if sys.getprofile() is None:
                self._undo.add(_stop_watching)
                sys.setprofile(_on_event)
            if sys.getprofile() is _on_event:
                self._unknown.append(user)

    def consider_module(self, module: object) -> None:
        """torch's own modules use no transform, and a forward may make them afresh each time."""
        if not type(module).__module__.startswith("torch.nn.modules."):
            self.consider(module)

    def conclude(self, error: BaseException | None) -> None:
        """`error` is what the block has raised."""
        if isinstance(error, RuntimeError) and _private.is_refusal_of_hooks(error):
            error.args = (str(error).removesuffix(_REMEDY) + _REMEDY,)
            _uses_transforms[self._first] = True
        has_used = _thread.transforms != self._transforms
        for user in self._unknown if has_used or error is None else ():
            _uses_transforms[user] = has_used or _uses_transforms.get(user, False)
        self._unknown, self._first = [], None
