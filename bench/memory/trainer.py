"""Fine-tunes SmolLM2 under Trainer on two ranks, with stock DDP and with 8-bit sharded state."""

import argparse
import os
import statistics
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist

import scrimp
from bench import pretrained
from bench.figures import spread_columns
from bench.memory.peak import forget_peak, process_peak
from bench.ranks import on_ranks
from scrimp.bench.report import Row, positive

_OPTIONS: dict[str, dict[str, Any] | None] = {
    "stock": None,
    "8-bit": {"state_bits": 8},
    "8-bit-overlap": {"state_bits": 8, "overlap": True, "free_gradients": True},
}
_RANKS, _ROWS, _UNTIMED_STEPS = 2, 2, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trainer-steps", type=positive, default=6, help="that are timed")
    parser.add_argument("--trainer-contenders", nargs="+", choices=_OPTIONS, default=list(_OPTIONS))


def run(arguments: argparse.Namespace) -> list[Row]:
    rows, steps = [], _UNTIMED_STEPS + arguments.trainer_steps
    for name in arguments.trainer_contenders:
        with tempfile.TemporaryDirectory(dir=arguments.directory) as folder:
            rows.append(on_ranks(_train, _RANKS, arguments.device, name, steps, folder))
    return [row | {"% of the first": 100 * row["peak, MiB"] / rows[0]["peak, MiB"]} for row in rows]


def _train(device: torch.device, name: str, steps: int, folder: str) -> dict[str, Any]:
    """Each peak is the higher of the two ranks' whole processes. The last step is saved."""
    import transformers

    # What torchrun would set.
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(dist.get_rank())))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(_RANKS)))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
    peaks: dict[str, float] = {}
    clocks: list[tuple[float, float]] = []

    def end(phase: str) -> None:
        peaks[f"{phase}, MiB"] = max(peaks.get(f"{phase}, MiB", 0), process_peak(device) / 2**20)
        forget_peak(device)

    class Watch(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            end("start")

        def on_step_end(self, *_: Any, **__: Any) -> None:
            clocks.append((time.perf_counter(), time.process_time()))
            end("steps")

        def on_save(self, *_: Any, **__: Any) -> None:
            end("saving")

    passages = pretrained.Passages(torch.device("cpu"), seed=0, name=pretrained.SMOLLM2)
    rows = [{"input_ids": row, "labels": row} for row in passages.rows(steps * _RANKS * _ROWS)]
    settings = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        save_steps=steps,
        learning_rate=1e-4,
        per_device_train_batch_size=_ROWS,
        use_cpu=device.type == "cpu",
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )
    given = pretrained.load(device, pretrained.SMOLLM2), settings
    common: dict[str, Any] = {"train_dataset": rows, "callbacks": [Watch()]}
    if (options := _OPTIONS[name]) is None:
        trainer = transformers.Trainer(*given, **common)
    else:
        trainer = scrimp.integrations.Trainer(*given, optimizer_options=options, **common)
    trainer.remove_callback(transformers.PrinterCallback)
    training_loss = trainer.train().training_loss
    highest = torch.tensor(list(peaks.values()), device=device)
    dist.all_reduce(highest, dist.ReduceOp.MAX)
    wall, cpu = torch.tensor(clocks, dtype=torch.float64)[_UNTIMED_STEPS - 1 :].diff(dim=0).T
    return {
        "contender": name,
        **dict(zip(peaks, highest.tolist(), strict=True)),
        "peak, MiB": float(highest.max()),
        **spread_columns("ms a step", wall.tolist(), 1e3),
        "CPU ms a step": 1e3 * statistics.median(cpu.tolist()),
        "training loss": training_loss,
    }
