"""The rule for a forward that cannot see ahead: give up what is cheapest, and only when pressed."""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from scrimp._planner import ABSENT, LOSSY, SWAPPED
from scrimp._torch_private import recording as _private
from scrimp.memory._fit._stash import Stash
from scrimp.memory._fit._tape import Tape
from scrimp.memory._fit._trace import NO_LOSS, REPLAY_SECONDS, Setting, TracedOp
from scrimp.memory._tolerance import Tolerance

_LONGEST_WALK = 64
_POLLED_EACH_OP = 32
# A swap leaves the backward every choice. Where one is possible, a replay or the packed values may
# take only this share of the limit, since nothing yet tells how much the backward can spare.
_COMMITTED_SHARE = 1 / 16


class Evictor:
    """As in dynamic tensor rematerialization, a value's price includes the replays that it would
    join. So what stays is spread along the forward, and no replay grows too long to fit.
    """

    def __init__(
        self,
        tape: Tape,
        stash: Stash,
        setting: Setting,
        ops: Sequence[TracedOp],
        losses: Mapping[int, tuple[Tolerance, int]],
    ) -> None:
        self._tape, self._stash, self._stasher = tape, stash, setting.stasher
        self._new_gradient_bytes = setting.new_gradient_bytes
        self._ops, self._losses = ops, losses
        self._shared: list[int] = []  # Held by us, and perhaps still by the program.
        self._offers: list[tuple[float, int]] = []
        # Replayed ops form groups, each with its seconds and bytes, and fed by some held values.
        self._parents: dict[int, int] = {}
        self._seconds: dict[int, float] = {}
        self._bytes: dict[int, int] = {}
        self._fed: dict[int, list[int]] = defaultdict(list)
        self.given_up = 0
        """The bytes of saved values that a plain step would still hold."""

    def watch(self, index: int) -> None:
        self._shared.append(index)

    def poll(self, *, everything: bool = False) -> None:
        """Finds out what the program has let go of. Until it has, dropping frees nothing."""
        shared, tape = self._shared, self._tape
        if everything or len(shared) <= 2 * _POLLED_EACH_OP:
            older, rest, newer = [], [], shared
        else:
            older, newer = shared[:_POLLED_EACH_OP], shared[-_POLLED_EACH_OP:]
            rest = shared[_POLLED_EACH_OP:-_POLLED_EACH_OP]

        def is_still_shared(index: int) -> bool:
            storage = tape.held.get(index)
            if storage is not None and _private.is_only_holder(storage):
                if tape.values[index].released is None:
                    tape.values[index].released = len(tape.ops) - 1
                heapq.heappush(self._offers, (0.0, index))
                return False
            return storage is not None

        self._shared = [*rest, *filter(is_still_shared, older), *filter(is_still_shared, newer)]

    def make_room(self, needed: int, limit: int) -> None:
        window = self._stasher.window(limit)
        most_committed = _COMMITTED_SHARE * (limit - self._new_gradient_bytes)
        has_polled = False
        while self._tape.live + self._stash.nbytes + needed + window > limit:
            if not self._offers:
                if has_polled:
                    return self._stash.settle(0)
                self.poll(everything=True)
                has_polled = True
                continue
            quoted, index = heapq.heappop(self._offers)
            price, form = self._cheapest(index, window, most_committed)
            if price == math.inf:
                continue
            if price > quoted:
                heapq.heappush(self._offers, (price, index))
            else:
                self._evict(index, form)
                self._stash.settle(window)

    def _cheapest(self, index: int, window: int, most_committed: float) -> tuple[float, int]:
        """The seconds for each byte freed, and the form to take."""
        tape, value = self._tape, self._tape.values[index]
        is_stashed = index in self._stash
        is_ours = index in tape.held and _private.is_only_holder(tape.held[index])
        nbytes = self._stash.size(index) if is_stashed else value.nbytes * is_ours
        options = []
        is_replayable = tape.ops[value.op].is_replayable
        commitments = {}
        if nbytes and is_replayable:
            walk, groups = self._replays(index)
            seconds = sum(map(self._op_seconds, walk)) + sum(self._seconds[g] for g in groups)
            options.append((seconds / nbytes, ABSENT))
            commitments[ABSENT] = sum(map(self._op_bytes, walk)) + sum(
                map(self._bytes.__getitem__, groups)
            )
        if nbytes and not is_stashed:
            prices = self._stasher.prices(value, self._losses.get(index, NO_LOSS), window)
            for form, (left, store, load) in prices.items():
                if left < nbytes and (form != LOSSY or is_replayable or not value.is_read):
                    # A step that is short of memory waits for its copies.
                    waiting = value.nbytes * self._stasher.seconds_per_swapped_byte
                    seconds = store + load + (waiting if form == SWAPPED else 0)
                    options.append((seconds / (nbytes - left), form))
                    commitments[form] = left and left + self._stash.nbytes
        if SWAPPED in commitments or (is_stashed and window):
            options = [o for o in options if commitments[o[1]] <= max(0, most_committed)]
        return min(options, default=(math.inf, ABSENT))

    def _evict(self, index: int, form: int) -> None:
        tape, value = self._tape, self._tape.values[index]
        if index in self._stash:
            self._stash.discard(index)
        else:
            storage = tape.held[index]
            allowed = self._losses.get(index, NO_LOSS)[0]
            if form != ABSENT and not self._stash.put(index, form, value, storage, allowed):
                value.is_mask = False
                return heapq.heappush(self._offers, (0.0, index))
            if (buffer := tape.buffers.get(id(storage))) is not None:
                tape.forget(buffer)
            else:
                tape.live -= value.nbytes  # It was a copy, made before a write.
            del tape.held[index]
            self.given_up += value.nbytes
        if form != ABSENT:
            return heapq.heappush(self._offers, (0.0, index))
        walk, groups = self._replays(index)
        root = value.op
        seconds = sum(map(self._op_seconds, walk)) + sum(self._seconds.pop(g) for g in groups)
        self._bytes[root] = sum(map(self._op_bytes, walk)) + sum(map(self._bytes.pop, groups))
        self._parents |= dict.fromkeys((*walk, *groups, root), root)
        self._seconds[root] = seconds
        for op in walk:
            for source in tape.ops[op].inputs:
                self._fed[source].append(op)

    def _replays(self, index: int) -> tuple[list[int], set[int]]:
        """The ops that dropping the value would add to the replays, and the groups they join."""
        tape = self._tape
        groups = {self._group(op) for op in self._fed.get(index, ())}
        walk: list[int] = []
        waiting = [tape.values[index].op]
        while waiting and len(walk) < _LONGEST_WALK:
            op = waiting.pop()
            if op in self._parents:
                groups.add(self._group(op))
            elif op not in walk:
                walk.append(op)
                absent = (i for i in tape.ops[op].inputs if i not in tape.held)
                waiting += (tape.values[i].op for i in absent if not self._stash.is_exact(i))
        return walk, groups

    def _group(self, op: int) -> int:
        while (parent := self._parents[op]) != op:
            self._parents[op] = self._parents[parent]
            op = parent
        return op

    def _op_bytes(self, op: int) -> int:
        recorded, values = self._tape.ops[op], self._tape.values
        return sum(values[i].nbytes for i in (*recorded.inputs, *(i for i, _ in recorded.outputs)))

    def _op_seconds(self, op: int) -> float:
        return REPLAY_SECONDS + (self._ops[op].seconds if op < len(self._ops) else 0.0)
