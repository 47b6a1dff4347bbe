"""The storages that a forward reads and did not make: weights, buffers and inputs.

A replay has to find each as the forward did. A small one is copied as it is read, and so is one
that the forward itself changes. The rest are checked, by version counters and checksums.
"""

import weakref
from collections.abc import Callable
from functools import partial

from torch import Tensor, UntypedStorage

from scrimp import _torch_private
from scrimp._layout import element_span
from scrimp.memory._saved.checksum import Checksum, is_too_wide
from scrimp.memory._saved.guards import View
from scrimp.memory._saved.weights import is_weight

_LARGEST_ALWAYS_COPIED = 1 << 12
# An op that reads larger state after the forward has changed it is not replayed.
_LARGEST_COPIED_STATE = 1 << 20


def changed_input(op: str, which: str) -> RuntimeError:
    return RuntimeError(
        f"a tensor {which} has been modified by an inplace operation since the forward read it, "
        f"and memory.fit needs it to run {op} again. Change it after the backward, or change a "
        "clone of it. That goes for changes through .data and NumPy too"
    )


class External:
    """One storage, or a copy of one, and what shows whether it has changed."""

    __slots__ = ("_checksums", "_nbytes", "_owner", "_storage", "_version", "is_weight")

    def __init__(self, storage: UntypedStorage, tensor: Tensor | None) -> None:
        """`tensor` has the version counter. A copy needs none."""
        self._storage, self._nbytes = storage, storage.nbytes()
        self._checksums: dict[tuple[object, ...], Checksum] = {}
        self._owner: Tensor | weakref.ref[Tensor] | None = None
        self.is_weight = tensor is not None and is_weight(tensor)
        if tensor is not None and not tensor.is_inference():
            # A tensor with a history could come to lead back here, through the graph.
            owner = _torch_private.base(tensor)
            self._owner = owner if owner.is_leaf else weakref.ref(owner)
            self._version = _torch_private.version(owner)

    def note_read(self, tensor: Tensor, geometry: tuple[object, ...]) -> None:
        """Only what is read is summed, since a batch may be a slice of a whole data set."""
        if geometry not in self._checksums:
            span, size = range(self._nbytes), tensor.itemsize
            if tensor.nbytes != self._nbytes:
                elements = element_span(tensor)
                span = range(elements.start * size, elements.stop * size)
            is_sampled = self.is_weight or is_too_wide(span, tensor)
            self._checksums[geometry] = Checksum(self._storage, span, is_sampled=is_sampled)

    def keep_copy(self, copy: Callable[[UntypedStorage], UntypedStorage]) -> None:
        if self._checksums:
            self._storage, self._owner = copy(self._storage), None

    def tensor(self, view: View, op: str) -> Tensor:
        error = partial(_changed_view, op, view)
        owner = self._owner() if isinstance(self._owner, weakref.ref) else self._owner
        is_written = owner is not None and _torch_private.version(owner) != self._version
        if is_written or self._storage.nbytes() < self._nbytes:
            raise error()
        if (checksum := self._checksums.get(view[1:])) is not None:
            checksum.require_same(self._storage, error)
        return view.over(self._storage)


def _changed_view(op: str, view: View) -> RuntimeError:
    return changed_input(op, f"of shape {tuple(view[2])}")


class Externals:
    """Owns the externals of one tape. `before_write` comes before the `read` of the same op."""

    def __init__(self, copy: Callable[[UntypedStorage], UntypedStorage]) -> None:
        self._copy = copy
        self._all: list[External] = []
        self._indices: dict[int, int] = {}  # By the identities of the storages.
        self._written: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def read(
        self, storage: UntypedStorage, tensor: Tensor, geometry: tuple[object, ...]
    ) -> int | None:
        """The index to ask `tensor` for, or None if a replay cannot have this content again."""
        index = self._indices.get(id(storage))
        if index is None and self._written and storage in self._written:
            # The next forward will change it again, and may come before this one's backward.
            can_copy = storage.nbytes() <= _LARGEST_COPIED_STATE
            return self._add(self._copy(storage), None) if can_copy else None
        if index is None:
            index = self._indices[id(storage)] = self._add(storage, tensor)
        if storage.nbytes() <= _LARGEST_ALWAYS_COPIED and not self._all[index].is_weight:
            return self._add(self._copy(storage), None)
        self._all[index].note_read(tensor, geometry)
        return index

    def before_write(self, storage: UntypedStorage) -> None:
        self._written.add(storage)
        if (index := self._indices.pop(id(storage), None)) is not None:
            self._all[index].keep_copy(self._copy)

    def tensor(self, view: View, op: str) -> Tensor:
        """For a replay of that op. It raises if the content is no longer what the op read."""
        return self._all[~view[0]].tensor(view, op)

    def _add(self, storage: UntypedStorage, tensor: Tensor | None) -> int:
        self._all.append(External(storage, tensor))
        return len(self._all) - 1
