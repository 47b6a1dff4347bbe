"""One parameter's optimizer state, at any width. docs/formats.md describes it.

At 32 and 16 bits an array has the parameter's shape; at 8 and 4 it is packed bytes. Beside the
arrays and "step" stand "bits" unless it is 32, "shape" if packed, and "order" if the elements do
not lie in the usual order.
"""

from typing import Any

import torch
from torch import Tensor

from scrimp import _ops
from scrimp._layout import Order, memory_order, ordered, unflatten_like
from scrimp._swap.cell import Store, state_store
from scrimp._swap.port import SMALLEST_SWAPPED, as_place, require_usable, saves_memory
from scrimp._swap.tensor import is_offloaded, offloaded, repeated
from scrimp.optim import _shards
from scrimp.optim._rule import Group, Rule, Slot

State = dict[str, Any]

WINDOW = 1 << 20
"""The most elements of offloaded state that one call of the kernel takes."""

_SCALE_BYTES_PER_BLOCK = 16
_MOST_DIMS = 64


def is_packed(bits: int) -> bool:
    return bits < 16


def flat_dtype(bits: int) -> torch.dtype:
    return {32: torch.float32, 16: torch.bfloat16}.get(bits, torch.uint8)


def flat_length(size: int, bits: int) -> int:
    """The length of the flat tensor that holds `size` elements."""
    if not is_packed(bits):
        return size
    return _ops.block_count(size) * (_ops.BLOCK * bits // 8 + _SCALE_BYTES_PER_BLOCK)


def convert_flat(flat: Tensor, from_bits: int, to_bits: int, size: int, signed: bool) -> Tensor:
    """A copy at another width, or at the same."""
    if from_bits == to_bits:
        return flat.clone()
    target = flat.new_empty(flat_length(size, to_bits), dtype=flat_dtype(to_bits))
    _ops.convert_state(flat, from_bits, target, to_bits, size, signed)
    return target


def checked_place(group: Group) -> str | None:
    """The group's `offload` as plain text, which any checkpoint can hold."""
    if group["offload"] is None:
        return None
    place = as_place(group["offload"], "offload")
    require_usable(place)
    return place


def store_for(group: Group, device: torch.device) -> Store | None:
    if group["offload"] is None:
        return None
    place = as_place(group["offload"], "offload")
    return state_store(place) if saves_memory(place, device) else None


def _store_for_array(group: Group, nbytes: int, device: torch.device) -> Store | None:
    store = store_for(group, device)
    return store if nbytes >= SMALLEST_SWAPPED else None


def placed(flat: Tensor, group: Group) -> Tensor:
    """A new array, moved to where the group keeps its state."""
    store = _store_for_array(group, flat.nbytes, flat.device)
    return flat if store is None else offloaded(flat, store)


def is_misplaced(array: Tensor, group: Group) -> bool:
    """Whether it should be offloaded and is not, as after unpickling."""
    array = _shards.local(array)
    return not is_offloaded(array) and bool(_store_for_array(group, array.nbytes, array.device))


def new_flat(slot: Slot, group: Group, size: int, device: torch.device) -> Tensor:
    length, dtype = flat_length(size, group["state_bits"]), flat_dtype(group["state_bits"])
    store = _store_for_array(group, length * dtype.itemsize, device)
    if store is None:
        return _initial_values(slot, group, size, device)
    return repeated(_initial_values(slot, group, min(size, WINDOW), device), length, store)


def _initial_values(slot: Slot, group: Group, size: int, device: torch.device) -> Tensor:
    bits = group["state_bits"]
    initial = float(group[slot.initial_key]) if slot.initial_key else 0.0
    if not is_packed(bits) or initial == 0:
        length = flat_length(size, bits)
        return torch.full((length,), initial, dtype=flat_dtype(bits), device=device)
    block = torch.full((_ops.BLOCK,), initial, dtype=torch.float32, device=device)
    return convert_flat(block, 32, bits, _ops.BLOCK, slot.signed).repeat(_ops.block_count(size))


def order_of(state: State, param: Tensor) -> Order:
    # Kept as the digits of a number, since distributed checkpoint cannot flatten a tuple.
    if "order" not in state:
        return ()
    return tuple(state["order"] // _MOST_DIMS**place % _MOST_DIMS for place in range(param.dim()))


def local_size(param: Tensor) -> int:
    return _shards.local(param).numel() * (2 if param.is_complex() else 1)


def packed_shapes(param: Tensor, bits: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape of a packed array, and that of this rank's part of it."""
    if not _shards.is_dtensor(param):
        shape = (flat_length(local_size(param), bits),)
        return shape, shape
    length, grid = flat_length(_shards.largest_shard(param), bits), _shards.shard_grid(param)
    return (*grid, length), (*[1] * len(grid), length)


def kernel_view(array: Tensor, param: Tensor, bits: int, order: Order) -> Tensor:
    """The stored array as the kernels take it."""
    array = _shards.local(array)
    if is_packed(bits):
        return array.reshape(-1)[: flat_length(local_size(param), bits)]
    return ordered(array, order)


def _stored(flat: Tensor, param: Tensor, bits: int, order: Order) -> Tensor:
    """The reverse of `kernel_view`."""
    if not is_packed(bits):
        shard = unflatten_like(flat, _shards.local(param), order)
        if param.is_complex() and bits == 32:
            shard = torch.view_as_complex(shard)
        return _shards.spread_like(shard, param)
    if not _shards.is_dtensor(param):
        return flat
    padding = flat_length(_shards.largest_shard(param), bits) - flat.numel()
    return _shards.spread_bytes(torch.nn.functional.pad(flat, (0, padding)), param)


def _without_arrays(param: Tensor, bits: int, order: Order, step: float | Tensor) -> State:
    # On the device, so that a step can be skipped or captured without the host knowing.
    counter = torch.zeros((), dtype=torch.float32, device=param.device)
    state: State = {"step": counter.add_(step.to(counter) if isinstance(step, Tensor) else step)}
    if bits != 32:
        state["bits"] = bits
    if is_packed(bits):
        state["shape"] = torch.tensor(param.shape, dtype=torch.int64, device=param.device)
    if order:
        state["order"] = sum(dim * _MOST_DIMS**place for place, dim in enumerate(order))
    return state


def converted(state: State, param: Tensor, rule: Rule, group: Group, bits: int) -> State:
    """A copy of our state or torch's, at `bits` and where the group keeps its state."""
    old_bits = state.get("bits", 32)
    # Packed elements cannot be reordered without rounding them again.
    order = order_of(state, param) if is_packed(old_bits) else memory_order(_shards.local(param))
    slots = [slot for slot in rule.slots if state.get(slot.name) is not None]
    # torch's SGD counts nothing: all that matters to it is whether the buffer has begun.
    result = _without_arrays(param, bits, order, state.get("step", float(bool(slots))))
    for slot in slots:
        array = state[slot.name].detach()
        array = array.to_dense() if array.is_sparse else array
        flat = kernel_view(array, param, old_bits, order).to(param.device).reshape(-1)
        flat_bits = old_bits if is_packed(old_bits) else 32
        flat = flat.to(flat_dtype(flat_bits)).contiguous()
        flat = convert_flat(flat, flat_bits, bits, local_size(param), slot.signed)
        result[slot.name] = _stored(placed(flat, group), param, bits, order)
    return result


def _is_counter_for(step: object, param: Tensor) -> bool:
    """Other code may have set it: ZeroRedundancyOptimizer, for one, moves it to the CPU."""
    return (
        type(step) is Tensor
        and step.dtype is torch.float32
        and step.get_device() == param.get_device()
    )


def complete(state: State, param: Tensor, rule: Rule, group: Group) -> None:
    """Creates whatever state the group's options now need, at the width that they ask for."""
    bits = group["state_bits"]
    if not state:
        state.update(_without_arrays(param, bits, memory_order(_shards.local(param)), 0.0))
    elif (
        state.get("bits", 32) != bits
        or not _is_counter_for(state.get("step"), param)
        or any(
            is_misplaced(state[s.name], group) for s in rule.slots if state.get(s.name) is not None
        )
    ):
        replacement = converted(state, param, rule, group, bits)
        for key in ("bits", "shape", "order"):
            state.pop(key, None)
        state.update(replacement)
    for slot in rule.active_slots(group):
        if state.get(slot.name) is None:
            flat = new_flat(slot, group, local_size(param), param.device)
            state[slot.name] = _stored(flat, param, bits, order_of(state, param))
            if slot.restarts_count:
                state["step"].zero_()
