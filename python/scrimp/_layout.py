"""Kernels see a tensor as one run of elements. These views put its dimensions in that order."""

import torch
from torch import Tensor

from scrimp._ops import FLOAT_TYPES

Order = tuple[int, ...]
"""Dimensions from slowest to fastest in memory. Empty stands for the usual order."""


def memory_order(tensor: Tensor) -> Order:
    if tensor.is_contiguous():
        return ()
    strides = tensor.stride()
    order = sorted(range(tensor.dim()), key=lambda dim: -strides[dim])
    return () if order == sorted(order) else tuple(order)


def ordered(tensor: Tensor, order: Order) -> Tensor:
    """A real view with its dimensions in `order`. A complex number becomes a last pair."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.permute(*order, *range(len(order), tensor.dim())) if order else tensor


def is_plain(tensor: Tensor) -> bool:
    """Whether its values are just bytes in its device's memory."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and tensor.device.type in ("cpu", "cuda")
        and not (tensor.is_nested or tensor.is_quantized)
    )


def element_span(tensor: Tensor) -> range:
    """Where in its storage it lies, from its first element to its last."""
    start = int(tensor.storage_offset())
    if tensor.numel() == 0:
        return range(start, start)
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return range(start, start + 1 + sum((size - 1) * stride for size, stride in steps))


def gapless_span(tensor: Tensor) -> range | None:
    """Its span, unless that has gaps, which make it better to gather the elements."""
    span = element_span(tensor)
    return span if len(span) <= tensor.numel() or 0 in tensor.stride() else None


def flattened(tensor: Tensor, span: range | None) -> Tensor:
    """That stretch of its storage or, with none, its elements gathered."""
    if span is None:
        return tensor.detach().contiguous().view(-1)
    return tensor.detach().as_strided((len(span),), (1,), span.start)


def spread(flat: Tensor, shape: torch.Size, strides: tuple[int, ...]) -> Tensor:
    """Puts gathered elements back at their strides."""
    return flat.new_empty_strided(shape, strides).copy_(flat.view(shape))


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill their span, with no gap and no repeat."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def unflatten_like(flat: Tensor, like: Tensor, order: Order) -> Tensor:
    """The real tensor of `like`'s shape whose ordered view is `flat`."""
    inverse = tuple(order.index(dim) for dim in range(len(order)))
    return ordered(flat.view(ordered(like, order).shape), inverse)


class Staging:
    """Contiguous stand-ins for the views that a kernel cannot write directly."""

    def __init__(self) -> None:
        self._copies: list[tuple[Tensor, Tensor]] = []

    def writable(self, view: Tensor) -> Tensor:
        view = view.detach()
        if view.is_contiguous():
            return view
        strides = zip(view.shape, view.stride(), strict=True)
        if any(size > 1 and stride == 0 for size, stride in strides):
            raise ValueError(
                f"cannot write to an expanded tensor (shape {tuple(view.shape)}, strides "
                f"{view.stride()}); pass a clone of it"
            )
        self._copies.append((view, view.contiguous()))
        return self._copies[-1][1]

    def addressable(self, view: Tensor) -> Tensor:
        """For a collective, which needs plain memory even of a tensor that is offloaded."""
        view = self.writable(view)
        if type(view) is not Tensor:
            self._copies.insert(0, (view, view.clone()))
            return self._copies[0][1]
        return view

    def write_back(self) -> None:
        for view, copy in self._copies:
            view.copy_(copy)
        self._copies.clear()


def require_supported(tensor: Tensor, name: str, *, allow_complex: bool = False) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a tensor")
    if tensor.dtype not in FLOAT_TYPES and not (allow_complex and tensor.dtype == torch.complex64):
        raise TypeError(
            f"{name} has dtype {tensor.dtype}; convert it to float32, bfloat16 or float16"
        )
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} has layout {tensor.layout}; call to_dense() on it")
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} is on {tensor.device}; move it to a CPU or a CUDA device")
