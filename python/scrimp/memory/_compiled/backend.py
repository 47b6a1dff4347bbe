"""Compiles the graphs that `torch.compile` traces while a step is under way.

`torch.compiler.set_stance` hands them to a `Backend` for that time. torch keeps the graphs of each
backend apart, so a step never gets one that was compiled outside it, nor the other way round.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import fx, nn

from scrimp._torch_private import compiling
from scrimp._torch_private.compiling import Request
from scrimp.memory._compiled import halves
from scrimp.memory._compiled.cuts import Piece, cut, likeness
from scrimp.memory._compiled.layout import use_channels_last
from scrimp.memory._saved.undo import Undo

# These generate no code, so the tape can follow their ops one by one.
_EAGER = ("eager", "aot_eager")
_CHECKPOINTS = ("torch.utils.checkpoint", "scrimp.memory._saved.checkpoint")
_AUTOGRAD_SETTINGS = {
    # That cache could not hold an op. Inductor's own still serves each piece.
    "enable_autograd_cache": False,
    "enable_remote_autograd_cache": False,
    # A replay may read a saved tensor after its own backward has.
    "donated_buffer": False,
    # Otherwise the first backward would measure the compiler.
    "force_non_lazy_backward_lowering": True,
    # A plan replays whole pieces, so each one's backward redoes its cheap pointwise ops itself.
    "ban_recompute_materialized_backward": False,
    "ban_recompute_used_far_apart": False,
    "ban_recompute_long_fusible_chains": False,
}


def refuse_order() -> NoReturn:
    raise RuntimeError(
        "a model with a budget was called by compiled code, where memory.fit cannot start a step. "
        "Compile first, as in memory.fit(torch.compile(model), budget). To compile a function "
        "around the model, call that function inside `with plan.step():`"
    )


def refuse_compression() -> NoReturn:
    raise RuntimeError(
        "memory.fit cannot use compress= with torch.compile, since it cannot tell why compiled "
        "code saves a tensor. Leave one of them out; offload= works"
    )


def _require_supported(request: Request) -> None:
    if request.backend not in ("inductor", *_EAGER):
        raise RuntimeError(
            f"memory.fit cannot follow what the backend {request.backend!r} of torch.compile "
            'makes. Use "inductor", which is the default'
        )
    if request.backend == "inductor" and request.options.get(
        "triton.cudagraphs", compiling.inductor_setting("triton.cudagraphs")
    ):
        raise RuntimeError(
            "memory.fit cannot free memory that CUDA graphs hold. Compile with the default mode, "
            'or with "max-autotune-no-cudagraphs"'
        )


class Compilation:
    """Sends whatever is compiled during one plan's steps to our backend."""

    _open: "list[Compilation]" = []  # noqa: RUF012
    _lock, _shared = threading.RLock(), Undo()

    def __init__(self, is_lossy: bool, hooks: Sequence[Callable[..., Any]]) -> None:
        """`hooks` are the functions through which torch calls a step. They must not be traced."""
        self._is_lossy, self._hooks, self._backend = is_lossy, hooks, _backend("[]")
        self._is_sharded = False
        self.is_used = False
        """Whether the model has compiled parts, or a step has compiled something."""

    def survey(self, model: nn.Module) -> None:
        requests = [request for m in model.modules() if (request := compiling.request_of(m))]
        for request in requests:
            self._note(request)
        self._backend = _backend(repr(sorted(set(map(repr, requests)))))

    def _note(self, request: Request) -> None:
        _require_supported(request)
        if self._is_lossy:
            refuse_compression()
        self.is_used = True
        self.note_sharding(self._is_sharded)

    def note_sharding(self, is_sharded: bool) -> None:
        """The hooks that follow FSDP's units would have torch compile again in every step."""
        self._is_sharded = is_sharded
        if is_sharded and self.is_used:
            raise RuntimeError(
                "memory.fit works with torch.compile or with FSDP2, but not with both. Leave the "
                "model uncompiled, or use torch's activation_memory_budget in place of the plan"
            )

    def start(self, undo: Undo) -> None:
        """Lasts until `undo` runs."""
        if not compiling.is_imported():
            return
        if compiling.is_inside_compiled_call():
            refuse_order()
        stance, forced = compiling.stance()
        if stance == "force_eager":
            return
        if stance != "default" or not isinstance(forced, Backend | None):
            if self.is_used:
                raise RuntimeError(
                    f"memory.fit cannot compile under set_stance({stance!r}, force_backend="
                    f'{forced!r}). Use the stance "default" or "force_eager", and force no backend'
                )
            return
        for hook in self._hooks:
            compiling.never_trace(hook.__code__)
        undo.add(self._close)
        with self._lock:
            self._open.append(self)
            if len(self._open) == 1:
                self._shared.add(_tracer_settings()())
            _set_backend(self._backend)

    def _close(self) -> None:
        """Steps on other threads may end in any order."""
        with self._lock:
            if self in self._open:
                self._open.remove(self)
            _set_backend(self._open[-1]._backend if self._open else None)
            if not self._open:
                self._shared.run()


def _set_backend(backend: object) -> None:
    forced: Any = backend
    if compiling.is_inside_compiled_call():  # An interrupted step may be closed at any time.
        torch.compiler.disable(_set_backend)(backend)
    else:
        torch.compiler.set_stance(force_backend=forced)


@functools.cache
def _tracer_settings() -> Callable[[], Callable[[], None]]:
    # A float that is traced as a symbol could not cross a cut. The pieces' own backwards let DDP
    # send gradients early, so it need not cut the graph too.
    return compiling.tracer_settings(specialize_float=True, optimize_ddp=False)


def require_step() -> None:
    """For a plan's hook that is being traced. It has nothing to do if a step is under way."""
    if not _is_step_under_way():
        # The compiler would swallow an error in what it traces, so this steps out of that.
        torch.compiler.disable(refuse_order)()


@compiling.answered_when_traced
def _is_step_under_way() -> bool:
    return isinstance(compiling.stance()[1], Backend)


@functools.cache
def _backend(requests: str) -> "Backend":
    """Models share one, and so their graphs, if `torch.compile` was asked the same of them."""
    return Backend()


class Backend:
    __name__ = "memory.fit"

    def __call__(self, graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        request = compiling.running_request()
        for compilation in Compilation._open[-1:]:
            compilation._note(request)
        if request.backend in _EAGER:
            return graph.forward
        with (
            compiling.autograd_settings(**_AUTOGRAD_SETTINGS),
            torch.set_grad_enabled(torch.is_grad_enabled()),
        ):
            return _compile(graph, inputs, request.options)


def _compile(
    whole: fx.GraphModule, inputs: list[Any], options: dict[str, Any]
) -> Callable[..., Any]:
    if options.get("layout_optimization", compiling.inductor_setting("layout_optimization")):
        use_channels_last(whole.graph)
    pieces, placeholders = cut(whole), whole.graph.find_nodes(op="placeholder")
    fakes = dict(zip(placeholders, map(compiling.as_fake, inputs), strict=True))
    known: dict[object, Callable[..., Any]] = {}
    calls = []
    for piece in pieces:
        given = [fakes[node] for node in piece.inputs]
        if (key := likeness(piece, given)) not in known:
            known[key] = _compile_piece(piece, given, options)
        calls.append(known[key])
        with compiling.faking():
            fakes |= zip(piece.outputs, piece.graph.forward(*given), strict=True)
    return _in_turn(whole, pieces, calls)


def _compile_piece(piece: Piece, inputs: list[Any], options: dict[str, Any]) -> Callable[..., Any]:
    compile_half = functools.partial(halves.compile_half, module=piece.module)
    # Inductor may change the graph that it is given.
    graph = fx.Graph()
    graph.output(graph.graph_copy(piece.graph.graph, {}))
    return compiling.compile_with_inductor(
        fx.GraphModule(piece.graph, graph), inputs, options, compile_half
    )


def _in_turn(
    whole: fx.GraphModule, pieces: Sequence[Piece], calls: Sequence[Callable[..., Any]]
) -> Callable[..., Any]:
    """A function that calls the pieces, and drops each result once no later piece reads it."""
    graph = fx.Graph()
    copies = {n: graph.node_copy(n) for n in whole.graph.find_nodes(op="placeholder")}
    graph.call_function(_refuse_checkpoint)
    for piece, call in zip(pieces, calls, strict=True):
        results: Any = fx.Proxy(
            graph.call_function(_plain(call), tuple(map(copies.get, piece.inputs)))
        )
        copies |= {node: results[index].node for index, node in enumerate(piece.outputs)}
    graph.node_copy(whole.graph.output_node(), copies.__getitem__)
    return fx.GraphModule(nn.Module(), graph).forward


def _refuse_checkpoint() -> None:
    """Its rerun comes after the step, and would get code that saves and draws other tensors."""
    frame: FrameType | None = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") in _CHECKPOINTS:
            raise RuntimeError(
                "memory.fit cannot work with a checkpoint around compiled code. Turn checkpointing "
                "off, since the plan recomputes by itself, or compile the model as a whole"
            )
        frame = frame.f_back


def _plain(call: Callable[..., Any]) -> Callable[..., Any]:
    """fx writes a function into its code by name, and looks those of torch's own up again."""

    def piece(*inputs: Any) -> Any:
        return call(*inputs)

    return piece
