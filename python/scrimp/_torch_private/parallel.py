"""The private names of torch's that model parallelism reads. test_private.py pins each."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from scrimp import _cuda
from scrimp._torch_private import group_timeout


def own_group(
    parent: Any,
    name: str,
    backends: Mapping[str, str],
    device: torch.device,
    owner: object,
    members: Sequence[int],
) -> Any:
    """A new group of these of `parent`'s ranks, which only they call for. It ends with `owner`.

    `new_group` would not do. It needs the ranks outside a subgroup too, to agree on a name and to
    split NCCL's communicator, and torch keeps its groups until the process ends.
    """
    c10d: Any = dist
    rank, size, everyone = (
        members.index(parent.rank()),
        len(members),
        dist.get_process_group_ranks(parent),
    )
    ranks = [everyone[member] for member in members]
    timeout = group_timeout(parent, device)
    backends = {kind: backends[kind] for kind in backends if kind in ("cpu", device.type)}
    store = c10d.PrefixStore(name, parent.get_group_store())
    group, made = c10d.ProcessGroup(store, rank, size), {}
    for kind in dict.fromkeys(backends.values()):
        own_store = c10d.PrefixStore(kind, store)
        if kind == "gloo":
            made[kind] = c10d.ProcessGroupGloo(own_store, rank, size, timeout=timeout)
        elif kind.startswith("nccl"):
            options = c10d.ProcessGroupNCCL.Options()
            options._timeout, options.global_ranks_in_group = timeout, ranks
            options.group_name = name
            # The newer class connects at once, and would guess its GPU from the rank.
            is_eager = c10d.ProcessGroupNCCL is getattr(c10d, "ProcessGroupNCCL2", None)
            made[kind] = c10d.ProcessGroupNCCL(own_store, rank, size, options, *[device] * is_eager)
            weakref.finalize(owner, _end_nccl, made[kind], device)
        elif ranks == list(range(dist.get_world_size())):
            return dist.new_group(timeout=timeout, backend=dist.get_backend_config(parent))
        else:
            raise ValueError(
                f"overlap and double_buffer need a group of their own, which scrimp cannot make "
                f"for the ranks {ranks} on the back end '{kind}'; use gloo or nccl, or drop them"
            )
    for device_type, kind in backends.items():
        backend_type = getattr(c10d.ProcessGroup.BackendType, "GLOO" if kind == "gloo" else "NCCL")
        group._register_backend(torch.device(device_type), backend_type, made[kind])
        group._set_default_backend(backend_type)
    return group


def _end_nccl(backend: Any, device: torch.device) -> None:
    """Aborts it, since destroying it would wait for ranks whose garbage is collected later."""
    # The last update may still be on its way. At exit nobody needs it, and a peer may have died.
    if _cuda.is_gpu(device) and threading.main_thread().is_alive():
        _cuda.synchronize(device)
    backend.abort()


def expect_backward(ddp_model: Any, output: Tensor) -> None:
    """Has the wrapper reduce in the next backward, as its forward would."""
    ddp_model.reducer.prepare_for_backward([output])


@dataclass
class FsdpParameter:
    sharded: Tensor
    module: nn.Module
    name: str
    """Its attribute in `module`."""
    shape: torch.Size
    """Before FSDP cut it."""
    dim: int
    shard_shape: torch.Size
    """With the padding that makes all shards alike."""


def _fsdp_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    # Older versions of torch have one group at most.
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    return list(groups)


class FsdpGroup:
    """Parameters that FSDP gathers, reduces and frees together."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self.identity, ranks = id(group), getattr(group.mesh_info, "shard_mesh_size", 1)
        self.weight_bytes = self.gradient_bytes = self.reduced_bytes = self.shard_bytes = 0
        """Of the gathered weights, their gradients, those as they are reduced, and one shard's."""
        for each in group.fsdp_params:
            shard, param = each.padded_sharded_param_size.numel(), each.sharded_param
            policy = each.mp_policy
            size = (policy.param_dtype or param.dtype).itemsize
            self.weight_bytes += ranks * shard * size
            if param.requires_grad:
                reduced = policy.reduce_dtype.itemsize if policy.reduce_dtype else size
                self.gradient_bytes += ranks * shard * size
                self.reduced_bytes += ranks * shard * reduced
                self.shard_bytes += shard * param.itemsize * (not each.offload_to_cpu)

    @staticmethod
    def all_of(module: nn.Module) -> list["FsdpGroup"]:
        return list(map(FsdpGroup, _fsdp_groups(module)))

    @property
    def stays_gathered(self) -> bool:
        """Whether its weights are whole from its forward to its backward, or after that."""
        return not (self._group._reshard_after_forward and self._group.reshard_after_backward)

    @property
    def reduces(self) -> bool:
        """False after `set_requires_gradient_sync(False)`, when whole gradients are kept."""
        return bool(self._group.reduce_grads)

    def shards(self) -> list[Tensor]:
        return [each.sharded_param for each in self._group.fsdp_params]

    def gathered(self) -> list[Tensor]:
        """The parameters that the forward sees. They exist from the first forward on."""
        params = (getattr(each, "_unsharded_param", None) for each in self._group.fsdp_params)
        return [param for param in params if param is not None]


def fsdp_units(module: Any) -> list[tuple[Any, list[FsdpParameter]]]:
    """Each mesh that an FSDP module reduces over, with the parameters in its buffer's order."""
    return [
        (
            group.mesh_info.mesh,
            [
                FsdpParameter(
                    p.sharded_param,
                    p._module_info.module,
                    p._module_info.param_name,
                    p._orig_size,
                    p.fsdp_placement.dim,
                    p.padded_sharded_param_size,
                )
                for p in group.fsdp_params
            ],
        )
        for group in _fsdp_groups(module)
    ]


def pair_connection(parent: Any, peer: int, device: torch.device) -> Any:
    """A new gloo back end for this rank and one other of `parent`, which has to ask for it too."""
    c10d: Any = dist
    own, store = parent.rank(), parent.get_group_store()
    number = store.add(f"scrimp-pairs-{own}-{peer}", 1)
    store = c10d.PrefixStore(f"scrimp-pair-{min(own, peer)}-{max(own, peer)}-{number}", store)
    timeout = group_timeout(parent, device)
    connection = c10d.ProcessGroupGloo(store, int(own > peer), 2, timeout=timeout)
    # If the first to be connected failed at once, the other would get gloo's error and no cause.
    store.set(f"connected-{own}", "1")
    store.wait([f"connected-{peer}"], timeout)
    return connection
