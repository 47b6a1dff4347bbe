"""The first stage of an exchange alone: packets go to each row's owner, which keeps their mean."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from scrimp import _ops
from scrimp.codecs import Exact
from scrimp.distributed._exchange.base import Exchange
from scrimp.distributed._exchange.bucket import PacketBatch
from scrimp.distributed._exchange.partition import pack


class ReduceScatterExchange(Exchange):
    """For a table that `fsdp_rows` partitions. It keeps no buffers between steps.

    A tensor is a matrix with a contiguous row for each rank, and its output is this rank's row.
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
            own, lambda p: codecs[p.param].packet_bytes(p.size, outputs[p.param].dtype)
        )
        sent = torch.zeros(comm.size, length, dtype=torch.uint8, device=self.table.device)
        # Exact packets stay scaled, since they keep their dtype, which may be fp16.
        scales = {number: 1.0 if codec.lossless else scale for number, codec in codecs.items()}
        for piece in own:
            entry, codec = entries[piece.param], codecs[piece.param]
            self.table.complete(entry, {})
            carries = "residual" in entry.state and not codec.lossless
            residuals = list(entry.state["residual"].view(comm.size, -1)) if carries else []
            # Random rounding counts elements as if each row were padded to whole blocks.
            stride = _ops.block_count(piece.size) * _ops.BLOCK
            starts = [rank * stride for rank in range(comm.size)]
            seed, keys = self.counts.steps * comm.size + comm.rank, [piece.param] * comm.size
            share, packets = codec.residual_share, list(sent[:, places[piece]])
            call = rows[piece.param], residuals, packets, scales[piece.param], share, seed
            codec._write(_ops.EncodeCall(*call, keys=keys, starts=starts))
        received = torch.empty_like(sent)
        work = comm.start_all_to_all(received, sent)
        inputs = [row for matrix in rows.values() for row in matrix]
        self._last_squares = _ops.sum_squares(inputs, sent.device) * scale**2
        comm.wait(work)
        for piece in own:
            number, codec, output = piece.param, codecs[piece.param], outputs[piece.param]
            batch = PacketBatch(
                [(piece, entries[number], received[:, places[piece]])], codec, output.dtype
            )
            batch.decode([output], factor / scales[number], saturates=not codec.lossless)
        self._count_step(sent.nbytes, sum(row.nbytes for row in inputs))
        self._end_step()
