"""The private names of torch's that `fit` reads. tests/memory/fit/test_private.py pins each."""

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch.autograd.function import BackwardCFunction as CustomNode
from torch.autograd.graph import Node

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
is_untouched: Callable[[Tensor], bool] = _C._is_cow_tensor


class LeanMode(DispatchMode):
    """A dispatch mode without the wrapper that imports the compiler and slows every op."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def leave_mode(mode: DispatchMode) -> None:
    """Leaves it even if others have been entered since."""
    above = []
    while (top := _C._pop_torch_dispatch_stack(None)) is not mode:
        above.append(top)
    _C._push_on_torch_dispatch_stack(mode)
    mode.__exit__(None, None, None)
    for other in reversed(above):
        _C._push_on_torch_dispatch_stack(other)


def innermost_function_mode() -> object:
    depth = _C._len_torch_function_stack()
    return _C._get_function_stack_at(depth - 1) if depth else None


def innermost_pack_hook() -> object:
    hooks = _C._autograd._top_saved_tensors_default_hooks(False)
    return hooks and hooks[0]


def schema(op: Any) -> Any:
    return op._schema


def kernel(op: Any) -> Callable[..., Any]:
    """Calls the op without a Python frame in between."""
    call: Callable[..., Any] = op._op
    return call


def has_python_dispatch(tensor: Tensor) -> bool:
    return bool(_C._dispatch_keys(tensor).has(_C.DispatchKey.Python))


def is_only_holder(storage: UntypedStorage) -> bool:
    """Whether no tensor refers to it any more."""
    return bool(_C._storage_Use_Count(storage._cdata) == 1)


def storage_identity(tensor: Tensor) -> int:
    """Without making a Python storage, which would stop autograd adding to a gradient in place."""
    return int(_C._storage_address(tensor))


def mark_untouched(tensor: Tensor) -> None:
    """Makes its storage copy-on-write, which ends when anyone asks for the address to write to."""
    torch._lazy_clone(tensor)


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def gradient_metadata(node: Any) -> list[Any]:
    """The shape, dtype and device of each gradient that the node takes."""
    return list(node._input_metadata)


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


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
