"""The option `local_steps=`, which every trainer takes."""

import inspect
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from scrimp._numbers import whole_numbers
from scrimp._swap.port import Place
from scrimp.distributed import LocalSteps, ShardedOptimizer
from scrimp.distributed._comm.communicator import agree
from scrimp.distributed._comm.mesh import communicator_for
from scrimp.integrations import _glue

Option = int | Mapping[str, Any] | None
"""`every`, or the arguments of `LocalSteps` with "ranks_per_site" in place of its groups."""

_NAMES = {*inspect.signature(LocalSteps).parameters, "ranks_per_site"}
_NAMES -= {"optimizer", "process_group", "site_group"}


def parse(option: Option) -> "Choice | None":
    return None if option is None else Choice(option)


class Choice:
    """It is made before the ranks have met, and forms the sites when they are first needed."""

    def __init__(self, option: int | Mapping[str, Any]) -> None:
        if isinstance(option, bool) or not isinstance(option, int | Mapping):
            raise TypeError(
                f"local_steps is {option!r}; pass the steps in a round, such as 30, or a dict of "
                "the arguments of LocalSteps"
            )
        self._options = dict(option) if isinstance(option, Mapping) else {"every": option}
        if unknown := self._options.keys() - _NAMES:
            raise TypeError(f"local_steps has {sorted(unknown)}; choose among {sorted(_NAMES)}")
        if {"manager", "ranks_per_site"} <= self._options.keys():
            raise ValueError(
                "under a manager all of this run's ranks are one site; drop ranks_per_site"
            )
        self._ranks_per_site = self._options.pop("ranks_per_site", 1)
        whole_numbers(1, every=self._options.get("every", 1), ranks_per_site=self._ranks_per_site)

    @cached_property
    def site_group(self) -> Any:
        """None if this rank is a site by itself. The first use is a collective."""
        world, size = dist.get_world_size() if dist.is_initialized() else 1, self._ranks_per_site
        if self._options.get("manager") is not None:
            return dist.group.WORLD if world > 1 else None
        if world % size:
            raise ValueError(f"{world} ranks do not divide into sites of ranks_per_site={size}")
        return dist.new_subgroups(size)[0] if size > 1 else None

    def wrap(self, optimizer: Optimizer, offload: Place | None = None) -> LocalSteps:
        """`offload` is for the rounds' arrays, unless the options say where those lie."""
        if isinstance(optimizer, ShardedOptimizer):
            raise TypeError(
                "a ShardedOptimizer sends gradients in every step, and local_steps= takes its "
                "place; pass a plain optimizer, such as scrimp.optim.AdamW"
            )
        if dist.is_initialized():
            # A trainer's ranks meet at the same steps, so unlike rounds would hang.
            device = _glue.params_of(optimizer)[0].device
            agree([communicator_for(None, device)], [f"every={self._options.get('every')}"])
        options: dict[str, Any] = {"offload": offload} | self._options
        return LocalSteps(optimizer, site_group=self.site_group, **options)

    def in_site(self, model: nn.Module, options: Mapping[str, Any]) -> nn.Module:
        """Under DDP with these options, if the site has several ranks."""
        if self.site_group is None:
            return model
        return DistributedDataParallel(model, process_group=self.site_group, **options)


def read_data_on_each_rank(accelerator: Any) -> None:
    """By default the first rank would read a stream for all, and send each batch over the link."""
    if accelerator.dataloader_config.dispatch_batches is None:
        accelerator.dataloader_config.dispatch_batches = False


def ddp_options(accelerator: Any) -> dict[str, Any]:
    handler = accelerator.ddp_handler
    if handler is not None and handler.comm_hook.name != "NO":
        raise ValueError(f"local_steps= has no use for comm_hook={handler.comm_hook}; drop it")
    return {} if handler is None else dict(handler.to_kwargs())
