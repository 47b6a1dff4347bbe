"""Times a real ShardedOptimizer as one of K ranks, with the other ranks and the link left out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from scrimp.distributed._link import Link
from scrimp.distributed._sharded import ShardedOptimizer
from scrimp.distributed._stopwatch import Stopwatch
from scrimp.distributed._team import Team

# Far enough apart to tell what shrinks or grows with the ranks from what stays.
_FEW, _MANY = 2, 128


@dataclass(frozen=True)
class StepCosts:
    """What one rank does in a step under one codec, in seconds, and what it has to move."""

    encode: float
    decode: float
    """The owner's: K packets for a K-th of the model, and so the same for any K."""
    update: float
    """The optimizer's and the second encoding, for the whole model. The ranks share it."""
    apply: float
    per_rank: float
    """The bookkeeping for each further stripe."""
    packet_bytes: float
    """The whole model's, in both directions together."""
    buckets: int


class _IdleLink(Link):
    """Sends nothing, and notes when each stage has started its last collective."""

    def __init__(self, ranks: int, kind: str, now: Callable[[], float]) -> None:
        self.rank, self.world_size, self.ranks, self.backends = 0, ranks, (0,), {kind: "none"}
        self.bytes_sent, self.seconds_waited = 0, 0.0
        self.now, self.encoded_at, self.updated_at, self.collectives = now, 0.0, 0.0, 0

    def start_all_to_all(self, received: Tensor, sent: Tensor) -> None:
        self.encoded_at, self.bytes_sent = self.now(), self.bytes_sent + sent.nbytes
        self.collectives += 1

    def start_all_gather(self, gathered: Tensor, own: Tensor) -> None:
        self.updated_at, self.bytes_sent = self.now(), self.bytes_sent + gathered.nbytes

    def total(self, tensor: Tensor) -> Tensor:
        return tensor

    def largest(self, values: bytes, device: torch.device) -> bytes:
        return values

    def wait(self, work: Any) -> None:
        pass

    def broadcast(self, tensor: Tensor) -> None:
        pass

    def gather_texts(self, text: str, device: torch.device) -> list[str]:
        return [text]


class _Understudy(ShardedOptimizer):
    @staticmethod
    def _form_team(link: Any, *_: Any) -> Team:
        return Team(link)


def rehearse(
    params: Sequence[Tensor], kind: type[Optimizer], options: dict[str, Any], watch: Stopwatch
) -> StepCosts:
    """`params` have gradients, and are spoilt by it."""
    few, packet_bytes, buckets = _stages(params, kind, options, watch, _FEW)
    many, *_ = _stages(params, kind, options, watch, _MANY)
    update = min(max(few[1] - many[1], 0.0) / (1 / _FEW - 1 / _MANY), few[1] * _FEW)
    per_rank = max(many[0] + many[2] - few[0] - few[2], 0.0) / (_MANY - _FEW)
    return StepCosts(
        few[0], few[1] - update / _FEW, update, few[2], per_rank, packet_bytes, buckets
    )


def _stages(
    params: Sequence[Tensor],
    kind: type[Optimizer],
    options: dict[str, Any],
    watch: Stopwatch,
    ranks: int,
) -> tuple[list[float], int, int]:
    link: Any = _IdleLink(ranks, watch.device.type, watch.now)
    optimizer = None

    def laps() -> list[float]:
        nonlocal optimizer
        # In here, so that a refusal on one rank reaches the others.
        optimizer = optimizer or _Understudy(params, kind, process_group=link, **options)
        link.bytes_sent = link.collectives = 0
        start = watch.now()
        optimizer.step()
        updated_at = link.updated_at
        return [link.encoded_at - start, updated_at - link.encoded_at, watch.now() - updated_at]

    return watch.median_laps(laps), link.bytes_sent, link.collectives
