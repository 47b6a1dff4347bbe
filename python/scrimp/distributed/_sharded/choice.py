"""Chooses the kind of owner that runs an optimizer's class."""

from typing import Any

from torch.optim import Optimizer

from scrimp import optim
from scrimp.distributed._sharded.muon_owner import MuonOwner
from scrimp.distributed._sharded.owners import FusedOwner, Owner, TorchOwner


def new_owner(optimizer_class: type[Any], arguments: dict[str, Any]) -> Owner:
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, Optimizer)):
        raise TypeError(
            f"optimizer_class is {optimizer_class!r}; pass a class, such as scrimp.optim.AdamW"
        )
    # A user's subclass may have a step of its own, so it runs as any other class does.
    if getattr(optim, optimizer_class.__name__, None) is optimizer_class:
        fused: Any = optimizer_class
        owner = MuonOwner if fused is optim.Muon else FusedOwner
        return owner(fused([{"params": []}], **arguments))
    return TorchOwner(optimizer_class, arguments)
