"""The optimizer that users hold: its arguments, its parameters and its state dicts."""

import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from scrimp._local_ops import OuterRule
from scrimp._swap.port import Place
from scrimp.codecs import Codec
from scrimp.distributed import _checks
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


class LocalSteps(Optimizer):
    """Data-parallel training over a slow link, in place of DistributedDataParallel.

    Each rank steps by itself. Every `every` steps the ranks average how far they have moved from a
    shared copy of the weights, the anchor. An outer step moves the anchor, and all go on from it.
    Every rank starts from the first rank's weights. Buffers stay each rank's own.

    Every rank must call the constructor, `add_param_group`, `flush` and `full_state_dict`.

    Args:
        optimizer: any optimizer. `inner` holds it, and its groups and state show here too.
        every: this rank's steps in a round. A faster site may take more, and then weighs more.
        codec: a codec for both directions, or a `Recipe`. The default sends about a bit each way.
        overlap: sends one fragment of the model after another while training goes on.
        outer_lr: the outer step's rate. At 1 and with no momentum, a round averages the weights.
        outer_momentum: the outer step's Nesterov momentum.
        process_group: the ranks that train together; by default, all.
        manager: in its place, an `elastic_manager`, under which sites may come and go.
        site_group: the ranks that share this one's fast link, and train with it by DDP, FSDP2 or
            `ShardedOptimizer`. The site's delta then crosses the slow link once.
        fragments: with `overlap`, how many there are; 8 by default. Each is late by that share of
            a round.
        step_weight: how much work a step is on this rank, such as its tokens, if that differs.
        anchor_dtype: float32, or bfloat16, to which every round then rounds the weights.
        residual_dtype: float32, or bfloat16 for half the memory.
        state_bits: 32, 16, 8 or 4, for the outer momentum.
        offload: a directory, or for a GPU "cpu", for the anchor, the residuals and that momentum.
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
            _checks.whole_numbers(1, every=every)
            _checks.positive(step_weight=step_weight)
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
            members = ElasticMembers(manager, store.device)
        inner.warn_of_short_memory(self.param_groups)
        self._rounds = Rounds(members, site, settings, store, count)
        self._worker = Worker(optimizer, self._rounds, every, step_weight * site.comm.size, overlap)
        self._has_stepped = False
        """Since the last flush. Trainers skip theirs if not, as one rank alone may be asking."""
        self._admit(0)
        self._worker.join()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes the inner optimizer's step. It communicates only where a slot of the round ends."""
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

        A rank that comes here early takes part in the others' rounds until all have come.
        """
        inner.flush(self.inner)
        self._follow_loaded_weights()
        self._worker.flush()
        self._has_stepped = False

    def zero_grad(self, set_to_none: bool = True) -> None:
        """The inner optimizer's."""
        self.inner.zero_grad(set_to_none)

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group to the inner optimizer, and gives every rank the first rank's weights."""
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
        """How many the run has committed. A rank that joins late starts from the others' count."""
        return self._worker.progress.rounds

    def stats(self) -> dict[str, float]:
        """This rank's counts, which docs/local-steps.md explains. It never communicates."""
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
        """The inner optimizer's, with this rank's part of the round. Save one file a rank.

        It never communicates, but it waits for a fragment that is on its way.
        """
        self._worker.wait()
        self._follow_loaded_weights()
        rounds = self._rounds
        own = checkpoint.save_own(rounds, self._worker.progress, self._params)
        return self._saved(self.inner.state_dict(), shared=checkpoint.save_shared(rounds), own=own)

    @torch.no_grad()
    def full_state_dict(self) -> StateDict:
        """Flushes, and gives a state for any ranks and settings. The inner one is this site's."""
        self.flush()
        full = checkpoint.save_full(self._rounds, self._params)
        of_inner = getattr(self.inner, "full_state_dict", self.inner.state_dict)()
        return self._saved(of_inner, full=full | {"steps": self._worker.progress.steps})

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Loads this rank's own state, any rank's from after a `flush()`, or a full one.

        It sets the weights too, and never communicates. A plain optimizer's state starts a new run
        from the weights as they are. What does not fit raises ValueError and changes nothing.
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

    def _saved(self, of_inner: StateDict, **parts: Any) -> StateDict:
        ours = {"format_version": FORMAT_VERSION, "manager": self._rounds.members.state_dict()}
        with self.register_state_dict_post_hook(lambda *_: of_inner | {KEY: ours | parts}, True):
            return super().state_dict()

    def _load(self, saved: StateDict) -> None:
        rounds, params, count = self._rounds, self._params, len(self._rounds.fragments)
        with refusing_damage():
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
        self.inner.load_state_dict({key: value for key, value in saved.items() if key != KEY})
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
            self._note_waiting()  # A site that healed this one may have been training them.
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
        return (
            max(min(DEFAULT_FRAGMENTS, sum(param.requires_grad for param in params)), 1)
            if overlap
            else 1
        )
    _checks.whole_numbers(1, fragments=fragments)
    if not overlap:
        raise ValueError(
            f"{fragments=} says how overlap=True divides the model; add that, or drop it"
        )
    if fragments > len(params):
        raise ValueError(f"got {fragments=} for {len(params)} parameters, which are not divided")
    return fragments
