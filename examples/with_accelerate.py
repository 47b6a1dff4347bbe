"""Accelerate with sharded 8-bit state, compressed traffic and a memory budget.

torchrun --nproc-per-node 2 examples/with_accelerate.py FOLDER [--resume]
"""

from pathlib import Path

import tiny_gpt
import torch
from accelerate.utils import ProjectConfiguration
from torch import nn
from torch.utils.data import DataLoader

import scrimp
from scrimp.integrations import Accelerator


def train(folder: Path, resume: bool) -> nn.Module:
    accelerator = Accelerator(
        budget=tiny_gpt.BUDGET,
        gradient_accumulation_steps=2,
        cpu=not torch.cuda.is_available(),
        # Only for machines that share no disk.
        project_config=ProjectConfiguration(save_on_each_node=True),
    )
    model = tiny_gpt.model().to(accelerator.device)
    sharded = scrimp.distributed.ShardedOptimizer(
        model.parameters(), scrimp.optim.AdamW, lr=3e-3, state_bits=8
    )
    loader = DataLoader(tiny_gpt.rows(), tiny_gpt.BATCH)
    model, optimizer, loader = accelerator.prepare(model, sharded, loader)
    if resume:
        accelerator.load_state(str(folder))

    for epoch in range(resume, 2):
        for batch in loader:
            with accelerator.accumulate(model):
                loss = model(**batch).loss
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        if epoch == 0:
            accelerator.save_state(str(folder), safe_serialization=False)
    tiny_gpt.report(loss.item(), sharded.stats())
    return model


if __name__ == "__main__":
    tiny_gpt.run(train, __doc__)
