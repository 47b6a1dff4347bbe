"""Where Muon's directions lie while they are orthogonalised, which needs whole matrices.

Under FSDP2 a rank has only some rows of each. The ranks then trade rows for whole matrices, so that
each matrix is orthogonalised once, and trade the results back.
"""

import math
from collections.abc import Hashable

import torch
import torch.distributed as dist
from torch import Tensor

from scrimp.optim import _shards
from scrimp.optim._orthogonalize import (
    Matrices,
    batch_length,
    is_stack,
    orthogonalize_,
    product_dtype,
)
from scrimp.optim._rule import Group


def kind_of(param: Tensor) -> Hashable:
    """Equal for parameters that can share a batch."""
    layout = (param.device_mesh, param.placements) if _shards.is_dtensor(param) else ()
    return param.shape, layout


def has_whole_matrices(param: Tensor, group: Group) -> bool:
    """Whether no matrix is cut between ranks, though a stack of them may be."""
    first_matrix_dim = param.dim() - 2 if is_stack(param.shape, group) else 0
    return all(dim < first_matrix_dim for dim in _shards.cut_dims(param))


class Directions:
    """Batches for parameters of one kind. Every rank has to make the same ones."""

    def __init__(self, param: Tensor, group: Group) -> None:
        self._param, self._group, self._local_shape = param, group, _shards.local(param).shape
        self.matrices = Matrices.of(param.shape, group)
        self._has_whole_matrices = has_whole_matrices(param, group)
        self._traders = None if self._has_whole_matrices else _shards.row_sharers(param)
        self._ranks = 1 if self._traders is None else dist.get_world_size(self._traders)

    def in_batches(self, positions: list[int]) -> list[list[int]]:
        length = self._ranks * batch_length(self._param.numel(), self._param.device)
        return [positions[first : first + length] for first in range(0, len(positions), length)]

    def new_batch(self, count: int) -> tuple[Tensor, list[Tensor]]:
        """An empty batch, and each parameter's part of it, in the shape of this rank's shard."""
        device, (rows, *others) = self._param.device, self._local_shape
        # Shards travel padded to the longest.
        room = rows if self._traders is None else math.ceil(self._param.shape[0] / self._ranks)
        dtype = product_dtype(self._group, device)
        batch = torch.empty(count, room, *others, dtype=dtype, device=device)
        return batch, list(batch[:, :rows])

    def orthogonalize(self, batch: Tensor) -> None:
        if self._has_whole_matrices:
            orthogonalize_(batch, self.matrices, self._group)
        elif self._traders is not None:
            # FSDP may keep its shards on the CPU, where its group cannot send them.
            device_type = _shards.mesh_device_type(self._param)
            travelling = batch if batch.device.type == device_type else batch.to(device_type)
            self._trade(travelling)
            batch.copy_(travelling)
        else:
            # Any other layout, such as tensor parallelism's: every rank does all the work.
            for shard in batch:
                whole = _shards.gathered(shard, self._param)
                orthogonalize_(whole, self.matrices, self._group)
                shard.copy_(_shards.own_shard(whole, self._param))

    def _trade(self, batch: Tensor) -> None:
        ranks, (count, room, *others) = self._ranks, batch.shape
        shares = [len(range(rank, count, ranks)) for rank in range(ranks)]
        own = shares[dist.get_rank(self._traders)]
        shards = batch.new_empty(ranks * own, room, *others)
        dist.all_to_all_single(shards, batch, [own] * ranks, shares, self._traders)
        by_matrix = shards.view(ranks, own, room, *others).transpose(0, 1)
        padded = by_matrix.clone(memory_format=torch.contiguous_format).view(
            own, ranks * room, *others
        )
        wholes = padded[:, : self._param.shape[0]].contiguous()
        orthogonalize_(wholes, self.matrices, self._group)
        padded[:, : self._param.shape[0]] = wholes
        by_matrix.copy_(padded.view(by_matrix.shape))
        dist.all_to_all_single(batch, shards, shares, [own] * ranks, self._traders)
