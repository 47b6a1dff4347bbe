"""Autograd hands a saved tensor to the innermost hooks alone, so ours must not hide each other."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Thread(threading.local):
    holder: str | None = None


_thread = _Thread()


def require_free(name: str) -> None:
    if _thread.holder not in (None, name):
        raise RuntimeError(
            f"{name} cannot work inside {_thread.holder}, since autograd hands a saved tensor to "
            "only one of them. Use memory.fit(model, budget, offload=..., compress=...) alone"
        )


@contextmanager
def holding(name: str) -> Iterator[None]:
    require_free(name)
    former, _thread.holder = _thread.holder, name
    try:
        yield
    finally:
        _thread.holder = former
