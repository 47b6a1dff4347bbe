"""PyTorch Lightning."""

import os
import pathlib
from collections.abc import Mapping
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch.optim import Optimizer

from scrimp import memory
from scrimp.distributed import ShardedOptimizer
from scrimp.integrations import _glue, _rank_files

Path = str | pathlib.Path


def _stem(path: Path, number: int) -> str:
    # save_last="link" makes a link to the main file alone.
    return f"{os.path.realpath(path) if os.path.islink(path) else path}.optimizer{number}"


class LightningStrategy(DDPStrategy):
    """DDPStrategy for a `ShardedOptimizer` from `configure_optimizers`. Its arguments, and:

    Args:
        budget: for `scrimp.memory.fit` around each `training_step`. `plan` holds the result.
    """

    plan: memory.Plan | None = None

    def __init__(self, *args: Any, budget: int | str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._budget, self._loaded_path = budget, ""
        self._clipping: tuple[pl.Trainer, float] | None = None

    def setup(self, trainer: pl.Trainer) -> None:
        """Attaches the optimizers, and takes over the trainer's clipping until `teardown`."""
        super().setup(trainer)
        if trainer.state.fn != TrainerFn.FITTING or self.model is None:
            return
        for optimizer in self.optimizers:
            _glue.require_sharded(optimizer, self.world_size)
        _glue.attach([self.model], self.optimizers)
        if self._budget is not None:
            self.plan = memory.fit(trainer.lightning_module, self._budget)
        if trainer.gradient_clip_val and all(map(_glue.clips_in_its_step, self.optimizers)):
            if trainer.gradient_clip_algorithm == "value":
                raise ValueError('gradient_clip_algorithm is "value", and scrimp clips by "norm"')
            self._clipping, trainer.gradient_clip_val = (trainer, trainer.gradient_clip_val), None

    def optimizer_step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Clips inside the step."""
        if self._clipping is not None:
            _glue.clip_next_step(optimizer, self._clipping[1])
        return super().optimizer_step(optimizer, *args, **kwargs)

    def on_train_end(self) -> None:
        """Applies what double buffering still has on its way."""
        for optimizer in self.optimizers:
            if isinstance(optimizer, ShardedOptimizer):
                optimizer.flush()
        super().on_train_end()

    def teardown(self) -> None:
        """Leaves the trainer and the module as they were."""
        if self._clipping is not None:
            (trainer, limit), self._clipping = self._clipping, None
            trainer.gradient_clip_val = limit
        if self.plan is not None:
            self.plan.remove()
        super().teardown()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Path, storage_options: Any = None
    ) -> None:
        """Writes each rank's part of an optimizer beside the main file, and before it."""
        states = list(checkpoint.get("optimizer_states", []))
        for number, optimizer in enumerate(self.optimizers[: len(states)]):
            inner = optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
            if isinstance(inner, ShardedOptimizer):
                path = _rank_files.name(_stem(filepath, number))
                self.checkpoint_io.save_checkpoint(states[number], path, storage_options)
                states[number] = _rank_files.note()
                checkpoint = checkpoint | {"optimizer_states": states}
        self.barrier()
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def remove_checkpoint(self, filepath: Path) -> None:
        """Removes this rank's files too."""
        for number in range(0 if os.path.islink(filepath) else len(self.optimizers)):
            self.checkpoint_io.remove_checkpoint(_rank_files.name(_stem(filepath, number)))
        super().remove_checkpoint(filepath)

    def load_checkpoint(self, checkpoint_path: Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The first rank reads the main file for all, since only it has written one."""
        self._loaded_path = os.fspath(checkpoint_path)
        found: Any = None
        try:
            if self.is_global_zero:
                found = super().load_checkpoint(checkpoint_path, *args, **kwargs)
        except Exception as error:
            found = error
        found = self.broadcast(found)
        if isinstance(found, Exception):
            raise found
        return dict(found)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Reads this rank's own files. It also takes a checkpoint of plain Lightning's."""
        states = zip(self.optimizers, checkpoint["optimizer_states"], strict=True)
        for number, (optimizer, state) in enumerate(states):
            if _rank_files.is_note(state):
                stem = _stem(self._loaded_path, number)
                state = _rank_files.read(state, stem, self.checkpoint_io.load_checkpoint)
            optimizer.load_state_dict(state)
