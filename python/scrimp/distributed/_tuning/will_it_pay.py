"""Measures a model, the kernels and the link, each by itself, for a forecast."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from scrimp import optim
from scrimp._numbers import whole_numbers
from scrimp.codecs import Codec, Exact
from scrimp.distributed import _checks
from scrimp.distributed._comm.communicator import NullCommunicator
from scrimp.distributed._comm.mesh import communicator_for
from scrimp.distributed._exchange.table import local_part
from scrimp.distributed._recipe import DEFAULT, Recipe
from scrimp.distributed._sharded.optimizer import ShardedOptimizer
from scrimp.distributed._tuning.forecast import Forecast, LinkSpeed, StepCosts
from scrimp.distributed._tuning.link_speed import measure_link
from scrimp.distributed._tuning.snapshot import Snapshot, without_ddp
from scrimp.distributed._tuning.stopwatch import Stopwatch

# Numbers of ranks that are far enough apart to tell what changes with them from what stays.
_FEW, _MANY = 2, 128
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
    """Predicts the time of a step with and without compression, for any number of ranks.

    It times three things apart: the forward and backward, on the batch and on a quarter of it;
    `ShardedOptimizer`'s own step, as one of 2 ranks and as one of 128; and the link's latency and
    speed, with the processor time that its traffic takes.

    Every rank must call it, before the optimizer is built, and all get the same result. The model
    and the random generators stay as they were. It needs room for a copy of the weights.

    Args:
        model: the model, on the device that will train it.
        backward: runs the forward and backward of a batch.
        batch: this rank's rows, such as a tensor or a `TensorDataset`. `backward` gets slices of
            it.
        optimizer_class: the class that `ShardedOptimizer` would get. For Muon, pass AdamW, whose
            traffic is the same.
        codec: the compression to compare with `Exact()`.
        link: a link to suppose, in place of measuring the ranks'. One process is then enough.
        process_group: the ranks that would train together; by default, all.
        repeats: each time is the median of this many. Raise it on a busy machine, or for a model of
            a bucket or two, on which gloo's speed varies from run to run.
        **options: further arguments for `ShardedOptimizer`, except `overlap`, `double_buffer`,
            `free_gradients`, `warmup_steps`, `mesh` and `data_dim`.

    Returns:
        A `Forecast`. Print it for a recommendation and a table.
    """
    first = next(model.parameters(), None) if isinstance(model, nn.Module) else None
    device = torch.device("cpu") if first is None else first.device
    comm = communicator_for(process_group, device, or_alone=True)
    watch = Stopwatch(comm, repeats)
    with comm.agreeing() as facts:
        _check(first, comm.size, link, options)
        if optimizer_class is optim.Muon:
            raise ValueError(
                "the forecast supposes an owner's work that divides evenly among any number of "
                "ranks, which Muon's does not; pass AdamW, whose traffic is the same"
            )
        whole_numbers(1, repeats=repeats, rows=len(batch))
        facts.append(f"{len(batch)} rows, {repeats=}, {link=} and codec {codec}")
        facts += _checks.describe_parameters(list(model.parameters()))
        snapshot = Snapshot(model, [])
    try:
        per_row, per_batch = _time_the_model(model, backward, batch, watch)
        copies = _copies_with_gradients(model, watch)
        options |= {"max_consecutive_skips": 1}
        costs = [
            _rehearse(copies, optimizer_class, options | {"codec": c}, watch)
            for c in (Exact(), codec)
        ]
    finally:
        snapshot.restore()
    link = link or measure_link(watch, *costs)
    return Forecast(comm.size, comm.size * len(batch), per_row, per_batch, link, *costs)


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
    with watch.comm.agreeing():
        if not copies:
            raise ValueError("backward(batch) left no gradients; it must call loss.backward()")
    return copies


class _Rehearsal(NullCommunicator):
    """Sends nothing, and notes when each stage of a step starts its last collective."""

    def __init__(self, watch: Stopwatch, ranks: int) -> None:
        super().__init__(watch.comm.device, ranks)
        self._now = watch.now
        self.packet_bytes = self.buckets = 0

    def laps(self, step: Callable[[], object]) -> list[float]:
        """The seconds of encoding, of the owner's work, and of applying the update."""
        self.packet_bytes = self.buckets = 0
        start = self._now()
        step()
        return [
            self._sent_at - start,
            self._reduced_at - self._sent_at,
            self._now() - self._reduced_at,
        ]

    def start_all_to_all(self, received: Tensor, sent: Tensor) -> None:
        self._sent_at, self.buckets = self._now(), self.buckets + 1
        self.packet_bytes += sent.nbytes

    def start_all_gather(self, gathered: Tensor, own: Tensor) -> None:
        self._reduced_at = self._now()
        self.packet_bytes += gathered.nbytes


def _rehearse(
    params: list[Tensor], kind: type[Optimizer], options: dict[str, Any], watch: Stopwatch
) -> StepCosts:
    """Times a real ShardedOptimizer as one of K ranks. It steps `params` by their gradients."""

    def stages(comm: Any) -> list[float]:
        with watch.comm.agreeing():
            optimizer = ShardedOptimizer(params, kind, process_group=comm, **options)
        return watch.median_laps(partial(comm.laps, optimizer.step))

    small = _Rehearsal(watch, _FEW)
    few, many = stages(small), stages(_Rehearsal(watch, _MANY))
    update = min(max(few[1] - many[1], 0.0) / (1 / _FEW - 1 / _MANY), few[1] * _FEW)
    per_rank = max(many[0] + many[2] - few[0] - few[2], 0.0) / (_MANY - _FEW)
    decode = few[1] - update / _FEW
    return StepCosts(few[0], decode, update, few[2], per_rank, small.packet_bytes, small.buckets)
