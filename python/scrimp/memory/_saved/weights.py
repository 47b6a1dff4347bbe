"""Tells weights, and autocast's copies of them, from activations."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from scrimp import _torch_private
from scrimp._layout import is_plain
from scrimp._torch_private import recording as _private
from scrimp.memory._saved.undo import Undo


def cast_source(tensor: Tensor) -> Node | None:
    """If `tensor` is a view of a cast, the autograd node of what was cast."""
    node = _torch_private.base(tensor).grad_fn
    return node.next_functions[0][0] if node and node.name() == "ToCopyBackward0" else None


def cast_leaf(tensor: Tensor) -> Tensor | None:
    """If `tensor` is a view of the cast of a leaf that needs a gradient, that leaf."""
    return getattr(cast_source(tensor), "variable", None)


def is_weight(tensor: Tensor) -> bool:
    """Whether it is a view of a parameter, or of autocast's copy of a trained one.

    The model or autocast's cache holds that memory, so storing it elsewhere would free nothing.
    """
    base = _torch_private.base(tensor)
    if type(base) is nn.Parameter:  # `isinstance` would go through its metaclass.
        return True
    return isinstance(base, nn.Parameter) or isinstance(cast_leaf(base), nn.Parameter)


def follow_modules(
    undo: Undo,
    enter: Callable[[nn.Module], object],
    leave: Callable[[nn.Module], object] | None = None,
) -> None:
    """Calls the two functions around the call of each module in this thread, until `undo` runs."""
    thread = threading.get_ident()

    def hook(act: Callable[[nn.Module], object], module: nn.Module, *_: object) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == thread:
            act(module)

    undo.add(_private.remove_global_module_hook, before := partial(hook, enter))
    register_module_forward_pre_hook(before)
    if leave is not None:
        undo.add(_private.remove_global_module_hook, after := partial(hook, leave))
        register_module_forward_hook(after, always_call=True)


class _CastRecorder(_torch_private.DispatchMode):
    """Notes which weight each cast came from. A frozen weight's cast leaves no other trace."""

    def __init__(self, sources: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sources = sources

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is _torch_private.CAST and type(args[0]) is nn.Parameter:
            weight = args[0]
            if result.device == weight.device and result.stride() == weight.stride():
                self._sources[result.untyped_storage()] = weight, _torch_private.version(weight)
        return result


class WeightWatch:
    """Knows what `is_weight` cannot see in a tensor: modules' buffers, and frozen weights' casts.

    It learns them from the modules that are called during `watch`, and holds no memory.
    """

    def __init__(self) -> None:
        self._cast_sources: Any = WeakIdKeyDictionary()
        self._storages: Any = WeakIdKeyDictionary()

    def watch(self, undo: Undo) -> None:
        """Follows the modules that this thread calls, until `undo` runs."""
        recording: list[tuple[nn.Module, _CastRecorder]] = []

        def enter(module: nn.Module) -> None:
            weights = list(module.parameters(recurse=False))
            for tensor in (*weights, *module.buffers(recurse=False)):
                if is_plain(tensor) and not _private.is_transform_wrapper(tensor):
                    self._storages[tensor.untyped_storage()] = True
            # A dispatch mode slows every op, so it is on only where it is needed.
            if any(not w.requires_grad and _is_autocast(w) for w in weights):
                recording.append((module, _CastRecorder(self._cast_sources)))
                _private.enter_mode(recording[-1][1])

        def leave(module: nn.Module) -> None:
            if recording and recording[-1][0] is module:
                _private.leave_mode(recording[-1][1])
                recording.pop()

        def leave_all() -> None:
            while recording:
                leave(recording[-1][0])

        undo.add(leave_all)  # torch calls no hook after a KeyboardInterrupt.
        follow_modules(undo, enter, leave)

    def holds(self, tensor: Tensor) -> bool:
        """Whether the model holds its memory, as a weight or a buffer."""
        return is_weight(tensor) or tensor.untyped_storage() in self._storages

    def recaster(self, tensor: Tensor) -> Callable[[], Tensor] | None:
        """Makes `tensor` again, if it is a view of a frozen weight's cast."""
        source = self._cast_sources.get(tensor.untyped_storage())
        if source is None or _torch_private.version(tensor) != 0:
            return None
        (weight, version), dtype = source, _torch_private.base(tensor).dtype
        geometry = tensor.shape, tensor.stride(), tensor.storage_offset()

        def recast() -> Tensor:
            if _torch_private.version(weight) != version:
                raise RuntimeError(
                    f"a frozen weight of shape {tuple(weight.shape)} has been modified by an "
                    "inplace operation since the forward; change it after the backward"
                )
            cast: Tensor = weight.detach().to(dtype, copy=True)
            return cast.as_strided(*geometry)

        return recast if dtype == tensor.dtype else None


def _is_autocast(weight: Tensor) -> bool:
    return weight.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(weight.device.type)
