"""What any optimizer does between the two stages of the exchange, and after them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor

from scrimp import _ops
from scrimp.distributed._bucket import Run
from scrimp.distributed._ledger import Member
from scrimp.distributed._saving import Extras
from scrimp.optim._rule import Group, GroupRules


@dataclass
class Turn:
    """What a stepper needs to know of the step under way."""

    members: list[Member]
    """Those that any rank has a gradient for."""
    weights: dict[int, Tensor]
    """Theirs, flat."""
    clips: list[float]
    """What each group's gradients are multiplied by."""
    number: int
    seed: int
    results: dict[int, Tensor] = field(default_factory=dict)
    grad_norm: Tensor | None = None

    def __post_init__(self) -> None:
        self.used = {member.number for member in self.members}


class Stepper(Extras, ABC):
    rules: GroupRules
    defaults: Group
    groups: list[Group]
    turn: Turn

    @abstractmethod
    def complete(self, member: Member) -> None:
        """Creates whatever state the member's group now needs."""

    @abstractmethod
    def write_updates(self, gradients: Run, updates: Run) -> None: ...

    def begin(self, received: Iterable[Run]) -> None:
        """Work that needs all the gradients. Taking from `received` waits for their buckets."""

    @contextmanager
    def taking(self, turn: Turn) -> Iterator[None]:
        self.turn = turn
        try:
            yield
        finally:
            del self.turn

    def kept_share(self, group: Group) -> float:
        """What every rank multiplies the weights by. That part of a step need not travel."""
        return 1.0

    def reads_weights(self, group: Group) -> bool:
        """Whether the owner's result depends on them: through decay that `kept_share` leaves."""
        return bool(group["weight_decay"]) and self.kept_share(group) == 1

    def apply(self, updates: Run) -> None:
        group = self.groups[updates.members[0].group]
        packets, name = updates.for_kernels()
        _ops.decode_add(
            packets,
            [self.turn.weights[piece.param][piece.span] for piece in updates.pieces],
            name,
            keep=self.kept_share(group),
            stochastic=group["stochastic_rounding"],
            step=self.turn.number,
            keys=[piece.param for piece in updates.pieces],
            starts=[piece.start for piece in updates.pieces],
        )


def moves(group: Group) -> bool:
    # At a rate of zero nothing may move, so what is still owed waits.
    return bool(group.get("lr", 1) != 0)
