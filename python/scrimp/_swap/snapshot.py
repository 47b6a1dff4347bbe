"""Plain CPU copies of offloaded tensors, for checkpoints. None passes whole through the device."""

import io
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from scrimp import _torch_private
from scrimp._layout import element_span
from scrimp._pages import Churn, trim_heap
from scrimp._swap.cell import WINDOW_BYTES
from scrimp._swap.port import PINNED, SMALLEST_SWAPPED, Place, as_place, require_usable
from scrimp._swap.tensor import OffloadedTensor, is_offloaded

# Each mapping holds a descriptor, so many tensors share a file. It takes space only as it fills.
_FILE_BYTES = 1 << 30
_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class _ForgetfulFile(io.BufferedWriter):
    """Unmaps the snapshots' pages after each write. torch.save writes a storage at a time."""

    def write(self, data: Any) -> int:
        count = super().write(data)
        for mapping in list(_mappings) if count >= mmap.PAGESIZE else ():
            mapping.madvise(mmap.MADV_DONTNEED)
        return count


def forget_while_saving(mapping: mmap.mmap) -> None:
    """Has `save_to_file` treat a shared mapping of a file as it does the snapshots."""
    _mappings.add(mapping)


def save_to_file(value: Any, path: Path) -> None:
    """torch.save, which leaves no snapshot resident and no file half written."""
    unfinished = path.with_name(f".{path.name}.{os.getpid()}.unfinished")
    try:
        with _ForgetfulFile(io.FileIO(unfinished, "w")) as file:
            torch.save(value, file)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def with_plain_tensors(tree: Any) -> Any:
    """Nested containers with a copy for each offloaded tensor. Those that were tied still are.

    What was in a directory is copied to a file there and mapped, so it takes no memory until read.
    """
    by_place: dict[str, dict[object, OffloadedTensor]] = {}
    for leaf in _torch_private.tree_leaves(tree):
        if is_offloaded(leaf) and not isinstance(leaf, nn.Parameter):
            by_place.setdefault(leaf.cell.store.port.place, {})[_identity(leaf)] = leaf
    if not by_place:
        return tree
    trim_heap()
    copies: dict[object, Tensor] = {}
    for place, tensors in by_place.items():
        copies |= zip(tensors, _copy_all(list(tensors.values()), place), strict=True)
    return _torch_private.tree_map_only(
        OffloadedTensor, lambda tensor: copies.get(_identity(tensor), tensor), tree
    )


def _identity(tensor: OffloadedTensor) -> object:
    return tensor.cell, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def _copy_all(tensors: Sequence[OffloadedTensor], place: str) -> list[Tensor]:
    sizes = [len(tensor.byte_span(element_span(tensor))) for tensor in tensors]
    if place == PINNED:
        rooms = (torch.empty(size, dtype=torch.uint8, device="cpu") for size in sizes)
        return [_copy(t, room, lambda *_: None) for t, room in zip(tensors, rooms, strict=True)]
    file = _MappedFile(place, sum(map(_in_pages, sizes)))
    return [_copy(t, *file.room(size)) for t, size in zip(tensors, sizes, strict=True)]


def _in_pages(nbytes: int) -> int:
    return (nbytes // mmap.PAGESIZE + 1) * mmap.PAGESIZE


class _MappedFile:
    """A file with no name, which lasts as long as any tensor that has room in it."""

    def __init__(self, place: str, capacity: int) -> None:
        self._place, self.free = place, capacity
        self._file = tempfile.TemporaryFile(dir=place)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        with self._explaining(capacity):
            self._file.truncate(capacity)
        self._mapping = mmap.mmap(self._file.fileno(), capacity)
        forget_while_saving(self._mapping)

    def room(self, nbytes: int) -> tuple[Tensor, Callable[[int, int], None]]:
        """Bytes to fill, and what takes a stretch of them out of memory once it is filled."""
        mapping, length = self._mapping, _in_pages(nbytes)
        start, self.free = len(mapping) - self.free, self.free - length
        with self._explaining(start + length):
            # Without this, a full disk would end the process with SIGBUS.
            os.posix_fallocate(self._file.fileno(), start, length)

        def forget(offset: int, count: int) -> None:
            mapping.flush(start + offset, count)
            mapping.madvise(mmap.MADV_DONTNEED, start + offset, count)
            os.posix_fadvise(self._file.fileno(), start + offset, count, os.POSIX_FADV_DONTNEED)

        # A saver that works shard by shard drops each tensor that it has written.
        own = memoryview(mapping)[start : start + length]
        weakref.finalize(own, mapping.madvise, mmap.MADV_DONTNEED, start, length)
        return torch.frombuffer(own, dtype=torch.uint8, count=nbytes or 1)[:nbytes], forget

    @contextmanager
    def _explaining(self, nbytes: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"scrimp could not copy {nbytes} bytes for a state dict to {self._place}: "
                f"{error.strerror}. Free some space there",
            ) from None


class Keeper:
    """Takes the new tensors of a state dict to the CPU or, given a directory, to files there."""

    def __init__(self, directory: Place | None) -> None:
        self._place = PINNED if directory is None else as_place(directory, "directory")
        require_usable(self._place)
        self._file: _MappedFile | None = None
        self._churn = Churn()
        trim_heap()

    def __call__(self, tensor: Tensor) -> Tensor:
        self._churn.add(tensor.nbytes)
        if self._place == PINNED or tensor.nbytes < SMALLEST_SWAPPED:
            return tensor.cpu()
        if self._file is None or self._file.free < _in_pages(tensor.nbytes):
            self._file = _MappedFile(self._place, max(_in_pages(tensor.nbytes), _FILE_BYTES))
        room, forget = self._file.room(tensor.nbytes)
        strides = torch.empty_like(tensor, device="meta").stride()
        kept = room.view(tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor)
        forget(0, tensor.nbytes)
        return kept


def _copy(tensor: OffloadedTensor, room: Tensor, forget: Callable[[int, int], None]) -> Tensor:
    span = tensor.byte_span(element_span(tensor))
    for offset in range(0, len(span), WINDOW_BYTES):
        window = span[offset : offset + WINDOW_BYTES]
        room[offset : offset + len(window)].copy_(tensor.cell.read(window))
        forget(offset, len(window))
        tensor.cell.store.churn.add(len(window))
    return room.view(tensor.stored_dtype).as_strided(tensor.shape, tensor.stride()).to(tensor.dtype)
