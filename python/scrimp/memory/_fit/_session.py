"""The time during which a plan's hooks are on: one call of the model, or one `Plan.step` block."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from scrimp import _torch_private
from scrimp._torch_private import recording as _private
from scrimp.memory._fit._recorder import BackwardCatcher, Recorder, tensors_in
from scrimp.memory._fit._trace import Trace
from scrimp.memory._turns import holding

Start = Callable[[Recorder, object], Callable[[Trace], None]]
"""Sets a recorder going on a step with these inputs, and returns where its trace is to go."""


class _Thread(threading.local):
    session: "Session | None" = None


thread = _Thread()


class Session:
    def __init__(self, owner: object, start: Start, is_lossy: bool) -> None:
        self._turn = ExitStack()
        self._turn.enter_context(holding("memory.fit", Session.current))
        self.owner, self._start, self._recorder = owner, start, Recorder(is_lossy)
        self._keep: Callable[[Trace], None] | None = None
        self._call: FrameType | None = None
        self._handled: BaseException | None = None
        self._catcher: Any = None
        self._is_catcher_paused = self._has_called_model = False
        thread.session = self

    @staticmethod
    def current() -> "Session | None":
        """Clears away one that a KeyboardInterrupt has left, since torch calls no hook then."""
        session = thread.session
        if session is None or session._call is None or session._catcher is not None:
            return session
        if session._call not in _frames():
            session._close()
        return thread.session

    @contextmanager
    def block(self) -> Iterator[None]:
        """Makes each step last beyond the model's call, until a backward or the block's end."""
        self._catcher = BackwardCatcher(self._on_backward)
        try:
            with self._catcher:
                if torch.is_grad_enabled():
                    self._keep = self._start(self._recorder, None)
                try:
                    yield
                finally:
                    self._resume_catcher()
            self._finish([])
        finally:
            self._close()

    def enter_model(self, inputs: object) -> None:
        is_rerun = self._catcher is not None and _torch_private.backward_number() >= 0
        if self._call is not None or is_rerun:
            return  # The model is calling itself, or a checkpoint is running it again.
        self._call, self._handled = _module_call(), sys.exc_info()[1]
        step = self._recorder.step
        is_under_way = self._has_called_model or (step is not None and step.has_saved)
        if not (is_under_way and self._recorder.is_busy):
            # A block's step starts over at the model's call, whose inputs tell its kind.
            if (idle := self._recorder.stop()) is not None:
                idle.abandon()
            self._keep = self._start(self._recorder, inputs)
        self._has_called_model = True
        # A function mode slows every op, and the model's own backwards do not end the step.
        innermost = _private.innermost_function_mode()
        self._is_catcher_paused = innermost is not None and innermost is self._catcher
        if self._is_catcher_paused:
            self._catcher.__exit__(None, None, None)

    def leave_model(self, output: object) -> None:
        if self._call is not _module_call():
            return
        self._call = None
        self._resume_catcher()
        if self._catcher is None:
            try:
                if sys.exc_info()[1] is self._handled:
                    self._finish(list(tensors_in(output)))
            finally:
                self._close()

    def _on_backward(self, roots: list[Tensor]) -> None:
        if self._call is None:
            self._finish(roots)

    def _finish(self, outputs: list[Tensor]) -> None:
        step = self._recorder.stop()
        if step is not None and self._keep is not None:
            step.finish(outputs, self._keep)

    def _resume_catcher(self) -> None:
        if self._is_catcher_paused:
            self._catcher.__enter__()
            self._is_catcher_paused = False

    def _close(self) -> None:
        thread.session = self._call = self._handled = None
        self._turn.close()
        if (step := self._recorder.close()) is not None:
            step.abandon()


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module_call() -> FrameType | None:
    """The innermost frame that lasts for the whole of a module's call, hooks included."""
    return next(filter(_private.is_module_call, _frames()), None)
