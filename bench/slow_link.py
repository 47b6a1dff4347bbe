"""A private network whose one link is really rate-limited, and whose bytes Linux counts."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path

_CLONE_NEWNET = 0x40000000


def enter(rate: str) -> None:
    """Moves this thread, and what it starts, behind a loopback that all ranks share at `rate`."""
    if not (shutil.which("ip") and shutil.which("tc")):
        raise SystemExit("limiting the link needs ip and tc; install iproute2")
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET) != 0:
        raise SystemExit(
            f"could not make a network namespace ({os.strerror(ctypes.get_errno())}); run as root, "
            "or under `unshare --map-root-user`"
        )
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    shape = ["tc", "qdisc", "add", "dev", "lo", "root", "tbf", "burst", "256k", "latency", "200ms"]
    result = subprocess.run([*shape, "rate", rate], capture_output=True, text=True)
    if result.returncode != 0:
        raise SystemExit(f"tc refused rate '{rate}' ({result.stderr.strip()}); write it as 1gbit")
    # Without the last two, NCCL would go around the link.
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1"
    )


def bytes_carried() -> int:
    """All that the link has carried so far, headers included."""
    lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
    return next(
        int(line.split(":")[1].split()[0]) for line in lines if line.split(":")[0].strip() == "lo"
    )
