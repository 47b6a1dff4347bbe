"""`hyper` is (lr, weight decay, decoupled, maximize, max norm) and then the rule's own, and
`state` is the rule's three arrays, zero where it has no use for one."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from scrimp.reference._codecs import BLOCK, decode, decode_mean, encode


def _direction(
    rule: str, own: Sequence[float], g: Tensor, state: Sequence[Tensor], t: int
) -> Tensor:
    """Advances the state to step `t`, and returns what the learning rate multiplies."""
    first, second, third = state
    if rule == "sgd":
        momentum, dampening, nesterov = own
        first.mul_(momentum).add_(g, alpha=1 - dampening if momentum and t > 1 else 1)
        return g + momentum * first if nesterov else first
    if rule == "adagrad":
        lr_decay, eps, momentum = own
        second.addcmul_(g, g)
        return first.mul_(momentum).add_(g / (second.sqrt() + eps)) / (1 + (t - 1) * lr_decay)
    if rule == "rmsprop":
        alpha, eps, momentum, centered = own
        second.lerp_(g * g, 1 - alpha)
        variance = second - third.lerp_(g, 1 - alpha) ** 2 if centered else second
        return first.mul_(momentum).add_(g / (variance.sqrt() + eps))
    if rule == "adam":
        beta1, beta2, eps, amsgrad = own
        first.lerp_(g, 1 - beta1)
        second.lerp_(g * g, 1 - beta2)
        squares = third.copy_(third.maximum(second)) if amsgrad else second
        direction: Tensor = first / (1 - beta1**t) / ((squares / (1 - beta2**t)).sqrt() + eps)
        return direction
    if rule == "lion":
        beta1, beta2 = own
        blend = first.lerp(g, 1 - beta1)
        first.lerp_(g, 1 - beta2)
        return torch.where(blend.isnan(), blend, blend.sign())
    if rule == "ademamix":
        beta1, beta2, beta3, alpha, eps, alpha_steps, beta3_steps = own
        if t < beta3_steps:
            fast, slow = (math.log(0.5, beta) for beta in (beta1, beta3))
            beta3 = min(0.5 ** (1 / (fast + (slow - fast) * t / beta3_steps)), beta3)
        first.lerp_(g, 1 - beta1)
        second.lerp_(g * g, 1 - beta2)
        third.lerp_(g, 1 - beta3)
        mix = first / (1 - beta1**t) + alpha * min(t / (alpha_steps or 1), 1) * third
        direction = mix / ((second / (1 - beta2**t)).sqrt() + eps)
        return direction
    raise ValueError(
        f"unknown rule '{rule}'; choose from sgd, adagrad, rmsprop, adam, lion and ademamix"
    )


def _update(
    rule: str, hyper: Sequence[float], weights: Tensor, g: Tensor, state: Sequence[Tensor], t: int
) -> Tensor:
    lr, decay, decoupled, maximize, _, *own = hyper
    g = -g if maximize else g
    if decay and not decoupled:
        g = g + decay * weights.to(g.dtype)
    return -lr * _direction(rule, own, g, state, t)


def step(
    rule: str,
    hyper: Sequence[float],
    weights: Tensor,
    gradient: Tensor,
    state: Sequence[Tensor],
    t: int,
    grad_norm: float = 0.0,
) -> None:
    """Takes step number `t`, counted from 1, in the state's dtype."""
    lr, decay, decoupled, _, max_norm = hyper[:5]
    g = gradient.to(state[0].dtype)
    if max_norm:
        g = g * min(1.0, max_norm / (grad_norm + 1e-6))
    update = _update(rule, hyper, weights, g, state, t)
    weights.copy_(weights.to(g.dtype) * (1 - lr * decay if decoupled else 1) + update)


def owner_step(
    rule: str,
    hyper: Sequence[float],
    weights: Tensor,
    packets: Tensor,
    state: Sequence[Tensor],
    t: int,
    residual: Tensor | None,
    codec: str,
) -> Tensor:
    """The packet of the update that the mean of the gradients in `packets` calls for."""
    gradient = decode_mean(packets, weights.numel(), codec)
    return encode(_update(rule, hyper, weights, gradient, state, t), residual, codec)


def state_levels(bits: int, signed: bool) -> Tensor:
    """The magnitudes that packed state can hold, in its group's units."""
    per_octave = 16 if bits == 8 else 2 if signed else 1
    levels = range(2 ** (bits - signed))
    values = [2 ** (k // per_octave) * (1 + k % per_octave / per_octave) - 1 for k in levels]
    return torch.tensor(values, dtype=torch.float64)


def unpack_state(packed: Tensor, size: int, bits: int, signed: bool) -> Tensor:
    """The `size` fp32 elements of 8-bit or 4-bit state."""
    code_bytes = BLOCK * bits // 8
    records = packed.view(-1, code_bytes + 16)
    codes = records[:, :code_bytes].long()
    if bits == 4:
        codes = torch.cat([codes % 16, codes // 16], 1)
    units = records[:, code_bytes:].reshape(-1).clone().view(torch.float32).repeat_interleave(64)
    levels = state_levels(bits, signed).to(packed.device)
    values = torch.cat([levels, -levels]) if signed else levels
    return (values[codes.view(-1)] * units).float()[:size]


def sum_squares(tensors: Sequence[Tensor]) -> float:
    """The sum of the squares of all elements."""
    return sum(tensor.double().square().sum().item() for tensor in tensors)


def mean_squares(packets: Tensor, size: int, codec: str, *, cross_terms_only: bool) -> float:
    """That of the mean of a matrix's decoded rows, less their own squares if so asked."""
    shares = torch.stack([decode(row, size, codec).double() / len(packets) for row in packets])
    return sum_squares([shares.sum(0)]) - cross_terms_only * sum_squares([shares])
