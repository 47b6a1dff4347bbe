"""The checks of arguments that the solvers share."""

import math

import torch
from torch import Tensor


def require_number(most: float = math.inf, **values: object) -> None:
    for name, value in values.items():
        if not (isinstance(value, int | float) and 0 < value <= most and value < math.inf):
            limit = f" and at most {most}" if most < math.inf else ""
            raise ValueError(f"{name} is {value!r}, but must be a number above 0{limit}")


def require_state(name: str, state: object) -> None:
    if not (isinstance(state, Tensor) and state.is_floating_point()):
        found = getattr(state, "dtype", type(state).__name__)
        raise TypeError(f"{name} is a {found}; pass one real floating-point tensor, or cat several")


def shaped_like(state: Tensor, result: Tensor) -> Tensor:
    """Returns f's result. It raises for another shape, which broadcasting could hide."""
    if (found := getattr(result, "shape", type(result))) != state.shape:
        raise ValueError(f"f returned a {found}, but must return the state's {state.shape}")
    return result


def precision(state: Tensor) -> torch.finfo:
    """That in which a function of this state is likely to compute."""
    is_cast = torch.is_autocast_enabled(state.device.type) and state.dtype != torch.float64
    return torch.finfo(torch.get_autocast_dtype(state.device.type) if is_cast else state.dtype)


def default_tolerance(state: Tensor) -> float:
    """A relative error that is small, and yet safely above rounding."""
    return float(precision(state).eps ** (1 if precision(state).bits <= 16 else 2 / 3))
