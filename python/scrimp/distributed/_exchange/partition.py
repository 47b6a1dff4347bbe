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
    return _with_stripes([], classes, world_size, bucket_size)


def whole_matrices(
    classes: Classes,
    world_size: int,
    bucket_size: int,
    costs: Mapping[int, int],
    loads: Counter[int],
) -> Partition:
    """Each parameter in `costs` goes whole to one rank, and the others are striped.

    Matrices level the ranks' `loads`, to which their costs are added. The first striped class then
    levels the last bucket's lengths. Saved state depends on this very result.
    """
    classes = list(classes)
    whole = {p: size for sizes in classes for p, size in sizes.items() if p in costs and size}
    if not whole:
        return stripes(classes, world_size, bucket_size)
    others = [{p: size for p, size in sizes.items() if p not in costs} for sizes in classes]
    filling, *others = sorted(others, key=lambda sizes: -sum(sizes.values()))
    # A backward finishes these, such as a head, before any matrix. If large, they need not wait.
    early = {p: size for p, size in filling.items() if p > max(whole)}
    early = early if sum(early.values()) >= bucket_size else {}
    filling = {p: size for p, size in filling.items() if p not in early}

    buckets = _equal_stripes(early, world_size, bucket_size)
    for run in _runs_for_all_ranks(whole, world_size, bucket_size):
        buckets.append([])
        for param in sorted(run, key=lambda p: -costs[p]):
            owner = min(range(world_size), key=loads.__getitem__)
            loads[owner] += costs[param]
            buckets[-1].append(Piece(param, 0, whole[param], owner, 0))

    lengths = [0] * world_size
    for piece in buckets[-1]:
        lengths[piece.owner] += block_count(piece.size)
    total, gaps = _blocks_in(filling), world_size * max(lengths) - sum(lengths)
    taken = total if total <= gaps + block_count(bucket_size) else gaps
    rooms = [_levelling(lengths, taken), *_equal_rooms(total - taken, world_size, bucket_size)]
    beside, *later = _deal(filling, rooms)
    buckets[-1] += beside
    return _with_stripes(buckets + later, others, world_size, bucket_size)


def fsdp_rows(classes: Classes, world_size: int, _: int) -> Partition:
    """One bucket, in which rank r owns the r-th of a parameter's equally long rows."""
    rows = [(param, size // world_size) for sizes in classes for param, size in sizes.items()]
    return [[Piece(p, r * row, row, r, 0) for p, row in rows if row for r in range(world_size)]]


def _with_stripes(
    buckets: Partition, classes: Classes, world_size: int, bucket_size: int
) -> Partition:
    # Each class is cut by itself, so that the stripes stay level when the codecs differ.
    for sizes in classes:
        new = _equal_stripes(sizes, world_size, bucket_size)
        # A small class rides along with the last bucket, to save two collectives.
        if buckets and len(new) == 1:
            buckets[-1] += new.pop()
        buckets += new
    return buckets


def _runs_for_all_ranks(
    sizes: Mapping[int, int], world_size: int, bucket_size: int
) -> list[list[int]]:
    """The parameters, last first, in runs that fill a bucket and have work for every rank."""
    runs: list[list[int]] = []
    run, total, largest = [], 0, 0
    for param in sorted(sizes, reverse=True):
        run.append(param)
        total, largest = total + sizes[param], max(largest, sizes[param])
        if total >= max(bucket_size, world_size * largest):
            runs.append(run)
            run, total, largest = [], 0, 0
    # What is left would be hard to level by itself.
    return [*runs[:-1], runs[-1] + run] if runs else [run]


def _levelling(lengths: list[int], blocks: int) -> list[int]:
    """How many of the blocks to add to each length, shortest first."""
    shortest = sorted(range(len(lengths)), key=lengths.__getitem__)
    while True:
        level, spare = divmod(blocks + sum(lengths[i] for i in shortest), len(shortest))
        if lengths[shortest[-1]] <= level:
            added = {i: level + (place < spare) - lengths[i] for place, i in enumerate(shortest)}
            return [added.get(i, 0) for i in range(len(lengths))]
        shortest.pop()


def _blocks_in(sizes: Mapping[int, int]) -> int:
    return sum(map(block_count, sizes.values()))


def _equal_stripes(sizes: Mapping[int, int], world_size: int, bucket_size: int) -> Partition:
    """Equal buckets of at most `bucket_size` elements, give or take a block."""
    return _deal(sizes, _equal_rooms(_blocks_in(sizes), world_size, bucket_size))


def _equal_rooms(blocks: int, world_size: int, bucket_size: int) -> list[list[int]]:
    """For each bucket that the blocks need, how many of them each rank owns."""
    stripe_count = -(-blocks // block_count(bucket_size)) * world_size
    # Dealing the spare blocks rank by rank within a round keeps the owners' loads level.
    rooms = [len(range(stripe, blocks, stripe_count)) for stripe in range(stripe_count)]
    return [rooms[i : i + world_size] for i in range(0, min(stripe_count, blocks), world_size)]


def _deal(sizes: Mapping[int, int], rooms: list[list[int]]) -> Partition:
    """Cuts the parameters, in order, into pieces that fill each rank's room in each bucket."""
    left = deque((param, 0, size) for param, size in sizes.items() if size > 0)
    owned: Counter[tuple[int, int]] = Counter()
    buckets: Partition = [[] for _ in rooms]
    for bucket, blocks in zip(buckets, rooms, strict=True):
        for owner, count in enumerate(blocks):
            room = count * BLOCK
            while room > 0:
                param, start, size = left.popleft()
                if size > room:
                    left.appendleft((param, start + room, size - room))
                    size = room
                bucket.append(Piece(param, start, size, owner, owned[param, owner]))
                owned[param, owner] += size
                room -= block_count(size) * BLOCK
    return buckets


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


def stripe_lengths(places: Mapping[Piece, slice], world_size: int) -> list[int]:
    """The bytes that each owner's packets take, where `pack` has placed them."""
    lengths = [0] * world_size
    for piece, place in places.items():
        lengths[piece.owner] = -(-place.stop // _ALIGNMENT) * _ALIGNMENT
    return lengths
