"""The small transformer under AdamW on four ranks, with 32 rows of 32 tokens in a step."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import scrimp
from bench.convergence import bf16_products
from bench.convergence.runs import OnRanks, Result, Settings, result
from bench.data import load_text
from bench.models import Transformer, warm_up_and_decay
from bench.ranks import require_identical_replicas
from scrimp.codecs import Exact, Rotated
from scrimp.distributed import ShardedOptimizer, compress

STEPS, ROWS = 2400, 32
ADAMW: dict[str, Any] = {"lr": 5e-3, "betas": (0.9, 0.95)}

_CLIPPED: dict[str, Any] = {"max_grad_norm": 0.5}
_SHARDED: dict[str, dict[str, Any]] = {
    "Exact": {"codec": Exact()},
    "default": {},
    "Rotated(bits=4)": {"codec": Rotated(4)},
    "Exact, clipped": {"codec": Exact(), **_CLIPPED},
    "default, clipped": _CLIPPED,
}
_HOOK, _POWER_SGD = "compress(ddp)", "torch's PowerSGD, rank 2"
_text = functools.cache(load_text)


def _train(device: torch.device, settings: Settings, name: str, seed: int) -> Result:
    torch.manual_seed(seed)
    ranks, net = dist.get_world_size(), Transformer().to(device)
    model: nn.Module = net
    optimizer: torch.optim.Optimizer
    if name in _SHARDED:
        optimizer = ShardedOptimizer(
            net.parameters(), scrimp.optim.AdamW, **ADAMW, **_SHARDED[name]
        )
        stats = optimizer.stats
    else:
        model = DistributedDataParallel(net, bucket_cap_mb=1024)
        optimizer = torch.optim.AdamW(net.parameters(), **ADAMW, fused=True)
        if name == _HOOK:
            stats = compress(model).stats
        else:
            # The lowest rank that sends no fewer bytes than we do. It cannot start sooner.
            state = powerSGD_hook.PowerSGDState(None, 2, start_powerSGD_iter=2)
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)

            def stats() -> dict[str, float]:
                return {"bytes_sent": state.compression_stats()[2] * 4 * 2 * (ranks - 1) / ranks}

    is_clipped = name.endswith("clipped")
    if is_clipped and device.type == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        bf16_products.install()
    losses = take_steps(model, optimizer, device, settings.steps, seed, in_bf16_halves=is_clipped)
    return result(validation_loss(net), stats()["bytes_sent"], losses)


def take_steps(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    device: torch.device,
    steps: int | None,
    seed: int,
    *,
    in_bf16_halves: bool = False,
) -> list[float]:
    """Trains on this rank's share of the seed's batches, and returns each step's loss."""
    steps, losses = steps or STEPS, []
    schedule, generator = warm_up_and_decay(optimizer, steps), torch.Generator().manual_seed(seed)
    for _ in range(steps):
        rows = _text().batch(ROWS, generator).chunk(dist.get_world_size())[dist.get_rank()]
        parts = rows.to(device).chunk(1 + in_bf16_halves)
        optimizer.zero_grad()
        for part in parts:
            with torch.autocast(device.type, torch.bfloat16, enabled=in_bf16_halves):
                loss = model(part)
            (loss / len(parts)).backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


def validation_loss(net: Transformer) -> float:
    """Every rank must call it, and hold the same weights. Only the first computes the loss."""
    require_identical_replicas(net)
    return net.mean_loss(_text().validation) if dist.get_rank() == 0 else 0.0


SUITES = {
    "transformer": OnRanks(_train, ("Exact", "default", "Rotated(bits=4)", _HOOK, _POWER_SGD)),
    # These runs also accumulate two half batches, under bf16 autocast.
    "transformer-clipped": OnRanks(_train, ("Exact, clipped", "default, clipped")),
}
