"""The search alone, on 1,000 random layers and 16 unequal devices, links and memories."""

import argparse
import random

from bench.figures import spread_columns
from scrimp._partition import Chain, Device, Layer, Machines, Wire
from scrimp.bench.report import Row
from scrimp.bench.timing import seconds

_LAYERS, _DEVICES, _CASES = 1000, 16, 7
_MIB = 1 << 20


def run(arguments: argparse.Namespace) -> list[Row]:
    times = []
    for draw in map(random.Random, range(arguments.steps or _CASES)):
        sizes = [[draw.randrange(1, 8 * _MIB) for _ in range(4)] for _ in range(_LAYERS)]
        layers = [
            Layer(draw.uniform(1e-4, 1e-2), a, b, c, d, [i]) for i, (a, b, c, d) in enumerate(sizes)
        ]
        chain = Chain(layers, [draw.randrange(32 * _MIB) for _ in layers], 64)
        devices = [
            Device(draw.uniform(0.5, 4), draw.randrange(4, 24) << 30) for _ in range(_DEVICES)
        ]
        wires = [[Wire(10 ** draw.uniform(-10, -7), 1e-3) for _ in devices] for _ in devices]
        machines = Machines(devices, wires)
        times.append(seconds(lambda: chain.partition(machines)[0], arguments.device))  # noqa: B023
    return [
        {"suite": "search", "run": "1,000 layers on 16 devices", **spread_columns("ms", times, 1e3)}
    ]
