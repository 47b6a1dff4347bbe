"""One rank's script. torchrun starts it with a job in JSON, and it writes what it measured."""

import json
import math
import os
import signal
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from bench.headline.job import ACCUMULATING, EXACT, RETURNING, SCRIMP, Job
from bench.local_steps.sites import manager_for
from bench.memory.peak import process_peak
from scrimp.integrations._lean import _WithoutInitialSync

_MANAGER_TIMEOUT_SECONDS = 900


def main(job: Job) -> None:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
    model.config.use_cache = False
    passages = json.loads((job.folder / "passages.json").read_text())
    accumulation = job.every if job.contender == ACCUMULATING else 1
    is_tuned_stock = job.contender not in (EXACT, SCRIMP, RETURNING)
    steps = job.rounds * job.every // accumulation
    output = job.folder / f"output{job.site}"
    arguments = transformers.TrainingArguments(
        str(output),
        max_steps=steps,
        learning_rate=1e-4,
        per_device_train_batch_size=job.rows,
        gradient_accumulation_steps=accumulation,
        activation_checkpointing=is_tuned_stock,
        ddp_find_unused_parameters=False,
        ddp_broadcast_buffers=False,
        use_cpu=job.device == "cpu",
        logging_strategy="no",
        save_strategy="steps" if job.contender == RETURNING else "no",
        save_steps=job.every,
        save_total_limit=1,
        disable_tqdm=True,
    )
    rows = passages["train"][: 2 * job.rows * job.every * job.rounds]
    common: dict[str, Any] = {
        "train_dataset": [
            {"input_ids": row}
            for row in (rows[job.site :: 2] if job.contender == RETURNING else rows)
        ],
        "data_collator": _padded,
    }
    trainer: Any
    if job.contender in (SCRIMP, RETURNING):
        trainer = _ours(model, arguments, common, job)
    else:
        trainer = transformers.Trainer(model, arguments, **common)
        # Both sites have the same weights already, so stock is spared DDP's broadcast of them.
        trainer.accelerator.ddp_handler = _WithoutInitialSync(trainer.accelerator.ddp_handler)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(_Watch(job, trainer, passages["validation"], is_tuned_stock))
    trainer.train(resume_from_checkpoint=any(output.glob("checkpoint-*")))
    if job.contender == RETURNING:
        stats = trainer.optimizer.optimizer.stats() | {"peak": process_peak(model.device)}
        job.record({"final loss": _loss(model, passages["validation"]), **stats})
    else:
        dist.barrier()
        dist.destroy_process_group()


def _ours(model: Any, arguments: Any, common: dict[str, Any], job: Job) -> Any:
    """These are the two lines that differ from the stock script."""
    from scrimp.integrations import Trainer

    local: dict[str, Any] = {"every": job.every, "outer_momentum": 0}
    options = {"state_bits": 8}
    if job.contender == RETURNING:
        local["manager"] = manager_for(job.site, _MANAGER_TIMEOUT_SECONDS)
    return Trainer(
        model, arguments, **common, local_steps=local, memory=job.memory, optimizer_options=options
    )


def _padded(examples: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    rows = [torch.tensor(example["input_ids"]) for example in examples]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


@torch.no_grad()
def _loss(model: Any, rows: list[list[int]]) -> float:
    batches = [torch.tensor([row], device=model.device) for row in rows]
    losses = [model.eval()(tokens, labels=tokens).loss.item() for tokens in batches]
    model.train()
    return math.fsum(losses) / len(losses)


@dataclass
class _Watch(transformers.TrainerCallback):
    """Records each round, or each of stock's steps. The clock stops while it validates."""

    job: Job
    trainer: Any
    validation: list[list[int]]
    is_tuned_stock: bool
    tokens: int = 0
    start: float = 0.0
    records: int = 0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self.is_tuned_stock:
            self.trainer.model_wrapped.register_comm_hook(None, fp16_compress_hook)
        self.trainer.model.register_forward_pre_hook(self._count, with_kwargs=True)
        self._record(0.0)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        job, step = self.job, state.global_step
        if job.dies_at == step:
            os.kill(os.getpid(), signal.SIGKILL)
        if self.is_tuned_stock or step % job.every == 0:
            if job.device == "cuda":
                torch.cuda.synchronize()
            self._record(time.perf_counter() - self.start)
            control.should_training_stop |= self.is_tuned_stock and self.records > job.exchanges

    def _count(self, _: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if "attention_mask" in kwargs:
            self.tokens += int(kwargs["attention_mask"].sum())

    def _record(self, seconds: float) -> None:
        job, model = self.job, self.trainer.model
        record = {"seconds": seconds, "tokens": self.tokens, "peak": process_peak(model.device)}
        if job.contender != RETURNING:
            record["loss"] = _loss(model, self.validation[job.site :: 2])
            dist.barrier()
        job.record(record)
        self.tokens, self.records, self.start = 0, self.records + 1, time.perf_counter()


if __name__ == "__main__":
    main(Job.from_json(sys.argv[1], int(os.environ.get("GROUP_RANK", 0))))
