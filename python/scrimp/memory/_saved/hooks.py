"""The base of all our hooks on saved tensors, and the rule that only one kind is on at a time."""

import operator
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from scrimp.memory._saved.guards import Kept

# It has no Python frame of its own, since it runs for every saved tensor.
_unpack = operator.methodcaller("unpack")


class SavedTensorHooks(AbstractContextManager[None]):
    """A context in which autograd saves what `pack` returns, and calls its `unpack` to use it.

    It may be entered again, or inside itself. The backward may run after it has been left.
    """

    def __init__(self) -> None:
        self._entered: list[ExitStack] = []

    def pack(self, tensor: torch.Tensor) -> Kept:
        raise NotImplementedError

    def companions(self) -> Iterable[AbstractContextManager[Any]]:
        """The other contexts that have to be on while `pack` is."""
        return ()

    def __enter__(self) -> None:
        with ExitStack() as stack:
            for context in self.companions():
                stack.enter_context(context)
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self.pack, _unpack))
            self._entered.append(stack.pop_all())

    def __exit__(self, *exception: Any) -> None:
        self._entered.pop().__exit__(*exception)


class _Thread(threading.local):
    holder: str | None = None
    tidy: Callable[[], object] | None = None


_thread = _Thread()


@contextmanager
def exclusive_hooks(name: str, tidy: Callable[[], object] | None = None) -> Iterator[None]:
    """Refuses hooks of another name, since autograd hands a tensor only to the innermost ones.

    `tidy` is called before any are refused. It ends this block if an interrupt has left it open.
    """
    if _thread.tidy is not None:
        _thread.tidy()
    if _thread.holder not in (None, name):
        raise RuntimeError(
            f"{name} cannot work inside {_thread.holder}, since autograd hands a saved tensor to "
            "only one of them. Use memory.fit(model, budget, offload=..., compress=...) alone"
        )
    former = _thread.holder, _thread.tidy
    _thread.holder, _thread.tidy = name, tidy
    try:
        yield
    finally:
        _thread.holder, _thread.tidy = former
