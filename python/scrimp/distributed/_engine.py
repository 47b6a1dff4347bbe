"""A ShardedOptimizer's step: the vote, the owners' turn, and the update of the weights."""

import warnings
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from scrimp import _ops
from scrimp._layout import Staging, memory_order, ordered
from scrimp.distributed import _checks
from scrimp.distributed._exchange import Exchange
from scrimp.distributed._flight import Flight
from scrimp.distributed._intake import Intake, Verdict
from scrimp.distributed._ledger import Member, local_part
from scrimp.distributed._overlap import Overlap
from scrimp.distributed._recipe import as_recipe, route_for
from scrimp.distributed._roster import Roster
from scrimp.distributed._stepper import Stepper, Turn
from scrimp.optim import _shards
from scrimp.optim._rule import Group
from scrimp.optim._state import State


class Engine:
    def __init__(self, intake: Intake, stepper: Stepper, options: str, max_skips: int) -> None:
        self.intake, self.stepper, self.options = intake, stepper, options
        self.overlap: Overlap | None = None
        self.flight: Flight | None = None
        self.grad_norm: Tensor | None = None
        """That of the last update that was applied."""
        self._max_skips, self._consecutive_skips, self._has_warned = max_skips, 0, False
        self._due: Turn | None = None
        """The step whose update is on its way."""

    @property
    def exchange(self) -> Exchange:
        return self.intake.exchange

    def update_members(self, roster: Roster, new_numbers: Sequence[int] = ()) -> None:
        """Places new members, and follows the groups' options. Frozen parameters never travel."""
        ledger, self.stepper.groups = self.exchange.ledger, roster.groups
        if new_numbers:
            ledger.place_new(list(map(roster.new_member, new_numbers)))
        recipes = [as_recipe(group["codec"]) for group in roster.groups]
        for member in ledger.members.values():
            member.route = route_for(member.param, recipes[member.group])
            ledger.complete(member)
            self.stepper.complete(member)
        self.exchange.prepare_buckets()
        if self.overlap is not None:
            self.overlap.watch_members()

    def step(
        self, roster: Roster, error: Exception | None, scale: float, found_inf: bool | None
    ) -> None:
        """`scale` undoes a loss scale, and `found_inf` is None without a scaler."""
        self.flush(roster)
        verdict = self._vote(roster, error, scale, found_inf)
        if verdict.is_finite:
            self._consecutive_skips = 0
            self._step_together(roster, verdict)
        else:
            self._skip(verdict)

    def wait(self) -> None:
        if self.flight is not None:
            self.flight.wait()

    def flush(self, roster: Roster) -> None:
        """Applies the update that is on its way, or that a checkpoint brought."""
        self.wait()
        staging = Staging()
        if self._due is not None:
            turn, self._due = self._due, None
            turn.weights = _weights(turn.members, staging)
            self._apply(turn)
        loaded = [m for m in self.exchange.ledger.members.values() if "update" in m.state]
        for member, weights in zip(loaded, _weights(loaded, staging).values(), strict=True):
            _ops.decode_add(
                [member.state.pop("update").view(torch.uint8)],
                [weights],
                "float32",
                keep=member.state.pop("kept_share"),
                stochastic=roster.groups[member.group]["stochastic_rounding"],
                step=self.exchange.steps,
                keys=[member.number],
            )
        staging.write_back()

    def updates_due(self) -> dict[int, State]:
        """What `flush` would do to each member, for a checkpoint.

        Zeros stand for nothing, since distributed checkpoint loads only the keys that it sees.
        """
        if self.flight is None:
            return {}
        self.wait()
        due: dict[int, State] = {
            number: {"update": m.zeros(m.size, torch.float32), "kept_share": 1.0}
            for number, m in self.exchange.ledger.members.items()
            if "update" not in m.state
        }
        for run in self.exchange.updates(self._due.used) if self._due else ():
            run.decode_into([due[piece.param]["update"][piece.span] for piece in run.pieces])
            for member in run.members:
                group = self.stepper.groups[member.group]
                due[member.number]["kept_share"] = self.stepper.kept_share(group)
        return due

    def restart_from(self, exchange: Exchange) -> None:
        self.intake.exchange, self._consecutive_skips, self._due = exchange, 0, None

    def _vote(
        self, roster: Roster, error: Exception | None, scale: float, found_inf: bool | None
    ) -> Verdict:
        """Takes the gradients that the backward has not. Without overlap, none is encoded yet."""
        intake, members, facts = self.intake, self.exchange.ledger.members, []
        if self.overlap is not None:
            intake.agree_on_layout()
        try:
            # First, since finishing a DTensor's partial sum is a collective.
            gradients = {
                number: _shards.local_gradient(param, param.grad)
                for number, param in enumerate(roster.params)
                if param.grad is not None and number not in intake.present
            }
            if self.overlap is not None:
                self.overlap.finish(is_scaled=found_inf is not None)
            for group in roster.groups:
                _checks.sharded_group(group)
            facts, flats = [self.options, *roster.settings()], {}
            for number, gradient in gradients.items():
                param, member = roster.params[number], members.get(number)
                _checks.gradient(number, param, member, intake.device, self.exchange.link)
                order = member.order if member else memory_order(local_part(param))
                flats[number] = ordered(gradient, order).contiguous().view(-1)
            intake.take_flat(flats, dict(enumerate(roster.group_numbers)), scale)
        except Exception as caught:
            error = error or caught
        intake.take_missing(members)
        if self.overlap is not None:
            # Other ranks may have sent these already, and all must vote after the same collectives.
            self.exchange.send_offered()
        clipping = f"{'a' if roster.clips else 'no'} max_grad_norm"
        return intake.vote(len(roster.params), facts, error, [clipping], found_inf=bool(found_inf))

    def _step_together(self, roster: Roster, verdict: Verdict) -> None:
        exchange, members = self.exchange, self.exchange.ledger.members
        self.update_members(roster, sorted(verdict.used - members.keys()))
        self.intake.take_missing(members)
        exchange.send_offered(verdict.used)
        used, staging = [members[number] for number in sorted(verdict.used)], Staging()
        for member in used:
            member.state["step"] += 1
        turn = Turn(used, _weights(used, staging), [], exchange.steps + 1, exchange.owner_seed)
        exchange.count_step()
        if self.flight is None:
            self._take_turn(turn, verdict, roster.clips)
            self._apply(turn)
            staging.write_back()
            return
        # The caller goes on, and may change the groups and the weights under the other thread.
        self.stepper.groups = [_frozen(group) for group in roster.groups]
        for member in used:
            if self.stepper.reads_weights(self.stepper.groups[member.group]):
                turn.weights[member.number] = turn.weights[member.number].clone()
        self._due, clips = turn, roster.clips

        def second_stage() -> None:
            self._take_turn(turn, verdict, clips)
            exchange.wait()

        self.flight.start(second_stage)

    def _take_turn(self, turn: Turn, verdict: Verdict, clips: bool) -> None:
        turn.clips = self._clips(turn, verdict) if clips else [1.0] * len(self.stepper.groups)
        with self.stepper.taking(turn):
            self.stepper.begin(self.exchange.received(turn.used))
            self.exchange.send_updates(self.stepper, turn.used)

    def _apply(self, turn: Turn) -> None:
        with self.stepper.taking(turn):
            self.exchange.apply_updates(self.stepper, turn.used)
        self.grad_norm = turn.grad_norm
        self.exchange.prepare_buckets()

    def _clips(self, turn: Turn, verdict: Verdict) -> list[float]:
        limits, intake = [group["max_grad_norm"] for group in self.stepper.groups], self.intake
        counted = {m.number for m in turn.members if limits[m.group] is not None}
        if not counted and not intake.team.axes:
            return [1.0] * len(limits)
        squares = sum(value for group, value in verdict.group_squares.items() if limits[group])
        share = self.exchange.share_of_norm(counted - intake.copies, squares, intake.device)
        norm = max(intake.team.total(share).item(), 0.0) ** 0.5
        turn.grad_norm = torch.tensor(norm, dtype=torch.float32)
        clips = [1.0 if limit is None else min(1.0, limit / (norm + 1e-6)) for limit in limits]
        self.exchange.follow_clips(clips)
        return clips

    def _skip(self, verdict: Verdict) -> None:
        self._consecutive_skips += 1
        where = "another rank" if verdict.is_own_finite else f"rank {self.exchange.link.rank}"
        cause = f"a gradient on {where} is inf or NaN, or too large to square"
        if self._consecutive_skips >= self._max_skips:
            raise FloatingPointError(
                f"skipped {self._consecutive_skips} steps in a row: {cause}. Lower the learning "
                "rate or check the data; max_consecutive_skips sets this limit"
            )
        if not self._has_warned:
            self._has_warned = True
            message = f"every rank skipped a step: {cause}. stats() counts further skips"
            warnings.warn(message, RuntimeWarning, stacklevel=3)


def _weights(members: Iterable[Member], staging: Staging) -> dict[int, Tensor]:
    return {
        member.number: staging.writable(ordered(local_part(member.param), member.order)).view(-1)
        for member in members
    }


def _frozen(group: Group) -> Group:
    return {k: v.clone() if isinstance(v, Tensor) else v for k, v in group.items()}
