"""An optimizer's parameter groups as they now stand: their settings, and their gradients."""

from bisect import bisect_right
from collections.abc import Container, Iterable, Iterator
from itertools import accumulate
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from scrimp._layout import memory_order, ordered
from scrimp.distributed import _checks
from scrimp.distributed._comm.mesh import Mesh
from scrimp.distributed._exchange.table import ParamState, RuleState, ShardTable, local_part
from scrimp.distributed._recipe import as_recipe, route_for
from scrimp.optim import _shards
from scrimp.optim._rule import Group


class ParamGroups:
    """A view of `optimizer.param_groups` that numbers the parameters. Make one for each use."""

    def __init__(self, groups: list[Group]) -> None:
        self.groups = groups
        self.params: list[Tensor] = [param for group in groups for param in group["params"]]
        self.ends = list(accumulate(len(group["params"]) for group in groups))
        """For each group, the number that follows its last parameter's."""
        self.clips = any(group["max_grad_norm"] is not None for group in groups)

    def new_entry(self, rule: RuleState, number: int) -> ParamState:
        param, group = self.params[number], bisect_right(self.ends, number)
        route = route_for(param, as_recipe(self.groups[group]["codec"]))
        entry = ParamState(number, param, route, group)
        entry.whole_cost = rule.whole_cost(entry, self.groups[group])
        return entry

    def settings(self) -> list[str]:
        """What the replicas must have in common at every step. It raises for an invalid group."""
        facts = []
        for number, group in enumerate(self.groups):
            check_group(group)
            numbers = {
                key: value if type(value) in _PLAIN else _plain(value)
                for key, value in sorted(group.items())
                if type(value) in _PLAIN
                or (key not in _NOT_COMPARED and isinstance(value, _COMPARED))
            }
            facts.append(
                f"a group {number} of {len(group['params'])} parameters with lr "
                f"{numbers.pop('lr', None)}, codec {group['codec']} and options {numbers}"
            )
        return facts

    def gradient(self, table: ShardTable, number: int) -> Tensor | None:
        param, entry = self.params[number], table.params.get(number)
        return None if param.grad is None else in_memory_order(number, param, param.grad, entry)

    def local_gradients(self, mesh: Mesh, skipped: Container[int]) -> list[Tensor | None]:
        """Each parameter's gradient by its number. On a mesh, this rank's shard of it."""
        if not (mesh.axes or skipped):
            return [param.grad for param in self.params]
        return [
            None if p.grad is None or number in skipped else _shards.local_gradient(p, p.grad)
            for number, p in enumerate(self.params)
        ]

    def checked(
        self, gradients: list[Tensor | None], table: ShardTable, mesh: Mesh
    ) -> Iterator[tuple[int, dict[int, Tensor]]]:
        """For each group, its number and its gradients as an exchange takes them."""
        entries, first = table.params, 0
        device = -1 if table.device.index is None else table.device.index
        for group_number, group in enumerate(self.groups):
            found = {}
            # Models have hundreds of parameters, so the usual kind passes with no call or view.
            for number, param in enumerate(group["params"], first):
                if (gradient := gradients[number]) is None:
                    continue
                entry = entries.get(number)
                is_usual = (
                    entry is not None
                    and entry.is_plain
                    and param.dtype is entry.dtype
                    and param.numel() == entry.size
                    and param.get_device() == device
                    and gradient.is_contiguous()  # A sparse one is not.
                )
                if not is_usual:
                    _checks.parameter(number, param, table.device, mesh.comm.backends, True)
                    gradient = in_memory_order(number, param, gradient, entry)
                found[number] = gradient
            first += len(group["params"])
            yield group_number, found


def in_memory_order(number: int, param: Tensor, grad: Tensor, entry: ParamState | None) -> Tensor:
    """This rank's part of a gradient, contiguous, with its elements in the exchange's order."""
    if grad.layout != torch.strided:
        raise TypeError(
            f"parameter {number} has a sparse gradient; build its module with sparse=False"
        )
    if entry:
        entry.require_fit(param)
    order = entry.order if entry else memory_order(local_part(param))
    return ordered(_shards.local_gradient(param, grad), order).contiguous()


def check_group(group: Group) -> None:
    as_recipe(group["codec"])
    for key in ("step_in_backward", "capturable", "differentiable"):
        if group.get(key):
            remedy = "use overlap=True" if key == "step_in_backward" else "leave it out"
            raise ValueError(f"ShardedOptimizer does not take {key}={group[key]}; {remedy}")


def listed(params: Any) -> tuple[Any, list[Tensor]]:
    """An optimizer's first argument with its generators run, and the parameters in it.

    What is malformed is left for torch to refuse.
    """

    def run(value: Any) -> Any:
        is_lazy = isinstance(value, Iterable) and not isinstance(value, Tensor | set | dict)
        return list(value) if is_lazy else value

    params, found = run(params), []
    for entry in params if isinstance(params, list) else []:
        if isinstance(entry, dict) and "params" in entry:
            entry["params"] = run(entry["params"])
            entry = entry["params"]
        for item in entry if isinstance(entry, list) else [entry]:
            found.append(item[-1] if isinstance(item, tuple) else item)
    return params, [param for param in found if isinstance(param, Tensor)]


_PLAIN = frozenset((float, int, bool, type(None)))
# Text, such as the directory for offloading, may differ between ranks.
_COMPARED, _NOT_COMPARED = (tuple, list, Tensor, Real), ("params", "param_names", "codec")


def _plain(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return list(map(_plain, value))
    return value.tolist() if isinstance(value, Tensor) else value
