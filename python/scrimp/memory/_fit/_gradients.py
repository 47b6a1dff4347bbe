"""Follows the gradients through a backward, as autograd's engine will, to see what is live."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from scrimp.memory._fit._costs import Gradient
from scrimp.memory._fit._nodes import Edge, NodeFacts, Sink


@dataclass
class _Memory:
    nbytes: int
    holders: int = 0


_Waiting = tuple[_Memory, Gradient]


class _Engine:
    def __init__(
        self, nodes: Sequence[NodeFacts], sinks: Sequence[Sink], new: Sequence[bool]
    ) -> None:
        self.live = self.highest = 0
        self._sinks, self._new = sinks, new
        self._waiting: dict[tuple[int, int], _Waiting] = {}
        self._edges_left = Counter(edge[:2] for node in nodes for edge in node.edges if edge)
        for index, node in enumerate(nodes):
            for slot in node.root_slots if node.cost else ():
                assert node.cost is not None
                self._waiting[index, slot] = self._fresh(node.cost.incoming[slot])

    def run(self, index: int, node: NodeFacts) -> None:
        if node.cost is None:
            return
        slots = range(len(node.cost.incoming))
        taken = {s: self._waiting.pop((index, s))[0] for s in slots if (index, s) in self._waiting}
        memories = dict(taken)
        given = [
            None if g is None else (self._hold(memories.setdefault(g.shares, _Memory(g.nbytes))), g)
            for g in node.cost.gradients
        ]
        for memory in taken.values():
            self._release(memory)
        for edge, waiting in zip(node.edges, given, strict=True):
            if edge is not None:
                self._deliver(edge, waiting)

    def _deliver(self, edge: Edge, arriving: _Waiting | None) -> None:
        place = edge[:2]
        earlier = self._waiting.get(place)
        if earlier and arriving:
            memory, gradient = earlier
            if gradient.is_sparse and arriving[1].is_sparse:
                nbytes = memory.nbytes + arriving[0].nbytes
                self._waiting[place] = self._hold(_Memory(nbytes)), gradient
                self._release(memory)
            elif gradient.is_view or memory.holders > 1 or memory.nbytes != edge.nbytes:
                self._waiting[place] = self._fresh(edge.nbytes)
                self._release(memory)
            self._release(arriving[0])
        elif arriving:
            self._waiting[place] = arriving
        self._edges_left[place] -= 1
        if edge.target < 0 and not self._edges_left[place] and place in self._waiting:
            self._accumulate(~edge.target, edge.nbytes, *self._waiting.pop(place))

    def _accumulate(self, sink: int, nbytes: int, memory: _Memory, gradient: Gradient) -> None:
        """A leaf's first gradient is taken over if its layout suits, and copied otherwise."""
        if self._new[sink]:
            suits = memory.nbytes == nbytes and memory.holders == 1
            suits &= gradient.is_contiguous == self._sinks[sink].is_contiguous
            if suits or gradient.is_sparse:
                return
            self._fresh(nbytes)
        self._release(memory)

    def _fresh(self, nbytes: int) -> _Waiting:
        return self._hold(_Memory(nbytes)), Gradient(nbytes, -1)

    def _hold(self, memory: _Memory) -> _Memory:
        self.live += 0 if memory.holders else memory.nbytes
        self.highest = max(self.highest, self.live)
        memory.holders += 1
        return memory

    def _release(self, memory: _Memory) -> None:
        memory.holders -= 1
        self.live -= 0 if memory.holders else memory.nbytes


def gradient_levels(
    nodes: Sequence[NodeFacts], sinks: Sequence[Sink], new: Sequence[bool]
) -> Iterator[tuple[int, int]]:
    """For each node, the bytes of gradients before it, and their highest as its results are added.

    `new` says which sinks have no gradient yet, and so will keep the one that they get.
    """
    engine = _Engine(nodes, sinks, new)
    for index, node in enumerate(nodes):
        before = engine.highest = engine.live
        engine.run(index, node)
        yield before, engine.highest
