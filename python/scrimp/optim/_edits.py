"""Makes a parameter's state ready for the kernel, whatever has been done to it since the last step.

People clear `optimizer.state`, replace a moment by `zeros_like(p)`, set the step to a number, or
cast and move the model. What has a meaning is converted. The rest raises ValueError.
"""

import math
from numbers import Real

import torch
from torch import Tensor

from scrimp._layout import memory_order
from scrimp._torch_private import version
from scrimp.optim import _shards, _state
from scrimp.optim._rule import Group, Rule, State

_START_AFRESH = "delete the parameter's entry in optimizer.state to start afresh"


def complete(state: State, param: Tensor, rule: Rule, group: Group, number: int) -> None:
    """Creates or converts whatever the group's options now need, at the width that they ask for."""
    if _is_ready(state, param, rule, group):
        return
    check(state, param, rule, number)
    bits, dtype = group["state_bits"], _state.stored_dtype(param, group["state_bits"])
    arrays = [state[slot.name] for slot in _state.present_slots(state, rule)]
    is_new = not arrays and (
        "step" not in state
        or rule.active_slots(group)
        or (_state.is_packed(bits) and is_edited(state.get("shape")))
    )
    if (
        is_new
        or state.get("bits", 32) != bits
        or any(
            (array.dtype, array.device, array.layout) != (dtype, param.device, torch.strided)
            or _state.is_misplaced(array, group)
            for array in arrays
        )
    ):
        _state.replace(state, _state.converted(state, param, rule, group, bits))
    elif not _is_counter_for(state.get("step"), param):
        state["step"] = _state.new_counter(param, _state.count_of(state, rule))
    for slot in rule.active_slots(group):
        if state.get(slot.name) is None:
            flat = _state.new_flat(slot, group, _state.local_size(param), param.device)
            state[slot.name] = _state.stored(flat, param, bits, _state.order_of(state, param))
            if slot.restarts_count:
                state["step"].zero_()


def _is_ready(state: State, param: Tensor, rule: Rule, group: Group) -> bool:
    """The usual case, which has to be quick: nothing is missing, and nothing was edited."""
    bits = group["state_bits"]
    if state.get("bits", 32) != bits or not _is_counter_for(state.get("step"), param):
        return False
    dtype, device, is_packed = (
        _state.stored_dtype(param, bits),
        param.device,
        _state.is_packed(bits),
    )
    shape = _state.packed_shapes(param, bits)[0] if is_packed else param.shape
    for slot in rule.active_slots(group):
        array = state.get(slot.name)
        if (
            not isinstance(array, Tensor)
            or array.dtype is not dtype
            or array.shape != shape
            or array.device != device
            or array.is_sparse
            or (is_packed and is_edited(array))
            or _state.is_misplaced(array, group)
        ):
            return False
    return True


def needs_repair(state: State, param: Tensor, rule: Rule) -> bool:
    """Whether it was edited in a way that would keep a checkpoint of it from loading."""
    bits, step = state.get("bits", 32), state.get("step")
    required = [state.get(slot.name) for slot in rule.slots if not slot.optional]
    if required and any(value is None for value in (step, *required)):
        return True
    if isinstance(step, Tensor) and step.dim() > 0:
        return True
    arrays = [state[slot.name] for slot in _state.present_slots(state, rule)]
    if _state.is_packed(bits):
        return any(map(is_edited, (*arrays, state.get("shape")))) or any(
            array.dtype != torch.uint8 for array in arrays
        )
    dtypes = _state.stored_dtype(param, bits), param.dtype if bits == 32 else None
    return any(getattr(array, "dtype", None) not in dtypes for array in arrays)


def check(state: State, param: Tensor, rule: Rule, number: int) -> None:
    """Raises unless each array can be read as the parameter's, and repairs what describes them."""
    name, slots = f"the state of parameter {number}", _state.present_slots(state, rule)
    step = state.get("step")
    if step is None and any(not slot.optional for slot in slots):
        raise ValueError(f'{name} has moments but no "step"; set that to a count, such as 0')
    if step is not None and not _is_counter_for(step, param) and not is_count(step):
        raise ValueError(f"{name} has step {step!r}; set it to one count from 0 up")
    packed = []
    for slot in slots:
        array = state[slot.name]
        if not isinstance(array, Tensor):
            raise ValueError(f"{name} has {slot.name}={array!r}; set it to a tensor, or delete it")
        if array.dtype == torch.uint8:
            packed.append(slot.name)
        elif not _has_values_for(array, param):
            raise ValueError(
                f"{name} has {slot.name} of shape {tuple(array.shape)} and {array.dtype}, but the "
                f"parameter has {tuple(param.shape)} and {param.dtype}. Give it values in the "
                f"parameter's shape, which unpack_state() returns, or {_START_AFRESH}"
            )
    if packed:
        _check_packed(state, packed, param, name)


def is_count(step: object) -> bool:
    if isinstance(step, Tensor) and step.numel() == 1:
        step = step.item()
    return isinstance(step, Real) and 0 <= float(step) < math.inf


def is_edited(array: object) -> bool:
    """Whether packed bytes were changed in place by anyone but the kernels, or are missing."""
    return not isinstance(array, Tensor) or (not array.is_inference() and version(array) != 0)


def forget_edits(state: State, keys: list[str]) -> None:
    for key in keys:
        if is_edited(state[key]):
            state[key] = state[key].data  # The same memory, with a new version counter.


def _check_packed(state: State, keys: list[str], param: Tensor, name: str) -> None:
    # A loop over an entry's tensors zeroes "shape" too, and one that keeps only them drops "bits".
    was_all_written = is_edited(state.get("shape"))
    widths = [state["bits"]] if _state.is_packed(state.get("bits", 32)) else [8, 4]
    shapes = {tuple(state[key].shape) for key in keys}
    fitting = [bits for bits in widths if shapes == {_state.packed_shapes(param, bits)[0]}]
    saved_shape = torch.as_tensor(state.get("shape", 0)) if was_all_written else None
    if not fitting or (
        saved_shape is not None and saved_shape.any() and saved_shape.tolist() != [*param.shape]
    ):
        raise ValueError(
            f"{name} is packed for another shape than the parameter's {tuple(param.shape)}. Edit "
            f"what unpack_state() returns before resizing a parameter, or {_START_AFRESH}"
        )
    for key in () if was_all_written else keys:
        if is_edited(state[key]) and _shards.local(state[key]).any():
            raise ValueError(
                f"{name} has {fitting[0]}-bit codes in {key}, not its values, and they were edited "
                "in place. Only zero_() means the same for both: make other edits to what "
                f"optimizer.unpack_state(param) returns. To go on now, {_START_AFRESH}"
            )
    if was_all_written or state.get("bits") != fitting[0]:
        has_order = "bits" in state or "order" in state
        order = _state.order_of(state, param) if has_order else memory_order(_shards.local(param))
        _state.replace(state, _state.described(param, fitting[0], order))
    forget_edits(state, keys)


def _has_values_for(array: Tensor, param: Tensor) -> bool:
    if array.is_complex():
        return param.is_complex() and array.shape == param.shape
    pair = (2,) if param.is_complex() else ()
    return array.is_floating_point() and array.shape == (*param.shape, *pair)


def _is_counter_for(step: object, param: Tensor) -> bool:
    """Other code may have set it: ZeroRedundancyOptimizer, for one, moves it to the CPU."""
    return (
        type(step) is Tensor
        and step.dtype is torch.float32
        and step.dim() == 0
        and step.get_device() == param.get_device()
    )
