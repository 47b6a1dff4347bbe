"""The ranks that train one model: those that average gradients, and those with its other parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from scrimp.distributed._agreement import agree
from scrimp.distributed._link import Link
from scrimp.optim import _shards

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@dataclass
class Axis:
    """A dimension of the mesh along which the model is divided."""

    name: str
    link: Link
    cuts_tensors: bool = False
    """Whether DTensors lie along it. If none does, its ranks hold different layers."""


class Team:
    def __init__(self, link: Link, axes: Sequence[Axis] = (), *, has_mesh: bool = False) -> None:
        self.link, self.axes, self._has_mesh = link, list(axes), has_mesh

    @property
    def links(self) -> list[Link]:
        return [self.link, *(axis.link for axis in self.axes)]

    @property
    def place(self) -> str:
        """Which part of the model this rank holds. Empty if it holds all."""
        return ", ".join(f"{a.name} {a.link.rank} of {a.link.world_size}" for a in self.axes)

    def agree(
        self,
        device: torch.device,
        facts: list[str],
        error: Exception | None = None,
        flags: bytes = b"",
        *,
        common_facts: Sequence[str] = (),
        common_flags: int = 0,
    ) -> bytes:
        """`agree` among the replicas. Errors, `common_facts` and the first flags reach everyone."""
        try:
            flags = agree(self.link, device, [*facts, *common_facts], error, flags)
        except Exception as caught:
            error = caught
        for axis in self.axes:
            try:
                common = agree(axis.link, device, list(common_facts), error, flags[:common_flags])
                flags = common + flags[common_flags:]
            except Exception as caught:
                error = caught
        if error is not None:
            raise error
        return flags

    def total(self, tensor: Tensor) -> Tensor:
        """Sums over all ranks, in place."""
        for link in self.links:
            link.total(tensor)
        return tensor

    def check(self, number: int, param: Tensor) -> None:
        """Raises unless the replicas can average this rank's part of the parameter."""
        if not _shards.is_dtensor(param):
            return
        _shards.shard_grid(param)
        spread = param.device_mesh.mesh.flatten().tolist()
        if len(set(spread) & set(self.link.ranks)) > 1:
            raise ValueError(
                f"parameter {number} is a DTensor over ranks {spread}, but gradients would be "
                f"averaged over ranks {self.link.ranks}. Divide the model along the other "
                "dimensions of a mesh only, and pass mesh= and data_dim=; where FSDP shards over "
                "all ranks, use compress_fsdp and scrimp.optim"
            )
        for ranks in _dimensions(param):
            if ranks not in [axis.link.ranks for axis in self.axes]:
                remedy = "build both from one mesh" if self._has_mesh else "pass mesh="
                raise ValueError(
                    f"parameter {number} is a DTensor over ranks {ranks}, but the model is divided "
                    f"over {[axis.link.ranks for axis in self.axes]}; {remedy}"
                )

    def find_tensor_axes(self, device: torch.device, params: Sequence[Tensor]) -> None:
        """A collective, since a pipeline's stage may have no DTensor of its own."""
        if self.axes:
            used = [ranks for param in params for ranks in _dimensions(param)]
            own = bytes(axis.link.ranks in used for axis in self.axes)
            flags = self.agree(device, [], None, own, common_flags=len(own))
            for axis, flag in zip(self.axes, flags, strict=True):
                axis.cuts_tensors = bool(flag)

    def is_copy(self, param: Tensor) -> bool:
        """Whether another part of the model has the same values, and counts them in a norm."""
        cuts = [ranks for ranks, is_cut in _dimensions(param).items() if is_cut]
        return any(a.cuts_tensors and a.link.rank and a.link.ranks not in cuts for a in self.axes)


def form_team(
    group: dist.ProcessGroup | None,
    mesh: "DeviceMesh | None",
    data_dim: str | None,
    params: Sequence[object],
) -> Team:
    """Without a mesh, the model is divided as its DTensors are."""
    if mesh is not None:
        return _from_mesh(group, mesh, data_dim)
    if data_dim is not None:
        raise ValueError(f"data_dim={data_dim!r} names a dimension of a mesh; pass mesh= too")
    link = Link(group)
    axes: dict[tuple[int, ...], Axis] = {}
    meshes = (p.device_mesh for p in params if isinstance(p, Tensor) and _shards.is_dtensor(p))
    for own in dict.fromkeys(meshes):
        axes |= {axis.link.ranks: axis for axis in _axes(own) if axis.link.world_size > 1}
    return Team(link, list(axes.values()))


def _from_mesh(group: dist.ProcessGroup | None, mesh: "DeviceMesh", data_dim: str | None) -> Team:
    if not isinstance(mesh, dist.device_mesh.DeviceMesh):
        raise TypeError(f"mesh is a {type(mesh).__name__}; pass what init_device_mesh returns")
    if mesh.get_coordinate() is None:
        raise ValueError(f"rank {dist.get_rank()} is not in the mesh that it passed")
    axes, error, names = _axes(mesh), None, mesh.mesh_dim_names or ()
    if group is not None:
        error = ValueError("got both process_group and mesh; pass only mesh, with data_dim")
    elif data_dim not in names:
        error = ValueError(
            f"data_dim is {data_dim!r}, but the mesh's dimensions are named {names}; give it "
            "mesh_dim_names, and pass the one that gradients are averaged over"
        )
    # In the mesh's own order: ranks that named different dimensions would wait for each other.
    Team(axes[0].link, axes[1:]).agree(
        torch.device(mesh.device_type), [], error, common_facts=[f"{data_dim=}"]
    )
    data = axes.pop(names.index(str(data_dim)))
    return Team(data.link, [axis for axis in axes if axis.link.world_size > 1], has_mesh=True)


def _axes(mesh: "DeviceMesh") -> list[Axis]:
    names = mesh.mesh_dim_names or [f"dimension {i}" for i in range(mesh.ndim)]
    return [Axis(name, Link(mesh.get_group(i))) for i, name in enumerate(names)]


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
