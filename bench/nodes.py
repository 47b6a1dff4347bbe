"""Runs a script as on several machines, each with its own address, torchrun and limited link."""

import argparse
import json
import subprocess

from bench import cluster
from scrimp.bench.report import Row, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nodes", type=positive, default=4)
    parser.add_argument("--ranks-per-node", type=positive, default=1)
    parser.add_argument("--rate", default="100mbit", help="as tc writes it; default: %(default)s")
    parser.add_argument("program", nargs="+", help="the script and its arguments, after --")


def run(arguments: argparse.Namespace) -> list[Row]:
    if arguments.device.type != "cpu":
        raise SystemExit("the script chooses its own device; leave --device out")
    with cluster.machines(arguments.nodes, arguments.rate) as names:
        cluster.launch(names, arguments.ranks_per_node, arguments.program)
        return [_traffic(node, name) for node, name in enumerate(names)]


def _traffic(node: int, name: str) -> Row:
    command = ["ip", "-json", "-statistics", "-n", name, "link", "show", cluster.DEVICE]
    counts = json.loads(subprocess.check_output(command))[0]["stats64"]
    return {
        "node": cluster.address(node),
        "MB sent": counts["tx"]["bytes"] / 1e6,
        "MB received": counts["rx"]["bytes"] / 1e6,
    }
