"""Who owns which elements, and what this rank keeps for each parameter."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from scrimp._layout import Order, memory_order, ordered
from scrimp.distributed._recipe import Route
from scrimp.distributed._stripes import Piece, cut_classes
from scrimp.optim import _shards
from scrimp.optim._state import State, local_size

Placement = list[list[int]]
"""The parameters that were placed together, in classes that share a route."""


@dataclass(eq=False)
class Member:
    """A parameter that takes part. Of a DTensor, this rank's shard does.

    In `state`, "residual" covers the whole parameter. Every other flat array covers the pieces
    that this rank owns, end to end.
    """

    number: int
    param: Tensor
    order: Order
    route: Route
    group: int = 0
    pieces: list[Piece] = field(default_factory=list)
    """Those that this rank owns."""
    state: State = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.layout = self.param.shape, self.param.dtype
        self.shape = local_part(self.param).shape
        self.size = local_size(self.param)
        self.dtype: torch.dtype = self.param.dtype.to_real()

    @property
    def owned(self) -> int:
        return sum(piece.size for piece in self.pieces)

    def zeros(self, size: int, dtype: torch.dtype | None) -> Tensor:
        return torch.zeros(size, dtype=dtype, device=self.param.device)

    def flat(self, like_param: Tensor) -> Tensor:
        return ordered(like_param.detach(), self.order).contiguous().view(-1)

    def own_part(self, flat: Tensor) -> Tensor:
        return torch.cat([flat[:0], *(flat[piece.span] for piece in self.pieces)])


@dataclass
class Ledger:
    rank: int
    world_size: int
    bucket_size: int
    residual_dtype: torch.dtype | None
    """None when nothing is carried between steps."""
    place_in_mesh: str = ""
    """Which part of a divided model these ranks hold."""
    members: dict[int, Member] = field(default_factory=dict)
    placements: list[Placement] = field(default_factory=list)
    buckets: list[list[Piece]] = field(default_factory=list)

    def place_new(self, members: Sequence[Member]) -> None:
        """Gives the members buckets of their own, last first, as a backward finishes them."""
        classes: dict[str, list[Member]] = {}
        for member in reversed(members):
            classes.setdefault(repr(member.route), []).append(member)
        # The small classes hold something of every layer, so they are the last to be ready.
        by_size = sorted(classes.values(), key=lambda same: -sum(member.size for member in same))
        if members:
            self.place([[member.number for member in same] for same in by_size], members)

    def place(self, placement: Placement, members: Iterable[Member]) -> None:
        self.members |= {member.number: member for member in members}
        sizes = [{number: self.members[number].size for number in same} for same in placement]
        for bucket in cut_classes(sizes, self.world_size, self.bucket_size):
            self.buckets.append(bucket)
            for piece in bucket:
                if piece.owner == self.rank:
                    self.members[piece.param].pieces.append(piece)
        self.placements.append(placement)

    def residual_sizes(self, member: Member) -> dict[str, int]:
        sizes = {}
        if self.residual_dtype is not None and not member.route.up.lossless:
            sizes["residual"] = member.size
        if self.residual_dtype is not None and not member.route.down.lossless:
            sizes["owner_residual"] = member.owned
        return sizes

    def complete(self, member: Member) -> None:
        member.state.setdefault("step", 0)
        for name, size in self.residual_sizes(member).items():
            if name not in member.state:
                member.state[name] = member.zeros(size, self.residual_dtype)

    def residuals(self) -> list[Tensor]:
        return [m.state["residual"] for m in self.members.values() if "residual" in m.state]


def local_part(param: Tensor) -> Tensor:
    """Fetched anew for each use, since FSDP may move a shard."""
    if not _shards.is_dtensor(param):
        return param
    with torch.no_grad():
        return _shards.local(param)


def new_member(number: int, param: Tensor, route: Route, group: int = 0) -> Member:
    return Member(number, param, memory_order(local_part(param)), route, group)
