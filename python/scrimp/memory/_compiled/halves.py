"""Compiles the forward and the backward of one piece."""

from typing import Any

from torch import Tensor

from scrimp._torch_private import compiling
from scrimp._torch_private.compiling import Boxed, Half
from scrimp.memory._compiled.masks import split_off_masks
from scrimp.memory._compiled.piece_op import PieceOp
from scrimp.memory._profile.ops import traits_of


def compile_half(half: Half, module: str) -> Boxed:
    return _backward(half) if half.is_backward else _forward(half, module)


def _forward(half: Half, module: str) -> Boxed:
    drawing = split_off_masks(half.graph)
    rest = PieceOp(half.graph.graph, module).wrap(half.compile())
    if drawing is None:
        return rest
    draw = PieceOp(drawing.graph, module).wrap(half.compile_other(drawing))

    def forward(inputs: list[Any]) -> Any:
        inputs += draw([value for value in inputs if not isinstance(value, Tensor)])
        return rest(inputs)

    return forward


def _backward(half: Half) -> Boxed:
    is_pure = all(_is_pure(node.target) for node in half.graph.graph.nodes)
    compiled = half.compile()

    def backward(inputs: list[Any]) -> Any:
        # A later plan may hold a saved tensor for longer, so none goes while this is measured.
        return compiled(list(inputs))

    if is_pure:
        compiling.mark_pure(backward)
    return backward


def _is_pure(target: Any) -> bool:
    if not isinstance(target, compiling.Op):
        return not isinstance(target, compiling.HigherOrderOp)
    traits = traits_of(target)
    return target.namespace in ("aten", "prims") and not (traits.written or traits.is_random)
