"""Compresses the traffic of a DistributedDataParallel wrapper, for any optimizer."""

import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.nn.parallel import DistributedDataParallel

from scrimp import _torch_private
from scrimp.codecs import Codec, Exact, OneBit
from scrimp.distributed import _checks, _loading, _registry, _saving, _whole
from scrimp.distributed._agreement import agree
from scrimp.distributed._bucket import Run
from scrimp.distributed._exchange import Exchange, write_values
from scrimp.distributed._intake import Intake
from scrimp.distributed._ledger import Ledger, Member, new_member
from scrimp.distributed._link import Link
from scrimp.distributed._low_rank import Factors, LowRank
from scrimp.distributed._recipe import (
    DEFAULT,
    UNCOMPRESSED,
    Recipe,
    Route,
    as_recipe,
    route_for,
)
from scrimp.distributed._team import Team
from scrimp.optim import _shards
from scrimp.optim._checkpoint import StateDict, by_number


def compress(
    ddp_model: DistributedDataParallel,
    codec: Codec | Recipe | LowRank = DEFAULT,
    *,
    grad_scaler: Any = None,
    warmup_steps: int = 0,
    error_feedback: bool = True,
    residual_dtype: torch.dtype = torch.float32,
    bucket_size: int = 1 << 22,
) -> "GradientExchange":
    """Makes `ddp_model` average its gradients through `codec`. Every rank must call it.

    After each backward all ranks hold the same estimate of the mean gradient, or NaN if any rank's
    gradient was not finite. With `grad_scaler`, the residuals follow its loss scale exactly. The
    other arguments are `ShardedOptimizer`'s. Save the result's `state_dict()` with the optimizer's.
    """
    _checks.wrapper(ddp_model)
    link, error, facts = Link(ddp_model.process_group), None, []
    try:
        _checks.whole_numbers(1, bucket_size=bucket_size)
        _checks.whole_numbers(0, warmup_steps=warmup_steps)
        carried = _checks.residual_dtype(residual_dtype, error_feedback)
        ledger = Ledger(link.rank, link.world_size, bucket_size, carried)
        result = GradientExchange(
            ddp_model, codec, Exchange(ledger, link, warmup_steps), grad_scaler
        )
        facts = [f"codec {codec}, {warmup_steps=}, {bucket_size=} and residuals of {carried}"]
    except Exception as caught:
        error = caught
    agree(link, next(ddp_model.parameters()).device, facts, error)
    ddp_model.register_comm_hook(result, _hook)
    _registry.note(ddp_model, result)
    return result


def _hook(state: "GradientExchange", bucket: GradBucket) -> torch.futures.Future[Tensor]:
    return state._take(bucket)


@dataclass
class _Averager:
    """An owner that only passes the mean on. It ends up in `flats`, at the loss's scale."""

    flats: Mapping[int, Tensor]
    scale: float
    seed: int

    def write_updates(self, gradients: Run, updates: Run) -> None:
        write_values(gradients.decoded(), updates, self.seed)

    def apply(self, updates: Run) -> None:
        outputs = [self.flats[piece.param][piece.span] for piece in updates.pieces]
        if self.scale == 1:
            return updates.decode_into(outputs)
        # In fp32: unscaled, an fp16 gradient may be too small for its dtype.
        for output, mean in zip(outputs, updates.decoded(), strict=True):
            torch.div(mean, self.scale, out=output)
        return None


class GradientExchange:
    """What `compress` returns.

    Its buckets are its own, so DDP can regroup its buckets as it likes. Every collective starts
    inside the hook, in one order, and none from a callback: that is what keeps it from hanging.
    """

    def __init__(
        self,
        ddp_model: DistributedDataParallel,
        codec: Codec | Recipe | LowRank,
        exchange: Exchange,
        scaler: Any,
    ) -> None:
        self._ddp, self._codec, self._scaler = weakref.proxy(ddp_model), codec, scaler
        self._params = _reduced_parameters(ddp_model)
        self._numbers = {id(param): number for number, param in enumerate(self._params)}
        device = self._params[0].device
        for number, param in enumerate(self._params):
            if _shards.is_dtensor(param):
                raise TypeError(f"parameter {number} is a DTensor; use ShardedOptimizer for those")
            _checks.parameter(number, param, device, exchange.link, is_trained=True)
        self._intake = Intake(exchange, Team(exchange.link), device)
        self._extras = Factors(codec.rank) if isinstance(codec, LowRank) else _saving.Extras()
        self._kind = repr(codec) if isinstance(codec, LowRank) else "mean"
        exchange.ledger.place_new([self._new_member(number) for number in range(len(self._params))])
        for member in exchange.ledger.members.values():
            exchange.ledger.complete(member)
            self._extras.complete(member)
        self._flats: dict[int, Tensor] = {}
        self._futures: list[tuple[torch.futures.Future[Tensor], Tensor]] = []
        self._scale = 1.0

    def stats(self) -> dict[str, float]:
        """This rank's counts, as `ShardedOptimizer.stats` gives them."""
        return self._exchange.stats()

    def state_dict(self) -> StateDict:
        """This rank's part: its residuals. It never communicates."""
        parts, record = _saving.save(self._exchange, self._extras, self._kind)
        name = _saving.part_name(self._exchange.link.rank, self._exchange.link.world_size)
        return {"state": parts, "exchange": record, "part": {name: True}}

    def full_state_dict(self) -> StateDict:
        """All ranks' state, for any world size. Every rank must call it."""
        link = self._exchange.link
        return _whole.assemble({link.rank: self.state_dict()}, link.total)

    @torch.no_grad()
    def load_state_dict(self, state_dict: StateDict) -> None:
        """Loads this rank's own part or a full state dict, or else raises and changes nothing."""
        if "param_groups" in state_dict or not {"exchange", "pending"} & state_dict.keys():
            raise ValueError(
                f"this is not what compress() saves: its keys begin {list(state_dict)[:4]}"
            )
        states, count = by_number(state_dict["state"]), len(self._params)
        if sorted(states) != list(range(count)):
            raise ValueError(f"the checkpoint has {len(states)} parameters, and the model {count}")
        if "pending" in state_dict:
            new = _loading.restore(
                self._exchange, self._extras, states, state_dict["pending"], self._new_member
            )
        else:
            record = state_dict["exchange"]
            new = _saving.restore(
                self._exchange, self._extras, self._kind, states, record, self._new_member
            )
        self._intake.exchange = new

    @property
    def _exchange(self) -> Exchange:
        return self._intake.exchange

    def _new_member(self, number: int) -> Member:
        param = self._params[number]
        if not isinstance(self._codec, LowRank):
            return new_member(number, param, route_for(param, as_recipe(self._codec)))
        # No bucket is ever sent. The route says only whether there is a residual to keep.
        member = new_member(number, param, UNCOMPRESSED)
        if Factors(self._codec.rank).matrix_shape(param, member.order):
            member.route = Route(OneBit(), Exact())
        return member

    @torch.no_grad()
    def _take(self, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        exchange, buffer = self._exchange, bucket.buffer()
        is_striped = not isinstance(self._extras, Factors)
        if not self._futures:
            self._scale = 1.0 if self._scaler is None else 1 / self._scaler.get_scale()
            if is_striped:
                self._intake.agree_on_layout()
                exchange.prepare_buckets()
        # The buffer holds each gradient in its parameter's memory order, and so do we.
        views = zip(bucket.parameters(), bucket.gradients(), strict=True)
        flats = {self._numbers[id(p)]: view.as_strided((view.numel(),), (1,)) for p, view in views}
        self._flats |= flats
        if self._ddp.find_unused_parameters or self._ddp.static_graph:
            # DDP drops the result for a parameter that no rank used, and a residual with it.
            is_used = torch.stack([flat.any() for flat in flats.values()]).tolist()
            self._intake.take_missing(flats)
            flats = {
                n: flat for (n, flat), used in zip(flats.items(), is_used, strict=True) if used
            }
        self._intake.take_flat(flats, dict.fromkeys(flats, 0), self._scale)
        if is_striped:
            exchange.send_offered()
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
        exchange, error = self._exchange, None
        if not _torch_private.divides_by_initial_world_size(self._ddp):
            error = ValueError(
                "compress() averages over all ranks; leave divide_by_initial_world_size=True"
            )
        verdict = self._intake.vote(len(self._params), [], error)
        if not verdict.is_finite:
            for _, buffer in self._futures:
                buffer.fill_(math.nan)
            if self._scaler is None:
                # A scaler that we were not told of is about to change its scale.
                exchange.drop_residuals()
            return
        if isinstance(self._extras, Factors):
            used = {number: self._flats[number] for number in sorted(verdict.used)}
            with torch.autocast(self._intake.device.type, enabled=False):
                self._extras.average(exchange, used, self._scale)
        owner = _Averager(self._flats, self._scale, exchange.owner_seed)
        exchange.send_updates(owner, verdict.used)
        exchange.count_step()
        exchange.apply_updates(owner, verdict.used)


def _reduced_parameters(ddp_model: DistributedDataParallel) -> list[Tensor]:
    if getattr(ddp_model, "skip_all_reduce_unused_params", False):
        raise ValueError("compress() needs every bucket; drop skip_all_reduce_unused_params=True")
    for name, module in ddp_model.module.named_modules():
        if (
            isinstance(module, nn.Embedding | nn.EmbeddingBag)
            and module.sparse
            and module.weight.requires_grad
        ):
            raise TypeError(f"module '{name}' has sparse gradients; build it with sparse=False")
    named = ddp_model.module.named_parameters()
    params: list[Tensor] = [
        p for n, p in named if p.requires_grad and n not in ddp_model.parameters_to_ignore
    ]
    if any(param.is_complex() for param in params):
        raise TypeError("compress() takes no complex parameters; use ShardedOptimizer")
    return params
