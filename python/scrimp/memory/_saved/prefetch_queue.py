"""Swapped activations, which come back just before the backward wants them."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor

from scrimp import _torch_private
from scrimp._swap.port import PINNED, Arrival, Port, Shipment, require_usable

# One op unpacks its tensors in any order, so prefetching starts a little above the one in hand.
_MOST_SAVED_BY_AN_OP = 8
_FURTHEST_LOOK = 256


class _Use:
    """One saving of a shipment. Autograd goes through these from the last to the first."""

    def __init__(self, number: int, shipment: Shipment) -> None:
        self.number, self.shipment = number, shipment
        self.last_backward: int | None = None


class PrefetchQueue:
    """The activations in one place, in the order in which they were saved.

    It owns the copies that are on their way back, which take about `window` bytes at most. A
    shipment itself belongs to the graph, and frees its space when the graph does.
    """

    def __init__(self, place: str, window: int) -> None:
        self.port, self._window = Port(place, window), window
        self._uses: weakref.WeakValueDictionary[int, _Use] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._arrivals: weakref.WeakKeyDictionary[Shipment, Arrival] = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()

    def send(self, flat: Tensor) -> Shipment:
        self.port.ship(shipment := Shipment(flat))
        return shipment

    def next_number(self) -> int:
        """A place in the order, for a tensor that is being saved now and may be sent later."""
        return next(self._numbers)

    def enqueue(self, number: int, shipment: Shipment) -> Callable[[], Tensor]:
        """Notes one use of it, and returns the function that fetches its bytes for that use."""
        use = _Use(number, shipment)
        self._uses[use.number] = use
        return partial(self._fetch, use)

    def _fetch(self, use: _Use) -> Tensor:
        with self._lock:
            use.last_backward = backward = _torch_private.backward_number()
            self.port.settle()
            arrival = self._prefetch(use.shipment)
            # Outside a backward somebody is only looking at one tensor.
            wanted = list(self._wanted_next(use)) if backward >= 0 else []
            for shipment in set(self._arrivals) - {*wanted}:
                del self._arrivals[shipment]
            for shipment in wanted:
                self._prefetch(shipment)
            return arrival.take()

    def _prefetch(self, shipment: Shipment) -> Arrival:
        if shipment not in self._arrivals:
            self._arrivals[shipment] = Arrival(shipment.whole())
        return self._arrivals[shipment]

    def _wanted_next(self, current: _Use) -> Iterator[Shipment]:
        room, seen = self._window, set[Shipment]()
        for number in range(
            current.number + _MOST_SAVED_BY_AN_OP, current.number - _FURTHEST_LOOK, -1
        ):
            use = self._uses.get(number)
            if use is None or use.last_backward == current.last_backward or use.shipment in seen:
                continue
            if use.shipment is not current.shipment:
                room -= use.shipment.nbytes
                if room < 0 and seen - {current.shipment}:
                    return
            seen.add(use.shipment)
            yield use.shipment


_queues: weakref.WeakValueDictionary[tuple[str, int, int], PrefetchQueue]
_queues = weakref.WeakValueDictionary()
# Pinning is slow, so slabs are kept from step to step. A file goes with its last activation.
_pinned_queues: set[PrefetchQueue] = set()


def queue_for(place: str, window: int) -> PrefetchQueue:
    key = place, window, os.getpid()
    queue = _queues.get(key)
    if queue is None or not os.access(place, os.W_OK):
        require_usable(place)
    queue = _queues[key] = queue or PrefetchQueue(place, window)
    if place == PINNED:
        _pinned_queues.add(queue)
    return queue
