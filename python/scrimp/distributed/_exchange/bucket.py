"""A bucket's packets: where they lie in its buffers, and how they are batched for the kernels."""

from collections.abc import Callable, Hashable, Mapping, Set
from typing import Any

import torch
from torch import Tensor

from scrimp import _ops
from scrimp.codecs import Codec
from scrimp.codecs._codec import saturated
from scrimp.distributed._comm.communicator import Communicator
from scrimp.distributed._exchange.columns import ColumnScales
from scrimp.distributed._exchange.partition import Piece, pack, stripe_lengths
from scrimp.distributed._exchange.table import ParamState, ShardTable
from scrimp.distributed._recipe import Route

_MOST_PADDING = 1.01

Row = tuple[Piece, ParamState, Tensor]
"""A piece, its parameter, and its packet or a matrix with each rank's packet in a row."""


class PacketBatch:
    """Packets that share a group, a codec and a dtype, so that one call of a kernel serves all.

    It never changes, and serves step after step. It holds no weights, gradients or state, which
    users may replace at any time, and looks those up for each call.
    """

    def __init__(
        self,
        rows: list[Row],
        codec: Codec,
        dtype: torch.dtype,
        columns: ColumnScales | None = None,
        shards: list[int] | None = None,
    ) -> None:
        """`dtype` is what the packets are made from, after division by any `columns`.

        With `shards`, each piece is a matrix of its own, and those are their numbers in `columns`.
        """
        self._shards = shards
        self._columns, self._columns_version, self._in_matrices = columns, -1, _ops.NO_ROWS
        self.rows, self.codec, self.dtype, self.group = rows, codec, dtype, rows[0][1].group
        self.pieces, self.entries, self.packets = map(list, zip(*rows, strict=True))
        self.keys: list[int] = [piece.param for piece in self.pieces]
        self.starts: list[int] = [piece.start for piece in self.pieces]
        self.sizes: list[int] = [piece.size for piece in self.pieces]
        self._numbers = frozenset(self.keys)
        # Most pieces are whole arrays, and a view of one would cost more than its kernel does.
        self._parts = [(i, p.span) for i, (p, e, _) in enumerate(rows) if p.size < e.size]
        self._owned_parts = [(i, p) for i, (p, e, _) in enumerate(rows) if p.size < e.owned]
        if codec._has_rows:
            widths = [entry.row_width for entry in self.entries]
            first_columns = [start % w for start, w in zip(self.starts, widths, strict=True)]
            self._in_matrices = _ops.Rows(widths, [0] * len(rows) if shards else first_columns)

    def in_matrices(self) -> _ops.Rows:
        """Where the pieces lie in their matrices, and the columns' scales as they now stand."""
        columns = self._columns
        if columns and self.codec._has_rows and self._columns_version != columns.version:
            ones = self.packets[0].new_empty(0, dtype=torch.float32)
            scales = [columns.tables.get(number, ones) for number in self._shards or self.keys]
            self._in_matrices = self._in_matrices._replace(scales=scales)
            self._columns_version = columns.version
        return self._in_matrices

    def only(self, numbers: Set[int]) -> "list[PacketBatch]":
        """The batch of these parameters' packets, if it has any."""
        if self._numbers <= numbers:
            return [self]
        kept = [i for i, number in enumerate(self.keys) if number in numbers]
        rows, shards = (
            [self.rows[i] for i in kept],
            self._shards and [self._shards[i] for i in kept],
        )
        return [PacketBatch(rows, self.codec, self.dtype, self._columns, shards)] if rows else []

    def singly(self) -> "list[PacketBatch]":
        """A batch for each piece, where there are no scales for columns."""
        return [PacketBatch([row], self.codec, self.dtype) for row in self.rows]

    def cut(self, arrays: Mapping[int, Any]) -> list[Tensor]:
        """Each piece's elements, from contiguous tensors that cover whole parameters."""
        return self._cut(list(map(arrays.__getitem__, self.keys)))

    def residuals(self) -> list[Tensor]:
        if "residual" not in self.entries[0].state:
            return []
        return self._cut([entry.state["residual"] for entry in self.entries])

    def owned(self, name: str, length: Callable[[int], int] = int) -> list[Tensor]:
        """Each piece's part of an owned array, in which n elements take `length(n)` places."""
        if name not in self.entries[0].state:
            return []
        arrays = [entry.state[name] for entry in self.entries]
        for i, piece in self._owned_parts:
            start = length(piece.owned_start)
            arrays[i] = arrays[i][start : start + length(piece.size)]
        return arrays

    def encode(
        self,
        inputs: list[Tensor],
        residuals: list[Tensor],
        seed: int,
        scale: float = 1.0,
        anchors: list[Tensor] | None = None,
    ) -> None:
        """With `anchors`, the packets carry how far the inputs lie from those."""
        settings = scale, self.codec.residual_share, seed, self.keys, self.starts
        call = _ops.EncodeCall(inputs, residuals, self.packets, *settings, self.in_matrices())
        if anchors is None:
            self.codec._write(call)
        else:
            self.codec._write_deltas(call, anchors)

    def for_kernels(self) -> tuple[list[Tensor], str]:
        return self.codec._for_kernels(self.packets, self.sizes, self.dtype)

    def decode(
        self, outputs: list[Tensor] | None = None, factor: float = 1.0, *, saturates: bool = False
    ) -> list[Tensor]:
        """Each packet or mean of packets times `factor`, in `outputs` or else in new fp32 ones.

        With `saturates`, a finite value that is too large for fp16 becomes its largest.
        """
        # A lossy codec saturates by itself, but a lossless one may be passing on an estimate.
        may_overflow = saturates and self.codec.lossless
        if outputs and (factor != 1 or (may_overflow and outputs[0].dtype == torch.float16)):
            for output, mean in zip(outputs, self.decode(), strict=True):
                _scale_into(output, mean, factor, saturates=saturates)
            return outputs
        new = self.packets[0].new_empty
        outputs = outputs or [new(size, dtype=torch.float32) for size in self.sizes]
        self.codec._read(self.packets, outputs, self.dtype, self.in_matrices())
        return outputs

    def _cut(self, arrays: list[Tensor]) -> list[Tensor]:
        for i, span in self._parts:
            arrays[i] = arrays[i].view(-1)[span]
        return arrays


def _scale_into(output: Tensor, mean: Tensor, factor: float, *, saturates: bool) -> None:
    """`mean` is fp32, since an fp16 gradient may be too small for its dtype without its scale."""
    if saturates and output.dtype == torch.float16:
        output.copy_(saturated(mean.mul_(factor)))
    else:
        torch.mul(mean, factor, out=output)


class Bucket:
    """The buffers of one bucket of the striped exchange, and the collective that it has under way.

    In a step, fill `to_owners`, `send_up`, read `from_ranks` and fill `to_ranks`, `send_down`, and
    read `from_owners`. Call `wait` before each read.
    """

    def __init__(
        self,
        pieces: list[Piece],
        table: ShardTable,
        routes: Mapping[int, Route],
        comm: Communicator,
        returns_mean: bool,
    ) -> None:
        """With `returns_mean`, what comes down has the same columns' scales as what went up."""
        self._comm, self._work, entries = comm, None, table.params
        self.routes = {piece.param: routes[piece.param] for piece in pieces}
        self._kinds = {number: _kind(entries[number], routes) for number in self.routes}

        def length(codec: Codec, piece: Piece, dtype: torch.dtype) -> int:
            return codec._bytes_in_rows(piece.size, dtype, entries[piece.param].row_width)

        up, up_bytes = pack(pieces, lambda p: length(routes[p.param].up, p, entries[p.param].dtype))
        # What comes down is fp32 whatever the weights are, so that small updates survive.
        down, down_bytes = pack(pieces, lambda p: length(routes[p.param].down, p, torch.float32))
        ranks, device = comm.size, table.device
        self._lengths = ups, downs = stripe_lengths(up, ranks), stripe_lengths(down, ranks)
        # Stripes travel padded to the longest, unless whole matrices leave them far from level.
        is_wasteful = ranks * (up_bytes + down_bytes) > _MOST_PADDING * (sum(ups) + sum(downs))
        self._is_uneven = is_wasteful and any(entries[n].whole_cost for n in self.routes)
        if not self._is_uneven:
            ups, downs = [up_bytes] * ranks, [down_bytes] * ranks
        self.packet_bytes = sum(ups) + sum(downs)
        self.plain_bytes = 2 * sum(p.size * entries[p.param].dtype.itemsize for p in pieces)

        def buffer(*shape: int) -> Tensor:
            # Zeroed, since the padding travels too.
            return torch.zeros(shape, dtype=torch.uint8, device=device)

        # The results arrive only after the first stage has left, so the two share memory.
        shared = buffer(max(sum(ups), sum(downs)))
        self._sent, self._gathered = shared[: sum(ups)], shared[: sum(downs)]
        sent, gathered = self._sent.split(ups), self._gathered.split(downs)
        if not self._is_uneven:
            self._sent, self._gathered = self._sent.view(ranks, -1), self._gathered.view(ranks, -1)
        self._received, self._result = buffer(ranks, ups[comm.rank]), buffer(downs[comm.rank])
        self.buffer_bytes = shared.nbytes + self._received.nbytes + self._result.nbytes

        def batches(
            chosen: list[Piece], packet: Callable[[Piece], Tensor], is_up: bool
        ) -> list[PacketBatch]:
            rows: dict[Hashable, list[Row]] = {}
            for p in chosen:
                rows.setdefault(self._kinds[p.param], []).append((p, entries[p.param], packet(p)))
            ways = ((same, same[0][1].dtype, routes[same[0][0].param]) for same in rows.values())
            return [
                PacketBatch(same, route.up, dtype, table.columns)
                if is_up
                else PacketBatch(
                    same, route.down, torch.float32, table.columns if returns_mean else None
                )
                for same, dtype, route in ways
            ]

        owned = [piece for piece in pieces if piece.owner == comm.rank]
        self.to_owners = batches(pieces, lambda p: sent[p.owner][up[p]], True)
        self.from_ranks = batches(owned, lambda p: self._received[:, up[p]], True)
        self.to_ranks = batches(owned, lambda p: self._result[down[p]], False)
        self.from_owners = batches(pieces, lambda p: gathered[p.owner][down[p]], False)

    def fits(self, entries: Mapping[int, ParamState], routes: Mapping[int, Route]) -> bool:
        """Whether it is still what the constructor would make."""
        return all(_kind(entries[number], routes) == kind for number, kind in self._kinds.items())

    def send_up(self) -> None:
        tensors, (lengths, _) = (self._received, self._sent), self._lengths
        if self._is_uneven:
            self._work = self._comm.start_uneven_all_to_all(*tensors, lengths)
        else:
            self._work = self._comm.start_all_to_all(*tensors)

    def send_down(self) -> None:
        tensors, (_, lengths) = (self._gathered, self._result), self._lengths
        if self._is_uneven:
            self._work = self._comm.start_uneven_all_gather(*tensors, lengths)
        else:
            self._work = self._comm.start_all_gather(*tensors)

    def wait(self) -> None:
        work, self._work = self._work, None
        self._comm.wait(work)


def _kind(entry: ParamState, routes: Mapping[int, Route]) -> Hashable:
    """What the pieces of one batch have in common, in both directions."""
    residuals = "residual" in entry.state, "owner_residual" in entry.state
    return entry.group, entry.dtype, repr(routes[entry.number]), residuals
