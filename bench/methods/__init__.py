"""The less common ways to train on less, each beside ordinary training.

Each suite is a module of this package with `run(arguments) -> list[Row]`. It reads `seeds`, and
`quick`, which shrinks its task to a second or two for a check that it runs.
"""

import argparse
import importlib
from collections.abc import Iterator

from scrimp.bench.report import Row, positive

_SUITES = ("sparse", "four_bit", "odeint", "fixed_point", "kfac", "ridge", "interlocked", "blocks")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--suites", nargs="+", choices=_SUITES, default=list(_SUITES))
    parser.add_argument("--seeds", type=positive, default=3)
    parser.add_argument(
        "--quick", action="store_true", help="tiny tasks, whose figures mean nothing"
    )


def run(arguments: argparse.Namespace) -> Iterator[Row]:
    if arguments.device.type != "cpu":
        raise SystemExit("these benchmarks run on the CPU; leave --device out")
    suites = [importlib.import_module(f"{__name__}.{name}") for name in arguments.suites]
    for suite in suites:
        yield from suite.run(arguments)
