"""This rank's side of the rounds: when its exchanges start, and when they are applied.

A round of `every` steps has a slot for each fragment. With four fragments and `every=8`:

    step         1  2  3  4  5  6  7  8  9 10
    fragment 0      S-----A                 S     S: its weights are copied, and start to travel
    fragment 1            S-----A                 A: the outer step is applied, and the weights keep
    fragment 2                  S-----A              what they have moved since S
    fragment 3                        S-----A

Without `overlap` there is one fragment, which is applied in the step that sends it.
"""

import math
import threading
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from scrimp._swap.port import announce
from scrimp.distributed._comm.background import Background
from scrimp.distributed._local import checkpoint, inner
from scrimp.distributed._local.checkpoint import Progress, Saved
from scrimp.distributed._local.fragment import flat_weights
from scrimp.distributed._local.rounds import Outcome, Rounds
from scrimp.optim._streaming import sum_squares

# It is an error if this many tries to join or flush fail in a row, or if this many exchanges in a
# row find weights that are not finite.
_MOST_FAILURES = 10


class Worker:
    """It owns the progress, and the exchange under way. Others `wait` before they read `rounds`."""

    def __init__(
        self, optimizer: Optimizer, rounds: Rounds, every: int, weight: float, is_late: bool
    ) -> None:
        """`weight` is the work of one step. If it `is_late`, training goes on in an exchange."""
        self._optimizer, self._rounds, self._is_late = optimizer, rounds, is_late
        self._every, self._weight = every, weight
        self._background = Background(rounds.members.comm, self._params[0].device)
        self.progress = Progress([0] * len(rounds.fragments))
        self.failures = self.resets = self._resets_in_a_row = 0
        self.stepping = threading.Lock()
        """Is held during an inner step, and while another thread copies the inner state."""
        self._inner_state: Saved | None = None
        # The manager outlives this, and must not keep the model alive.
        me: Any = weakref.proxy(self)
        rounds.members.heal_with(partial(Worker._state_to_heal, me), partial(Worker._heal, me))

    @property
    def _params(self) -> list[Tensor]:
        return inner.params_of(self._optimizer)

    def wait(self) -> None:
        self._background.wait()

    def count_step(self) -> None:
        """Ends each slot that this step has reached."""
        progress, count = self.progress, len(self._rounds.fragments)
        before = progress.in_round * count // self._every
        progress.steps, progress.in_round = progress.steps + 1, progress.in_round + 1
        progress.unsent = [steps + 1 for steps in progress.unsent]
        slots = progress.in_round * count // self._every - before
        progress.in_round %= self._every
        for _ in range(slots):
            self.finish()
            self._start(is_busy=True, is_late=self._is_late)
            if not self._is_late:
                self.finish()

    def join(self) -> None:
        self._exchange_until(lambda _: True, True, "join the other sites")

    def flush(self) -> None:
        self.finish()
        self._exchange_until(lambda outcome: not outcome.is_busy, False, "flush")
        self.progress.in_round = 0

    def settle(self) -> None:
        """Exchanges until the weights are the anchors. It waits for no other site's flush."""
        self.finish()
        if not self.progress.is_settled:
            self._exchange_until(lambda _: self.progress.is_settled, True, "end the round")
        self.progress.in_round = 0

    def finish(self) -> None:
        """Applies the exchange under way, if there is one."""
        if self.progress.in_flight is not None and (outcome := self._conclude()).has_failed:
            warnings.warn(
                f"an exchange did not commit, so its steps go with the next: {outcome.cause}",
                stacklevel=2,
            )

    def resume(self, progress: Progress) -> None:
        progress.in_round = min(progress.in_round, self._every - 1)
        self.progress, self._inner_state = progress, None

    def _exchange_until(self, is_done: Callable[[Outcome], bool], is_busy: bool, aim: str) -> None:
        failures = 0
        while True:
            self._start(is_busy, is_late=False)
            outcome = self._conclude()
            if not outcome.has_failed and is_done(outcome):
                return
            failures = (failures + 1) * outcome.has_failed
            if failures == _MOST_FAILURES:
                raise ConnectionError(
                    f"could not {aim} in {failures} tries; the last failed because "
                    f"{outcome.cause}. Check that the lighthouse runs, and that enough sites do"
                )

    @torch.no_grad()
    def _start(self, is_busy: bool, is_late: bool) -> None:
        """Starts the next fragment's exchange. Unless it `is_late`, that has ended on return."""
        rounds, progress, params = self._rounds, self.progress, self._params
        inner.flush(self._optimizer)
        for entry in rounds.entries:
            entry.require_fit(params[entry.number])
            entry.rebind(params[entry.number])
        turn = rounds.turn
        if progress.unsent[turn]:
            self._require_finite_weights()
        if not is_late:
            announce(rounds.scratch_bytes())
        weights = rounds.fragment.take_weights(is_late)
        steps, progress.unsent[turn] = progress.unsent[turn], 0
        is_busy = is_busy or any(progress.unsent)
        exchange = partial(rounds.exchange, weights, steps * self._weight, is_busy)
        try:
            self._background.start(exchange) if is_late else exchange()
        except BaseException:
            rounds.fragment.take_back()
            progress.unsent[turn] += steps
            raise
        progress.in_flight = steps

    @torch.no_grad()
    def _conclude(self) -> Outcome:
        rounds, progress, params = self._rounds, self.progress, self._params
        self.wait()
        turn, outcome = rounds.turn, rounds.conclude(partial(inner.flush, self._optimizer))
        steps, progress.in_flight, progress.rounds = progress.in_flight or 0, None, rounds.count
        if outcome.has_failed:
            progress.unsent[turn] += steps
            self.failures += 1
        if outcome.is_healed:
            sent, self._inner_state = self._inner_state, None
            if sent is not None:
                inner.load_from_a_peer(self._optimizer, sent)
            self.return_to_anchors()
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
        weights = list(map(flat_weights, self._rounds.fragment.entries))
        squares = sum_squares(weights, weights[0].device).item() if weights else 0.0
        if not self._rounds.site.any(not math.isfinite(squares))[0]:
            self._resets_in_a_row = 0
            return
        self.return_to_anchors()
        inner.forget_state(self._optimizer)
        self.resets, self._resets_in_a_row = self.resets + 1, self._resets_in_a_row + 1
        message = (
            f"after step {self.progress.steps} this rank's weights held an inf or NaN, so it has "
            "gone back to the anchors, with fresh optimizer state. Lower the rate, or clip"
        )
        if self._resets_in_a_row >= _MOST_FAILURES:
            raise FloatingPointError(f"{message}. That has happened {_MOST_FAILURES} times running")
        warnings.warn(message, stacklevel=2)

    def return_to_anchors(self) -> None:
        rounds, params = self._rounds, self._params
        for fragment in rounds.fragments:
            fragment.return_to_anchors()
        rounds.site.pass_on(params[number] for number in rounds.numbers)
        self.progress.unsent = [0] * len(rounds.fragments)

    def _state_to_heal(self) -> Saved:
        with self.stepping:
            of_inner = inner.state_for_a_peer(self._optimizer, goes_on=self._is_late)
        shared = checkpoint.save_shared(self._rounds)
        return {"settings": self._rounds.settings_in_words(), "inner": of_inner, "shared": shared}

    def _heal(self, saved: Saved) -> None:
        """With `overlap` this runs beside training, so what a step uses is left for `_conclude`."""
        rounds = self._rounds
        for theirs, ours in zip(saved["settings"], rounds.settings_in_words(), strict=True):
            if theirs != ours:
                raise ValueError(f"the other sites have {theirs}, but this one has {ours}")
        checkpoint.read_shared(rounds, saved["shared"], self._params)()
        rounds.outcome.is_healed, self._inner_state = True, saved["inner"]
