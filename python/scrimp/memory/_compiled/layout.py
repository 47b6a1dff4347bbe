"""Keeps images channels last from one convolution to the next.

Inductor does that inside a graph, but gives a graph's results the strides that the program would
see. Each piece would then transpose its images on the way in and on the way out.
"""

import re

import torch
from torch import Tensor, fx

from scrimp._torch_private import compiling
from scrimp.memory._compiled.cuts import changed_storages, name_of

# These give the same values for any strides, and return no view but their operand itself.
_INDIFFERENT = re.compile(
    r"conv2d|batch_norm|group_norm|i?(add|sub|mul)_?|cat|size|mean|interpolate|pad|.*_pool2d"
    r"|(relu6?|leaky_relu|silu|gelu|hardswish|hardtanh|sigmoid|tanh)_?"
)


def use_channels_last(graph: fx.Graph) -> None:
    """Other ops, and the graph's caller, get a copy with the strides that they were traced with."""
    images: dict[fx.Node, None] = {}
    for node in graph.nodes:
        follows = any(source in images for source in node.all_input_nodes)
        if _is_convolution(node) or (follows and _is_indifferent(node) and _is_image(node)):
            images[node] = None
    exits = [
        (image, user)
        for image in images
        for user in image.users
        if user not in images and name_of(user) != "size"
    ]
    if any(_may_share_a_write(image, user) for image, user in exits):
        return
    for image, user in exits:
        _convert(image, user, torch.contiguous_format)
    for node in filter(_is_convolution, images):
        _convert(node.all_input_nodes[0], node, torch.channels_last)


def _is_image(node: fx.Node) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    value = compiling.example(node)
    if not isinstance(value, Tensor) or value.dim() != 4 or value.layout is not torch.strided:
        return False
    _, channels, height, width = value.shape
    contiguous = channels * height * width, height * width, width, 1
    return all(
        statically_known_true(a == b) for a, b in zip(value.stride(), contiguous, strict=True)
    )


def _is_convolution(node: fx.Node) -> bool:
    return _is_indifferent(node) and name_of(node) == "conv2d" and _is_image(node)


def _is_indifferent(node: fx.Node) -> bool:
    return node.op.startswith("call_") and bool(_INDIFFERENT.fullmatch(name_of(node)))


def _may_share_a_write(image: fx.Node, user: fx.Node) -> bool:
    """Whether the user may write to the image, or make a view of it that sees a write."""
    changed = changed_storages(image)
    if not changed or user.op == "output":
        return False
    return compiling.example(user) is None or bool(changed & changed_storages(user))


def _convert(image: fx.Node, user: fx.Node, layout: torch.memory_format) -> None:
    with image.graph.inserting_before(user):
        converted = image.graph.call_method("contiguous", (image,), {"memory_format": layout})
    converted.meta = dict(image.meta)
    user.replace_input_with(image, converted)
