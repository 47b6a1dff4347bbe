"""One bucket's way through a step: up to its owners, through the rule, and back down."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from scrimp import _ops
from scrimp.codecs import Codec
from scrimp.distributed._link import Link
from scrimp.distributed._stripes import Piece, pack
from scrimp.optim._rule import Group, Rule
from scrimp.optim._state import State, flat_length


@dataclass
class Member:
    """A parameter that some rank has a gradient for in this step. Its tensors are flat."""

    weights: Tensor
    gradient: Tensor | None
    group: Group
    state: State


Members = Mapping[int, Member]


class Bucket:
    def __init__(
        self,
        pieces: list[Piece],
        dtypes: Mapping[int, torch.dtype],
        codec: Codec,
        link: Link,
        device: torch.device,
    ) -> None:
        self.pieces, self._codec, self._link = pieces, codec, link
        # Updates are fp32 whatever the weights are, so that small ones survive.
        self._update_format = codec.packet_format(torch.float32)
        up, up_bytes = pack(pieces, lambda p: codec.packet_bytes(p.size, dtypes[p.param]))
        down, down_bytes = pack(pieces, lambda p: codec.packet_bytes(p.size, torch.float32))
        self.packet_bytes = link.world_size * (up_bytes + down_bytes)
        self.plain_bytes = 2 * sum(p.size * dtypes[p.param].itemsize for p in pieces)

        def buffer(*shape: int) -> Tensor:
            # Zeroed, since the padding travels too.
            return torch.zeros(shape, dtype=torch.uint8, device=device)

        ranks = link.world_size
        # The updates arrive only after the gradients have left, so they share memory.
        shared = buffer(ranks * max(up_bytes, down_bytes))
        self._sent = shared[: ranks * up_bytes].view(ranks, -1)
        self._gathered = shared[: ranks * down_bytes].view(ranks, -1)
        self._received, self._update = buffer(ranks, up_bytes), buffer(down_bytes)
        self.buffer_bytes = shared.nbytes + self._received.nbytes + self._update.nbytes

        self._owned = [piece for piece in pieces if piece.owner == link.rank]
        self._sent_packets = {p: self._sent[p.owner, up[p]] for p in pieces}
        self._gathered_packets = {p: self._gathered[p.owner, down[p]] for p in pieces}
        self._received_packets = {p: self._received[:, up[p]] for p in self._owned}
        self._update_packets = {p: self._update[down[p]] for p in self._owned}
        self._in_flight: Any = None

    def send_gradients(self, members: Members, scale: float) -> None:
        for first, run in _runs(self.pieces, members):
            _ops.encode(
                [_gradient(member, piece) for piece, member in run],
                [m.state["residual"][p.span] for p, m in run if "residual" in m.state],
                [self._sent_packets[piece] for piece, _ in run],
                self._codec.packet_format(first.weights.dtype),
                scale,
            )
        self._in_flight = self._link.start_all_to_all(self._received, self._sent)

    def send_updates(self, members: Members, rule: Rule) -> None:
        self._link.wait(self._in_flight)
        for first, run in _runs(self._owned, members):
            call = rule.call(first.group)
            call.weights = [member.weights[piece.span] for piece, member in run]
            call.keys, call.starts = [p.param for p, _ in run], [p.start for p, _ in run]
            for slot in rule.active_slots(first.group):
                column = (_owned(m.state[slot.name], p, call.state_bits) for p, m in run)
                call.state[slot.position].extend(column)
            # At a rate of zero nothing may move, so what is still owed waits.
            carries = "owner_residual" in first.state and first.group["lr"] != 0
            _ops.owner_step(
                call,
                [self._received_packets[piece] for piece, _ in run],
                self._codec.packet_format(first.weights.dtype),
                [member.state["step"] for _, member in run],
                [_owned(m.state["owner_residual"], p, 32) for p, m in run] if carries else [],
                [self._update_packets[piece] for piece, _ in run],
                self._update_format,
            )
        self._in_flight = self._link.start_all_gather(self._gathered, self._update)

    def apply_updates(self, members: Members, rule: Rule, step: int) -> None:
        self._link.wait(self._in_flight)
        self._in_flight = None
        for first, run in _runs(self.pieces, members):
            group = first.group
            # Every rank can work out a decoupled decay, so it need not be compressed.
            decay = float(group["weight_decay"]) if rule.decouples_decay(group) else 0.0
            _ops.decode_add(
                [self._gathered_packets[piece] for piece, _ in run],
                [member.weights[piece.span] for piece, member in run],
                self._update_format,
                keep=1 - float(group["lr"]) * decay,
                stochastic=group["stochastic_rounding"],
                step=step,
                keys=[piece.param for piece, _ in run],
                starts=[piece.start for piece, _ in run],
            )


def _runs(
    pieces: Iterable[Piece], members: Members
) -> Iterator[tuple[Member, list[tuple[Piece, Member]]]]:
    """The members' pieces, in runs that share a group and a dtype and so a call of a kernel."""
    runs: dict[tuple[int, torch.dtype], list[tuple[Piece, Member]]] = {}
    for piece in pieces:
        member = members.get(piece.param)
        if member is not None:
            runs.setdefault((id(member.group), member.weights.dtype), []).append((piece, member))
    return ((run[0][1], run) for run in runs.values())


def _gradient(member: Member, piece: Piece) -> Tensor:
    if member.gradient is None:
        return member.weights.new_zeros(piece.size)
    return member.gradient[piece.span]


def _owned(array: Tensor, piece: Piece, bits: int) -> Tensor:
    start = flat_length(piece.owned_start, bits)
    return array[start : start + flat_length(piece.size, bits)]
