"""The compiled ops around Muon's matrix products. They follow the conventions of `_ops`."""

from torch import Tensor

from scrimp import _ops


def momentum(
    call: _ops.RuleCall,
    gradients: list[Tensor],
    counters: list[Tensor],
    *,
    grad_norm: Tensor | None = None,
    loss_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """Counts a step, advances the momentum, and writes the directions into `call.weights`.

    The rule's own hyperparameters are the momentum and whether it is Nesterov's. With `found_inf`
    the directions are zero, and nothing else changes.
    """
    if not gradients:
        return
    _, _, _, maximize, max_norm, decay, nesterov = call.hyper
    scales = (
        t if t is None else t.to(gradients[0].device) for t in (grad_norm, loss_scale, found_inf)
    )
    tensors = gradients, call.state[0], call.state_bits, call.weights, counters
    options = float(decay), bool(nesterov), bool(maximize), float(max_norm)
    _ops._call("muon_momentum", *tensors, call.keys, call.starts, *options, *scales)


def normalize(matrices: Tensor, output: Tensor, least_norm: float) -> None:
    """Divides each of a stack of matrices by its Frobenius norm. `output` may be the stack."""
    _ops._call("normalize", matrices, output, least_norm)
