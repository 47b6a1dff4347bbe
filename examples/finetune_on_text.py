"""Fine-tunes a pretrained language model on a text file, within a limit for the whole process.

python examples/finetune_on_text.py book.txt tuned --memory 800

It needs transformers and accelerate, and peft for --lora. With --resume it goes on from the latest
checkpoint in the output folder.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainingArguments

import scrimp
from scrimp.integrations import Trainer, from_pretrained

MIB = 1 << 20
CHARACTERS_AT_ONCE = 1 << 16
# What torch, transformers and a tokenizer take in a process, more or less.
LIBRARIES = 450 * MIB


def passages(path: Path, tokenizer: Any, length: int) -> torch.Tensor:
    """Rows of `length` tokens. The file is read in parts, since a tokenizer needs much memory."""
    parts = [torch.empty(0, dtype=torch.int32)]
    with path.open(encoding="utf-8-sig") as file:
        while text := file.read(CHARACTERS_AT_ONCE) + file.readline(CHARACTERS_AT_ONCE):
            ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
            parts.append(torch.tensor(ids, dtype=torch.int32))
    tokens = torch.cat(parts)
    if len(tokens) < length:
        raise SystemExit(f"{path} has {len(tokens)} tokens; name a longer text, or lower --length")
    return tokens[: len(tokens) // length * length].view(-1, length)


def collate(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    ids = torch.stack(rows).long()
    return {"input_ids": ids, "labels": ids}


def load(name: str, limit: int, folder: Path, device: torch.device) -> Any:
    """The usual way of loading needs about 1.6 times the weights, which may pass the limit."""
    with torch.device("meta"):
        size = (
            4 * AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name)).num_parameters()
        )
    if LIBRARIES + 1.6 * size < limit:
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    place = folder if device.type == "cpu" else "cpu"
    return from_pretrained(AutoModelForCausalLM, name, place, device, dtype=torch.float32)


def train(options: argparse.Namespace) -> Trainer:
    options.output.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    rows = passages(options.text, tokenizer, options.length)
    arguments = TrainingArguments(
        str(options.output),
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        learning_rate=options.lr or (2e-4 if options.lora else 2e-5),
        max_grad_norm=options.clip,
        logging_steps=max(1, options.steps // 20),
        save_steps=options.save_steps,
        save_total_limit=1,
        remove_unused_columns=False,
        use_cpu=not torch.cuda.is_available(),
    )
    model = load(options.model, options.memory * MIB, options.output, arguments.device)
    if options.lora:
        import peft

        transformers.set_seed(arguments.seed)
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    trainer = Trainer(
        model, arguments, collate, rows, processing_class=tokenizer, memory=options.memory * MIB
    )
    trainer.train(options.resume)
    trainer.save_model()
    return trainer


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a file of UTF-8")
    parser.add_argument("output", type=Path, help="a folder on a disk")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="%(default)s")
    parser.add_argument("--memory", type=int, default=1024, help="in MiB (%(default)s)")
    parser.add_argument("--steps", type=int, default=100, help="%(default)s")
    parser.add_argument("--save-steps", type=int, default=500, help="%(default)s")
    parser.add_argument("--batch", type=int, default=2, help="rows (%(default)s)")
    parser.add_argument("--length", type=int, default=256, help="tokens a row (%(default)s)")
    parser.add_argument("--lr", type=float, help="2e-5, or with --lora 2e-4")
    parser.add_argument("--clip", type=float, default=0, help="a norm; it needs more memory")
    parser.add_argument("--lora", action="store_true", help="trains adapters alone")
    parser.add_argument("--resume", action="store_true")
    return parser


if __name__ == "__main__":
    given = parser().parse_args()
    if not given.text.is_file():
        parser().error(f"{given.text} is not a file")
    try:
        train(given)
    except scrimp.memory.BudgetError as error:
        raise SystemExit(str(error)) from None
    except UnicodeDecodeError:
        raise SystemExit(f"{given.text} is not UTF-8 text; save it as that") from None
    status = Path("/proc/self/status").read_text().split()
    peak = int(status[status.index("VmHWM:") + 1]) >> 10
    print(f"The model is in {given.output}. The process's peak was {peak} MiB.")
