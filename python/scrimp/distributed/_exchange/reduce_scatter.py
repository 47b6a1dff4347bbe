"""The first stage of an exchange alone: packets go to each row's owner, which keeps their mean."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from scrimp import _ops
from scrimp.codecs import Codec, Exact
from scrimp.distributed._exchange.base import Exchange
from scrimp.distributed._exchange.bucket import PacketBatch
from scrimp.distributed._exchange.partition import Piece, pack


class ReduceScatterExchange(Exchange):
    """For a table that `fsdp_rows` partitions. It keeps no buffers between steps.

    A tensor is a matrix with a contiguous row for each rank, and its output is this rank's row.
    Each row is a shard with column scales of its own, since FSDP may have cut across the columns.
    Every rank must submit for the same parameters. There is no vote, since the host would wait for
    the device in each module's backward. An inf or NaN goes to its output, and never to a residual.
    """

    def submit(
        self, tensors: Mapping[int, Tensor], scale: float | Tensor = 1.0, label: int | None = 0
    ) -> None:
        self._pending.update(tensors)
        self._scale = scale

    def average(
        self, used: Collection[int], outputs: Mapping[int, Tensor], factor: float = 1.0
    ) -> None:
        """`factor` multiplies the mean."""
        comm, entries, scale = self.comm, self.table.params, float(self._scale)
        rows = {n: list(tensor) for n, tensor in self._pending.items() if tensor is not None}
        codecs = {n: entries[n].route.up if self._is_warm else Exact() for n in used}
        own = [piece for number in used for piece in entries[number].pieces]
        places, length = pack(
            own,
            lambda p: codecs[p.param]._bytes_in_rows(
                p.size, outputs[p.param].dtype, entries[p.param].row_width
            ),
        )
        if self._is_warm:
            self._agree_on_columns(rows)
        sent = torch.zeros(comm.size, length, dtype=torch.uint8, device=self.table.device)
        # Exact packets stay scaled, since they keep their dtype, which may be fp16.
        scales = {number: 1.0 if codec.lossless else scale for number, codec in codecs.items()}
        for piece in own:
            entry, codec = entries[piece.param], codecs[piece.param]
            self.table.complete(entry, {})
            carries = "residual" in entry.state and not codec.lossless
            residuals = list(entry.state["residual"].view(comm.size, -1)) if carries else []
            seed, packets = self.counts.steps * comm.size + comm.rank, sent[:, places[piece]]
            batch = self._batch(piece, codec, outputs[piece.param].dtype, dict(enumerate(packets)))
            batch.encode(rows[piece.param], residuals, seed, scales[piece.param])
        received = torch.empty_like(sent)
        work = comm.start_all_to_all(received, sent)
        inputs = [row for matrix in rows.values() for row in matrix]
        self._last_squares = _ops.sum_squares(inputs, sent.device) * scale**2
        comm.wait(work)
        for piece in own:
            number, codec, output = piece.param, codecs[piece.param], outputs[piece.param]
            batch = self._batch(piece, codec, output.dtype, {comm.rank: received[:, places[piece]]})
            batch.decode([output], factor / scales[number], saturates=not codec.lossless)
        self._count_step(sent.nbytes, sum(row.nbytes for row in inputs))
        self._end_step()

    def shard_widths(self) -> dict[int, int]:
        """The width of each shard of a matrix, by the number that its column scales have."""
        ranks, entries = self.comm.size, self.table.params.items()
        return {n * ranks + r: e.row_width for n, e in entries if e.is_matrix for r in range(ranks)}

    def _agree_on_columns(self, rows: Mapping[int, list[Tensor]]) -> None:
        ranks, columns, step = self.comm.size, self.table.columns, self.counts.steps
        widths = self.table.scaled_widths()
        scaled = [number for number in rows if number in widths]
        shards = {n * ranks + r: shard for n in scaled for r, shard in enumerate(rows[n])}
        due = {shard: widths[shard // ranks] for shard in columns.due(shards, step)}
        if due:
            columns.start_agreeing(self.comm, due, shards, step).finish()

    def _batch(
        self, own: Piece, codec: Codec, dtype: torch.dtype, packets: Mapping[int, Tensor]
    ) -> PacketBatch:
        """For one parameter's shards. `packets` are by the rank that owns each."""
        # Random rounding counts elements as if each row were padded to whole blocks.
        entry, stride = self.table.params[own.param], _ops.block_count(own.size) * _ops.BLOCK
        rows = [
            (Piece(own.param, r * stride, own.size, r, 0), entry, p) for r, p in packets.items()
        ]
        shards = [own.param * self.comm.size + rank for rank in packets]
        return PacketBatch(rows, codec, dtype, self.table.columns, shards)
