"""The optimizer that users hold, and the order of its step.

      every rank             a stripe's owner                 every rank
    p.grad + residual  ->  mean of the packets, the  ->  weights * kept_share + update
        (`send`)           rule, + owner_residual               (`apply`)
                                (`reduce`)

`ShardedOptimizer.step` is that sequence. The exchange owns the packets and residuals, the owner the
rule, and the timing decides only when each stage runs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from scrimp._numbers import whole_numbers
from scrimp._pages import trim_heap
from scrimp._swap.port import Place
from scrimp._swap.snapshot import Keeper, with_plain_tensors
from scrimp._wrappers import live_modules
from scrimp.codecs import Codec
from scrimp.distributed import _checks
from scrimp.distributed._checkpoint import full_state, rank_state
from scrimp.distributed._checkpoint.spec import rates_of, refusing_damage
from scrimp.distributed._comm.communicator import agreeing
from scrimp.distributed._comm.mesh import form_mesh
from scrimp.distributed._exchange.base import Vote
from scrimp.distributed._exchange.striped import StripedExchange
from scrimp.distributed._exchange.table import ShardTable
from scrimp.distributed._mean import BUCKET_SIZE
from scrimp.distributed._recipe import DEFAULT, Recipe
from scrimp.distributed._sharded import update
from scrimp.distributed._sharded.choice import new_owner
from scrimp.distributed._sharded.clipping import Clip
from scrimp.distributed._sharded.drift import DriftWatch
from scrimp.distributed._sharded.edits import Edits
from scrimp.distributed._sharded.groups import ParamGroups, check_group, in_memory_order, listed
from scrimp.distributed._sharded.owners import StepContext, refuse_extras_beyond
from scrimp.distributed._sharded.skips import Skips
from scrimp.distributed._sharded.timing import Blocking, DoubleBuffer, Overlap, check_timing
from scrimp.distributed._sharded.wrappers import Wrappers
from scrimp.optim import _checkpoint
from scrimp.optim._checkpoint import StateDict
from scrimp.optim._rule import Group
from scrimp.optim._state import State, checked_place

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class ShardedOptimizer(Optimizer):
    """Data-parallel training with compressed traffic, in place of DistributedDataParallel.

    Each of the K ranks owns a stripe of the parameters, and keeps the optimizer's state for that
    stripe alone. Gradients travel to their owner compressed, the owner steps, and the update
    travels to all ranks compressed. What a codec loses is kept in a residual and sent later. A rank
    sends 2(K - 1)/K times the compressed model in a step. In fp32 it keeps 4 + (4 + s)/K bytes a
    parameter, where s is the optimizer's own state.

    Every rank must call the constructor, `add_param_group`, `step` and `full_state_dict`. All start
    from the first rank's weights, and hold the same bits after every step. Ranks whose models,
    options, learning rates or checkpoints differ all raise, naming both values.

    **Parameters.**

    - Frozen ones are copied from the first rank once. One that is unfrozen joins with its first
      gradient.
    - An unused one counts as zeros on the ranks that did not use it. One that no rank used is not
      stepped.
    - Buffers stay each rank's own, and so do parameters that are not in the optimizer. If some of
      the latter come to differ between ranks, every rank warns once. That is checked in steps 1, 2,
      4, 8 and so on, and then every 1,024.
    - Sparse gradients, float64, `capturable`, `differentiable` and `step_in_backward` are refused.

    **Schedulers** work. If `lr` falls by more than half within a few steps, the owners' residuals
    shrink with it, so that the weights stop moving at the old rate. At `lr = 0` nothing moves, and
    the residuals wait.

    **Muon** needs whole matrices, so each has one owner, chosen to level the ranks' work. AdamW's
    groups stay striped, and the traffic is no more than under AdamW.

    - To win back some of the loss that compression costs Muon, give its groups `"codec":
      Recipe(Balanced(2), Balanced(1))`.
    - A bucket holds a matrix for every rank, so it may exceed `bucket_size`. A stack of experts has
      one owner, so with fewer stacks than ranks the work and the traffic are uneven.
    - On a mesh, a matrix that tensor parallelism or FSDP cuts is refused. Pipeline stages,
      replicated matrices, experts that are cut along their stack, and any DTensor in AdamW's groups
      work.
    - A group cannot change its `"use_muon"`.

    **On a mesh**, each rank exchanges its own part of the model along `data_dim`.

    - Along a dimension that DTensors lie on, a plain parameter is a copy on each rank, so build
      them from one seed. The norm counts it once.
    - Any other dimension is taken for a pipeline's, whose ranks hold different layers. A weight
      that two stages share is two parameters.
    - The constructor refuses a DTensor that spans `data_dim` or lies on another mesh, and replicas
      whose shards differ.
    - `process_group=mesh["data"].get_group()` does as well for DTensors, which know their mesh. It
      leaves a pipeline's stages to skip and clip each by itself.

    Args:
        params: parameters or groups, as for any optimizer, all on one device. List tied parameters
            once. A group may have its own `"codec"`.
        optimizer_class: a class of `scrimp.optim`, or any `torch.optim.Optimizer` that treats each
            element by itself. The latter runs unfused, on temporary fp32 copies of the stripes.
        codec: a codec for both directions, or a `Recipe`. The default sends about one bit an
            element each way. With `Exact()` the result matches DDP's.
        process_group: the ranks that train together; by default, all. gloo takes CPU or CUDA
            tensors, so its ranks may share a GPU.
        mesh: in place of `process_group`, the `DeviceMesh` of a model that is divided by tensor
            parallelism, a pipeline or FSDP2. Skipping, clipping and errors cover all its ranks.
        data_dim: the name of the mesh's dimension that gradients are averaged over.
        overlap: sends gradients during the backward, on a process group of its own. A second
            backward outside `no_sync()` raises, and so does an edit of `p.grad`, unless there is a
            `grad_scaler`, which hides edits. It is refused for a pipeline, whose schedule scales
            gradients after the backward. When the ranks agree on column scales, the backward waits
            up to a second for the others, and then goes on and holds its gradients.
        double_buffer: exchanges one batch while the next is computed, on a process group of its
            own, with a second stream under NCCL or a second thread under gloo. The update comes
            exactly one `step()` late, with the learning rate of the step that sent it, even if the
            batch in between is skipped. Call `flush()` at the end. torch's classes, and weight
            decay that is not decoupled, need a copy of the weights. It excludes `overlap`.
        free_gradients: with `overlap` and no scaler, frees each gradient once it has been encoded.
        grad_scaler: the `GradScaler` that scales the loss. Only `overlap` needs it.
        warmup_steps: this many first steps travel uncompressed.
        error_feedback: whether to keep residuals. Without them, what the codec loses is lost.
        residual_dtype: `torch.float32`, or `torch.bfloat16` for half the residuals' memory.
        bucket_size: about the most elements that travel in one collective.
        max_consecutive_skips: this many skipped steps in a row raise `FloatingPointError`.
        **defaults: `optimizer_class`'s arguments, such as `lr`, `state_bits` or `offload`. Any
            class also takes `max_grad_norm`, which clips by the norm of the ranks' mean gradient.
    """

    # A scaler that skipped step() on one rank alone would leave the others waiting.
    _step_supports_amp_scaling = True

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
        bucket_size: int = BUCKET_SIZE,
        max_consecutive_skips: int = 50,
        **defaults: Any,
    ) -> None:
        params, tensors = listed(params)
        self._mesh = ranks = form_mesh(process_group, mesh, data_dim, tensors)
        comm, modules, self._is_constructed = ranks.comm, live_modules(), False
        self._wrappers, self._drift = Wrappers(modules), DriftWatch(comm, modules, tensors)
        self._edits, self._timing = Edits(ranks), Blocking()
        with agreeing(ranks.comms, [], [f"{overlap=} and {double_buffer=}"]) as facts:
            check_timing(overlap, double_buffer, free_gradients, grad_scaler)
            whole_numbers(1, bucket_size=bucket_size, max_consecutive_skips=max_consecutive_skips)
            whole_numbers(0, warmup_steps=warmup_steps)
            carried = _checks.residual_dtype(residual_dtype, error_feedback)
            self._owner = owner = new_owner(optimizer_class, defaults)
            self._options = (
                f"rule {owner.rules.name}, {overlap=}, {warmup_steps=}, {bucket_size=}, "
                f"{max_consecutive_skips=} and residuals of {carried}"
            )
            super().__init__(params, owner.defaults | {"codec": codec})
            facts += self._facts()
        table = ShardTable(
            comm.rank, comm.size, comm.device, bucket_size, carried, owner, ranks.place
        )
        self._exchange = StripedExchange(ranks, table, warmup_steps, overlap, returns_mean=False)
        ranks.find_tensor_axes(tensors)
        if overlap:
            self._timing = Overlap(self._exchange, self._submit_early, grad_scaler, free_gradients)
        if double_buffer:
            self._timing = DoubleBuffer(ranks)
        self._skips = Skips(max_consecutive_skips, comm.rank)
        self._due: update.Update | None = None
        self._is_just_loaded = False
        self._due_clip: Clip | None = None
        self._last_clip: Clip | None = None
        trim_heap()  # Loading or moving the model has often left gaps that the state cannot use.
        self._admit()
        self._is_constructed = True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Averages `p.grad` over the ranks and takes one step. `p.grad` itself stays as it is.

        If any rank's gradient holds an inf or NaN, or is too large to square in fp32, all ranks
        skip the step, and no weight or state changes. The first skip warns. Under `overlap` a skip
        also zeroes the residuals, since encoding cannot be undone.

        On a GPU the host waits for the device once a step. A learning rate that is a tensor on the
        GPU adds a wait, and so does `grad_scaler`.

        Args:
            closure: runs the forward and backward first. Its result is returned.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self.flush()
            exchange, groups = self._exchange, ParamGroups(self.param_groups)
            # 1. The ranks vote that their gradients are finite and their settings equal.
            clipping = f"{'a' if groups.clips else 'no'} max_grad_norm"
            submit, found_inf = partial(self._submit, groups), getattr(self, "found_inf", None)
            vote = exchange.vote(len(groups.params), submit, [clipping], found_inf)
            if not vote.is_finite:
                self._skips.add(vote)
                return loss
            self._skips.in_a_row = 0
            self._drift.check()
            with exchange.ending_on_error():
                # 2. Each rank encodes its gradients, and sends each stripe to its owner.
                self._follow_groups(groups, vote.used)
                exchange.send(vote.used)
                # 3. The owner averages them, steps, and sends the update to all.
                self._due = self._start_owners(groups, vote)
            # 4. Every rank applies the same decoded bits.
            if not self._timing.is_late:
                self._apply()
        return loss

    @torch.no_grad()
    def flush(self) -> None:
        """Applies the update that `double_buffer` has in flight, if there is one.

        Call it before you export or replace the weights, and before you save for a plain optimizer,
        which would ignore that update. One rank may call it alone.
        """
        self._apply()
        exchange, is_just_loaded, self._is_just_loaded = self._exchange, self._is_just_loaded, False
        if is_just_loaded:
            update.apply_loaded(exchange.table, self.param_groups, exchange.counts.steps)

    @property
    def grad_norm(self) -> Tensor | None:
        """The mean gradient's norm before clipping, in the update that was last applied.

        It is None without `max_grad_norm`. The noise of decoding is taken out of it, which leaves
        no bias under `Balanced`, `Rotated` and `QSGD`. Under `OneBit` and `TopK` it reads low. When
        the clipping factor falls by more than half in a step, the residuals shrink with it, so that
        a spike does not return through them.
        """
        return None if self._last_clip is None else self._last_clip.read_norm().float()

    @property
    def state(self) -> defaultdict[Tensor, State]:
        """Each parameter's state under torch's keys, as flat arrays of this rank's stripes.

        Under Muon, a matrix's momentum is whole on its owner and empty elsewhere. Under
        `double_buffer`, reading this waits for the owner's step, so do not keep its dicts from step
        to step.

        An edit that is made on every rank takes effect in the next step:

        - Clearing the state, or deleting a parameter's, starts it afresh with its residuals.
        - An array or the step count may be changed or replaced. A new array may also have the
          parameter's shape. One that fits neither way raises on every rank.
        - In `param_groups`, a new parameter may take the place of one with the same shape and
          dtype, or be appended to the last group. All take the first rank's weights for it.
        - Moving, resizing or casting a parameter raises, since the stripes are fixed.
        """
        self._wait()
        states: defaultdict[Tensor, State] = vars(self)["state"]
        return states

    @state.setter
    def state(self, states: defaultdict[Tensor, State]) -> None:
        self._wait()
        vars(self)["state"] = states

    def add_param_group(self, param_group: Group) -> None:
        """Flushes, adds `param_group`, and gives every rank the first rank's weights for it.

        Under `overlap`, a call between the backward and `step()` does not communicate. That
        `step()` then copies the first rank's weights.
        """
        if not self._is_constructed:
            return self._add_locally(param_group)
        self.flush()
        group_count = len(self.param_groups)
        try:
            # Ranks may have sent unequal numbers of buckets, so a collective now would not pair up.
            if not self._exchange.is_idle:
                return self._add_locally(param_group)
            with agreeing(self._mesh.comms, []) as facts:
                self._edits.adopt(self._exchange.table, ParamGroups(self.param_groups), self.state)
                self._add_locally(param_group)
                facts += self._facts()
        except Exception:
            del self.param_groups[group_count:]
            raise
        self._mesh.find_tensor_axes(self._params)
        return self._admit()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """A context in which a backward only adds to `p.grad`, and sends nothing.

        Under `overlap`, run all but the last backward of a step in it. Otherwise it is not needed.
        """
        with self._timing.paused():
            yield

    def attach(self, ddp_model: DistributedDataParallel) -> None:
        """Stops a DDP wrapper from reducing gradients, for a trainer that insists on having one.

        The wrapper still broadcasts its buffers, and its `no_sync()` acts as this optimizer's. If a
        wrapper that is not attached holds these parameters, the next `step()` raises.

        Args:
            ddp_model: the wrapper, which must have neither `static_graph=True` nor a communication
                hook. All the parameters that it trains must be this optimizer's.
        """
        self._wrappers.attach(ddp_model, self._params, self._timing.follow_wrapper)

    def stats(self) -> dict[str, float]:
        """This rank's counts. It never communicates, so a double buffer's last bytes may be late.

        - `steps`, `skipped_steps`: the steps taken and skipped. They run on from a checkpoint.
        - `bytes_sent`: the bytes that this rank has sent, without the transport's headers.
        - `compression_ratio`: the uncompressed bytes over the packets' bytes.
        - `seconds_waited`: the host's time in collectives, without what NCCL makes a stream wait.
        - `relative_error`: the norm of this rank's residual over that of its last gradient. It is
          NaN for a lossy codec without `error_feedback`.
        - `state_bytes`, `buffer_bytes`: the memory of the state and residuals, and of the packets.
        """
        return StripedExchange.stats([self._exchange])

    def state_dict(self) -> StateDict:
        """This rank's part of the state, with its residuals. Save one file a rank.

        It never communicates. It loads only into the same rank, at the same world size and place in
        a mesh, which then goes on to the same bits.

        The arrays are the live ones, and no copies. Under `double_buffer` it also holds the update
        in flight, at 4 bytes a parameter, so save the weights with no `flush()` in between.

        `torch.distributed.checkpoint` takes this form or the full one, directly or through
        `get_state_dict`. Give each stage of a pipeline its own key there.
        """
        table, place, states = self._exchange.table, self._mesh.place, self.state
        self._exchange.require_idle("saving")
        with torch.no_grad():
            self._edits.adopt(table, ParamGroups(self.param_groups), states)
        parts, record = rank_state.save(table, self._exchange.counts, self.param_groups)
        name = rank_state.own_name(table)
        if self._timing.is_late:
            for number, due in update.to_save(table, self._due, self._exchange.results()).items():
                parts[number][name] |= due

        def describe(_: Optimizer, saved: StateDict) -> StateDict:
            groups = [{k: v for k, v in g.items() if k != "codec"} for g in saved["param_groups"]]
            # Distributed checkpoint keeps only the state and the groups, and one value for a key.
            groups[0]["exchange"] = {place: record} if place else record
            return {
                "state": with_plain_tensors(parts),
                "param_groups": groups,
                "part": {name: True},
            }

        with self.register_state_dict_post_hook(describe, prepend=True):
            return super().state_dict()

    def full_state_dict(self, directory: Place | None = None) -> StateDict:
        """All ranks' state, on every rank's CPU, for any world size or for a plain optimizer.

        Every rank must call it. It joins the shards of DTensors, so it loads on any mesh. In a
        pipeline it is one stage's. Under AdamW it is about four times the fp32 weights.

        Args:
            directory: if given, the arrays are mapped from a file there, and take memory only while
                in use. Write them with `scrimp.memory.save`, and read them with `torch.load(path,
                mmap=True)`. Saving and loading then need less memory than a step does.
        """
        comm, params = self._mesh.comm, self._params
        # A step's collectives must all come first, or the ranks could order ours differently.
        self._wait()
        self._exchange.require_idle("saving")
        with comm.agreeing():
            keep, part = Keeper(directory), {comm.rank: self.state_dict()}
        return full_state.merge(part, lambda t: comm.all_reduce(t.to(comm.device)), params, keep)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Restores a saved state. It never communicates.

        At a new world size every rank takes on the mean of the old residuals, so that no correction
        is lost, and the ranks measure the column scales afresh. An update in flight loads with or
        without `double_buffer`. Under `overlap`, all ranks must load before the same step.

        The old state is freed before the new is made. If that is interrupted, steps and saves raise
        until a load has finished.

        What was saved under the first release's default codec loads under today's. To go on to the
        same bits, pass `codec=Recipe(Rotated(1), Rotated(1), vectors=Rotated(4))`.

        Args:
            state_dict: this rank's own `state_dict()`, a full state dict, or a plain optimizer's.

        Raises:
            ValueError: the state is damaged or does not fit. Nothing has changed.
        """

        @refusing_damage()
        def restore(saved: StateDict) -> dict[Tensor, State]:
            live = self.param_groups
            new_entry = partial(ParamGroups(live).new_entry, self._owner)
            states = {n: state for n, _, _, state in _checkpoint.saved_states(live, saved)}
            groups = _checkpoint.merged_groups(live, saved, self._owner.rules)
            self._exchange.require_idle("loading")
            table, counts = rank_state.load(
                self._exchange.table, saved, states, groups, new_entry, self._forget_state
            )
            self._exchange.restart(table, counts)
            self._skips.in_a_row, self._due, self._is_just_loaded = 0, None, True
            saved_groups.extend(saved["param_groups"])
            return {entry.param: self._owner.shown(entry) for entry in table.params.values()}

        saved_groups: list[Group] = []
        self._wait()
        _checkpoint.load(self, state_dict, self._owner.rules, restore)
        self.param_groups[0].pop("exchange", None)
        for group, saved_group in zip(self.param_groups, saved_groups, strict=True):
            for key in self._owner.group_keys - saved_group.keys():
                group.pop(key, None)
        self._follow_options(ParamGroups(self.param_groups))

    def __getstate__(self) -> NoReturn:
        raise TypeError("a ShardedOptimizer holds a process group; save its state_dict() instead")

    @property
    def _params(self) -> list[Tensor]:
        return ParamGroups(self.param_groups).params

    def _submit(self, groups: ParamGroups) -> list[str]:
        """Submits the gradients that the backward has not, and returns the step's facts."""
        exchange, taken = self._exchange, self._timing.taken()
        # Before any check can raise, since finishing a DTensor's partial sum is a collective.
        local = groups.local_gradients(self._mesh, taken)
        loss_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        is_unscaled = loss_scale is None and found_inf is not None
        try:
            scale = self._timing.end_backward(loss_scale, has_scaler=found_inf is not None)
        finally:
            # A wrapper that reduces also edits gradients, and is then the better explanation.
            self._wrappers.require_attached(groups.params)
        self._edits.adopt(exchange.table, groups, self.state)
        for group, gradients in groups.checked(local, exchange.table, self._mesh):
            copies = {n: gradients.pop(n) for n in self._edits.copies & gradients.keys()}
            exchange.submit(copies, scale, None)
            exchange.submit(gradients, scale, group)
        if taken and is_unscaled:
            exchange.resubmit(partial(groups.gradient, exchange.table))
        if self._edits.unshared:
            return [f"the new parameters {sorted(self._edits.unshared)}", *self._facts()]
        return [self._options, *groups.settings()]

    def _submit_early(self, number: int, param: Tensor, gradient: Tensor, scale: float) -> bool:
        exchange = self._exchange
        try:
            if exchange.is_idle:
                self._edits.adopt(exchange.table, ParamGroups(self.param_groups), self.state)
        except (TypeError, ValueError):
            return False  # step() will raise this again, and there on every rank.
        # It may have been replaced, or a checkpoint from when it was frozen may have been loaded.
        entry = exchange.table.params.get(number)
        if entry is None or entry.param is not param:
            return False
        label = None if number in self._edits.copies else entry.group
        exchange.submit({number: in_memory_order(number, param, gradient, entry)}, scale, label)
        exchange.send_ready()
        return True

    def _forget_state(self) -> None:
        self.state = defaultdict(dict)
        self._edits.note(self.state)

    def _follow_groups(self, groups: ParamGroups, trained: Iterable[int]) -> None:
        """The part of following the user's edits that all ranks have to do together."""
        if self._edits.share_weights():
            self._drift.cover(groups.params)
        self._follow_options(groups, sorted(set(trained).difference(self._exchange.table.params)))

    def _follow_options(self, groups: ParamGroups, joining: Sequence[int] = ()) -> None:
        table = self._exchange.table
        if self._edits.follow_options(table, groups, self.state, joining):
            self._timing.watch(filter(self._edits.has_shared, table.params.values()))

    def _start_owners(self, groups: ParamGroups, vote: Vote) -> update.Update:
        exchange, owner, states = self._exchange, self._owner, self.state
        entries = exchange.table.count_step(vote.used)
        context = owner.context(groups.groups, entries, exchange.owner_seed, self._timing.is_late)
        exchange.follow_rates(rates_of(groups.groups))
        kept_shares = list(map(owner.kept_share, context.groups))

        def reduce() -> None:
            exchange.reduce(owner.reducer(context, self._clips(context, vote), exchange.received()))
            self._edits.note(states)
            if self._timing.is_late:
                exchange.wait()

        self._timing.start(reduce)
        return update.Update(entries, context.groups, kept_shares, exchange.counts.steps)

    def _clips(self, context: StepContext, vote: Vote) -> Sequence[float | Tensor]:
        """What each group's gradients are multiplied by, for the norm of the whole model's mean."""
        limits, self._due_clip = [group["max_grad_norm"] for group in context.groups], None
        counted = {e.number for e in context.entries if limits[e.group]} if any(limits) else set()
        if not counted and not (any(limits) and self._mesh.axes):
            return [1.0] * len(limits)
        squares = sum(v for group, v in vote.squares.items() if group is not None and limits[group])
        share = self._exchange.share_of_norm(counted - self._edits.copies, squares)
        clip = self._due_clip = Clip(self._mesh.all_reduce(share), limits)
        self._exchange.follow_clips(clip.read_factors, at_once=not clip.is_on_gpu)
        return clip.factors()

    def _wait(self) -> None:
        """Waits for the owner's stage, and keeps what its rule wrote into the groups."""
        if self._is_constructed:
            self._timing.wait()
            changes = self._owner.take_group_changes()
            for group, changed in zip(self.param_groups, changes, strict=False):
                group.update(changed)

    def _apply(self) -> None:
        self._wait()
        due, self._due = self._due, None
        if due is not None:
            self._exchange.apply(due.apply)
            self._last_clip = self._due_clip

    def _add_locally(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._owner.rules.admit(param_group, self.defaults)
            check_group(self.defaults | param_group)
            refuse_extras_beyond(self.defaults, param_group)
            if "offload" in self.defaults:
                param_group["offload"] = checked_place(self.defaults | param_group)
        first, comm = len(self._params), self._mesh.comm
        super().add_param_group(param_group)
        param_group.update(self._owner.group_extras() | param_group)
        param_group["format_version"] = _checkpoint.FORMAT_VERSION
        if len(set(param_group["params"])) != len(param_group["params"]):
            raise ValueError("a group lists a parameter twice; list tied parameters once")
        for number, param in enumerate(param_group["params"], first):
            self._mesh.check(number, param)
            _checks.parameter(number, param, comm.device, comm.backends, param.requires_grad)
            self._owner.require_steppable(number, param, param_group)

    def _facts(self) -> list[str]:
        groups = ParamGroups(self.param_groups)
        place = f"the part of the model at {self._mesh.place or 'no mesh'}"
        return [
            place,
            *_checks.describe_parameters(groups.params),
            self._options,
            *groups.settings(),
        ]

    @torch.no_grad()
    def _admit(self) -> None:
        """Takes in the parameters of new groups. Frozen ones join with their first gradient."""
        table, groups = self._exchange.table, ParamGroups(self.param_groups)
        self._edits.adopt_parameters(table, groups, self.state)
        trained = [n for n in self._edits.unshared if groups.params[n].requires_grad]
        self._follow_groups(groups, trained)
