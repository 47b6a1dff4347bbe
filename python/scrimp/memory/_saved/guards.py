"""What autograd holds in place of a saved tensor.

With hooks on, autograd no longer checks that a saved tensor is unchanged, so each of these does.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from scrimp._layout import element_span, is_plain
from scrimp._torch_private import version
from scrimp._torch_private.recording import (
    is_efficient_zero,
    is_transform_wrapper,
    without_dispatch_modes,
)

_NOTHING = torch.empty(0)


class View(tuple[int, torch.dtype, Any, Any, Any]):
    """A tensor without its memory: an index, a dtype, a shape, strides and an offset.

    A tape names the storage by the index. That is a value's, or the complement of an `External`'s.
    """

    __slots__ = ()

    @staticmethod
    def of(tensor: Tensor) -> "View":
        return View((0, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()))

    def over(self, storage: UntypedStorage) -> Tensor:
        _, dtype, shape, strides, offset = self
        return _blank(dtype, storage.device).new().set_(storage, offset, shape, strides)


@functools.cache
def _blank(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)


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
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {tuple(self._saved_shape())} is at version "
                f"{version(self._alias)}; expected version {self._version} instead. "
                "Change a clone of it"
            )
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
            self._alias.data = _NOTHING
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
