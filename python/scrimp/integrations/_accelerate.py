"""Hugging Face Accelerate."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import accelerate
from torch import Tensor, nn
from torch.optim import Optimizer

from scrimp import memory
from scrimp.integrations import _glue, _rank_files

_SHARDING_OF_THEIR_OWN = ("DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA")


def require_data_parallel(accelerator: accelerate.Accelerator) -> None:
    if accelerator.distributed_type.name in _SHARDING_OF_THEIR_OWN:
        raise ValueError(
            f"the run is set up for {accelerator.distributed_type.name}, and scrimp.integrations "
            "takes the place of plain data parallelism; launch it without that"
        )


def optimizer_stem(folder: str | os.PathLike[str], number: int = 0) -> str:
    return os.path.join(folder, f"optimizer_{number}" if number else "optimizer")


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """accelerate.Accelerator for a `ShardedOptimizer`. It takes the same arguments, and:

    Args:
        budget: for `scrimp.memory.fit` on each model that is prepared. `plans` holds the results.
    """

    def __init__(self, *args: Any, budget: int | str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require_data_parallel(self)
        self.plans: list[memory.Plan] = []
        self._budget = budget
        self._prepared_models: list[nn.Module] = []
        self._inner_optimizers: list[Optimizer] = []

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        """As Accelerate's, with the budget."""
        prepared: nn.Module = super().prepare_model(model, *args, **kwargs)
        if prepared not in self._prepared_models:
            self._prepared_models.append(prepared)
            if self._budget is not None:
                self.plans.append(memory.fit(model, self._budget))
            _glue.attach([prepared], self._inner_optimizers)
        return prepared

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        """As Accelerate's. On several ranks it has to be a `ShardedOptimizer`."""
        if isinstance(optimizer, accelerate.optimizer.AcceleratedOptimizer):
            return super().prepare_optimizer(optimizer, device_placement)
        _glue.require_sharded(optimizer, self.num_processes)
        # Ours keep their state where it belongs, which may be off the device.
        is_ours = _glue.clips_in_its_step(optimizer)
        prepared = super().prepare_optimizer(optimizer, False if is_ours else device_placement)
        self._inner_optimizers.append(optimizer)
        _glue.attach(self._prepared_models, [optimizer])
        return prepared

    def clip_grad_norm_(
        self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Any:
        """Makes the next step clip. The norm that it returns is NaN until that step is taken."""
        params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        chosen = set(map(id, params))
        owners = [
            optimizer
            for optimizer in self._inner_optimizers
            if any(id(p) in chosen for group in optimizer.param_groups for p in group["params"])
        ]
        if not any(map(_glue.clips_in_its_step, owners)):
            return super().clip_grad_norm_(params, max_norm, norm_type)
        if norm_type != 2 or len(owners) > 1:
            raise ValueError(
                f"got norm_type={norm_type} over the parameters of {len(owners)} optimizers; "
                "scrimp clips by the 2-norm, for one optimizer at a time"
            )
        return _glue.clip_next_step(owners[0], max_norm, params)

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        """Refused on several ranks, where the mean gradient is never whole."""
        if self.num_processes > 1:
            raise ValueError("this would clip each rank's own gradient; use clip_grad_norm_")
        super().clip_grad_value_(parameters, clip_value)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """As Accelerate's, with a file for each rank's part of the optimizer. Call it on all."""
        with ExitStack() as stack:
            for optimizer in self._inner_optimizers:
                stack.enter_context(_rank_files.saving_a_note(optimizer))
            folder = super().save_state(*args, **kwargs)
        for number, optimizer in enumerate(self._inner_optimizers):
            _rank_files.write(optimizer, optimizer_stem(os.path.abspath(folder), number))
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        """As Accelerate's. It also takes a checkpoint of plain Accelerate's."""
        folders: list[str] = []

        def stem(number: int) -> str:
            return optimizer_stem(folders[0], number)

        with ExitStack() as stack:
            stack.enter_context(self.register_load_state_pre_hook(lambda _, at: folders.append(at)))
            for number, optimizer in enumerate(self._inner_optimizers):
                stack.enter_context(_rank_files.following_notes(optimizer, partial(stem, number)))
            super().load_state(*args, **kwargs)

    def free_memory(self, *objects: Any) -> Any:
        """As Accelerate's."""
        self.plans, self._prepared_models, self._inner_optimizers = [], [], []
        return super().free_memory(*objects)
