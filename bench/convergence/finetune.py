"""Fine-tunes the pretrained distilgpt2 on the standard library's source, on two ranks."""

import dataclasses
from typing import Any

import torch
import torch.distributed as dist

import scrimp
from bench import pretrained
from bench.convergence.runs import Result, Settings, on_each_seed, result
from bench.models import warm_up_and_decay
from bench.ranks import require_identical_replicas
from scrimp.codecs import Exact

_STEPS = 60
_EXCHANGES: dict[str, dict[str, Any]] = {"Exact": {"codec": Exact()}, "default": {}}


def distilgpt2(settings: Settings) -> dict[str, list[Result]]:
    return on_each_seed(_train, dataclasses.replace(settings, seeds=1), _EXCHANGES, ranks=2)


def _train(device: torch.device, settings: Settings, name: str, seed: int) -> Result:
    model, passages = pretrained.distilgpt2(device), pretrained.Passages(device, seed)
    steps, losses = settings.steps or _STEPS, []
    torch.manual_seed(seed * dist.get_world_size() + dist.get_rank())
    optimizer = scrimp.distributed.ShardedOptimizer(
        model.parameters(), scrimp.optim.AdamW, lr=1e-4, max_grad_norm=1.0, **_EXCHANGES[name]
    )
    schedule = warm_up_and_decay(optimizer, steps)
    for step in range(steps):
        optimizer.zero_grad()
        loss = passages.loss(model, step)
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    require_identical_replicas(model)
    return result(passages.validation_loss(model), optimizer.stats()["bytes_sent"], losses)
