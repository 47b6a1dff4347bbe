"""How much loss a saved tensor can take. That depends on the op whose backward will read it.

An op that is not listed here keeps its floats exact. Among those are the ones whose backward
divides by a saved value (log, div, sqrt, norm), exponentiates it (log_softmax, logsumexp) or
compares it with another (max, clamp), and all the losses.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from scrimp import _torch_private
from scrimp._torch_private import recording as _private
from scrimp.memory._saved.packing import Tolerance
from scrimp.memory._saved.undo import Undo
from scrimp.memory._saved.weights import cast_leaf, cast_source


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _in_each_dimension(text: str) -> frozenset[str]:
    return frozenset(f"{name}{n}d" for name in text.split() for n in (1, 2, 3))


_LAYERS = _in_each_dimension("conv conv_transpose") | _names("linear convolution")
# Beside their data, these save statistics or broadcast factors.
_SCALING = _names("mul multiply batch_norm layer_norm group_norm instance_norm rms_norm")
_POOLS = _in_each_dimension("max_pool avg_pool adaptive_max_pool adaptive_avg_pool")
_PRODUCTS = _names(
    "matmul rmatmul mm bmm mv dot addmm addmv addbmm baddbmm einsum tensordot outer bilinear "
    "addcmul"
)
# The backward is smooth in what is saved, or reads only its shape or where it is zero.
_SMOOTH = _names(
    "lerp square relu gelu silu mish elu selu celu softplus glu sigmoid tanh exp erf sin cos pad"
)
# Coarse rounding would bias these: they have a kink, or compound or exponentiate their errors.
_DELICATE = _names(
    "softmax scaled_dot_product_attention multi_head_attention_forward leaky_relu prelu relu6 "
    "hardtanh hardswish hardsigmoid threshold lstm gru rnn_tanh rnn_relu lstm_cell gru_cell "
    "rnn_tanh_cell rnn_relu_cell"
)
_TOLERANCES = {
    **dict.fromkeys(_LAYERS | _SCALING | _PRODUCTS | _POOLS | _SMOOTH, Tolerance.ANY),
    **dict.fromkeys(_DELICATE, Tolerance.LITTLE),
}


@dataclass
class Call:
    """A call of a torch function, during which autograd saves tensors."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        """The same for a function, a method, an operator and their in-place forms."""
        name: str = getattr(self.function, "__name__", "").partition(".")[0]
        return name.strip("_").removesuffix("_with_indices")

    @property
    def takes_any_values(self) -> bool:
        """Whether its backward is indifferent to the sign and range of what it saves."""
        return self.name in _LAYERS or self.name in _SCALING or self.name in _PRODUCTS

    def argument(self, position: int, keyword: str) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword)

    def tensors(self) -> list[Tensor]:
        return [a for a in (*self.args, *self.kwargs.values()) if isinstance(a, Tensor)]

    def was_given(self, tensor: Tensor) -> bool:
        return any(given is tensor for given in self.tensors())


def tolerance(tensor: Tensor, call: Call | None) -> Tolerance:
    """For a float tensor that is no weight. `call` is None in a custom autograd function."""
    if call is None:
        return Tolerance.ANY if tensor.requires_grad else Tolerance.NONE
    leaf = cast_leaf(tensor)
    if leaf is not None and call.was_given(leaf):
        # Autocast's copy of a weight that is not a Parameter.
        return Tolerance.NONE
    name = call.name
    if name in _LAYERS:
        # The input, even if it needs no gradient, and never a weight that was computed.
        data = call.argument(0, "input")
        is_data = (tensor.numel(), tensor.requires_grad) == (data.numel(), data.requires_grad)
        is_weight = _comes_from(tensor, call.argument(1, "weight"))
        return Tolerance.ANY if is_data and not is_weight else Tolerance.NONE
    # Statistics, masks, tables and targets need no gradient.
    if not tensor.requires_grad:
        return Tolerance.NONE
    if name in _SCALING and any(tensor.numel() < given.numel() for given in call.tensors()):
        return Tolerance.NONE
    if name == "pow":
        exponent = call.argument(1, "exponent")
        is_polynomial = isinstance(exponent, int | float) and exponent in (1, 2, 3)
        return Tolerance.ANY if is_polynomial else Tolerance.NONE
    return _TOLERANCES.get(name, Tolerance.NONE)


def _comes_from(tensor: Tensor, weight: Tensor) -> bool:
    if _torch_private.base(tensor) is _torch_private.base(weight):
        return True
    return weight.grad_fn is not None and cast_source(tensor) is weight.grad_fn


class CallWatch(TorchFunctionMode):
    """Knows the outermost torch function that is running, which hooks on saved tensors do not."""

    def __init__(self) -> None:
        self.call: Call | None = None
        self.was_compiled = False
        """Since `install`. The compiler would swallow an error, so its user has to raise one."""

    def install(self, undo: Undo) -> None:
        self.was_compiled = False
        undo.add(_private.leave_function_mode, self)
        self.__enter__()  # type: ignore[no-untyped-call]

    def tolerance(self, tensor: Tensor) -> Tolerance:
        """For a tensor that is being saved at this moment."""
        return tolerance(tensor, self.call)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            if torch.is_grad_enabled():
                self.was_compiled = True
            return func(*args, **kwargs)
        outer, self.call = self.call, Call(func, args, kwargs)
        try:
            return func(*args, **kwargs)
        finally:
            self.call = outer
