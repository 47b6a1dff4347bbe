"""The devices and links that a pipeline may use, read from `partition`'s arguments."""

import math
import re
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

from scrimp import _partition
from scrimp._numbers import positive, whole_numbers
from scrimp.distributed import LinkSpeed
from scrimp.memory._planning.budget import parse_budget

UNLIMITED = 1 << 62
_MOST_DEVICES = 64  # The search grows with the fourth power of their number.
# With no links given, this speed only breaks ties in favour of the cut with fewer bytes.
_FREE = LinkSpeed(1e11, latency=0)
_RATE = re.compile(r"(\d+\.?\d*)\s*([kmgKMG]?)(?:([bB]its?|b)|([bB]ytes?|B))(?:ps|/s)?")
_RATE_FORMS = 'bytes a second, text such as "100Mbit" or "12 MB/s", or a LinkSpeed'


class Machines(NamedTuple):
    speeds: list[float]
    memory: list[int]
    links: list[list[LinkSpeed]]
    """From each device to each later one."""

    @staticmethod
    def of(count: int, speeds: Any, links: Any, memory: Any) -> "Machines":
        whole_numbers(1, stages=count)
        if count > _MOST_DEVICES:
            raise ValueError(f"stages is {count}; a pipeline can have {_MOST_DEVICES} at most")
        speeds = _each("speeds", 1.0 if speeds is None else speeds, count, "device")
        positive(**{f"speeds[{index}]": speed for index, speed in enumerate(speeds)})
        sizes = list(map(_size, _each("memory", memory, count, "device")))
        return Machines(speeds, sizes, _links(links, count))

    def for_search(self) -> _partition.Machines:
        devices = list(map(_partition.Device, self.speeds, self.memory))
        wires = [
            [_partition.Wire(1 / link.bytes_per_second, link.latency) for link in row]
            for row in self.links
        ]
        return _partition.Machines(devices, wires)

    def link(self, one: int, other: int) -> LinkSpeed:
        return self.links[min(one, other)][max(one, other)]


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _each(name: str, value: Any, count: int, what: str) -> list[Any]:
    if not _is_list(value):
        return [value] * count
    if len(value) != count:
        raise ValueError(
            f"{name} has {len(value)} entries; pass one value, or {count}, one for each {what}"
        )
    return list(value)


def _size(memory: object) -> int:
    if memory is None or memory == math.inf:
        return UNLIMITED
    if (limit := parse_budget(memory)) is None or limit.share:
        raise ValueError(f'memory is {memory!r}; pass bytes, or a size such as "16GiB"')
    return limit.nbytes


def _links(links: Any, count: int) -> list[list[LinkSpeed]]:
    table = [[_FREE] * count for _ in range(count)]
    if _is_list(links) and links and all(map(_is_list, links)):
        for one, row in enumerate(_each("links", links, count, "device")):
            table[one][one + 1 :] = map(
                _link, _each(f"links[{one}]", row, count, "device")[one + 1 :]
            )
    elif _is_list(links):
        chain = list(map(_link, _each("links", links, count - 1, "pair of neighbours")))
        for one in range(count):
            for other in range(one + 1, count):
                # Past a device that is left out, the traffic still takes each link in between.
                path = chain[one:other]
                speed = min(link.bytes_per_second for link in path)
                table[one][other] = LinkSpeed(speed, sum(link.latency for link in path))
    elif links is not None:
        table = [[_link(links)] * count for _ in range(count)]
    return table


def _link(link: object) -> LinkSpeed:
    if isinstance(link, LinkSpeed):
        return link
    if isinstance(link, str) and (match := _RATE.fullmatch(link.strip())):
        number = float(match[1]) * 1000 ** " kmg".index(match[2].lower() or " ")
        link = number / 8 if match[3] else number
    if not isinstance(link, Real) or not float(link) > 0:
        raise ValueError(f"cannot read the link {link!r}; pass {_RATE_FORMS}")
    return LinkSpeed(float(link))
