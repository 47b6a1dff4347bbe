import itertools

import pytest

from bench.memory.drift import between_baselines


def test_a_steady_slowing_of_the_machine_cancels():
    slowness, costs = itertools.count(1), {"plain": 2.0, "same": 2.0, "slower": 3.0}
    timers = {name: lambda cost=cost: cost * next(slowness) for name, cost in costs.items()}
    timings = between_baselines(timers, "plain", rounds=3)
    for name, cost in costs.items():
        assert timings[name][1:] == pytest.approx([cost / 2] * 3)
