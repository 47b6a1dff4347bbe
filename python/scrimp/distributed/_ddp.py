"""Compresses the traffic of a DistributedDataParallel wrapper, for any optimizer."""

import itertools
import math
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.nn.parallel import DistributedDataParallel

from scrimp import _torch_private
from scrimp._numbers import whole_numbers
from scrimp.codecs import Codec
from scrimp.distributed import _checks, _registry
from scrimp.distributed._comm.communicator import Communicator
from scrimp.distributed._comm.mesh import communicator_for
from scrimp.distributed._exchange.base import Exchange
from scrimp.distributed._low_rank import LowRank
from scrimp.distributed._mean import BUCKET_SIZE, MeanGradients, new_exchange
from scrimp.distributed._recipe import DEFAULT, Recipe
from scrimp.optim import _shards


def compress(
    ddp_model: DistributedDataParallel,
    codec: Codec | Recipe | LowRank = DEFAULT,
    *,
    grad_scaler: Any = None,
    warmup_steps: int = 0,
    error_feedback: bool = True,
    residual_dtype: torch.dtype = torch.float32,
    bucket_size: int = BUCKET_SIZE,
) -> "GradientExchange":
    """Makes a DDP wrapper average its gradients through a codec, for any optimizer.

    Every rank must call it. After each backward all ranks hold the same estimate of the mean
    gradient. It works with `no_sync`, `static_graph`, `find_unused_parameters`,
    `gradient_as_bucket_view`, channels-last, and a Join that divides by the initial world size.

    - The mean is encoded a second time, so it has more noise than under `ShardedOptimizer`.
      `clip_grad_norm_` therefore sees too large a norm, and needs a higher limit.
    - If any rank's gradient is not finite, every rank gets NaN gradients for a scaler to skip, and
      the residuals are zeroed. An fp16 estimate that noise carries past 65,504 becomes that value.
    - With `find_unused_parameters` or `static_graph`, a gradient of all zeros counts as unused, and
      its residual waits.

    Args:
        ddp_model: the `DistributedDataParallel` wrapper, with no communication hook yet.
        codec: a codec for both directions, a `Recipe`, or `LowRank`. The last runs after the final
            bucket, in two all-reduces, with a temporary as large as the model.
        grad_scaler: the `GradScaler`, whose loss scale the residuals then follow exactly. If it is
            left out, they count for half in the step after the scale doubles.
        warmup_steps: this many first steps travel uncompressed.
        error_feedback: whether to keep what the codec loses in residuals, and send it later.
        residual_dtype: `torch.float32`, or `torch.bfloat16` for half the residuals' memory.
        bucket_size: about the most elements that travel in one collective.

    Returns:
        The exchange, which holds the residuals. Save its `state_dict()` with the optimizer's.
    """
    _checks.wrapper(ddp_model)
    comm = communicator_for(ddp_model.process_group, _reduced_parameters(ddp_model)[0].device)
    with comm.agreeing() as facts:
        whole_numbers(1, bucket_size=bucket_size)
        whole_numbers(0, warmup_steps=warmup_steps)
        carried = _checks.residual_dtype(residual_dtype, error_feedback)
        facts.append(f"codec {codec}, {warmup_steps=}, {bucket_size=} and residuals of {carried}")
        exchange = new_exchange(comm, codec, bucket_size, carried, warmup_steps, sends_early=True)
        result = GradientExchange(ddp_model, codec, exchange, grad_scaler)
    ddp_model.register_comm_hook(result, _hook)
    _registry.note(ddp_model, result)
    return result


def _hook(state: "GradientExchange", bucket: GradBucket) -> torch.futures.Future[Tensor]:
    return state._take(bucket)


class GradientExchange(MeanGradients):
    """What `compress` returns. It holds the residuals, so save it with the optimizer."""

    # Its buckets are its own, so DDP can regroup its buckets as it likes. Every collective starts
    # inside the hook, in one order, and none from a callback: that is what keeps it from hanging.

    def __init__(
        self,
        ddp_model: DistributedDataParallel,
        codec: Codec | Recipe | LowRank,
        exchange: Exchange,
        scaler: Any,
    ) -> None:
        params = _reduced_parameters(ddp_model)
        _check_model(ddp_model, params, exchange.comm)
        super().__init__(params, codec, exchange)
        self._ddp, self._scaler = weakref.proxy(ddp_model), scaler
        self._numbers = {id(param): number for number, param in enumerate(params)}
        self._flats: dict[int, Tensor] = {}
        self._futures: list[tuple[torch.futures.Future[Tensor], Tensor]] = []
        self._scale = 1.0

    @torch.no_grad()
    def _take(self, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        exchange, buffer = self._exchange, bucket.buffer()
        if not self._futures:
            self._scale = 1.0 if self._scaler is None else 1 / self._scaler.get_scale()
        # The buffer holds each gradient in its parameter's memory order, and so do we.
        views = zip(bucket.parameters(), bucket.gradients(), strict=True)
        flats = {self._numbers[id(p)]: view.as_strided((view.numel(),), (1,)) for p, view in views}
        used = flats
        if self._ddp.find_unused_parameters or self._ddp.static_graph:
            # DDP drops the result for a parameter that no rank used, and a residual with it.
            is_used = torch.stack([flat.any() for flat in flats.values()]).tolist()
            used = dict(itertools.compress(flats.items(), is_used))
        exchange.submit(used, self._scale)
        exchange.omit(flats)
        exchange.send_ready()
        self._flats |= flats
        future: torch.futures.Future[Tensor] = torch.futures.Future(
            devices=[buffer.device] if buffer.is_cuda else None
        )
        self._futures.append((future, buffer))
        # In a static graph's first step, no bucket calls itself the last.
        if bucket.is_last() or len(self._flats) == len(self._params):
            try:
                self._finish()
            finally:
                futures, self._futures, self._flats = self._futures, [], {}
            for waiting, result in futures:
                waiting.set_result(result)
        return future

    def _finish(self) -> None:
        vote = self._exchange.vote(len(self._params), self._check_join)
        if vote.is_finite:
            with self._exchange.ending_on_error():
                return self._exchange.average(vote.used, self._flats)
        for _, buffer in self._futures:
            buffer.fill_(math.nan)
        if self._scaler is None:
            # A scaler that we were not told of is about to change its scale.
            self._exchange.drop_residuals()
        return None

    def _check_join(self) -> list[str]:
        if not _torch_private.divides_by_initial_world_size(self._ddp):
            raise ValueError(
                "compress() averages over all ranks; leave divide_by_initial_world_size=True"
            )
        return []


def _reduced_parameters(ddp_model: DistributedDataParallel) -> list[Tensor]:
    named = ddp_model.module.named_parameters()
    return [
        p for name, p in named if p.requires_grad and name not in ddp_model.parameters_to_ignore
    ]


def _check_model(
    ddp_model: DistributedDataParallel, params: list[Tensor], comm: Communicator
) -> None:
    if getattr(ddp_model, "skip_all_reduce_unused_params", False):
        raise ValueError("compress() needs every bucket; drop skip_all_reduce_unused_params=True")
    for name, module in ddp_model.module.named_modules():
        if (
            isinstance(module, nn.Embedding | nn.EmbeddingBag)
            and module.sparse
            and module.weight.requires_grad
        ):
            raise TypeError(f"module '{name}' has sparse gradients; build it with sparse=False")
    if any(param.is_complex() for param in params):
        raise TypeError("compress() takes no complex parameters; use ShardedOptimizer")
    for number, param in enumerate(params):
        if _shards.is_dtensor(param):
            raise TypeError(f"parameter {number} is a DTensor; use ShardedOptimizer for those")
        _checks.parameter(number, param, comm.device, comm.backends, is_trained=True)
