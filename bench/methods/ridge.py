"""`LowRank` under each ridge: the small transformer's validation loss, on two ranks."""

import argparse

import torch
from torch.nn.parallel import DistributedDataParallel

from bench.convergence.words import ADAMW, take_steps
from bench.data import Text, load_text
from bench.figures import spread
from bench.models import Transformer
from bench.ranks import on_ranks, require_identical_replicas
from scrimp.bench.report import Row
from scrimp.codecs import Exact
from scrimp.distributed import LowRank, compress

_RANKS, _STEPS = 2, 400
_RIDGES = (0, 1e-12, 1e-4, 1e-2, 1)
_CODECS: list[LowRank | Exact] = [*(LowRank(4, ridge) for ridge in _RIDGES), Exact()]


def _train(text: Text, codec: LowRank | Exact, seed: int, quick: bool) -> tuple[float, float]:
    """The validation loss, and the bytes that a rank sent."""
    torch.manual_seed(seed)
    steps, net = 2 if quick else _STEPS, Transformer()
    model = DistributedDataParallel(net)
    exchange = compress(model, codec)
    optimizer = torch.optim.AdamW(net.parameters(), **ADAMW, fused=True)
    take_steps(model, optimizer, net.words.device, steps, seed)
    require_identical_replicas(net)
    loss = net.mean_loss(text.validation[:8] if quick else text.validation[::4])
    return loss, exchange.stats()["bytes_sent"]


def _compare(_: torch.device, seeds: int, quick: bool) -> list[Row]:
    text, rows = load_text(), list[Row]()
    runs = [[_train(text, codec, seed, quick) for seed in range(seeds)] for codec in _CODECS]
    for codec, results in zip(_CODECS, runs, strict=True):
        changes = [100 * (a[0] / b[0] - 1) for a, b in zip(results, runs[0], strict=True)]
        rows.append(
            {
                "task": f"transformer, {codec}",
                "loss": spread([loss for loss, _ in results], 3),
                "% above no ridge": spread(changes),
                "MB sent": results[0][1] / 1e6,
            }
        )
    return rows


def run(arguments: argparse.Namespace) -> list[Row]:
    return on_ranks(_compare, _RANKS, arguments.device, arguments.seeds, arguments.quick)
