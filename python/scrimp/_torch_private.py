"""Every private name of torch's that scrimp reads. tests/test_torch_private.py pins each."""

from datetime import timedelta
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

__all__ = ["DispatchMode", "tree_flatten", "tree_leaves", "tree_map_only", "tree_unflatten"]

CAST = torch.ops.aten._to_copy.default


def group_timeout(group: Any, device: torch.device) -> timedelta:
    timeout: timedelta = group._get_backend(device).options._timeout
    return timeout


def divides_by_initial_world_size(ddp_model: Any) -> bool:
    """False inside `ddp_model.join(divide_by_initial_world_size=False)`."""
    return bool(getattr(ddp_model, "_divide_by_initial_world_size", True))


def version(tensor: torch.Tensor) -> int:
    """Rises whenever the tensor is changed in place."""
    return tensor._version


def base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that it is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def backward_number() -> int:
    """Different for each backward, and -1 outside one."""
    return torch._C._current_graph_task_id()
