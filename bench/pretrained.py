"""Fine-tuning a pretrained language model on the source of Python's standard library."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bench.data import unindented_library

DISTILGPT2, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"
_HELD_OUT = 24
TOKENS = 128


def download(*names: str) -> None:
    """Fills the cache, which is all that the processes started from now on will use."""
    from transformers import AutoTokenizer

    for name in names or [DISTILGPT2]:
        load(torch.device("cpu"), name)
        AutoTokenizer.from_pretrained(name)
    os.environ["HF_HUB_OFFLINE"] = "1"


def load(device: torch.device, name: str = DISTILGPT2) -> Any:
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(name, use_cache=False, dtype=torch.float32)
    return model.to(device).train()


class Passages:
    """Rows of TOKENS tokens, in a seeded order. No two ranks get the same."""

    def __init__(self, device: torch.device, seed: int, name: str = DISTILGPT2) -> None:
        from transformers import AutoTokenizer

        self._tokenizer: Any = AutoTokenizer.from_pretrained(name)
        text, length = unindented_library(), 8 * TOKENS
        texts = [text[i : i + length] for i in range(0, len(text) - length, length)]
        order = torch.randperm(len(texts), generator=torch.Generator().manual_seed(seed))
        self._texts, self._device = [texts[number] for number in order.tolist()], device

    def loss(self, model: nn.Module, step: int, rows: int = 1) -> Tensor:
        training = self._texts[_HELD_OUT:]
        first = (step * dist.get_world_size() + dist.get_rank()) * rows
        return self._loss(model, [training[n % len(training)] for n in range(first, first + rows)])

    def rows(self, count: int) -> Tensor:
        """The first that are for training."""
        return self._tokens(self._texts[_HELD_OUT:][:count])

    def held_out(self) -> Tensor:
        return self._tokens(self._texts[:_HELD_OUT])

    @torch.no_grad()
    def validation_loss(self, model: nn.Module) -> float:
        own = self._texts[dist.get_rank() : _HELD_OUT : dist.get_world_size()]
        total = torch.stack([self._loss(model.eval(), [text]) for text in own]).sum()
        dist.all_reduce(total)
        return total.item() / _HELD_OUT

    def _tokens(self, texts: list[str]) -> Tensor:
        rows = [self._tokenizer(text).input_ids[:TOKENS] for text in texts]
        return torch.tensor([row[: min(map(len, rows))] for row in rows], device=self._device)

    def _loss(self, model: nn.Module, texts: list[str]) -> Tensor:
        tokens = self._tokens(texts)
        loss: Tensor = model(tokens, labels=tokens).loss
        return loss
