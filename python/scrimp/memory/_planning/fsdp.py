"""What FSDP2 allocates in a step, beside the activations that a plan decides on."""

import sys
from typing import Any

from torch import Tensor, nn

from scrimp._torch_private.parallel import FsdpGroup


class Units:
    """The modules of one model that `fully_shard` has been called on.

    It owns the table that leads from a parameter to its group, and holds no module.
    """

    def __init__(self, model: nn.Module, is_on_gpu: bool) -> None:
        fsdp: Any = sys.modules.get("torch.distributed.fsdp")
        units = [m for m in model.modules() if fsdp and isinstance(m, fsdp.FSDPModule)]
        self._groups = {id(unit): FsdpGroup.all_of(unit) for unit in units}
        # Modules that were sharded in one call share their groups.
        groups = {g.identity: g for each in self._groups.values() for g in each}.values()
        self._shards = {id(shard) for group in groups for shard in group.shards()}
        self._group_of: dict[int, FsdpGroup] = {}
        lasting = sum(g.shard_bytes + g.weight_bytes * g.stays_gathered for g in groups)
        self.reserve = lasting + self._passing_bytes(model, is_on_gpu) if units else 0
        """The most that FSDP has allocated at any time, new shards of gradients included."""

    def __bool__(self) -> bool:
        return bool(self._groups)

    def __contains__(self, module: nn.Module) -> bool:
        return id(module) in self._groups

    def learn(self, unit: nn.Module) -> None:
        """Notes the gathered parameters of a unit that has run."""
        for group in self._groups[id(unit)]:
            self._group_of |= dict.fromkeys(map(id, group.gathered()), group)

    def frees(self, param: Tensor) -> bool:
        """Whether `reserve` covers its gradient, which FSDP is going to reduce and free."""
        group = self._group_of.get(id(param))
        return group.reduces if group else id(param) in self._shards

    def _passing_bytes(self, module: nn.Module, is_on_gpu: bool) -> int:
        """A unit's weights and gradients last while the units inside it come and go."""
        inner = max((self._passing_bytes(m, is_on_gpu) for m in module.children()), default=0)
        groups = self._groups.get(id(module), ())
        own = sum(g.gradient_bytes + g.weight_bytes * (not g.stays_gathered) for g in groups)
        weights = sum(group.weight_bytes for group in groups)
        reduced = sum(group.reduced_bytes for group in groups)
        if inner:
            return own + max(inner, weights, 2 * reduced - weights)
        # The next unit's weights are on their way in, and the last one's gradients on their way
        # out. gloo makes one more copy of either.
        return own + weights + reduced + (0 if is_on_gpu else max(weights, reduced))
