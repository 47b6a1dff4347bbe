"""How fast the ranks' link runs the exchange's own collectives."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real

import torch

from scrimp.distributed._link import Link
from scrimp.distributed._stopwatch import Stopwatch

_FIRST_BYTES, _MOST_BYTES = 1 << 18, 1 << 28
# Long enough that a rate limiter's allowance for bursts does not count.
_ENOUGH_SECONDS = 0.3
_PINGS = 10


@dataclass(frozen=True)
class LinkSpeed:
    """A link, measured or supposed.

    Args:
        bytes_per_second: what each rank can send while all do.
        latency: the seconds that each other rank adds to a collective.
        overlap: the share of the traffic's time that leaves the processor free, from 0 to 1.
    """

    bytes_per_second: float
    latency: float = 50e-6
    overlap: float = 1.0

    def __post_init__(self) -> None:
        values = (self.bytes_per_second, self.latency, self.overlap)
        is_real = all(isinstance(value, Real) for value in values)
        if not (is_real and values[0] > 0 and 0 <= values[1] < math.inf and 0 <= values[2] <= 1):
            raise ValueError(
                f"got {self}; the speed must be above 0, the latency from 0 up, and the overlap "
                "from 0 to 1"
            )


def measure_link(link: Link, watch: Stopwatch, model_bytes: int, bucket_bytes: int) -> LinkSpeed:
    """Sends what an exact step would, or as much of it as takes a moment."""
    peers, device = link.world_size - 1, watch.device
    ping = _both_stages(link, device, 16 * link.world_size, bucket_bytes)
    [seconds] = watch.medians(lambda: [ping(None) for _ in range(_PINGS)])
    latency = seconds / (2 * _PINGS * peers)

    most = min(max(model_bytes, _FIRST_BYTES), _MOST_BYTES)
    size = _FIRST_BYTES
    while True:
        exchange = _both_stages(link, device, size, bucket_bytes)
        before = link.bytes_sent
        exchange(None)
        sent, seconds = link.bytes_sent - before, watch.seconds(partial(exchange, None))
        if seconds >= _ENOUGH_SECONDS or size == most:
            break
        size = min(int(size * min(8, 1.5 * _ENOUGH_SECONDS / seconds)), most)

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
    overlap = min(max((traffic + busy - both) / min(traffic, busy), 0.0), 1.0)
    waiting = 2 * math.ceil(size / bucket_bytes) * peers * latency
    return LinkSpeed(sent / max(traffic - waiting, traffic / 2), latency, overlap)


def _both_stages(
    link: Link, device: torch.device, size: int, bucket_bytes: int
) -> Callable[[Callable[[], object] | None], None]:
    """An exchange of `size` bytes with no kernels. Its argument runs while each stage travels."""
    count, ranks = math.ceil(size / bucket_bytes), link.world_size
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
