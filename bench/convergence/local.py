"""The small transformer under local steps on four ranks, on the batches of `words` and `muon`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from bench.convergence.muon import MUON
from bench.convergence.runs import OnRanks, Result, Settings, result
from bench.convergence.words import ADAMW, take_steps, validation_loss
from bench.models import Transformer
from scrimp.codecs import Exact
from scrimp.distributed import LocalSteps
from scrimp.optim import AdamW, Muon, muon_groups

EVERY = 16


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


def _train(device: torch.device, settings: Settings, name: str, seed: int) -> Result:
    torch.manual_seed(seed)
    net = Transformer().to(device)
    inside, options = _RUNS[name]
    optimizer = LocalSteps(inside(net), EVERY, **options)
    losses = take_steps(net, optimizer, device, settings.steps, seed)
    optimizer.flush()
    return result(validation_loss(net), optimizer.stats()["bytes_sent"], losses)


SUITES = {"local-steps": OnRanks(_train, _RUNS)}
