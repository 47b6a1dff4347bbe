"""torch's checkpoint, with its inputs swapped out and a rerun that changes no state."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch.utils.checkpoint
from torch import Tensor, nn

from scrimp import _cuda, _torch_private
from scrimp._layout import element_span, flattened, is_dense
from scrimp._swap.port import Place, as_place
from scrimp._torch_private import recording as _private
from scrimp._torch_private import settings
from scrimp.memory._saved.checksum import Checksum
from scrimp.memory._saved.guards import Guard, is_storable
from scrimp.memory._saved.offload import Offloading
from scrimp.memory._saved.transforms import TransformWatch
from scrimp.memory._saved.undo import Undo
from scrimp.memory._saved.weights import follow_modules
from scrimp.memory._swapper import DEFAULT_IN_FLIGHT

Result = TypeVar("Result")

# A copy of state that is no larger than this is kept without asking whether the state has changed.
_SMALL_BYTES = 1 << 16
_ALIGNED_ELEMENTS = 64
# The wrappers in these packages keep their own books, in the backward too.
_WRAPPERS = "torch.distributed.", "torch.nn.parallel."


def _copy(value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return value.clone_state()
    # Kernels round by their operands' strides and alignment, so the copy has the same.
    span = element_span(value)
    start = span.start - span.start % _ALIGNED_ELEMENTS
    with _private.without_dispatch_modes():
        flat = flattened(value, range(start, span.stop)).clone()
        return flat.as_strided(value.shape, value.stride(), span.start - start)


def _is_state(value: object) -> bool:
    if isinstance(value, Tensor):
        is_there = is_storable(value) and value.untyped_storage().nbytes() > 0
        return is_there and not (value.requires_grad or value.is_inference())
    return isinstance(value, torch.Generator)


def _is_small(value: object) -> bool:
    return (
        not isinstance(value, Tensor) or len(element_span(value)) * value.itemsize <= _SMALL_BYTES
    )


class _Snapshot:
    """The state that a function starts from, so that it can run again on a copy of that.

    That is its modules' buffers, tensor attributes, generators and training flags, and its small
    arguments. `add` is called before the function uses a module, and `trim` once it has returned.
    """

    def __init__(self, arguments: Sequence[Any]) -> None:
        self._modules: set[int] = set()
        self._entries: list[tuple[dict[str, Any], str, Any]] = []
        # By identity, since modules may share a buffer: the original, its version and its copy.
        self._copies: dict[int, tuple[Any, int, Any]] = {}
        self._arguments = {
            position: self._note(value)
            for position, value in enumerate(arguments)
            if _is_state(value) and _is_small(value)
        }

    def add(self, root: nn.Module) -> None:
        for module in root.modules() if id(root) not in self._modules else ():
            if id(module) in self._modules or type(module).__module__.startswith(_WRAPPERS):
                continue
            self._modules.add(id(module))
            self._entries.append((vars(module), "training", module.training))
            for table in (vars(module), _private.buffers_of(module)):
                state = {name: value for name, value in table.items() if _is_state(value)}
                self._entries += [(table, name, self._note(value)) for name, value in state.items()]

    def _note(self, value: Any) -> Any:
        if id(value) not in self._copies:
            version = _torch_private.version(value) if isinstance(value, Tensor) else 0
            self._copies[id(value)] = value, version, _copy(value)
        return value

    def trim(self) -> None:
        """Frees the copies of large tensors that have not changed."""
        for key, (value, version, copy) in self._copies.items():
            if _is_small(value):
                continue
            with _private.without_dispatch_modes():
                # Comparing would wait for a GPU.
                is_equal = _cuda.is_gpu(value.device) or torch.equal(value, copy)
            if is_equal and _torch_private.version(value) == version:
                self._copies[key] = value, version, value

    def swap_in(self, undo: Undo, arguments: Sequence[Any]) -> list[Any]:
        """Gives the modules fresh copies until `undo` runs, and returns the arguments to use."""
        fresh = {key: _copy(copy) for key, (_, _, copy) in self._copies.items()}
        for table, name, value in self._entries:
            if name in table:
                undo.add(table.__setitem__, name, table[name])
                table[name] = fresh.get(id(value), value)
        noted = self._arguments
        return [fresh[id(noted[i])] if i in noted else value for i, value in enumerate(arguments)]


class _Output:
    """What is remembered of one result of the forward. It holds none of its memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._guard, self._storage = Guard(tensor), weakref.ref(tensor.untyped_storage())
        self._nbytes, self._checksum = tensor.nbytes, None
        # Many of a GPU's kernels add in another order each time, which is no fault.
        if not _cuda.is_gpu(tensor.device) or torch.are_deterministic_algorithms_enabled():
            self._checksum = Checksum(_contents(tensor), range(tensor.nbytes))

    def match(self, again: Tensor) -> None:
        """Raises unless the rerun's result is the same, and gives it any later unseen write."""
        if again.nbytes != self._nbytes:
            raise _other_results()
        if self._checksum is not None:
            self._checksum.require_same(_contents(again), _other_results)
        old, new = self._storage(), again.untyped_storage()
        # The function's last op may have saved it, and a plain backward would read what it is now.
        is_owned = again.grad_fn is not None and _torch_private.base(again).grad_fn is not None
        if old is None or old is new or old.nbytes() != new.nbytes():
            return
        if is_owned and not self._guard.is_changed():
            with _private.without_dispatch_modes():
                new.copy_(old)


class _Region:
    """One call of `checkpoint`. torch calls it once in the forward, and again in each backward."""

    def __init__(self, fn: Callable[..., Any], structure: Any, begun: Callable[[], None]) -> None:
        self._fn, self._structure, self._begun = fn, structure, begun
        self._settings = settings.current(settings.EVERYTHING)
        self._snapshot: _Snapshot | None = None
        self._outputs: list[_Output] = []

    def __call__(self, *values: Any) -> Any:
        undo = Undo()
        try:
            try:
                if self._snapshot is None:
                    return self._run_first(undo, values)
                return self._rerun(undo, self._snapshot, values)
            finally:
                undo.run()
        finally:
            undo.run()  # The first call may have been interrupted as it began.

    def _call(self, values: Sequence[Any]) -> Any:
        positional, named = _torch_private.tree_unflatten(list(values), self._structure)
        return self._fn(*positional, **named)

    def _run_first(self, undo: Undo, values: Sequence[Any]) -> Any:
        self._begun()
        self._snapshot = snapshot = _Snapshot(values)
        # A module's method may be called directly, which no hook sees.
        for given in (getattr(self._fn, "__self__", None), *values):
            if isinstance(given, nn.Module):
                snapshot.add(given)
        follow_modules(undo, snapshot.add)
        result = self._call(values)
        snapshot.trim()
        self._outputs = list(map(_Output, _dense_leaves(result)))
        return result

    def _rerun(self, undo: Undo, snapshot: _Snapshot, values: Sequence[Any]) -> Any:
        TransformWatch(undo).consider(_user(self._fn))
        result = settings.run_under(
            self._settings, partial(self._call, snapshot.swap_in(undo, values))
        )
        for output, again in zip(self._outputs, _dense_leaves(result), strict=False):
            output.match(again)
        return result


def _dense_leaves(result: object) -> list[Tensor]:
    leaves = _torch_private.tree_leaves(result)
    return [t for t in leaves if isinstance(t, Tensor) and is_storable(t) and not t.is_inference()]


def _contents(tensor: Tensor) -> torch.UntypedStorage:
    """A storage that starts with its elements. A clone fills any gaps between them."""
    with _private.without_dispatch_modes():
        dense = tensor.detach()
        is_at_start = is_dense(dense) and not dense.storage_offset()
        return (dense if is_at_start else dense.clone()).untyped_storage()


def _other_results() -> RuntimeError:
    return RuntimeError(
        "checkpoint ran its function again and got other results, so the gradients would be wrong. "
        "Something that it reads has changed since the forward, such as a weight through .data, a "
        "Python variable or NumPy's random state. Change that after the backward, or use memory.fit"
    )


def _user(fn: Any) -> object:
    """What stays the same from step to step, although a lambda or a bound method is made afresh."""
    while isinstance(fn, partial):
        fn = fn.func
    if isinstance(module := getattr(fn, "__self__", fn), nn.Module):
        return module
    return getattr(fn, "__code__", type(fn))


def _has_no_tensor(value: object) -> bool:
    return not any(isinstance(leaf, Tensor) for leaf in _torch_private.tree_leaves(value))


def checkpoint(fn: Callable[..., Result], *args: Any, to: Place, **kwargs: Any) -> Result:
    """Returns `fn(*args, **kwargs)`, keeping only its inputs, swapped out to "cpu" or a directory.

    The backward fetches them and runs `fn` again, with the same random numbers and global settings,
    and on copies of its modules' buffers. A list or dict that holds tensors reaches `fn` as a copy.
    """
    hooks, undo = Offloading(as_place(to), DEFAULT_IN_FLIGHT), Undo()
    if not torch.is_grad_enabled():
        return fn(*args, **kwargs)
    # torch would keep the tensors among keyword arguments and inside containers on the device.
    leaves, structure = _torch_private.tree_flatten((args, kwargs), _has_no_tensor)
    # The inputs are saved by the time that `fn` begins, and can leave while it runs.
    region = _Region(fn, structure, hooks.flush)
    try:
        try:
            hooks.install(undo, _user(fn))
            # Stopping early would skip an op that fills a tensor after saving it.
            result: Result = torch.utils.checkpoint.checkpoint(
                region, *leaves, use_reentrant=False, early_stop=False
            )
        finally:
            undo.run()
    finally:
        undo.run()  # The first call may have been interrupted as it began.
    return result
