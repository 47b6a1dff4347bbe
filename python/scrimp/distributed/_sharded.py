"""The optimizer that users hold."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from scrimp import optim
from scrimp._hooks import release_gradients, wrappers_of
from scrimp._layout import Staging, memory_order, ordered
from scrimp._swap.snapshot import with_plain_tensors
from scrimp.codecs import Codec
from scrimp.distributed import _checks, _facts, _loading, _saving, _whole
from scrimp.distributed._engine import Engine
from scrimp.distributed._exchange import Exchange
from scrimp.distributed._flight import Flight
from scrimp.distributed._fused_stepper import FusedStepper
from scrimp.distributed._intake import Intake
from scrimp.distributed._ledger import Ledger, local_part
from scrimp.distributed._overlap import Overlap, silence
from scrimp.distributed._recipe import DEFAULT, Recipe
from scrimp.distributed._roster import Roster, listed
from scrimp.distributed._stepper import Stepper
from scrimp.distributed._team import form_team
from scrimp.distributed._torch_stepper import TorchStepper
from scrimp.optim import _checkpoint
from scrimp.optim._checkpoint import StateDict
from scrimp.optim._rule import Group
from scrimp.optim._state import State, checked_place

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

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
        mesh: in its place, all ranks of a model that is divided by tensor parallelism, a pipeline
            or FSDP. Skipping, clipping and errors then cover the whole model.
        data_dim: the name of the mesh's dimension that gradients are averaged over.
        overlap: sends gradients during the backward. That rules out editing `p.grad`; accumulate
            under `no_sync()`, and clip with `max_grad_norm`.
        double_buffer: exchanges one batch while the next is computed, and applies its update in
            the next `step()`. Call `flush()` at the end.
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
    _form_team = staticmethod(form_team)

    def __init__(
        self,
        params: ParamsT,
        optimizer_class: type[Optimizer],
        *,
        codec: Codec | Recipe = DEFAULT,
        process_group: dist.ProcessGroup | None = None,
        mesh: "DeviceMesh | None" = None,
        data_dim: str | None = None,
        overlap: bool = False,
        double_buffer: bool = False,
        free_gradients: bool = False,
        grad_scaler: Any = None,
        warmup_steps: int = 0,
        error_feedback: bool = True,
        residual_dtype: torch.dtype = torch.float32,
        bucket_size: int = 1 << 22,
        max_consecutive_skips: int = 50,
        **defaults: Any,
    ) -> None:
        params, tensors = listed(params)
        team = self._team = self._form_team(process_group, mesh, data_dim, tensors)
        link = self._link = team.link
        self._device, self._is_constructed, self._calls = torch.device("cpu"), False, 0
        self._attached: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._mode, error = f"{overlap=} and {double_buffer=}", None
        try:
            _checks.overlap_options(overlap, double_buffer, free_gradients, grad_scaler)
            _checks.whole_numbers(
                1, bucket_size=bucket_size, max_consecutive_skips=max_consecutive_skips
            )
            _checks.whole_numbers(0, warmup_steps=warmup_steps)
            carried = _checks.residual_dtype(residual_dtype, error_feedback)
            self._stepper = _new_stepper(optimizer_class, defaults)
            options = (
                f"rule {self._stepper.rules.name}, {overlap=}, {warmup_steps=}, {bucket_size=}, "
                f"{max_consecutive_skips=} and residuals of {carried}"
            )
            super().__init__(params, self._stepper.defaults | {"codec": codec})
            ledger = Ledger(link.rank, link.world_size, bucket_size, carried, team.place)
            intake = Intake(Exchange(ledger, link, warmup_steps), team, self._device)
            self._engine = Engine(intake, self._stepper, options, max_consecutive_skips)
        except Exception as caught:
            error = caught
        self._agree_on_parameters(error)
        if overlap:
            _checks.one_backward_a_step(team)
            link.use_own_group(self._device)
            self._engine.overlap = Overlap(intake, grad_scaler, free_gradients)
        if double_buffer:
            for each in team.links:
                each.use_own_group(self._device)
            self._engine.flight = Flight(team.links, self._device)
        self._start_together(first_new=0)
        self._is_constructed = True

    @property
    def grad_norm(self) -> Tensor | None:
        """The mean gradient's norm before clipping, in the last update. Needs `max_grad_norm`."""
        return self._engine.grad_norm

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group, and gives every rank the first rank's weights for it."""
        if not self._is_constructed:
            return self._add_locally(param_group)
        self.flush()
        group_count, param_count, error = len(self.param_groups), len(self._roster().params), None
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
        roster, error = self._roster(), None
        if self._calls % _STEPS_BETWEEN_SEARCHES == 0:
            wrappers = wrappers_of(set(map(id, roster.params)))
            error = _checks.reducing_wrapper(wrappers, self._attached)
        self._calls += error is None
        loss_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        scale = 1.0 if loss_scale is None else 1 / float(loss_scale)
        with torch.no_grad():
            self._engine.step(roster, error, scale, None if found_inf is None else bool(found_inf))
        self._show_state()
        return loss

    @torch.no_grad()
    def flush(self) -> None:
        """Applies the update that `double_buffer` has in flight, if there is one.

        It waits for traffic that `step()` began, and needs no call on any other rank.
        """
        self._engine.flush(self._roster())

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backwards inside this block only add to `p.grad`, as all do without `overlap`."""
        overlap = self._engine.overlap
        if overlap is None:
            yield
            return
        was_paused, overlap.is_paused = overlap.is_paused, True
        try:
            yield
        finally:
            overlap.is_paused = was_paused

    def attach(self, ddp_model: DistributedDataParallel) -> None:
        """Stops a DDP wrapper from reducing gradients, so that none travels twice.

        The wrapper still broadcasts its buffers, and its `no_sync()` does what ours does.
        """
        if ddp_model not in self._attached:
            _checks.attachable(ddp_model, self._roster().params)
            silence(ddp_model, self._engine.overlap)
            self._attached.add(ddp_model)

    def stats(self) -> dict[str, float]:
        """This rank's counts, which docs/distributed.md explains. It never communicates."""
        return self._exchange.stats()

    def state_dict(self) -> StateDict:
        """This rank's part, with its residuals. It never communicates: save one file a rank."""
        due, name = self._engine.updates_due(), _saving.own_name(self._exchange.ledger)
        parts, record = _saving.save(self._exchange, self._stepper, self._stepper.rules.name)
        for number, update in due.items():
            parts[number][name] |= update

        def describe(_: Optimizer, saved: StateDict) -> StateDict:
            groups = [{k: v for k, v in g.items() if k != "codec"} for g in saved["param_groups"]]
            # Distributed checkpoint keeps only the state and the groups, and one value for a key.
            groups[0]["exchange"] = {self._team.place: record} if self._team.axes else record
            return {
                "state": with_plain_tensors(parts),
                "param_groups": groups,
                "part": {name: True},
            }

        with self.register_state_dict_post_hook(describe, prepend=True):
            return super().state_dict()

    def full_state_dict(self) -> StateDict:
        """All ranks' state, on every rank's CPU: for any world size, or for a plain optimizer."""
        part = {self._link.rank: self.state_dict()}
        whole = _whole.assemble(part, lambda own: self._link.total(own.to(self._device)))
        return _whole.join_shards(whole, self._exchange.ledger.members)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Loads this rank's own part, a full state dict, or a plain optimizer's.

        Anything that does not fit raises ValueError and changes nothing. It never communicates.
        """

        def restore(saved: StateDict) -> dict[Tensor, State]:
            exchange = _loading.load(self._exchange, self._stepper, self._roster(), saved)
            self._engine.restart_from(exchange)
            return {member.param: member.state for member in exchange.ledger.members.values()}

        self._engine.wait()
        _checkpoint.load(self, state_dict, self._stepper.rules, restore)
        self.param_groups[0].pop("exchange", None)
        self._engine.update_members(self._roster())

    def __getstate__(self) -> NoReturn:
        raise TypeError("a ShardedOptimizer holds a process group; save its state_dict() instead")

    @property
    def _exchange(self) -> Exchange:
        return self._engine.exchange

    def _roster(self) -> Roster:
        return Roster(self.param_groups)

    def _show_state(self) -> None:
        for member in self._exchange.ledger.members.values():
            self.state[member.param] = member.state

    def _add_locally(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._stepper.rules.check(self.defaults | param_group)
            _checks.sharded_group(self.defaults | param_group)
            _checks.no_extras_beyond(self.defaults, param_group)
            if "offload" in self.defaults:
                param_group["offload"] = checked_place(self.defaults | param_group)
        first = len(self._roster().params)
        super().add_param_group(param_group)
        param_group["format_version"] = _checkpoint.FORMAT_VERSION
        if len(set(param_group["params"])) != len(param_group["params"]):
            raise ValueError("a group lists a parameter twice; list tied parameters once")
        for number, param in enumerate(param_group["params"], first):
            if number == 0:
                self._device = param.device
            self._team.check(number, param)
            _checks.parameter(
                number, param, self._device, self._link, is_trained=param.requires_grad
            )

    def _agree_on_parameters(self, error: Exception | None) -> None:
        facts = []
        if error is None:
            roster = self._roster()
            facts = [f"the part of the model at {self._team.place or 'no mesh'}"]
            facts += [*_facts.describe_parameters(roster.params), self._engine.options]
            facts += roster.settings()
        self._team.agree(self._device, facts, error, common_facts=[self._mode])
        self._team.find_tensor_axes(self._device, roster.params)

    @torch.no_grad()
    def _start_together(self, first_new: int) -> None:
        roster = self._roster()
        params = roster.params
        self._engine.intake.copies = {n for n, p in enumerate(params) if self._team.is_copy(p)}
        release_gradients(params[first_new:])
        for param in map(local_part, params[first_new:]):
            staging = Staging()
            self._link.broadcast(staging.addressable(ordered(param, memory_order(param))))
            staging.write_back()
            torch.autograd.graph.increment_version(param)
        trained = [n for n in range(first_new, len(params)) if params[n].requires_grad]
        self._engine.update_members(roster, trained)
        self._show_state()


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
