"""Measures a model, the kernels and the link, each by itself, for a forecast."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from scrimp import optim
from scrimp.codecs import Codec, Exact
from scrimp.distributed import _checks, _facts
from scrimp.distributed._forecast import Forecast
from scrimp.distributed._ledger import local_part
from scrimp.distributed._link import Link
from scrimp.distributed._link_speed import LinkSpeed, measure_link
from scrimp.distributed._recipe import DEFAULT, Recipe
from scrimp.distributed._rehearsal import rehearse
from scrimp.distributed._snapshot import Snapshot, without_ddp
from scrimp.distributed._stopwatch import Stopwatch

_NOT_FORECAST = ("overlap", "double_buffer", "free_gradients", "warmup_steps", "mesh", "data_dim")


def will_it_pay(
    model: nn.Module,
    backward: Callable[[Any], Any],
    batch: Any,
    optimizer_class: type[Optimizer] = optim.AdamW,
    *,
    codec: Codec | Recipe = DEFAULT,
    link: LinkSpeed | None = None,
    process_group: dist.ProcessGroup | None = None,
    repeats: int = 3,
    **options: Any,
) -> Forecast:
    """Predicts `ShardedOptimizer`'s step time against the number of ranks, exact and compressed.

    Every rank must call it, before the optimizer is built, and all get the same result. The model
    and the random generators stay as they were. It needs room for a copy of the weights.

    Args:
        model: on the device that will train it.
        backward: runs the forward and backward of a batch.
        batch: this rank's rows, such as a tensor or a TensorDataset. `backward` gets slices of it.
        optimizer_class: the class that `ShardedOptimizer` would get, with its `options`.
        codec: the compression to compare with `Exact()`.
        link: a link to suppose, in place of measuring the ranks'. One process is then enough.
        process_group: the ranks that would train together; by default, all.
        repeats: each time is the median of this many.
    """
    ranks = Link(process_group) if process_group or dist.is_initialized() else None
    first = next(model.parameters(), None) if isinstance(model, nn.Module) else None
    watch = Stopwatch(ranks, torch.device("cpu") if first is None else first.device, repeats)
    count, error, facts = 1 if ranks is None else ranks.world_size, None, []
    try:
        _check(first, count, link, options)
        _checks.whole_numbers(1, repeats=repeats, rows=len(batch))
        facts = [f"{len(batch)} rows, {repeats=}, {link=} and codec {codec}"]
        facts += _facts.describe_parameters(list(model.parameters()))
        snapshot = Snapshot(model, [])
    except Exception as caught:
        error = caught
    watch.agree(facts, error)
    try:
        per_row, per_batch = _time_the_model(model, backward, batch, watch)
        copies = _copies_with_gradients(model, watch)
        options |= {"max_consecutive_skips": 1}
        costs = [
            rehearse(copies, optimizer_class, options | {"codec": c}, watch)
            for c in (Exact(), codec)
        ]
    finally:
        snapshot.restore()
    if link is None and ranks is not None:
        link = measure_link(ranks, watch, *costs)
    assert link is not None
    return Forecast(count, count * len(batch), per_row, per_batch, link, *costs)


def _check(first: Tensor | None, ranks: int, link: object, options: dict[str, Any]) -> None:
    if first is None:
        raise TypeError("the first argument must be a module that has parameters")
    if link is None and ranks == 1:
        raise ValueError(
            "one rank has no link to measure; start two or more with torchrun, or suppose one, "
            "such as link=LinkSpeed(125e6) for 1 Gbit/s"
        )
    if link is not None and not isinstance(link, LinkSpeed):
        raise TypeError(f"link is {link!r}; pass a LinkSpeed, such as LinkSpeed(125e6)")
    for name in options.keys() & _NOT_FORECAST:
        raise ValueError(
            f"the forecast does not take {name}; leave it out. It is for steady steps among "
            "process_group, with and without double buffering"
        )


def _time_the_model(
    model: nn.Module, backward: Callable[[Any], Any], batch: Any, watch: Stopwatch
) -> tuple[float, float]:
    """The seconds for each row, and those that any batch takes."""

    @torch.enable_grad()
    def run(rows: Any) -> None:
        model.zero_grad()
        with without_ddp(model):
            backward(rows)

    # Batch normalisation needs two rows.
    rows, few = len(batch), max(len(batch) // 4, 2)
    if few >= rows:
        return watch.medians(partial(run, batch[:rows]))[0] / rows, 0.0
    small, whole = watch.medians(partial(run, batch[:few]), partial(run, batch[:rows]))
    per_row = min(max(whole - small, 0.0) / (rows - few), whole / rows)
    return per_row, max(whole - rows * per_row, 0.0)


def _copies_with_gradients(model: nn.Module, watch: Stopwatch) -> list[Tensor]:
    copies = []
    for param in model.parameters():
        if param.grad is not None:
            copies.append(local_part(param).detach().clone().requires_grad_())
            copies[-1].grad = local_part(param.grad)
    error = ValueError("backward(batch) left no gradients; it must call loss.backward()")
    watch.agree([], None if copies else error)
    return copies
