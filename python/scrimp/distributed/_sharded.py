"""The optimizer that users hold: checks, agreement among the ranks, and checkpoints."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from scrimp import _ops, optim
from scrimp._layout import Order, Staging, memory_order, ordered, require_supported
from scrimp.codecs import Codec, OneBit
from scrimp.codecs._codec import require_codec
from scrimp.distributed._agreement import agree
from scrimp.distributed._bucket import Member
from scrimp.distributed._exchange import Exchange
from scrimp.distributed._link import Link
from scrimp.distributed._rank_state import Share
from scrimp.optim import _checkpoint, _shards
from scrimp.optim._checkpoint import StateDict
from scrimp.optim._rule import Group
from scrimp.optim._state import State, local_size

_OPTIMIZERS = (optim.SGD, optim.Adagrad, optim.RMSprop, optim.Adam, optim.AdamW)


class ShardedOptimizer(Optimizer):
    """Data-parallel training with compressed traffic, in place of DistributedDataParallel.

    Each rank owns a stripe of the optimizer. Gradients travel to their owner compressed, the owner
    steps, and the update travels to all ranks compressed. Every rank starts from the first rank's
    weights and holds the same bits after every step. Buffers stay each rank's own.

    The constructor, `add_param_group` and `step` are collectives: every rank must call them.

    Args:
        params: as for any optimizer, all on one device. Do not wrap the model in DDP.
        optimizer_class: a class of `scrimp.optim`.
        codec: compresses both directions.
        process_group: the ranks that train together; by default, all.
        error_feedback: carries what the codec loses into the next step. Training needs it.
        bucket_size: the most elements that travel in one collective.
        max_consecutive_skips: a step with an inf or NaN gradient on any rank is skipped on all.
            This many in a row raise FloatingPointError.
        defaults: `optimizer_class`'s arguments.
    """

    # A scaler that skipped step() on one rank alone would leave the others waiting.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: ParamsT,
        optimizer_class: type[Optimizer],
        *,
        codec: Codec = OneBit(),  # noqa: B008 (codecs are immutable)
        process_group: dist.ProcessGroup | None = None,
        error_feedback: bool = True,
        bucket_size: int = 1 << 22,
        max_consecutive_skips: int = 50,
        **defaults: Any,
    ) -> None:
        self._link = Link(process_group)
        self._device = torch.device("cpu")
        self._orders: list[Order] = []
        self._is_constructed = self._has_warned = False
        self._steps = self._skips = self._consecutive_skips = 0
        error = None
        try:
            require_codec(codec)
            _require_positive(bucket_size=bucket_size, max_consecutive_skips=max_consecutive_skips)
            prototype = _prototype(optimizer_class, defaults)
            self.codec, self._rule = codec, prototype.rule
            self._has_residuals = bool(error_feedback) and not codec.lossless
            self._max_skips = max_consecutive_skips
            self._exchange = Exchange(codec, self._link, bucket_size)
            super().__init__(params, prototype.defaults)
        except Exception as caught:
            error = caught
        self._start_together(error, first_new=0)
        self._is_constructed = True

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group, and gives every rank the first rank's weights for it."""
        if not self._is_constructed:
            return self._add_locally(param_group)
        group_count, param_count, error = len(self.param_groups), len(self._orders), None
        try:
            self._add_locally(param_group)
        except Exception as caught:
            error = caught
        try:
            return self._start_together(error, param_count)
        except Exception:
            del self.param_groups[group_count:], self._orders[param_count:]
            raise

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Averages `p.grad` over the ranks and takes one step. `p.grad` itself stays as it is."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._step_together()
        return loss

    def stats(self) -> dict[str, float]:
        """This rank's counts. Steps and skips run on from a checkpoint; the rest start afresh.

        `compression_ratio` is the uncompressed bytes over the packets' bytes. `seconds_waited` is
        the host's, so it leaves out what NCCL makes a stream wait.
        """
        arrays = [v for s in self.state.values() for v in s.values() if isinstance(v, Tensor)]
        exchange = self._exchange
        return {
            "steps": self._steps,
            "skipped_steps": self._skips,
            "bytes_sent": self._link.bytes_sent,
            "compression_ratio": exchange.plain_bytes / max(exchange.packet_bytes, 1),
            "seconds_waited": self._link.seconds_waited,
            "state_bytes": sum(array.nbytes for array in arrays),
            "buffer_bytes": sum(bucket.buffer_bytes for bucket in exchange.buckets),
        }

    def state_dict(self) -> StateDict:
        """This rank's part, with its residuals. It never communicates: save one file a rank."""
        progress = {
            "bucket_size": self._exchange.bucket_size,
            "placements": [list(numbers) for numbers in self._exchange.placements],
            "steps": self._steps,
            "skipped_steps": self._skips,
        }
        return super().state_dict() | {"exchange": self._identity() | progress}

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Loads the part that this rank saved. Any other raises ValueError and changes nothing."""

        def restore(saved: StateDict) -> dict[Tensor, State]:
            record, params = self._checked_record(saved), self._params()
            exchange = Exchange(self.codec, self._link, record["bucket_size"])
            for numbers in record["placements"]:
                exchange.place(numbers, params)
            states = {}
            for number, param, group, state in _checkpoint.saved_states(self.param_groups, saved):
                name = f"the checkpoint's state for parameter {number}"
                share = self._share(param, exchange.owned.get(number, -1))
                states[param] = share.restored(state, self._rule, group, name)
            self._exchange, self._consecutive_skips = exchange, 0
            self._steps, self._skips = record["steps"], record["skipped_steps"]
            return states

        _checkpoint.load(self, state_dict, self._rule, restore)

    def __getstate__(self) -> NoReturn:
        raise TypeError("a ShardedOptimizer holds a process group; save its state_dict() instead")

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _share(self, param: Tensor, owned: int) -> Share:
        return Share(local_size(param), owned, self._has_residuals, self._device)

    def _identity(self) -> dict[str, Any]:
        """What a checkpoint has to match."""
        return {
            "world_size": self._link.world_size,
            "rank": self._link.rank,
            "codec": repr(self.codec),
            "error_feedback": self._has_residuals,
            "shapes": [tuple(param.shape) for param in self._params()],
            "orders": list(self._orders),
        }

    def _checked_record(self, saved: StateDict) -> dict[str, Any]:
        if "exchange" not in saved:
            raise ValueError("the checkpoint is a plain optimizer's, not a ShardedOptimizer's")
        record: dict[str, Any] = saved["exchange"]
        missing = self.state_dict()["exchange"].keys() - record.keys()
        if missing:
            raise ValueError(f"the checkpoint lacks {sorted(missing)}, so it is damaged")
        for key, own in self._identity().items():
            theirs = record[key]
            if theirs != own:
                if isinstance(own, list):
                    pairs = zip(theirs, own, strict=False)
                    theirs, own = next(((a, b) for a, b in pairs if a != b), (theirs, own))
                raise ValueError(
                    f"the checkpoint has {key} {theirs}, but this optimizer has {own}. Each rank "
                    "must load its own part, with the model and settings that saved it"
                )
        _require_positive(bucket_size=record["bucket_size"])
        return record

    def _add_locally(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._rule.check(self.defaults | param_group)
            _refuse_local_options(self.defaults | param_group)
        super().add_param_group(param_group)
        param_group["format_version"] = _checkpoint.FORMAT_VERSION
        if len(set(param_group["params"])) != len(param_group["params"]):
            raise ValueError("a group lists a parameter twice; list tied parameters once")
        for param in param_group["params"]:
            number = len(self._orders)
            if number == 0:
                self._device = param.device
            self._check_param(number, param, is_trained=param.requires_grad)
            self._orders.append(memory_order(param))

    def _check_param(self, number: int, param: Tensor, *, is_trained: bool) -> None:
        if _shards.is_dtensor(param):
            raise TypeError(f"parameter {number} is a DTensor; use scrimp.optim for those")
        if is_trained:
            require_supported(param, f"parameter {number}", allow_complex=True)
        if param.device != self._device:
            raise ValueError(
                f"parameter {number} is on {param.device}, but the optimizer was built on "
                f"{self._device}; move the whole model to one device before building it"
            )
        if param.device.type not in self._link.backends:
            raise ValueError(
                f"parameter {number} is on {param.device}, but the process group has backends "
                f"{self._link.backends}; move the model, or use gloo"
            )

    def _settings(self) -> list[str]:
        """What the ranks must have in common at every step."""
        exchange, facts = self._exchange, []
        for number, group in enumerate(self.param_groups):
            hyper = [float(value) for value in self._rule.call(group).hyper]
            facts.append(
                f"a group {number} of {len(group['params'])} parameters with lr {hyper[0]}, other "
                f"hyperparameters {hyper[1:]}, stochastic_rounding={group['stochastic_rounding']}"
            )
        return [
            f"rule {self._rule.name} with {self.codec}, error_feedback={self._has_residuals}, "
            f"bucket_size={exchange.bucket_size} and max_consecutive_skips={self._max_skips}",
            f"taken {self._steps} steps",
            f"parameters placed as {exchange.placements}",
            *facts,
        ]

    @torch.no_grad()
    def _start_together(self, error: Exception | None, first_new: int) -> None:
        """Checks that all ranks have the same new parameters, and copies the first rank's."""
        params = [] if error else list(zip(self._params(), self._orders, strict=True))
        facts = [
            f"a parameter {number} of shape {tuple(param.shape)}, {param.dtype} and "
            f"{f'dimension order {order}' if order else 'the usual layout'}"
            for number, (param, order) in enumerate(params)
        ]
        facts = [] if error else [f"{len(params)} parameters", *facts, *self._settings()]
        agree(self._link, self._device, facts, error)
        for param, order in params[first_new:]:
            staging = Staging()
            self._link.broadcast(staging.writable(ordered(param, order)))
            staging.write_back()
            torch.autograd.graph.increment_version(param)

    def _local_gradient(self, number: int, param: Tensor) -> Tensor | None:
        if param.grad is None:
            return None
        self._check_param(number, param, is_trained=True)
        if param.grad.layout != torch.strided:
            raise TypeError(
                f"parameter {number} has a sparse gradient; build its module with sparse=False"
            )
        return ordered(param.grad, self._orders[number]).contiguous().view(-1)

    def _step_together(self) -> None:
        params = self._params()
        gradients: list[Tensor | None] = [None] * len(params)
        facts, error, is_finite, scale = [], None, True, 1.0
        try:
            for group in self.param_groups:
                _refuse_local_options(group)
            facts = self._settings()
            gradients = [self._local_gradient(number, p) for number, p in enumerate(params)]
            if getattr(self, "grad_scale", None) is not None:
                scale = 1 / float(self.grad_scale)  # type: ignore[attr-defined]
            # Encoding overwrites the residuals, so the verdict has to come before it.
            squares = _ops.sum_squares([g for g in gradients if g is not None], self._device)
            is_finite = math.isfinite(squares.item()) and not getattr(self, "found_inf", False)
        except Exception as caught:
            error = caught
        flags = bytes([not is_finite, *(gradient is not None for gradient in gradients)])
        any_bad, *is_used = agree(self._link, self._device, facts, error, flags)
        if any_bad:
            return self._skip(is_own_fault=not is_finite)

        self._exchange.place((number for number, used in enumerate(is_used) if used), params)
        groups = [group for group in self.param_groups for _ in group["params"]]
        staging, members = Staging(), {}
        for number, (param, group) in enumerate(zip(params, groups, strict=True)):
            if is_used[number]:
                state = self.state[param]
                self._share(param, self._exchange.owned[number]).complete(state, self._rule, group)
                state["step"] += 1
                weights = staging.writable(ordered(param, self._orders[number])).view(-1)
                members[number] = Member(weights, gradients[number], group, state)
        self._steps += 1
        self._consecutive_skips = 0
        self._exchange.run(members, self._rule, self._steps, scale)
        return staging.write_back()

    def _skip(self, *, is_own_fault: bool) -> None:
        self._skips += 1
        self._consecutive_skips += 1
        where = f"rank {self._link.rank}" if is_own_fault else "another rank"
        cause = f"a gradient on {where} is inf or NaN, or too large to square"
        if self._consecutive_skips >= self._max_skips:
            raise FloatingPointError(
                f"skipped {self._consecutive_skips} steps in a row: {cause}. Lower the learning "
                "rate or check the data; max_consecutive_skips sets this limit"
            )
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"every rank skipped a step: {cause}. stats() counts further skips",
                RuntimeWarning,
                stacklevel=2,
            )


def _prototype(optimizer_class: type[Optimizer], defaults: dict[str, Any]) -> optim.FusedOptimizer:
    """An instance without parameters, to check the arguments and fill in the missing ones."""
    for known in _OPTIMIZERS:
        if optimizer_class is known:
            return known([{"params": []}], **defaults)
    names = ", ".join(f"scrimp.optim.{known.__name__}" for known in _OPTIMIZERS)
    raise TypeError(f"optimizer_class is {optimizer_class!r}; pass one of the classes {names}")


def _require_positive(**values: int) -> None:
    for name, value in values.items():
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} is {value!r}, but must be a whole number from 1 up")


def _refuse_local_options(group: Group) -> None:
    for key in ("max_grad_norm", "step_in_backward", "capturable"):
        if group.get(key):
            raise ValueError(f"ShardedOptimizer does not take {key}={group[key]}; leave it out")
