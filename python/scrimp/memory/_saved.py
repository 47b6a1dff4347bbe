"""What all hooks on saved tensors need: autograd's check for changes, and one copy of a storage."""

import operator
from collections.abc import Callable

import torch
from torch import Tensor

from scrimp._layout import element_span, is_plain
from scrimp._torch_private import version
from scrimp._torch_private.recording import without_dispatch_modes

_NOTHING = torch.empty(0)


class Kept:
    """Holds the tensor itself. With hooks on, autograd does not check for changes, so this does."""

    __slots__ = ("__weakref__", "_alias", "_version")

    def __init__(self, tensor: Tensor) -> None:
        # An alias shares the version counter, and makes no cycle with the graph.
        self._alias = tensor if tensor.is_leaf else tensor.detach()
        self._version = version(tensor)

    def is_changed(self) -> bool:
        return version(self._alias) != self._version

    def unpack(self) -> Tensor:
        if self.is_changed():
            raise self._refusal(self._alias.shape)
        return self._alias

    def _refusal(self, shape: torch.Size) -> RuntimeError:
        return RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {tuple(shape)} is at version "
            f"{version(self._alias)}; expected version {self._version} instead. "
            "Change a clone of it"
        )


class Guard(Kept):
    """Notices changes to a tensor without holding its memory."""

    __slots__ = ()

    def __init__(self, tensor: Tensor) -> None:
        with without_dispatch_modes():
            self._alias = tensor.detach()
            self._alias.data = _NOTHING
        self._version = version(tensor)


class Restored(Guard):
    """Stands for a tensor that `restore` makes again."""

    __slots__ = ("_restore", "_shape")

    def __init__(self, tensor: Tensor, restore: Callable[[], Tensor]) -> None:
        super().__init__(tensor)
        self._restore, self._shape = restore, tensor.shape

    def unpack(self) -> Tensor:
        if self.is_changed():
            raise self._refusal(self._shape)
        return self._restore()


# With no Python frame of its own, since it runs for every saved tensor.
unpack: Callable[[Kept], Tensor] = operator.methodcaller("unpack")


class Copy:
    """Of a stretch of a storage, as it stood at one version. It serves every view inside that."""

    def __init__(self, tensor: Tensor, span: range) -> None:
        self._span, self._facts = span, (tensor.dtype, version(tensor))

    def covers(self, tensor: Tensor) -> bool:
        span = element_span(tensor)
        is_inside = self._span.start <= span.start and span.stop <= self._span.stop
        return is_inside and self._facts == (tensor.dtype, version(tensor))

    def stand_in(self, tensor: Tensor, fetch: Callable[[], Tensor]) -> Restored:
        """For a tensor that it covers. `fetch` returns one that starts where the stretch does."""
        shape, strides = tensor.shape, tensor.stride()
        offset = tensor.storage_offset() - self._span.start

        def restore() -> Tensor:
            stretch = fetch()
            return stretch.as_strided(shape, strides, stretch.storage_offset() + offset)

        return Restored(tensor, restore)


def is_storable(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.numel() > 0 and not (tensor.is_conj() or tensor.is_neg())
