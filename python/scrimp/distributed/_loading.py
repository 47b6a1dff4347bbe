"""Loads a checkpoint of any kind, and cuts a whole one down to this rank's share."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from scrimp.distributed import _saving
from scrimp.distributed._exchange import Exchange
from scrimp.distributed._ledger import Member
from scrimp.distributed._roster import Roster
from scrimp.distributed._saving import Extras
from scrimp.distributed._stepper import Stepper
from scrimp.distributed._whole import is_by_element, record_text
from scrimp.optim import _shards
from scrimp.optim._checkpoint import (
    StateDict,
    by_number,
    merged_groups,
    require_readable_version,
    saved_states,
)
from scrimp.optim._state import State


def load(exchange: Exchange, stepper: Stepper, roster: Roster, saved: StateDict) -> Exchange:
    """A new exchange from an optimizer's checkpoint of any kind."""
    record, new = record_text(saved), roster.new_member
    states = {n: state for n, _, _, state in saved_states(roster.groups, saved)}
    live, stepper.groups = stepper.groups, merged_groups(roster.groups, saved, stepper.rules)
    try:
        if record is None:
            return restore(exchange, stepper, states, saved.get("pending", {}), new)
        return _saving.restore(exchange, stepper, stepper.rules.name, states, record, new)
    finally:
        stepper.groups = live


def restore(
    exchange: Exchange,
    extras: Extras,
    states: Mapping[int, State],
    pending: Mapping[str, Any],
    new_member: Callable[[int], Member],
) -> Exchange:
    """This rank's share of a whole checkpoint. Every rank takes on the mean residual."""
    require_readable_version(pending.get("format_version", 1), _saving.FORMAT_VERSION)
    new = _saving.successor(exchange, exchange.ledger.bucket_size, pending)
    owed = by_number(pending.get("params", {}))
    new.ledger.place_new(
        [new_member(n) for n in sorted({*exchange.ledger.members, *states, *owed})]
    )
    for number, member in new.ledger.members.items():
        corrections = dict(owed.get(number, {}))
        count = corrections.pop("step", None)
        if not states.get(number) and count is None:
            new.ledger.complete(member)
            extras.complete(member)
            continue
        state = {
            name: _share(name, value, member) for name, value in states.get(number, {}).items()
        }
        saved = extras.from_plain(state, count)
        saved |= {
            name: torch.zeros(size) for name, size in new.ledger.residual_sizes(member).items()
        }
        saved |= {name: _share(name, value, member) for name, value in corrections.items()}
        _saving.restore_member(new.ledger, member, saved, extras)
    return new


def _share(name: str, value: Any, member: Member) -> Any:
    """What this rank keeps of a value that may cover the whole parameter."""
    if name in ("bits", "shape"):
        raise ValueError("the checkpoint has small state; load its optimizer's export_state_dict()")
    if not is_by_element(name, value, member):
        return value
    if value.shape != member.param.shape:
        raise ValueError(
            f"the checkpoint's {name} for parameter {member.number} has shape "
            f"{tuple(value.shape)}, but the parameter has {tuple(member.param.shape)}"
        )
    if _shards.is_dtensor(member.param):
        value = _shard_of(value, member.param)
    flat = member.flat(value.to_dense()).float()
    return flat if name in ("residual", "update") else member.own_part(flat)


def _shard_of(value: Tensor, param: Any) -> Tensor:
    from torch.distributed.tensor import distribute_tensor  # Slow to import.

    if not _shards.is_dtensor(value):
        value = distribute_tensor(value, param.device_mesh, param.placements, src_data_rank=None)
    return _shards.local(value)
