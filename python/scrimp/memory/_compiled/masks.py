"""Takes the drawing of dropout's masks out of a piece's forward.

Drawing a mask is slow, and keeping one takes a bit an element. As an op of its own it can be kept
while the rest of the piece is replayed.
"""

import torch
from torch import Tensor, fx

from scrimp._torch_private import compiling
from scrimp.memory._compiled.cuts import is_random


def split_off_masks(forward: fx.GraphModule) -> fx.GraphModule | None:
    """Returns a graph from `forward`'s sizes to its masks, which become its last inputs.

    With None, `forward` is as it was: it draws nothing, or draws more than masks.
    """
    graph, inputs = forward.graph, forward.graph.find_nodes(op="placeholder")
    sizes = [node for node in inputs if not isinstance(compiling.example(node), Tensor)]
    free, drawn = set(sizes), list[fx.Node]()  # What reads no tensor, and is random besides.
    for node in graph.nodes:
        if node.op == "call_function" and free.issuperset(node.all_input_nodes):
            sources = [source for source in node.all_input_nodes if source in drawn]
            if not any(map(_is_mask, sources)):
                free.add(node)
                drawn += [node] * bool(is_random(node) or sources)
    masks = [node for node in drawn if not set(drawn).issuperset(node.users)]
    if not masks or not all(map(_is_mask, masks)):
        return None

    drawing, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in filter(free.__contains__, graph.nodes):
        copies[node] = drawing.node_copy(node, copies.__getitem__)
    compiling.keep_strides(drawing.output(tuple(copies[mask] for mask in masks)))
    drawing.eliminate_dead_code()

    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for mask in masks:
            given = graph.placeholder(f"drawn_{mask.name}")
            given.meta["val"] = compiling.example(mask)
            mask.replace_all_uses_with(given)
    for node in reversed(drawn):
        graph.erase_node(node)
    forward.recompile()
    return fx.GraphModule(forward, drawing)


def _is_mask(node: fx.Node) -> bool:
    return getattr(compiling.example(node), "dtype", None) is torch.bool
