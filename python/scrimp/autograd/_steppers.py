"""One step of each method for y' = f(t, y), written so that autograd can go back through it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from scrimp.autograd._implicit import ConvergenceError, Product, gmres, norm, solved

Field = Callable[[float, Tensor], Tensor]
Tableau = tuple[tuple[float, ...], ...]
"""An explicit method. Each row weighs the slopes so far, and the last row gives the result."""
Method = Tableau | float
"""A tableau, or the θ of an implicit method."""

_NEWTON_ITERATIONS = 50
_REMEDY = "lower step_size, and check that f is smooth and finite"


def explicit_step(rows: Tableau, f: Field, t: float, h: float, y: Tensor) -> Tensor:
    time, stage, slopes = t, y, []
    for row in rows:
        slopes.append(f(time, stage))
        time, stage = t + h * sum(row), y
        for weight, slope in zip(row, slopes, strict=True):
            stage = stage.add(slope, alpha=h * weight) if weight else stage
    return stage


def implicit_step(
    theta: float, f: Field, rehearse: Field, t: float, h: float, y: Tensor, z: Tensor | None
) -> Tensor:
    """Finds the z with z = y + h((1 - θ) f(t, y) + θ f(t + h, z)), or records the way to a known z.

    Newton's method calls `rehearse`, which is f with the same random numbers and buffers each time.
    """
    known = y.add(f(t, y), alpha=h * (1 - theta)) if theta < 1 else y
    if z is None:
        z = _newton(lambda z: known.add(rehearse(t + h, z), alpha=h * theta), y, t)
        f(t + h, z)  # This is the call that counts, as the backward will repeat it.
        return z
    z = z.detach().requires_grad_()
    solver = partial(gmres, tolerance=4 * torch.finfo(z.dtype).eps, remedy=_REMEDY)
    return solved(known.add(f(t + h, z), alpha=h * theta), z, z, solver)


@torch.inference_mode(False)
@torch.enable_grad()
def _newton(g: Product, z: Tensor, t: float) -> Tensor:
    """Solves z = g(z) as closely as rounding allows. Each update is halved until it helps."""
    eps, start = torch.finfo(z.dtype).eps, norm(z)
    for _ in range(_NEWTON_ITERATIONS):
        image = g(z := z.detach().clone().requires_grad_())
        residual = (image - z).detach()
        update = gmres(_jacobian_product(image, z), residual, tolerance=eps**0.5, remedy=_REMEDY)
        change, rounding = norm(update), 4 * eps * max(norm(z), start)
        while rounding < norm(update) < torch.inf:
            if norm(g(new := z + update) - new) < norm(residual):
                break
            update = update / 2
        else:
            # Nothing helps any more. A stiff f magnifies rounding, so that can come early.
            if change <= rounding / eps**0.5:
                return z.detach() + update
            break
        z = new
    raise ConvergenceError(f"the implicit step from t = {t:.6g} did not converge; {_REMEDY}")


def _jacobian_product(image: Tensor, z: Tensor) -> Product:
    """Jᵀu is linear in u, so going back through it multiplies by J."""
    u = torch.zeros_like(image, requires_grad=True)
    # The term in z keeps the graph whole where f ignores its state.
    [back] = torch.autograd.grad(image + 0 * z, z, u, create_graph=True)
    _require_twice_differentiable(back)
    return lambda v: torch.autograd.grad(back, u, v, retain_graph=True)[0]


def _require_twice_differentiable(gradient: Tensor) -> None:
    """`once_differentiable` cuts the graph at an error node, and J would lack all behind it."""
    pending, seen = [gradient.grad_fn], set[object]()
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        if node.name() == "torch::autograd::Error":
            raise RuntimeError(
                "an implicit method needs f's second derivatives, which SparseLinear, Linear4bit "
                'and other once_differentiable functions lack; use an explicit method, as "rk4" is'
            )
        seen.add(node)
        pending += (following for following, _ in node.next_functions)


METHODS: dict[str, Method] = {
    "euler": ((1,),),
    "midpoint": ((1 / 2,), (0, 1)),
    "heun": ((1,), (1 / 2, 1 / 2)),
    "rk4": ((1 / 2,), (0, 1 / 2), (0, 0, 1), (1 / 6, 1 / 3, 1 / 3, 1 / 6)),
    "dopri5": (
        (1 / 5,),
        (3 / 40, 9 / 40),
        (44 / 45, -56 / 15, 32 / 9),
        (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
        (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
        (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
    ),
    "backward_euler": 1,
    "crank_nicolson": 1 / 2,
}
