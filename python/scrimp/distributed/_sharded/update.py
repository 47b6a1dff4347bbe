"""The last stage of a sharded step: weights = weights * kept_share + the decoded update."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from scrimp import _ops
from scrimp._layout import Staging
from scrimp._pages import untouched_zeros
from scrimp.distributed._exchange.bucket import PacketBatch
from scrimp.distributed._exchange.table import ParamState, ShardTable
from scrimp.optim._rule import Group
from scrimp.optim._state import State


@dataclass(frozen=True)
class Update:
    """How to apply one step's packets. Every rank does it alike, random rounding included."""

    entries: Sequence[ParamState]
    groups: Sequence[Group]
    kept_shares: Sequence[float]
    """For each group, what its weight decay leaves of the weights."""
    step: int

    def apply(self, batches: Iterable[PacketBatch]) -> None:
        staging = Staging()
        weights = {entry.number: entry.weights(staging) for entry in self.entries}
        for batch in batches:
            packets, codec = batch.for_kernels()
            _ops.decode_add(
                packets,
                batch.cut(weights),
                codec,
                keep=self.kept_shares[batch.group],
                stochastic=self.groups[batch.group]["stochastic_rounding"],
                step=self.step,
                keys=batch.keys,
                starts=batch.starts,
                rows=batch.in_matrices(),
            )
        staging.write_back()


def to_save(
    table: ShardTable, due: Update | None, batches: Iterable[PacketBatch]
) -> dict[int, State]:
    """The update in flight, decoded for a checkpoint, unless the state has one from the last load.

    Zeros stand for nothing, since distributed checkpoint loads only the keys that it sees.
    """
    zeros: Callable[[int], Tensor] = untouched_zeros
    if due is not None:
        zeros = partial(torch.zeros, dtype=torch.float32, device=table.device)
    updates = {
        n: zeros(entry.size) for n, entry in table.params.items() if "update" not in entry.state
    }
    kept = dict.fromkeys(updates, 1.0)
    if due is not None:
        for batch in batches:
            batch.decode(batch.cut(updates))
            kept |= dict.fromkeys(batch.keys, due.kept_shares[batch.group])
    return {n: {"update": update, "kept_share": kept[n]} for n, update in updates.items()}


def apply_loaded(table: ShardTable, groups: Sequence[Group], step: int) -> None:
    """Applies the update that a checkpoint had in flight, if it had one."""
    for entry in [entry for entry in table.params.values() if "update" in entry.state]:
        staging, (update, kept_share) = Staging(), entry.take_update()
        _ops.decode_add(
            [update.view(torch.uint8)],
            [entry.weights(staging)],
            "float32",
            keep=kept_share,
            stochastic=groups[entry.group]["stochastic_rounding"],
            step=step,
            keys=[entry.number],
        )
        staging.write_back()
