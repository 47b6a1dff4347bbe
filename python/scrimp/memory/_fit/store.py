"""Where the values of one step are: with the program, held for the backward, or stored."""

import contextlib
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from scrimp import _torch_private
from scrimp._planner import ABSENT, LOSSY, RAW, SWAPPED
from scrimp._torch_private import recording as _private
from scrimp.memory._planning.forms import Forms, Stored
from scrimp.memory._profile.ops import has_storage
from scrimp.memory._profile.trace import Rounding, Value
from scrimp.memory._saved.packing import Packed, Tolerance
from scrimp.memory._swapper import Swapped

# The custom functions of these packages hand an input back unchanged, to get a backward hook.
_TRUSTED = "torch.nn.", "scrimp."


class Buffer(weakref.ref[UntypedStorage]):
    """A storage that the forward made. Its address may be reused, so it is known by identity.

    A kernel may write to it without going through the dispatcher, and a replay would leave that
    out. Such kernels fill blank tensors, or run inside a custom autograd function, so a buffer that
    is made in either place is watched until an op reads it. One that another library has been
    given is exposed: it may change at any time from then on.
    """

    __slots__ = (
        "_is_returned",
        "identity",
        "is_exposed",
        "is_saved",
        "is_watched",
        "sequence",
        "tensor",
        "value",
    )

    def track(self, tensor: Tensor, identity: int, value: int, sequence: int) -> None:
        self.identity, self.tensor = identity, weakref.ref(tensor)
        self.value, self.sequence = value, sequence
        self.is_saved = self.is_watched = self.is_exposed = self._is_returned = False

    def watch(self, tensor: Tensor) -> None:
        self.is_watched = True
        # Pinned memory cannot be marked, and so counts as touched.
        with contextlib.suppress(RuntimeError):
            _private.mark_untouched(tensor)

    def unwatch(self) -> None:
        """Some kernels cannot take a copy-on-write storage. Asking for its address ends that."""
        if self.is_watched and (storage := self()) is not None:
            storage.data_ptr()
        self.is_watched = False

    def expose(self) -> None:
        self.is_exposed = True

    def note_returned(self) -> None:
        """A custom function is returning it as it got it, and may have changed it unseen."""
        self._is_returned = True

    def was_bypassed(self, tensor: Tensor, storage: UntypedStorage) -> bool:
        """Whether it may have been written since the tape last saw it."""
        # A storage stops being resizable when NumPy gets hold of it.
        if not storage.resizable():
            self.is_exposed = True
        if self.is_watched or self.is_exposed:
            is_touched = self.is_exposed or not _private.is_untouched(tensor)
            self.unwatch()
            return is_touched
        is_returned, self._is_returned = self._is_returned, False
        # Asking a view for its node can make a new one, which autograd would not have done here.
        may_ask = torch.is_grad_enabled() or is_returned or _torch_private.base(tensor) is tensor
        node = tensor.grad_fn if may_ask else None
        if not isinstance(node, _private.CustomNode):
            return is_returned
        has_passed_through = is_returned or _private.sequence_number(node) >= self.sequence
        return has_passed_through and not type(node).__module__.startswith(_TRUSTED)


class ValueStore:
    """Holds, stores, drops and counts the values of one step. Nothing else does any of these.

    A value is made by `add` or `overwrite`, and lives in a buffer for as long as the program has
    it. `hold` keeps it beyond that, `convert` puts a held value in a smaller form, and `free` and
    `discard` undo the two. Other classes read its fields, and change them only through its methods.

    During the forward, `live_bytes + stored_bytes` is all that the step had allocated at the
    latest `sweep`.
    """

    def __init__(
        self, forms: Forms, ops: Sized, roundings: Mapping[int, Rounding] | None = None
    ) -> None:
        """The length of `ops` is the time. `roundings` are those of a trace that is followed."""
        self._forms, self._ops = forms, ops
        self.values: list[Value] = []
        self.released: dict[int, int] = {}
        """For the values that the program has let go of, the last op during which it had them."""
        self.roundings = dict(roundings or {})
        self.non_masks: set[int] = set()
        """The values that looked like masks, and could not be packed."""
        self.buffers: dict[int, Buffer] = {}
        """Those that are alive, by their storages' identities."""
        self.homes: dict[int, Buffer] = {}
        """Each value's latest buffer, which may have died or been written since."""
        self.held: dict[int, UntypedStorage] = {}
        self.live_bytes = self.stored_bytes = self.copied_state = 0
        self._stored: dict[int, tuple[int, Stored]] = {}
        self._leaving: deque[int] = deque()
        # A callback in Python would swallow a KeyboardInterrupt, and leave its buffer listed.
        self._dead: list[Any] = []

    # What the program has.

    def sweep(self) -> None:
        """Forgets the buffers that have died. Call it before reading `buffers` or the bytes."""
        while self._dead:
            self._forget(self._dead.pop())

    def buffer_of(self, tensor: Tensor) -> Buffer | None:
        if self._dead:
            self.sweep()
        return self.buffers.get(id(tensor.untyped_storage())) if has_storage(tensor) else None

    def add(self, value: Value, tensor: Tensor, storage: UntypedStorage, sequence: int) -> Buffer:
        self.values.append(value)
        return self._track(len(self.values) - 1, tensor, storage, sequence)

    def overwrite(self, value: Value, buffer: Buffer, sequence: int) -> None:
        """The new value takes over the buffer, and the old one is gone unless it was copied."""
        old = buffer.value
        self.released[old] = value.op - 1
        if self.held.get(old) is buffer():
            del self.held[old]
        self.live_bytes += value.nbytes - self.values[old].nbytes
        buffer.value, buffer.sequence = len(self.values), sequence
        self.homes[buffer.value] = buffer
        self.values.append(value)

    def mark_saved(self, buffer: Buffer) -> None:
        buffer.is_saved = True

    def hand_back(self, index: int, tensor: Tensor, sequence: int) -> None:
        """The program gets a value again, in this tensor, from a backward inside the forward."""
        self.sweep()
        self.released.pop(index, None)
        if id(storage := tensor.untyped_storage()) not in self.buffers:
            self.mark_saved(self._track(index, tensor, storage, sequence))
        self.drop(index)

    def survivors(self) -> Iterator[tuple[Buffer, UntypedStorage]]:
        """The buffers that some tensor of the program's still uses."""
        for buffer in list(self.buffers.values()):
            if (storage := buffer()) is not None and not _private.is_only_holder(storage):
                yield buffer, storage

    def is_ours_alone(self, index: int) -> bool:
        """Whether it is held, and freeing it would free its memory."""
        return index in self.held and _private.is_only_holder(self.held[index])

    def note_released(self, index: int, op: int) -> None:
        self.released.setdefault(index, op)

    def _track(self, index: int, tensor: Tensor, storage: UntypedStorage, sequence: int) -> Buffer:
        buffer = Buffer(storage, self._dead.append)
        buffer.track(tensor, identity := id(storage), index, sequence)
        self.buffers[identity] = self.homes[index] = buffer
        self.live_bytes += self.values[index].nbytes
        return buffer

    def _forget(self, buffer: Buffer) -> None:
        if self.buffers.get(buffer.identity) is buffer:
            del self.buffers[buffer.identity]
            self.live_bytes -= self.values[buffer.value].nbytes
            self.released.setdefault(buffer.value, len(self._ops) - 1)

    # What is held.

    def hold(self, index: int, storage: UntypedStorage | None = None) -> None:
        """Keeps the value alive, in that storage or else in its buffer."""
        storage = self.homes[index]() if storage is None else storage
        assert storage is not None
        self.held[index] = storage

    def hold_copy(self, index: int) -> None:
        """For a held value whose buffer is about to change."""
        self.held[index] = self.held[index].clone()
        self.live_bytes += self.values[index].nbytes

    def copy_state(self, storage: UntypedStorage) -> UntypedStorage:
        """Copies and counts a storage from outside the forward, which is about to change it."""
        self.copied_state += storage.nbytes()
        self.live_bytes += storage.nbytes()
        copy: UntypedStorage = storage.clone()
        return copy

    def free(self, index: int) -> None:
        self.held.pop(index, None)

    def drop(self, index: int) -> None:
        """Lets go of it in every form."""
        self.free(index)
        self.discard(index)

    def evict(self, index: int, form: int) -> bool:
        """Converts or drops a value that `is_ours_alone`, and stops counting it at once."""
        self.sweep()
        buffer = self.buffers.get(id(self.held[index]))
        if form != ABSENT and not self.convert(index, form):
            return False
        if buffer is None:
            self.live_bytes -= self.values[index].nbytes  # It was a copy, made before a write.
        else:
            self._forget(buffer)
        self.free(index)
        return True

    # What is stored.

    def form(self, index: int) -> int:
        """The form that it is in, or RAW if it is in two."""
        return RAW if index in self.held else self._stored.get(index, (ABSENT,))[0]

    def is_exact(self, index: int) -> bool:
        """Whether it is there in a form that a replay may read."""
        return self.form(index) not in (ABSENT, LOSSY)

    def stored_size(self, index: int) -> int:
        stored = self._stored[index][1]
        return stored.nbytes if isinstance(stored, Packed) else 0

    def sizes(self, index: int) -> dict[int, int]:
        value, can_pack = self.values[index], index not in self.non_masks
        return self._forms.sizes(value, self.roundings.get(index), can_pack=can_pack)

    def allow_rounding(self, index: int, tensor: Tensor, allowed: Tolerance) -> None:
        """A value can be rounded only as far as the most delicate of its users allows."""
        is_foreign = tensor.dtype != self.values[index].dtype
        if index not in self.roundings or is_foreign or allowed < self.roundings[index].tolerance:
            with _private.without_dispatch_modes():
                self.roundings[index] = self._forms.rounding(self.values[index], tensor, allowed)

    def forget_later_roundings(self) -> None:
        """For a step that has left its trace, whose values from here on are other ones."""
        self.roundings = {i: r for i, r in self.roundings.items() if i < len(self.values)}

    def convert(self, index: int, form: int) -> bool:
        """Stores a held value, and frees it. It stays if it turns out not to be a mask."""
        value, rounding = self.values[index], self.roundings.get(index)
        if (stored := self._forms.store(form, value, self.held[index], rounding)) is None:
            self.non_masks.add(index)
            return False
        self._stored[index] = form, stored
        self.stored_bytes += self.stored_size(index)
        if form == SWAPPED:
            self._leaving.append(index)
        self.free(index)
        return True

    def settle(self, window: int) -> None:
        """Waits until no more than `window` bytes are on their way out."""
        leaving = sum(self.values[index].nbytes for index in self._leaving)
        while leaving > window:
            leaving -= self.values[index := self._leaving.popleft()].nbytes
            if swapped := self._swapped(index):
                swapped.wait()

    def prefetch(self, index: int) -> None:
        if swapped := self._swapped(index):
            swapped.prefetch()

    def get(self, index: int) -> UntypedStorage:
        """The held storage, or else a new one from the stored form, which stays."""
        if index in self.held:
            return self.held[index]
        if isinstance(stored := self._stored[index][1], Packed):
            return stored.unpack().untyped_storage()
        flat = stored.get()
        start = int(flat.storage_offset())
        storage: UntypedStorage = flat.untyped_storage()[start : start + len(flat)]
        return storage

    def discard(self, index: int) -> None:
        if index in self._stored:
            self.stored_bytes -= self.stored_size(index)
            del self._stored[index]

    def _swapped(self, index: int) -> Swapped | None:
        _, stored = self._stored.get(index, (ABSENT, None))
        return stored if isinstance(stored, Swapped) else None
