"""Double buffering: an exchange's second stage, on a thread of its own.

Only one thread at a time starts collectives, on groups that nothing else uses: the caller waits
for this one before it touches them. So every rank still starts them in one order.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext

import torch

from scrimp.distributed._link import Link


class Flight:
    def __init__(self, links: Sequence[Link], device: torch.device) -> None:
        self._links, self._device = links, device
        self._thread = ThreadPoolExecutor(1, "scrimp")
        # On the caller's stream, waiting for a collective would hold up the next forward.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._future: Future[None] | None = None

    def start(self, work: Callable[[], None]) -> None:
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        self._future = self._thread.submit(self._run, work)

    def wait(self) -> None:
        """Returns when the work has ended, or raises what it raised. It needs no other rank's call.

        After an error it raises every time, since the ranks no longer agree on what was sent.
        """
        if self._future is None:
            return
        start = time.perf_counter()
        self._future.result()
        self._future = None
        self._links[0].seconds_waited += time.perf_counter() - start
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def _run(self, work: Callable[[], None]) -> None:
        on_stream = nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
        for link in self._links:
            link.counts_waits = False
        try:
            with torch.no_grad(), on_stream:
                work()
        finally:
            for link in self._links:
                link.counts_waits = True
