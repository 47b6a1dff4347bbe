"""The base of all our hooks on saved tensors, and the rule that only one kind is on at a time."""

import operator
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from scrimp._torch_private import recording as _private
from scrimp.memory._saved.transforms import TransformWatch
from scrimp.memory._saved.undo import Undo

# It has no Python frame of its own, since it runs for every saved tensor.
_unpack = operator.methodcaller("unpack")


class Saved(Protocol):
    def unpack(self) -> torch.Tensor: ...


class SavedTensorHooks(AbstractContextManager[None]):
    """A context in which autograd saves what `pack` returns, and calls its `unpack` to use it.

    It may be entered again, or inside itself. The backward may run after it has been left.
    """

    def __init__(self) -> None:
        self._entered: dict[int, list[Undo]] = {}

    def pack(self, tensor: torch.Tensor) -> Saved:
        raise NotImplementedError

    def prepare(self, undo: Undo, transforms: TransformWatch) -> None:
        """Turns on whatever else has to be on while `pack` is."""

    def install(self, undo: Undo, user: object) -> None:
        """Turns the hooks on, until `undo` runs. `user` is the plan or code that they serve."""
        transforms, pack, handled = TransformWatch(undo), self.pack, sys.exc_info()[1]
        undo.add(lambda: transforms.conclude(None if (e := sys.exc_info()[1]) is handled else e))
        self.prepare(undo, transforms)
        undo.add(_private.remove_saved_hooks, pack)
        _private.push_saved_hooks([(pack, _unpack)])
        transforms.consider(user)

    def __enter__(self) -> None:
        undo = Undo()
        try:
            self.install(undo, sys._getframe(1).f_code)
            self._entered.setdefault(threading.get_ident(), []).append(undo)
        except BaseException:
            undo.run()
            raise

    def __exit__(self, *exception: Any) -> None:
        undo = (entered := self._entered[threading.get_ident()])[-1]
        try:
            undo.run()
        finally:
            del entered[-1]
            undo.run()  # The first call may have been interrupted as it began.


class _Thread(threading.local):
    holder: tuple[str, Callable[[], object] | None] | None = None


_thread = _Thread()


def exclusive_hooks(undo: Undo, name: str, tidy: Callable[[], object] | None = None) -> None:
    """Refuses hooks of another name, since autograd hands a tensor only to the innermost ones.

    `tidy` is called before any are refused. It runs `undo` if an interrupt has prevented that.
    """
    if _thread.holder and _thread.holder[1]:
        _thread.holder[1]()
    if _thread.holder and _thread.holder[0] != name:
        raise RuntimeError(
            f"{name} cannot work inside {_thread.holder[0]}, since autograd hands a saved tensor "
            "to only one of them. Use memory.fit(model, budget, offload=..., compress=...) alone"
        )
    undo.add(setattr, _thread, "holder", _thread.holder)
    _thread.holder = name, tidy
