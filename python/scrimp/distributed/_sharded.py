"""The optimizer that users hold."""

import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from scrimp import optim
from scrimp._hooks import release_gradients, wrappers_of
from scrimp._layout import Staging, memory_order, ordered
from scrimp.codecs import Codec
from scrimp.distributed import _checks, _saving, _whole
from scrimp.distributed._agreement import agree
from scrimp.distributed._exchange import Exchange
from scrimp.distributed._fused_stepper import FusedStepper
from scrimp.distributed._intake import Intake, Verdict
from scrimp.distributed._ledger import Ledger, Member, new_member
from scrimp.distributed._link import Link
from scrimp.distributed._overlap import Overlap, silence
from scrimp.distributed._recipe import DEFAULT, Recipe, as_recipe, route_for
from scrimp.distributed._stepper import Stepper, Turn
from scrimp.distributed._torch_stepper import TorchStepper
from scrimp.optim import _checkpoint
from scrimp.optim._checkpoint import StateDict
from scrimp.optim._rule import Group
from scrimp.optim._state import State

# The search for a DDP wrapper takes a tenth of a second.
_STEPS_BETWEEN_SEARCHES = 4096


class ShardedOptimizer(Optimizer):
    """Data-parallel training with compressed traffic, in place of DistributedDataParallel.

    Each rank owns a stripe of the optimizer. Gradients travel to their owner compressed, the owner
    steps, and the update travels to all ranks compressed. Every rank starts from the first rank's
    weights and holds the same bits after every step. Buffers stay each rank's own.

    Every rank must call the constructor, `add_param_group`, `step` and `full_state_dict`.

    Args:
        params: as for any optimizer, all on one device. A group may have its own "codec".
        optimizer_class: a class of `scrimp.optim`, or any elementwise `torch.optim.Optimizer`.
        codec: a codec for both directions, or a `Recipe`. The default sends about a bit each way.
        process_group: the ranks that train together; by default, all.
        overlap: sends gradients during the backward. That rules out editing `p.grad`; accumulate
            under `no_sync()`, and clip with `max_grad_norm`.
        free_gradients: with `overlap`, frees each gradient once it has been encoded.
        grad_scaler: with `overlap`, the GradScaler that scales the loss.
        warmup_steps: this many first steps travel uncompressed.
        error_feedback: carries what the codec loses into later steps.
        residual_dtype: float32, or bfloat16 for half the memory.
        bucket_size: about the most elements that travel in one collective.
        max_consecutive_skips: a step with an inf or NaN gradient on any rank is skipped on all.
            This many in a row raise FloatingPointError.
        defaults: `optimizer_class`'s arguments, and `max_grad_norm` with any class.
    """

    # A scaler that skipped step() on one rank alone would leave the others waiting.
    _step_supports_amp_scaling = True

    grad_norm: Tensor | None = None
    """The last step's norm of the mean gradient, before clipping. Needs `max_grad_norm`."""

    def __init__(
        self,
        params: ParamsT,
        optimizer_class: type[Optimizer],
        *,
        codec: Codec | Recipe = DEFAULT,
        process_group: dist.ProcessGroup | None = None,
        overlap: bool = False,
        free_gradients: bool = False,
        grad_scaler: Any = None,
        warmup_steps: int = 0,
        error_feedback: bool = True,
        residual_dtype: torch.dtype = torch.float32,
        bucket_size: int = 1 << 22,
        max_consecutive_skips: int = 50,
        **defaults: Any,
    ) -> None:
        link = self._link = Link(process_group)
        self._device = torch.device("cpu")
        self._is_constructed = self._has_warned = False
        self._calls = self._consecutive_skips = 0
        self._attached: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._overlap: Overlap | None = None
        error = None
        try:
            _checks.overlap_options(overlap, free_gradients, grad_scaler)
            _checks.whole_numbers(
                1, bucket_size=bucket_size, max_consecutive_skips=max_consecutive_skips
            )
            _checks.whole_numbers(0, warmup_steps=warmup_steps)
            carried = _checks.residual_dtype(residual_dtype, error_feedback)
            self._max_skips, self._stepper = (
                max_consecutive_skips,
                _new_stepper(optimizer_class, defaults),
            )
            self._options = (
                f"rule {self._stepper.rules.name}, {overlap=}, {warmup_steps=}, {bucket_size=}, "
                f"{max_consecutive_skips=} and residuals of {carried}"
            )
            super().__init__(params, self._stepper.defaults | {"codec": codec})
            ledger = Ledger(link.rank, link.world_size, bucket_size, carried)
            self._intake = Intake(Exchange(ledger, link, warmup_steps), self._device)
        except Exception as caught:
            error = caught
        self._agree_on_parameters(error)
        if overlap:
            link.use_own_group(self._device)
            self._overlap = Overlap(self._intake, grad_scaler, free_gradients)
        self._start_together(first_new=0)
        self._is_constructed = True

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group, and gives every rank the first rank's weights for it."""
        if not self._is_constructed:
            return self._add_locally(param_group)
        group_count, param_count, error = len(self.param_groups), len(self._params()), None
        try:
            self._add_locally(param_group)
        except Exception as caught:
            error = caught
        try:
            self._agree_on_parameters(error)
        except Exception:
            del self.param_groups[group_count:]
            raise
        return self._start_together(param_count)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Averages `p.grad` over the ranks and takes one step. `p.grad` itself stays as it is."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            verdict = self._vote()
            if verdict.is_finite:
                self._consecutive_skips = 0
                self._step_together(verdict)
            else:
                self._skip(verdict)
        return loss

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backwards inside this block only add to `p.grad`, as all do without `overlap`."""
        if self._overlap is None:
            yield
            return
        was_paused, self._overlap.is_paused = self._overlap.is_paused, True
        try:
            yield
        finally:
            self._overlap.is_paused = was_paused

    def attach(self, ddp_model: DistributedDataParallel) -> None:
        """Stops a DDP wrapper from reducing gradients, so that none travels twice.

        The wrapper still broadcasts its buffers, and its `no_sync()` does what ours does.
        """
        if ddp_model not in self._attached:
            _checks.attachable(ddp_model, self._params())
            silence(ddp_model, self._overlap)
            self._attached.add(ddp_model)

    def stats(self) -> dict[str, float]:
        """This rank's counts, which docs/distributed.md explains. It never communicates."""
        return self._exchange.stats()

    def state_dict(self) -> StateDict:
        """This rank's part, with its residuals. It never communicates: save one file a rank."""
        parts, record = _saving.save(self._exchange, self._stepper, self._stepper.rules.name)

        def describe(_: Optimizer, saved: StateDict) -> StateDict:
            groups = [{k: v for k, v in g.items() if k != "codec"} for g in saved["param_groups"]]
            # Distributed checkpoint keeps only the state and the groups.
            groups[0]["exchange"] = record
            name = _saving.part_name(self._link.rank, self._link.world_size)
            return {"state": parts, "param_groups": groups, "part": {name: True}}

        with self.register_state_dict_post_hook(describe, prepend=True):
            return super().state_dict()

    def full_state_dict(self) -> StateDict:
        """All ranks' state, on every rank's CPU: for any world size, or for a plain optimizer."""
        return _whole.assemble({self._link.rank: self.state_dict()}, self._link.total)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Loads this rank's own part, a full state dict, or a plain optimizer's.

        Anything that does not fit raises ValueError and changes nothing. It never communicates.
        """

        def restore(saved: StateDict) -> dict[Tensor, State]:
            stepper, record = self._stepper, _whole.record_text(saved)
            states = {
                n: state for n, _, _, state in _checkpoint.saved_states(self.param_groups, saved)
            }
            live, stepper.groups = (
                self.param_groups,
                _checkpoint.merged_groups(self.param_groups, saved, stepper.rules),
            )
            new = self._member_maker()
            try:
                if record is None:
                    exchange = _whole.restore(
                        self._exchange, stepper, states, saved.get("pending", {}), new
                    )
                else:
                    exchange = _saving.restore(
                        self._exchange, stepper, stepper.rules.name, states, record, new
                    )
            finally:
                stepper.groups = live
            self._intake.exchange, self._consecutive_skips = exchange, 0
            return {member.param: member.state for member in exchange.ledger.members.values()}

        _checkpoint.load(self, state_dict, self._stepper.rules, restore)
        self.param_groups[0].pop("exchange", None)
        self._update_members([])

    def __getstate__(self) -> NoReturn:
        raise TypeError("a ShardedOptimizer holds a process group; save its state_dict() instead")

    @property
    def _exchange(self) -> Exchange:
        return self._intake.exchange

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _group_numbers(self) -> list[int]:
        return [number for number, group in enumerate(self.param_groups) for _ in group["params"]]

    def _member_maker(self) -> Callable[[int], Member]:
        params, groups = self._params(), self._group_numbers()

        def make(number: int) -> Member:
            recipe = as_recipe(self.param_groups[groups[number]]["codec"])
            return new_member(
                number, params[number], route_for(params[number], recipe), groups[number]
            )

        return make

    def _add_locally(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._stepper.rules.check(self.defaults | param_group)
            _checks.sharded_group(self.defaults | param_group)
        first = len(self._params())
        super().add_param_group(param_group)
        param_group["format_version"] = _checkpoint.FORMAT_VERSION
        if len(set(param_group["params"])) != len(param_group["params"]):
            raise ValueError("a group lists a parameter twice; list tied parameters once")
        for number, param in enumerate(param_group["params"], first):
            if number == 0:
                self._device = param.device
            _checks.parameter(
                number, param, self._device, self._link, is_trained=param.requires_grad
            )

    def _settings(self) -> list[str]:
        """What the ranks must have in common at every step."""
        return [
            self._options,
            *(
                _checks.describe_group(number, group)
                for number, group in enumerate(self.param_groups)
            ),
        ]

    def _agree_on_parameters(self, error: Exception | None) -> None:
        facts = [] if error else [*_checks.describe_parameters(self._params()), *self._settings()]
        agree(self._link, self._device, facts, error)

    @torch.no_grad()
    def _start_together(self, first_new: int) -> None:
        params = self._params()
        release_gradients(params[first_new:])
        for param in params[first_new:]:
            staging = Staging()
            self._link.broadcast(staging.writable(ordered(param, memory_order(param))))
            staging.write_back()
            torch.autograd.graph.increment_version(param)
        self._update_members([n for n in range(first_new, len(params)) if params[n].requires_grad])

    def _update_members(self, new_numbers: Sequence[int]) -> None:
        """Places new members, and follows the groups' options. Frozen parameters never travel."""
        ledger, self._stepper.groups = self._exchange.ledger, self.param_groups
        if new_numbers:
            ledger.place_new(list(map(self._member_maker(), new_numbers)))
        recipes = [as_recipe(group["codec"]) for group in self.param_groups]
        for member in ledger.members.values():
            member.route = route_for(member.param, recipes[member.group])
            ledger.complete(member)
            self._stepper.complete(member)
            self.state[member.param] = member.state
        self._exchange.prepare_buckets()
        if self._overlap is not None:
            self._overlap.watch_members()

    def _vote(self) -> Verdict:
        """Takes the gradients that the backward has not. Without overlap, none is encoded yet."""
        params, members = self._params(), self._exchange.ledger.members
        loss_scale, facts, error = getattr(self, "grad_scale", None), [], None
        found_inf = getattr(self, "found_inf", None)
        if self._overlap is not None:
            self._intake.agree_on_layout()
        try:
            if self._overlap is not None:
                self._overlap.finish(is_scaled=found_inf is not None)
            if self._calls % _STEPS_BETWEEN_SEARCHES == 0:
                _checks.no_reducing_wrapper(wrappers_of(set(map(id, params))), self._attached)
            self._calls += 1
            for group in self.param_groups:
                _checks.sharded_group(group)
            facts, flats = self._settings(), {}
            for number, param in enumerate(params):
                if param.grad is not None and number not in self._intake.present:
                    _checks.gradient(number, param, members.get(number), self._device, self._link)
                    order = members[number].order if number in members else memory_order(param)
                    flats[number] = ordered(param.grad, order).contiguous().view(-1)
            scale = 1.0 if loss_scale is None else 1 / float(loss_scale)
            self._intake.take_flat(flats, dict(enumerate(self._group_numbers())), scale)
        except Exception as caught:
            error = caught
        self._intake.take_missing(members)
        if self._overlap is not None:
            # Other ranks may have sent these already, and all must vote after the same collectives.
            self._exchange.send_offered()
        return self._intake.vote(len(params), facts, error, found_inf=bool(found_inf))

    def _step_together(self, verdict: Verdict) -> None:
        exchange, members = self._exchange, self._exchange.ledger.members
        self._update_members(sorted(verdict.used - members.keys()))
        self._intake.take_missing(members)
        exchange.send_offered(verdict.used)
        staging, weights = Staging(), {}
        used = [members[number] for number in sorted(verdict.used)]
        for member in used:
            member.state["step"] += 1
            weights[member.number] = staging.writable(ordered(member.param, member.order)).view(-1)
        turn = Turn(used, weights, self._clips(verdict), exchange.steps + 1, exchange.owner_seed)
        with self._stepper.taking(turn, exchange.received(verdict.used)):
            exchange.finish(self._stepper, verdict.used)
        staging.write_back()
        exchange.prepare_buckets()

    def _clips(self, verdict: Verdict) -> list[float]:
        limits = [group["max_grad_norm"] for group in self.param_groups]
        exchange, self.grad_norm = self._exchange, None
        counted = {n for n in verdict.used if limits[exchange.ledger.members[n].group] is not None}
        if not counted:
            return [1.0] * len(limits)
        squares = sum(value for group, value in verdict.group_squares.items() if limits[group])
        norm = exchange.mean_gradient_norm(counted, squares, self._device)
        self.grad_norm = torch.tensor(norm, dtype=torch.float32)
        clips = [1.0 if limit is None else min(1.0, limit / (norm + 1e-6)) for limit in limits]
        exchange.follow_clips(clips)
        return clips

    def _skip(self, verdict: Verdict) -> None:
        self._consecutive_skips += 1
        where = "another rank" if verdict.is_own_finite else f"rank {self._link.rank}"
        cause = f"a gradient on {where} is inf or NaN, or too large to square"
        if self._consecutive_skips >= self._max_skips:
            raise FloatingPointError(
                f"skipped {self._consecutive_skips} steps in a row: {cause}. Lower the learning "
                "rate or check the data; max_consecutive_skips sets this limit"
            )
        if not self._has_warned:
            self._has_warned = True
            message = f"every rank skipped a step: {cause}. stats() counts further skips"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


_FUSED = (optim.SGD, optim.Adagrad, optim.RMSprop, optim.Adam, optim.AdamW)


def _new_stepper(optimizer_class: type[Any], arguments: dict[str, Any]) -> Stepper:
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, Optimizer)):
        raise TypeError(
            f"optimizer_class is {optimizer_class!r}; pass a class, such as scrimp.optim.AdamW"
        )
    for known in _FUSED:
        if optimizer_class is known:
            return FusedStepper(known([{"params": []}], **arguments))
    return TorchStepper(optimizer_class, arguments)
