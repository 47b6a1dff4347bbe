"""The striped two-stage exchange of Seide et al. Buckets leave in one order on every rank."""

import math
from collections.abc import Collection, Container, Iterator
from typing import Protocol

import torch
from torch import Tensor

from scrimp import _ops
from scrimp.distributed import _stats
from scrimp.distributed._bucket import Bucket, Offer, Run
from scrimp.distributed._ledger import Ledger
from scrimp.distributed._link import Link
from scrimp.distributed._recipe import UNCOMPRESSED


class Owner(Protocol):
    """What happens between the two stages, and after them."""

    def write_updates(self, gradients: Run, updates: Run) -> None: ...

    def apply(self, updates: Run) -> None: ...


class Exchange:
    def __init__(self, ledger: Ledger, link: Link, warmup_steps: int) -> None:
        self.ledger, self.link, self.warmup_steps = ledger, link, warmup_steps
        self.steps = self.skips = 0
        self.offers: dict[int, Offer | None] = {}
        """This step's gradients. Those that have left become None, so that they can be freed."""
        self.packet_bytes = self.plain_bytes = 0
        self.gradient_squares = math.nan
        self.last_clips: list[float] = []
        self.is_agreed = False
        self._buckets: list[Bucket] = []
        self._sent: list[Bucket] = []
        self._next = 0

    @property
    def seed(self) -> int:
        """Different for each step and each rank, with one more for the way back."""
        return self.steps * (self.link.world_size + 1) + self.link.rank

    @property
    def owner_seed(self) -> int:
        return self.seed - self.link.rank + self.link.world_size

    def facts(self) -> list[str]:
        """What decides the size of every collective."""
        return [
            f"taken {self.steps} steps",
            f"placements {self.ledger.placements} in buckets of {self.ledger.bucket_size}",
        ]

    def prepare_buckets(self) -> None:
        """Brings the buckets that have not left in line with the ledger and the warm-up."""
        members, is_warm = self.ledger.members, self.steps >= self.warmup_steps
        routes = {n: m.route if is_warm else UNCOMPRESSED for n, m in members.items()}
        for i in range(self._next, len(self.ledger.buckets)):
            if i == len(self._buckets) or not self._buckets[i].routes.items() <= routes.items():
                bucket = Bucket(self.ledger.buckets[i], members, routes, self.link)
                self._buckets[i : i + 1] = [bucket]

    def send_offered(self, used: Container[int] | None = None) -> None:
        """Sends the next buckets whose gradients are all offered, except wholly unused ones."""
        while self._next < len(self._buckets):
            bucket = self._buckets[self._next]
            if not bucket.routes.keys() <= self.offers.keys():
                return
            if used is None or any(number in used for number in bucket.routes):
                bucket.send_gradients(self.offers, self.seed)
                self._sent.append(bucket)
            self._next += 1
            later = self._buckets[self._next].routes if self._next < len(self._buckets) else {}
            # A parameter's pieces lie in consecutive buckets.
            self.offers |= dict.fromkeys(bucket.routes.keys() - later.keys())

    def received(self, used: Container[int]) -> Iterator[Run]:
        for bucket in self._sent:
            yield from bucket.gradients(used)

    def share_of_norm(
        self, counted: Collection[int], own_squares: float, device: torch.device
    ) -> Tensor:
        """This rank's term of the mean gradient's squared norm, without the noise of decoding.

        The ranks' errors are independent, so they inflate only each rank's own square, and not the
        products between ranks. Each rank knows its own square exactly, so that takes its place.
        """
        ranks = self.link.world_size
        routes = {n: route for bucket in self._sent for n, route in bucket.routes.items()}
        is_noisy = not all(route.up.lossless for n, route in routes.items() if n in counted)
        total = torch.full(
            (), is_noisy * own_squares / ranks**2, dtype=torch.float64, device=device
        )
        for run in self.received(counted):
            sizes = [piece.size for piece in run.pieces]
            total += _ops.mean_squares(*run.for_kernels(), sizes, cross_terms_only=is_noisy)
        return total

    def count_step(self) -> None:
        """Call when all gradients have left. The seeds move on."""
        self.steps, self.offers = self.steps + 1, {}
        self.packet_bytes += sum(bucket.packet_bytes for bucket in self._sent)
        self.plain_bytes += sum(bucket.plain_bytes for bucket in self._sent)

    def send_updates(self, owner: Owner, used: Container[int]) -> None:
        """Runs the second stage. A bucket travels while the kernels work on the next."""
        for bucket in self._sent:
            bucket.send_updates(used, owner.write_updates)

    def updates(self, used: Container[int]) -> Iterator[Run]:
        for bucket in self._sent:
            yield from bucket.updates(used)

    def apply_updates(self, owner: Owner, used: Container[int]) -> None:
        for run in self.updates(used):
            owner.apply(run)
        self._reset()

    def wait(self) -> None:
        for bucket in self._sent:
            bucket.wait()

    def abandon(self) -> None:
        """Ends a step not taken. What was encoded cannot be undone: its residual goes."""
        self.wait()
        if self._sent:
            self.drop_residuals()
        self._reset()

    def follow_clips(self, clips: list[float]) -> None:
        """Clips a spike's residual too, which the next steps would otherwise apply in full."""
        before, self.last_clips = self.last_clips + [1.0] * len(clips), clips
        for member in self.ledger.members.values():
            ratio = clips[member.group] / before[member.group]
            if ratio < 0.5 and "residual" in member.state:
                member.state["residual"].mul_(ratio)

    def drop_residuals(self) -> None:
        for residual in self.ledger.residuals():
            residual.zero_()

    def stats(self) -> dict[str, float]:
        members = self.ledger.members.values()
        is_lossless = all(member.route.up.lossless for member in members)
        error = _stats.relative_error(
            self.ledger.residuals(), self.gradient_squares, is_lossless=is_lossless
        )
        return {
            "steps": self.steps,
            "skipped_steps": self.skips,
            "bytes_sent": self.link.bytes_sent,
            "compression_ratio": _stats.compression_ratio(self.plain_bytes, self.packet_bytes),
            "seconds_waited": self.link.seconds_waited,
            "relative_error": error,
            "state_bytes": sum(_bytes_in(member.state) for member in members),
            "buffer_bytes": sum(bucket.buffer_bytes for bucket in self._buckets),
        }

    def _reset(self) -> None:
        self.offers, self._sent, self._next = {}, [], 0


def _bytes_in(value: object) -> int:
    if isinstance(value, dict):
        # A list, since a double buffer's thread may be adding to it.
        return sum(map(_bytes_in, list(value.values())))
    return value.nbytes if isinstance(value, Tensor) else 0


def write_values(values: list[Tensor], updates: Run, seed: int, *, carries: bool = True) -> None:
    """Encodes an owner's fp32 results with its residual, for any codec."""
    updates.codec._write(updates.encode_call(values, owner_residuals(updates, carries), seed))


def owner_residuals(updates: Run, carries: bool) -> list[Tensor]:
    if not (carries and updates.carries("owner_residual")):
        return []
    return [member.state["owner_residual"][piece.owned_span] for piece, member in updates]
