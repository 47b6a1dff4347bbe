"""Small tasks whose gradients differ greatly in scale, under AdamW on two ranks.

Each network learns a fixed random teacher of its own shape, or a linear one. Adam does not mind
the scales, so exact training is the mark for each.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import scrimp
from bench.convergence.runs import OnRanks, Result, Settings, result
from bench.models import perceptron
from scrimp.codecs import Exact, Rotated
from scrimp.distributed import Recipe, ShardedOptimizer, compress, compress_fsdp

_STEPS, _ROWS = 800, 64
_ADAMW: dict[str, Any] = {"lr": 3e-3, "weight_decay": 0}
_SHARDED: dict[str, dict[str, Any]] = {
    "Exact": {"codec": Exact()},
    "default": {},
    "Rotated": {"codec": Recipe(Rotated(1), Rotated(1), vectors=Rotated(4))},
}
_HOOK, _FSDP = "compress(ddp)", "compress_fsdp"


class _Gains(nn.Module):
    """Multiplies each channel by a fixed number."""

    def __init__(self, gains: Tensor) -> None:
        super().__init__()
        self.gains = nn.Buffer(gains)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gains.view(-1, *[1] * (x.dim() - 2))


def _loud(count: int, loud: int) -> Tensor:
    return torch.where(torch.arange(count) < loud, 100.0, 1.0)


@dataclass(frozen=True)
class _Task:
    network: Callable[[Tensor], nn.Module]
    """It takes the gains. The teacher's are all ones."""
    gains: Tensor
    inputs: Callable[[int], Tensor]
    teacher: Callable[[Tensor], nn.Module] | None = None


def _on_inputs(gains: Tensor) -> nn.Module:
    return nn.Sequential(_Gains(gains), perceptron((len(gains), 64, 1), nn.ReLU))


def _on_hidden(gains: Tensor) -> nn.Module:
    first = nn.Linear(32, len(gains))
    return nn.Sequential(first, _Gains(gains), perceptron((len(gains), 64, 8), nn.ReLU))


def _on_channels(gains: Tensor) -> nn.Module:
    layers = nn.Conv2d(len(gains), 16, 3), nn.ReLU(), nn.Conv2d(16, 4, 3)
    return nn.Sequential(_Gains(gains), *layers)


def _on_tokens(gains: Tensor) -> nn.Module:
    table = nn.Embedding(500, len(gains), padding_idx=0)
    return nn.Sequential(table, _Gains(gains), perceptron((len(gains), 64, 8), nn.ReLU))


def _linear(gains: Tensor) -> nn.Module:
    teacher = nn.Linear(len(gains), 1, bias=False)
    nn.init.normal_(teacher.weight)
    return teacher


def _normal(*shape: int) -> Callable[[int], Tensor]:
    return lambda rows: torch.randn(rows, *shape)


def _zipf(rows: int) -> Tensor:
    return torch.multinomial(1 / torch.arange(1.0, 501), rows, replacement=True)


_TASKS = {
    "one loud input": _Task(_on_inputs, _loud(16, 1), _normal(16)),
    "linear target": _Task(_on_inputs, _loud(16, 1), _normal(16), _linear),
    "inputs of all scales": _Task(_on_inputs, torch.logspace(-1, 2, 48), _normal(48)),
    "loud hidden channels": _Task(_on_hidden, _loud(96, 3), _normal(32)),
    "a loud image channel": _Task(_on_channels, _loud(8, 1), _normal(8, 6, 6)),
    "rare tokens": _Task(_on_tokens, _loud(32, 1), _zipf),
}


def _train(task: str, device: torch.device, settings: Settings, name: str, seed: int) -> Result:
    torch.manual_seed(seed)
    chosen, steps = _TASKS[task], settings.steps or _STEPS
    teacher = (chosen.teacher or chosen.network)(torch.ones_like(chosen.gains))
    teacher = teacher.to(device).requires_grad_(False)
    model: Any = chosen.network(chosen.gains).to(device)
    optimizer: torch.optim.Optimizer
    exchange: Any
    if name in _SHARDED:
        exchange = optimizer = ShardedOptimizer(
            model.parameters(), scrimp.optim.AdamW, **_ADAMW, **_SHARDED[name]
        )
    else:
        mesh = dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, device.type)  # type: ignore[arg-type]
        model = DistributedDataParallel(model) if name == _HOOK else fully_shard(model, mesh=mesh)
        exchange = compress(model) if name == _HOOK else compress_fsdp(model)
        optimizer = scrimp.optim.AdamW(model.parameters(), **_ADAMW)

    def loss_on(rows: int) -> Tensor:
        x = chosen.inputs(rows).to(device)
        return nn.functional.mse_loss(model(x), teacher(x))

    torch.manual_seed(1 + seed * dist.get_world_size() + dist.get_rank())
    schedule, losses = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := loss_on(_ROWS)).backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    with torch.no_grad():
        return result(loss_on(4096).item(), exchange.stats()["bytes_sent"], losses)


SUITES = {
    f"skewed-{task.replace(' ', '-')}": OnRanks(
        partial(_train, task), [*_SHARDED, _HOOK, _FSDP], ranks=2
    )
    for task in _TASKS
}
