"""What autograd holds in place of a saved tensor.

With hooks on, autograd no longer checks that a saved tensor is unchanged, so each of these does.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from scrimp._layout import element_span, is_plain
from scrimp._torch_private import version
from scrimp._torch_private.recording import (
    is_efficient_zero,
    is_transform_wrapper,
    without_dispatch_modes,
)

NOTHING = torch.empty(0)


class View(NamedTuple):
    """A tensor without its memory."""

    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> "View":
        return View(tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def over(self, storage: UntypedStorage) -> Tensor:
        tensor: Any = blank(self.dtype, storage.device)
        view: Tensor = tensor.set_(storage, self.offset, self.shape, self.strides)
        return view


def blank(dtype: torch.dtype, device: torch.device) -> Tensor:
    """A new tensor with no elements. This is quicker than `torch.empty`."""
    return _prototype(dtype, device).new()


@functools.cache
def _prototype(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)


def changed_saved(shape: Sequence[int], now: int, expected: int) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a tensor of shape {tuple(shape)} is at version {now}; expected version "
        f"{expected} instead. Change a clone of it"
    )


class Kept:
    """Holds the tensor itself."""

    __slots__ = ("__weakref__", "_alias", "_version")

    def __init__(self, tensor: Tensor) -> None:
        # An alias shares the version counter, and makes no cycle with the graph.
        self._alias = tensor if tensor.is_leaf else tensor.detach()
        self._version = version(tensor)

    def is_changed(self) -> bool:
        return version(self._alias) != self._version

    def unpack(self) -> Tensor:
        if self.is_changed():
            raise changed_saved(self._saved_shape(), version(self._alias), self._version)
        return self._tensor()

    def _tensor(self) -> Tensor:
        return self._alias

    def _saved_shape(self) -> torch.Size:
        return self._alias.shape


class Guard(Kept):
    """Notices changes to a tensor without holding its memory."""

    __slots__ = ("_shape",)

    def __init__(self, tensor: Tensor) -> None:
        with without_dispatch_modes():
            self._alias = tensor.detach()
            self._alias.data = NOTHING
        self._version, self._shape = version(tensor), tensor.shape

    def _saved_shape(self) -> torch.Size:
        return self._shape


class Restored(Guard):
    """Stands for a tensor that `restore` makes again."""

    __slots__ = ("_restore",)

    def __init__(self, tensor: Tensor, restore: Callable[[], Tensor]) -> None:
        super().__init__(tensor)
        self._restore = restore

    def _tensor(self) -> Tensor:
        return self._restore()


class Copy:
    """A copy of a stretch of a storage. It serves every view inside that stretch."""

    def __init__(self, tensor: Tensor, span: range) -> None:
        self._span, self._dtype = span, tensor.dtype

    def covers(self, tensor: Tensor) -> bool:
        span = element_span(tensor)
        is_inside = self._span.start <= span.start and span.stop <= self._span.stop
        return is_inside and self._dtype == tensor.dtype

    def restorer(self, tensor: Tensor, fetch: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """For a tensor that it covers. `fetch` returns one that starts where the stretch does."""
        shape, strides, dtype = tensor.shape, tensor.stride(), tensor.dtype
        offset = tensor.storage_offset() - self._span.start

        def restore() -> Tensor:
            stretch = fetch().view(dtype)
            return stretch.as_strided(shape, strides, stretch.storage_offset() + offset)

        return restore


def is_storable(tensor: Tensor) -> bool:
    """Whether its elements lie in memory just as they are."""
    if not is_plain(tensor) or is_transform_wrapper(tensor) or is_efficient_zero(tensor):
        return False
    return tensor.numel() > 0 and not (tensor.is_conj() or tensor.is_neg())
