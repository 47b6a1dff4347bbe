"""Notices writes that no version counter shows: through `.data`, NumPy or a raw pointer."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, UntypedStorage

from scrimp import _cuda, _tape, _torch_private
from scrimp._torch_private import recording as _private
from scrimp.memory._saved.guards import View

# A GPU's memory is summed by columns. A row has a prime number of words, so moved elements show.
_COLUMNS = 509
_ROW_BYTES = 8 * _COLUMNS
_SAMPLED_ROWS = 256


class Checksum:
    """Of a stretch of bytes in a storage, as they are now. It holds none of that memory."""

    __slots__ = ("_is_sampled", "_span", "_value")

    def __init__(self, storage: UntypedStorage, span: range, *, is_sampled: bool = False) -> None:
        """With `is_sampled` it reads about 1 MiB at most, from all along the stretch."""
        self._span, self._is_sampled = span, is_sampled
        self._value = self._of(storage)

    def require_same(self, storage: UntypedStorage, error: Callable[[], Exception]) -> None:
        """Raises if the bytes differ. On a GPU, a backward raises as it ends, so as not to wait."""
        now = self._of(storage)
        if isinstance(now, Tensor) and _torch_private.backward_number() >= 0:
            _private.after_this_backward(partial(_require_equal, self._value, now, error))
        else:
            _require_equal(self._value, now, error)

    def equals(self, other: "Checksum") -> bool:
        """Whether two stretches of host memory, aligned alike, hold the same bytes."""
        return self._value == other._value if isinstance(self._value, int) else False

    def _of(self, storage: UntypedStorage) -> Tensor | int:
        span, device = self._span, storage.device
        if not span or device.type == "meta":
            return 0
        if span.stop > storage.nbytes():
            return -1  # It has been cut short, which no sum would be equal to.
        if device.type == "cpu" and not _cuda.is_gpu(device):
            with _private.without_dispatch_modes():
                address = _private.storage_address(View(torch.uint8, (0,), (1,), 0).over(storage))
            return _tape.checksum(address + span.start, len(span), self._is_sampled)
        first = -(-span.start // 8)
        rows = max(0, span.stop - 8 * first) // _ROW_BYTES
        step = max(1, -(-rows // _SAMPLED_ROWS)) if self._is_sampled else 1
        body = (torch.int64, (-(-rows // step), _COLUMNS), (step * _COLUMNS, 1), first)
        head_stop = min(8 * first, span.stop)
        edges = range(span.start, head_stop), range(head_stop + rows * _ROW_BYTES, span.stop)
        with _private.without_dispatch_modes():
            sums = View(*body).over(storage).sum(0).view(torch.uint8)
            parts = (View(torch.uint8, (len(e),), (1,), e.start) for e in edges if e)
            return torch.cat([sums, *(part.over(storage) for part in parts)])


def _require_equal(old: Tensor | int, new: Tensor | int, error: Callable[[], Exception]) -> None:
    is_same = (
        torch.equal(old, new) if isinstance(old, Tensor) and isinstance(new, Tensor) else old == new
    )
    if not is_same:
        raise error()
