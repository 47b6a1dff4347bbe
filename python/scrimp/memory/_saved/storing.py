"""Hooks that replace each saved activation by a copy that is smaller, or elsewhere.

The copy is made once the program has let go of the storage. Until then it would free nothing, and
the storage may still be written with no sign in its version counter: an op such as RReLU fills a
tensor after autograd has saved it, and so can `.data` and NumPy. What the program still holds when
the forward ends is copied then, and the backward takes it from the program if it is still there.
"""

import itertools
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from scrimp._pages import hold_down
from scrimp._torch_private import recording as _private
from scrimp.memory._saved.guards import Guard, Kept, Restored, View, is_storable
from scrimp.memory._saved.hooks import SavedTensorHooks, exclusive_hooks
from scrimp.memory._saved.transforms import TransformWatch
from scrimp.memory._saved.undo import Undo
from scrimp.memory._saved.weights import WeightWatch, follow_modules

_POLLED_AT_ONCE = 16
_LEAST_WORTH_A_LOOK = 1 << 16


class Method(NamedTuple):
    """How to store one saved tensor."""

    store: Callable[[Tensor, list[Any]], Callable[[], Tensor] | None]
    """Gives a function that restores it, or None to keep it. The list has its storage's copies."""
    is_exact: bool


class _Stored(Guard):
    """Holds a saved tensor's storage until `store`, and from then on only a copy."""

    __slots__ = (
        "_alive",
        "_flush",
        "_is_on_cpu",
        "_method",
        "_nbytes",
        "_restore",
        "_view",
        "storage",
    )

    def __init__(self, tensor: Tensor, method: Method, flush: Callable[[], None]) -> None:
        super().__init__(tensor)
        self._view, self._method, self._flush = View.of(tensor), method, flush
        self.storage: UntypedStorage | None = tensor.untyped_storage()
        self._is_on_cpu = tensor.is_cpu
        self._alive = weakref.ref(tensor.untyped_storage())

    def store(self, copies: list[Any]) -> bool:
        """False if the storage has to stay."""
        # Memory that another library shares cannot be resized. That library may write to it later.
        if self.storage is None or self.is_changed() or not self.storage.resizable():
            return self.is_changed()
        if (restore := self._method.store(self._view.over(self.storage), copies)) is None:
            return False
        self._restore, self._nbytes, self.storage = restore, self.storage.nbytes(), None
        self._hold_down(0)
        return True

    def _hold_down(self, coming: int) -> None:
        """Otherwise glibc would keep much of what storing has freed."""
        if self._is_on_cpu and self._nbytes >= _LEAST_WORTH_A_LOOK:
            hold_down(coming)

    def _tensor(self) -> Tensor:
        self._flush()
        if self.storage is not None:
            return self._view.over(self.storage)
        storage = self._alive()
        if storage is None or storage.nbytes() < self._nbytes:
            self._hold_down(self._nbytes)
            return self._restore()
        current = self._view.over(storage)
        if self._method.is_exact:
            self._restore()  # A swapped copy is on its way, and the next ones wait behind it.
            return current
        # It is rounded again, so that a gradient does not depend on what the program holds.
        restore = self._method.store(current, [])
        return current if restore is None else restore()


class StoringHooks(SavedTensorHooks):
    """Owns the saved tensors that have yet to be stored. A subclass says how, in `choose`."""

    def __init__(self, name: str | None) -> None:
        """Hooks with a name refuse to hide others of ours."""
        super().__init__()
        self._name, self._weights = name, WeightWatch()
        # By the identity of their storage. The graph owns them.
        self._pending: OrderedDict[int, list[weakref.ref[_Stored]]] = OrderedDict()

    def choose(self, tensor: Tensor) -> Method | Kept:
        """Called as autograd saves a dense tensor that is no weight."""
        raise NotImplementedError

    def prepare(self, undo: Undo, transforms: TransformWatch) -> None:
        if self._name is not None:
            exclusive_hooks(undo, self._name)
        self._weights.watch(undo)
        follow_modules(undo, transforms.consider_module, lambda _: self._store_released())

    def pack(self, tensor: Tensor) -> Kept:
        self._store_released()
        if not is_storable(tensor) or self._weights.holds(tensor):
            return Kept(tensor)
        if (recast := self._weights.recaster(tensor)) is not None:
            return Restored(tensor, recast)
        if isinstance(method := self.choose(tensor), Kept):
            return method
        saved = _Stored(tensor, method, self.flush)
        self._pending.setdefault(id(saved.storage), []).append(weakref.ref(saved))
        return saved

    def flush(self) -> None:
        """Stores everything. The forward is over once the block ends, or a backward starts."""
        for key in list(self._pending):
            self._store(key)

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        if exception[0] is None:
            self.flush()

    def _store_released(self) -> None:
        """Looks at the newest few, and at the others in turn, to bound its time."""
        newest = list(itertools.islice(reversed(self._pending), _POLLED_AT_ONCE))
        oldest = list(itertools.islice(self._pending, min(2, len(self._pending) - len(newest))))
        for key in (*oldest, *reversed(newest)):
            storages = [saved.storage for saved in self._waiting(key) if saved.storage is not None]
            if not storages or _private.is_only_holder(storages[0]):
                self._store(key)
            else:
                self._pending.move_to_end(key)

    def _waiting(self, key: int) -> list[_Stored]:
        return [saved for each in self._pending.get(key, ()) if (saved := each()) is not None]

    def _store(self, key: int) -> None:
        waiting, copies = self._waiting(key), list[Any]()
        self._pending.pop(key, None)
        with _private.without_dispatch_modes():
            for saved in waiting:
                if not saved.store(copies):
                    break  # While the graph holds the storage itself, a copy would free nothing.
