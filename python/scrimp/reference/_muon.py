"""Muon's stages, and a whole step made of them."""

import torch
from torch import Tensor


def muon_momentum(
    gradient: Tensor, buffer: Tensor, momentum: float, nesterov: bool = True
) -> Tensor:
    """Advances the buffer, and returns the direction, in the buffer's dtype."""
    gradient = gradient.to(buffer.dtype)
    buffer.lerp_(gradient, 1 - momentum)
    return gradient.lerp(buffer, momentum) if nesterov else buffer.clone()


def normalize(matrices: Tensor, least_norm: float) -> Tensor:
    """Each matrix over its Frobenius norm, which is first rounded to their dtype."""
    norms = matrices.double().square().sum((-2, -1), keepdim=True).sqrt()
    return matrices / norms.clamp(min=least_norm).to(matrices.dtype)


def orthogonalize(
    matrices: Tensor,
    coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    steps: int = 5,
    least_norm: float = 1e-7,
) -> Tensor:
    """What the Newton-Schulz iteration gives with no rounding: a polynomial of singular values."""
    left, values, right = torch.linalg.svd(normalize(matrices.double(), least_norm), False)
    a, b, c = coefficients
    for _ in range(steps):
        values = a * values + b * values**3 + c * values**5
    result: Tensor = (left * values.unsqueeze(-2)) @ right
    return result


def muon_step(
    weights: Tensor,
    gradient: Tensor,
    buffer: Tensor,
    lr: float,
    adjusted_lr: float,
    weight_decay: float = 0.1,
    momentum: float = 0.95,
    nesterov: bool = True,
) -> None:
    """Steps a matrix, or a stack of them."""
    direction = orthogonalize(muon_momentum(gradient, buffer, momentum, nesterov))
    weights.copy_(weights.double() * (1 - lr * weight_decay) - adjusted_lr * direction)
