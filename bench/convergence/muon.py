"""The small transformer under Muon, with AdamW for its embeddings, head and vectors."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from bench.convergence import optimizers
from bench.convergence.runs import Result, Settings
from bench.convergence.words import ADAMW
from scrimp.optim import Muon, muon_groups

MUON: dict[str, Any] = {"lr": ADAMW["lr"], "adjust_lr_fn": "match_rms_adamw"}


def _torch_muon(model: nn.Module) -> list[Optimizer]:
    matrices, others = (group["params"] for group in muon_groups(model))
    return [
        torch.optim.Muon(matrices, **MUON),
        torch.optim.AdamW(others, **ADAMW, weight_decay=0.1),
    ]


def _torch_adamw(model: nn.Module, **options: Any) -> list[Optimizer]:
    return [torch.optim.AdamW(model.parameters(), **ADAMW, **options)]


def _ours(model: nn.Module, **options: Any) -> list[Optimizer]:
    return [Muon(muon_groups(model), **MUON | options)]


_ALONE: dict[str, optimizers.Build] = {
    "torch's Muon and AdamW": _torch_muon,
    "Muon": _ours,
    "Muon, 8-bit state": partial(_ours, state_bits=8),
    "Muon, 4-bit state": partial(_ours, state_bits=4),
    "Muon, no adjust_lr_fn": partial(_ours, adjust_lr_fn=None),
    "torch's AdamW": _torch_adamw,
    "torch's AdamW, with Muon's decay": partial(_torch_adamw, weight_decay=0.1),
}


def alone(settings: Settings) -> dict[str, list[Result]]:
    return optimizers.in_one_process(settings, _ALONE)
