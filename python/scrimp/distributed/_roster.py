"""An optimizer's parameters by number, as its groups now stand."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from scrimp.distributed import _facts
from scrimp.distributed._ledger import Member, new_member
from scrimp.distributed._recipe import as_recipe, route_for
from scrimp.optim._rule import Group


class Roster:
    def __init__(self, groups: list[Group]) -> None:
        self.groups = groups
        self.params: list[Tensor] = [param for group in groups for param in group["params"]]
        self.group_numbers = [n for n, group in enumerate(groups) for _ in group["params"]]

    def new_member(self, number: int) -> Member:
        param, group = self.params[number], self.group_numbers[number]
        route = route_for(param, as_recipe(self.groups[group]["codec"]))
        return new_member(number, param, route, group)

    def settings(self) -> list[str]:
        """What the replicas must have in common at every step."""
        return [_facts.describe_group(number, group) for number, group in enumerate(self.groups)]

    @property
    def clips(self) -> bool:
        return any(group["max_grad_norm"] is not None for group in self.groups)


def listed(params: Any) -> tuple[Any, list[object]]:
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
    return params, found
