"""What the suites share: feeding a schedule, and timing its steps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from scrimp.bench.timing import interleaved_times, seconds


def next_token_loss(logits: Tensor, tokens: Tensor) -> Tensor:
    following = pad(tokens[:, 1:], (0, 1), value=-100)
    return cross_entropy(logits.flatten(0, 1), following.flatten())


def feed(schedule: Any, stages: Sequence[Any], inputs: Tensor, target: Tensor) -> list[Tensor]:
    """Runs one step, and returns the losses that end on this rank."""
    losses: list[Tensor] = []
    schedule.step(*[inputs] * any(stage.is_first for stage in stages), target=target, losses=losses)
    return losses


def race(
    steps: Mapping[str, Callable[[], object]], device: torch.device, rounds: int
) -> dict[str, list[float]]:
    """Each one's seconds until its last rank is done. They take turns, after a round to warm up."""

    def timer(step: Callable[[], object]) -> float:
        dist.barrier()
        return seconds(lambda: (step(), dist.barrier()), device)

    return interleaved_times(steps, rounds, timer)
