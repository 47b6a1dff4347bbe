"""Swapped activations, which come back just before the backward wants them."""

import itertools
import os
import threading
import weakref
from collections.abc import Iterator

from torch import Tensor

from scrimp import _torch_private
from scrimp._swap.port import PINNED, Arrival, Port, Shipment, require_usable
from scrimp.memory._saved import Kept

# One op unpacks its tensors in any order, so prefetching starts a little above the one in hand.
_MOST_SAVED_BY_AN_OP = 8
_FURTHEST_LOOK = 256


class Activation:
    def __init__(self, flat: Tensor) -> None:
        self.shipment, self._dtype = Shipment(flat), flat.dtype
        self.arrival: Arrival | None = None

    def prefetch(self) -> Arrival:
        self.arrival = arrival = self.arrival or Arrival(self.shipment.whole())
        return arrival

    def get(self) -> Tensor:
        return self.prefetch().take().view(self._dtype)


class Use:
    """One saving of an activation. Autograd goes through these from the last to the first."""

    def __init__(self, number: int, saved: Kept, activation: Activation) -> None:
        self.number, self.saved, self.activation = number, saved, activation
        self.last_backward: int | None = None


class Shelf:
    """The activations in one place, in the order in which they were saved."""

    def __init__(self, place: str, window: int) -> None:
        self.port, self._window = Port(place, window), window
        self._uses: weakref.WeakValueDictionary[int, Use] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._present: weakref.WeakSet[Activation] = weakref.WeakSet()
        self._lock = threading.RLock()

    def put(self, flat: Tensor) -> Activation:
        activation = Activation(flat)
        self.port.ship(activation.shipment)
        return activation

    def note(self, saved: Kept, activation: Activation) -> Use:
        use = Use(next(self._numbers), saved, activation)
        self._uses[use.number] = use
        return use

    def unpack(self, use: Use) -> Tensor:
        with self._lock:
            use.last_backward = backward = _torch_private.backward_number()
            self.port.settle()
            use.activation.prefetch()
            # Outside a backward somebody is only looking at one tensor.
            wanted = list(self._wanted_next(use)) if backward >= 0 else []
            for activation in set(self._present) - {use.activation, *wanted}:
                activation.arrival = None
            self._present = weakref.WeakSet(wanted)
            for activation in wanted:
                activation.prefetch()
            try:
                return use.saved.unpack()
            finally:
                if use.activation not in wanted:
                    use.activation.arrival = None

    def _wanted_next(self, current: Use) -> Iterator[Activation]:
        room, seen = self._window, set[Activation]()
        for number in range(
            current.number + _MOST_SAVED_BY_AN_OP, current.number - _FURTHEST_LOOK, -1
        ):
            use = self._uses.get(number)
            if use is None or use.last_backward == current.last_backward or use.activation in seen:
                continue
            if use.activation is not current.activation:
                room -= use.activation.shipment.nbytes
                if room < 0 and seen - {current.activation}:
                    return
            seen.add(use.activation)
            yield use.activation


_shelves: weakref.WeakValueDictionary[tuple[str, int, int], Shelf] = weakref.WeakValueDictionary()
# Pinning is slow, so slabs are kept from step to step. A file goes with its last activation.
_pinned_shelves: set[Shelf] = set()


def shelf_for(place: str, window: int) -> Shelf:
    key = place, window, os.getpid()
    shelf = _shelves.get(key)
    if shelf is None or not os.access(place, os.W_OK):
        require_usable(place)
    shelf = _shelves[key] = shelf or Shelf(place, window)
    if place == PINNED:
        _pinned_shelves.add(shelf)
    return shelf
