"""Processes on the machines of `bench.cluster`, which can be killed and started again."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch

from bench import cluster, slow_link
from bench.ranks import share_cores

LIGHTHOUSE_PORT = 29510

_context = multiprocessing.get_context("forkserver")
# A site then starts in a small share of a round, as it does where rounds take minutes.
_context.set_forkserver_preload(["scrimp", "torch._dynamo", "torchft"])


class Site:
    """Runs `work(report, *arguments)` on a machine. What it reports arrives in `reports`."""

    def __init__(self, machine: str, work: Callable[..., None], *arguments: Any) -> None:
        # torchft would log every request, and the store warns of addresses with no host name.
        os.environ.update(RUST_LOG="error", TORCH_CPP_LOG_LEVEL="ERROR")
        self.reports, sending = _context.Pipe(duplex=False)
        self.process = _context.Process(target=_main, args=(machine, sending, work, arguments))
        self.process.start()
        sending.close()

    def next_report(self) -> Any:
        try:
            return self.reports.recv()
        except EOFError:
            raise SystemExit("a site failed; its error is above") from None

    def kill(self) -> None:
        self.process.kill()
        self.process.join()


def _main(machine: str, reports: Connection, work: Callable[..., None], arguments: Any) -> None:
    with open(f"/run/netns/{machine}") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0) != 0:
            raise OSError(ctypes.get_errno(), f"could not enter {machine}")
    os.environ.update(slow_link.settings(cluster.DEVICE))
    torch.set_num_threads(1)
    share_cores()
    work(reports.send, *arguments)
    signal.pause()  # The others may still need this one's store.


def _serve(report: Callable[[Any], None], options: dict[str, int]) -> None:
    from torchft.coordination import LighthouseServer

    server = LighthouseServer(f"{cluster.address(0)}:{LIGHTHOUSE_PORT}", **options)
    report(server.address())
    signal.pause()


@contextlib.contextmanager
def lighthouse(first_machine: str, **options: int) -> Iterator[None]:
    site = Site(first_machine, _serve, options)
    try:
        site.next_report()
        yield
    finally:
        site.kill()


def manager_for(node: int, timeout: float) -> Any:
    from scrimp.distributed import elastic_manager

    address, name = f"{cluster.address(0)}:{LIGHTHOUSE_PORT}", f"site{node}"
    return elastic_manager(
        address, hostname=cluster.address(node), timeout=timeout, replica_id=name
    )
