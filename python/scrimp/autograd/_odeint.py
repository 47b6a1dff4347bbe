"""Integrates an ordinary differential equation, and differentiates the very steps that it took.

The forward keeps a few states and no graph. The backward goes through the steps from the last to
the first. It reaches the state before a step from the latest kept one, records that step alone, and
takes the gradient back through it. csrc/planner/binomial.h says which states to keep on the way.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor

from scrimp._numbers import whole_numbers
from scrimp._planner import binomial_checkpoints
from scrimp._torch_private.recording import backward_keeps_graph
from scrimp.autograd import _arguments
from scrimp.autograd._closure import Found, Gradients, watched
from scrimp.autograd._implicit import norm, refuse_second_derivatives
from scrimp.autograd._replay import Replay
from scrimp.autograd._steppers import METHODS, Field, Method, explicit_step, implicit_step

_DEFAULT_CHECKPOINTS, _MOST_STEPS = 16, 2**31 - 1


class _Grid:
    """Cuts the time between two outputs into the fewest equal steps of at most `step_size`."""

    def __init__(self, t: Tensor | Sequence[float], step_size: float) -> None:
        times = t if isinstance(t, Tensor) else torch.tensor(t, dtype=torch.float64, device="cpu")
        if times.requires_grad and torch.is_grad_enabled():
            raise ValueError("t needs a gradient, which odeint lacks; detach it, or scale f by it")
        gaps = times.diff() if times.dim() == 1 and len(times) else times.new_zeros(1)
        if not (times.isfinite().all() and ((gaps > 0).all() or (gaps < 0).all())):
            raise ValueError(f"t is {t}, but must be a list of finite times that only rise or fall")
        self._times: list[float] = times.tolist()
        # Rounding in t must not add a step. Even a float64 may have been a float32 before.
        eps = torch.finfo(times.dtype).eps if times.is_floating_point() else 0
        self._starts = [0]
        for a, b in pairwise(self._times):
            slack = min(max(eps * (abs(a) + abs(b)), 1e-6 * abs(b - a)) / step_size, 0.1)
            count = min(abs(b - a) / step_size - slack, _MOST_STEPS + 1)
            self._starts.append(self._starts[-1] + max(1, math.ceil(count)))
        self.steps = self._starts[-1]
        self.rows = {state: row for row, state in enumerate(self._starts)}
        """For each state that is an output, its place in the result."""
        if self.steps > _MOST_STEPS:
            raise ValueError(f"{step_size=} makes over {_MOST_STEPS} steps, too many; raise it")

    def step(self, number: int) -> tuple[float, float]:
        """The time at which it starts, and its length."""
        row = bisect_right(self._starts, number) - 1
        (a, b), (first, end) = self._times[row : row + 2], self._starts[row : row + 2]
        h = (b - a) / (end - first)
        return a + (number - first) * h, h


class _Integration:
    """One call of `odeint`. State n is the one before step n."""

    def __init__(self, f: Any, y0: Tensor, method: Method, grid: _Grid, slots: int) -> None:
        self._f, self._method, self._grid, self._slots = f, method, grid, min(slots, _MOST_STEPS)
        self._replay, self._found = Replay(y0.device), Found()
        # The margin for a repeated call is wide, since a GPU may add in another order each time.
        self._margin = _arguments.default_tolerance(y0) ** 0.5
        # A checkpoint is a state's number, the state, and the moment at which it was reached.
        self._start = 0, y0.detach(), self._replay.mark()
        self._kept, self._end = [self._start], y0.detach()

    def forward(self, y0: Tensor) -> Tensor:
        grid, is_recorded = self._grid, torch.is_grad_enabled()
        outputs = self._end.expand(len(grid.rows), *y0.shape).clone()
        f, stored = (self._watched, self._plan(grid.steps)) if is_recorded else (self._slope, [])
        with self._replay.watching(self._f):
            for number, y in self._advance(f, grid.steps, stored):
                if number in grid.rows:
                    outputs[grid.rows[number]] = self._end = y
        self._tensors = list(self._found.values())
        return cast(Tensor, _Adjoint.apply(self, [outputs], y0, *self._tensors))  # type: ignore[no-untyped-call]

    def backward(self, of_outputs: Tensor) -> list[Tensor | None]:
        grid, gradients = self._grid, Gradients(self._tensors)
        # An earlier backward, under retain_graph=True, has used the checkpoints up.
        self._kept = self._kept or [self._start]
        adjoint, after = of_outputs[-1], self._end
        for number in reversed(range(grid.steps)):
            with self._replay.at(self._kept[-1][2]):
                for _ in self._advance(self._recorded, number, self._plan(number + 1)):
                    pass
                retrace, after = partial(self._retrace, number, after), self._kept.pop()[1]
                adjoint = gradients.pull_back(retrace, after, adjoint)
            if number in grid.rows:
                adjoint = adjoint + of_outputs[grid.rows[number]]
        return [adjoint, *gradients.finish()]

    def _plan(self, end: int) -> list[int]:
        """The states to keep on the way from the latest checkpoint to the one before `end`."""
        start, slots = self._kept[-1][0], self._slots - len(self._kept) + 1
        return binomial_checkpoints(start, end, slots) if start < end - 1 else []

    def _advance(self, f: Field, end: int, stored: list[int]) -> Iterator[tuple[int, Tensor]]:
        """Steps from the latest checkpoint to state `end`, and keeps the states in `stored`."""
        (start, y, _), wanted = self._kept[-1], set(stored)
        for number in range(start + 1, end + 1):
            y = self._step(f, number - 1, y)
            if number in wanted:
                self._kept.append((number, y, self._replay.mark()))
            yield number, y

    def _step(self, f: Field, number: int, y: Tensor, after: Tensor | None = None) -> Tensor:
        (t, h), rehearse = self._grid.step(number), partial(self._replay.rehearse, self._slope)
        with self._replay.autocast():
            if isinstance(self._method, tuple):
                return explicit_step(self._method, f, t, h, y)
            return implicit_step(self._method, f, rehearse, t, h, y, after)

    def _slope(self, t: float, y: Tensor) -> Tensor:
        time = y.new_full((), t, dtype=torch.promote_types(y.dtype, torch.float32))
        return _arguments.shaped_like(y, self._f(time, y)).to(y.dtype)

    @torch.enable_grad()
    def _recorded(self, t: float, y: Tensor) -> Tensor:
        """f always runs as the backward will run it, so it may take derivatives of its own."""
        return self._slope(t, y.detach().requires_grad_()).detach()

    def _watched(self, t: float, y: Tensor) -> Tensor:
        run, y = partial(self._slope, t), y.detach().requires_grad_()
        self._last_slope = watched(
            self._found, run, partial(self._replay.rehearse, run), y
        ).detach()
        return self._last_slope

    def _retrace(self, number: int, after: Tensor, y: Tensor) -> Tensor:
        """Records a step. The last is compared with the forward's, to see that f is the same."""

        def f(t: float, y: Tensor) -> Tensor:
            slopes.append(self._slope(t, y))
            return slopes[-1]

        slopes: list[Tensor] = []
        result = self._step(f, number, y, after)
        old, is_last = self._last_slope, number == self._grid.steps - 1
        if is_last and norm(slopes[-1] - old) > self._margin * norm(old):
            raise RuntimeError(
                "in the backward, f gave other values than in the forward. Something that it reads "
                "has changed, such as a variable or a module's mode; change that after the backward"
            )
        return result


class _Adjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, integration: _Integration, outputs: list[Tensor], *inputs: Tensor) -> Any:
        ctx.integration = integration
        ctx.save_for_backward(*inputs)
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives("odeint", "unroll the steps yourself")
        _ = ctx.saved_tensors  # This raises if one has changed in place, or the graph was freed.
        with torch.autocast(gradient.device.type, enabled=False):
            gradients = ctx.integration.backward(gradient)
        if not backward_keeps_graph():
            ctx.integration = None
        return None, None, *gradients


@torch.compiler.disable  # type: ignore[untyped-decorator]
def odeint(
    f: Callable[[Tensor, Tensor], Tensor],
    y0: Tensor,
    t: Tensor | Sequence[float],
    *,
    method: str,
    step_size: float,
    checkpoints: int | None = None,
    theta: float | None = None,
) -> Tensor:
    """Solves `dy/dt = f(t, y)` from `y0`, and returns the state at each time in `t`, stacked.

    The gradients are those of the unrolled steps, to rounding, in memory that does not grow with
    the steps. They reach `y0` and everything that `f` reads. The backward calls `f` again, with
    the same random numbers and on copies of its modules' buffers. So anything else that
    `f` reads must stay as it is until then, and only the result, not what `f` stores on the side,
    can be differentiated. There are no second derivatives, and no gradient for `t`.

    Args:
        f: a module or any other function. It gets the time as a tensor with no dimensions.
        y0: the state at `t[0]`.
        t: rising or falling times. A step ends on each of them.
        method: "euler", "midpoint", "heun", "rk4" or "dopri5", which are explicit. For stiff
            problems, "backward_euler", "crank_nicolson" or "theta", which are implicit, and raise
            `ConvergenceError` where a step has no solution that they can find. They need
            float32 or float64 with no autocast, and an `f` that has second derivatives, which
            compiled code and fused attention lack. Their linear solves have no preconditioner.
        step_size: the longest step. No method adapts it.
        checkpoints: how many states to keep at once; 16 by default. With fewer, the backward
            repeats more steps. With one for each step, it repeats none.
        theta: for the method of that name, the weight of the slope at a step's end.
    """
    slots = _DEFAULT_CHECKPOINTS if checkpoints is None else checkpoints
    _arguments.require_state("y0", y0)
    whole_numbers(1, takes_bools=False, checkpoints=slots)
    _arguments.require_number(step_size=step_size)
    if method not in (names := [*METHODS, "theta"]):
        raise ValueError(f"method is {method!r}; choose one of {names}")
    if (method == "theta") != (theta is not None):
        raise ValueError(f'got {method=} and {theta=}; method="theta" and theta= go together')
    if not isinstance(chosen := METHODS[method] if theta is None else theta, tuple):
        _arguments.require_number(1, theta=chosen)
        if (found := _arguments.precision(y0)).bits < 32:
            raise TypeError(f"{found.dtype} is too coarse for {method=}; use float32, no autocast")
    return _Integration(f, y0, chosen, _Grid(t, step_size), slots).forward(y0)
