"""Times work that all ranks do at once. They all get the same answer: the slowest rank's."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from scrimp import _cuda
from scrimp.distributed._comm.communicator import Communicator, agree


@dataclass
class Stopwatch:
    comm: Communicator
    repeats: int

    def now(self) -> float:
        if _cuda.is_gpu(self.comm.device):
            _cuda.synchronize(self.comm.device)
        return time.perf_counter()

    def seconds(self, work: Callable[[], object]) -> float:
        """One run."""

        def timed() -> list[float]:
            start = self.now()
            work()
            return [self.now() - start]

        return self._slowest(timed)[0]

    def medians(self, *works: Callable[[], object]) -> list[float]:
        """They take turns, so that a noisy machine slows all alike. The first round warms up."""
        rounds = [[self.seconds(work) for work in works] for _ in range(self.repeats + 1)]
        return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]

    def median_laps(
        self, laps: Callable[[], Sequence[float]], *, warms_up: bool = True
    ) -> list[float]:
        """For work that times its own parts."""
        rounds = [self._slowest(laps) for _ in range(self.repeats + warms_up)]
        return [statistics.median(column) for column in zip(*rounds[warms_up:], strict=True)]

    def _slowest(self, laps: Callable[[], Sequence[float]]) -> list[float]:
        agree([self.comm], [])  # The ranks start together.
        with self.comm.agreeing():
            own = list(laps())
        slowest: list[float] = max(self.comm.gather(own), key=sum)
        return slowest
