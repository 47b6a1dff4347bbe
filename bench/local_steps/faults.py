"""The small transformer at four sites under a manager, undisturbed and then with faults.

Sites are killed in turn, every other one in mid-exchange, and start again with nothing. Half way
through, one site's link is cut for a while.
"""

import argparse
import contextlib
import hashlib
import logging
import os
import signal
import subprocess
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any

import torch

from bench import cluster
from bench.convergence.local import EVERY, muon_inside
from bench.convergence.words import ROWS, STEPS
from bench.data import Text, load_text
from bench.local_steps import sites
from bench.models import Transformer
from scrimp.bench.report import Row, positive
from scrimp.distributed import LocalSteps

_SITES, _TIMEOUT_SECONDS = 4, 5
_LIGHTHOUSE = {"min_replicas": 2, "join_timeout_ms": 3000, "heartbeat_timeout_ms": 1500}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--faults-rounds", type=positive, default=STEPS // EVERY)
    parser.add_argument("--faults-kills", type=positive, default=10)
    parser.add_argument("--faults-partition", type=positive, default=8, metavar="SECONDS")


def run(arguments: argparse.Namespace) -> list[Row]:
    rounds, kills, text = arguments.faults_rounds, arguments.faults_kills, load_text()
    gap = rounds // (kills + 3)
    if gap < 3:
        raise SystemExit(f"{kills} kills need {3 * (kills + 3)} rounds; raise --faults-rounds")
    kinds = ["in mid-exchange" if number % 2 else "while training" for number in range(kills)]
    kinds.insert(kills // 2, "partition")
    runs = {"undisturbed": _run(rounds, {}, 0, text)}
    faults = {gap * number: kind for number, kind in enumerate(kinds, 1)}
    runs["with faults"] = _run(rounds, faults, arguments.faults_partition, text)
    first = runs["undisturbed"]["validation loss"]
    return [
        {"op": "faults", "contender": name, **row, "%": 100 * (row["validation loss"] / first - 1)}
        for name, row in runs.items()
    ]


def _run(rounds: int, faults: dict[int, str], cut_seconds: int, text: Text) -> dict[str, Any]:
    digests: dict[int, list[str]] = defaultdict(list)
    losses: list[float] = []
    counts, failures = dict.fromkeys(("kills", "partitions"), 0), set()
    with contextlib.ExitStack() as stack:
        first, *machines = stack.enter_context(cluster.machines(_SITES + 1, "1gbit"))
        stack.enter_context(sites.lighthouse(first, **_LIGHTHOUSE))

        def started(number: int) -> sites.Site:
            site = sites.Site(machines[number], _train, number + 1, rounds, text)
            stack.callback(site.kill)
            return site

        running, joined, doomed = {n: started(n) for n in range(_SITES)}, set[int](), set[int]()
        while running:
            ready = wait([site.reports for site in running.values()])
            number = next(n for n, site in running.items() if site.reports in ready)
            try:
                kind, *values = running[number].reports.recv()
            except EOFError:
                if number not in doomed:
                    raise SystemExit("a site failed; its error is above") from None
                doomed.remove(number)
                joined.remove(number)
                counts["kills"] += 1
                running[number] = started(number)
                continue
            if kind == "done":
                if faults or len(joined) < _SITES:
                    raise SystemExit("the run ended before its faults had; raise --faults-rounds")
                losses += values
                del running[number]
            elif kind == "failed":
                failures.add(values[0])
            else:
                joined.add(number)
                digests[values[0]].append(values[1])
                is_due = faults and min(faults) <= values[0] and len(joined - doomed) == _SITES
                if is_due and number == sum(counts.values()) % _SITES:
                    fault = faults.pop(min(faults))
                    if fault == "partition":
                        counts["partitions"] += 1
                        joined.remove(number)
                        stack.callback(_cut_off(machines[number], cut_seconds).join)
                    else:
                        doomed.add(number)
                        chosen = signal.SIGUSR1 if fault == "in mid-exchange" else signal.SIGKILL
                        os.kill(running[number].process.pid or 0, chosen)
    if split := [number for number, found in digests.items() if len(set(found)) > 1]:
        raise AssertionError(f"the sites' weights differed after rounds {split}")
    if len(set(losses)) != 1:
        raise AssertionError(f"the sites ended with the losses {losses}")
    taken = sum(min(len(digests[number]), _SITES) for number in range(1, rounds + 1))
    return counts | {
        "rounds tried twice": len(failures),
        "sites in a round": taken / rounds,
        "validation loss": losses[0],
    }


def _cut_off(machine: str, seconds: int) -> threading.Timer:
    def set_link(state: str) -> None:
        subprocess.run(["ip", "-n", machine, "link", "set", cluster.DEVICE, state], check=True)

    set_link("down")
    (timer := threading.Timer(seconds, set_link, ["up"])).start()
    return timer


def _die_in_the_next_exchange(optimizer: LocalSteps) -> None:
    """Once the deltas have gone up to their owners, and before its own results have all left."""
    comm: Any = optimizer._rounds.members.comm
    gather = comm.start_all_gather

    def dying(gathered: torch.Tensor, own: torch.Tensor) -> Any:
        work = gather(gathered, own)
        if own.dtype == torch.uint8:
            os.kill(os.getpid(), signal.SIGKILL)
        return work

    comm.start_all_gather = dying


def _train(report: Callable[[Any], None], node: int, rounds: int, text: Text) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.manual_seed(0)
    model = Transformer()
    inner, steps = muon_inside(model), rounds * EVERY
    rate = inner.param_groups[0]["lr"]
    optimizer = LocalSteps(inner, EVERY, manager=sites.manager_for(node, _TIMEOUT_SECONDS))
    signal.signal(signal.SIGUSR1, lambda *_: _die_in_the_next_exchange(optimizer))
    while (before := optimizer.rounds) < rounds:
        failures = optimizer.stats()["failed_exchanges"]
        generator = torch.Generator().manual_seed(1000 * before + 10 * int(failures) + node)
        for step in range(before * EVERY, (before + 1) * EVERY):
            for group in optimizer.param_groups:
                group["lr"] = rate * min((step + 1) / (steps / 20), 1 - step / steps)
            optimizer.zero_grad()
            model(text.batch(ROWS // _SITES, generator)).backward()
            optimizer.step()
        if optimizer.stats()["failed_exchanges"] > failures:
            report(("failed", before))
        else:
            flat = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
            report(("round", optimizer.rounds, hashlib.sha1(flat.numpy().tobytes()).hexdigest()))
    optimizer.flush()
    report(("done", model.mean_loss(text.validation)))
