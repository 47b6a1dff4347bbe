"""Local steps, for machines with a slow link between them. docs/local-steps.md goes through it.

Fixed ranks:             torchrun --nproc-per-node 2 examples/local_steps.py
Sites that come and go:  python examples/local_steps.py --lighthouse HOST:PORT --site 0
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import toy_task
from torch.nn.functional import mse_loss

import scrimp

EVERY = 10


def train(
    device: torch.device,
    rounds: int,
    folder: Path | None = None,
    manager: Any = None,
    site: int = 0,
) -> list[float]:
    model, site = toy_task.network(device), dist.get_rank() if manager is None else site
    inner = scrimp.optim.AdamW(model.parameters(), lr=3e-3)
    optimizer = scrimp.distributed.LocalSteps(inner, EVERY, manager=manager)
    file = folder and folder / f"site{site}.pt"
    # Under a manager a live site has just sent its state, which may be newer than the file.
    if file and file.exists() and (saved := torch.load(file))["rounds"] > optimizer.rounds:
        optimizer.load_state_dict(saved["optimizer"])  # This sets the weights too.
    losses = []
    while (done := optimizer.rounds) < rounds:
        for step in range(done * EVERY, (done + 1) * EVERY):
            x, y = toy_task.batch(step, site, device)
            optimizer.zero_grad()
            loss = mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        if file:
            scrimp.memory.save(
                {"rounds": optimizer.rounds, "optimizer": optimizer.state_dict()}, file
            )
        stats = optimizer.stats()
        print(f"site {site}: round {optimizer.rounds} of {stats['sites']} sites, loss {loss:.4f}")
    optimizer.flush()
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--folder", type=Path, help="saves there after each round, and resumes")
    parser.add_argument("--lighthouse", metavar="HOST:PORT")
    parser.add_argument("--hostname", help="by which the other sites reach this one")
    parser.add_argument("--site", type=int, default=0, help="its number, which chooses its data")
    options = parser.parse_args()
    if options.folder:
        os.makedirs(options.folder, exist_ok=True)
    if options.lighthouse:
        manager = scrimp.distributed.elastic_manager(options.lighthouse, hostname=options.hostname)
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        train(device, options.rounds, options.folder, manager, options.site)
        manager.shutdown()
    else:
        with toy_task.launched() as device:
            train(device, options.rounds, options.folder)
