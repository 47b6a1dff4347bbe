"""Finds a schedule for input sizes that have never run.

A schedule names ops and values by index, so it serves any step with the same ops whose tensors are
no larger. Sizes are rounded up by an eighth at most, and all that round alike share a schedule.
Its trace is a measured one if there is one that close, and otherwise a predicted one.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterator

from scrimp._planner import Effort
from scrimp.memory._planning.budget import Limit
from scrimp.memory._planning.cache import Cache, CacheEntry, Signature
from scrimp.memory._planning.mixture import Mixture, Sizes, distance
from scrimp.memory._planning.prediction import predict
from scrimp.memory._planning.schedule import Planner, Schedule

_MOST_PREDICTED = 32
_SIGNIFICANT_BITS = 4
_CLOSE = 1 + 2 ** (1 - _SIGNIFICANT_BITS)
# The full search is slow, so it waits until a schedule has been used this often.
_LOANS_BEFORE_FULL_SEARCH = 64
_LONGEST_PAUSE = 64


class Family:
    """The measured steps that have one outline, and from which given sizes can be predicted."""

    def __init__(self, signature: Signature, members: dict[Sizes, CacheEntry]) -> None:
        (self.sizes, self.kind), self.members = signature, members
        self.mixture = Mixture.find(self.sizes, list(members))

    @property
    def any_member(self) -> CacheEntry:
        return next(iter(self.members.values()))

    def unplanned_peak(self) -> int:
        """At exactly the given sizes."""
        assert self.mixture is not None
        sources = [self.members[sizes] for sizes in self.mixture.sources]
        peaks = [entry.unplanned_peak(entry.planner.start_state()) for entry in sources]
        return int(self.mixture.estimate(peaks))

    def rounded_sizes(self) -> Sizes:
        """A size that has never varied, such as the batch's, stays as it is."""
        columns = zip(self.sizes, *self.members, strict=True)
        return tuple(_rounded_up(each[0]) if len({*each}) > 1 else each[0] for each in columns)

    def predict(self, sizes: Sizes) -> CacheEntry | None:
        if (mixture := Mixture.find(sizes, list(self.members))) is None:
            return None
        planners = [self.members[source].planner for source in mixture.sources]
        trace = predict([planner.trace for planner in planners], mixture)
        planner = Planner(trace, planners[0].context)
        planner.inherit(planners, mixture.size)
        return CacheEntry(planner, is_predicted=True)


class Lender:
    """Owns the predicted entries of one plan, and the count of loans that have gone wrong.

    Each miss in a row doubles the number of steps with new sizes that then measure themselves.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._predicted: OrderedDict[tuple[Sizes, Hashable, int], CacheEntry] = OrderedDict()
        self._pause = self._next_pause = 0
        self._has_missed = False

    def family(self, signature: Signature) -> Family | None:
        """None unless steps at other sizes have shown that these would take the same path."""
        if self._pause:
            self._pause -= 1
            return None
        known = self._cache.dependable(signature[1])
        if len(known) < 2:
            return None
        outline = known[min(known, key=lambda sizes: distance(sizes, signature[0]))].outline
        family = Family(signature, {s: e for s, e in known.items() if e.outline == outline})
        return family if family.mixture else None

    def lend(
        self, family: Family, limit: Limit, effort: Effort
    ) -> tuple[CacheEntry, Schedule] | None:
        """A schedule that fits, with the entry that owns it."""
        for entry in self._candidates(family):
            is_proven = entry.loans >= _LOANS_BEFORE_FULL_SEARCH or effort == Effort.GRID
            start = entry.planner.start_state()
            schedule = entry.schedule(limit, effort if is_proven else Effort.GREEDY, start)
            if schedule.fits:
                entry.loans += 1
                self._next_pause *= self._has_missed
                self._has_missed = False
                return entry, schedule
        return None

    def note_miss(self, entry: CacheEntry) -> None:
        """A step has left the schedule that this entry lent it."""
        self._has_missed = True
        self._pause = self._next_pause = min(max(1, 2 * self._next_pause), _LONGEST_PAUSE)
        for key in [key for key, other in self._predicted.items() if other is entry]:
            del self._predicted[key]

    def _candidates(self, family: Family) -> Iterator[CacheEntry]:
        """Those that exist come first. Near the lowest peak only the exact sizes may fit."""
        rest = family.kind, family.any_member.outline
        known = {key[0]: entry for key, entry in self._predicted.items() if key[1:] == rest}
        known |= family.members
        for sizes in sorted((s for s in known if _is_just_above(s, family.sizes)), key=sum):
            if known[sizes].is_predicted:
                self._predicted.move_to_end((sizes, *rest))
            else:
                self._cache.get((sizes, family.kind))
            yield known[sizes]
        for sizes in dict.fromkeys([family.rounded_sizes(), family.sizes]):
            if sizes not in known and (entry := family.predict(sizes)):
                if len(self._predicted) >= _MOST_PREDICTED:
                    self._predicted.popitem(last=False)
                yield self._predicted.setdefault((sizes, *rest), entry)


def _rounded_up(size: int) -> int:
    unit = 1 << max(0, size.bit_length() - _SIGNIFICANT_BITS)
    return -(-size // unit) * unit


def _is_just_above(larger: Sizes, sizes: Sizes) -> bool:
    return all(size <= other <= _CLOSE * size for other, size in zip(larger, sizes, strict=True))
