"""One fine-tuning job, as a user would write it. It prints its figures as a line of JSON.

`bench.memory.finetune` starts it as a script, so that it imports only what such a job would. It
waits for a line of input before each step, so that contenders can take turns.
"""

import json
import random
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ROWS, LONGEST = 2, 256
WAITING = "waiting"


class Settings(NamedTuple):
    model: str
    text: str
    """The path of a file."""
    device: str
    directory: str
    steps: int
    lora: bool = False
    checkpoints: bool = False
    limit: int = 0
    """With none, the job does not import scrimp."""
    loads_offloaded: bool = False


def peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    rows = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    return next(1024 * int(row[1]) for row in rows if row[0] == "VmHWM:")


def batches(settings: Settings) -> list[dict[str, torch.Tensor]]:
    """Each has a length of its own, from a quarter of the longest up. The second is the longest."""
    tokenizer: Any = AutoTokenizer.from_pretrained(settings.model, local_files_only=True)
    text, size = Path(settings.text).read_text(), 16 * LONGEST
    lengths = random.Random(0).choices(range(LONGEST // 4, LONGEST), k=settings.steps)
    lengths[1] = LONGEST
    found = []
    for step, length in enumerate(lengths):
        starts = (size * (ROWS * step + row) % (len(text) - size) for row in range(ROWS))
        texts = [text[start : start + size] for start in starts]
        rows = tokenizer(texts, truncation=True, max_length=length).input_ids
        ids = torch.tensor(rows, device=settings.device)
        found.append({"input_ids": ids, "labels": ids})
    return found


def load(settings: Settings) -> Any:
    options: Any = {"dtype": torch.float32, "use_cache": False, "local_files_only": True}
    place = settings.directory if settings.device == "cpu" else "cpu"
    model: Any
    if settings.loads_offloaded:
        from scrimp.integrations import from_pretrained

        model = from_pretrained(
            AutoModelForCausalLM, settings.model, place, settings.device, **options
        )
    else:
        model = AutoModelForCausalLM.from_pretrained(settings.model, **options)
        model.to(settings.device)
    if settings.checkpoints:
        model.activation_checkpointing_enable({"use_reentrant": False})
    torch.manual_seed(0)
    if settings.lora:
        import peft

        config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    return model.train()


def train(settings: Settings) -> dict[str, Any]:
    device, start = torch.device(settings.device), time.perf_counter()
    data, model = batches(settings), load(settings)
    result: dict[str, Any] = {"loading peak": peak(device), "losses": [], "seconds": [], "cpu": []}
    trained, lr = (
        [p for p in model.parameters() if p.requires_grad],
        2e-4 if settings.lora else 2e-5,
    )
    optimizer: torch.optim.Optimizer
    if settings.limit:
        import scrimp

        optimizer = scrimp.optim.AdamW(trained, lr=lr)
        try:
            job = scrimp.memory.limit(
                model,
                optimizer,
                settings.limit,
                lambda: model(**data[1]).loss,
                offload=settings.directory if settings.device == "cpu" else "cpu",
                may_step_in_backward=True,
            )
        except scrimp.memory.BudgetError as error:
            return {"least": error.lowest}
        result["measures"] = job.measures
    else:
        optimizer = torch.optim.AdamW(trained, lr=lr, fused=True)
    result["start"] = time.perf_counter() - start
    for batch in data:
        print(WAITING, flush=True)
        sys.stdin.readline()
        start, cpu = time.perf_counter(), time.process_time()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        result["losses"].append(loss.item())
        result["seconds"].append(time.perf_counter() - start)
        result["cpu"].append(time.process_time() - cpu)
    return result | {"peak": peak(device)}


if __name__ == "__main__":
    print(json.dumps(train(Settings(*json.loads(sys.argv[1])))))
