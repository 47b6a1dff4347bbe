"""Cuts a traced graph into pieces of about one large product each.

A piece should be able to run again from tensors that are saved anyway, and those are the inputs of
norms and activations. So a transformer's layer becomes

    norm, q, k, v │ attention │ projection, dropout, add │ norm, up │ gelu, down, dropout, add
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from scrimp import _torch_private
from scrimp._torch_private import compiling
from scrimp._torch_private import recording as _private

_HEAVY = re.compile(
    r"linear|bilinear|addmm|mm|conv(_transpose)?\dd|convolution|.*attention.*|lstm.*|gru.*|rnn_.*"
)
# Between two activations these are mostly attention, which inductor fuses if it sees it whole.
_HEAVY_WITH_WEIGHT = frozenset({"matmul", "bmm", "baddbmm", "einsum", "tensordot"})


class Piece(NamedTuple):
    graph: fx.GraphModule
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    """These and the inputs are nodes of the whole graph."""
    module: str
    """Where its product is, with a star for each index."""


def cut(whole: fx.GraphModule) -> list[Piece]:
    """Pieces that do what the graph does, if they run in this order. It reorders the graph."""
    symbols = _bind_symbols(whole.graph)
    _gather_siblings(whole.graph)
    nodes = [node for node in whole.graph.nodes if node.op.startswith("call_")]
    ends, autocasts = [*_ends(nodes), len(nodes)], list[fx.Node]()
    starts = [0, *ends[:-1]]
    return [
        _piece(whole, nodes[a:b], symbols, autocasts) for a, b in zip(starts, ends, strict=True)
    ]


def name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def tensor_leaves(value: object) -> list[Tensor]:
    return [leaf for leaf in _torch_private.tree_leaves(value) if isinstance(leaf, Tensor)]


def _is_heavy(node: fx.Node) -> bool:
    if not node.op.startswith("call_"):
        return False
    if name_of(node) in _HEAVY_WITH_WEIGHT:
        operands = tensor_leaves(list(map(compiling.example, node.all_input_nodes)))
        return any(t.dim() <= 2 or isinstance(t, torch.nn.Parameter) for t in operands)
    return isinstance(node.target, compiling.HigherOrderOp) or bool(_HEAVY.fullmatch(name_of(node)))


def changed_storages(node: fx.Node) -> set[int]:
    """Those of its results that something in the graph writes to."""
    tensors = tensor_leaves(compiling.example(node))
    plain = (t for t in tensors if t.layout is torch.strided and not t.is_inference())
    return {_private.storage_identity(t) for t in plain if _torch_private.version(t)}


def _bind_symbols(graph: fx.Graph) -> dict[Any, fx.Node]:
    """The input that gives each size that varies. It replaces other nodes with that value."""
    symbols: dict[Any, fx.Node] = {}
    for node in graph.nodes:
        if isinstance(value := compiling.example(node), torch.SymInt):
            if node.op == "placeholder":
                symbols.setdefault(compiling.symbolic(value), node)
            elif compiling.symbolic(value) in symbols:
                node.replace_all_uses_with(symbols[compiling.symbolic(value)])
    return symbols


def _gather_siblings(graph: fx.Graph) -> None:
    """Moves products of one tensor next to each other, as those for q, k and v are."""
    latest: fx.Node | None = None
    for node in list(graph.nodes):
        if _is_heavy(node):
            if latest is not None and _are_siblings(latest, node):
                latest.append(node)
            latest = node
        elif node.op.startswith("call_") and (
            compiling.example(node) is None or changed_storages(node)
        ):
            latest = None  # It may change a weight, or a global state as autocast does.


def _are_siblings(first: fx.Node, second: fx.Node) -> bool:
    if name_of(first) != "linear" or name_of(second) != "linear":
        return False
    data, *weights = second.all_input_nodes
    is_ready = all(weight.op == "placeholder" and weight < first for weight in weights)
    is_steady = not any(map(changed_storages, second.all_input_nodes))
    return data is first.all_input_nodes[0] and is_ready and is_steady


def _ends(nodes: Sequence[fx.Node]) -> Iterator[int]:
    """One cut after each product, but past the ops that add it to an earlier activation."""
    places = {node: place for place, node in enumerate(nodes)}
    last_reads = [max((places.get(u, len(nodes)) for u in n.users), default=0) for n in nodes]
    is_allowed = _allowed_ends(nodes, last_reads)
    heavy = [place for place, node in enumerate(nodes) if _is_heavy(node)]
    for place, following in zip(heavy, [*heavy[1:], len(nodes)], strict=False):
        if following == place + 1 < len(nodes) and _are_siblings(nodes[place], nodes[following]):
            continue
        end = place + 1
        for index in range(place + 1, following):
            if name_of(nodes[index]) in ("add", "iadd", "add_") and any(
                places.get(source, -1) < place and _is_activation(source)
                for source in nodes[index].all_input_nodes
            ):
                end = index + 1
        yield from [e for e in range(end, min(following + 1, len(nodes))) if is_allowed[e]][:1]


def _is_activation(node: fx.Node) -> bool:
    value = compiling.example(node)
    return isinstance(value, Tensor) and not isinstance(value, torch.nn.Parameter)


def _allowed_ends(nodes: Sequence[fx.Node], last_reads: Sequence[int]) -> list[bool]:
    """For each node, whether a cut may come just before it."""
    last_writes: dict[int, int] = {}
    for place, node in enumerate(nodes):
        # An op that works in place returns its operand, or else nothing.
        is_silent = not tensor_leaves(compiling.example(node))
        for source in node.all_input_nodes if is_silent else [node]:
            last_writes |= dict.fromkeys(changed_storages(source), place)
    allowed, joined_until, depth, is_kernel_set = [], -1, 0, False
    for place, node in enumerate(nodes):
        allowed.append(place > joined_until and not depth and not is_kernel_set)
        if node.target is not compiling.ENTER_AUTOCAST and not _can_cross(compiling.example(node)):
            joined_until = max(joined_until, last_reads[place])
        joined_until = max([joined_until, *(last_writes[s] for s in changed_storages(node))])
        depth += compiling.nesting_change(name_of(node))
        is_kernel_set ^= name_of(node) == compiling.SETS_ATTENTION_KERNEL
    return allowed


def _can_cross(value: object) -> bool:
    """A piece takes tensors and sizes, as long as those do not depend on the data."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return isinstance(value, Tensor | torch.SymInt) and not free_unbacked_symbols(value)


def _piece(
    whole: fx.GraphModule,
    nodes: Sequence[fx.Node],
    symbols: dict[Any, fx.Node],
    autocasts: list[fx.Node],
) -> Piece:
    """`autocasts` are the blocks that are open. Each piece enters and leaves them for itself."""
    from torch.fx.experimental.symbolic_shapes import free_symbols

    own, graph = set(nodes), fx.Graph()
    read = dict.fromkeys(s for node in nodes for s in node.all_input_nodes if s not in own)
    inputs = [s for s in read if s.op != "get_attr" and s not in autocasts]
    values = [v for v in map(compiling.example, inputs) if isinstance(v, Tensor | torch.SymInt)]
    sizes = (symbols[s] for s in sorted(free_symbols(values), key=str) if s in symbols)
    inputs = list(dict.fromkeys([*sizes, *inputs]))

    copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(inputs)}
    for node in [*(s for s in read if s.op == "get_attr"), *autocasts, *nodes]:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if node.target is compiling.ENTER_AUTOCAST and node in own:
            autocasts.append(node)
        elif node.target is compiling.EXIT_AUTOCAST:
            autocasts.remove(node.all_input_nodes[0])
    for node in reversed(autocasts):
        graph.call_function(compiling.EXIT_AUTOCAST, (copies[node],))
    outputs = [n for n in nodes if not own.issuperset(n.users) and n not in autocasts]
    graph.output(tuple(copies[node] for node in outputs))

    path = compiling.module_path(next(filter(_is_heavy, nodes), nodes[-1])) if nodes else ""
    # Of `L['self']._modules['layers'][0].up`, the names after the first.
    names = [n for n in re.findall(r"\w+", path.partition("]")[2]) if n != "_modules"]
    module = compiling.without_wrappers(".".join("*" if n.isdigit() else n for n in names))
    return Piece(fx.GraphModule(whole, graph), inputs, outputs, module)


def likeness(piece: Piece, inputs: Sequence[Any]) -> object:
    """Equal for pieces that can share their compiled code, as those of repeated layers do."""
    nodes = list(piece.graph.graph.nodes)
    if any(node.op in ("get_attr", "call_module") for node in nodes):
        return piece.graph
    places = {node: f"%{place}" for place, node in enumerate(nodes)}
    calls = [
        (node.target, repr(fx.map_arg((node.args, node.kwargs), places.__getitem__)))
        for node in nodes
    ]
    described = [
        (type(v), v.shape, v.stride(), v.storage_offset(), v.dtype, v.device, v.requires_grad)
        if isinstance(v, Tensor) and v.layout is torch.strided
        else v
        for v in inputs
    ]
    firsts = [next(i for i, other in enumerate(inputs) if other is v) for v in inputs]
    return tuple(calls), repr(described), tuple(firsts), torch.is_grad_enabled(), piece.module
