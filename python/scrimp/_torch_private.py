"""Every private name of torch's that scrimp reads. tests/test_torch_private.py pins each."""

from datetime import timedelta
from typing import Any

import torch


def group_timeout(group: Any, device: torch.device) -> timedelta:
    timeout: timedelta = group._get_backend(device).options._timeout
    return timeout


def divides_by_initial_world_size(ddp_model: Any) -> bool:
    """False inside `ddp_model.join(divide_by_initial_world_size=False)`."""
    return bool(getattr(ddp_model, "_divide_by_initial_world_size", True))


def version(tensor: torch.Tensor) -> int:
    """Rises whenever the tensor is changed in place."""
    return tensor._version
