"""Runs a communicator's work while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext

import torch

from scrimp import _cuda
from scrimp.distributed._comm.communicator import Communicator


class Background:
    """One piece of work at a time. The caller waits for it before touching what it uses.

    NCCL needs one order of collectives across all groups, the user's too, and its waits hold up
    only a stream. So there `start` itself queues the work, on a second stream. gloo's waits hold
    up the host, and its groups are independent, so there the work runs on a second thread.
    """

    def __init__(self, comm: Communicator, home: torch.device | None = None) -> None:
        """`home` is the model's device, if the work is on another."""
        self._comm, device, self._home = comm, comm.device, home or comm.device
        self.has_thread = not comm.waits_on_stream
        self._thread = ThreadPoolExecutor(1, "scrimp") if self.has_thread else None
        self._stream = _cuda.new_stream(device) if _cuda.is_gpu(device) else None
        self._outcome: Future[None] | None = None
        self._work: Callable[[], None] | None = None

    def start(self, work: Callable[[], None]) -> None:
        self._comm.is_lent = True
        # It holds tensors that the second stream has yet to read, whose memory must not be reused.
        self._work = work
        if self._stream is not None:
            self._stream.wait_stream(_cuda.current_stream(self._comm.device))
        if self._thread is not None:
            self._outcome = self._thread.submit(self._run_on_thread, work)
            return
        self._outcome = Future()
        try:
            self._run(work)
        except BaseException as error:
            self._outcome.set_exception(error)
            raise
        self._outcome.set_result(None)

    def wait(self) -> None:
        """After an error it raises every time, since the ranks no longer agree on what was sent."""
        if self._outcome is not None:
            with self._comm.waiting():
                self._outcome.result()
            self._outcome = None
            if self._stream is not None:
                _cuda.current_stream(self._comm.device).wait_stream(self._stream)
            self._work, self._comm.is_lent = None, False

    def _run_on_thread(self, work: Callable[[], None]) -> None:
        # A new thread starts on GPU 0, and would open a context there.
        if self._stream is not None:
            _cuda.api.set_device(self._stream.device_index)
        elif _cuda.is_gpu(self._home):
            _cuda.api.set_device(self._home.index)
        self._run(work)

    def _run(self, work: Callable[[], None]) -> None:
        on_stream = nullcontext() if self._stream is None else _cuda.on_stream(self._stream)
        with torch.no_grad(), self._comm.in_background(), on_stream:
            work()
