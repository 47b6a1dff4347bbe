"""Makes room in a forward that has no schedule. csrc/planner/eviction.h chooses what goes."""

from collections.abc import Sequence

from scrimp._planner import RAW, EvictionQueue
from scrimp.memory._fit.tape import Tape
from scrimp.memory._profile.trace import TracedOp

_POLLED_EACH_OP = 32


class Evictor:
    """Owns the list of held values that could be given up.

    A value is `watch`ed when it is held. Dropping it frees nothing until the program has let go of
    it too, which `poll` finds out. From then on `make_room` may drop it, or store it.
    """

    def __init__(self, tape: Tape, ops: Sequence[TracedOp], given_up: int = 0) -> None:
        self._tape, self._store, self._ops = tape, tape.store, ops
        self._queue = EvictionQueue(tape.context.forms.rates)
        self._shared: list[int] = []  # Held by the store, and perhaps still by the program.
        self.given_up = given_up
        """The bytes of saved values that a plain step would still hold."""

    def watch(self, index: int) -> None:
        self._shared.append(index)

    def poll(self, *, everything: bool = False) -> None:
        """Unless told otherwise it looks at the oldest and the newest few, to bound its time."""
        shared, few = self._shared, _POLLED_EACH_OP
        if everything or len(shared) <= 2 * few:
            rest, polled = [], shared
        else:
            rest, polled = shared[few:-few], shared[:few] + shared[-few:]
        for index in polled:
            if self._store.is_ours_alone(index):
                self._store.note_released(index, self._tape.op_count - 1)
                self._queue.offer(index)
            elif index in self._store.held:
                rest.append(index)
        self._shared = rest

    def make_room(self, needed: int, limit: int) -> None:
        """Gives values up until `needed` more bytes fit under the limit, or none is left."""
        store, context = self._store, self._tape.context
        window, spare = context.forms.rates.window(limit), limit - context.new_gradient_bytes
        has_polled = False
        store.sweep()
        while store.live_bytes + store.stored_bytes + needed + window > limit:
            choice = self._queue.pop(self._value, self._op, window, spare, store.stored_bytes)
            if choice is not None:
                index, form = choice
                if store.form(index) > RAW:
                    store.discard(index)
                elif store.evict(index, form):
                    self.given_up += store.nbytes(index)
                store.settle(window)
                store.sweep()
            elif has_polled:
                return store.settle(0)
            else:
                self.poll(everything=True)
                has_polled = True

    def _value(self, index: int) -> tuple[int, int, int, bool, bool, bool, dict[int, int]]:
        store, op = self._store, self._tape.maker(index)
        nbytes, is_stored = store.nbytes(index), store.form(index) > RAW
        freed = store.stored_size(index) if is_stored else nbytes * store.is_ours_alone(index)
        is_read = self._tape.is_read(index)
        return op.index, nbytes, freed, is_stored, op.is_replayable, is_read, store.sizes(index)

    def _op(self, index: int) -> tuple[float, int, list[int], list[int]]:
        store, op = self._store, self._tape.op(index)
        seconds = self._ops[index].seconds if index < len(self._ops) else 0.0
        nbytes = sum(store.nbytes(i) for i in (*op.inputs, *dict(op.outputs)))
        needs = [self._tape.maker(i).index for i in op.inputs if not store.is_exact(i)]
        return seconds, nbytes, op.inputs, needs
