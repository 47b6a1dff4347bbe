"""What the codec and the schedules that never flush cost in loss, on four stages."""

import argparse
import statistics
import sys
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import Schedule1F1B
from torch.nn.functional import cross_entropy

import scrimp
from bench import pretrained
from bench.convergence.words import ADAMW, ROWS, STEPS
from bench.data import load_text
from bench.figures import spread_columns
from bench.models import Transformer, warm_up_and_decay
from bench.pipeline.steps import feed, next_token_loss
from bench.ranks import on_ranks
from scrimp.bench.report import Row
from scrimp.codecs import Codec, Exact
from scrimp.pipeline import PipeDream2BW, PipeMare, Stage
from scrimp.pipeline._stage import codecs_for

_STAGES = _MICROBATCHES = 4
_RUNS: dict[str, tuple[Any, Codec | None]] = {
    "Exact": (Schedule1F1B, Exact()),
    "default codec": (Schedule1F1B, None),
    "PipeDream2BW": (PipeDream2BW, Exact()),
    "PipeMare": (PipeMare, Exact()),
}
_FINE_TUNING_STEPS, _FINE_TUNING_TOKENS = 40, 64


def small(arguments: argparse.Namespace) -> list[Row]:
    return on_ranks(_small, _STAGES, arguments.device, arguments.seeds, arguments.steps or STEPS)


def fine_tuned(arguments: argparse.Namespace) -> list[Row]:
    steps = arguments.steps or _FINE_TUNING_STEPS
    pretrained.download(*arguments.models)
    return [
        row
        for name in arguments.models
        for row in on_ranks(_fine_tune, _STAGES, arguments.device, name, steps, arguments.lr)
    ]


class _Embedding(nn.Module):
    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.words, self.positions = model.words, model.positions

    def forward(self, tokens: Tensor) -> Tensor:
        return nn.functional.embedding(tokens, self.words) + self.positions


def _word_loss(logits: Tensor, tokens: Tensor) -> Tensor:
    return cross_entropy(logits.flatten(0, 1), tokens.flatten())


def _small(device: torch.device, seeds: int, steps: int) -> list[Row]:
    """The stages are the embedding, each of the two blocks, and the head."""
    text, rank = load_text(), dist.get_rank()
    scores: dict[str, list[float]] = {name: [] for name in _RUNS}
    ratios = {}
    for seed in range(seeds):
        for name, (kind, codec) in _RUNS.items():
            torch.manual_seed(seed)
            model, generator = Transformer().to(device), torch.Generator().manual_seed(seed)
            modules = [_Embedding(model), *model.blocks, model.head]
            stage = Stage(modules[rank], rank, _STAGES, device, codec=codec)
            rows = (text.batch(ROWS, generator).to(device) for _ in range(steps))
            batches = ((each[:, :-1], each[:, 1:]) for each in rows)
            ratios[name] = _train(stage, kind, _word_loss, batches, steps, **ADAMW)
            for owner, module in enumerate(modules):
                for param in module.parameters():
                    dist.broadcast(param.detach(), owner)
            scores[name].append(model.mean_loss(text.validation) if rank == 0 else 1.0)
            if rank == 0:
                print(f"{name}, seed {seed}: {scores[name][-1]:.4f}", file=sys.stderr)
    return [
        {
            "suite": "small",
            "run": name,
            "loss": statistics.mean(own),
            **spread_columns(
                "% over exact", [a / b - 1 for a, b in zip(own, scores["Exact"], strict=True)], 100
            ),
            "fewer bytes": ratios[name],
        }
        for name, own in scores.items()
    ]


def _train(
    stage: Stage,
    kind: Any,
    loss_fn: Any,
    batches: Iterable[tuple[Tensor, Tensor]],
    steps: int,
    **options: Any,
) -> float:
    """Returns how many times fewer bytes than fp32 the whole pipeline sent."""
    optimizer = scrimp.optim.AdamW(stage.submod.parameters(), **options)
    rates = warm_up_and_decay(optimizer, steps)
    schedule: Any
    if kind is Schedule1F1B:
        schedule = kind(stage, _MICROBATCHES, loss_fn)
    else:
        schedule = kind(stage, _MICROBATCHES, optimizer, loss_fn, lr_scheduler=rates)
    for inputs, target in batches:
        feed(schedule, [stage], inputs, target)
        if kind is Schedule1F1B:
            optimizer.step()
            optimizer.zero_grad()
            rates.step()
    if kind is not Schedule1F1B:
        schedule.drain()
    stats = stage.stats()
    sent = (
        torch.tensor([stats["compression_ratio"], 1.0], device=stage.device) * stats["bytes_sent"]
    )
    dist.all_reduce(sent)
    return float(sent[0] / sent[1])


def _fine_tune(device: torch.device, name: str, steps: int, lr: float) -> list[Row]:
    """Both runs have the same cuts. Each is judged with exact links, and then with its own."""
    model, passages = pretrained.load(device, name), pretrained.Passages(device, 0, name)
    rows = passages.rows(steps * _MICROBATCHES)[:, :_FINE_TUNING_TOKENS].split(_MICROBATCHES)
    held_out = passages.held_out()[:, :_FINE_TUNING_TOKENS]
    cuts = scrimp.pipeline.partition(model, rows[0][:1], _STAGES, use_all=True)
    stage: Any = cuts.build(device)
    start = {key: value.clone() for key, value in stage.submod.state_dict().items()}

    def score(codec: Codec | None) -> float:
        judged = Stage(stage.submod.eval(), stage.stage_index, _STAGES, device, codec=codec)
        # A step, unlike eval(), has gradients on, and so goes through the codec.
        losses = feed(
            Schedule1F1B(judged, len(held_out), next_token_loss), [judged], held_out, held_out
        )
        stage.submod.train().zero_grad()
        mean = torch.stack(losses).mean().detach() if losses else torch.zeros((), device=device)
        dist.all_reduce(mean)
        return float(mean)

    results: list[dict[str, Any]] = [{"run": f"{name}, untrained", "loss": score(Exact())}]
    for run in ("Exact", "default codec"):
        stage = cuts.build(device)
        stage.codec, stage.gradient_codec = codecs_for(_RUNS[run][1])
        stage.submod.load_state_dict(start)
        torch.manual_seed(dist.get_rank())
        batches = zip(rows, rows, strict=True)
        ratio = _train(stage, Schedule1F1B, next_token_loss, batches, steps, lr=lr)
        results.append({"run": f"{name}, {run}", "loss": score(Exact()), "fewer bytes": ratio})
    exact, lossy = results[1:]
    lossy["% over exact"] = 100 * (lossy["loss"] / exact["loss"] - 1)
    lossy["% through the codec"] = 100 * (score(None) / exact["loss"] - 1)
    return [{"suite": "pretrained", **row} for row in results]
