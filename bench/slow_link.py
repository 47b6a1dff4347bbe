"""A private network whose one link is really rate-limited, and whose bytes Linux counts."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path

_CLONE_NEWNET = 0x40000000


def require_tools() -> None:
    if not (shutil.which("ip") and shutil.which("tc")):
        raise SystemExit("limiting the link needs ip and tc; install iproute2")


def limit(device: str, rate: str, *options: str) -> None:
    """Limits what `device` sends. `options` are tc's own."""
    shape = ["qdisc", "add", "dev", device, "root", "tbf", "burst", "256k", "latency", "200ms"]
    result = subprocess.run(["tc", *options, *shape, "rate", rate], capture_output=True, text=True)
    if result.returncode != 0:
        raise SystemExit(f"tc refused rate '{rate}' ({result.stderr.strip()}); write it as 1gbit")


def settings(device: str) -> dict[str, str]:
    """The environment that keeps ranks on the link. Without the last two, NCCL would go around."""
    names = {"GLOO_SOCKET_IFNAME": device, "NCCL_SOCKET_IFNAME": device}
    return names | {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}


def enter(rate: str) -> None:
    """Moves this thread, and what it starts, behind a loopback that all ranks share at `rate`."""
    require_tools()
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET) != 0:
        raise SystemExit(
            f"could not make a network namespace ({os.strerror(ctypes.get_errno())}); run as root, "
            "or under `unshare --map-root-user`"
        )
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    limit("lo", rate)
    os.environ.update(settings("lo"))


def bytes_carried(device: str = "lo", *, inbound: bool = False) -> int:
    """All that the device has sent so far, or with `inbound` received, headers included."""
    column = 0 if inbound else 8
    lines = (line.split(":") for line in Path("/proc/thread-self/net/dev").read_text().splitlines())
    return next(int(line[1].split()[column]) for line in lines if line[0].strip() == device)
