"""The optimizer that users hold: its arguments, its parameters and its state dicts."""

import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from scrimp._local_ops import OuterRule
from scrimp._numbers import positive, whole_numbers
from scrimp._swap.port import Place
from scrimp.codecs import Codec
from scrimp.distributed._checkpoint.spec import refusing_damage
from scrimp.distributed._comm.communicator import agreeing
from scrimp.distributed._comm.mesh import communicator_for
from scrimp.distributed._local import checkpoint, inner
from scrimp.distributed._local.checkpoint import FORMAT_VERSION, KEY, Progress
from scrimp.distributed._local.elastic import ElasticMembers, site_under
from scrimp.distributed._local.fragment import Settings
from scrimp.distributed._local.members import Members
from scrimp.distributed._local.rounds import Rounds
from scrimp.distributed._local.site import Site, make_equal
from scrimp.distributed._local.store import Store
from scrimp.distributed._local.worker import Worker
from scrimp.distributed._recipe import DEFAULT, Recipe
from scrimp.optim._checkpoint import StateDict, require_readable_version
from scrimp.optim._rule import Group

DEFAULT_FRAGMENTS = 8
# In the place of a checkpoint's rounds, this says that the live ones stay.
_LIVE = object()


class LocalSteps(Optimizer):
    """Data-parallel training over a slow link, in place of DistributedDataParallel.

    The ranks share a copy of the weights, the anchor. Each rank takes `every` steps by itself,
    which make a round. It then sends its delta, the distance from the anchor to its weights,
    through a codec. An outer step moves the anchor along the mean delta, and all ranks go on from
    there. What the codec loses is kept in a residual and sent later. This is DiLoCo, with
    compressed deltas.

    Every rank must call the constructor, `add_param_group`, `flush` and `full_state_dict`.

    - The anchor has the same bits on every rank, and every exchange checks that.
    - Every rank starts from the first rank's weights. Those that are equal already, as a pretrained
      model's are, do not travel.
    - Weights that all ranks load before the first step, or after a `flush()`, are the new start.
      Under a manager that holds only until the first round. With `step_in_backward`, load them
      before you build the optimizer.
    - Buffers, and parameters that are not in the optimizer, stay each rank's own.
    - Schedulers, clipping, accumulation, `GradScaler`, autocast and `memory.fit` work as in one
      process. Clipping acts on the rank's own gradient, and a step that a scaler skips still counts
      towards the round.
    - A rank whose weights hold an inf or NaN sends nothing. It warns, goes back to the anchor, and
      clears its inner optimizer's state.

    Args:
        optimizer: the inner optimizer, of any class, which takes each step. The attribute `inner`
            holds it, and its groups and state show here too. A second beta under 0.99 gives a
            warning, since one rank's last few batches are too few for a second moment.
        every: this rank's steps in a round. Give a faster site more, so that all take about as
            long. A delta is weighted by its site's steps, times its ranks, times `step_weight`.
        codec: a codec for both directions, or a `Recipe`. The default sends about one bit an
            element each way.
        overlap: divides the parameters into fragments, which travel one after another while
            training goes on. The weights keep the steps that they take in the meantime.
        outer_lr: the outer step's rate. At 1 and with no momentum, a round averages the weights.
        outer_momentum: the outer step's Nesterov momentum. At 0 it takes no memory.
        process_group: the ranks that train together; by default, all.
        manager: in place of `process_group`, what `elastic_manager` returns. Sites may then come
            and go.
        site_group: the ranks that share this one's fast link, and train with it by DDP, FSDP2 or
            `ShardedOptimizer`. They are a site, whose delta crosses the slow link once. Under FSDP2
            each rank sends its own shard, so all sites need the same number of ranks. Otherwise the
            site's first rank holds the anchor, sends the delta and passes the new weights on.
        fragments: with `overlap`, how many fragments there are; by default 8. Each is applied that
            share of a round after it left. In that time it needs to send its bytes and make three
            round trips, or five under a manager. If `seconds_waited` grows in `stats()`, use fewer
            fragments or a larger `every`. The weights of the fragment on its way are copied.
        step_weight: how much work a step is on this rank, such as its tokens, if the sites differ.
        anchor_dtype: `torch.float32`, or `torch.bfloat16` for half of the anchor's 4 bytes a
            parameter. Each round then rounds the weights to bfloat16, at random.
        residual_dtype: `torch.float32`, or `torch.bfloat16` for half of the residuals' 4 + 4/K
            bytes a parameter on K sites. Under a manager, those of the fragment on its way are
            copied.
        state_bits: 32, 16, 8 or 4, for an outer momentum of 4, 2, 1.06 or 0.56 bytes a parameter.
        offload: a directory, or for a model on a GPU `"cpu"`, in which to keep the anchor, the
            residuals and the outer momentum. The CPU's kernels then work on them, and files pass
            through memory one parameter at a time. The packets, at 0.3 bytes a parameter, stay in
            memory.

    Raises:
        ConnectionError: from any call that exchanges. Among fixed ranks, one was lost and the
            process group's timeout has passed; nothing of that exchange was applied. Under a
            manager, the constructor or `flush()` has failed ten times in a row.
        FloatingPointError: ten exchanges in a row found an inf or NaN in this rank's weights.
    """

    # A scaler that skipped step() on one rank alone would put its rounds out of step.
    _step_supports_amp_scaling = True
    param_groups: Any = inner.Shown()
    state: Any = inner.Shown()
    defaults: Any = inner.Shown()

    def __init__(
        self,
        optimizer: Optimizer,
        every: int = 30,
        *,
        codec: Codec | Recipe = DEFAULT,
        overlap: bool = False,
        outer_lr: float = 1.0,
        outer_momentum: float = 0.5,
        process_group: dist.ProcessGroup | None = None,
        manager: Any = None,
        site_group: dist.ProcessGroup | None = None,
        fragments: int | None = None,
        step_weight: float = 1.0,
        anchor_dtype: torch.dtype = torch.float32,
        residual_dtype: torch.dtype = torch.float32,
        state_bits: int = 32,
        offload: Place | None = None,
    ) -> None:
        inner.require_optimizer(optimizer, LocalSteps)
        # torch's constructor sets up the hooks, and must not touch the real groups.
        self.inner: Any = types.SimpleNamespace()
        super().__init__([{"params": []}], {})
        self.inner = optimizer
        params = self._params
        site_group = site_group if manager is None else site_under(manager, site_group)
        device, site = params[0].device, Site(site_group, params, f"{every=} and {step_weight=}")
        everyone = communicator_for(process_group, device) if manager is None else site.comm
        with agreeing([everyone], []) as facts:
            if manager is not None and process_group is not None:
                raise ValueError(
                    "got both process_group and manager, which chooses the ranks itself"
                )
            whole_numbers(1, every=every)
            positive(step_weight=step_weight)
            rule = OuterRule(outer_lr, outer_momentum, state_bits)
            settings = Settings.checked(codec, rule, anchor_dtype, residual_dtype)
            count, store = _fragment_count(overlap, fragments, params), Store(offload, device)
            inner.check_parameters(params, device)
            facts += [f"{count} fragments", *inner.describe(params)]
        if manager is None:
            site.connect(everyone, params)
            inner.warn_of_wrappers(everyone, params)
            members = Members(everyone)
        else:
            members = ElasticMembers(manager, store)
        inner.warn_of_low_second_beta(self.param_groups)
        self._rounds = Rounds(members, site, settings, store, count)
        self._worker = Worker(optimizer, self._rounds, every, step_weight * site.comm.size, overlap)
        self._has_stepped = False
        """Whether a step was taken since the last flush. The trainers flush only then, since
        they may be asked to save or evaluate on one rank alone."""
        self._admit(0)
        self._worker.join()
        self._until_stepped = optimizer.register_step_pre_hook(inner.warn_of_bare_step)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes the inner optimizer's step, and exchanges if the round or a fragment is due.

        Args:
            closure: is passed to the inner optimizer, whose result is returned.
        """
        self._until_stepped.remove()
        if not inner.steps_in_backward(self.param_groups):
            self._follow_loaded_weights()
        self._admit_unfrozen()
        scaling = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        with self._worker.stepping:
            loss = inner.step(self.inner, closure, *scaling)
        self._has_stepped = True
        self._worker.count_step()
        return loss

    def flush(self) -> None:
        """Ends the round now, which leaves every rank with the same weights.

        Call it on every rank before you evaluate or publish the model. A rank that calls it early
        takes part in the others' rounds until all have called it, so the ranks may take different
        numbers of steps.
        """
        inner.flush(self.inner)
        self._follow_loaded_weights()
        self._worker.flush()
        self._has_stepped = False

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Calls the inner optimizer's `zero_grad` with `set_to_none`."""
        self.inner.zero_grad(set_to_none)

    def add_param_group(self, param_group: Group) -> None:
        """Flushes, and adds `param_group` to the inner optimizer. Every rank must call it.

        Among fixed ranks, all take the first rank's weights for the new parameters.
        """
        # torch's constructor calls this too, while `inner` is still a placeholder.
        if isinstance(self.inner, Optimizer):
            self.flush()
            first = len(self._params)
            self.inner.add_param_group(param_group)
            try:
                inner.check_parameters(self._params, self._params[0].device)
            except (TypeError, ValueError):
                del self.param_groups[-1]
                raise
            self._admit(first)

    @property
    def rounds(self) -> int:
        """The rounds that the run has finished. A late site starts from the others' count."""
        return self._worker.progress.rounds

    def stats(self) -> dict[str, float]:
        """This rank's counts. It never communicates.

        - `steps`, `rounds`: this rank's steps, and the run's rounds.
        - `sites`: the sites in the last exchange.
        - `failed_exchanges`: the exchanges that were not applied.
        - `resets`: the returns to the anchor after an inf or NaN.
        - `bytes_sent`, `seconds_waited`: the traffic to the other sites, and the wait for it.
        - `compression_ratio`: the bytes of one exchange in fp32, over those of its packets.
        - `state_bytes`, `buffer_bytes`: the memory of the anchor, outer momentum and residuals, and
          that of the packets. The inner optimizer's state is in neither.
        """
        rounds, comm = self._rounds, self._rounds.members.comm
        arrays = [array for entry in rounds.entries for array in list(entry.state.values())]
        return {
            "steps": self._worker.progress.steps,
            "rounds": self.rounds,
            "sites": comm.size,
            "failed_exchanges": self._worker.failures,
            "resets": self._worker.resets,
            "bytes_sent": comm.bytes_sent,
            "compression_ratio": rounds.compression_ratio,
            "seconds_waited": comm.seconds_waited,
            "state_bytes": sum(array.nbytes for array in arrays),
            "buffer_bytes": sum(fragment._buffer_bytes for fragment in rounds.fragments),
        }

    @torch.no_grad()
    def state_dict(self) -> StateDict:
        """The inner optimizer's state, with this rank's part of the round. Save one file a rank.

        It never communicates, but it waits for a fragment that is on its way. From any step, the
        same rank goes on from it to the same bits. Sites whose `every` differs have to save after
        the same round.

        If it is taken after `flush()`, it also loads into any rank with the same settings and
        shards, at any world size. Such a rank starts its residuals from zero.
        """
        self._worker.wait()
        self._follow_loaded_weights()
        rounds = self._rounds
        own = checkpoint.save_own(rounds, self._worker.progress, self._params)
        return self._saved(self.inner.state_dict(), shared=checkpoint.save_shared(rounds), own=own)

    @torch.no_grad()
    def full_state_dict(self) -> StateDict:
        """Flushes, and returns a state that loads into any ranks, sites and settings.

        Every rank must call it. Among fixed ranks it averages the residuals, which travel in fp32.
        The inner optimizer's state in it is this site's.
        """
        self.flush()
        full = checkpoint.save_full(self._rounds, self._params)
        of_inner = getattr(self.inner, "full_state_dict", self.inner.state_dict)()
        return self._saved(of_inner, full=full | {"steps": self._worker.progress.steps})

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Restores a saved state and sets the weights, so load the model first.

        It never communicates.

        Args:
            state_dict: this rank's own `state_dict()`, any rank's from after a `flush()`, or a
                `full_state_dict()`. A plain optimizer's starts a new run from the weights as they
                are.

        Raises:
            ValueError: the state is damaged or does not fit. Nothing has changed.
        """

        def take(_: Optimizer, saved: StateDict) -> StateDict:
            with torch.no_grad():
                self._load(saved)
            return {
                "state": {},
                "param_groups": [{"params": range(len(g["params"]))} for g in self.param_groups],
            }

        self._worker.wait()
        with self.register_load_state_dict_pre_hook(take):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """torch's `load_state_dict` ends here, when the inner optimizer already has its state."""

    def __getstate__(self) -> NoReturn:
        raise TypeError("a LocalSteps holds a process group; save its state_dict() instead")

    @property
    def _params(self) -> list[Tensor]:
        return inner.params_of(self.inner)

    def _pause(self) -> None:
        """A trainer's flush in the middle of a run.

        Under a manager a site that has returned is at an earlier step than the rest. Its flushes
        would pair with their later ones, and its last would find them gone.
        """
        if self._rounds.members.is_elastic:
            inner.flush(self.inner)
            self._worker.settle()
        else:
            self.flush()

    def _without_stale_rounds(self, saved: StateDict) -> StateDict:
        """For a trainer that resumes. A site that was just healed would have to be healed again."""
        just_joined = self._rounds.members.is_elastic and not self._worker.progress.steps
        with refusing_damage():
            require_readable_version(saved[KEY]["format_version"], FORMAT_VERSION)
            is_stale = just_joined and saved[KEY]["own"]["progress"]["rounds"] < self.rounds
        return saved | {KEY: _LIVE} if is_stale else saved

    def _saved(self, of_inner: StateDict, **parts: Any) -> StateDict:
        ours = {"format_version": FORMAT_VERSION, "manager": self._rounds.members.state_dict()}
        with self.register_state_dict_post_hook(lambda *_: of_inner | {KEY: ours | parts}, True):
            return super().state_dict()

    def _load(self, saved: StateDict) -> None:
        rounds, params, count = self._rounds, self._params, len(self._rounds.fragments)
        of_inner = {key: value for key, value in saved.items() if key != KEY}
        if saved.get(KEY) is _LIVE:
            self.inner.load_state_dict(of_inner)
            self._worker.return_to_anchors()  # The trainer may have loaded the old weights.
            return
        with refusing_damage():
            # A plain optimizer's state has no part of ours, and reads as an empty full state.
            fresh = {
                "format_version": FORMAT_VERSION,
                "manager": {},
                "full": {"count": 0, "steps": 0, "params": {}},
            }
            ours = saved.get(KEY, fresh)
            require_readable_version(ours["format_version"], FORMAT_VERSION)
            if "full" in ours:
                progress = Progress([0] * count, int(ours["full"]["steps"]), ours["full"]["count"])
                changes = [checkpoint.read_full(rounds, ours["full"], params)]
            else:
                changes = [checkpoint.read_shared(rounds, ours["shared"], params)]
                progress, change = checkpoint.read_own(rounds, ours["own"], ours["shared"], params)
                changes.append(change)
            of_manager = dict(ours["manager"])
        self.inner.load_state_dict(of_inner)
        for change in changes:
            change()
        rounds.members.load_state_dict(of_manager, rounds.age)
        self._worker.resume(progress)
        self._has_stepped = not progress.is_settled
        self._note_waiting()

    @torch.no_grad()
    def _admit(self, first: int) -> None:
        """Takes in the parameters from `first` on. Frozen ones wait until they are trained."""
        rounds, params = self._rounds, self._params
        new = params[first:]
        if not rounds.members.is_elastic:
            make_equal(rounds.members.comm, [param for param in new if rounds.site.holds(param)])
        rounds.admit([n for n, param in enumerate(new, first) if param.requires_grad], params)
        rounds.site.pass_on(new)
        self._note_waiting()

    def _note_waiting(self) -> None:
        self._waiting = sorted(set(range(len(self._params))).difference(self._rounds.numbers))
        self._known = len(self._params)

    @torch.no_grad()
    def _admit_unfrozen(self) -> None:
        if sum(len(group["params"]) for group in self.param_groups) != self._known:
            raise RuntimeError(
                f"the inner optimizer had {self._known} parameters, and has {len(self._params)}; "
                "add groups through the LocalSteps, on every rank"
            )
        params = self._params if self._waiting else []
        if any(params[number].requires_grad for number in self._waiting):
            self._worker.finish()
            inner.check_parameters(params, params[0].device)
            self._note_waiting()  # State from another site may have admitted them already.
            self._rounds.admit([n for n in self._waiting if params[n].requires_grad], params)
            self._note_waiting()

    @torch.no_grad()
    def _follow_loaded_weights(self) -> None:
        """Weights that are set before the first step, or after a flush, are the new start.

        Under a manager that ends with the first round, or one site's old file could undo the run.
        """
        rounds = self._rounds
        if not self._has_stepped and not (rounds.members.is_elastic and rounds.age):
            for fragment in rounds.fragments:
                fragment.anchor_here(fragment.moved())


def _fragment_count(overlap: bool, fragments: int | None, params: list[Tensor]) -> int:
    if fragments is None:
        trained = sum(param.requires_grad for param in params)
        return min(DEFAULT_FRAGMENTS, trained) if overlap and trained else 1
    whole_numbers(1, fragments=fragments)
    if not overlap:
        raise ValueError(
            f"{fragments=} says how overlap=True divides the model; add that, or drop it"
        )
    if fragments > len(params):
        raise ValueError(f"got {fragments=} for {len(params)} parameters, which are not divided")
    return fragments
