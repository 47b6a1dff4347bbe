"""What the process has resident, and how much of that glibc would hand back."""

import ctypes
import os

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class _Statistics(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("_first", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("_middle", ctypes.c_size_t * 2),
        ("in_heap", ctypes.c_size_t),
        ("_last", ctypes.c_size_t * 2),
    )


_libc = ctypes.CDLL(None)
_trim = getattr(_libc, "malloc_trim", None)
_statistics = getattr(_libc, "mallinfo2", None)  # Since glibc 2.33.
if _trim is not None:
    _trim.argtypes = [ctypes.c_size_t]
if _statistics is not None:
    _statistics.restype = _Statistics

_STATUS = "/proc/self/statm"
CAN_TRIM = _trim is not None and os.path.exists(_STATUS)


def resident_bytes() -> int:
    descriptor = os.open(_STATUS, os.O_RDONLY)
    try:
        return int(os.read(descriptor, 128).split()[1]) * _PAGE_BYTES
    finally:
        os.close(descriptor)


class Heap:
    """Tells how much of the resident memory is in use, by what the latest trim left."""

    def __init__(self) -> None:
        self._outside: int | None = None  # What is resident beside malloc's allocations.
        self._base = 0

    def base(self, own: int, small: int) -> int:
        """The memory in use, as a step begins, that is not that of earlier steps.

        They leave `own` bytes at most. A growth of `small` more is taken for theirs too: it is
        mostly their traces, and the pages of code that had not run before.
        """
        used = self.used_bytes()
        used = self.trim() if used is None else min(used, resident_bytes())
        if not self._base or used < self._base:
            self._base = used
        elif used > self._base + own + small:
            self._base = used - own
        return self._base

    def trim(self) -> int:
        """Returns the bytes that are still resident."""
        assert _trim is not None
        _trim(0)
        resident = resident_bytes()
        self._outside = None if _statistics is None else resident - _allocated_bytes()
        return resident

    def used_bytes(self) -> int | None:
        """None if only a trim can tell."""
        return None if self._outside is None else self._outside + _allocated_bytes()


def _allocated_bytes() -> int:
    assert _statistics is not None
    statistics = _statistics()
    return int(statistics.mapped + statistics.in_heap)
