"""How fast the ranks' link runs the exchange's own collectives."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real

import torch

from scrimp.distributed._link import Link
from scrimp.distributed._rehearsal import StepCosts
from scrimp.distributed._stopwatch import Stopwatch

_FIRST_BYTES, _MOST_BYTES = 1 << 18, 1 << 28
# One probe takes about this long at most, however slow the link.
_LONGEST_SECONDS, _SHORT_SECONDS = 3.0, 0.3
# In training the link idles during the compute, and a rate limiter then allows a burst.
_PAUSE_SECONDS = 0.05
_PINGS = 10


@dataclass(frozen=True)
class LinkSpeed:
    """A link, measured or supposed.

    Args:
        bytes_per_second: what each rank can send while all do.
        latency: the seconds that each other rank adds to a collective.
        overlap: the share of the traffic's time that leaves the processor free, from 0 to 1.
        packet_bytes_per_second: the speed for compressed messages, if it differs.
    """

    bytes_per_second: float
    latency: float = 50e-6
    overlap: float = 1.0
    packet_bytes_per_second: float | None = None

    def __post_init__(self) -> None:
        speeds = self.speed(compressed=False), self.speed(compressed=True)
        is_real = all(isinstance(value, Real) for value in (*speeds, self.latency, self.overlap))
        if not (
            is_real and min(speeds) > 0 and 0 <= self.latency < math.inf and 0 <= self.overlap <= 1
        ):
            raise ValueError(
                f"got {self}; the speed must be above 0, the latency from 0 up, and the overlap "
                "from 0 to 1"
            )

    def speed(self, *, compressed: bool) -> float:
        """In bytes a second, for one kind of traffic."""
        own = self.packet_bytes_per_second if compressed else None
        return self.bytes_per_second if own is None else own


def measure_link(
    link: Link, watch: Stopwatch, exact: StepCosts, compressed: StepCosts
) -> LinkSpeed:
    """Sends each codec's own messages: gloo gets less of a link with a few long ones."""
    ping = _both_stages(link, watch.device, 16 * link.world_size, 1)
    [seconds] = watch.medians(lambda: [ping(None) for _ in range(_PINGS)])
    latency = seconds / (2 * _PINGS * (link.world_size - 1))
    speeds = [_speed(link, watch, costs, latency) for costs in (exact, compressed)]
    size = min(int(speeds[0] * _SHORT_SECONDS), int(exact.packet_bytes / 2), _MOST_BYTES)
    return LinkSpeed(speeds[0], latency, _overlap(link, watch, size), speeds[1])


def _speed(link: Link, watch: Stopwatch, costs: StepCosts, latency: float) -> float:
    """From a whole step's traffic, or as many of its buckets as take a few seconds."""
    whole, peers = int(costs.packet_bytes / 2), link.world_size - 1
    most = min(whole, _MOST_BYTES)
    size = min(_FIRST_BYTES, most)
    while True:
        count = min(costs.buckets, max(2, math.ceil(costs.buckets * size / whole)))
        exchange = _both_stages(link, watch.device, size, count)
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
    return 2 * size * peers / link.world_size / sending


def _overlap(link: Link, watch: Stopwatch, size: int) -> float:
    device = watch.device
    exchange = _both_stages(link, device, size, 2)
    seconds = watch.seconds(partial(exchange, None))
    square = torch.ones(256, 256, dtype=torch.float32, device=device)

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
    link: Link, device: torch.device, size: int, count: int
) -> Callable[[Callable[[], object] | None], None]:
    """Exchanges `size` bytes in `count` buckets. Its argument runs while each stage travels."""
    ranks = link.world_size
    shape = (count, ranks, math.ceil(size / count / ranks))
    sent, received = (torch.zeros(shape, dtype=torch.uint8, device=device) for _ in range(2))

    def exchange(meanwhile: Callable[[], object] | None) -> None:
        ups = [link.start_all_to_all(*pair) for pair in zip(received, sent, strict=True)]
        downs = []
        if meanwhile is not None:
            meanwhile()
        for up, gathered, rows in zip(ups, sent, received, strict=True):
            link.wait(up)
            downs.append(link.start_all_gather(gathered, rows[0]))
        if meanwhile is not None:
            meanwhile()
        for down in downs:
            link.wait(down)

    return exchange
