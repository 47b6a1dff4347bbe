"""What the trainer examples share: a small GPT-2 that reads the bytes of a Python file."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import GPT2Config, GPT2LMHeadModel

CONTEXT, BATCH = 64, 8
BUDGET = "70%"
# Each example trains for two epochs. It saves after the first, and can resume from there.
ROWS = 96


def model() -> nn.Module:
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "n_positions": CONTEXT, "n_embd": 64, "n_layer": 3, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False))


def rows() -> list[dict[str, Tensor]]:
    text = torch.tensor(list(Path(argparse.__file__).read_bytes()[: ROWS * CONTEXT]))
    return [{"input_ids": row, "labels": row} for row in text.view(ROWS, CONTEXT)]


def run(train: Callable[[Path, bool], object], description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="for the checkpoint")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint")
    options = parser.parse_args()
    train(options.folder, options.resume)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def report(loss: float, stats: dict[str, float]) -> None:
    if torch.distributed.get_rank() == 0:
        sent, ratio = stats["bytes_sent"] / 1e6, stats["compression_ratio"]
        print(f"loss {loss:.4f}; this rank sent {sent:.2f} MB, compressed {ratio:.1f}x")
