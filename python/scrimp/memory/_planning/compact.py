"""Sequences that take little memory. A plan keeps dozens of traces and schedules on the host."""

import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")


class Computed(Sequence[Item]):
    """Makes each item from its index whenever it is asked for."""

    def __init__(self, length: int, make: Callable[[int], Item]) -> None:
        self._indices, self._make = range(length), make

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[Item]:
        return map(self._make, self._indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(map(self._make, self._indices[index]))
        return self._make(self._indices[index])


def packed_rows(rows: Sequence[tuple[int, ...]]) -> Sequence[Any]:
    """Tuples of one width, in a fifth of the memory."""
    flat, width = array("q", itertools.chain.from_iterable(rows)), len(rows[0]) if rows else 0
    return Computed(len(rows), lambda index: tuple(flat[index * width : (index + 1) * width]))
