"""Where the values of one step are: with the program, held for the backward, or stored."""

from collections import deque
from collections.abc import Mapping

from torch import Tensor, UntypedStorage

from scrimp import _tape
from scrimp._planner import ABSENT, LOSSY, RAW, SWAPPED
from scrimp._torch_private import recording as _private
from scrimp.memory._planning.forms import Forms, Stored
from scrimp.memory._profile.trace import Rounding
from scrimp.memory._saved.packing import Packed, Tolerance
from scrimp.memory._swapper import Swapped


class ValueStore(_tape.Values):
    """Holds, stores, drops and counts the values of one step. Nothing else does any of these.

    Its base, in csrc/bindings/tape/values.h, knows which of them the program still has. `hold`
    keeps one beyond that, `convert` puts a held value in a smaller form, and `free` and `discard`
    undo the two. Other classes read its fields, and change them only through its methods.
    """

    def __init__(self, forms: Forms, roundings: Mapping[int, Rounding] | None = None) -> None:
        """`roundings` are those of a trace that is followed."""
        super().__init__()
        self._forms, self.roundings = forms, dict(roundings or {})
        self._stored: dict[int, tuple[int, Stored]] = {}
        self._leaving: deque[int] = deque()

    # What is held.

    def hand_back(self, index: int, tensor: Tensor, sequence: int) -> None:
        """The program gets a value again, in this tensor, from a backward inside the forward."""
        self.revive(index, tensor, sequence)
        self.drop(index)

    def is_ours_alone(self, index: int) -> bool:
        """Whether it is held, and freeing it would free its memory."""
        return index in self.held and _private.is_only_holder(self.held[index])

    def free(self, index: int) -> None:
        self.held.pop(index, None)

    def drop(self, index: int) -> None:
        """Lets go of it in every form."""
        self.free(index)
        self.discard(index)

    def evict(self, index: int, form: int) -> bool:
        """Converts or drops a value that `is_ours_alone`, and stops counting it at once."""
        buffer = self.find(self.held[index])
        if form != ABSENT and not self.convert(index, form):
            return False
        if buffer is None:
            self.live_bytes -= self.nbytes(index)  # It was a copy, made before a write.
        else:
            self.forget(buffer)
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
        leaving = sum(self.nbytes(index) for index in self._leaving)
        while leaving > window:
            leaving -= self.nbytes(index := self._leaving.popleft())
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
