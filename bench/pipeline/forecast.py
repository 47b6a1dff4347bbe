"""`partition`'s predicted step beside the measured one, on two machines with a real link."""

import argparse
import statistics
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.pipelining import Schedule1F1B
from torch.nn.functional import cross_entropy

import scrimp
from bench import cluster, pretrained
from bench.figures import spread_columns
from bench.memory.models import resnet50
from bench.pipeline.steps import feed, next_token_loss, race
from scrimp.bench.report import Row

_MODELS = (pretrained.DISTILGPT2, pretrained.SMOLLM2, "ResNet-50")
_MICROBATCHES, _ROUNDS = 4, 3


def run(arguments: argparse.Namespace) -> list[Row]:
    pretrained.download(pretrained.DISTILGPT2, pretrained.SMOLLM2)
    settings = arguments.rate, arguments.steps or _ROUNDS
    return cluster.on_nodes(_each, (2, 1), arguments.rate, arguments.device, *settings)


def _each(device: torch.device, rate: str, rounds: int) -> list[Row]:
    return [_compare(name, device, rate, rounds) for name in _MODELS]


def _compare(name: str, device: torch.device, rate: str, rounds: int) -> Row:
    torch.manual_seed(0)
    loss_fn: Any = next_token_loss
    if name == "ResNet-50":
        model, loss_fn = resnet50(device).model, cross_entropy
        inputs, target = (
            torch.randn(2 * _MICROBATCHES, 3, 224, 224),
            torch.arange(2 * _MICROBATCHES),
        )
    else:
        model = pretrained.load(device, name)
        inputs = target = pretrained.Passages(device, 0, name).rows(_MICROBATCHES)
    inputs, target = inputs.to(device), target.to(device)
    example, answer = (tensor.chunk(_MICROBATCHES)[0] for tensor in (inputs, target))
    options: dict[str, Any] = {"microbatches": _MICROBATCHES, "loss_fn": loss_fn, "target": answer}
    cuts = scrimp.pipeline.partition(model, example, 2, links=rate, use_all=True, **options)
    stage = cuts.build(device)
    assert stage is not None
    schedule = Schedule1F1B(stage, _MICROBATCHES, loss_fn)
    times = race({name: lambda: feed(schedule, [stage], inputs, target)}, device, rounds)[name]
    if dist.get_rank() == 0:
        print(cuts, end="\n\n")
    return {
        "suite": "forecast",
        "run": name,
        **spread_columns("ms", times, 1e3),
        "predicted ms": 1e3 * cuts.step_seconds,
        "error, %": 100 * (cuts.step_seconds / statistics.median(times) - 1),
    }
