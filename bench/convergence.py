"""What compression and small state cost in accuracy, as means over paired seeds."""

import argparse
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import scrimp
from bench.data import FASHION_MNIST, load_fashion_mnist, load_text
from bench.models import Transformer, perceptron, warm_up_and_decay
from bench.ranks import on_ranks, require_identical_replicas
from scrimp.bench.report import Row, positive
from scrimp.codecs import Exact, OneBit
from scrimp.distributed import ShardedOptimizer

_RANKS = 4
_EXCHANGES: dict[str, dict[str, Any]] = {
    "Exact": {"codec": Exact()},
    "OneBit": {"codec": OneBit()},
    "OneBit, no residual": {"codec": OneBit(), "error_feedback": False},
}
_OPTIMIZERS: dict[str, tuple[Any, torch.dtype, dict[str, Any]]] = {
    "torch fp32": (torch.optim.AdamW, torch.float32, {}),
    "16-bit state": (scrimp.optim.AdamW, torch.float32, {"state_bits": 16}),
    "8-bit state": (scrimp.optim.AdamW, torch.float32, {"state_bits": 8}),
    "4-bit state": (scrimp.optim.AdamW, torch.float32, {"state_bits": 4}),
    "bf16 weights": (scrimp.optim.AdamW, torch.bfloat16, {}),
}
_DEFAULT_STEPS = {"exchange": 1000, "optimizers": 2400}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--suites", nargs="+", choices=_DEFAULT_STEPS, default=list(_DEFAULT_STEPS))
    parser.add_argument("--seeds", type=positive, default=3)
    parser.add_argument("--steps", type=positive, help=f"by default {_DEFAULT_STEPS}")
    parser.add_argument("--fashion-mnist", type=Path, default=FASHION_MNIST, metavar="FOLDER")


def run(arguments: argparse.Namespace) -> list[Row]:
    if "exchange" in arguments.suites and not any(arguments.fashion_mnist.glob("*-ubyte.gz")):
        raise SystemExit(
            f"{arguments.fashion_mnist} holds no Fashion-MNIST; install Debian's "
            "dataset-fashion-mnist, or name its folder with --fashion-mnist"
        )
    rows: list[Row] = []
    for suite in arguments.suites:
        steps = arguments.steps or _DEFAULT_STEPS[suite]
        if suite == "exchange":
            settings = arguments.fashion_mnist, arguments.seeds, steps
            rows += on_ranks(_compare_exchanges, _RANKS, arguments.device, *settings)
        else:
            rows += _compare_optimizers(arguments.device, arguments.seeds, steps)
    return rows


def _rows(task: str, results: dict[str, list[float]], *, is_relative: bool) -> list[Row]:
    """Each run against the first: in percent of it, or else in points."""
    means = {name: statistics.mean(values) for name, values in results.items()}
    first = next(iter(means.values()))
    return [
        {
            "task": task,
            "run": name,
            "mean": mean,
            "against the first": f"{mean / first - 1:+.2%}"
            if is_relative
            else f"{mean - first:+.2f}",
            "seeds": " ".join(f"{value:.4g}" for value in results[name]),
        }
        for name, mean in means.items()
    ]


def _compare_exchanges(device: torch.device, folder: Path, seeds: int, steps: int) -> list[Row]:
    images, labels = (t.to(device) for t in load_fashion_mnist(folder, "train"))
    test_images, test_labels = (t.to(device) for t in load_fashion_mnist(folder, "t10k"))

    def accuracy(seed: int, options: dict[str, Any]) -> float:
        torch.manual_seed(seed)
        model = perceptron((784, 256, 256, 10), nn.ReLU).to(device)
        optimizer = ShardedOptimizer(
            model.parameters(), scrimp.optim.Adagrad, lr=0.002, momentum=0.9, **options
        )
        for _ in range(steps):
            rows = torch.randint(len(images), (_RANKS, 64))[dist.get_rank()]
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
        require_identical_replicas(model)
        return 100 * float((model(test_images).argmax(1) == test_labels).float().mean())

    results = {name: [accuracy(s, o) for s in range(seeds)] for name, o in _EXCHANGES.items()}
    return _rows("Fashion-MNIST accuracy, %", results, is_relative=False)


def _validation_loss(name: str, seed: int, steps: int, device: torch.device) -> float:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    optimizer_class, dtype, extras = _OPTIMIZERS[name]
    text, model = load_text(), Transformer().to(device, dtype)
    optimizer = optimizer_class(model.parameters(), lr=5e-3, betas=(0.9, 0.95), **extras)
    schedule, generator = warm_up_and_decay(optimizer, steps), torch.Generator().manual_seed(seed)
    for _ in range(steps):
        optimizer.zero_grad()
        model(text.batch(32, generator).to(device)).backward()
        optimizer.step()
        schedule.step()
    return model.mean_loss(text.validation)


def _compare_optimizers(device: torch.device, seeds: int, steps: int) -> list[Row]:
    workers = min(len(os.sched_getaffinity(0)), seeds * len(_OPTIMIZERS))
    with ProcessPoolExecutor(workers, torch.multiprocessing.get_context("spawn")) as pool:
        runs = {
            name: [
                pool.submit(_validation_loss, name, seed, steps, device) for seed in range(seeds)
            ]
            for name in _OPTIMIZERS
        }
        results = {name: [run.result() for run in futures] for name, futures in runs.items()}
    return _rows("transformer validation loss", results, is_relative=True)
