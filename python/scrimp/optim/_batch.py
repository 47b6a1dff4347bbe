"""Gathers parameters into calls of the step kernel."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

import torch
from torch import Tensor

from scrimp import _ops
from scrimp._layout import Staging, ordered, require_supported
from scrimp.optim import _shards, _state
from scrimp.optim._rule import Group, Rule
from scrimp.optim._state import State

Entry = tuple[int, Tensor, Tensor, State]
"""A parameter's number among all, the parameter, its gradient and its state."""

_PLAIN_TYPES = (torch.nn.Parameter, Tensor)


class Batch:
    """The parameters of one group, on one device, that have a gradient."""

    def __init__(self, rule: Rule, group: Group) -> None:
        self.rule, self.group = rule, group
        self.call = rule.call(group)
        self.slots = rule.active_slots(group)
        self.gradients: list[Tensor] = []
        self.counters: list[Tensor] = []
        # For the gradients that are shards, by position: where the other shards are.
        self.process_groups: dict[int, tuple[Hashable, ...]] = {}
        self._columns = [(slot.name, self.call.state[slot.position]) for slot in self.slots]
        self._names = {"step", *(slot.name for slot in self.slots)}
        self._staging = Staging()
        self._row_copies: list[tuple[Tensor, tuple[Tensor, ...], Tensor]] = []
        self._sharded: list[Tensor] = []

    def add(self, entries: Iterable[Entry]) -> None:
        # Models have thousands of parameters, so this loop is lean, and the usual kind of
        # parameter is passed on without a new view.
        call, names, columns = self.call, self._names, self._columns
        bits, strided, float_types = call.state_bits, torch.strided, _ops.FLOAT_TYPES
        for key, param, gradient, state in entries:
            if (
                type(param) in _PLAIN_TYPES
                and state.get("bits", 32) == bits
                and names <= state.keys()
                and "order" not in state
                and _state.is_counter_for(state["step"], param)
                and gradient.layout is strided
                and param.dtype in float_types
                and param.is_contiguous()
                and gradient.is_contiguous()
            ):
                call.weights.append(param)
                call.starts.append(0)
                self.gradients.append(gradient)
                for name, column in columns:
                    column.append(state[name])
            else:
                self._add_unusual(key, param, gradient, state)
            call.keys.append(key)
            self.counters.append(state["step"])

    def _add_unusual(self, key: int, param: Tensor, gradient: Tensor, state: State) -> None:
        require_supported(param, f"parameter {key}", allow_complex=True)
        if gradient.is_sparse:
            if self.rule.sparse_error:
                raise RuntimeError(self.rule.sparse_error)
            if self.group["weight_decay"] != 0:
                raise RuntimeError("weight_decay option is not compatible with sparse gradients")
        _state.complete(state, param, self.rule, self.group)
        self.call.starts.append(_shards.first_index(param))
        bits, order = self.call.state_bits, _state.order_of(state, param)
        if gradient.is_sparse:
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
        _ops.step(
            self.call,
            self.gradients,
            self.counters,
            stochastic=self.group["stochastic_rounding"],
            grad_norm=grad_norm,
            loss_scale=loss_scale,
            found_inf=found_inf,
        )
        self._staging.write_back()
        for whole, rows, values in self._row_copies:
            whole[rows] = values
        # A DTensor's version counter is not its shard's.
        torch.autograd.graph.increment_version(self._sharded)


def gather(rule: Rule, groups: Iterable[Group], states: Mapping[Tensor, State]) -> list[Batch]:
    """A batch for each group and device. Checks every parameter, and changes no weight."""
    batches: list[Batch] = []
    first_key = 0
    for group in groups:
        by_device: defaultdict[int, list[Entry]] = defaultdict(list)
        for key, param in enumerate(group["params"], first_key):
            gradient = param.grad
            if gradient is not None:
                by_device[param.get_device()].append((key, param, gradient, states[param]))
        for entries in by_device.values():
            batches.append(Batch(rule, group))
            batches[-1].add(entries)
        first_key += len(group["params"])
    return batches


def gradient_norm(batches: Iterable[Batch]) -> Tensor | None:
    """The float64 norm of all the gradients, other ranks' shards included, in one read of them."""
    parts: dict[tuple[torch.device, tuple[Hashable, ...]], list[Tensor]] = {}
    for batch in batches:
        device = batch.gradients[0].device
        for i, gradient in enumerate(batch.gradients):
            parts.setdefault((device, batch.process_groups.get(i, ())), []).append(gradient)
    total = None
    for (device, process_groups), gradients in parts.items():
        part = _shards.sum_over(_ops.sum_squares(gradients, device), process_groups)
        total = part if total is None else total + part.to(total.device)
    return None if total is None else total.sqrt()
