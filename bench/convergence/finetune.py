"""Fine-tunes pretrained language models on the standard library's source, on two ranks."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from bench import pretrained
from bench.convergence.runs import OnRanks, Result, Settings, result
from bench.models import warm_up_and_decay
from bench.ranks import require_identical_replicas
from scrimp.codecs import Exact
from scrimp.distributed import LocalSteps, ShardedOptimizer
from scrimp.optim import AdamW

_STEPS = 60
_EXCHANGES: dict[str, dict[str, Any]] = {"Exact": {"codec": Exact()}, "default": {}}
_LOCAL, _EVERY = "local steps", 6
_UNTRAINED = "before training"


def _train(
    source: str, lora_rank: int, device: torch.device, settings: Settings, name: str, seed: int
) -> Result:
    model, passages = pretrained.load(device, source), pretrained.Passages(device, seed, source)
    if name == _UNTRAINED:
        return result(passages.validation_loss(model), 0, [])
    steps, losses = settings.steps or _STEPS, []
    torch.manual_seed(seed * dist.get_world_size() + dist.get_rank())
    if lora_rank:
        import peft

        config = peft.LoraConfig(r=lora_rank, lora_alpha=lora_rank, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    rate = 1e-3 if lora_rank else 1e-4
    options: dict[str, Any] = {"lr": rate, "max_grad_norm": 1.0}
    optimizer: LocalSteps | ShardedOptimizer
    if name == _LOCAL:
        optimizer = LocalSteps(AdamW(model.parameters(), **options), _EVERY)
    else:
        optimizer = ShardedOptimizer(model.parameters(), AdamW, **options, **_EXCHANGES[name])
    schedule = warm_up_and_decay(optimizer, steps)
    for step in range(steps):
        optimizer.zero_grad()
        loss = passages.loss(model, step)
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    optimizer.flush()
    require_identical_replicas(model)
    return result(passages.validation_loss(model), optimizer.stats()["bytes_sent"], losses)


def _suite(model: str, lora_rank: int) -> OnRanks:
    runs = [*_EXCHANGES, _LOCAL, _UNTRAINED]
    return OnRanks(partial(_train, model, lora_rank), runs, ranks=2, has_one_seed=True)


SUITES = {
    "distilgpt2": _suite(pretrained.DISTILGPT2, 0),
    "smollm2": _suite(pretrained.SMOLLM2, 0),
    "smollm2-lora": _suite(pretrained.SMOLLM2, 16),
}
