"""Keeps a table in line with what users and trainers do to `param_groups` and `optimizer.state`."""

import operator
from collections.abc import MutableMapping, Sequence
from itertools import chain

import torch
from torch import Tensor

from scrimp._hooks import release_gradients
from scrimp._layout import Staging, memory_order, ordered
from scrimp.distributed import _checks
from scrimp.distributed._checkpoint.rank_state import own_share
from scrimp.distributed._checkpoint.spec import EXCHANGE_SPEC
from scrimp.distributed._comm.mesh import Mesh
from scrimp.distributed._exchange.table import ParamState, ShardTable, local_part
from scrimp.distributed._recipe import as_recipe, route_for
from scrimp.distributed._sharded.groups import ParamGroups
from scrimp.optim._state import State

States = MutableMapping[Tensor, State]


class Edits:
    """It owns a note of the parameters, options and state as they were last seen.

    Nearly always nothing has changed, and comparing identities shows that in microseconds. Call
    `adopt` before a step's vote, since it may raise, and `share_weights` and `follow_options` after
    it. In between, `unshared` has the new parameters, whose weights may differ between replicas.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._options: list[object] = []
        self._params: list[Tensor] = []
        self._groups_ends: list[int] = []
        self._seen: list[object] = []
        self.unshared: set[int] = set()
        self.copies: set[int] = set()
        """The parameters that another part of a divided model counts in the norm."""

    def adopt(self, table: ShardTable, groups: ParamGroups, states: States) -> None:
        self.adopt_parameters(table, groups, states)
        if not _are_same(_contents(states), self._seen):
            for entry in table.params.values():
                self._adopt_state(table, entry, groups, states)
            self.note(states)

    def adopt_parameters(self, table: ShardTable, groups: ParamGroups, states: States) -> None:
        """Takes on those that were added, or put in the place of others of the same kind."""
        old, params = self._params, groups.params
        if _are_same(params, old) and groups.ends == self._groups_ends:
            return
        known, common = set(map(id, old)), min(len(old), len(params))
        new = [n for n, param in enumerate(params) if n >= common or param is not old[n]]
        # The parameters that both lists have must still be in the same groups.
        ends = [[min(end, common) for end in each] for each in (self._groups_ends, groups.ends)]
        if ends[0] != ends[1][: len(ends[0])] or any(id(params[n]) in known for n in new):
            raise ValueError(
                "parameters were moved within param_groups, or removed from its middle, but each "
                "rank's stripes are fixed; freeze them instead, or build a new optimizer"
            )
        comm = self._mesh.comm
        for number in new:
            self._mesh.check(number, param := params[number])
            _checks.parameter(number, param, comm.device, comm.backends, param.requires_grad)
            if number in table.params:
                table.params[number].require_fit(param)
        for number in table.params.keys() & new:
            if (entry := table.params[number]).param is not params[number]:
                states.pop(entry.param, None)
                entry.rebind(params[number])
        self._params, self._groups_ends, self._options = params, groups.ends, []
        self.unshared = {number for number in (*self.unshared, *new) if number < len(params)}
        self.copies = {n for n, param in enumerate(params) if self._mesh.is_copy(param)}

    def share_weights(self) -> bool:
        """Gives all replicas the first one's `unshared` weights. Returns whether there were any."""
        if not self.unshared:
            return False
        new, self.unshared = [self._params[n] for n in sorted(self.unshared)], set()
        release_gradients(new)
        for param in map(local_part, new):
            staging = Staging()
            self._mesh.comm.broadcast(staging.addressable(ordered(param, memory_order(param))))
            staging.write_back()
            torch.autograd.graph.increment_version(param)
        return True

    def has_shared(self, entry: ParamState) -> bool:
        """False for a swapped parameter that only a checkpoint has brought into the table."""
        known = self._params[entry.number : entry.number + 1]
        return _are_same(known, [entry.param]) and entry.number not in self.unshared

    def follow_options(
        self, table: ShardTable, groups: ParamGroups, states: States, joining: Sequence[int] = ()
    ) -> bool:
        """Adds parameters to the table, and follows each group's codec and state options.

        Returns whether there was anything to do.
        """
        options = [table, *((g["codec"], table.rule.options(g)) for g in groups.groups)]
        if not joining and options == self._options:
            return False
        table.place_new([groups.new_entry(table.rule, number) for number in joining])
        for entry in table.params.values():
            group = groups.groups[entry.group]
            table.reroute(entry, route_for(entry.param, as_recipe(group["codec"])))
            table.complete(entry, group)
            states[entry.param] = table.rule.shown(entry)
        self._options = options
        self.note(states)
        return True

    def note(self, states: States) -> None:
        """Says that the state as it now stands is our own doing."""
        self._seen = _contents(states)

    def _adopt_state(
        self, table: ShardTable, entry: ParamState, groups: ParamGroups, states: States
    ) -> None:
        group, shown = groups.groups[entry.group], states.get(entry.param, {})
        # People write arrays in the parameter's shape, as a plain optimizer keeps them.
        whole = {
            name: value
            for name, value in shown.items()
            if isinstance(value, Tensor) and value.shape == entry.param.shape and name != "step"
            if value.is_floating_point() or value.is_complex()
            if value.dim() != 1 or value.is_complex() or entry.owned != len(value)
        }
        spec = table.rule.spec.including(EXCHANGE_SPEC)
        try:
            shown.update(own_share(whole, spec, entry))
            table.adopt(entry, shown, group, is_reset=entry.param not in states)
        except ValueError as error:
            raise ValueError(
                f"optimizer.state was edited, and that of parameter {entry.number} no longer "
                f"fits: {error}. Keep each array's shape or give it the parameter's, or delete "
                "the parameter's state to start afresh"
            ) from None
        states[entry.param] = table.rule.shown(entry)


def _contents(states: States) -> list[object]:
    return [*states, *states.values(), *chain.from_iterable(map(dict.values, states.values()))]


def _are_same(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
