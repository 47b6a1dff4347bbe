"""Hugging Face's Trainer with sharded 8-bit state, compressed traffic and a memory budget.

torchrun --nproc-per-node 2 examples/with_trainer.py FOLDER [--resume]
"""

from pathlib import Path

import tiny_gpt
import torch
from torch import nn
from transformers import TrainingArguments

from scrimp.integrations import Trainer


def train(folder: Path, resume: bool) -> nn.Module:
    steps_per_epoch = 3
    arguments = TrainingArguments(
        str(folder),
        max_steps=2 * steps_per_epoch,
        per_device_train_batch_size=tiny_gpt.BATCH,
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        max_grad_norm=1.0,
        save_steps=steps_per_epoch,
        save_on_each_node=True,  # Only for machines that share no disk.
        logging_steps=steps_per_epoch,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = Trainer(
        tiny_gpt.model(),
        arguments,
        train_dataset=tiny_gpt.rows(),
        budget=tiny_gpt.BUDGET,
        optimizer_options={"state_bits": 8},
    )
    result = trainer.train(str(folder / f"checkpoint-{steps_per_epoch}") if resume else None)
    tiny_gpt.report(result.training_loss, trainer.optimizer.optimizer.stats())
    return trainer.model


if __name__ == "__main__":
    tiny_gpt.run(train, __doc__)
