"""What both linear layers ask of an input, and the dtype that they answer in."""

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from scrimp._ops import FLOAT_TYPES


def as_matrix(x: Tensor, weight: Tensor, in_features: int) -> tuple[Tensor, torch.dtype]:
    """`x` with one sample in each row, and the dtype that `torch.nn.Linear` would return."""
    if x.layout != torch.strided or x.is_nested:
        raise ValueError("the input is a sparse or nested tensor; pass a dense one")
    if x.dim() == 0 or x.shape[-1] != in_features:
        raise ValueError(
            f"the input has the shape {tuple(x.shape)}, but its last dimension must be the "
            f"layer's {in_features} input features"
        )
    if x.device != weight.device:
        raise ValueError(
            f"the input is on {x.device} and the layer on {weight.device}; move them to one device"
        )
    is_autocast = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    is_supported = x.dtype in FLOAT_TYPES and weight.dtype in FLOAT_TYPES
    if not is_supported or (x.dtype != weight.dtype and not is_autocast):
        raise ValueError(
            f"the input is {x.dtype} and the layer {weight.dtype}; convert both to the same one "
            "of float32, bfloat16 and float16"
        )
    dtype = torch.get_autocast_dtype(x.device.type) if is_autocast else x.dtype
    return x.reshape(-1, in_features), dtype


def operands(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """`odeint` may stand aliases in for them. Its mode sees a view, but no argument of `apply`."""
    if torch.compiler.is_compiling() or not has_torch_function((weight,)):
        return weight, bias
    return weight.view_as(weight), None if bias is None else bias.view_as(bias)
