"""A plain loop with sharded 8-bit state, compressed traffic and a memory budget.

torchrun --nproc-per-node 2 examples/with_plain_loop.py FOLDER [--resume]
"""

from pathlib import Path

import tiny_gpt
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import scrimp


def train(folder: Path, resume: bool) -> nn.Module:
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    model, rows = tiny_gpt.model(), tiny_gpt.rows()
    optimizer = scrimp.distributed.ShardedOptimizer(
        model.parameters(), scrimp.optim.AdamW, lr=3e-3, state_bits=8, max_grad_norm=1.0
    )
    scrimp.memory.fit(model, tiny_gpt.BUDGET)

    file = folder / f"rank{dist.get_rank()}.pt"
    if resume:
        saved = torch.load(file)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        torch.set_rng_state(saved["random"])

    sampler = DistributedSampler(rows)
    for epoch in range(resume, 2):
        sampler.set_epoch(epoch)
        for batch in DataLoader(rows, tiny_gpt.BATCH, sampler=sampler):
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        if epoch == 0:
            folder.mkdir(parents=True, exist_ok=True)
            saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(saved | {"random": torch.get_rng_state()}, file)
    tiny_gpt.report(loss.item(), optimizer.stats())
    return model


if __name__ == "__main__":
    tiny_gpt.run(train, __doc__)
