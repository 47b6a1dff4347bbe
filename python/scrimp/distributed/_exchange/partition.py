"""Who owns which elements. A partition is plain data: buckets, each a list of pieces.

A bucket travels in one collective. Every element lies in one piece, and a parameter's pieces lie in
order in consecutive buckets. Each function here makes a partition of `classes`, which map the
numbers of parameters that share their codecs to their sizes.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from scrimp._ops import BLOCK, block_count

# Packets start on this boundary, which the kernels' widest loads need.
_ALIGNMENT = 16


@dataclass(frozen=True)
class Piece:
    """Consecutive elements of one parameter, which one rank owns."""

    param: int
    start: int
    size: int
    owner: int
    owned_start: int
    """How many elements of this parameter the owner has before this piece."""

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.size)

    @property
    def owned_span(self) -> slice:
        return slice(self.owned_start, self.owned_start + self.size)


Partition = list[list[Piece]]
Classes = Iterable[Mapping[int, int]]
Partitioner = Callable[[Classes, int, int], Partition]
"""It takes the classes, the number of ranks and the bucket size."""


def stripes(classes: Classes, world_size: int, bucket_size: int) -> Partition:
    """Each rank owns an equal stripe of each bucket. Saved state depends on this very result."""
    buckets: Partition = []
    # Each class is cut by itself, so that the stripes stay level when the codecs differ.
    for sizes in classes:
        new = _equal_stripes(sizes, world_size, bucket_size)
        # A small class rides along with the last bucket, to save two collectives.
        if buckets and len(new) == 1:
            buckets[-1] += new.pop()
        buckets += new
    return buckets


def whole_tensors(classes: Classes, world_size: int, bucket_size: int) -> Partition:
    """Each parameter goes whole to the rank with the least load, for rules that need a matrix."""
    buckets: Partition = []
    loads, room = [0] * world_size, 0
    for param, size in (entry for sizes in classes for entry in sizes.items() if entry[1] > 0):
        if size > room:
            buckets.append([])
            room = bucket_size
        owner = loads.index(min(loads))
        buckets[-1].append(Piece(param, 0, size, owner, 0))
        loads[owner], room = loads[owner] + size, room - size
    return buckets


def fsdp_rows(classes: Classes, world_size: int, _: int) -> Partition:
    """One bucket, in which rank r owns the r-th of a parameter's equally long rows."""
    rows = [(param, size // world_size) for sizes in classes for param, size in sizes.items()]
    return [[Piece(p, r * row, row, r, 0) for p, row in rows if row for r in range(world_size)]]


def _equal_stripes(sizes: Mapping[int, int], world_size: int, bucket_size: int) -> Partition:
    """Equal buckets of at most `bucket_size` elements, give or take a block."""
    total = sum(block_count(size) for size in sizes.values())
    bucket_count = -(-total // block_count(bucket_size))
    left = deque((param, 0, size) for param, size in sizes.items() if size > 0)
    owned: Counter[tuple[int, int]] = Counter()
    buckets: Partition = [[] for _ in range(bucket_count)]
    for number, bucket in enumerate(buckets):
        for owner in range(world_size):
            # Dealing the spare blocks rank by rank within a round keeps the owners' loads level.
            room = len(range(number * world_size + owner, total, bucket_count * world_size)) * BLOCK
            while room > 0:
                param, start, size = left.popleft()
                if size > room:
                    left.appendleft((param, start + room, size - room))
                    size = room
                bucket.append(Piece(param, start, size, owner, owned[param, owner]))
                owned[param, owner] += size
                room -= block_count(size) * BLOCK
    return [bucket for bucket in buckets if bucket]


def pack(
    pieces: Iterable[Piece], packet_bytes: Callable[[Piece], int]
) -> tuple[dict[Piece, slice], int]:
    """Where each piece's packet lies in its owner's stripe, and the longest stripe's length."""
    ends: Counter[int] = Counter()
    places = {}
    for piece in pieces:
        start, length = ends[piece.owner], packet_bytes(piece)
        places[piece] = slice(start, start + length)
        ends[piece.owner] += -(-length // _ALIGNMENT) * _ALIGNMENT
    return places, max(ends.values(), default=0)
