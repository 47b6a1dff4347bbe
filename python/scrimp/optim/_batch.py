"""Gathers parameters into calls of the step kernel."""

from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from scrimp import _ops
from scrimp._C import Lister
from scrimp._layout import Staging, ordered, require_supported
from scrimp._swap.tensor import is_offloaded
from scrimp.optim import _eager, _edits, _shards, _state, _streaming
from scrimp.optim._eager import EagerBatch
from scrimp.optim._listed import ListedBatch, lister_for
from scrimp.optim._rule import Group, Rule
from scrimp.optim._state import State

_PLAIN_TYPES = (torch.nn.Parameter, Tensor)
# It has no gradient, so the lister passes over it and only counts its number.
_SKIPPED = torch.empty(0, device="cpu")


class Batch:
    """Parameters of one group and device that the kernel steps, whatever their layout or state."""

    def __init__(self, rule: Rule, group: Group) -> None:
        self.rule, self.group = rule, group
        self.call = rule.call(group)
        self.slots = rule.active_slots(group)
        self.gradients: list[Tensor] = []
        self.counters: list[Tensor] = []
        # For the gradients that are shards, by position: where the other shards are.
        self.process_groups: dict[int, tuple[Hashable, ...]] = {}
        self._columns = [(slot.name, self.call.state[slot.position]) for slot in self.slots]
        self._states: list[State] = []
        self._staging = Staging()
        self._row_copies: list[tuple[Tensor, tuple[Tensor, ...], Tensor]] = []
        self._sharded: list[Tensor] = []
        self._is_streamed = False

    def add(self, key: int, param: Tensor, gradient: Tensor, state: State) -> None:
        require_supported(param, f"parameter {key}", allow_complex=True)
        _edits.complete(state, param, self.rule, self.group, key)
        self._states.append(state)
        self.counters.append(state["step"])
        self.call.keys.append(key)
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
        self._step(grad_norm=grad_norm, loss_scale=loss_scale, found_inf=found_inf)
        self._staging.write_back()
        for whole, rows, values in self._row_copies:
            whole[rows] = values
        if _state.is_packed(self.call.state_bits):
            # Under a dispatch mode, the kernel's own writes may count as edits.
            names = [slot.name for slot in self.slots]
            for state in self._states:
                _edits.forget_edits(state, names)
        # A DTensor's version counter is not its shard's.
        torch.autograd.graph.increment_version(self._sharded)

    def _step(self, **scales: Any) -> None:
        kernel = partial(_ops.step, stochastic=self.group["stochastic_rounding"], **scales)
        self._launch(kernel, self.call, self.gradients, self.counters)

    def _launch(
        self,
        kernel: _streaming.Kernel,
        call: _ops.RuleCall,
        gradients: list[Tensor],
        counters: list[Tensor],
    ) -> None:
        if self._is_streamed:
            _streaming.step(call, gradients, counters, kernel)
        else:
            kernel(call, gradients, counters)


AnyBatch = Batch | ListedBatch | EagerBatch


def gather(rule: Rule, groups: Iterable[Group], states: Mapping[Tensor, State]) -> list[AnyBatch]:
    """The batches of all groups. Checks every parameter, and changes no weight."""
    batches: list[AnyBatch] = []
    lister, first_key = lister_for(states), 0
    for group in groups:
        batches += batches_for(rule, group, group["params"], first_key, states, lister)
        first_key += len(group["params"])
    return batches


def batches_for(
    rule: Rule,
    group: Group,
    params: list[Tensor],
    first_key: int,
    states: Mapping[Tensor, State],
    lister: Lister | None,
) -> list[AnyBatch]:
    """For consecutive parameters of one group, those batches that have anything to step."""
    rule = rule.for_group(group)
    lister = None if rule.batch_type else lister
    if lister and (listed := ListedBatch.of(rule, group, params, first_key, lister)):
        return [listed] if listed.gradients else []
    by_device: dict[int, list[tuple[int, Tensor, Tensor, State]]] = {}
    for key, param in enumerate(params, first_key):
        if (gradient := param.grad) is not None:
            entry = key, param, gradient, states[param]
            by_device.setdefault(param.get_device(), []).append(entry)
    batches: list[AnyBatch] = []
    for entries in by_device.values():
        # A few unusual parameters need not keep the others from being listed.
        usual = {entry[0] for entry in entries if _looks_usual(*entry[1:])} if lister else set()
        if lister and usual:
            chosen = [p if key in usual else _SKIPPED for key, p in enumerate(params, first_key)]
            if listed := ListedBatch.of(rule, group, chosen, first_key, lister):
                batches.append(listed)
                entries = [entry for entry in entries if entry[0] not in usual]
        fused, eager = (rule.batch_type or Batch)(rule, group), EagerBatch(rule, group)
        for key, param, gradient, state in entries:
            rule.check_param(param, is_stepping=True)
            if gradient.is_sparse:
                _require_sparse_support(rule, group)
            (eager if _eager.is_eager(param, group) else fused).add(key, param, gradient, state)
        batches += [batch for batch in (fused, eager) if batch.gradients]
    return batches


def _looks_usual(param: Tensor, gradient: Tensor, state: State) -> bool:
    return (
        type(param) in _PLAIN_TYPES
        and "step" in state
        and "order" not in state
        and param.dtype in _ops.FLOAT_TYPES
        and param.is_contiguous()
        and gradient.is_contiguous()  # A sparse one is not.
    )


def _require_sparse_support(rule: Rule, group: Group) -> None:
    if rule.sparse_error:
        raise RuntimeError(rule.sparse_error)
    if group["weight_decay"] != 0:
        raise RuntimeError("weight_decay option is not compatible with sparse gradients")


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
