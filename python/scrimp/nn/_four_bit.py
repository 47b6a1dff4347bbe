"""A linear layer whose three products have 4-bit operands, and which saves its input in 4 bits."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from scrimp import _layer_ops
from scrimp._pages import hold_down
from scrimp.nn._inputs import as_matrix, operands

# Smaller tensors leave gaps that are not worth a look at the process's size.
_SMALLEST_TRIMMED = 1 << 20


def _release_gaps(x: Tensor) -> None:
    """glibc keeps the gaps that freed activations leave, which would undo the saving on a CPU."""
    if not torch.compiler.is_compiling() and x.is_cpu and x.nbytes >= _SMALLEST_TRIMMED:
        hold_down()


class _Product(torch.autograd.Function):
    """Gradients pass straight through the roundings of the forward."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, relu: bool
    ) -> Tensor:
        ctx.shape, ctx.relu = x.shape, relu
        _release_gaps(x)
        # A frozen weight has no gradient, so only a ReLU would need the input again.
        packed = _layer_ops.new_nibbles(x) if relu or ctx.needs_input_grad[1] else None
        rounded = _layer_ops.round_int4((x.relu() if relu else x).contiguous(), dtype, packed)
        # The weight is alive anyway, so rounding it again costs less memory than any copy.
        ctx.save_for_backward(packed, weight)
        matrix = _layer_ops.round_int4(weight.contiguous(), dtype)
        return nn.functional.linear(rounded, matrix, None if bias is None else bias.to(dtype))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (packed, weight), dtype = ctx.saved_tensors, gradient.dtype
        _release_gaps(gradient)
        for_input, for_weight = _layer_ops.round_fp4(gradient.contiguous())
        of_input = of_weight = of_bias = is_off = None
        if packed is not None:
            x = _layer_ops.unpack_int4(packed, ctx.shape, dtype)
            of_weight = for_weight.T @ x if ctx.needs_input_grad[1] else None
            is_off = x == 0 if ctx.relu else None
            del x, for_weight  # The input's gradient can then take their memory.
        if ctx.needs_input_grad[0]:
            of_input = for_input @ _layer_ops.round_int4(weight.contiguous(), dtype)
            if is_off is not None:
                of_input.masked_fill_(is_off, 0)
        if ctx.needs_input_grad[2]:
            of_bias = gradient.sum(0)
        return of_input, of_weight, of_bias, None, None


class Linear4bit(nn.Linear):
    """`torch.nn.Linear` with 4-bit weights, activations and gradients in its products.

    Each row of the input and of the weight is rounded to 16 levels that span it, and the input is
    saved for the backward in that form. The output's gradient is rounded to powers of four, on two
    grids whose errors partly cancel, following the idea of Sun et al. (2020).

    It saves the memory of activations, and costs time: the products are still torch's, in floats.
    The parameters stay precise and train as usual, and checkpoints are those of `torch.nn.Linear`.
    bitsandbytes' class of this name does the opposite: it stores frozen weights in 4 bits.

    Args:
        in_features: the length of an input. `out_features`, `bias`, `device` and `dtype` are
            `torch.nn.Linear`'s too.
        relu: applies a ReLU to the input first. Use it in place of a ReLU before the layer, which
            would save the same activations in full. What rounds to zero then gets no gradient.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        relu: bool = False,
    ) -> None:
        if min(in_features, out_features) < 1:
            raise ValueError(
                f"got {in_features} input and {out_features} output features; give at least 1"
            )
        super().__init__(in_features, out_features, bias, device, dtype)
        self.relu = relu

    def forward(self, input: Tensor) -> Tensor:
        """Takes any leading dimensions. No sample's result depends on the others."""
        x, dtype = as_matrix(input, self.weight, self.in_features)
        output: Tensor = _Product.apply(x, *operands(self.weight, self.bias), dtype, self.relu)  # type: ignore[no-untyped-call]
        return output.view(*input.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        """The arguments, for printing."""
        return f"{super().extra_repr()}, relu={self.relu}"
