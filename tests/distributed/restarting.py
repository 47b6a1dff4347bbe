"""Run by torchrun. On the first attempt, rank 1 is killed in the middle of training."""

import datetime
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.distributed.helpers import new_params, sharded, train

folder, attempt = Path(sys.argv[1]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
# torchrun's store outlives an attempt, and gloo would dial the dead ranks' addresses in it.
store, rank, ranks = next(dist.rendezvous("env://"))
store = dist.PrefixStore(f"attempt {attempt}", store)
dist.init_process_group("gloo", None, datetime.timedelta(seconds=60), ranks, rank, store)
path = folder / f"{rank}.pt"

saved = torch.load(path) if path.exists() else None
params = [w.requires_grad_() for w in saved["weights"]] if saved else new_params()
params[4].data = params[4].data.to(memory_format=torch.channels_last)
optimizer = sharded(params)
if saved:
    optimizer.load_state_dict(saved["optimizer"])
for step in range(optimizer.stats()["steps"], 6):
    if (attempt, rank, step) == (0, 1, 3):
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        weights = train(optimizer, params, [step])
    except RuntimeError as error:
        (folder / "survivor.txt").write_text(f"RuntimeError: {error}")
        raise
    torch.save({"weights": weights, "optimizer": optimizer.state_dict(), "attempt": attempt}, path)
    dist.barrier()
dist.destroy_process_group()
