"""Fine-tunes the pretrained distilgpt2 on the standard library's source, on two ranks."""

import dataclasses
import importlib
from typing import Any

import torch
import torch.distributed as dist

import scrimp
from bench.convergence.runs import Result, Settings, on_each_seed, result
from bench.data import standard_library
from bench.models import warm_up_and_decay
from bench.ranks import require_identical_replicas
from scrimp.codecs import Exact

_MODEL = "distilbert/distilgpt2"
_STEPS, _TOKENS, _HELD_OUT = 60, 128, 24
_EXCHANGES: dict[str, dict[str, Any]] = {"Exact": {"codec": Exact()}, "default": {}}


def distilgpt2(settings: Settings) -> dict[str, list[Result]]:
    return on_each_seed(_train, dataclasses.replace(settings, seeds=1), _EXCHANGES, ranks=2)


def _train(device: torch.device, settings: Settings, name: str, seed: int) -> Result:
    transformers = importlib.import_module("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(_MODEL).to(device).train()
    steps, ranks, losses = settings.steps or _STEPS, dist.get_world_size(), []
    # GPT-2 spends a token on each space of an indent, which would make the task mostly that.
    text = " ".join(standard_library().split())
    passages = [text[i : i + 8 * _TOKENS] for i in range(0, len(text) - 8 * _TOKENS, 8 * _TOKENS)]
    torch.manual_seed(seed)
    order = torch.randperm(len(passages)).tolist()
    torch.manual_seed(seed * ranks + dist.get_rank())

    def loss_on(number: int) -> Any:
        tokens = torch.tensor([tokenizer(passages[number]).input_ids[:_TOKENS]], device=device)
        return model(tokens, labels=tokens).loss

    optimizer = scrimp.distributed.ShardedOptimizer(
        model.parameters(), scrimp.optim.AdamW, lr=1e-4, max_grad_norm=1.0, **_EXCHANGES[name]
    )
    schedule, training = warm_up_and_decay(optimizer, steps), order[_HELD_OUT:]
    for step in range(steps):
        optimizer.zero_grad()
        loss = loss_on(training[(step * ranks + dist.get_rank()) % len(training)])
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    require_identical_replicas(model.eval())
    with torch.no_grad():
        total = torch.stack([loss_on(n) for n in order[dist.get_rank() : _HELD_OUT : ranks]]).sum()
    dist.all_reduce(total)
    return result(total.item() / _HELD_OUT, optimizer.stats()["bytes_sent"], losses)
