"""The private names of torch's that model parallelism reads. test_private.py pins each."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def groups_joined() -> int:
    """torch names a group that only its members make after this count, so theirs must match."""
    return len(dist.distributed_c10d._world.pg_names)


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


def fsdp_units(module: Any) -> list[tuple[Any, list[FsdpParameter]]]:
    """Each mesh that an FSDP module reduces over, with the parameters in its buffer's order."""
    state = module._get_fsdp_state()
    # Older versions of torch have one group at most.
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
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
        for group in groups
    ]
