"""The terms of the saved format: what each entry of state covers, the counts, and the record."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch import Tensor

from scrimp.optim._checkpoint import StateDict, require_readable_version

FORMAT_VERSION = 1

Extent = Literal["whole", "owned", "replicated", "shared"]
"""How the ranks hold an entry between them.

whole: each rank has its own flat array over all the elements. Merging takes their mean.
owned: each rank has the elements of its pieces, end to end. Merging puts them in their places.
replicated: all ranks have the same flat array over all the elements.
shared: all ranks have the same value, which does not go by element, such as a count.
"""


@dataclass(frozen=True)
class StateSpec:
    """The entries that one rule keeps for a parameter. Merging and resharding go by this alone."""

    kind: str
    """The rule's name. A rank's part loads only into the same kind."""
    extents: Mapping[str, Extent] = field(default_factory=dict)
    signed: tuple[str, ...] = ()
    """The arrays that may be negative, which decides how 8 and 4 bits are decoded."""

    def including(self, other: "StateSpec") -> "StateSpec":
        return replace(self, extents={**other.extents, **self.extents})

    def extent(self, name: str, value: Any, dims: int = 1) -> Extent:
        """An array that is not declared is owned. `dims` is how many dimensions those have."""
        is_array = isinstance(value, Tensor) and (value.dim() > 0 or dims == 0)
        return self.extents.get(name, "owned" if is_array else "shared")


EXCHANGE_SPEC = StateSpec(
    "exchange",
    {
        "step": "shared",
        "residual": "whole",
        "owner_residual": "owned",
        # What a double buffer had yet to do: weights = weights * kept_share + update.
        "update": "replicated",
        "kept_share": "shared",
    },
)
"""The entries that every exchange may keep beside its rule's."""


@dataclass(frozen=True)
class Counts:
    """How far an exchange has come. It is the same on every rank."""

    steps: int = 0
    skipped_steps: int = 0
    last_clips: tuple[float, ...] = ()
    """What each group's gradients were multiplied by, in the last step that clipped."""
    last_rates: tuple[float, ...] = ()
    """For each group, the learning rate that its owners' residuals were made at."""

    @classmethod
    def read(cls, saved: Mapping[str, Any], rates: Sequence[float] = ()) -> "Counts":
        """`rates` stand in where the checkpoint has none."""
        require_readable_version(saved.get("format_version", 1), FORMAT_VERSION)
        counts = [saved.get(name, 0) for name in ("steps", "skipped_steps")]
        lists = [saved.get("last_clips", ()), saved.get("last_rates", rates)]
        are_whole = all(isinstance(count, int) and count >= 0 for count in counts)
        are_real = all(isinstance(x, int | float) and 0 <= x < math.inf for xs in lists for x in xs)
        if not (are_whole and are_real and all(lists[0])):
            raise ValueError(
                f"the checkpoint has the steps and skipped steps {counts}, and the last clips and "
                f"rates {lists}; those are not counts and factors, so it is damaged"
            )
        return cls(counts[0], counts[1], tuple(lists[0]), tuple(lists[1]))

    def saved(self) -> dict[str, Any]:
        lists = {"last_clips": list(self.last_clips), "last_rates": list(self.last_rates)}
        return vars(self) | lists | {"format_version": FORMAT_VERSION}


def rates_of(groups: Sequence[Mapping[str, Any]]) -> list[float]:
    return [float(group.get("lr") or 0) for group in groups]


def sharp_drops(before: Sequence[float], after: Sequence[float]) -> dict[int, float]:
    """By position, the ratios of the values that fell by more than half, and not to zero."""
    pairs = enumerate(zip(before, after, strict=False))
    return {i: new / old for i, (old, new) in pairs if 0 < new < old / 2}


@contextmanager
def refusing_damage() -> Iterator[None]:
    """For reading a checkpoint, which may lack any key or hold any type under it."""
    try:
        yield
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(
            f"the checkpoint is damaged, or was not saved by this kind of exchange ({error!r}); "
            "load what state_dict() or full_state_dict() returned, unedited"
        ) from error


def part_name(rank: int, world_size: int, place_in_mesh: str = "") -> str:
    """The key of a rank's tensors. It names the rank so that distributed checkpoint keeps all."""
    return f"rank {rank} of {world_size}" + (place_in_mesh and f" at {place_in_mesh}")


def record_text(state_dict: StateDict) -> str | None:
    """What all ranks' parts have in common, as JSON. It is None unless this is a rank's part."""
    text: Any = (state_dict.get("param_groups") or [state_dict])[0].get("exchange")
    # Each part of a divided model has its own, under its own key.
    return str(next(iter(text.values()))) if isinstance(text, dict) else text and str(text)


def read_record(text: str) -> dict[str, Any]:
    record: dict[str, Any] = json.loads(text)
    require_readable_version(record.get("format_version"), FORMAT_VERSION)
    record["params"] = {int(number): facts for number, facts in record["params"].items()}
    record["whole_costs"] = {int(n): cost for n, cost in record.get("whole_costs", {}).items()}
    # The first release did not record extents, and this is the one entry that needs it.
    record.setdefault("extents", {"basis": "shared"} if "LowRank(" in record["kind"] else {})
    return record
