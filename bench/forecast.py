"""`will_it_pay`'s forecast for a network like Seide et al.'s, against the steps themselves."""

import argparse
import dataclasses
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import scrimp
from bench import cluster, link
from bench.models import PAPER_WIDTHS, perceptron
from bench.ranks import on_ranks
from scrimp.bench.report import Row, positive
from scrimp.bench.timing import seconds
from scrimp.distributed import Forecast, will_it_pay

_LOOPBACK = "loopback"
_CONTENDERS: dict[str, dict[str, bool]] = {
    "scrimp-exact": {"compressed": False},
    "scrimp-default": {},
    "scrimp-double-buffer": {"double_buffer": True},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    rates = ["100mbit", "1gbit", _LOOPBACK]
    parser.add_argument("--rates", nargs="+", default=rates, help="of each rank's own link")
    parser.add_argument("--ranks", type=positive, default=2, help="two of them make the forecast")
    parser.add_argument("--rows", type=positive, default=256, help="of each rank's batch")
    parser.add_argument("--width", type=positive, default=512, help="the paper's is 2048")
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--contenders", nargs="*", choices=_CONTENDERS, default=list(_CONTENDERS))
    parser.add_argument("--table", type=positive, metavar="ROWS", help="print it for this batch")


def run(arguments: argparse.Namespace) -> list[Row]:
    if arguments.ranks < 2:
        raise SystemExit("a link needs two ranks or more")
    rows: list[Row] = []
    for rate in arguments.rates:
        if rate == _LOOPBACK:
            results = on_ranks(_compare, arguments.ranks, arguments.device, arguments)
        else:
            shape = arguments.ranks, 1
            results = cluster.on_nodes(_compare, shape, rate, arguments.device, arguments)
        rows += [{"link": rate, **row} for row in results]
    return rows


def _forecast(
    device: torch.device, widths: tuple[int, ...], rows: int, pair: dist.ProcessGroup
) -> Forecast:
    model = perceptron(widths, nn.Sigmoid).to(device)
    x = torch.randn(rows, widths[0], device=device)
    y = torch.randint(widths[-1], (rows,), device=device)

    def backward(batch: tuple[Tensor, Tensor]) -> None:
        torch.autograd.backward(nn.functional.cross_entropy(model(batch[0]), batch[1]))

    batch, kind = TensorDataset(x, y), scrimp.optim.Adagrad
    return will_it_pay(model, backward, batch, kind, process_group=pair, lr=1e-4, momentum=0.9)


def _compare(device: torch.device, arguments: argparse.Namespace) -> list[Row]:
    """Forecasts and steps take turns, so that a machine whose speed drifts treats them alike."""
    widths = (PAPER_WIDTHS[0], *[arguments.width] * (len(PAPER_WIDTHS) - 2), PAPER_WIDTHS[-1])
    pair, forecasts = dist.new_group([0, 1]), []
    runs = {
        n: link.warmed_up_steps(n, device, arguments.rows, widths) for n in arguments.contenders
    }
    measured: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(arguments.rounds):
        start = time.perf_counter()
        if dist.get_rank() < 2:
            forecasts.append(_forecast(device, widths, arguments.rows, pair))
        dist.barrier()
        took = time.perf_counter() - start
        for name, steps in runs.items():
            measured[name].append(_steady_step(steps, device, "double_buffer" in _CONTENDERS[name]))
    if dist.get_rank() != 0:
        return []
    if arguments.table:
        print(dataclasses.replace(forecasts[-1], batch_size=arguments.table), end="\n\n")
    rows: list[Row] = []
    for name, times in measured.items():
        options = _CONTENDERS[name]
        told = [
            f.predict(arguments.ranks, rows=arguments.rows, **options).seconds for f in forecasts
        ]
        errors = [guess / actual - 1 for guess, actual in zip(told, times, strict=True)]
        rows.append(
            {
                "contender": name,
                "predicted ms": statistics.median(told) * 1e3,
                "measured ms": statistics.median(times) * 1e3,
                "error": f"{statistics.median(told) / statistics.median(times) - 1:+.1%}",
                "in each round": " ".join(f"{error:+.0%}" for error in errors),
                "s to forecast": took,
            }
        )
    return rows or [{"s to forecast": took}]


def _steady_step(steps: Callable[[int], object], device: torch.device, is_delayed: bool) -> float:
    if not is_delayed:
        return statistics.median(seconds(partial(steps, 1), device) for _ in range(3))
    # The first batch of a double buffer has nothing to overlap with.
    return (seconds(partial(steps, 5), device) - seconds(partial(steps, 1), device)) / 4
