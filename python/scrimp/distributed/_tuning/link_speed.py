"""How fast the ranks' link runs the exchange's own collectives."""

import math
import time
from collections.abc import Callable
from functools import partial

import torch

from scrimp.distributed._comm.communicator import Communicator
from scrimp.distributed._tuning.forecast import LinkSpeed, StepCosts
from scrimp.distributed._tuning.stopwatch import Stopwatch

_FIRST_BYTES, _MOST_BYTES = 1 << 18, 1 << 28
# One probe takes about this long at most, however slow the link.
_LONGEST_SECONDS, _SHORT_SECONDS = 3.0, 0.3
# In training the link idles during the compute, and a rate limiter then allows a burst.
_PAUSE_SECONDS = 0.05
_PINGS = 10


def measure_link(watch: Stopwatch, exact: StepCosts, compressed: StepCosts) -> LinkSpeed:
    """Sends each codec's own messages: gloo gets less of a link with a few long ones."""
    ping = _both_stages(watch.comm, 16 * watch.comm.size, 1)
    [seconds] = watch.medians(lambda: [ping(None) for _ in range(_PINGS)])
    latency = seconds / (2 * _PINGS * (watch.comm.size - 1))
    speeds = [_speed(watch, costs, latency) for costs in (exact, compressed)]
    size = min(int(speeds[0] * _SHORT_SECONDS), int(exact.packet_bytes / 2), _MOST_BYTES)
    return LinkSpeed(speeds[0], latency, _overlap(watch, size), speeds[1])


def _speed(watch: Stopwatch, costs: StepCosts, latency: float) -> float:
    """From a whole step's traffic, or as many of its buckets as take a few seconds."""
    whole, peers = int(costs.packet_bytes / 2), watch.comm.size - 1
    most = min(whole, _MOST_BYTES)
    size = min(_FIRST_BYTES, most)
    while True:
        count = min(costs.buckets, max(2, math.ceil(costs.buckets * size / whole)))
        exchange = _both_stages(watch.comm, size, count)
        seconds = watch.seconds(partial(exchange, None))
        if seconds >= _LONGEST_SECONDS / 2 or size == most:
            break
        size = min(int(size * min(8, _LONGEST_SECONDS / seconds)), most)

    def after_a_pause() -> list[float]:
        time.sleep(_PAUSE_SECONDS)
        start = watch.now()
        exchange(None)
        return [watch.now() - start]

    [seconds] = watch.median_laps(after_a_pause, warms_up=False)
    sending = max(seconds - 2 * count * peers * latency, seconds / 2)
    return 2 * size * peers / watch.comm.size / sending


def _overlap(watch: Stopwatch, size: int) -> float:
    exchange = _both_stages(watch.comm, size, 2)
    seconds = watch.seconds(partial(exchange, None))
    square = torch.ones(256, 256, dtype=torch.float32, device=watch.comm.device)

    def multiply(times: int) -> None:
        for _ in range(times):
            square @ square

    [ten_products] = watch.medians(partial(multiply, 10))
    # Half of it fits in each stage, and keeps the processor busy for half of that stage.
    work = partial(multiply, math.ceil(10 * seconds / ten_products / 4))
    traffic, busy, both = watch.medians(
        partial(exchange, None), lambda: (work(), work()), partial(exchange, work)
    )
    return min(max((traffic + busy - both) / min(traffic, busy), 0.0), 1.0)


def _both_stages(
    comm: Communicator, size: int, count: int
) -> Callable[[Callable[[], object] | None], None]:
    """Exchanges `size` bytes in `count` buckets. Its argument runs while each stage travels."""
    ranks, device = comm.size, comm.device
    shape = (count, ranks, math.ceil(size / count / ranks))
    sent, received = (torch.zeros(shape, dtype=torch.uint8, device=device) for _ in range(2))

    def exchange(meanwhile: Callable[[], object] | None) -> None:
        ups = [comm.start_all_to_all(*pair) for pair in zip(received, sent, strict=True)]
        downs = []
        if meanwhile is not None:
            meanwhile()
        for up, gathered, rows in zip(ups, sent, received, strict=True):
            comm.wait(up)
            downs.append(comm.start_all_gather(gathered, rows[0]))
        if meanwhile is not None:
            meanwhile()
        for down in downs:
            comm.wait(down)

    return exchange
