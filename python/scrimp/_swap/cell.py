"""The storage of a tensor that lives outside its device, read and written by stretches."""

import functools
import itertools
import os
import statistics
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from scrimp._pages import Churn, hold_down
from scrimp._swap.port import Arrival, Part, Port, Shipment

WINDOW_BYTES = 16 << 20
"""The most that a store has on its way out, and about what it prefetches."""

_MOST_PREFETCHES = 8
_MOST_REMEMBERED = 1 << 16
_numbers = itertools.count()

Method = TypeVar("Method", bound=Callable[..., Any])


def _locked(method: Method) -> Method:
    """A prefetch from one thread must not slip in between another's writes."""

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self.lock:
            return method(self, *args, **kwargs)

    return cast(Method, call)


class Cell:
    """Spans are in bytes. A write sends new bytes, which hide the old ones."""

    def __init__(self, store: "Store", nbytes: int, device: torch.device) -> None:
        self.store, self.nbytes, self.device = store, nbytes, device
        self.number, self.lock = next(_numbers), store.lock
        self.is_foreseen = True
        """Whether its reads recur from step to step, so that their order is worth learning."""
        # By start, and replaced whole, so that copies can share it.
        self._parts: tuple[tuple[int, Part], ...] = ()
        self._arrivals: dict[range, Arrival] = {}
        self._original: Cell | None = None

    def copy(self) -> "Cell":
        """Costs nothing, since what has been sent never changes."""
        twin = Cell(self.store, self.nbytes, self.device)
        twin._parts, twin._original, twin.is_foreseen = self._parts, self.reader(), False
        return twin

    def reader(self) -> "Cell":
        """The cell that prefetches these bytes: the original, while a copy still equals it."""
        original = self._original
        return original if original is not None and original._parts is self._parts else self

    @_locked
    def prefetch(self, span: range) -> None:
        if span and span not in self._arrivals and (parts := self._covering(span)):
            self._arrivals[span] = Arrival(parts)

    def cancel_prefetch(self, span: range) -> None:
        self._arrivals.pop(span, None)

    @_locked
    def read(self, span: range, *, to_change: bool = False) -> Tensor:
        if not span:
            return torch.empty(0, dtype=torch.uint8, device=self.device)
        self.store.port.settle()
        if self.device.type == "cpu":
            hold_down(0 if span in self._arrivals else len(span))
        arrival = self._arrivals.pop(span, None)
        if arrival is None or (to_change and arrival.is_borrowed):
            parts = self._covering(span)
            if parts is None:
                raise RuntimeError(
                    "a weight that was offloaded from the meta device has no values yet; call "
                    "load_state_dict() or initialize it first"
                )
            arrival = Arrival(parts, may_borrow=not to_change)
        return arrival.take()

    @_locked
    def write(self, start: int, flat: Tensor) -> None:
        """Takes over `flat`, which nobody may change again. If this raises, the cell holds it."""
        shipment, stop = Shipment(flat), start + flat.nbytes
        if start == stop:
            return
        before, after = self._within(range(start)), self._within(range(stop, self.nbytes))
        self._parts = (*before, (start, shipment.whole()[0]), *after)
        for span in [s for s in self._arrivals if s.start < stop and start < s.stop]:
            del self._arrivals[span]
        self.store.port.ship(shipment)
        if self.device.type == "cpu":
            hold_down()

    @_locked
    def on_host(self, span: range) -> Tensor:
        """The pinned bytes, to change in place. Only for a cell that is never copied."""
        parts = self._covering(span) or []
        if len(parts) != 1 or parts[0].shipment.parcel is None:
            self.write(span.start, self.read(span, to_change=True))
        [(_, (shipment, offset, nbytes))] = self._within(span)
        self._arrivals.clear()
        return shipment.on_host()[offset : offset + nbytes]

    def _within(self, span: range) -> list[tuple[int, Part]]:
        found = []
        for start, (shipment, offset, nbytes) in self._parts:
            first, last = max(start, span.start), min(start + nbytes, span.stop)
            if first < last:
                found.append((first, Part(shipment, offset + first - start, last - first)))
        return found

    def _covering(self, span: range) -> list[Part] | None:
        parts = [part for _, part in self._within(span)]
        return parts if sum(part.nbytes for part in parts) == len(span) else None


_Read = tuple[int, range]


class Store:
    """Cells in one place. It learns which read follows which two, and prefetches along that."""

    def __init__(self, place: str, *, in_one_piece: bool = False) -> None:
        self.port = Port(place, WINDOW_BYTES, in_one_piece=in_one_piece)
        self.lock = threading.RLock()
        self.churn = Churn()
        """Counts what passes through memory as tensors are initialized, loaded or saved."""
        self._cells: weakref.WeakValueDictionary[int, Cell] = weakref.WeakValueDictionary()
        self._successors: dict[tuple[_Read | None, _Read | None], _Read] = {}
        self._latest: tuple[_Read | None, _Read | None] = None, None
        self._prefetched: list[_Read] = []

    def expect(self, cells: Sequence[Cell]) -> None:
        """A guess for the first step: these are read whole, in this order and then in reverse.

        One that is far larger than most is left out. It is an embedding's, and is read in parts.
        """
        most = max(WINDOW_BYTES, 4 * statistics.median([cell.nbytes for cell in cells] or [0]))
        reads = [self._named(cell, range(cell.nbytes)) for cell in cells if cell.nbytes <= most]
        for order in (reads, reads[::-1]):
            for before, read, after in zip([None, *order], order, order[1:], strict=False):
                self._successors[before, read] = after
        self._successors |= {(None, read): after for read, after in itertools.pairwise(reads)}

    @_locked
    def foresee(self, cell: Cell, span: range) -> None:
        """Notes a read, and prefetches what is likely to be read next."""
        (before, last), read = self._latest, self._named(cell, span)
        if len(self._successors) > _MOST_REMEMBERED:
            self._successors.clear()
        self._successors[before, last] = read
        self._successors.setdefault((None, last), read)
        self._latest = last, read
        former, self._prefetched = self._prefetched, self._likely_next()
        for number, stale in set(former) - {*self._prefetched}:
            if number in self._cells:
                self._cells[number].cancel_prefetch(stale)
        for number, wanted in self._prefetched:
            self._cells[number].prefetch(wanted)

    def _named(self, cell: Cell, span: range) -> _Read:
        self._cells[cell.number] = cell
        return cell.number, span

    def _likely_next(self) -> list[_Read]:
        (before, last), room = self._latest, WINDOW_BYTES
        reads: list[_Read] = []
        while len(reads) < _MOST_PREFETCHES:
            read = self._successors.get((before, last)) or self._successors.get((None, last))
            if read is None or read[0] not in self._cells or (reads and len(read[1]) > room):
                break
            reads.append(read)
            before, last, room = last, read, room - len(read[1])
        return reads


_state_stores: weakref.WeakValueDictionary[tuple[str, int], Store] = weakref.WeakValueDictionary()


def state_store(place: str) -> Store:
    """The store that this process's optimizers share. It lasts as long as any of its cells."""
    key = place, os.getpid()
    return _state_stores.get(key) or _state_stores.setdefault(key, Store(place, in_one_piece=True))
