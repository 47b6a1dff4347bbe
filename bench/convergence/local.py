"""The small transformer under local steps on four ranks, on the batches of `words` and `muon`."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from bench.convergence.muon import MUON
from bench.convergence.runs import Result, Settings, on_each_seed, result
from bench.convergence.words import ADAMW, ROWS, STEPS
from bench.data import load_text
from bench.models import Transformer, warm_up_and_decay
from bench.ranks import require_identical_replicas
from scrimp.codecs import Exact
from scrimp.distributed import LocalSteps
from scrimp.optim import AdamW, Muon, muon_groups

EVERY = 16
_text = cache(load_text)


def muon_inside(model: nn.Module) -> Optimizer:
    return Muon(muon_groups(model, adamw_options={"betas": (0.9, 0.999)}), **MUON)


def _adamw_inside(model: nn.Module) -> Optimizer:
    return AdamW(model.parameters(), ADAMW["lr"])


_SMALL = {"anchor_dtype": torch.bfloat16, "residual_dtype": torch.bfloat16, "state_bits": 8}
_RUNS: dict[str, tuple[Callable[[nn.Module], Optimizer], dict[str, Any]]] = {
    "Muon, exact deltas": (muon_inside, {"codec": Exact()}),
    "Muon": (muon_inside, {}),
    "Muon, overlap": (muon_inside, {"overlap": True}),
    "Muon, small state": (muon_inside, _SMALL),
    "AdamW": (_adamw_inside, {}),
}


def compare(settings: Settings) -> dict[str, list[Result]]:
    return on_each_seed(_train, settings, _RUNS)


def _train(device: torch.device, settings: Settings, name: str, seed: int) -> Result:
    torch.manual_seed(seed)
    steps, net, losses = settings.steps or STEPS, Transformer().to(device), []
    inside, options = _RUNS[name]
    optimizer = LocalSteps(inside(net), EVERY, **options)
    schedule, generator = warm_up_and_decay(optimizer, steps), torch.Generator().manual_seed(seed)
    for _ in range(steps):
        rows = _text().batch(ROWS, generator).chunk(dist.get_world_size())[dist.get_rank()]
        optimizer.zero_grad()
        loss = net(rows.to(device))
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    optimizer.flush()
    require_identical_replicas(net)
    score = net.mean_loss(_text().validation) if dist.get_rank() == 0 else 0.0
    return result(score, optimizer.stats()["bytes_sent"], losses)
