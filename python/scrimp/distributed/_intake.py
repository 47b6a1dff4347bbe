"""Takes in a step's gradients, and has the ranks vote on whether the step is taken."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from scrimp.distributed._agreement import agree
from scrimp.distributed._exchange import Exchange
from scrimp.distributed._team import Team
from scrimp.optim._streaming import sum_squares


@dataclass
class Verdict:
    is_finite: bool
    is_own_finite: bool
    used: set[int]
    """The parameters that any rank has a gradient for."""
    group_squares: dict[int, float]
    """This rank's sum of squared gradients, for each group, without the copies."""


class Intake:
    def __init__(self, exchange: Exchange, team: Team, device: torch.device) -> None:
        self.exchange, self.team, self.device = exchange, team, device
        self.copies: set[int] = set()
        """The parameters that another part of a divided model counts in the norm."""
        self.present: set[int] = set()
        self._squares: list[tuple[int | None, float, Tensor]] = []

    def agree_on_layout(self) -> None:
        """Call before sending ahead of the vote. Unequal packets would abort the process."""
        if not self.exchange.is_agreed:
            agree(self.exchange.link, self.device, self.exchange.facts())
            self.exchange.is_agreed = True

    def take(self, gradients: Mapping[int, Tensor], scale: float) -> None:
        """Offers members' gradients to the exchange."""
        members = self.exchange.ledger.members
        flats = {number: members[number].flat(gradient) for number, gradient in gradients.items()}
        self.take_flat(flats, {number: members[number].group for number in flats}, scale)

    def take_flat(
        self, flats: Mapping[int, Tensor], groups: Mapping[int, int], scale: float
    ) -> None:
        by_group: dict[int | None, list[Tensor]] = {}
        for number, flat in flats.items():
            by_group.setdefault(None if number in self.copies else groups[number], []).append(flat)
        for group, tensors in by_group.items():
            self._squares.append((group, scale, sum_squares(tensors, self.device)))
        self.exchange.offers |= {number: (flat, scale) for number, flat in flats.items()}
        self.present |= flats.keys()

    def take_missing(self, numbers: Collection[int]) -> None:
        self.exchange.offers = dict.fromkeys(numbers) | self.exchange.offers

    def vote(
        self,
        count: int,
        facts: list[str],
        error: Exception | None,
        common_facts: Sequence[str] = (),
        *,
        found_inf: bool = False,
    ) -> Verdict:
        """Waits for the device and the other ranks. On any rank's error, the step is abandoned."""
        (entries, self._squares), (present, self.present) = (
            (self._squares, []),
            (self.present, set()),
        )
        values = torch.stack([total for *_, total in entries]).tolist() if entries else []
        squares: dict[int | None, float] = {}
        for (group, scale, _), value in zip(entries, values, strict=True):
            squares[group] = squares.get(group, 0.0) + value * scale**2
        is_finite = math.isfinite(sum(squares.values())) and not found_inf
        flags = bytes([not is_finite, *(number in present for number in range(count))])
        try:
            any_bad, *is_used = self.team.agree(
                self.device,
                [*facts, *self.exchange.facts()],
                error,
                flags,
                common_facts=[*common_facts, f"taken {self.exchange.steps} steps"],
                common_flags=1,
            )
        except Exception:
            self.exchange.abandon()
            raise
        if any_bad:
            self.exchange.skips += 1
            self.exchange.abandon()
        else:
            self.exchange.gradient_squares = sum(squares.values())
        used = {number for number, flag in enumerate(is_used) if flag}
        counted = {group: value for group, value in squares.items() if group is not None}
        return Verdict(not any_bad, is_finite, used, counted)
