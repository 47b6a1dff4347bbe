"""Local steps between machines that are network namespaces: speed on a far link, and faults."""

import argparse
from collections.abc import Iterator

from bench.local_steps import far_link, faults
from scrimp.bench.report import Row

_SUITES = {"link": far_link, "faults": faults}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--suites", nargs="+", choices=_SUITES, default=list(_SUITES))
    for suite in _SUITES.values():
        suite.add_arguments(parser)


def run(arguments: argparse.Namespace) -> Iterator[Row]:
    if arguments.device.type != "cpu":
        raise SystemExit("these sites share one machine's cores; leave --device out")
    for name in arguments.suites:
        yield from _SUITES[name].run(arguments)
