"""Cuts a tensor of any strides into pieces for the kernels, without copying all of it."""

from collections.abc import Iterator

from torch import Tensor

from scrimp._layout import element_span, memory_order, ordered

# The most elements that are copied at once, to or from a tensor with gaps.
_MOST_COPIED = 1 << 18


def pieces(tensor: Tensor) -> list[Tensor]:
    """Views that cover the tensor, and depend only on its shape and strides.

    There is one, flat and contiguous, unless the tensor has gaps. An expanded dimension is
    covered once.
    """
    if tensor.numel() == 0:
        return []
    if tensor.is_contiguous():
        return [tensor.view(-1)]
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    distinct = tensor.as_strided([size if stride else 1 for size, stride in dims], tensor.stride())
    span = len(element_span(tensor))
    if span <= distinct.numel():
        return [tensor.as_strided((span,), (1,))]
    return list(_split(ordered(distinct, memory_order(distinct))))


def _split(view: Tensor) -> Iterator[Tensor]:
    row = view.numel() // len(view)
    if row <= _MOST_COPIED:
        yield from view.split(_MOST_COPIED // row)
    else:
        for part in view:
            yield from _split(part)
