"""Gathers parameters into calls of the step kernel."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from scrimp import _ops
from scrimp._layout import Staging, ordered, require_supported
from scrimp._swap.tensor import is_offloaded
from scrimp.optim import _eager, _edits, _shards, _state, _streaming
from scrimp.optim._eager import EagerBatch
from scrimp.optim._listed import ListedBatch, lister_for
from scrimp.optim._rule import Group, Rule
from scrimp.optim._state import State

_PLAIN_TYPES = (torch.nn.Parameter, Tensor)


class Batch:
    """The parameters of one group, on one device, that have a gradient."""

    def __init__(self, rule: Rule, group: Group, device_index: int) -> None:
        self.rule, self.group, self._device_index = rule, group, device_index
        self.elsewhere: list[tuple[int, Tensor]] = []
        self.eager = EagerBatch(rule, group)
        self.call = rule.call(group)
        self.slots = rule.active_slots(group)
        self.gradients: list[Tensor] = []
        self.counters: list[Tensor] = []
        # For the gradients that are shards, by position: where the other shards are.
        self.process_groups: dict[int, tuple[Hashable, ...]] = {}
        self._columns = [(slot.name, self.call.state[slot.position]) for slot in self.slots]
        self._dtype = _state.flat_dtype(self.call.state_bits)
        self._is_packed = _state.is_packed(self.call.state_bits)
        self._packed_states: list[State] = []
        self._staging = Staging()
        self._row_copies: list[tuple[Tensor, tuple[Tensor, ...], Tensor]] = []
        self._sharded: list[Tensor] = []
        self._is_streamed = False

    def add(self, entries: Iterable[tuple[int, Tensor]], states: Mapping[Tensor, State]) -> None:
        """Takes those on this batch's device that have a gradient, each with its number."""
        # Models have thousands of parameters, so this loop is lean, and the usual kind of
        # parameter is passed on without a new view.
        call, columns, device = self.call, self._columns, self._device_index
        bits, float_types, float32 = call.state_bits, _ops.FLOAT_TYPES, torch.float32
        weights, starts, keys, gradients = call.weights, call.starts, call.keys, self.gradients
        is_usual_group = self.group["offload"] is None and not self.group["differentiable"]
        plain_types = _PLAIN_TYPES if is_usual_group else ()
        for key, param in entries:
            gradient = param.grad
            if gradient is None:
                continue
            if param.get_device() != device:
                self.elsewhere.append((key, param))
                continue
            state = states[param]
            counter = state.get("step")
            if (
                type(counter) is Tensor
                and type(param) in plain_types
                and state.get("bits", 32) == bits
                and "order" not in state
                and counter.dtype is float32
                and counter.is_cpu == (device < 0)
                and param.dtype in float_types
                and param.is_contiguous()
                and gradient.is_contiguous()  # A sparse one is not.
                and self._has_usual_arrays(state, param)
            ):
                weights.append(param)
                starts.append(0)
                gradients.append(gradient)
                for name, column in columns:
                    column.append(state[name])
            else:
                self._check_gradient(gradient)
                if _eager.is_eager(param, self.group):
                    self.eager.add(key, param, gradient, state)
                    continue
                self._add_unusual(key, param, gradient, state)
                counter = state["step"]
            keys.append(key)
            self.counters.append(counter)
            if self._is_packed:
                self._packed_states.append(state)

    def _has_usual_arrays(self, state: State, param: Tensor) -> bool:
        shape = param.shape
        if self._is_packed:
            shape = torch.Size([_state.flat_length(param.numel(), self.call.state_bits)])
        for name, _ in self._columns:
            array = state.get(name)
            if not (
                type(array) is Tensor
                and array.dtype is self._dtype
                and array.shape == shape
                and array.is_contiguous()
                and array.get_device() == self._device_index
            ) or (self._is_packed and _edits.is_edited(array)):
                return False
        return True

    def _check_gradient(self, gradient: Tensor) -> None:
        if gradient.is_sparse:
            if self.rule.sparse_error:
                raise RuntimeError(self.rule.sparse_error)
            if self.group["weight_decay"] != 0:
                raise RuntimeError("weight_decay option is not compatible with sparse gradients")

    def _add_unusual(self, key: int, param: Tensor, gradient: Tensor, state: State) -> None:
        require_supported(param, f"parameter {key}", allow_complex=True)
        _edits.complete(state, param, self.rule, self.group, key)
        self.call.starts.append(_shards.first_index(param))
        bits, order = self.call.state_bits, _state.order_of(state, param)
        if gradient.is_sparse:
            # The repeats of a row are about to be added up, which could overflow in fp16.
            gradient = gradient if gradient.is_complex() else gradient.float()
            # Momentum moves every row, and packed rows share their scales.
            if not _state.is_packed(bits) and not any(slot.signed for slot in self.slots):
                return self._add_rows(param, gradient.coalesce(), state)
            gradient = gradient.to_dense()
        if _shards.is_dtensor(param):
            self.process_groups[len(self.gradients)] = _shards.process_groups(param)
            self._sharded.append(param)
        self.gradients.append(ordered(_shards.local_gradient(param, gradient), order).contiguous())
        self.call.weights.append(self._staging.writable(ordered(_shards.local(param), order)))
        for name, column in self._columns:
            view = _state.kernel_view(state[name], param, bits, order)
            column.append(self._staging.writable(view))
        self._is_streamed |= self.group["offload"] is not None or is_offloaded(param)
        return None

    def _add_rows(self, param: Tensor, gradient: Tensor, state: State) -> None:
        rows = tuple(gradient.indices())
        self.gradients.append(ordered(gradient.values(), ()).contiguous())
        arrays = [(param, self.call.weights), *((state[n], column) for n, column in self._columns)]
        for array, column in arrays:
            whole = ordered(array, ())
            column.append(whole[rows].contiguous())
            self._row_copies.append((whole, rows, column[-1]))

    def run(
        self,
        grad_norm: Tensor | None = None,
        loss_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
    ) -> None:
        kernel = partial(
            _ops.step,
            stochastic=self.group["stochastic_rounding"],
            grad_norm=grad_norm,
            loss_scale=loss_scale,
            found_inf=found_inf,
        )
        if self._is_streamed:
            _streaming.step(self.call, self.gradients, self.counters, kernel)
        else:
            kernel(self.call, self.gradients, self.counters)
        self._staging.write_back()
        for whole, rows, values in self._row_copies:
            whole[rows] = values
        for state in self._packed_states:
            # Under a dispatch mode, the kernel's own writes may count as edits.
            _edits.forget_edits(state, [name for name, _ in self._columns])
        # A DTensor's version counter is not its shard's.
        torch.autograd.graph.increment_version(self._sharded)


AnyBatch = Batch | ListedBatch | EagerBatch


def gather(rule: Rule, groups: Iterable[Group], states: Mapping[Tensor, State]) -> list[AnyBatch]:
    """The batches of all groups. Checks every parameter, and changes no weight."""
    batches: list[AnyBatch] = []
    lister, first_key = lister_for(states), 0
    for group in groups:
        listed = ListedBatch.of(rule, group, first_key, lister) if lister else None
        if listed:
            batches.append(listed)
        else:
            batches += batches_for(rule, group, list(enumerate(group["params"], first_key)), states)
        first_key += len(group["params"])
    return [batch for batch in batches if batch.gradients]


def batches_for(
    rule: Rule, group: Group, entries: list[tuple[int, Tensor]], states: Mapping[Tensor, State]
) -> Iterator[Batch | EagerBatch]:
    """Sorts numbered parameters of one group by device, and by whether the kernel steps them."""
    while entries:
        batch = Batch(rule, group, entries[0][1].get_device())
        batch.add(entries, states)
        if batch.gradients:
            yield batch
        if batch.eager.gradients:
            yield batch.eager
        entries = batch.elsewhere


def gradient_norm(batches: Iterable[AnyBatch]) -> Tensor | None:
    """The float64 norm of all the gradients, other ranks' shards included, in one read of them."""
    parts: dict[tuple[torch.device, tuple[Hashable, ...], bool], list[Tensor]] = {}
    for batch in batches:
        device, is_eager = batch.gradients[0].device, isinstance(batch, EagerBatch)
        if isinstance(batch, ListedBatch):
            parts.setdefault((device, (), False), []).extend(batch.gradients)
            continue
        for i, gradient in enumerate(batch.gradients):
            kind = device, batch.process_groups.get(i, ()), is_eager
            parts.setdefault(kind, []).append(gradient)
    total = None
    for (device, process_groups, is_eager), gradients in parts.items():
        sum_squares = _eager.sum_squares if is_eager else _streaming.sum_squares
        part = _shards.sum_over(sum_squares(gradients, device), process_groups)
        total = part if total is None else total + part.to(total.device)
    return None if total is None else total.sqrt()
