"""Trains a model whose weights, gradients and state are three times a hard cap on memory."""

import argparse
import resource
import time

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
    rows = [
        on_ranks(_train, 1, arguments.device, layers, limit, to)
        for limit, to in ((None, None), (cap, None), (cap, directory))
    ]
    if rows[0]["last loss"] != rows[2]["last loss"]:
        raise AssertionError(f"offloading changed the loss: {rows}")
    return rows


def _impose(cap: int, device: torch.device) -> None:
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(cap / total, device)
    else:
        # Linux then refuses any private, writable memory beyond it: Python's and torch's too.
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))


def _train(device: torch.device, layers: int, cap: int | None, to: str | None) -> Row:
    row = {
        "op": f"{layers * _BYTES_PER_LAYER / 2**30:.1f} GiB of weights, gradients and state",
        "contender": ("offloaded" if to else "resident") + (", capped" if cap else ""),
    }
    if cap:
        _impose(cap, device)
    try:
        loss, seconds = _steps(device, layers, to)
    except RuntimeError as error:
        if to or not cap or "memory" not in str(error):
            raise
        return row | {"outcome": "out of memory"}
    return row | {"ms": 1e3 * seconds, "peak, MiB": process_peak(device) / 2**20, "last loss": loss}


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
