"""What ops and backward nodes cost: measured where possible, and guessed with caution before."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from scrimp import _torch_private
from scrimp._swap.tensor import is_offloaded
from scrimp.memory._fit._meter import Meter, can_count_memory
from scrimp.memory._fit._records import flat_results, has_storage
from scrimp.memory._fit._traits import Traits

_MOST_REMEMBERED = 8192
_TIMINGS = 3
Cost = TypeVar("Cost")


@dataclass
class OpCost:
    """Shared by all calls of an op with the same shapes and options."""

    signature: Hashable
    output_bytes: int
    scratch: int
    """What it allocates beside its outputs. Until `is_measured`, more than it is likely to."""
    unfolded_bytes: int
    is_measured: bool = False
    seconds: float = math.inf
    timings: int = 0


@dataclass(frozen=True)
class Gradient:
    """One that a node gives."""

    nbytes: int
    shares: int
    """Its storage: that of the incoming gradient with this index, or, if negative, a new one."""
    is_view: bool = False
    is_contiguous: bool = True
    is_sparse: bool = False


@dataclass
class NodeCost:
    """Shared by all backward nodes of a kind with the same shapes."""

    gradients: list[Gradient | None]
    extra: int
    """How far memory rises while it runs, as far as is certain."""
    doubt: int
    """How much further it might."""
    incoming: list[int]
    is_measured: bool = False
    seconds: float = 0.0


class Costs:
    """Outlives steps, so that a new shape needs to measure only what is new in it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._known: OrderedDict[Hashable, Any] = OrderedDict()
        self.doubt_needed: dict[str, float] = {}
        """For each kind of node, the largest share of its doubt that has come true."""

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
        meter = Meter(self.device)
        try:
            result = traits.call(*args, **kwargs)
        finally:
            seconds, rise = meter.stop()
        cost.seconds, cost.timings = min(cost.seconds, seconds), cost.timings + 1
        if rise is not None:
            cost.output_bytes = 0 if traits.written else _storage_bytes(result)
            # An offloaded weight may have been fetched beforehand.
            loaded = sum(t.nbytes for t in _tensors(args) if is_offloaded(t))
            scratch = max(0, rise - cost.output_bytes, loaded if cost.output_bytes else 0)
            cost.scratch = max(scratch, cost.scratch if cost.is_measured else 0)
            cost.is_measured = True
        return result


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


def _tensors(arguments: Any) -> list[Tensor]:
    return [item for item in flat_results(arguments) if isinstance(item, Tensor)]


def _storage_bytes(result: Any) -> int:
    return sum(t.untyped_storage().nbytes() for t in _tensors(result) if has_storage(t))


def _guess(signature: Hashable, traits: Traits, args: Any, kwargs: dict[str, Any]) -> OpCost:
    tensors = [t for t in _tensors((args, list(kwargs.values()))) if t.layout is torch.strided]
    inputs = sum(t.nbytes for t in tensors)
    outputs = 0 if traits.written else _predicted_bytes(traits, args, kwargs, 2 * inputs)
    unfolded = 0
    if "convolution" in traits.name and len(args) > 6 and args[1].dim() > 2:
        # Where no library serves it, a convolution copies each input element once for each tap.
        data, weight = args[:2]
        if data.is_cpu and data.dtype != torch.float32:
            unfolded = (outputs if args[6] is True else data.nbytes) * math.prod(weight.shape[2:])
    is_pointwise = torch.Tag.pointwise in traits.func.tags and len({t.dtype for t in tensors}) == 1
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
        elif not _tensors(args):
            return otherwise
        return _storage_bytes(traits.call(*args, **kwargs))
    except Exception:
        # It has no meta kernel, or its size depends on values, or the real op is about to raise.
        return otherwise


def import_meta_kernels() -> None:
    """The first one imports much of torch, which must not happen inside a budget."""
    torch.empty(1, device="meta").add(torch.empty(1, device="meta"))
