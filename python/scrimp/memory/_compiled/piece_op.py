"""Makes the compiled forward of a piece an op, so that a step can measure it and run it again."""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from scrimp import _cuda, _torch_private
from scrimp._torch_private import compiling
from scrimp._torch_private import recording as _private
from scrimp._torch_private.compiling import Boxed
from scrimp.memory._compiled.cuts import is_random, tensor_leaves
from scrimp.memory._profile.ops import COMPILED, traits_of

_library = torch.library.Library(COMPILED, "DEF")
_numbers = itertools.count()
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


class _Thread(threading.local):
    results: list[Any] | None = None
    """An op may return no alias, so a piece's own results come this way. A replay needs none."""


_thread = _Thread()


class PieceOp:
    """Reads a forward's graph before inductor changes it. `wrap` then takes the compiled code.

    The op changes none of its inputs. Where the graph does, as for BatchNorm's statistics, the op
    changes and returns a copy, and that is copied back afterwards. So a replay has no side effect.
    """

    def __init__(self, graph: fx.Graph, module: str) -> None:
        inputs = graph.find_nodes(op="placeholder")
        self._inputs, self._module = list(map(compiling.example, inputs)), module
        self._outputs = [
            compiling.example(result) if isinstance(result, fx.Node) else result
            for result in _torch_private.tree_leaves(graph.output_node().args)
        ]
        for value in (*self._inputs, *self._outputs):
            if value is not None and not isinstance(value, (Tensor, *_NUMBERS)):
                raise RuntimeError(
                    f"memory.fit cannot follow compiled code in {module or 'the model'} that takes "
                    f"or returns a {type(value).__name__}. Put torch.compiler.disable on that part"
                )
        copies = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        self._written = [i for i, n in enumerate(inputs) if any(c.args[0] is n for c in copies)]
        calls = [node for node in graph.nodes if node.op == "call_function" and node not in copies]
        self._random_devices = {
            tensor.device
            for node in filter(is_random, calls)
            for tensor in tensor_leaves(compiling.example(node))
        }
        self._is_replayable = all(map(_is_repeatable, calls)) and len(self._random_devices) < 2

    def wrap(self, compiled: Boxed) -> Boxed:
        written = self._written

        def kernel(_: torch.Generator | None, *arguments: Any) -> list[Tensor]:
            inputs = list(arguments)
            for index in written:
                inputs[index] = _copy_with_strides(inputs[index])
            results = [*(inputs[index] for index in written), *compiled(inputs)]
            if _thread.results == []:
                _thread.results = results
            return _new_storages(results, arguments)

        op, device = self._define(kernel), next(iter(self._random_devices), None)
        generator = None if device is None else torch.default_generator
        if device is not None and _cuda.is_gpu(device):
            generator = _cuda.default_generator(device)

        def forward(inputs: list[Any]) -> list[Any]:
            try:
                _thread.results = []
                op(generator, *inputs)
                results = _thread.results
            finally:
                _thread.results = None
            for index, new in zip(written, results, strict=False):
                inputs[index].data.copy_(new)
            inputs.clear()
            return results[len(written) :]

        return forward

    def _define(self, kernel: Callable[..., Any]) -> Any:
        name = f"compiled_piece_{next(_numbers)}"
        kinds = ["Tensor" if isinstance(value, Tensor) else "Scalar?" for value in self._inputs]
        arguments = ["Generator? generator", *(f"{kind} a{i}" for i, kind in enumerate(kinds))]
        tags = [torch.Tag.nondeterministic_seeded] * bool(self._random_devices)
        tags += [torch.Tag.nondeterministic_bitwise] * (not self._is_replayable)
        library: Any = _library
        library.define(f"{name}({', '.join(arguments)}) -> Tensor[]", tags=tags)
        library.impl(name, kernel, "CompositeExplicitAutograd")
        library.impl(name, _meta_kernel(self._inputs, self._outputs), "Meta")
        op = getattr(getattr(torch.ops, COMPILED), name).default
        traits_of(op).module = self._module
        return op


def _new_storages(results: Sequence[Any], inputs: Sequence[Any]) -> list[Tensor]:
    """One of the results for each storage that no input has."""
    given = {_private.storage_identity(v) for v in inputs if isinstance(v, Tensor)}
    made = {_private.storage_identity(v): v for v in results if isinstance(v, Tensor)}
    return [tensor for storage, tensor in made.items() if storage not in given]


def _copy_with_strides(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _is_repeatable(node: fx.Node) -> bool:
    """Whether it gives the same bits again, and does nothing else."""
    if not isinstance(node.target, compiling.Op):
        return not isinstance(node.target, compiling.HigherOrderOp)
    op: Any = node.target
    if op.namespace == "prims":
        return True
    traits, results = traits_of(op), tensor_leaves(compiling.example(node))
    is_on_gpu = any(_cuda.is_gpu(tensor.device) for tensor in results)
    # Inductor's loops add with atomics on a CPU too.
    is_ordered = "convolution" in traits.name and not is_on_gpu
    return traits.is_replayable and (is_ordered or traits.is_repeatable_on_gpu(node.args))


def _meta_kernel(inputs: list[Any], outputs: list[Any]) -> Callable[..., Any]:
    """Tells how many bytes the op will return, before it has ever run at those sizes."""
    symbols = [compiling.symbolic(v) if isinstance(v, torch.SymInt) else None for v in inputs]
    made = _new_storages(outputs, inputs)
    nbytes = sum(compiling.symbolic(tensor.numel()) * tensor.itemsize for tensor in made)

    def kernel(_: object, *arguments: Any) -> list[Tensor]:
        sizes = {s: n for s, n in zip(symbols, arguments, strict=True) if s is not None}
        total = int(nbytes if isinstance(nbytes, int) else nbytes.subs(sizes))
        return [torch.empty(total, dtype=torch.uint8, device="meta")]

    return kernel
