"""Lightning with sharded 8-bit state, compressed traffic and a memory budget.

torchrun --nproc-per-node 2 examples/with_lightning.py FOLDER [--resume]
"""

import os
from pathlib import Path

import lightning
import tiny_gpt
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler

import scrimp
from scrimp.integrations import LightningStrategy


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = tiny_gpt.model()

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        loss = self.model(**batch).loss
        self.log("loss", loss)
        return loss

    def on_train_batch_start(self, *_: object) -> None:
        # Lightning saves no random state, and dropout has to repeat for a run to resume exactly.
        torch.manual_seed(self.global_step * self.trainer.world_size + self.global_rank)

    def train_dataloader(self) -> DataLoader[dict[str, Tensor]]:
        # Unshuffled for the same reason: Lightning resumes with the first epoch's order.
        rows = tiny_gpt.rows()
        return DataLoader(rows, tiny_gpt.BATCH, sampler=DistributedSampler(rows, shuffle=False))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return scrimp.distributed.ShardedOptimizer(
            self.parameters(), scrimp.optim.AdamW, lr=3e-3, state_bits=8
        )


def train(folder: Path, resume: bool) -> nn.Module:
    ranks, ranks_here = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = lightning.Trainer(
        strategy=LightningStrategy(budget=tiny_gpt.BUDGET),
        devices=ranks_here,
        num_nodes=ranks // ranks_here,
        max_epochs=2,
        gradient_clip_val=1.0,
        callbacks=ModelCheckpoint(folder, "{epoch}", save_top_k=-1, enable_version_counter=False),
        logger=False,
    )
    module = Module()
    trainer.fit(module, ckpt_path=folder / "epoch=0.ckpt" if resume else None)
    tiny_gpt.report(trainer.callback_metrics["loss"].item(), trainer.optimizers[0].stats())
    return module


if __name__ == "__main__":
    tiny_gpt.run(train, __doc__)
