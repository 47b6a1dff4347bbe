"""A schedule as data: what each rank computes, in order. All else about it follows from that."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.distributed.pipelining import Schedule1F1B, ScheduleGPipe

from scrimp._numbers import whole_numbers
from scrimp._torch_private import pipelining as _private

_MOST_ACTIONS = 1 << 20


class Action(NamedTuple):
    """One computation of one stage on one micro-batch.

    Its `kind` is "F" for the forward or "B" for the backward. A zero-bubble schedule splits the
    backward into "I", for the inputs' gradients, and "W", for the weights'.
    """

    stage: int
    kind: str
    microbatch: int


Arrival = Callable[[Action, float], float]
"""When the result of an action that ends at the given time has reached the next stage."""


@dataclass(frozen=True)
class Timetable:
    """Each rank's actions, in the order in which it runs them. `print` draws it.

    Attributes:
        orders: for each rank, its actions.
    """

    orders: Sequence[Sequence[Action]]

    @staticmethod
    def of(schedule: Any) -> "Timetable":
        """That of one of scrimp's schedules, or of torch's."""
        if isinstance(own := getattr(schedule, "timetable", None), Timetable):
            return own
        stage, microbatches = _private.stages_of(schedule)[0], _private.microbatches_of(schedule)
        if isinstance(schedule, ScheduleGPipe):
            return Timetable.gpipe(stage.num_stages, microbatches)
        if isinstance(schedule, Schedule1F1B):
            return Timetable.one_f_one_b(stage.num_stages, microbatches)
        rows = (_private.computations(schedule, rank) for rank in range(stage.group_size))
        return Timetable([list(itertools.starmap(Action, row)) for row in rows])

    @staticmethod
    def gpipe(stages: int, microbatches: int) -> "Timetable":
        """All forwards, and then all backwards."""
        _check_sizes(stages, microbatches)
        return Timetable([list(_lagging(s, microbatches, microbatches)) for s in range(stages)])

    @staticmethod
    def one_f_one_b(stages: int, microbatches: int) -> "Timetable":
        """Each stage runs a forward ahead for each later stage, and then takes turns."""
        _check_sizes(stages, microbatches)
        return Timetable([list(_lagging(s, microbatches, stages - 1 - s)) for s in range(stages)])

    @staticmethod
    def chimera(stages: int, microbatches: int) -> "Timetable":
        """The first half of the micro-batches goes down the ranks, and the second half comes up."""
        _check_sizes(stages, microbatches)
        if stages % 2 or microbatches % 2:
            raise ValueError(
                f"Chimera got {stages} stages and {microbatches} micro-batches; make both even"
            )
        slots: list[list[tuple[int, Action]]] = [[] for _ in range(stages)]
        for microbatch, stage in itertools.product(range(microbatches), range(stages)):
            goes_up, number = divmod(microbatch, microbatches // 2)
            # Each pipeline is 1F1B, with a micro-batch in every second slot. A rank merges the two.
            first = 2 * number
            slots[stages - 1 - stage if goes_up else stage] += [
                (first + stage, Action(stage, "F", microbatch)),
                (first + 2 * stages - 1 - stage, Action(stage, "B", microbatch)),
            ]
        return Timetable([[action for _, action in sorted(row)] for row in slots])

    def in_flight(self, rank: int, stage: int) -> int:
        """The most micro-batches whose activations that stage of that rank holds at once."""
        changes = {"F": 1, "B": -1, "I": 0, "W": -1}
        own = (changes[action.kind] for action in self.orders[rank] if action.stage == stage)
        return max(itertools.accumulate(own, initial=0))

    def length(self, forward: float = 1, backward: float = 2) -> float:
        """The time of a step, if every stage takes these times and the links take none."""
        return max(end for _, end in spans(self, _alike(forward, backward)).values())

    def __str__(self) -> str:
        """A row for each rank, with a backward twice as long as a forward. Dots are idle time."""
        times, lines = spans(self, _alike(1, 2)), []
        width = 2 + len(str(max(action.microbatch for action in times)))
        for rank, order in enumerate(self.orders):
            cells = ["."] * round(self.length())
            for action in order:
                start, end = map(round, times[action])
                text = f"{action.kind}{action.microbatch}".ljust(width * (end - start) - 1, "-")
                cells[start:end] = [text, *[""] * (end - start - 1)]
            row = "".join(cell and f"{cell} ".ljust(width) for cell in cells)
            lines.append(f"rank {rank}  {row}".rstrip())
        return "\n".join(lines)


def spans(
    timetable: Timetable,
    seconds: Callable[[Action], float],
    arrival: Arrival = lambda _, end: end,
) -> dict[Action, tuple[float, float]]:
    """When each action starts and ends, if it starts as soon as its rank and its input allow."""
    last = max(action.stage for order in timetable.orders for action in order)
    times: dict[Action, tuple[float, float]] = {}
    arrived: dict[tuple[int, bool, int], float] = {}  # By stage, direction and micro-batch.
    done, clocks = [0] * len(timetable.orders), [0.0] * len(timetable.orders)
    while len(times) < sum(map(len, timetable.orders)):
        before = len(times)
        for rank, order in enumerate(timetable.orders):
            while done[rank] < len(order):
                stage, kind, microbatch = action = order[done[rank]]
                is_forward = kind == "F"
                has_source = kind != "W" and stage != (0 if is_forward else last)
                if has_source and (stage, is_forward, microbatch) not in arrived:
                    break
                start = max(
                    clocks[rank], arrived[stage, is_forward, microbatch] if has_source else 0
                )
                clocks[rank], done[rank] = start + seconds(action), done[rank] + 1
                times[action] = start, clocks[rank]
                if kind != "W" and 0 <= (target := stage + (1 if is_forward else -1)) <= last:
                    arrived[target, is_forward, microbatch] = arrival(action, clocks[rank])
        if len(times) == before:
            stuck = [order[n] for order, n in zip(timetable.orders, done, strict=True) if order[n:]]
            raise ValueError(f"the timetable cannot finish: {stuck} wait for each other")
    return times


def _lagging(stage: int, microbatches: int, lag: int) -> Iterator[Action]:
    for microbatch in range(microbatches + lag):
        if microbatch < microbatches:
            yield Action(stage, "F", microbatch)
        if microbatch >= lag:
            yield Action(stage, "B", microbatch - lag)


def _alike(forward: float, backward: float) -> Callable[[Action], float]:
    times = {"F": forward, "B": backward, "I": backward / 2, "W": backward / 2}
    return lambda action: times[action.kind]


def _check_sizes(stages: int, microbatches: int) -> None:
    whole_numbers(1, stages=stages, microbatches=microbatches)
    if 2 * stages * microbatches > _MOST_ACTIONS:
        raise ValueError(
            f"{stages} stages and {microbatches} micro-batches make over {_MOST_ACTIONS} actions; "
            "use fewer, larger micro-batches"
        )
