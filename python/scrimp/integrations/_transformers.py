"""Hugging Face's Trainer."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.serialization import config as loading

import scrimp
from scrimp import optim
from scrimp._swap.port import PINNED, Place, is_in_memory
from scrimp.distributed import LocalSteps, ShardedOptimizer
from scrimp.integrations import _clipping, _glue, _lean, _local_steps, _pretrained, _rank_files
from scrimp.integrations._accelerate import require_data_parallel
from scrimp.integrations._largest_batch import largest_batch
from scrimp.memory import Job, Plan
from scrimp.memory._job.job import parse_limit
from scrimp.memory._job.rehearsal import unchanged_random_states

# Trainer has no public way to change these.
OVERRIDDEN = (
    "_clip_grad_norm",
    "_get_grad_norm",
    "_get_num_items_in_batch",
    "_wrap_model",
    "_save",
    "_save_optimizer_and_scheduler",
    "_load_optimizer_and_scheduler",
)
_SHARDS_IN_A_LIMIT = 16
_GRADIENT_HOOKS = ("on_pre_optimizer_step", "on_optimizer_step")
_ADAMW = ("adamw_torch", "adamw_torch_fused")

if _missing := [name for name in OVERRIDDEN if not hasattr(transformers.Trainer, name)]:
    raise ImportError(
        f"transformers {transformers.__version__} has no Trainer.{_missing[0]}; "
        "scrimp.integrations.Trainer is tested with 5.27"
    )


class _Callback(transformers.TrainerCallback):
    """It stands first, so that the user's callbacks see weights with no update in flight."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        optimizer = _glue.unwrapped(self._trainer.optimizer)
        if self._trainer._local is None:
            _glue.require_sharded(optimizer, args.world_size)
        _glue.refuse_loss_scaling(optimizer, self._trainer.accelerator.scaler)
        if args.max_grad_norm > 0:
            remedy = f"change max_grad_norm={args.max_grad_norm} to 0 in the TrainingArguments"
            _clipping.refuse_step_in_backward(optimizer, remedy)
        _glue.attach([self._trainer.model_wrapped], [optimizer])
        self._trainer._apply_limit()

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step >= state.max_steps:
            _glue.flush([self._trainer._inner_optimizer])

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Trainer also comes here when it stops early, and before it loads the best model.
        _glue.flush([self._trainer._inner_optimizer], goes_on=not control.should_training_stop)


class Trainer(transformers.Trainer):
    """transformers.Trainer with scrimp's AdamW, which on several ranks is sharded and compressed.

    It takes the same arguments, and those below. To extend a subclass of the original, put this
    first: `class Mine(scrimp.integrations.Trainer, Seq2SeqTrainer)`.

    Its DDP wrapper has no copy of the gradients. On a CPU, and with no `budget`, it hands freed
    memory back during a sharded backward. It saves a transformers model with offloaded weights in
    shards of 64 MiB. It flushes the optimizer after each epoch, before it evaluates or saves, and
    however training stops, so callbacks see the flushed weights. Under `local_steps` it counts
    training tokens on each rank, whatever `average_tokens_across_devices` says. Under a `manager`,
    only the last flush waits for the other sites to flush. A site that resumes keeps the live run's
    weights if they are newer than its checkpoint's, and takes the rest of its own steps.

    `memory` chooses its measures as follows.

    - It steps in the backward only if nothing needs the gradients. That takes `max_grad_norm=0`,
      and no accumulation, fp16, optimizer-step callback or `training_step` of your own. No
      `grad_norm` is then logged. In one process `step_in_backward` can also be an optimizer option.
    - If only clipping or fp16 needs them, they share the activations' memory, and may be freed
      before a round of local steps.
    - It rehearses a batch of the largest examples that it reads in ten seconds, or of the first
      1,024 of a stream from `datasets`. For other streams, or a collator that packs, override
      `largest_batch`.
    - Saving and resuming stay within the limit for a model from transformers. Evaluation is not
      planned. `compute_metrics`, `compute_loss_func` and label smoothing make the logits whole.
    - On several ranks each has the limit, and the measures are the chunked loss and recomputation.
      Put `offload` in `optimizer_options` to move the state too. With `local_steps` every measure
      is open, and the rounds' own arrays are offloaded unless its "offload" is None.

    Args:
        budget: for `scrimp.memory.fit`. `plan` holds the result.
        memory: in its place, a limit for the whole process or GPU, which `scrimp.memory.limit`
            meets as training begins. `job` holds the result.
        offload: where that may put state and weights. By default it is `output_dir` for a CPU, and
            host memory for a GPU.
        optimizer_options: for `ShardedOptimizer`, or in a single process for `scrimp.optim.AdamW`.
        local_steps: the steps in a round of `LocalSteps`, or a dict of its arguments, with
            "ranks_per_site" for its groups. The optimizer is then a plain one on each rank.
    """

    plan: Plan | None = None
    job: Job | None = None
    _wrapped: LocalSteps | None = None
    _counts_all_tokens = False
    """What `average_tokens_across_devices` was, while `train` has it turned off."""

    def __init__(
        self,
        *args: Any,
        budget: int | str | None = None,
        memory: int | str | None = None,
        offload: Place | None = None,
        optimizer_options: Mapping[str, Any] | None = None,
        local_steps: _local_steps.Option = None,
        **kwargs: Any,
    ) -> None:
        self._local = _local_steps.parse(local_steps)
        if memory is not None and budget is not None:
            raise ValueError(
                f"got {memory=} and {budget=}; memory= chooses the budget, so drop one"
            )
        if memory is None and offload is not None:
            raise ValueError(
                f"{offload=} says where memory= may offload to; pass that too, or put it in "
                "optimizer_options"
            )
        self._limit, self._offload = None if memory is None else parse_limit(memory), offload
        self._is_limited = False
        super().__init__(*args, **kwargs)
        require_data_parallel(self.accelerator)
        if self._local is not None:
            _local_steps.read_data_on_each_rank(self.accelerator)
        self._budget, self._planned_model = budget, None
        self._plan_for_the_model()
        self.callback_handler.callbacks.insert(0, _Callback(self))
        if self.optimizer is None and self.optimizer_cls_and_kwargs is None:
            self.optimizer_cls_and_kwargs = self._adamw(optimizer_options or {})
        elif optimizer_options:
            raise ValueError(
                f"optimizer_options={optimizer_options} are for the optimizer that scrimp builds, "
                "but you have passed your own; give them to that"
            )

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """As Trainer's. However it ends, it leaves no update in flight."""
        if self.job is not None:
            self.job.remove()  # This run may have another model, optimizer or batch size.
        self._is_limited, self._counts_all_tokens = False, self.args.average_tokens_across_devices
        try:
            # That count would cross the link in every step.
            self.args.average_tokens_across_devices &= self._local is None
            result = super().train(*args, **kwargs)
        except BaseException:
            if self.optimizer is not None:
                _clipping.cancel(self._inner_optimizer)
            _glue.flush_after_error([self._inner_optimizer])
            raise
        finally:
            self.args.average_tokens_across_devices = self._counts_all_tokens
            self._counts_all_tokens = False
            if self._local is not None:
                # Accelerate would otherwise leave the model without DDP in any later run.
                vars(self.model).pop("_is_accelerate_prepared", None)
            if self.job is not None:
                self.job._keep_gradients()
        _glue.flush([self._inner_optimizer])
        return result

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """As Trainer's, inside a `LocalSteps` if that was asked for."""
        super().create_optimizer(*args, **kwargs)
        if self._local is not None and self._inner_optimizer is not self._wrapped:
            # The rounds' arrays are the first to leave memory, since they are needed once a round.
            place = None if self._limit is None else self._offload or self._own_place()
            self.optimizer = self._wrapped = self._local.wrap(self._inner_optimizer, place)
        return self.optimizer

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        """As Trainer's, with the loss inside the budget."""
        self._plan_for_the_model()
        is_held_down = self.plan is None and isinstance(self._inner_optimizer, ShardedOptimizer)
        with (
            _lean.holding_the_heap_down(self.model if is_held_down else None),
            _glue.accumulating([] if self.accelerator.sync_gradients else [self._inner_optimizer]),
            self.plan.step() if self.plan else contextlib.nullcontext(),
        ):
            return super().training_step(*args, **kwargs)

    def largest_batch(self) -> Any:
        """The batch that `memory=` rehearses. Override this if its search misses the largest."""
        return largest_batch(self.get_train_dataloader(), self.args.train_batch_size)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """As Trainer's, after any update in flight has been applied."""
        with self._evaluating():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """As Trainer's, after any update in flight has been applied."""
        with self._evaluating():
            return super().predict(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """As Trainer's, after any update in flight has been applied. A checkpoint begins here."""
        _glue.flush([self._inner_optimizer], goes_on=self.is_in_train)
        super().save_model(*args, **kwargs)

    @property
    def _inner_optimizer(self) -> Optimizer:
        return _glue.unwrapped(self.optimizer)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        _glue.flush([self._inner_optimizer], goes_on=self.is_in_train)
        before = self.args.average_tokens_across_devices
        self.args.average_tokens_across_devices = before or self._counts_all_tokens
        try:
            yield
        finally:
            self.args.average_tokens_across_devices = before

    def _plan_for_the_model(self) -> None:
        # With `model_init`, each run has a new one.
        if self._budget is not None and self._planned_model is not self.model:
            self.plan, self._planned_model = scrimp.memory.fit(self.model, self._budget), self.model  # type: ignore[assignment]

    def _apply_limit(self) -> None:
        """Once in a run: after the optimizer has been built, and before it loads any state."""
        if self._limit is None or self._is_limited:
            return
        model: Any = self.model
        with unchanged_random_states(model):
            batch = self._prepare_inputs(self.largest_batch())
        items = self._get_num_items_in_batch([batch], self.args.device)

        def loss() -> Any:
            with self.compute_loss_context_manager():
                return self.compute_loss(model, dict(batch), num_items_in_batch=items)

        model.train().zero_grad()
        self.job = Job(
            model,
            self._inner_optimizer,
            self._limit,
            loss,
            offload=self._offload or self._own_place(),
            not_in_backward=self._need_of_gradients(),
            spends_gradients=self._other_use_of_gradients() is None,
        )
        self.plan, self._is_limited = self.job.plan, True
        if self.is_local_process_zero():
            print(self.job.report(), flush=True)

    def _own_place(self) -> Place | None:
        """Where to offload. Files there have no names, and go with the process."""
        folder = Path(self.args.output_dir or ".")
        if self.args.device.type != "cpu":
            return PINNED
        folder.mkdir(parents=True, exist_ok=True)
        return None if is_in_memory(str(folder)) else folder

    def _need_of_gradients(self) -> str | None:
        """Why they have to last until the step, if they do."""
        args = self.args
        if args.max_grad_norm > 0:
            return f"max_grad_norm={args.max_grad_norm} needs every gradient before the first step"
        if self.accelerator.scaler is not None:
            return "fp16's loss scale has to be checked first"
        return self._other_use_of_gradients()

    def _other_use_of_gradients(self) -> str | None:
        """What needs them besides the optimizer's next step, if anything does."""
        if (batches := self.args.gradient_accumulation_steps) > 1:
            return f"gradients accumulate over {batches} batches"
        for callback, name in itertools.product(self.callback_handler.callbacks, _GRADIENT_HOOKS):
            if getattr(type(callback), name) is not getattr(transformers.TrainerCallback, name):
                return f"{type(callback).__name__}.{name} may read the gradients"
        for kind in type(self).__mro__:
            if "training_step" in vars(kind) and kind not in (Trainer, transformers.Trainer):
                return f"{kind.__name__}.training_step may read the gradients"
        return None

    def _adamw(self, options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        args = self.args
        if args.optim not in _ADAMW:
            raise ValueError(
                f"optim={args.optim!r} is not what scrimp builds, which is AdamW. Drop it, or pass "
                "your own ShardedOptimizer as optimizers=(optimizer, None)"
            )
        betas = args.adam_beta1, args.adam_beta2
        settings = {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon, **options}
        if self._local is not None or not dist.is_initialized():
            return optim.AdamW, settings
        return ShardedOptimizer, {"optimizer_class": optim.AdamW, **settings}

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        limit = self.args.max_grad_norm
        norm = _clipping.clip_next_step([self._inner_optimizer], model.parameters(), limit)
        return super()._clip_grad_norm(model) if norm is None else norm  # type: ignore[no-untyped-call]

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        # The original would log the norm of this rank's own gradient, or 0 for freed gradients.
        optimizer = _glue.stepper(self._inner_optimizer)
        if isinstance(optimizer, ShardedOptimizer) or _glue.steps_in_backward(optimizer):
            return grad_norm
        return super()._get_grad_norm(model, grad_norm)  # type: ignore[no-untyped-call]

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> Any:
        if training and self.optimizer is not None and _glue.is_ours(self.optimizer):
            # Otherwise Accelerate would copy all the state, to move it to where it already belongs.
            self.optimizer = self.accelerator.prepare(self.optimizer, device_placement=[False])
        wrapped = super()._wrap_model(model, training, dataloader)
        if training and self._local is not None and wrapped is self.model:
            # That mode leaves DDP out, and Accelerate does not prepare a model twice.
            wrapped = self.accelerator.prepare_model(wrapped, evaluation_mode=True)
            return self._local.in_site(wrapped, _local_steps.ddp_options(self.accelerator))
        is_sharded = training and isinstance(self._inner_optimizer, ShardedOptimizer)
        if is_sharded and wrapped is self.model and not self.is_distributed_loading_by_transformers:
            return _lean.prepare_for_attaching(self.accelerator, wrapped)
        return wrapped

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        shard_bytes = _pretrained.shard_bytes(self.model) if state_dict is None else None
        if self.job is not None:
            self.job.make_room()
            if state_dict is None and isinstance(self.model, transformers.PreTrainedModel):
                # On resuming, a single file would be whole in memory beside the weights.
                shard_bytes = min(
                    shard_bytes or self.job.limit, self.job.limit // _SHARDS_IN_A_LIMIT
                )
        super()._save(output_dir, {} if shard_bytes else state_dict)
        if shard_bytes and self.args.should_save:
            _pretrained.save_shards(self.model, output_dir or self.args.output_dir, shard_bytes)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        optimizer = self._inner_optimizer
        _rank_files.write(optimizer, _rank_files.stem_in(output_dir))
        if self.args.should_save and self.args.process_index > 0:
            self._save_missing_weights(Path(output_dir))
        with _rank_files.saving_a_note(optimizer, lambda: _rank_files.stem_in(output_dir) + ".pt"):
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_missing_weights(self, folder: Path) -> None:
        # Even with save_on_each_node, save_pretrained writes only on the first machine.
        if self.model is not None and not any(folder.glob("*model*")):
            torch.save(self.model.state_dict(), folder / transformers.utils.WEIGHTS_NAME)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._apply_limit()
        stem = partial(_rank_files.stem_in, checkpoint or "")
        mapping = {"load.mmap": True} if _rank_files.may_map(self._inner_optimizer) else {}
        with _rank_files.following_notes(self._inner_optimizer, stem), loading.patch(mapping):  # type: ignore[attr-defined]
            super()._load_optimizer_and_scheduler(checkpoint)
