"""One rank's part of an exchange's state: saving it, and checking it on the way back in.

A part's tensors stand under a key that names the rank, so distributed checkpoint keeps every
rank's. What all ranks have in common is one JSON text, the record.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from scrimp.distributed._exchange import Exchange
from scrimp.distributed._ledger import Ledger, Member
from scrimp.optim._checkpoint import require_readable_version
from scrimp.optim._state import State

FORMAT_VERSION = 1
RESIDUALS = ("residual", "owner_residual")
# What a double buffer had yet to do: weights = weights * kept_share + update.
IN_FLIGHT = ("update", "kept_share")


class Extras:
    """The state that an exchange keeps beside its residuals. By default, none."""

    signed_names: Sequence[str] = ()

    def complete(self, member: Member) -> None:
        """Creates what is missing."""

    def to_save(self, member: Member) -> State:
        return member.state

    def restored(self, saved: State, member: Member) -> State:
        """A checked copy of what was saved beside the residuals and the step."""
        if saved:
            raise ValueError(f"it holds {sorted(saved)}, which this exchange has no use for")
        return {}

    def from_plain(self, plain: State, count: int | None) -> State:
        """A plain optimizer's state, already cut down to this rank's pieces, as a part holds it."""
        return plain | {"step": count or 0}


def part_name(rank: int, world_size: int, place_in_mesh: str = "") -> str:
    return f"rank {rank} of {world_size}" + (place_in_mesh and f" at {place_in_mesh}")


def own_name(ledger: Ledger) -> str:
    return part_name(ledger.rank, ledger.world_size, ledger.place_in_mesh)


def _describe(member: Member) -> dict[str, Any]:
    return {
        "shape": list(member.shape),
        "order": list(member.order),
        "complex": member.param.is_complex(),
        "codecs": f"{member.route.up} and {member.route.down}",
    }


def save(exchange: Exchange, extras: Extras, kind: str) -> tuple[dict[int, State], str]:
    """Each member's part, and the record."""
    if exchange.offers:
        raise RuntimeError("gradients are on their way; call step() before saving")
    ledger = exchange.ledger
    record = {
        "format_version": FORMAT_VERSION,
        "kind": kind,
        "world_size": ledger.world_size,
        "bucket_size": ledger.bucket_size,
        "placements": ledger.placements,
        "params": {number: _describe(member) for number, member in ledger.members.items()},
        "signed": list(extras.signed_names),
        "steps": exchange.steps,
        "skipped_steps": exchange.skips,
        "last_clips": exchange.last_clips,
    }
    if ledger.place_in_mesh:
        record["place_in_mesh"] = ledger.place_in_mesh
        record["has_shards"] = any(m.shape != m.param.shape for m in ledger.members.values())
    name = own_name(ledger)
    parts = {number: {name: dict(extras.to_save(m))} for number, m in ledger.members.items()}
    return parts, json.dumps(record, sort_keys=True)


def read_record(text: str) -> dict[str, Any]:
    record: dict[str, Any] = json.loads(text)
    require_readable_version(record.get("format_version"), FORMAT_VERSION)
    record["params"] = {int(number): facts for number, facts in record["params"].items()}
    return record


def successor(exchange: Exchange, bucket_size: int, counts: Mapping[str, Any]) -> Exchange:
    """An empty exchange to load into. The live one stays untouched until all has been checked."""
    if exchange.offers:
        raise RuntimeError("gradients are on their way; call step() before loading")
    old = exchange.ledger
    ledger = Ledger(old.rank, old.world_size, bucket_size, old.residual_dtype, old.place_in_mesh)
    new = Exchange(ledger, exchange.link, exchange.warmup_steps)
    new.steps, new.skips = counts.get("steps", 0), counts.get("skipped_steps", 0)
    new.last_clips = list(counts.get("last_clips", []))
    return new


def restore(
    exchange: Exchange,
    extras: Extras,
    kind: str,
    parts: Mapping[int, State],
    text: str,
    new_member: Callable[[int], Member],
) -> Exchange:
    record, own = read_record(text), exchange.ledger
    if record["kind"] != kind:
        raise ValueError(f"the checkpoint is for another rule: {record['kind']}, and not {kind}")
    name = own_name(own)
    others = {key for part in parts.values() for key in part} - {name}
    if others or record["world_size"] != own.world_size:
        raise ValueError(
            f"the checkpoint is the part of {min(others, default='another world size')}, but this "
            f"is {name}. Load each rank's own part or, for another world size, full_state_dict() "
            "or merge_state_dicts()"
        )
    new = successor(exchange, record["bucket_size"], record)
    for placement in record["placements"]:
        members = [new_member(number) for same in placement for number in same]
        for member in members:
            for key, value in _describe(member).items():
                theirs = record["params"][member.number][key]
                if theirs != value:
                    raise ValueError(
                        f"the checkpoint's parameter {member.number} has {key} {theirs}, but ours "
                        f"has {value}; load it with the model and settings that saved it"
                    )
        new.ledger.place(placement, members)
    for number, member in new.ledger.members.items():
        restore_member(new.ledger, member, parts.get(number, {}).get(name, {}), extras)
    return new


def restore_member(ledger: Ledger, member: Member, saved: State, extras: Extras) -> None:
    rest = dict(saved)
    try:
        step = member.state["step"] = rest.pop("step", None)
        if not isinstance(step, int) or step < 0:
            raise ValueError(f"its step is {step!r}")
        residuals: dict[str, Tensor] = {name: rest.pop(name) for name in RESIDUALS if name in rest}
        found = {name: tuple(residual.shape) for name, residual in residuals.items()}
        needed = {name: (size,) for name, size in ledger.residual_sizes(member).items()}
        if ledger.residual_dtype is not None:
            # What a lossy codec left behind is still owed under a lossless one.
            sizes = {"residual": member.size, "owner_residual": member.owned}
            needed |= {name: (sizes[name],) for name in found}
        if found != needed:
            raise ValueError(f"its residuals are {found}, but these settings need {needed}")
        for name, residual in residuals.items():
            member.state[name] = residual.to(member.param.device, ledger.residual_dtype, copy=True)
        if "update" in rest:
            update, kept = rest.pop("update"), rest.pop("kept_share", None)
            if update.shape != (member.size,) or not isinstance(kept, float):
                raise ValueError(
                    f"its update has shape {tuple(update.shape)} and kept_share {kept!r}, but "
                    f"needs ({member.size},) and a number"
                )
            update = update.to(member.param.device, torch.float32, copy=True)
            member.state |= {"update": update, "kept_share": kept}
        member.state |= extras.restored(rest, member)
    except ValueError as error:
        raise ValueError(
            f"the checkpoint's state for parameter {member.number} does not fit: {error}"
        ) from None
    extras.complete(member)
