"""What autograd holds in place of a tensor that the tape can make again."""

from typing import Protocol

from torch import Tensor, UntypedStorage

from scrimp.memory._fit._records import Buffer, View
from scrimp.memory._saved import Guard


class Source(Protocol):
    def fetch(self, handle: "Handle") -> Tensor: ...


class Handle(Guard):
    """Stands for a view of whatever a buffer holds in the end, as a saved tensor does."""

    __slots__ = ("_source", "buffer", "is_used", "ready", "stage", "view")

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
