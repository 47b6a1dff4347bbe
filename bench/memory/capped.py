"""Trains a model whose weights, gradients and state are three times a cap on memory."""

import argparse
import time
from typing import Any

import torch
from torch import nn

import scrimp
from bench.memory.peak import process_peak
from bench.ranks import on_ranks
from scrimp.bench.report import Row, positive

_WIDTH, _STEPS = 1024, 3
_BYTES_PER_LAYER = 16 * 12 * _WIDTH**2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cap", type=positive, default=1 << 30, help="bytes, for the whole process"
    )


def run(arguments: argparse.Namespace) -> list[Row]:
    cap, directory = arguments.cap, arguments.directory
    layers = -(-3 * cap // _BYTES_PER_LAYER)
    rows = [on_ranks(_train, 1, arguments.device, layers, to) for to in (None, directory)]
    if rows[0]["last loss"] != rows[1]["last loss"]:
        raise AssertionError(f"offloading changed the loss: {rows}")
    return [row | {"% of the cap": 100 * 2**20 * row["peak, MiB"] / cap} for row in rows]


def _train(device: torch.device, layers: int, to: str | None) -> dict[str, Any]:
    # RLIMIT_DATA cannot impose the cap: it counts the heap's addresses, which no trim gives back.
    loss, seconds = _steps(device, layers, to)
    return {
        "op": f"{layers * _BYTES_PER_LAYER / 2**30:.1f} GiB of weights, gradients and state",
        "contender": "offloaded" if to else "resident",
        "ms": 1e3 * seconds,
        "peak, MiB": process_peak(device) / 2**20,
        "last loss": loss,
    }


def _steps(device: torch.device, layers: int, to: str | None) -> tuple[float, float]:
    torch.manual_seed(0)
    with torch.device("meta" if to else device):
        model = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(_WIDTH, 16, 4 * _WIDTH, norm_first=True)
                for _ in range(layers)
            )
        )
    if to:
        scrimp.memory.offload_weights(model, to, device)
    torch.manual_seed(0)
    for name, param in model.named_parameters():
        nn.init.normal_(param, 1.0 if "norm" in name and "weight" in name else 0.0, 0.02)
    optimizer = scrimp.optim.AdamW(model.parameters(), lr=1e-4, max_grad_norm=1.0, offload=to)
    for _ in range(_STEPS):
        start, x = time.perf_counter(), torch.randn(64, 1, _WIDTH, device=device)
        loss = nn.functional.mse_loss(model(x), x.flip(0))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        last = loss.item()
    return last, time.perf_counter() - start
