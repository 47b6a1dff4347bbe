"""The two ends of a round of local steps."""

from torch import Tensor


def delta(weights: Tensor, anchor: Tensor) -> Tensor:
    """What is encoded: how far the weights lie from the anchor, as their dtype holds it."""
    return weights.float() - anchor.to(weights.dtype).float()


def outer_step(
    mean: Tensor,
    anchor: Tensor,
    velocity: Tensor,
    weights: Tensor,
    lr: float,
    momentum: float,
    sent: Tensor | None = None,
) -> None:
    """Nesterov's step of an fp32 anchor along the `mean` delta. The weights then follow it."""
    velocity.mul_(momentum).add_(mean)
    anchor.add_((mean + velocity * momentum) * lr)
    moved = 0 if sent is None else weights.float() - sent.float()
    weights.copy_(anchor.to(weights.dtype).float() + moved)
