"""Times work that all ranks do at once. They all get the same answer: the slowest rank's."""

import json
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from scrimp.distributed._agreement import agree
from scrimp.distributed._link import Link


@dataclass
class Stopwatch:
    link: Link | None
    device: torch.device
    repeats: int

    def now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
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

    def agree(self, facts: list[str], error: Exception | None) -> None:
        if self.link is not None:
            agree(self.link, self.device, facts, error)
        elif error is not None:
            raise error

    def _slowest(self, laps: Callable[[], Sequence[float]]) -> list[float]:
        own, error = [], None
        self.agree([], None)
        try:
            own = list(laps())
        except Exception as caught:
            error = caught
        self.agree([], error)
        if self.link is None:
            return own
        everyone = map(json.loads, self.link.gather_texts(json.dumps(own), self.device))
        slowest: list[float] = max(everyone, key=sum)
        return slowest
