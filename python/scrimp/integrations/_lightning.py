"""PyTorch Lightning."""

import os
import pathlib
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from torch.optim import Optimizer

from scrimp import memory
from scrimp.distributed import ShardedOptimizer
from scrimp.integrations import _clipping, _glue, _local_steps, _rank_files
from scrimp.integrations._rank_files import stem_beside

Path = str | pathlib.Path


class _Flushing(pl.Callback):
    """It stands first, since callbacks and the module hear of these events before a strategy."""

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        _glue.flush(map(_glue.unwrapped, trainer.optimizers), goes_on=True)

    on_validation_start = on_train_epoch_end

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        _glue.flush(map(_glue.unwrapped, trainer.optimizers))

    def on_exception(self, trainer: pl.Trainer, *_: object) -> None:
        _glue.flush_after_error(map(_glue.unwrapped, trainer.optimizers))


class _Unreduced(nn.Module):
    """Stands where the DDP wrapper stood, for forward hooks and `trainer.model.no_sync()`."""

    def __init__(self, module: nn.Module, optimizers: list[Optimizer]) -> None:
        super().__init__()
        self.module, self.no_sync = module, partial(_glue.accumulating, optimizers)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def _clipping_in_the_step(
    plugin: Precision, watch: _clipping.GradientWatch, is_automatic: bool
) -> Precision:
    """A twin of the plugin, through which the trainer's and the module's clipping both go."""

    def clip_gradients(
        _: Precision,
        optimizer: Optimizer,
        clip_val: float = 0.0,
        gradient_clip_algorithm: Any = "norm",
    ) -> None:
        inner = _glue.unwrapped(optimizer)
        params = _glue.params_of(inner)
        watch.check(inner)
        if clip_val <= 0:
            return
        if gradient_clip_algorithm == "value":
            _clipping.require_whole_gradients([inner], params)
        elif _clipping.clip_next_step([inner], params, clip_val, is_final=is_automatic) is not None:
            return
        if (stepper := _glue.stepper(inner)) is not inner:
            # Lightning leaves the loss scale on for a LocalSteps, and refuses to clip for it.
            if is_automatic and (scaler := getattr(plugin, "scaler", None)) is not None:
                scaler.unscale_(optimizer)
            optimizer = stepper
        plugin.clip_gradients(optimizer, clip_val, gradient_clip_algorithm)

    # The class keeps its name, under which a checkpoint holds the plugin's state.
    kind = type(plugin)
    members = {"clip_gradients": clip_gradients, "__qualname__": kind.__qualname__}
    twin: Precision = object.__new__(type(kind.__name__, (kind,), members))
    twin.__dict__ = plugin.__dict__
    return twin


class LightningStrategy(DDPStrategy):
    """DDPStrategy for a `ShardedOptimizer` from `configure_optimizers`.

    It takes the same arguments, and those below. Manual optimization works, with one optimizer or
    several, if every trained parameter is in one. `step_in_backward` is refused, since Lightning
    steps with a closure. It flushes the optimizer after each epoch, before it evaluates or saves,
    and however training stops.

    Machines need no shared disk, since the first rank reads the main file for all. That file is in
    memory as a whole while it is saved. Lightning saves no random state, so a run resumes to the
    same bits only if the module seeds itself and does not shuffle.

    Args:
        budget: for `scrimp.memory.fit` around each `training_step`. `plan` holds the result.
            Under manual optimization it may be exceeded, and a warning says so.
        local_steps: the steps in a round of `LocalSteps`, or a dict of its arguments, with
            "ranks_per_site" for its groups. `configure_optimizers` returns plain optimizers then.
    """

    plan: memory.Plan | None = None

    def __init__(
        self,
        *args: Any,
        budget: int | str | None = None,
        local_steps: _local_steps.Option = None,
        **kwargs: Any,
    ) -> None:
        self._local = _local_steps.parse(local_steps)
        super().__init__(*args, **kwargs)
        self._budget, self._loaded_path = budget, ""
        self._has_comm_hook = kwargs.get("ddp_comm_hook") is not None
        self._watch, self._undo = _clipping.GradientWatch(), ExitStack()

    def configure_ddp(self) -> None:
        """Under local steps DDP spans only a site, and a rank that is a site by itself has none."""
        if self._local is None:
            super().configure_ddp()
        elif self._local.site_group is not None:
            self._ddp_kwargs["process_group"] = self._local.site_group
            super().configure_ddp()
        elif self._has_comm_hook:
            raise ValueError("ddp_comm_hook would never run, since DDP sends nothing; drop it")
        elif (module := self.model) is not None:
            self.model = _Unreduced(module, [])
            self._undo.callback(setattr, self, "model", module)

    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        """As DDP's, each inside a `LocalSteps` if that was asked for."""
        super().setup_optimizers(trainer)
        if self._local is not None:
            self.optimizers = list(map(self._local.wrap, self.optimizers))

    def setup(self, trainer: pl.Trainer) -> None:
        """Attaches the optimizers, and takes over all clipping until `teardown`."""
        super().setup(trainer)
        if trainer.state.fn != TrainerFn.FITTING or self.model is None:
            return
        module, optimizers, plugin = trainer.lightning_module, self._inner, self.precision_plugin
        if self._budget is not None and not module.automatic_optimization:
            warnings.warn(
                f"budget={self._budget!r} may be exceeded: it covers one forward and the backward "
                "after it, but under manual optimization training_step runs its own backwards. "
                "Call scrimp.memory.fit(network, budget) on the networks inside the module instead",
                stacklevel=2,
            )
        for optimizer in optimizers:
            if self._local is None:
                _glue.require_sharded(optimizer, self.world_size)
            if trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "value":
                _clipping.require_whole_gradients([optimizer], _glue.params_of(optimizer))
            self._undo.callback(_clipping.cancel, optimizer)
        are_sharded = all(isinstance(optimizer, ShardedOptimizer) for optimizer in optimizers)
        if are_sharded and not module.automatic_optimization:
            self._drop_the_wrapper(module)
        else:
            _glue.attach([self.model], optimizers)
        self.precision_plugin = _clipping_in_the_step(
            plugin, self._watch, module.automatic_optimization
        )
        self._undo.callback(setattr, self, "precision_plugin", plugin)
        callbacks: list[pl.Callback] = trainer.callbacks  # type: ignore[attr-defined]
        callbacks.insert(0, _Flushing())
        self._undo.callback(callbacks.remove, callbacks[0])
        if self._budget is not None:
            self.plan = memory.fit(module, self._budget)
            self._undo.callback(self.plan.remove)

    def _drop_the_wrapper(self, module: pl.LightningModule) -> None:
        """Only one optimizer can attach to a wrapper, and manual optimization may have several.

        Nothing is lost: the wrapper has made the ranks' weights and buffers equal, and under
        manual optimization Lightning does not let it send the buffers again.
        """
        if self._has_comm_hook:
            raise ValueError("ddp_comm_hook would never run, since DDP sends nothing; drop it")
        trained = {id(param) for optimizer in self._inner for param in _glue.params_of(optimizer)}
        for name, param in module.named_parameters():
            if param.requires_grad and id(param) not in trained:
                raise ValueError(
                    f"{name} is in no optimizer, so nothing would average its gradient; add it to "
                    "one, or freeze it"
                )
        self.model = _Unreduced(module, self._inner)
        self._undo.callback(setattr, self, "model", module)

    @property
    def _inner(self) -> list[Optimizer]:
        return list(map(_glue.unwrapped, self.optimizers))

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """As DDP's. Backwards inside this block only add to `p.grad`, even with `overlap`."""
        with super().block_backward_sync(), _glue.accumulating(self._inner):
            yield

    def post_backward(self, closure_loss: Tensor) -> None:
        """Notes the gradients, to warn if the module clips them behind the strategy's back."""
        self._watch.after_backward(self._inner)
        super().post_backward(closure_loss)

    def optimizer_step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """As DDP's, after a look at whether the gradients were edited."""
        inner = _glue.unwrapped(optimizer)
        if self.lightning_module is not None and not self.lightning_module.automatic_optimization:
            self._watch.check(inner)
        result = super().optimizer_step(optimizer, *args, **kwargs)
        self._watch.forget(inner)
        return result

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """The weights, after any update in flight has been applied. A checkpoint begins here."""
        _glue.flush(self._inner, goes_on=True)
        return super().lightning_module_state_dict()

    def on_train_end(self) -> None:
        """Applies what double buffering still has on its way."""
        _glue.flush(self._inner)
        super().on_train_end()

    def teardown(self) -> None:
        """Leaves the trainer and the module as they were."""
        self._undo.close()
        super().teardown()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Path, storage_options: Any = None
    ) -> None:
        """Writes each rank's part of an optimizer beside the main file, and before it."""
        states = list(checkpoint.get("optimizer_states", []))
        for number, optimizer in enumerate(self._inner[: len(states)]):
            if _glue.has_rank_files(optimizer):
                path = _rank_files.name(stem_beside(filepath, number))
                if self._is_plain_file(path) and storage_options is None:
                    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
                    memory.save(states[number], path)
                else:
                    self.checkpoint_io.save_checkpoint(states[number], path, storage_options)
            states[number] = _rank_files.stand_in(optimizer, states[number])
            checkpoint = checkpoint | {"optimizer_states": states}
        self.barrier()
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def remove_checkpoint(self, filepath: Path) -> None:
        """Removes this rank's files too."""
        for number in range(0 if os.path.islink(filepath) else len(self.optimizers)):
            self.checkpoint_io.remove_checkpoint(_rank_files.name(stem_beside(filepath, number)))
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
        # All are read first, so that a missing file leaves every optimizer as it was.
        states = list(checkpoint["optimizer_states"])
        for number, (state, optimizer) in enumerate(zip(states, self.optimizers, strict=True)):
            if _rank_files.is_note(state):
                stem = stem_beside(self._loaded_path, number)
                is_plain = self._is_plain_file(stem)
                inner = _glue.unwrapped(optimizer)
                load = (
                    _rank_files.reader_for(inner)
                    if is_plain
                    else self.checkpoint_io.load_checkpoint
                )
                states[number] = _rank_files.read(state, stem, load, inner)
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)

    def _is_plain_file(self, path: str) -> bool:
        """Whether we can bypass Lightning's reader and writer, which hold a copy of the file."""
        return type(self.checkpoint_io) is TorchCheckpointIO and "://" not in path
