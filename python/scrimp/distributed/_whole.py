"""The state of all ranks as one checkpoint, which fits any world size and a plain optimizer.

"state" and "param_groups" are a plain optimizer's. "pending" holds the counts and, for each
parameter, the mean of the ranks' residuals, the owners' residuals by element, and any update that
was in flight.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from scrimp._layout import unflatten_like
from scrimp.distributed import _saving
from scrimp.distributed._ledger import Member
from scrimp.distributed._saving import IN_FLIGHT, RESIDUALS, part_name
from scrimp.distributed._stripes import Piece, cut_classes
from scrimp.optim import _shards
from scrimp.optim._checkpoint import (
    StateDict,
)
from scrimp.optim._state import convert_flat


def record_text(state_dict: StateDict) -> str | None:
    """The record, if this is one rank's part. An optimizer's stands in its first group."""
    text: Any = (state_dict.get("param_groups") or [state_dict])[0].get("exchange")
    # Each part of a divided model has its own, under its own key.
    return str(next(iter(text.values()))) if isinstance(text, dict) else text and str(text)


def merge_state_dicts(parts: Sequence[StateDict]) -> StateDict:
    """What `full_state_dict()` would have returned, from every rank's `state_dict()`.

    It needs no process group, so a run can resume from its ranks' files at another world size.
    """
    texts = {record_text(part) for part in parts}
    if len(texts) != 1 or None in texts:
        raise ValueError(f"got {len(parts)} state dicts that are not parts of one checkpoint")
    record = _saving.read_record(str(texts.pop()))
    if record.get("has_shards"):
        raise ValueError(
            f"these parts hold only the shards at {record['place_in_mesh']}; load them on the same "
            "mesh, and call full_state_dict() there"
        )
    ranks, place = record["world_size"], record.get("place_in_mesh", "")
    found = sorted(name for part in parts for name in part["part"])
    if found != sorted(part_name(rank, ranks, place) for rank in range(ranks)):
        raise ValueError(f"got the parts of {found}; pass that of each of the {ranks} ranks once")
    by_name = {name: part for part in parts for name in part["part"]}
    return assemble(
        {rank: by_name[part_name(rank, ranks, place)] for rank in range(ranks)}, lambda t: t
    )


@torch.no_grad()
def assemble(parts: Mapping[int, StateDict], add_others: Callable[[Tensor], Tensor]) -> StateDict:
    """From the parts at hand, by rank. `add_others` adds to a tensor what the other ranks have."""
    first = next(iter(parts.values()))
    record = _saving.read_record(str(record_text(first)))
    ranks, place = record["world_size"], record.get("place_in_mesh", "")
    likes = {
        number: torch.empty(
            facts["shape"],
            dtype=torch.complex64 if facts["complex"] else torch.float32,
            device="meta",
        )
        for number, facts in record["params"].items()
    }
    pieces: dict[tuple[int, int], list[Piece]] = {}
    for placement in record["placements"]:
        sizes = [{number: likes[number].nbytes // 4 for number in same} for same in placement]
        for bucket in cut_classes(sizes, ranks, record["bucket_size"]):
            for piece in bucket:
                pieces.setdefault((piece.param, piece.owner), []).append(piece)

    def whole(number: int, name: str, arrays: Mapping[int, Any], bits: int) -> Any:
        example, like = next(iter(arrays.values())), likes[number]
        if not isinstance(example, Tensor) or example.dim() != 1:
            return example.to("cpu", copy=True) if isinstance(example, Tensor) else example
        flat = example.new_zeros(like.nbytes // 4, dtype=torch.float32)
        for rank, array in arrays.items():
            if name == "residual":
                flat.add_(array.to(flat), alpha=1 / ranks)
                continue
            owned = pieces.get((number, rank), [])
            array = (
                convert_flat(array, bits, 32, sum(p.size for p in owned), name in record["signed"])
                if bits < 16
                else array
            )
            for piece in owned:
                flat[piece.span] = array[piece.owned_span]
        return shaped(number, add_others(flat).cpu())

    def shaped(number: int, flat: Tensor) -> Tensor:
        result = unflatten_like(flat, likes[number], tuple(record["params"][number]["order"]))
        return torch.view_as_complex(result) if likes[number].is_complex() else result

    states, pending = {}, {}
    for number in sorted(likes):
        own = {
            rank: part["state"][number][part_name(rank, ranks, place)]
            for rank, part in parts.items()
        }
        example = next(iter(own.values()))
        pending[number] = {"step": example["step"]}
        for name in RESIDUALS:
            if name in example:
                pending[number][name] = whole(
                    number, name, {r: s[name] for r, s in own.items()}, 32
                )
        if "update" in example:
            update = shaped(number, example["update"].to("cpu", copy=True))
            pending[number] |= {"update": update, "kept_share": example["kept_share"]}
        plain = {rank: state.get("inner", state) for rank, state in own.items()}
        names = example.get("inner", example.keys() - {*RESIDUALS, *IN_FLIGHT, "step", "bits"})
        bits = example.get("bits", 32)
        states[number] = {
            n: whole(number, n, {r: s[n] for r, s in plain.items()}, bits) for n in sorted(names)
        }
        if "inner" in example and example["step"] == 0 < record["steps"]:
            del states[number]  # Only placeholders.
        elif "bits" in example:
            states[number]["step"] = torch.tensor(float(example["step"]), dtype=torch.float32)
    counts = {
        key: record[key] for key in ("format_version", "steps", "skipped_steps", "last_clips")
    }
    result: StateDict = {"state": states, "pending": counts | {"params": pending}}
    if "param_groups" in first:
        result["param_groups"] = [
            {k: v for k, v in g.items() if k != "exchange"} for g in first["param_groups"]
        ]
    return result


@torch.no_grad()
def join_shards(whole: StateDict, members: Mapping[int, Member]) -> StateDict:
    """Widens what `assemble` made for shards to whole parameters, with the other shards' ranks."""
    for number, member in sorted(members.items()):
        if not _shards.is_dtensor(member.param):
            continue
        for state in (whole["state"].get(number, {}), whole["pending"]["params"][number]):
            for name, value in state.items():
                if is_by_element(name, value, member):
                    shard = value.to(member.param.device).contiguous()
                    spread: Any = _shards.spread_like(shard, member.param)
                    state[name] = spread.full_tensor().cpu()
    return whole


def is_by_element(name: str, value: Any, member: Member) -> bool:
    is_array = isinstance(value, Tensor) and not value.dim() == 0 < member.param.dim()
    return is_array and name not in _NOT_BY_ELEMENT


# For a parameter with no dimensions, only the name tells these from state that has its shape.
_NOT_BY_ELEMENT = ("step", "mu_product", "eta", "mu", "basis")
