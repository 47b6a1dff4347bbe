"""The optimizer that users hold, and when its exchanges start and are applied.

A round of `every` steps has a slot for each fragment. With four fragments and `every=8`:

    step         1  2  3  4  5  6  7  8  9 10
    fragment 0      S-----A                 S     S: its weights are copied, and start to travel
    fragment 1            S-----A                 A: the outer step is applied, and the weights keep
    fragment 2                  S-----A              what they have moved since S
    fragment 3                        S-----A

Without `overlap` there is one fragment, which is applied in the step that sends it.
"""

import math
import types
import warnings
import weakref
from collections.abc import Callable
from functools import partial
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
from scrimp.distributed._comm.background import Background
from scrimp.distributed._comm.communicator import agreeing
from scrimp.distributed._comm.mesh import communicator_for
from scrimp.distributed._local import checkpoint, inner
from scrimp.distributed._local.checkpoint import FORMAT_VERSION, KEY, Progress
from scrimp.distributed._local.elastic import ElasticMembers
from scrimp.distributed._local.fragment import Settings, flat_weights
from scrimp.distributed._local.members import Members
from scrimp.distributed._local.rounds import Outcome, Rounds
from scrimp.distributed._local.site import Site, make_equal
from scrimp.distributed._local.store import Store
from scrimp.distributed._recipe import DEFAULT, Recipe
from scrimp.optim._checkpoint import StateDict, require_readable_version
from scrimp.optim._rule import Group
from scrimp.optim._streaming import sum_squares

# This many in a row raise: tries to join or to flush, and exchanges that find weights not finite.
_MOST_FAILURES = 10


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
        self.inner, self._is_late = optimizer, overlap
        params = self._params
        device, site = params[0].device, Site(site_group, params)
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
        self._every, self._weight = every, step_weight * site.comm.size
        if manager is None:
            site.connect(everyone, params)
            inner.warn_of_wrappers(everyone, params)
            members = Members(everyone)
        else:
            members = ElasticMembers(manager, store.device)
        inner.warn_of_short_memory(self.param_groups)
        self._rounds = Rounds(members, site, settings, store, count)
        self._background = Background(members.comm)
        self._progress = Progress([0] * count)
        self._failures = self._resets = self._resets_in_a_row = 0
        self._waiting: list[int] = []
        self._admit(0)
        if isinstance(members, ElasticMembers):
            me: Any = weakref.proxy(self)
            members.heal_with(
                partial(LocalSteps._state_for_healing, me), partial(LocalSteps._heal, me)
            )
        self._exchange_until(lambda _: True, is_busy=True, purpose="join the other sites")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes the inner optimizer's step. It communicates only where a slot of the round ends."""
        progress, count = self._progress, len(self._rounds.fragments)
        if not inner.steps_in_backward(self.param_groups):
            self._follow_first_weights()
        self._admit_unfrozen()
        scaling = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        loss = inner.step(self.inner, closure, *scaling)
        before = progress.in_round * count // self._every
        progress.steps, progress.in_round = progress.steps + 1, progress.in_round + 1
        progress.unsent = [steps + 1 for steps in progress.unsent]
        slots = progress.in_round * count // self._every - before
        progress.in_round %= self._every
        for _ in range(slots):
            self._finish()
            self._start(is_busy=True, is_late=self._is_late)
            if not self._is_late:
                self._finish()
        return loss

    def flush(self) -> None:
        """Ends the round now, which leaves every rank with the same weights.

        A rank that comes here early takes part in the others' rounds until all have come.
        """
        inner.flush(self.inner)
        self._follow_first_weights()
        self._finish()
        self._exchange_until(lambda outcome: not outcome.is_busy, is_busy=False, purpose="flush")
        self._progress.in_round = 0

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
        rounds, is_travelling = self._rounds, self._progress.in_flight is not None
        return self._finished_rounds if is_travelling else rounds.count

    @property
    def is_flushed(self) -> bool:
        """Whether this rank's weights are the anchors, with nothing left to send or apply."""
        return self._progress.is_settled

    def stats(self) -> dict[str, float]:
        """This rank's counts, which docs/local-steps.md explains. It never communicates."""
        rounds, comm = self._rounds, self._rounds.members.comm
        arrays = [array for entry in rounds.entries for array in list(entry.state.values())]
        return {
            "steps": self._progress.steps,
            "rounds": self.rounds,
            "sites": comm.size,
            "failed_exchanges": self._failures,
            "resets": self._resets,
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
        self._background.wait()
        self._follow_first_weights()
        rounds = self._rounds
        own = checkpoint.save_own(rounds, self._progress)
        return self._saved(self.inner.state_dict(), shared=checkpoint.save_shared(rounds), own=own)

    @torch.no_grad()
    def full_state_dict(self) -> StateDict:
        """Flushes, and gives a state for any ranks, sites and settings, with this site's inner one."""
        self.flush()
        full = checkpoint.save_full(self._rounds, self._params) | {"steps": self._progress.steps}
        return self._saved(
            getattr(self.inner, "full_state_dict", self.inner.state_dict)(), full=full
        )

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Loads this rank's own state, any rank's from after a `flush()`, or a full one.

        It sets the weights too. A plain optimizer's state starts a new run from the weights as they
        are. Anything that does not fit raises ValueError and changes nothing. It never communicates.
        """

        def take(_: Optimizer, saved: StateDict) -> StateDict:
            with torch.no_grad():
                self._load(saved)
            return {
                "state": {},
                "param_groups": [{"params": range(len(g["params"]))} for g in self.param_groups],
            }

        self._background.wait()
        with self.register_load_state_dict_pre_hook(take):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """torch's `load_state_dict` ends here, when the inner optimizer already has its state."""

    def __getstate__(self) -> NoReturn:
        raise TypeError("a LocalSteps holds a process group; save its state_dict() instead")

    @property
    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _saved(self, of_inner: StateDict, **parts: Any) -> StateDict:
        ours = {"format_version": FORMAT_VERSION, "manager": self._rounds.members.state_dict()}
        with self.register_state_dict_post_hook(lambda *_: of_inner | {KEY: ours | parts}, True):
            return super().state_dict()

    def _load(self, saved: StateDict) -> None:
        rounds, params, count = self._rounds, self._params, len(self._rounds.fragments)
        with refusing_damage():
            fresh = {
                "format_version": 1,
                "manager": {},
                "full": {"count": 0, "steps": 0, "params": {}},
            }
            ours = saved.get(KEY, fresh)
            require_readable_version(ours["format_version"], FORMAT_VERSION)
            if "full" in ours:
                progress = Progress([0] * count, int(ours["full"]["steps"]))
                changes = [checkpoint.read_full(rounds, ours["full"], params)]
            else:
                changes = [checkpoint.read_shared(rounds, ours["shared"], params)]
                progress, change = checkpoint.read_own(rounds, ours["own"], ours["shared"], params)
                changes.append(change)
            changes.append(partial(rounds.members.load_state_dict, dict(ours["manager"])))
        self.inner.load_state_dict({key: value for key, value in saved.items() if key != KEY})
        for change in changes:
            change()
        progress.in_round = min(progress.in_round, self._every - 1)
        self._progress, self._finished_rounds = progress, rounds.count
        self._note_waiting()

    def _state_for_healing(self) -> StateDict:
        rates = [float(group.get("lr") or 0) for group in self.param_groups]
        shared = checkpoint.save_shared(self._rounds)
        return {"settings": self._rounds.settings_in_words(), "rates": rates, "shared": shared}

    def _heal(self, saved: StateDict) -> None:
        """With `overlap` this runs beside training, so the weights are left for `_finish`."""
        rounds = self._rounds
        for theirs, ours in zip(saved["settings"], rounds.settings_in_words(), strict=True):
            if theirs != ours:
                raise ValueError(f"the other sites have {theirs}, but this one has {ours}")
        checkpoint.read_shared(rounds, saved["shared"], self._params)()
        rounds.outcome.is_healed, rounds.outcome.rates = True, saved["rates"]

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
            self._finish()
            inner.check_parameters(params, params[0].device)
            self._rounds.admit([n for n in self._waiting if params[n].requires_grad], params)
            self._note_waiting()

    @torch.no_grad()
    def _follow_first_weights(self) -> None:
        """Weights that are loaded between the constructor and the first step are the start."""
        fragments = self._rounds.fragments
        if not self._progress.steps and not any(fragment.counts.steps for fragment in fragments):
            for fragment in fragments:
                fragment.anchor_here()

    def _exchange_until(
        self, is_done: Callable[[Outcome], bool], is_busy: bool, purpose: str
    ) -> None:
        failures = 0
        while True:
            self._start(is_busy, is_late=False)
            outcome = self._conclude()
            failures = (failures + 1) * outcome.has_failed
            if not outcome.has_failed and is_done(outcome):
                return
            if failures == _MOST_FAILURES:
                raise ConnectionError(
                    f"could not {purpose} in {failures} tries; the last failed because "
                    f"{outcome.cause}. Check that the lighthouse runs, and that enough sites do"
                )

    @torch.no_grad()
    def _start(self, is_busy: bool, is_late: bool) -> None:
        """Starts the next fragment's exchange. Unless it `is_late`, that has ended on return."""
        rounds, progress, params = self._rounds, self._progress, self._params
        inner.flush(self.inner)
        for entry in rounds.entries:
            entry.require_fit(params[entry.number])
            entry.rebind(params[entry.number])
        if progress.unsent[rounds.turn]:
            self._require_finite_weights()
        steps, progress.unsent[rounds.turn] = progress.unsent[rounds.turn], 0
        weights = rounds.fragment.take_weights(is_late) if steps else {}
        is_busy = is_busy or any(progress.unsent)
        exchange = partial(rounds.exchange, weights, steps * self._weight, is_busy)
        self._finished_rounds = rounds.count
        if is_late:
            progress.in_flight = steps
            return self._background.start(exchange)
        try:
            exchange()
        except BaseException:
            rounds.fragment.take_back()
            progress.unsent[rounds.turn] += steps
            raise
        progress.in_flight = steps
        return None

    def _finish(self) -> None:
        """Applies the exchange under way, if there is one."""
        if self._progress.in_flight is not None and (outcome := self._conclude()).has_failed:
            warnings.warn(
                f"an exchange did not commit, so its steps go with the next: {outcome.cause}",
                stacklevel=2,
            )

    @torch.no_grad()
    def _conclude(self) -> Outcome:
        rounds, progress, params = self._rounds, self._progress, self._params
        self._background.wait()
        turn, outcome = rounds.turn, rounds.conclude(partial(inner.flush, self.inner))
        steps, progress.in_flight = progress.in_flight or 0, None
        if outcome.has_failed:
            progress.unsent[turn] += steps
            self._failures += 1
        if outcome.is_healed:
            inner.set_rates(self.param_groups, outcome.rates)
            self._return_to_anchors()
            self._note_waiting()
        elif outcome.has_result:
            rounds.site.pass_on(params[number] for number in rounds.fragments[turn].numbers)
        if outcome.has_failed and not rounds.members.is_elastic:
            raise ConnectionError(
                f"the exchange after step {progress.steps} failed, so another rank has died, has "
                "stalled or cannot be reached. Nothing of it was applied. Restart all ranks from "
                "the last checkpoint, or pass manager= to go on without a lost rank. The cause: "
                f"{outcome.cause}"
            )
        return outcome

    def _require_finite_weights(self) -> None:
        """A site whose weights are not finite sends nothing, and starts again from the anchors."""
        rounds = self._rounds
        weights = [flat_weights(entry) for entry in rounds.fragment.entries]
        squares = sum_squares(weights, weights[0].device).item() if weights else 0.0
        if not rounds.site.any(not math.isfinite(squares))[0]:
            self._resets_in_a_row = 0
            return
        self._return_to_anchors()
        inner.forget_state(self.inner)
        self._resets, self._resets_in_a_row = self._resets + 1, self._resets_in_a_row + 1
        message = (
            f"after step {self._progress.steps} this rank's weights held an inf or NaN, so it has "
            "gone back to the anchors, with fresh optimizer state. Lower the rate, or clip"
        )
        if self._resets_in_a_row >= _MOST_FAILURES:
            raise FloatingPointError(
                f"{message}. That has happened {_MOST_FAILURES} times in a row"
            )
        warnings.warn(message, stacklevel=2)

    def _return_to_anchors(self) -> None:
        rounds, params = self._rounds, self._params
        for fragment in rounds.fragments:
            fragment.return_to_anchors()
        rounds.site.pass_on(params[number] for number in rounds.numbers)
        self._progress.unsent = [0] * len(rounds.fragments)


def _fragment_count(overlap: bool, fragments: int | None, params: list[Tensor]) -> int:
    if fragments is None:
        return max(min(8, sum(param.requires_grad for param in params)), 1) if overlap else 1
    _checks.whole_numbers(1, fragments=fragments)
    if not overlap:
        raise ValueError(
            f"{fragments=} says how overlap=True divides the model; add that, or drop it"
        )
    if fragments > len(params):
        raise ValueError(f"got {fragments=} for {len(params)} parameters, which are not divided")
    return fragments
