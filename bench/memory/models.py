"""The models that budgets are measured on, each with the blocks that users would checkpoint."""

import copy
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn


@dataclass
class Workload:
    model: nn.Module
    loss: Callable[[nn.Module], Tensor]
    is_block: Callable[[nn.Module], bool]
    choose_batch: Callable[[int], object] = int
    """Takes a step's number. No batch is larger than that of step 0."""

    def step(self) -> None:
        self.loss(self.model).backward()

    def twin(self) -> "Workload":
        """Shares the weights and their gradients, so that contenders can take turns."""
        shared: dict[int, Any] = {id(param): param for param in self.model.parameters()}
        return replace(self, model=copy.deepcopy(self.model, shared))


def _named(name: str) -> Callable[[nn.Module], bool]:
    return lambda module: type(module).__name__ == name


def _transformers() -> Any:
    import transformers

    return transformers


def resnet50(device: torch.device, batch: int = 16, **sizes: Any) -> Workload:
    library = _transformers()
    model = library.ResNetForImageClassification(library.ResNetConfig(num_labels=1000, **sizes))
    images = torch.randn(batch, 3, 224, 224, device=device)
    labels = torch.randint(1000, (batch,), device=device)
    return Workload(
        model.to(device).train(),
        lambda model: model(images, labels=labels).loss,
        _named("ResNetBottleNeckLayer"),
    )


def bert(device: torch.device, batch: int = 8, length: int = 128, **sizes: int) -> Workload:
    library = _transformers()
    model = library.BertForSequenceClassification(library.BertConfig(**sizes))
    tokens = torch.randint(model.config.vocab_size, (batch, length), device=device)
    labels = torch.randint(2, (batch,), device=device)
    return Workload(
        model.to(device).train(),
        lambda model: model(tokens, labels=labels).loss,
        _named("BertLayer"),
    )


def gpt2(device: torch.device, batch: int = 2) -> Workload:
    library = _transformers()
    model = library.GPT2LMHeadModel(library.GPT2Config(use_cache=False))
    tokens = torch.randint(50000, (batch, 512), device=device)
    return Workload(
        model.to(device).train(),
        lambda model: model(tokens, labels=tokens).loss,
        _named("GPT2Block"),
    )


def _of_varying_length(model: Any, block: str, rows: int, longest: int) -> Workload:
    """Each batch has from a quarter to all of the longest one's tokens."""
    batch: list[Tensor] = []

    def choose_batch(number: int) -> None:
        length = random.Random(number).randint(longest // 4, longest) if number else longest
        batch[:] = [torch.randint(model.config.vocab_size, (rows, length), device=model.device)]

    choose_batch(0)
    return Workload(
        model.train(),
        lambda model: model(input_ids=batch[0], labels=batch[0]).loss,
        _named(block),
        choose_batch,
    )


def varying_llama(device: torch.device, width: int = 128, depth: int = 6) -> Workload:
    library = _transformers()
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 4}
    config = library.LlamaConfig(vocab_size=512, num_hidden_layers=depth, use_cache=False, **sizes)
    model = library.LlamaForCausalLM(config).to(device)
    return _of_varying_length(model, "LlamaDecoderLayer", 4, width)


def varying_t5(device: torch.device, width: int = 128) -> Workload:
    """An encoder and a decoder, with dropout and with attention that is quadratic in memory."""
    library = _transformers()
    sizes = {"d_model": width, "d_ff": 4 * width, "d_kv": width // 4, "num_heads": 4}
    config = library.T5Config(
        vocab_size=512, num_layers=3, decoder_start_token_id=0, use_cache=False, **sizes
    )
    model = library.T5ForConditionalGeneration(config).to(device)
    return _of_varying_length(model, "T5Block", 4, width)


def small_bert(device: torch.device, **sizes: int) -> Workload:
    sizes |= {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}
    return bert(device, vocab_size=2000, **sizes)


def small_resnet(device: torch.device) -> Workload:
    return resnet50(device, 4, embedding_size=32, hidden_sizes=[128], depths=[4])


class _MeanSquare(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.square().mean()


def chain(device: torch.device, batch: int = 4096, width: int = 128, depth: int = 256) -> Workload:
    blocks = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)]
    for block in blocks:
        # Gradients that vanish would turn denormal, and slow every contender.
        nn.init.orthogonal_(block.get_parameter("0.weight"), 1.1)
    x = torch.randn(batch, width, device=device)
    model = nn.Sequential(*blocks, _MeanSquare())
    return Workload(model.to(device), lambda model: model(x), lambda module: False)
