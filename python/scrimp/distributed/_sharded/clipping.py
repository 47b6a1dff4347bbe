"""Clipping by the norm of the mean gradient, without making the host wait for that norm."""

from collections.abc import Sequence

import torch
from torch import Tensor

from scrimp import _cuda

# As in torch's clip_grad_norm_.
_EPSILON = 1e-6


class Clip:
    """One step's norm, and each group's limit. A GPU copies it to the host in the background."""

    def __init__(self, squares: Tensor, limits: Sequence[float | None]) -> None:
        self._norm, self._limits = squares.clamp(min=0).sqrt(), limits
        self._on_host = self._norm.to("cpu", non_blocking=True)
        self.is_on_gpu = _cuda.is_gpu(squares.device)
        self._copied = _cuda.timing_event(squares.device) if self.is_on_gpu else None

    def factors(self) -> list[float | Tensor]:
        """What each group's gradients are multiplied by, on the device."""
        return [1.0 if limit is None else _factor(self._norm, limit) for limit in self._limits]

    def read_norm(self) -> Tensor:
        """Waits for the copy, and for no later work of the device's."""
        if self._copied is not None:
            self._copied.synchronize()
        return self._on_host

    def read_factors(self) -> list[float]:
        norm = self.read_norm()
        return [1.0 if limit is None else _factor(norm, limit).item() for limit in self._limits]


def _factor(norm: Tensor, limit: float) -> Tensor:
    return (torch.full_like(norm, limit) / (norm + _EPSILON)).clamp(max=1)
