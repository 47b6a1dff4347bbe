"""The small transformer under Muon, with AdamW for its embeddings, head and vectors."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from bench.convergence import optimizers
from bench.convergence.runs import OnRanks, Result, Settings, result
from bench.convergence.words import ADAMW, take_steps, validation_loss
from bench.models import Transformer
from scrimp.codecs import Balanced, Exact, Float8
from scrimp.distributed import Recipe, ShardedOptimizer, compress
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


_SHARDED: dict[str, dict[str, Any]] = {
    "Exact": {"codec": Exact()},
    "default": {},
    "default, 8-bit state": {"state_bits": 8},
    "matrices at 2 bits up": {},
}
_MATRIX_CODECS = {"matrices at 2 bits up": Recipe(Balanced(2), Balanced(1))}
_COMPRESSED: dict[str, dict[str, Any]] = {
    "compress(ddp)": {},
    "compress(ddp), 1 bit up and 2 down": {"codec": Recipe(Balanced(1), Balanced(2), Float8())},
    "compress(ddp), 2 bits": {"codec": Recipe(Balanced(2), Balanced(2), Float8())},
    "compress(ddp), 4 bits": {"codec": Recipe(Balanced(4), Balanced(4), Float8())},
}


def _train(device: torch.device, settings: Settings, name: str, seed: int) -> Result:
    torch.manual_seed(seed)
    net = Transformer().to(device)
    model: nn.Module = net
    optimizer: Optimizer
    if name in _SHARDED:
        groups = muon_groups(net)
        if name in _MATRIX_CODECS:
            groups[0]["codec"] = _MATRIX_CODECS[name]
        optimizer = ShardedOptimizer(groups, Muon, **MUON, **_SHARDED[name])
        stats = optimizer.stats
    else:
        model, optimizer = DistributedDataParallel(net), Muon(muon_groups(net), **MUON)
        stats = compress(model, **_COMPRESSED[name]).stats
    losses = take_steps(model, optimizer, device, settings.steps, seed)
    # The owners of whole matrices send slightly different amounts.
    sent = torch.tensor(stats()["bytes_sent"], device=device)
    dist.all_reduce(sent, dist.ReduceOp.MAX)
    return result(validation_loss(net), sent.item(), losses)


SUITES: dict[str, OnRanks | optimizers.InOneProcess] = {
    "muon": optimizers.InOneProcess(_ALONE),
    "muon-ranks": OnRanks(_train, _SHARDED | _COMPRESSED),
}
