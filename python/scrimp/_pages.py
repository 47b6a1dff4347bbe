"""Hands resident pages that nothing needs back to Linux. No value and no setting changes."""

import ctypes
import mmap
import os

import torch
from torch import Tensor

from scrimp._layout import element_span, is_plain

# Below this a tensor has too few pages to be worth a system call.
_SMALLEST_RELEASED = 1 << 16
_CHURN_BETWEEN_TRIMS = 16 << 20
# The top bits of an entry of /proc/self/pagemap are: present, swapped, and shared or of a file.
_FLAGS_SHIFT, _PRIVATE_PAGE = 61, (0b100, 0b010)

_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def trim_heap() -> None:
    """glibc keeps the memory of freed tensors. Other allocators follow their own rules."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(ctypes.c_size_t(0))


class Churn:
    """Trims the heap now and then, for a loop that allocates and frees one tensor after another.

    glibc seldom fits an aligned block into the gap that one of its size has left, so without this
    the loop's memory grows with its length.
    """

    def __init__(self) -> None:
        self._nbytes = 0

    def add(self, nbytes: int) -> None:
        self._nbytes += nbytes
        if self._nbytes >= _CHURN_BETWEEN_TRIMS:
            self._nbytes = 0
            trim_heap()


def release_mapped(tensor: Tensor) -> None:
    """If it is mapped from a file and unchanged, unmaps its pages until they are next read.

    A checkpoint that is copied from its mapping would otherwise end up resident as a whole.
    """
    if pages := _mapped_pages(tensor):
        _libc.madvise(pages.start * mmap.PAGESIZE, len(pages) * mmap.PAGESIZE, mmap.MADV_DONTNEED)


def may_be_mapped(tensor: Tensor) -> bool:
    """torch can resize any memory that it has allocated itself."""
    return is_plain(tensor) and tensor.is_cpu and not tensor.untyped_storage().resizable()


def _mapped_pages(tensor: Tensor) -> range | None:
    """The pages that lie wholly inside it, if the process has its own copy of none of them."""
    if not may_be_mapped(tensor):
        return None
    start, nbytes = tensor.data_ptr(), len(element_span(tensor)) * tensor.itemsize
    if nbytes < _SMALLEST_RELEASED:
        return None
    pages = range(-(-start // mmap.PAGESIZE), (start + nbytes) // mmap.PAGESIZE)
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            table = bytearray(os.pread(pagemap.fileno(), 8 * len(pages), 8 * pages.start))
    except OSError:
        return None  # Some sandboxes have no such file.
    if len(table) != 8 * len(pages):
        return None
    flags = torch.frombuffer(table, dtype=torch.int64) >> _FLAGS_SHIFT & 0b111
    return None if any((flags == kind).any() for kind in _PRIVATE_PAGE) else pages
