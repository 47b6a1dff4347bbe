"""Plain CPU copies of offloaded tensors, for checkpoints. None passes whole through the device."""

import io
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from scrimp import _torch_private
from scrimp._layout import element_span
from scrimp._pages import trim_heap
from scrimp._swap.cell import WINDOW_BYTES
from scrimp._swap.port import PINNED
from scrimp._swap.tensor import OffloadedTensor, is_offloaded

_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class _ForgetfulFile(io.BufferedWriter):
    """Unmaps the snapshots' pages after each write. torch.save writes a storage at a time."""

    def write(self, data: Any) -> int:
        count = super().write(data)
        for mapping in list(_mappings) if count >= mmap.PAGESIZE else ():
            mapping.madvise(mmap.MADV_DONTNEED)
        return count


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
    lengths = [(size // mmap.PAGESIZE + 1) * mmap.PAGESIZE for size in sizes]
    with tempfile.TemporaryFile(dir=place) as file:
        try:
            # Without this, a full disk would end the process with SIGBUS.
            os.posix_fallocate(file.fileno(), 0, sum(lengths))
        except OSError as error:
            raise OSError(
                error.errno,
                f"scrimp could not copy {sum(lengths)} bytes for a state dict to {place}: "
                f"{error.strerror}. Free some space there",
            ) from None
        mapping, start, copies = mmap.mmap(file.fileno(), sum(lengths)), 0, []
        _mappings.add(mapping)

        def forget(offset: int, count: int) -> None:
            mapping.flush(start + offset, count)
            mapping.madvise(mmap.MADV_DONTNEED, start + offset, count)
            os.posix_fadvise(file.fileno(), start + offset, count, os.POSIX_FADV_DONTNEED)

        for tensor, size, length in zip(tensors, sizes, lengths, strict=True):
            # A saver that works shard by shard drops each tensor that it has written.
            own = memoryview(mapping)[start : start + length]
            weakref.finalize(own, mapping.madvise, mmap.MADV_DONTNEED, start, length)
            room = torch.frombuffer(own, dtype=torch.uint8, count=size or 1)
            copies.append(_copy(tensor, room[:size], forget))
            start += length
        return copies


def _copy(tensor: OffloadedTensor, room: Tensor, forget: Callable[[int, int], None]) -> Tensor:
    span = tensor.byte_span(element_span(tensor))
    for offset in range(0, len(span), WINDOW_BYTES):
        window = span[offset : offset + WINDOW_BYTES]
        room[offset : offset + len(window)].copy_(tensor.cell.read(window))
        forget(offset, len(window))
        tensor.cell.store.churn.add(len(window))
    return room.view(tensor.stored_dtype).as_strided(tensor.shape, tensor.stride()).to(tensor.dtype)
