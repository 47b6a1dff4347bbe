"""Parameters that are DTensors, as FSDP2 makes them. Kernels work on each rank's shard."""

import math
import sys
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def _dtensor_module() -> Any:
    # Slow to import, and already loaded by anyone who has a DTensor.
    return sys.modules.get("torch.distributed.tensor")


def is_dtensor(tensor: Tensor) -> TypeGuard["DTensor"]:
    module = _dtensor_module()
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if is_dtensor(tensor) else tensor


def local_gradient(param: Tensor, gradient: Tensor) -> Tensor:
    """The part of the gradient that belongs to this rank's shard, fully reduced."""
    if is_dtensor(param) and is_dtensor(gradient) and gradient.placements != param.placements:
        gradient = gradient.redistribute(placements=param.placements)
    return local(gradient)


def _splits(param: Tensor) -> dict[int, int]:
    """For each mesh dimension that splits the parameter, the parameter's dimension that it cuts."""
    if not is_dtensor(param):
        return {}
    placements: tuple[Any, ...] = param.placements
    if any(placement.is_partial() for placement in placements):
        raise ValueError(f"a parameter has placements {placements}; shard or replicate it")
    return {i: p.dim for i, p in enumerate(placements) if not p.is_replicate()}


def cut_dims(param: Tensor) -> list[int]:
    """The parameter's dimensions along which other ranks hold a part of it."""
    sizes = shard_grid(param) if is_dtensor(param) else []
    return [dim for mesh_dim, dim in _splits(param).items() if sizes[mesh_dim] > 1]


def row_sharers(param: Tensor) -> "dist.ProcessGroup | None":
    """The ranks that share it, if they only cut its first dimension in order, as FSDP2 does."""
    if is_dtensor(param) and list((splits := _splits(param)).values()) == [0]:
        [mesh_dim] = splits
        if type(param.placements[mesh_dim]) is _dtensor_module().Shard:
            return param.device_mesh.get_group(mesh_dim)
    return None


def gathered(shard: Tensor, param: Tensor) -> Tensor:
    """The whole of a tensor that is spread over the ranks as the parameter is."""
    spread: Any = spread_like(shard, param)
    whole: Tensor = spread.full_tensor()
    return whole.contiguous()


def own_shard(whole: Tensor, param: Any) -> Tensor:
    """The reverse of `gathered`, which needs no traffic."""
    replicated = _dtensor_module().DTensor.from_local(whole, param.device_mesh)
    return local(replicated.redistribute(placements=param.placements))


def shard_grid(param: "DTensor") -> list[int]:
    """How many different shards lie along each mesh dimension."""
    mesh, splits = param.device_mesh, _splits(param)
    return [mesh.size(i) if i in splits else 1 for i in range(mesh.ndim)]


def largest_shard(param: "DTensor") -> int:
    """The real numbers in the largest of the ranks' shards."""
    shape = list(param.shape)
    for mesh_dim, dim in _splits(param).items():
        shape[dim] = -(-shape[dim] // param.device_mesh.size(mesh_dim))
    return math.prod(shape) * (2 if param.is_complex() else 1)


def first_index(param: Tensor) -> int:
    """Where the shard starts: equal among replicas, and the global index under FSDP2's split."""
    if not is_dtensor(param):
        return 0
    mesh, number = param.device_mesh, 0
    for mesh_dim in _splits(param):
        number = number * mesh.size(mesh_dim) + mesh.get_local_rank(mesh_dim)
    return number * largest_shard(param)


def spread_like(shard: Tensor, param: Tensor) -> Tensor:
    """State of the shard's shape, spread over the ranks as the parameter is."""
    if not is_dtensor(param):
        return shard
    whole = torch.empty((*param.shape, *shard.shape[param.dim() :]), device="meta")
    spread: Tensor = _dtensor_module().DTensor.from_local(
        shard, param.device_mesh, param.placements, shape=whole.shape, stride=whole.stride()
    )
    return spread


def spread_bytes(row: Tensor, param: "DTensor") -> Tensor:
    """Packed state as a DTensor with one equally long row for each shard.

    Distributed checkpoint would take a plain tensor for a replica, and keep one rank's only.
    """
    module, mesh, splits = _dtensor_module(), param.device_mesh, _splits(param)
    placements = [module.Shard(i) if i in splits else module.Replicate() for i in range(mesh.ndim)]
    spread: Tensor = module.DTensor.from_local(row.view(*[1] * mesh.ndim, -1), mesh, placements)
    return spread


def process_groups(param: Tensor) -> tuple[Hashable, ...]:
    """The groups over which a sum has to go to cover the whole parameter."""
    if not is_dtensor(param):
        return ()
    return tuple(param.device_mesh.get_group(mesh_dim) for mesh_dim in _splits(param))


def sum_over(total: Tensor, groups: tuple[Hashable, ...]) -> Tensor:
    for group in groups:
        dist.all_reduce(total, group=group)
    return total


def mesh_device_type(param: Any) -> str:
    return str(param.device_mesh.device_type)
