"""Where the arrays of local steps lie: beside the weights, in host memory, or in mapped files."""

import contextlib
import itertools
import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from scrimp._swap.port import PINNED, Place, as_place, require_usable, saves_memory
from scrimp._swap.snapshot import forget_while_saving

_ALIGNMENT = 64


class Store:
    """The arrays are needed once a round, so offloaded ones are worked on by the CPU's kernels."""

    def __init__(self, offload: Place | None, device: torch.device) -> None:
        place = None if offload is None else as_place(offload, "offload")
        if place is not None:
            require_usable(place)
            saves_memory(place, device)
        self.device = device if place is None else torch.device("cpu")
        self.directory = None if place == PINNED else place
        self._mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()

    def zeros(self, kinds: Sequence[tuple[int, torch.dtype]]) -> list[Tensor]:
        """A flat array of each length and dtype. In a directory they share a file with no name."""
        rooms = [-(-n * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT for n, dtype in kinds]
        if self.directory is None or not any(rooms):
            return [torch.zeros(n, dtype=dtype, device=self.device) for n, dtype in kinds]
        with tempfile.TemporaryFile(dir=self.directory) as file:
            # A full disk raises OSError now. Later it would kill the process.
            os.posix_fallocate(file.fileno(), 0, sum(rooms))
            self._mappings.add(mapping := mmap.mmap(file.fileno(), sum(rooms)))
        # Each round maps every page again. A kernel without huge pages refuses this advice.
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        forget_while_saving(mapping)
        starts = itertools.accumulate(rooms, initial=0)
        return [
            torch.frombuffer(mapping, dtype=dtype, count=n, offset=start)
            if n
            else torch.zeros(0, dtype=dtype, device=self.device)
            for (n, dtype), start in zip(kinds, starts, strict=False)
        ]

    def release(self) -> None:
        """Takes the files' pages out of the process, until they are next used."""
        for mapping in list(self._mappings):
            mapping.madvise(mmap.MADV_DONTNEED)
