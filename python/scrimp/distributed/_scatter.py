"""One FSDP module's reduce-scatter: packets go to each shard's owner, which takes their mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from scrimp import _ops
from scrimp._torch_private.parallel import FsdpParameter
from scrimp.codecs import Codec, Exact
from scrimp.distributed._link import Link
from scrimp.distributed._stripes import Piece, pack


@dataclass(eq=False)
class Scattered:
    """A parameter whose gradient FSDP lays out as one equally long row for each rank."""

    number: int
    source: FsdpParameter
    codec: Codec
    residual: Tensor | None = None
    """In those rows."""

    @property
    def size(self) -> int:
        return self.source.shard_shape.numel()

    def from_rows(self, rows: Tensor) -> Tensor:
        shape, dim = self.source.shape, self.source.dim
        shards = rows.view(len(rows), *self.source.shard_shape).unbind()
        return torch.cat(shards, dim).narrow(dim, 0, shape[dim]).contiguous()

    def to_rows(self, whole: Tensor, ranks: int) -> Tensor:
        dim, padded_shape = self.source.dim, list(self.source.shard_shape)
        padded_shape[dim] *= ranks
        padded = whole.new_zeros(padded_shape)
        padded.narrow(dim, 0, whole.shape[dim]).copy_(whole)
        return torch.stack(padded.chunk(ranks, dim)).view(ranks, -1)


class Scatter:
    """What FSDP calls in place of its own reduce-scatter. It keeps nothing but residuals."""

    def __init__(
        self,
        members: list[Scattered],
        link: Link,
        warmup_steps: int,
        residual_dtype: torch.dtype | None,
        scaler: Any,
    ) -> None:
        self.members, self.link, self.residual_dtype = members, link, residual_dtype
        self._warmup_steps, self._scaler = warmup_steps, scaler
        self.steps = self.packet_bytes = self.plain_bytes = 0
        self.gradient_squares: Tensor | None = None
        self._watched: Any = WeakIdKeyDictionary()
        self._have_gradients: set[int] = set()
        for member in members:
            if member.source.sharded.requires_grad:
                self._complete(member)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def watch(self, *_: object) -> None:
        """A forward pre-hook. FSDP leaves unused parameters out, and does not say which."""
        for member in self.members:
            gathered = getattr(member.source.module, member.source.name)
            if gathered.requires_grad and gathered not in self._watched:
                note = partial(_add, self._have_gradients, member.number)
                self._watched[gathered] = gathered.register_post_accumulate_grad_hook(note)

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    @torch.no_grad()
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        ranks, dtype = self.link.world_size, input_tensor.dtype
        members, factor = self._present(output_tensor.numel()), _times_the_mean(op, ranks)
        is_warm = self.steps >= self._warmup_steps
        codecs = {member.number: member.codec if is_warm else Exact() for member in members}
        pieces = [Piece(member.number, 0, member.size, 0, 0) for member in members]
        places, length = pack(pieces, lambda p: codecs[p.param].packet_bytes(p.size, dtype))
        sent = torch.zeros(ranks, length, dtype=torch.uint8, device=input_tensor.device)
        scale = 1.0 if self._scaler is None else 1 / self._scaler.get_scale()
        # Exact packets stay scaled: they keep their dtype, which may be fp16.
        scales = {number: 1.0 if codec.lossless else scale for number, codec in codecs.items()}
        sizes = [member.size for member in members]
        inputs = input_tensor.view(ranks, -1).split(sizes, 1)
        for member, piece, rows in zip(members, pieces, inputs, strict=True):
            number = member.number
            self._encode(member, codecs[number], rows, sent[:, places[piece]], scales[number])
        # FSDP may have been given another group of the same ranks since.
        self.link.group, received = group, torch.empty_like(sent)
        work = self.link.start_all_to_all(received, sent)
        self.gradient_squares = _ops.sum_squares([input_tensor], sent.device) * scale**2
        self.link.wait(work)
        for piece, output in zip(pieces, output_tensor.split(sizes), strict=True):
            packets = received[:, places[piece]]
            _decode(codecs[piece.param], packets, output, factor / scales[piece.param])
        self.steps += 1
        self.packet_bytes += sent.nbytes
        self.plain_bytes += input_tensor.nbytes

    def _encode(
        self, member: Scattered, codec: Codec, rows: Tensor, packets: Tensor, scale: float
    ) -> None:
        self._complete(member)
        residuals = [] if member.residual is None or codec.lossless else list(member.residual)
        call = _ops.EncodeCall(list(rows), residuals, list(packets), scale, codec.residual_share)
        call.seed = self.steps * self.link.world_size + self.link.rank
        call.keys = [member.number] * len(rows)
        call.starts = [r * _ops.block_count(member.size) * _ops.BLOCK for r in range(len(rows))]
        codec._write(call)

    def _complete(self, member: Scattered) -> None:
        if member.residual is None and self.residual_dtype and not member.codec.lossless:
            shape, device = (self.link.world_size, member.size), member.source.sharded.device
            member.residual = torch.zeros(shape, dtype=self.residual_dtype, device=device)

    def _present(self, size: int) -> list[Scattered]:
        seen = self._have_gradients.copy()
        self._have_gradients.clear()
        trained = [member for member in self.members if member.source.sharded.requires_grad]
        for members in (trained, [member for member in self.members if member.number in seen]):
            if sum(member.size for member in members) == size:
                return [member for member in members if member.size]
        raise RuntimeError(
            f"FSDP is reducing {size} elements a rank, which are not those of the parameters that "
            "were seen to get gradients; call the module itself and not one of its methods, or "
            "freeze the parameters that are not used"
        )


def _add(numbers: set[int], number: int, _: Tensor) -> None:
    numbers.add(number)


def _decode(codec: Codec, packets: Tensor, output: Tensor, factor: float) -> None:
    if factor == 1:
        return codec._read([packets], [output], output.dtype)
    mean = torch.empty_like(output, dtype=torch.float32)
    codec._read([packets], [mean], output.dtype)
    torch.mul(mean, factor, out=output)
    return None


def _times_the_mean(op: Any, ranks: int) -> float:
    if op == dist.ReduceOp.AVG:
        return 1.0
    if op == dist.ReduceOp.SUM:
        return ranks
    if op == dist.ReduceOp.PREMUL_SUM:
        return ranks * float(op.factor)
    raise ValueError(f"FSDP asked for the reduction {op}; compress_fsdp takes sums and means")
