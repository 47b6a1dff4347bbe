"""Autograd hands a saved tensor to the innermost hooks alone, so ours must not hide each other."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _Thread(threading.local):
    holder: str | None = None
    tidy: Callable[[], object] | None = None


_thread = _Thread()


def _require_free(name: str) -> None:
    if _thread.tidy is not None:
        _thread.tidy()
    if _thread.holder not in (None, name):
        raise RuntimeError(
            f"{name} cannot work inside {_thread.holder}, since autograd hands a saved tensor to "
            "only one of them. Use memory.fit(model, budget, offload=..., compress=...) alone"
        )


@contextmanager
def holding(name: str, tidy: Callable[[], object] | None = None) -> Iterator[None]:
    """`tidy` ends this turn if an interrupt has left it open, before another is refused."""
    _require_free(name)
    former = _thread.holder, _thread.tidy
    _thread.holder, _thread.tidy = name, tidy
    try:
        yield
    finally:
        _thread.holder, _thread.tidy = former
