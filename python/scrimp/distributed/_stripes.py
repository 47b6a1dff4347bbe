"""Cuts parameters into buckets, and each bucket into one stripe for each rank. Plain data."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from scrimp._ops import BLOCK, block_count

# Packets start on this boundary, which the kernels' widest loads need.
_ALIGNMENT = 16


@dataclass(frozen=True)
class Piece:
    """Consecutive elements of one parameter, which one rank owns. It starts on a whole block."""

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


def cut(sizes: Mapping[int, int], world_size: int, bucket_size: int) -> list[list[Piece]]:
    """Equal buckets of at most `bucket_size` elements, give or take a block, for {param: size}."""
    total = sum(block_count(size) for size in sizes.values())
    bucket_count = -(-total // block_count(bucket_size))
    left = deque((param, 0, size) for param, size in sizes.items() if size > 0)
    owned: Counter[tuple[int, int]] = Counter()
    buckets: list[list[Piece]] = [[] for _ in range(bucket_count)]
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


def cut_classes(
    classes: Iterable[Mapping[int, int]], world_size: int, bucket_size: int
) -> list[list[Piece]]:
    """Cuts each class by itself, so that stripes stay level when their codecs differ."""
    buckets: list[list[Piece]] = []
    for sizes in classes:
        new = cut(sizes, world_size, bucket_size)
        # A small class rides along with the last bucket, to save two collectives.
        if buckets and len(new) == 1:
            buckets[-1] += new.pop()
        buckets += new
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
    return places, max(ends.values())
