"""Two pipelines that run through the same ranks in opposite directions, and fill each other's gaps.

    rank      0    1    2    3
    down     s0 > s1 > s2 > s3
    up       s3 < s2 < s1 < s0

Ranks 0 and 3 hold the same two stages, and so do ranks 1 and 2. Such ranks are twins.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from scrimp._layout import Staging, memory_order, ordered
from scrimp._numbers import whole_numbers
from scrimp._torch_private import pipelining as _private
from scrimp.codecs import Codec, Exact
from scrimp.distributed import _checks
from scrimp.distributed._comm.communicator import agree
from scrimp.distributed._comm.mesh import communicator_for
from scrimp.distributed._local.site import make_equal
from scrimp.distributed._low_rank import LowRank
from scrimp.distributed._mean import BUCKET_SIZE, MeanGradients, new_exchange
from scrimp.distributed._recipe import Recipe
from scrimp.pipeline._link import PipelineError, cause_of, failing_together
from scrimp.pipeline._runner import Batch, LossFunction, Runner
from scrimp.pipeline._stage import Stage
from scrimp.pipeline._timetable import Timetable

_EXACT = Exact()


class Chimera:
    """Li and Hoefler's schedule, which idles less than 1F1B, for twice the weights on each rank.

    Every rank must build it. After each `step` all copies of a stage have the gradient of the
    batch's mean loss, so equal optimizers keep them equal. Buffers, such as running statistics,
    see only their own pipeline's half of each batch.

    Args:
        stages: on rank r of D, stage r and then stage D-1-r. `Partition.build_mirrored` makes them.
        n_microbatches: in each batch. It and the number of ranks must be even.
        loss_fn: takes a micro-batch's output and target.
        codec: for the sum of the twins' gradients. `scrimp.distributed.compress` takes the same.

    Attributes:
        exchange: has `stats()`, and the `state_dict()` to save under a lossy `codec`.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        n_microbatches: int,
        loss_fn: LossFunction,
        *,
        codec: Codec | Recipe | LowRank = _EXACT,
    ) -> None:
        if not isinstance(stages, Sequence) or len(stages) != 2:
            raise TypeError("Chimera takes a list of this rank's two stages, one of each pipeline")
        whole_numbers(2, n_microbatches=n_microbatches)
        self._runners = [Runner(stage, loss_fn, 2 / n_microbatches) for stage in stages]
        self.stages, self._count = list(stages), n_microbatches
        down, up = stages
        comm, last = communicator_for(down.group, down.device), down.num_stages - 1
        with comm.agreeing(f"{n_microbatches} micro-batches"):
            self.timetable = Timetable.chimera(down.num_stages, n_microbatches)
            _check_stages(down, up)
            trained: list[Tensor] = [param for param in self.parameters() if param.requires_grad]
            for number, param in enumerate(trained):
                _checks.parameter(number, param, comm.device, comm.backends, is_trained=True)
        up.stage_index_to_group_rank = {index: last - index for index in range(last + 1)}
        for stage in stages:
            _private.prepare(stage, n_microbatches)
        with failing_together(down.group):
            comm.isolate(members=sorted((comm.rank, last - comm.rank)))
            params = list[Tensor](self.parameters())
            agree([comm], [f"codec {codec}", *_checks.describe_parameters(params)])
            make_equal(comm, params)
            exchange = new_exchange(comm, codec, BUCKET_SIZE, torch.float32)
            self.exchange = _Twins(trained, codec, exchange)

    def parameters(self) -> Iterator[nn.Parameter]:
        """Those of both stages, for the optimizer, in the same order on both twins."""
        stages = sorted(self.stages, key=lambda stage: stage.stage_index)
        return nn.ModuleList(stage.submod for stage in stages).parameters()

    def step(
        self, *args: Any, target: Any = None, losses: list[Tensor] | None = None, **kwargs: Any
    ) -> None:
        """Adds one batch's gradients to the parameters'.

        The first and the last rank both need the whole batch's inputs and `target`. On each of
        them, `losses` is filled with those of the half of the micro-batches that end there.
        """
        found: list[Tensor] = []
        failure = None
        try:
            with failing_together(self.stages[0].group):
                self._run(Batch(args, kwargs, target, self._count), found)
        except Exception as error:
            failure = error  # The twin may have finished, and be waiting for the sum.
        with failing_together(self.stages[0].group):
            self.exchange.average(failure)
        if losses is not None:
            losses[:] = found

    def _run(self, batch: Batch, losses: list[Tensor]) -> None:
        for runner in self._runners:
            runner.check(batch)
        for _, kind, microbatch in self.timetable.orders[self.stages[0].group_rank]:
            runner = self._runners[2 * microbatch // self._count]
            if kind == "F":
                runner.forward(microbatch, batch, microbatch, losses)
            else:
                runner.backward(microbatch)


class _Twins(MeanGradients):
    """Averages the gradients of two twins."""

    @torch.no_grad()
    def average(self, failure: Exception | None) -> None:
        """Raises on both twins if either has a `failure`."""
        exchange, staging = self._exchange, Staging()

        def flat(number: int) -> Tensor:
            param = self._params[number]
            if param.grad is None:
                param.grad = torch.zeros_like(param)
            return staging.addressable(ordered(param.grad, memory_order(param))).view(-1)

        def submit() -> list[str]:
            if failure is not None:
                raise PipelineError(cause_of(failure))
            flats.update({n: flat(n) for n, p in enumerate(self._params) if p.grad is not None})
            exchange.submit(flats)
            return []

        flats: dict[int, Tensor] = {}
        try:
            vote = exchange.vote(len(self._params), submit)
        except RuntimeError as error:
            if failure is not None:
                raise failure from failure.__cause__
            raise PipelineError(f"this rank's twin has failed or ended ({error})") from error
        flats |= {number: flat(number) for number in vote.used - flats.keys()}
        if vote.is_finite:
            with exchange.ending_on_error():
                exchange.average(vote.used, flats)
        else:
            for gradient in flats.values():
                gradient.fill_(math.nan)
        staging.write_back()


def _check_stages(down: Stage, up: Stage) -> None:
    wanted = [down.group_rank, down.num_stages - 1 - down.group_rank]
    if (got := [down.stage_index, up.stage_index]) != wanted or down.group is not up.group:
        raise ValueError(f"rank {wanted[0]} got the stages {got}; pass {wanted}, of one group")
    for stage, other in ((down, up), (up, down)):
        for param, holders in stage._ties.trained():
            if holders != sorted(wanted) or not any(param is p for p in other.submod.parameters()):
                raise ValueError(
                    f"a weight is tied between the stages {holders}, but Chimera ties only those "
                    f"of one rank, here {wanted}. Give both the same Parameter, or use Schedule1F1B"
                )
