"""Solves z = f(z) with no graph, and then records just enough to give the solution a gradient."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from scrimp._numbers import whole_numbers
from scrimp.autograd import _arguments
from scrimp.autograd._implicit import ConvergenceError, Product, gmres, norm, solved
from scrimp.autograd._replay import Replay

_GRADIENTS = "unroll", "neumann", "exact"
_REMEDY = "make f contract, for example with smaller weights"


@torch.compiler.disable  # type: ignore[untyped-decorator]
def fixed_point(
    f: Callable[[Tensor], Tensor],
    z0: Tensor,
    *,
    grad: Literal["unroll", "neumann", "exact"] = "unroll",
    steps: int = 5,
    damping: float = 0.5,
    tolerance: float | None = None,
    max_iterations: int = 500,
    strict: bool = True,
) -> Tensor:
    """Repeats `z = f(z)` from `z0` until it settles, in memory that the iterations do not raise.

    Everything that `f` reads gets a gradient. `z0` gets none, since the solution does not depend
    on it. All calls of `f` draw the same random numbers, and only the last changes any buffers.

    Args:
        f: a module or any other function, which returns the shape that it is given.
        z0: where to start, such as zeros. The whole tensor settles as one, batch and all.
        grad: "unroll" records `steps` more iterations. "neumann" records one call, and goes back
            through it `steps` times, for the same gradient in less memory. These are Geng et
            al.'s phantom gradients, which are estimates. "exact" solves a linear system, and
            holds up to 31 tensors like `z` for that.
        steps: how many iterations a phantom gradient covers.
        damping: the share of `f(z)` in each of those. The rest is `z`.
        tolerance: the norm of `f(z) - z` at which to stop, relative to that of `f(z)`. It serves
            the linear system too. By default it follows the precision: 2.4e-5 in float32.
        max_iterations: the most calls of `f` in the solve.
        strict: whether running out of those raises `ConvergenceError`, or only warns.
    """
    if grad not in _GRADIENTS:
        raise ValueError(f"grad is {grad!r}; choose one of {_GRADIENTS}")
    _arguments.require_state("z0", z0)
    whole_numbers(1, takes_bools=False, steps=steps, max_iterations=max_iterations)
    tolerance = _arguments.default_tolerance(z0) if tolerance is None else tolerance
    _arguments.require_number(1, damping=damping, tolerance=tolerance)

    def call(z: Tensor) -> Tensor:
        # A copy, since f could change z in place and so seem to have settled.
        return _arguments.shaped_like(z, f(z.clone()))

    replay = Replay(z0.device)
    rehearse = partial(replay.rehearse, call)
    with torch.no_grad(), replay.autocast(), replay.watching(f):
        z = _iterate(rehearse, z0, tolerance, max_iterations, strict)
    if grad == "unroll":
        for each in [rehearse] * (steps - 1) + [call]:
            z = (1 - damping) * z + damping * each(z)
        return z
    image = call(z.requires_grad_(torch.is_grad_enabled()))
    exact = partial(gmres, tolerance=tolerance, remedy='raise tolerance, or use grad="unroll"')
    return solved(image, z, image, exact if grad == "exact" else partial(_neumann, steps, damping))


def _iterate(f: Product, z: Tensor, tolerance: float, iterations: int, strict: bool) -> Tensor:
    # A solution at zero has no size of its own to measure by.
    least_size = tolerance * norm(z)
    for _ in range(iterations):
        image = f(z)
        change, size, z = norm(image - z), max(norm(image), least_size), image
        if not change < torch.inf:
            raise ConvergenceError(f"fixed_point did not converge: z is not finite; {_REMEDY}")
        if change <= tolerance * size:
            return z.clone()
    message = (
        f"fixed_point did not converge in {iterations} iterations: the last moved z by {change:.2g}"
        f", over {tolerance:.2g} of its norm of {size:.2g}. Raise max_iterations, or tolerance if "
        f"f rounds coarsely, or {_REMEDY}"
    )
    if strict:
        raise ConvergenceError(f"{message}. With strict=False this is a warning")
    warnings.warn(message, RuntimeWarning, stacklevel=4)
    return z


def _neumann(steps: int, damping: float, product: Product, v: Tensor) -> Tensor:
    """The first terms of the series for the x with x - Jx = v, in powers of the damped J."""
    x = v
    for _ in range(steps - 1):
        x = v + x.lerp(product(x), damping)
    return damping * x
