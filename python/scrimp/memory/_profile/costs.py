"""What ops and backward nodes cost: guessed on the high side, until they can be measured."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from scrimp import _cuda, _torch_private
from scrimp._layout import element_span
from scrimp._swap.tensor import is_offloaded, is_read_in_windows
from scrimp._tape import has_storage
from scrimp._torch_private import recording as _private
from scrimp._torch_private.compiling import call_node
from scrimp.memory._profile.meter import Meter, can_count_memory, measured
from scrimp.memory._profile.ops import Traits, tensors_of
from scrimp.memory._profile.trace import Gradient, NodeCost, OpCost, TracedNode

_MOST_REMEMBERED = 8192
_TIMINGS = 3
Cost = TypeVar("Cost")
Gradients = Sequence[Tensor | None]


class Costs:
    """Owns every `OpCost` and `NodeCost` of one device, and alone changes them.

    A cost starts as a guess, and is replaced by measurements as its op or node runs. The table
    outlives steps, so a new shape has to measure only what is new in it.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._known: OrderedDict[Hashable, Any] = OrderedDict()
        # For each name of node, the most of its guessed uncertainty that any has really used.
        self._share_used: dict[str, float] = {}

    def lookup(self, signature: Hashable, guess: Callable[[], Cost]) -> Cost:
        if signature not in self._known:
            self._known[signature] = guess()
            if len(self._known) > _MOST_REMEMBERED:
                self._known.popitem(last=False)
        self._known.move_to_end(signature)
        cost: Cost = self._known[signature]
        return cost

    def of_op(self, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpCost:
        signature = traits, _signature(args), _signature(tuple(kwargs.values()))
        return self.lookup(signature, lambda: _guess(signature, traits, args, kwargs))

    def run(self, cost: OpCost, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs the op, and measures it while there is something to learn."""
        is_known = cost.is_measured or not can_count_memory(self.device)
        if is_known and cost.timings >= _TIMINGS:
            return traits.call(*args, **kwargs)
        result, seconds, rise = measured(lambda: traits.call(*args, **kwargs), self.device)
        cost.seconds, cost.timings = min(cost.seconds, seconds), cost.timings + 1
        if rise is not None and self._is_typical(cost):
            cost.output_bytes = 0 if traits.written else _storage_bytes(result)
            # An offloaded weight may have been fetched beforehand.
            loaded = sum(t.nbytes for t in tensors_of(args) if is_offloaded(t))
            loaded *= not (traits.name == "embedding" and is_read_in_windows(args[0]))
            scratch = max(0, rise - cost.output_bytes, loaded if cost.output_bytes else 0)
            cost.scratch = max(scratch, cost.scratch if cost.is_measured else 0)
            cost.is_measured = True
        return result

    def _is_typical(self, cost: OpCost | NodeCost) -> bool:
        """Whether the run just measured counts. On a GPU the first of each signature does not.

        That one may allocate cuBLAS's workspace, or let cuDNN try each of its algorithms.
        """
        was_warm, cost.is_warm = cost.is_warm, True
        return was_warm or not _cuda.is_gpu(self.device)

    def uncertainty(self, node: TracedNode) -> int:
        """Less than was guessed, if nodes of its name have needed less at other sizes."""
        if node.cost is None or node.cost.is_measured:
            return node.cost.uncertainty if node.cost else 0
        used = self._share_used.get(node.name)
        # A convolution's algorithm changes with its size.
        least = 1.0 if "Convolution" in node.name else 0.0
        return int(node.cost.uncertainty * (1 if used is None else max(least, 1.25 * used)))

    def measure_as_it_runs(
        self, node: Any, traced: TracedNode, prepare: Callable[..., None]
    ) -> None:
        """`prepare(stage)` makes the node's tensors first, so that no replay is measured."""
        meters: list[Meter] = []
        # A compiled node lets go of what it saved before it returns. torch's allocator would print
        # a warning if that were freed while the meter runs.
        saved: list[object] = []

        def before(_: Gradients) -> None:
            prepare(traced.stage)
            saved[:] = _private.packed_by(_private.running_node())
            meters[:] = [Meter(self.device)]
            meters[0].start()

        def after(given: Gradients, taken: Gradients) -> None:
            seconds, rise = meters.pop().stop()
            saved.clear()
            self._note(traced, seconds, rise, given, taken)

        node.register_prehook(before)
        node.register_hook(after)

    def rehearse(self, node: Any, traced: TracedNode) -> None:
        """Runs one of torch's own nodes on zeros, which has no effect but to tell its cost."""
        assert traced.cost is not None
        cost, was_warm = traced.cost, traced.cost.is_warm
        try:
            taken = [
                torch.zeros(each.shape, dtype=each.dtype, device=each.device)
                for each in _private.gradient_metadata(node)
            ]
            with torch.no_grad():
                given, seconds, rise = measured(lambda: call_node(node, *taken), self.device)
        except RuntimeError:
            return  # It does not take zeros, or the device is full. The guess stands.
        self._note(traced, seconds, rise, given if isinstance(given, tuple) else (given,), taken)
        if cost.is_measured:
            # The real gradients may have other strides, and be copied first.
            cost.uncertainty = sum(cost.incoming)
        elif cost.is_warm and not was_warm:
            del given, taken
            self.rehearse(node, traced)

    def _note(
        self, node: TracedNode, seconds: float, rise: int | None, given: Gradients, taken: Gradients
    ) -> None:
        cost = node.cost
        assert cost is not None
        cost.seconds = seconds
        if rise is None or not self._is_typical(cost):
            return
        if cost.uncertainty and not cost.is_measured:
            used = max(0, rise - cost.extra) / cost.uncertainty
            self._share_used[node.name] = max(used, self._share_used.get(node.name, 0))
        storages = {_identity(g): slot for slot, g in enumerate(taken) if g is not None}
        gradients: list[Gradient | None] = []
        for index, (gradient, edge) in enumerate(zip(given, node.edges, strict=True)):
            if gradient is None or edge is None:
                gradients.append(None)
            elif gradient.is_sparse:
                gradients.append(Gradient(_private.sparse_bytes(gradient), ~index, is_sparse=True))
            elif not has_storage(gradient) or gradient.nbytes != edge.nbytes:
                # In a rehearsal, the engine has not yet summed or cast it.
                gradients.append(Gradient(edge.nbytes, ~index))
                rise += edge.nbytes
            else:
                shares = storages.setdefault(_identity(gradient), ~index)
                is_view = _torch_private.base(gradient) is not gradient
                gradients.append(
                    Gradient(_held_bytes(gradient), shares, is_view, gradient.is_contiguous())
                )
        if not cost.is_measured or rise >= cost.extra:
            cost.gradients, cost.extra = gradients, rise
        cost.incoming = [
            _held_bytes(gradient)
            if gradient is not None and has_storage(gradient) and guess
            else guess
            for gradient, guess in zip(taken, cost.incoming, strict=True)
        ]
        cost.uncertainty, cost.is_measured = 0, True


def _identity(gradient: Tensor) -> int:
    return _private.storage_identity(gradient) if has_storage(gradient) else id(gradient)


def _held_bytes(gradient: Tensor) -> int:
    base = _torch_private.base(gradient)
    return len(element_span(base)) * base.itemsize if has_storage(base) else gradient.nbytes


def _signature(argument: Any) -> Hashable:
    if isinstance(argument, Tensor):
        if argument.is_nested:
            return None
        strides = argument.stride() if argument.layout is torch.strided else None
        return argument.shape, strides, argument.dtype, type(argument)
    if isinstance(argument, list | tuple):
        return tuple(map(_signature, argument))
    # Other numbers, such as a temperature, change between steps and do not change a cost.
    return argument if isinstance(argument, int | str | torch.dtype | torch.device) else None


def _storage_bytes(result: Any) -> int:
    return sum(t.untyped_storage().nbytes() for t in tensors_of(result) if has_storage(t))


def _guess(signature: Hashable, traits: Traits, args: Any, kwargs: dict[str, Any]) -> OpCost:
    tensors = [t for t in tensors_of((args, list(kwargs.values()))) if t.layout is torch.strided]
    inputs = sum(t.nbytes for t in tensors)
    outputs = 0 if traits.written else _predicted_bytes(traits, args, kwargs, 2 * inputs)
    unfolded = 0
    if "convolution" in traits.name and len(args) > 6 and args[1].dim() > 2:
        # Where no library serves it, a convolution copies each input element once for each tap.
        data, weight = args[:2]
        if data.is_cpu and data.dtype != torch.float32:
            unfolded = (outputs if args[6] is True else data.nbytes) * math.prod(weight.shape[2:])
    is_pointwise = traits.is_pointwise and len({t.dtype for t in tensors}) == 1
    is_lean = (is_pointwise or traits.makes_blanks) and not any(map(is_offloaded, tensors))
    return OpCost(signature, outputs, 0 if is_lean else inputs + outputs + unfolded, unfolded)


def _predicted_bytes(traits: Traits, args: Any, kwargs: dict[str, Any], otherwise: int) -> int:
    if not traits.is_aten:
        return otherwise

    def on_meta(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    try:
        args, kwargs = _torch_private.tree_map_only(Tensor, on_meta, (args, dict(kwargs)))
        if "device" in kwargs:
            kwargs |= {"device": torch.device("meta"), "pin_memory": None}
        elif not tensors_of(args):
            return otherwise
        return _storage_bytes(traits.call(*args, **kwargs))
    except Exception:
        # It has no meta kernel, or its size depends on values, or the real op is about to raise.
        return otherwise


def import_meta_kernels() -> None:
    """The first meta op imports much of torch, which must not happen inside a budget."""
    torch.empty(1, device="meta").add(torch.empty(1, device="meta"))
