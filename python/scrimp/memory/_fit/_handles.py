"""What autograd holds in place of a saved tensor."""

from typing import Protocol

import torch
from torch import Tensor, UntypedStorage

from scrimp._torch_private import recording as _private
from scrimp._torch_private import version
from scrimp.memory._fit._records import Buffer, View

_NOTHING = torch.empty(0)


class Kept:
    """Holds the tensor itself. With hooks on, autograd does not check for changes, so this does."""

    __slots__ = ("_alias", "_version")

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
        with _private.without_dispatch_modes():
            self._alias = tensor.detach()
            self._alias.data = _NOTHING
        self._version = version(tensor)


class Source(Protocol):
    def fetch(self, handle: "Handle") -> Tensor: ...


class Handle(Guard):
    """Stands for a view of whatever a buffer holds in the end, as a saved tensor does."""

    __slots__ = ("__weakref__", "_source", "buffer", "is_used", "ready", "stage", "view")

    def __init__(self, tensor: Tensor, buffer: Buffer, source: Source) -> None:
        Guard.__init__(self, tensor)
        self.buffer, self._source = buffer, source
        self.view = View((0, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()))
        self.ready: UntypedStorage | None = None
        self.stage, self.is_used = 0, False

    def unpack(self) -> Tensor:
        if self.is_changed():
            raise self._refusal(self.view[2])
        return self._source.fetch(self)


def unpack(saved: Kept) -> Tensor:
    return saved.unpack()
