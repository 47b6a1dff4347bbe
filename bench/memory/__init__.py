"""Peak memory, by the operating system's count, and what saving it costs in time."""

import argparse
from collections.abc import Iterator

from bench.memory import (
    budget,
    capped,
    compiled,
    exactness,
    finetune,
    lengths,
    lossy,
    optimizers,
    swap,
    trainer,
)
from scrimp.bench.report import Row, add_directory_argument

_SUITES = {
    "optimizers": optimizers,
    "lossy": lossy,
    "swap": swap,
    "capped": capped,
    "trainer": trainer,
    "budget": budget,
    "lengths": lengths,
    "compiled": compiled,
    "finetune": finetune,
    "exact": exactness,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--suites", nargs="+", choices=_SUITES, default=list(_SUITES))
    add_directory_argument(parser)
    for suite in _SUITES.values():
        suite.add_arguments(parser)


def run(arguments: argparse.Namespace) -> Iterator[Row]:
    for name in arguments.suites:
        yield from _SUITES[name].run(arguments)
