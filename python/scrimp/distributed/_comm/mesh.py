"""Communicators over torch's process groups, and the mesh of them that trains one model."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from scrimp._torch_private import parallel as _private
from scrimp.distributed._comm.communicator import Communicator, NullCommunicator, agreeing
from scrimp.optim import _shards

# torch 2.13 renamed it, and warns about the name that 2.11 has.
_all_gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class ProcessGroupCommunicator(Communicator):
    """The ranks of a torch process group."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        if not dist.is_initialized():
            raise RuntimeError(
                "torch.distributed is not initialised; call torch.distributed.init_process_group() "
                "first, and start the script with torchrun (one rank is enough)"
            )
        if isinstance(group, dist.device_mesh.DeviceMesh):
            raise TypeError("process_group is a DeviceMesh; pass its get_group(), or use mesh=")
        if dist.get_rank(group) < 0:
            raise ValueError(f"rank {dist.get_rank()} is not in the process_group that it passed")
        ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        super().__init__(dist.get_rank(group), ranks, backends, device)
        self._group = group

    def _all_reduce(self, tensor: Tensor, op: Any) -> Any:
        return dist.all_reduce(tensor, op, group=self._group, async_op=True)

    def _all_to_all(self, received: Tensor, sent: Tensor, *lengths: list[int]) -> Any:
        splits = lengths or (None, None)
        return dist.all_to_all_single(
            received, sent, splits[0], splits[1], group=self._group, async_op=True
        )

    def _all_gather(self, gathered: Tensor, own: Tensor) -> Any:
        return _all_gather(gathered.view(-1), own, group=self._group, async_op=True)

    def _broadcast(self, tensor: Tensor) -> None:
        if tensor.numel() > 0:
            dist.broadcast(tensor.view(-1).view(torch.uint8), group=self._group, group_src=0)

    def isolate(self, backend: str | None = None, members: Sequence[int] | None = None) -> None:
        members = range(self.size) if members is None else members
        name = f"scrimp-{self.gather(uuid.uuid4().hex)[members[0]]}"
        if backend is not None:
            self.backends = dict.fromkeys(("cpu", self.device.type), backend)
        parent = self._group or dist.group.WORLD
        self.use_group(_private.own_group(parent, name, self.backends, self.device, self, members))
        self.rank, self.size = members.index(self.rank), len(members)
        self.ranks = tuple(self.ranks[member] for member in members)

    def use_group(self, group: dist.ProcessGroup) -> None:
        """Goes on over another group of the same ranks."""
        self._group = group


def communicator_for(group: Any, device: torch.device, *, or_alone: bool = False) -> Communicator:
    """For a `process_group` argument. `or_alone` accepts a process that has no group at all."""
    if isinstance(group, Communicator):
        return group
    if or_alone and group is None and not dist.is_initialized():
        return NullCommunicator(device)
    return ProcessGroupCommunicator(group, device)


@dataclass(frozen=True)
class Axis:
    """A dimension of the mesh along which the model is divided."""

    name: str
    comm: Communicator
    cuts_tensors: bool = False
    """Whether DTensors lie along it. If none does, its ranks hold different layers."""


class Mesh:
    """The ranks that train one model.

    The replicas in `comm` hold the same part of it, and average their gradients. The ranks along
    each of `axes` hold its other parts. Errors, skipped steps and norms cover all of them.
    """

    def __init__(
        self, comm: Communicator, axes: Sequence[Axis] = (), is_given: bool = False
    ) -> None:
        self.comm, self.axes, self._is_given = comm, list(axes), is_given
        self.comms = [comm, *(axis.comm for axis in axes)]
        self.place = ", ".join(f"{a.name} {a.comm.rank} of {a.comm.size}" for a in axes)
        """Which part of the model this rank holds. It is empty if the rank holds all."""

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums over all ranks, in place."""
        for comm in self.comms:
            comm.all_reduce(tensor)
        return tensor

    def check(self, number: int, param: Tensor) -> None:
        """Raises unless the replicas can average this rank's part of the parameter."""
        if not _shards.is_dtensor(param):
            return
        _shards.shard_grid(param)
        spread, known = param.device_mesh.mesh.flatten().tolist(), [a.comm.ranks for a in self.axes]
        if len(set(spread) & set(self.comm.ranks)) > 1:
            raise ValueError(
                f"parameter {number} is a DTensor over ranks {spread}, but gradients would be "
                f"averaged over ranks {self.comm.ranks}. Divide the model along the other "
                "dimensions of a mesh only, and pass mesh= and data_dim=; where FSDP shards over "
                "all ranks, use compress_fsdp and scrimp.optim"
            )
        for ranks in _dimensions(param):
            if ranks not in known:
                remedy = "build both from one mesh" if self._is_given else "pass mesh="
                raise ValueError(
                    f"parameter {number} is a DTensor over ranks {ranks}, but the model is divided "
                    f"over {known}; {remedy}"
                )

    def find_tensor_axes(self, params: Sequence[Tensor]) -> None:
        """A collective, since a pipeline's stage may have no DTensor of its own."""
        if self.axes:
            used = [ranks for param in params for ranks in _dimensions(param)]
            cuts = [axis.comm.ranks in used for axis in self.axes]
            for comm in self.comms:
                cuts = list(map(any, zip(*comm.gather(cuts), strict=True)))
            self.axes = [replace(a, cuts_tensors=c) for a, c in zip(self.axes, cuts, strict=True)]

    def is_copy(self, param: Tensor) -> bool:
        """Whether another part of the model has the same values, and counts them in a norm."""
        cuts = [ranks for ranks, is_cut in _dimensions(param).items() if is_cut]
        return any(a.cuts_tensors and a.comm.rank and a.comm.ranks not in cuts for a in self.axes)


def form_mesh(group: Any, mesh: Any, data_dim: str | None, params: Sequence[Tensor]) -> Mesh:
    """From `ShardedOptimizer`'s arguments. Without `mesh`, the DTensors show the model's parts."""
    device = params[0].device if params else torch.device("cpu")
    if mesh is None:
        if data_dim is not None:
            raise ValueError(f"data_dim={data_dim!r} names a dimension of a mesh; pass mesh= too")
        comm = communicator_for(group, device)
        meshes = dict.fromkeys(p.device_mesh for p in params if _shards.is_dtensor(p))
        found = {axis.comm.ranks: axis for own in meshes for axis in _axes(own, device)}
        return Mesh(comm, [axis for axis in found.values() if axis.comm.size > 1])
    if not isinstance(mesh, dist.device_mesh.DeviceMesh):
        raise TypeError(f"mesh is a {type(mesh).__name__}; pass what init_device_mesh returns")
    if mesh.get_coordinate() is None:
        raise ValueError(f"rank {dist.get_rank()} is not in the mesh that it passed")
    axes, names = _axes(mesh, device), mesh.mesh_dim_names or ()
    # In the mesh's own order: ranks that named different dimensions would wait for each other.
    with agreeing([axis.comm for axis in axes], [], [f"{data_dim=}"]):
        if group is not None:
            raise ValueError("got both process_group and mesh; pass only mesh, with data_dim")
        if data_dim not in names:
            raise ValueError(
                f"data_dim is {data_dim!r}, but the mesh's dimensions are named {names}; give it "
                "mesh_dim_names, and pass the one that gradients are averaged over"
            )
    data = axes.pop(names.index(data_dim))
    return Mesh(data.comm, [axis for axis in axes if axis.comm.size > 1], is_given=True)


def _axes(mesh: Any, device: torch.device) -> list[Axis]:
    names = mesh.mesh_dim_names or [f"dimension {i}" for i in range(mesh.ndim)]
    return [Axis(name, communicator_for(mesh.get_group(i), device)) for i, name in enumerate(names)]


def _dimensions(param: Tensor) -> dict[tuple[int, ...], bool]:
    """The ranks along each dimension of the parameter's mesh, and whether it is cut among them."""
    if not _shards.is_dtensor(param):
        return {}
    mesh = param.device_mesh
    return {
        tuple(dist.get_process_group_ranks(mesh.get_group(i))): not placement.is_replicate()
        for i, placement in enumerate(param.placements)
        if mesh.size(i) > 1
    }
