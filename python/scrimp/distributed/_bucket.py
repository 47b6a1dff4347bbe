"""One bucket's way through a step: up to its owners, and back down."""

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from scrimp import _ops
from scrimp.codecs import Codec
from scrimp.distributed._ledger import Member
from scrimp.distributed._link import Link
from scrimp.distributed._recipe import Route
from scrimp.distributed._stripes import Piece, pack

Offer = tuple[Tensor, float]
"""A flat gradient, and what to multiply it by."""


@dataclass
class Run:
    """Pieces that share a group, a codec and a dtype, and so a call of a kernel."""

    pieces: list[Piece]
    members: list[Member]
    packets: list[Tensor]
    codec: Codec
    dtype: torch.dtype
    """What the packets were made from."""

    def __iter__(self) -> Iterator[tuple[Piece, Member]]:
        return zip(self.pieces, self.members, strict=True)

    def for_kernels(self) -> tuple[list[Tensor], str]:
        return self.codec._for_kernels(self.packets, [p.size for p in self.pieces], self.dtype)

    def decode_into(self, outputs: list[Tensor]) -> None:
        self.codec._read(self.packets, outputs, self.dtype)

    def decoded(self) -> list[Tensor]:
        outputs = [self.packets[0].new_empty(p.size, dtype=torch.float32) for p in self.pieces]
        self.decode_into(outputs)
        return outputs

    def encode_call(
        self, inputs: list[Tensor], residuals: list[Tensor], seed: int
    ) -> _ops.EncodeCall:
        keys, starts = [p.param for p in self.pieces], [p.start for p in self.pieces]
        share = self.codec.residual_share
        return _ops.EncodeCall(inputs, residuals, self.packets, 1.0, share, seed, keys, starts)

    def carries(self, name: str) -> bool:
        return name in self.members[0].state


class Bucket:
    def __init__(
        self,
        pieces: list[Piece],
        members: Mapping[int, Member],
        routes: Mapping[int, Route],
        link: Link,
    ) -> None:
        self._pieces, self._members, self._link = pieces, members, link
        self.routes = {piece.param: routes[piece.param] for piece in pieces}
        dtypes = {number: members[number].dtype for number in self.routes}
        up, up_bytes = pack(
            pieces, lambda p: routes[p.param].up.packet_bytes(p.size, dtypes[p.param])
        )
        # Updates are fp32 whatever the weights are, so that small ones survive.
        down, down_bytes = pack(
            pieces, lambda p: routes[p.param].down.packet_bytes(p.size, torch.float32)
        )
        ranks, device = link.world_size, members[pieces[0].param].param.device
        self.packet_bytes = ranks * (up_bytes + down_bytes)
        self.plain_bytes = 2 * sum(p.size * dtypes[p.param].itemsize for p in pieces)

        def buffer(*shape: int) -> Tensor:
            # Zeroed, since the padding travels too.
            return torch.zeros(shape, dtype=torch.uint8, device=device)

        # The updates arrive only after the gradients have left, so they share memory.
        shared = buffer(ranks * max(up_bytes, down_bytes))
        self._sent = shared[: ranks * up_bytes].view(ranks, -1)
        self._gathered = shared[: ranks * down_bytes].view(ranks, -1)
        self._received, self._update = buffer(ranks, up_bytes), buffer(down_bytes)
        self.buffer_bytes = shared.nbytes + self._received.nbytes + self._update.nbytes

        owned = [piece for piece in pieces if piece.owner == link.rank]
        self._to_owners = self._runs(pieces, lambda p: self._sent[p.owner, up[p]], is_up=True)
        self._from_ranks = self._runs(owned, lambda p: self._received[:, up[p]], is_up=True)
        self._to_ranks = self._runs(owned, lambda p: self._update[down[p]], is_up=False)
        self._from_owners = self._runs(
            pieces, lambda p: self._gathered[p.owner, down[p]], is_up=False
        )
        self._in_flight: Any = None

    def send_gradients(self, offers: Mapping[int, Offer | None], seed: int) -> None:
        """A gradient that this rank lacks travels as zeros, and its residual waits."""
        scales = {number: (offers[number] or (None, None))[1] for number in self.routes}
        for scale in set(scales.values()):
            for run in _only(self._to_owners, {n for n in scales if scales[n] == scale}):
                inputs = [_piece_of(offers[piece.param], piece, member) for piece, member in run]
                carries = scale is not None and run.carries("residual")
                residuals = [m.state["residual"][p.span] for p, m in run] if carries else []
                call = run.encode_call(inputs, residuals, seed)
                call.scale = scale or 1.0
                run.codec._write(call)
        self._in_flight = self._link.start_all_to_all(self._received, self._sent)

    def wait(self) -> None:
        if self._in_flight is not None:
            work, self._in_flight = self._in_flight, None
            self._link.wait(work)

    def gradients(self, used: Container[int]) -> list[Run]:
        """For the pieces that this rank owns: matrices with each rank's packet in a row."""
        self.wait()
        return _only(self._from_ranks, used)

    def send_updates(self, used: Container[int], write: Callable[[Run, Run], None]) -> None:
        for gradients, updates in zip(
            self.gradients(used), _only(self._to_ranks, used), strict=True
        ):
            write(gradients, updates)
        self._in_flight = self._link.start_all_gather(self._gathered, self._update)

    def updates(self, used: Container[int]) -> list[Run]:
        self.wait()
        return _only(self._from_owners, used)

    def _runs(
        self, pieces: Iterable[Piece], packet: Callable[[Piece], Tensor], *, is_up: bool
    ) -> list[Run]:
        runs: dict[Hashable, Run] = {}
        for piece in pieces:
            member, route = self._members[piece.param], self.routes[piece.param]
            codec, dtype = (route.up, member.dtype) if is_up else (route.down, torch.float32)
            key = (
                member.group,
                member.dtype,
                repr(route),
                tuple(n in member.state for n in ("residual", "owner_residual")),
            )
            run = runs.setdefault(key, Run([], [], [], codec, dtype))
            run.pieces.append(piece)
            run.members.append(member)
            run.packets.append(packet(piece))
        return list(runs.values())


def _only(runs: list[Run], numbers: Container[int]) -> list[Run]:
    chosen = []
    for run in runs:
        kept = [i for i, piece in enumerate(run.pieces) if piece.param in numbers]
        if len(kept) == len(run.pieces):
            chosen.append(run)
        elif kept:
            pieces, members = [run.pieces[i] for i in kept], [run.members[i] for i in kept]
            chosen.append(
                Run(pieces, members, [run.packets[i] for i in kept], run.codec, run.dtype)
            )
    return chosen


def _piece_of(offer: Offer | None, piece: Piece, member: Member) -> Tensor:
    if offer is None:
        return member.zeros(piece.size, member.dtype)
    return offer[0][piece.span]
