"""What one process of the pool in ranks.py does: run a job, then say whether it can run another.

Every job gets a new process group, a seed of zero and one thread. The process serves again only if
the job left it as it found it. Nothing is repaired, since a new process costs little.
"""

import datetime
import gc
import io
import os
import pickle
import random
import re
import resource
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from bench.ranks import share_cores
from scrimp import _C, _ops
from tests.support import backends

# A cache that holds one of these hands it to the next job. DTensor does so with meshes.
_STATEFUL_OBJECTS = (DeviceMesh, dist.ProcessGroup, torch.nn.Module, torch.optim.Optimizer)


class Job(NamedTuple):
    work: Callable
    arguments: tuple
    ranks: int
    backend: str
    transport: str
    store: str
    timeout: float


class Reply(NamedTuple):
    result: bytes = b""
    error: str | None = None
    is_reusable: bool = False


def _settings():
    """What a test can change for the whole process, and so for the next test."""
    hooks = vars(torch.nn.modules.module) | vars(sys.modules["torch.optim.optimizer"])
    limits = resource.RLIMIT_AS, resource.RLIMIT_FSIZE, resource.RLIMIT_NOFILE
    return (
        [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")],
        (dict(os.environ), os.readlink("/proc/self/cwd"), list(sys.path), os.sched_getaffinity(0)),
        (list(map(resource.getrlimit, limits)), list(map(signal.getsignal, signal.Signals))),
        (gc.isenabled(), sys.gettrace(), sys.getprofile(), sys.getrecursionlimit()),
        (torch.get_default_dtype(), torch.get_num_threads(), torch.get_float32_matmul_precision()),
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()),
        (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")),
        (torch.get_deterministic_debug_mode(), torch.backends.mkldnn.enabled),
        # A default device is a function mode too.
        (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
        [len(hooks[name]) for name in hooks if re.fullmatch("_global_.*_hooks", name)],
        (_C.instruction_set(), _ops.library),
    )


def _run(job, rank):
    torch.manual_seed(0)
    random.seed(0)
    if job.transport == "nccl":
        # NCCL refuses two ranks on one card.
        torch.cuda.set_device(rank)
    timeout = datetime.timedelta(seconds=job.timeout)
    dist.init_process_group(job.transport, f"file://{job.store}", timeout, job.ranks, rank)
    with backends.use(job.backend) as device, warnings.catch_warnings():
        own = torch.device("cuda", rank) if job.transport == "nccl" else device
        torch.save(job.work(own, *job.arguments), result := io.BytesIO())
    dist.barrier()
    dist.destroy_process_group()
    return result.getvalue()


def serve(connection):
    """Answers jobs until the pool closes the connection."""
    torch.set_num_threads(1)
    share_cores()
    # The collector would otherwise walk, and so copy, all that the imports made.
    gc.freeze()
    at_first = _settings()
    while True:
        try:
            rank, job = connection.recv()
        except EOFError:
            return
        try:
            result = _run(pickle.loads(job), rank)
        except BaseException:
            # The groups stay open, so that no other rank reports a lost connection first.
            connection.send(Reply(error=traceback.format_exc()))
            continue
        gc.collect()
        kept = any(issubclass(type(each), _STATEFUL_OBJECTS) for each in gc.get_objects())
        connection.send(Reply(result, is_reusable=not kept and _settings() == at_first))
