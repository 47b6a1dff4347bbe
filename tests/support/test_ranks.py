"""The pool reuses its processes, and no test can spoil them for the next."""

import os
import signal
import threading
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.support import ranks
from tests.support.ranks import RankError, on_ranks

KEPT = []


@pytest.fixture(autouse=True)
def _pooled(monkeypatch):
    monkeypatch.delenv("SCRIMP_TEST_FRESH", raising=False)


def working(device):
    total = torch.tensor(1.0 + dist.get_rank())
    dist.all_reduce(total)
    assert total == sum(range(dist.get_world_size() + 1)) and torch.initial_seed() == 0
    # The next job has to find neither the seed nor the filter.
    warnings.warn("harmless", DeprecationWarning, stacklevel=1)
    warnings.simplefilter("error")
    torch.manual_seed(1)
    return os.getpid()


def processes(count=2, **options):
    return set(on_ranks(working, count, **options))


def test_calls_of_any_size_share_processes_unless_they_are_fresh():
    first = processes(3)
    assert len(first) == 3 and processes(2) < first
    assert not processes(3, fresh=True) & first
    assert processes(3) == first


LEFT_BEHIND = {
    "thread": lambda: threading.Thread(target=time.sleep, args=(60,), daemon=True).start(),
    "descriptor": os.pipe,
    "group": lambda: KEPT.append(dist.group.WORLD),
    "mesh": lambda: KEPT.append(init_device_mesh("cpu", (2,))),
    "variable": lambda: os.environ.update(RANK="7"),
    "directory": lambda: os.chdir("/"),
    "dtype": lambda: torch.set_default_dtype(torch.float64),
    "device": lambda: torch.set_default_device("cpu"),
    "grad mode": lambda: torch.set_grad_enabled(False),
    "module hook": lambda: torch.nn.modules.module.register_module_forward_hook(print),
    "saved tensor hooks": lambda: torch.autograd.graph.saved_tensors_hooks(id, id).__enter__(),
}


def leaving(device, name):
    if dist.get_rank() == 1 or name == "mesh":
        LEFT_BEHIND[name]()
    return os.getpid()


@pytest.mark.parametrize("name", LEFT_BEHIND)
def test_processes_that_were_changed_are_not_used_again(name):
    assert not set(on_ranks(leaving, 2, name)) & processes()


FAULTS = {
    "raises": (lambda: 1 / 0, r"(?s)^rank 1 raised in failing.*ZeroDivisionError"),
    "skips": (lambda: pytest.skip("no"), "rank 1 raised"),
    "dies": (lambda: os.kill(os.getpid(), signal.SIGKILL), "rank 1 died.*status -9|rank 0 raised"),
    "hangs": (lambda: time.sleep(60), r"failing hung on ranks \[.*1\]|rank 0 raised"),
    "cannot exit": (threading.Thread(target=time.sleep, args=(60,)).start, r"exited with .*-9\]"),
}


def failing(device, name):
    if dist.get_rank() == 1:
        FAULTS[name][0]()


@pytest.mark.parametrize("name", FAULTS)
def test_a_failure_is_reported_and_the_next_call_works(name, monkeypatch):
    before = processes()
    with monkeypatch.context() as patch, pytest.raises(RankError, match=FAULTS[name][1]):
        if name in ("hangs", "cannot exit"):
            patch.setattr(ranks, "DEADLINE_SECONDS", 1 if name == "hangs" else 8)
        on_ranks(failing, 2, name)
    assert not any(os.path.exists(f"/proc/{pid}") for pid in before)
    assert len(processes()) == 2


def test_a_process_that_died_while_idle_is_replaced():
    [pid] = processes(1)
    os.kill(pid, signal.SIGKILL)
    ranks._idle[-1].process.join()
    assert processes(1) != {pid}
