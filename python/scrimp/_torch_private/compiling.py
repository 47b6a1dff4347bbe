"""The private names of torch's compiler that `memory` uses. tests/memory/fit/test_private.py and
test_compiled.py run each. Importing the compiler takes seconds, so each function does that itself.
"""

import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

_torch: Any = torch

ENTER_AUTOCAST, EXIT_AUTOCAST = _torch.amp._enter_autocast, _torch.amp._exit_autocast
HigherOrderOp, Op = _torch._ops.HigherOrderOperator, _torch._ops.OpOverload

# A traced graph has these calls where the program has a `with` block or a transform.
_OPENERS = ("_increment_nesting", "_enter_inference_mode", "_enter_dual_level", "_hooks_disable")
_CLOSERS = ("_decrement_nesting", "_exit_inference_mode", "_exit_dual_level", "_hooks_enable")
SETS_ATTENTION_KERNEL = "_sdpa_kernel"


def nesting_change(name: str) -> int:
    """1 if a function of that name opens a state that lasts until another closes it, or -1."""
    return name.endswith(_OPENERS) - name.endswith(_CLOSERS)


class Request(NamedTuple):
    """What a call of `torch.compile` has asked for."""

    backend: str
    options: dict[str, Any]
    """Inductor's, with those of the mode."""


def _request(context: Any) -> Request:
    backend = context.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    name = getattr(backend, "compiler_name", None) or getattr(backend, "__name__", repr(backend))
    return Request(name, dict(backend.config) if name == "inductor" else {})


def request_of(module: nn.Module) -> Request | None:
    """None unless the module, or its `forward`, has been compiled."""
    if is_wrapper(module):
        context: Any = module.dynamo_ctx
        return _request(context) if context.callback else None
    for function in (module._compiled_call_impl, getattr(module, "forward", None)):
        if hasattr(function, "get_compiler_config"):
            getter = function.get_compiler_config  # type: ignore[union-attr]
            return _request(inspect.getclosurevars(getter).nonlocals["self"])
    return None


def running_request() -> Request:
    """Of the innermost compiled function that is being called."""
    return _request(compiled_frame().f_locals["self"])


def compiled_frame() -> Any:
    """That of the innermost compiled function that is being called, or None."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "compile_wrapper":
        frame = frame.f_back
    return frame


def is_wrapper(module: nn.Module) -> bool:
    """Whether `torch.compile(module)` returned it."""
    return "_orig_mod" in module._modules


def original(module: nn.Module) -> nn.Module:
    return original(module.get_submodule("_orig_mod")) if is_wrapper(module) else module


def without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def compiled_call(module: nn.Module) -> Callable[..., Any] | None:
    """What `module.compile()` has made a call of the module do."""
    return module._compiled_call_impl


def set_compiled_call(module: nn.Module, call: Callable[..., Any]) -> None:
    module._compiled_call_impl = call


def is_imported() -> bool:
    return "torch._dynamo" in sys.modules


def stance() -> tuple[str, object]:
    """The name and the forced backend that `torch.compiler.set_stance` was given."""
    current = _torch._dynamo.eval_frame._stance
    return current.stance, current.backend


def is_inside_compiled_call() -> bool:
    return bool(_torch._C._dynamo.eval_frame.get_eval_frame_callback())


def answered_when_traced(function: Callable[[], bool]) -> Callable[[], bool]:
    """`torch.compiler.assume_constant_result`, which would import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_trace(code: CodeType) -> None:
    """As `torch.compiler.disable` does, at no cost for each call."""
    frames = _torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


def tracer_settings(**settings: object) -> Callable[[], Callable[[], None]]:
    """A function that makes the settings, and returns one that takes them back."""
    return _torch._dynamo.config._make_closure_patcher(**settings)  # type: ignore[no-any-return]


def inductor_setting(name: str) -> Any:
    from torch._inductor import config

    return getattr(config, name)


def example(node: fx.Node) -> Any:
    """What the node gave when it was traced, with tensors that have no memory."""
    return node.meta.get("example_value", node.meta.get("val"))


def module_path(node: fx.Node) -> str:
    """Python that reaches the innermost module that was running, such as `L['self'].layers.0`."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return str(stack[-1][0]) if stack else ""


def symbolic(number: Any) -> Any:
    """A sympy expression for a size that may vary, or else the number."""
    return number.node.expr if isinstance(number, torch.SymInt) else number


def as_fake(value: Any) -> Any:
    """For an input of the graph that is being compiled."""
    from torch._dynamo.utils import to_fake_tensor
    from torch._subclasses.fake_tensor import is_fake

    is_real = isinstance(value, Tensor) and not is_fake(value)
    return to_fake_tensor(value, _fake_mode()) if is_real else value


def _fake_mode() -> Any:
    return _torch._guards.TracingContext.get().fake_mode


@contextmanager
def faking() -> Iterator[None]:
    """Ops give tensors with no memory, as they did when they were traced."""
    from torch._dispatch.python import enable_python_dispatcher

    mode = _fake_mode()
    with (
        mode,
        enable_python_dispatcher(),
        mode.shape_env.ignore_fresh_unbacked_symbols(),
        _torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing(),
    ):
        yield


def autograd_settings(**settings: object) -> AbstractContextManager[None]:
    from torch._functorch import config

    return config.patch(settings)  # type: ignore[no-any-return]


Boxed = Callable[[list[Any]], Any]
"""Compiled code. It empties the list of its inputs, so that it can free each when it is done."""


def mark_pure(backward: Boxed) -> None:
    """Says that this compiled backward has no effect but its results."""
    backward.is_pure = True  # type: ignore[attr-defined]


def has_pure_backward(node: Any) -> bool:
    backward = getattr(getattr(node, "_forward_cls", None), "compiled_bw", None)
    return getattr(backward, "is_pure", False)


class _KeepingNode:
    """Stands for a compiled function's node, which would drop its saved tensors as it ran."""

    def __init__(self, node: Any) -> None:
        self._node = node

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)

    def maybe_clear_saved_tensors(self) -> None:
        """The real backward is still to come."""


def call_node(node: Any, *gradients: Tensor) -> Any:
    """Runs one of torch's own nodes, or one with a pure backward, and leaves it as it was."""
    if not has_pure_backward(node):
        return node(*gradients)
    results = type(node).apply(_KeepingNode(node), *gradients)
    wanted = itertools.compress(results, node.needs_input_grad)
    return tuple(None if target is None else next(wanted) for target, _ in node.next_functions)


def keep_strides(output: fx.Node) -> None:
    """Has inductor give a graph's results the strides with which they were traced."""
    output.meta["user_visible_output_idxs"] = list(range(len(output.all_input_nodes)))


class Half:
    """The forward or the backward of a graph, as ATen's ops, and inductor's means to compile it."""

    def __init__(self, graph: fx.GraphModule, inputs: list[Any], settings: dict[str, Any]) -> None:
        self.graph, self._inputs, self._settings = graph, list(inputs), settings
        self.is_backward = bool(settings.get("is_backward"))

    def compile(self) -> Boxed:
        """The graph may have been given more inputs, at the end."""
        return self._compile(self.graph, self._inputs, self._settings)

    def compile_other(self, graph: fx.GraphModule) -> Boxed:
        """One whose results autograd never sees."""
        with _torch._guards.TracingContext.report_output_strides():
            return self._compile(graph, [], self._settings | {"static_input_idxs": []})

    @staticmethod
    def _compile(graph: fx.GraphModule, inputs: list[Any], settings: dict[str, Any]) -> Boxed:
        from torch._inductor.compile_fx import compile_fx_inner

        more = map(example, graph.graph.find_nodes(op="placeholder")[len(inputs) :])
        return compile_fx_inner(graph, [*inputs, *more], **settings)


def compile_with_inductor(
    graph: fx.GraphModule,
    inputs: list[Any],
    options: dict[str, Any],
    compile_half: Callable[[Half], Boxed],
) -> Callable[..., Any]:
    """As `torch.compile` does, but `compile_half` makes the code that autograd calls."""
    from torch._inductor.compile_fx import compile_fx

    def inner(half: fx.GraphModule, given: Any, **settings: Any) -> Any:
        if (metadata := _torch._guards.TracingContext.get().fw_metadata) is not None:
            # Where donation is off torch leaves None here, and then refuses `retain_graph`.
            metadata.bw_donated_idxs = metadata.bw_donated_idxs or []
        compiled: Any = compile_half(Half(half, given, settings))
        compiled._boxed_call = True
        return compiled

    return compile_fx(graph, inputs, inner, config_patches=options)  # type: ignore[return-value]
