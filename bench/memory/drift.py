"""Compares steps that take seconds, on a machine whose speed drifts as quickly."""

import random
import statistics
from collections.abc import Callable, Mapping
from typing import NamedTuple


class Timing(NamedTuple):
    seconds: float
    ratio: float
    """To the baseline: the median over the rounds."""
    least: float
    most: float


def between_baselines(
    timers: Mapping[str, Callable[[], float]], baseline: str, rounds: int
) -> dict[str, Timing]:
    """Sets the seconds that each timer gives against those of the baseline just before and after.

    Medians taken apart can fall in a fast spell for one contender and a slow one for the next.
    """
    others, order = [name for name in timers if name != baseline], random.Random(0)
    runs = {name: list[tuple[float, float]]() for name in timers}
    before = timers[baseline]()
    for _ in range(rounds):
        for name in order.sample(others, len(others)):
            own, after = timers[name](), timers[baseline]()
            runs[name].append((own, 2 * own / (before + after)))
            runs[baseline].append((after, 1.0))
            before = after
    timings = {}
    for name, pairs in runs.items():
        times, ratios = zip(*pairs, strict=True)
        medians = statistics.median(times), statistics.median(ratios)
        timings[name] = Timing(*medians, min(ratios), max(ratios))
    return timings
