"""Several machines on one: a network namespace each, on a switch, each with its own torchrun."""

import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from bench import slow_link
from bench.ranks import join_group

Result = TypeVar("Result")

DEVICE = "eth0"
_ROOT = Path(__file__).parents[1]
_MOST_NODES = 250


def address(node: int) -> str:
    """It exists only inside the namespaces, which have no route to anywhere else."""
    return f"10.77.0.{node + 1}"


def _ip(*arguments: str) -> None:
    result = subprocess.run(["ip", *arguments], capture_output=True, text=True)
    if result.returncode != 0:
        raise SystemExit(f"ip {' '.join(arguments)} failed ({result.stderr.strip()}); run as root")


@contextlib.contextmanager
def machines(count: int, rate: str, delay: int = 0) -> Iterator[list[str]]:
    """The namespaces' names. Each sends and receives at `rate`. All are removed afterwards.

    A packet takes `delay` milliseconds from one to another.
    """
    slow_link.require_tools()
    if count > _MOST_NODES:
        raise SystemExit(f"{count} nodes do not fit one subnet; ask for {_MOST_NODES} at most")
    switch, *names = (f"scrimp-{os.getpid()}-{name}" for name in ("switch", *range(count)))
    with contextlib.ExitStack() as stack:
        for name in (switch, *names):
            _ip("netns", "add", name)
            stack.callback(_ip, "netns", "delete", name)
        _ip("-n", switch, "link", "add", "name", "br0", "up", "type", "bridge")
        for node, name in enumerate(names):
            port, peer = f"port{node}", ("peer", "name", DEVICE, "netns", name)
            _ip("-n", switch, "link", "add", "name", port, "type", "veth", *peer)
            bridge = _delay_line(stack, switch, node, delay / 2) if delay else "br0"
            _ip("-n", switch, "link", "set", port, "master", bridge, "up")
            _ip("-n", name, "address", "add", f"{address(node)}/24", "dev", DEVICE)
            for device in ("lo", DEVICE):
                _ip("-n", name, "link", "set", device, "up")
            slow_link.limit(DEVICE, rate, "-n", name)
            slow_link.limit(port, rate, "-n", switch)
        yield names


def _delay_line(stack: contextlib.ExitStack, switch: str, node: int, milliseconds: float) -> str:
    """A new bridge, joined to the switch's by VDE's wirefilter. Not every kernel has netem."""
    if not (shutil.which("vde_switch") and shutil.which("wirefilter")):
        raise SystemExit("delaying the link needs VDE; install vde-switch and vde-wirefilter")
    bridge, near, far = f"br{node + 1}", f"near{node}", f"far{node}"
    _ip("-n", switch, "link", "add", "name", bridge, "up", "type", "bridge")
    for tap, master in ((near, bridge), (far, "br0")):
        _ip("-n", switch, "tuntap", "add", "dev", tap, "mode", "tap")
        _ip("-n", switch, "link", "set", tap, "master", master, "txqueuelen", "10000", "up")
    socket = Path(stack.enter_context(tempfile.TemporaryDirectory()), "hub")
    for command in (
        ["vde_switch", "--hub", "--tap", near, "--sock", str(socket)],
        ["wirefilter", "-v", f"{socket}:tap://{far}", "-d", str(milliseconds)],
    ):
        # Both end when their input does.
        quiet: Any = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        process = subprocess.Popen(
            ["ip", "netns", "exec", switch, *command], stdin=subprocess.PIPE, **quiet
        )
        stack.callback(stack.enter_context(process).kill)
        while not (socket / "ctl").exists():
            if process.poll() is not None:
                raise SystemExit(f"{' '.join(command)} failed")
            time.sleep(0.05)
    return bridge


def environment(processes: int) -> dict[str, str]:
    """For each of that many processes on these machines, which share their cores."""
    threads = max(1, len(os.sched_getaffinity(0)) // processes)
    variables = os.environ | slow_link.settings(DEVICE) | {"OMP_NUM_THREADS": str(threads)}
    variables["PYTHONPATH"] = os.pathsep.join([str(_ROOT), *sys.path])
    # The store warns of every address that has no host name.
    variables.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    return variables


def launch(names: Sequence[str], per_node: int, program: Sequence[str]) -> None:
    """Runs torchrun with `program` on each machine, until all have ended or one has failed."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr", address(0)]
    torchrun += ["--nnodes", str(len(names)), "--nproc-per-node", str(per_node)]
    variables = environment(len(names) * per_node)
    with contextlib.ExitStack() as stack:
        running = []
        for node, name in enumerate(names):
            command = ["ip", "netns", "exec", name, *torchrun, "--node-rank", str(node), *program]
            running.append(stack.enter_context(subprocess.Popen(command, env=variables)))
            stack.callback(running[-1].terminate)
        while (codes := {process.poll() for process in running}) != {0}:
            if codes - {0, None}:
                raise SystemExit("a node failed; its output is above")
            time.sleep(0.1)


def on_nodes(
    work: Callable[..., Result],
    shape: tuple[int, int],
    rate: str,
    device: torch.device,
    *arguments: Any,
) -> Result:
    """What `work(its device, *arguments)` returns on rank 0 of (nodes, ranks on each)."""
    with tempfile.TemporaryDirectory() as folder, machines(shape[0], rate) as names:
        Path(folder, "job").write_bytes(pickle.dumps((work, device.type, arguments)))
        launch(names, shape[1], ["-m", "bench.cluster", folder])
        result: Result = pickle.loads(Path(folder, "result").read_bytes())
    return result


def _rank_main(folder: Path) -> None:
    work, kind, arguments = pickle.loads((folder / "job").read_bytes())
    rank = int(os.environ["RANK"])
    result = work(join_group(kind, rank, int(os.environ["WORLD_SIZE"])), *arguments)
    if rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _rank_main(Path(sys.argv[1]))
