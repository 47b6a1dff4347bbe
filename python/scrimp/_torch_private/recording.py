"""The private names of torch's that `memory` uses. tests/memory/fit/test_private.py pins each."""

import operator
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch._functorch.vmap import doesnt_support_saved_tensors_hooks
from torch.autograd.function import BackwardCFunction as CustomNode
from torch.autograd.graph import Node
from torch.nn.modules import module as _modules

from scrimp._torch_private import DispatchMode

__all__ = ["CustomNode"]

_C: Any = torch._C
_autograd: Any = torch.autograd

without_dispatch_modes: Any = _C._DisableTorchDispatch
without_autocast: Any = _C._DisableAutocast
set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled
is_forward_ad_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled
next_sequence_number: Callable[[], int] = _autograd._get_sequence_nr
running_node: Callable[[], Node] = _C._current_autograd_node
backward_keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
is_profiling: Callable[[], bool] = _autograd._profiler_enabled
is_transform_wrapper: Callable[[Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
is_efficient_zero: Callable[[Tensor], bool] = Tensor._is_zerotensor
"""Forward-mode AD makes such tensors of zeros, whose storages have a size and no memory."""
after_this_backward: Callable[[Callable[[], None]], None]
after_this_backward = _autograd.Variable._execution_engine.queue_callback
enter_mode: Callable[[DispatchMode], None] = _C._push_on_torch_dispatch_stack
"""Unlike the mode's own `__enter__`, it is one step that no interrupt can split."""
TRANSFORM_CODE = doesnt_support_saved_tensors_hooks(id).__code__
"""Of the function around each transform of `torch.func` that refuses hooks on saved tensors."""
is_untouched: Callable[[Tensor], bool] = _C._is_cow_tensor
mark_untouched: Callable[[Tensor], object] = torch._lazy_clone
"""Makes its storage copy-on-write, which ends when anyone asks for the address to write to."""
storage_address: Callable[[Tensor], int] = _C._data_address
"""Where its storage starts, for reading. Unlike `data_ptr`, it leaves that copy-on-write."""
base_or_none: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")


class LeanMode(DispatchMode):
    """A dispatch mode without the wrapper that imports the compiler and slows every op."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise torch.compile would compile nothing while the mode is on."""
        return True


def _remove(
    item: object, stack: list[Any], pop: Callable[[], Any], push: Callable[..., None]
) -> None:
    """Takes it off one of torch's stacks, if it is there, and leaves those above it."""
    places = [place for place, other in enumerate(stack) if other is item]
    for other in reversed([pop() for _ in stack[places[-1] :]][:-1] if places else ()):
        push(other)


def dispatch_modes() -> list[Any]:
    return list(map(_C._get_dispatch_stack_at, range(_C._len_torch_dispatch_stack())))


def leave_mode(mode: DispatchMode) -> None:
    _remove(mode, dispatch_modes(), lambda: _C._pop_torch_dispatch_stack(None), enter_mode)


def leave_function_mode(mode: object) -> None:
    stack = list(map(_C._get_function_stack_at, range(_C._len_torch_function_stack())))
    _remove(mode, stack, _C._pop_torch_function_stack, _C._push_on_torch_function_stack)


def lift_saved_hooks() -> list[Any]:
    """Takes off all hooks on saved tensors, and returns the pairs with the innermost last."""
    pairs: list[Any] = []
    while pair := _C._autograd._top_saved_tensors_default_hooks(True):
        pairs.insert(0, pair)
        _C._autograd._pop_saved_tensors_default_hooks()
    return pairs


def push_saved_hooks(pairs: Sequence[Any]) -> None:
    for pair in pairs:
        _C._autograd._push_saved_tensors_default_hooks(*pair)


def remove_saved_hooks(pack: object) -> None:
    """Even if others are above them, and not at all if they are not on."""
    top = _C._autograd._top_saved_tensors_default_hooks(True)
    if top and top[0] is pack:
        _C._autograd._pop_saved_tensors_default_hooks()
    else:
        push_saved_hooks([pair for pair in lift_saved_hooks() if pair[0] is not pack])


def innermost_saved_hooks() -> Any:
    """The pair of hooks that autograd would call, or None."""
    return _C._autograd._top_saved_tensors_default_hooks(False)


def is_refusal_of_hooks(error: RuntimeError) -> bool:
    return "don't yet support saved tensor hooks" in str(error)


def remove_global_module_hook(hook: object) -> None:
    """Without its handle, which an interrupt may have lost."""
    for table in (_modules._global_forward_pre_hooks, _modules._global_forward_hooks):
        for key in [key for key, other in table.items() if other is hook]:
            _modules._global_forward_hooks_always_called.pop(key, None)
            del table[key]


def buffers_of(module: nn.Module) -> dict[str, Any]:
    """The module's own table, whose entries can be swapped without calling its hooks."""
    return module._buffers


def innermost_function_mode() -> object:
    depth = _C._len_torch_function_stack()
    return _C._get_function_stack_at(depth - 1) if depth else None


def innermost_pack_hook() -> object:
    hooks = innermost_saved_hooks()
    return hooks and hooks[0]


def schema(op: Any) -> Any:
    return op._schema


def kernel(op: Any) -> Callable[..., Any]:
    """Calls the op without a Python frame in between."""
    call: Callable[..., Any] = op._op
    return call


def has_python_dispatch(tensor: Tensor) -> bool:
    return bool(_C._dispatch_keys(tensor).has(_C.DispatchKey.Python))


def has_accumulate_hooks(leaf: Tensor) -> bool:
    return bool(leaf._post_accumulate_grad_hooks)


def is_only_holder(storage: UntypedStorage) -> bool:
    """Whether no tensor refers to it any more."""
    return bool(_C._storage_Use_Count(storage._cdata) == 1)


def storage_identity(tensor: Tensor) -> int:
    """Without making a Python storage, which would stop autograd adding to a gradient in place."""
    return int(_C._storage_address(tensor))


def lazy_clone(tensor: Tensor) -> Tensor:
    """A copy that shares the tensor's memory until either is written to."""
    return torch._lazy_clone(tensor)


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def gradient_metadata(node: Any) -> list[Any]:
    """The shape, dtype and device of each gradient that the node takes."""
    return list(node._input_metadata)


def packed_by(node: Any) -> list[object]:
    """What a custom node has saved, as the hooks packed it. Nothing for torch's own nodes."""
    return [saved.data for saved in getattr(node, "_raw_saved_tensors", ()) if saved is not None]


def start_counting_allocations() -> None:
    """On the CPU and in this thread. The profiler must not be running."""
    options = False, True, False, False, False
    _autograd._enable_profiler_legacy(
        ProfilerConfig(ProfilerState.CPU, *options, _ExperimentalConfig())
    )


def stop_counting_allocations() -> list[int]:
    """The bytes of each, in order. A release is negative."""
    threads = _autograd._disable_profiler_legacy()
    return [
        e.cpu_memory_usage() for events in threads for e in events if e.kind() == "memory_alloc"
    ]


def sparse_bytes(tensor: Tensor) -> int:
    """Of a COO tensor, coalesced or not."""
    return tensor._indices().nbytes + tensor._values().nbytes


def is_module_call(frame: FrameType) -> bool:
    return frame.f_code is nn.Module._call_impl.__code__
