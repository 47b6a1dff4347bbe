"""Pipelines: the partitioner's search and forecast, the codec's cost, and the schedules."""

import argparse
from collections.abc import Iterator

from bench import pretrained
from bench.pipeline import budget, forecast, link, loss, search, sleeping
from scrimp.bench.report import Row, positive

_SUITES = {
    "search": search.run,
    "forecast": forecast.run,
    "small": loss.small,
    "pretrained": loss.fine_tuned,
    "link": link.run,
    "sleeping": sleeping.run,
    "budget": budget.run,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--suites", nargs="+", choices=_SUITES, default=list(_SUITES))
    parser.add_argument("--seeds", type=positive, default=3, help="of the small transformer")
    parser.add_argument("--steps", type=positive, help="in place of each suite's own number")
    parser.add_argument(
        "--models",
        nargs="+",
        default=[pretrained.DISTILGPT2, pretrained.SMOLLM2],
        metavar="NAME",
        help="the language models that the pretrained suite fine-tunes; default: %(default)s",
    )
    parser.add_argument(
        "--lr",
        type=float,
        default=1e-4,
        help="the pretrained suite's learning rate; default: %(default)s",
    )
    parser.add_argument("--rate", default="100mbit", help="of the link; default: %(default)s")


def run(arguments: argparse.Namespace) -> Iterator[Row]:
    for name in arguments.suites:
        yield from _SUITES[name](arguments)
