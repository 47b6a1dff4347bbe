"""What all exchanges share: the tensors of the step under way, the vote, seeds and counts."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from scrimp import _ops
from scrimp.distributed._checkpoint.spec import Counts
from scrimp.distributed._comm.communicator import agree
from scrimp.distributed._comm.mesh import Mesh
from scrimp.distributed._exchange.table import ShardTable
from scrimp.optim._streaming import sum_squares


@dataclass(frozen=True)
class Vote:
    is_finite: bool
    is_own_finite: bool
    used: frozenset[int]
    """The parameters that any replica submitted a tensor for."""
    squares: dict[int | None, float]
    """This rank's sum of squares, for each label that it submitted under."""


class Exchange(ABC):
    """Averages a tensor for each parameter over the replicas, and carries what its codec loses.

    It does not know what the tensors mean, so they may be gradients or changes of the weights. It
    owns the table with its residuals, the counts, and the tensors until they have been sent. Every
    replica gets the same bits, and `counts` stays the same on all.

    A step is `submit`, once or more, then `vote`, and then `average` if the vote passed. Nothing
    can be saved or loaded in the middle of that.
    """

    _pending: dict[int, Tensor | None]
    """This step's tensors. None stands for one that has been sent, or is not coming."""
    _submitted: set[int]
    _squares: list[tuple[int | None, Tensor]]
    _scale: float | Tensor

    def __init__(
        self, mesh: Mesh, table: ShardTable, warmup_steps: int, sends_early: bool = False
    ) -> None:
        """`sends_early` allows `send_ready`, and has to be the same on every rank."""
        self._sends_early = sends_early
        self.mesh, self.comm, self._warmup_steps = mesh, mesh.comm, warmup_steps
        self._end_step()
        self.restart(table, Counts())

    def restart(self, table: ShardTable, counts: Counts) -> None:
        """Goes on from a checkpoint. Whatever the last step still had on its way is dropped."""
        self.require_idle("loading")
        self.table, self.counts = table, counts
        self._packet_bytes = self._plain_bytes = 0
        self._last_squares: float | Tensor = 0.0
        self._end_step()

    @property
    def is_idle(self) -> bool:
        return not self._pending

    def require_idle(self, action: str) -> None:
        if not self.is_idle:
            raise RuntimeError(f"gradients are on their way; call step() before {action}")

    def submit(
        self, tensors: Mapping[int, Tensor], scale: float | Tensor = 1.0, label: int | None = 0
    ) -> None:
        """Takes contiguous tensors, in memory order. They must not change until they are sent.

        `scale` multiplies all that has yet to be sent, and undoes a loss scale. The vote reports a
        sum of squares for each `label`. A parameter with no tensor counts as zeros.
        """
        self._before_submit()
        self._scale = scale
        if tensors:
            squares = sum_squares(list(tensors.values()), self.table.device)
            self._squares.append((label, squares if _is_one(scale) else squares * scale**2))
            self._pending.update(tensors)
            self._submitted.update(tensors)

    def omit(self, numbers: Iterable[int]) -> None:
        """Says that no tensor is coming for these, so that their buckets need not wait."""
        self._pending = dict.fromkeys(numbers) | self._pending

    def send_ready(self) -> None:
        """Starts sending, ahead of the vote, whatever an exchange of this kind can."""
        return

    def vote(
        self,
        count: int,
        prepare: Callable[[], list[str]],
        common_facts: Sequence[str] = (),
        found_inf: Tensor | None = None,
    ) -> Vote:
        """Has all ranks agree on the step. The host waits for the device here, and only here.

        `prepare` may submit more, and returns facts that the replicas must share. If it raises on
        any rank, or facts differ, the step ends and every rank raises. If a tensor is not finite,
        or a scaler's `found_inf` is set, the step ends and counts as skipped. There are `count`
        parameters, some of which may not be in the table yet.
        """
        self._before_submit()
        facts, error = [], None
        try:
            self.table.require_state()
            facts = prepare()
        except Exception as caught:
            error = caught
        self._before_vote()
        readings = [squares for _, squares in self._squares]
        # A scaler that saw no gradient gives the number 0.
        if isinstance(found_inf, Tensor):
            readings.append(torch.where(found_inf.sum() > 0, math.inf, 0.0).double())
        if isinstance(self._scale, Tensor):
            readings.append(self._scale)
        try:
            used, is_finite, values = agree(
                self.mesh.comms,
                [*facts, self.table.description, self.table.columns.description],
                error,
                bytes(map(self._submitted.__contains__, range(count))),
                common_facts=[*common_facts, f"taken {self.counts.steps} steps"],
                readings=torch.stack(readings) if readings else None,
            )
        except Exception:
            self._abandon()
            raise
        squares: dict[int | None, float] = {}
        for (label, _), value in zip(self._squares, values, strict=False):
            squares[label] = squares.get(label, 0.0) + value
        if isinstance(self._scale, Tensor):
            self._scale = values[-1]
        if is_finite:
            self._last_squares = sum(squares.values())
        else:
            self.counts = replace(self.counts, skipped_steps=self.counts.skipped_steps + 1)
            self._abandon()
        numbers = frozenset(itertools.compress(range(count), used))
        return Vote(is_finite, math.isfinite(sum(values)), numbers, squares)

    @abstractmethod
    def average(self, used: Collection[int], outputs: Mapping[int, Tensor]) -> None:
        """Writes the estimate of each mean, at the scale that was submitted, and ends the step."""

    @contextmanager
    def ending_on_error(self) -> Iterator[None]:
        """Ends the step if the block raises, so that its packets are never taken for a result."""
        try:
            yield
        except BaseException:
            self._end_step()
            raise

    def drop_residuals(self) -> None:
        for residual in self.table.residuals():
            residual.zero_()

    @property
    def _is_warm(self) -> bool:
        """Whether the first steps, which travel uncompressed, are over."""
        return self.counts.steps >= self._warmup_steps

    def _before_submit(self) -> None:
        """Raises, on every rank, if nothing may be sent."""
        return

    def _before_vote(self) -> None:
        """Starts any collectives that other ranks may have started already."""
        return

    def _count_step(self, packet_bytes: int, plain_bytes: int) -> None:
        """Called once the tensors have left. The seeds move on."""
        self.counts, self._pending = replace(self.counts, steps=self.counts.steps + 1), {}
        self._packet_bytes += packet_bytes
        self._plain_bytes += plain_bytes

    def _abandon(self) -> None:
        self._end_step()

    def _end_step(self) -> None:
        self._pending, self._submitted, self._squares, self._scale = {}, set(), [], 1.0

    @property
    def _buffer_bytes(self) -> int:
        return 0

    @staticmethod
    def stats(exchanges: Sequence["Exchange"]) -> dict[str, float]:
        """This rank's counts, for exchanges that share a communicator."""
        comm = exchanges[0].comm
        entries = [entry for each in exchanges for entry in each.table.params.values()]
        residuals = [residual for each in exchanges for residual in each.table.residuals()]
        # Without a residual, nothing records what a lossy codec lost.
        error = 0.0 if all(entry.route.up.lossless for entry in entries) else math.nan
        if residuals:
            owed = _ops.sum_squares(residuals, residuals[0].device).item()
            squares = sum(float(each._last_squares) for each in exchanges)
            error = owed and math.sqrt(owed / (squares or math.nan))
        packet_bytes = sum(each._packet_bytes for each in exchanges)
        plain_bytes = sum(each._plain_bytes for each in exchanges)
        return {
            "steps": max(each.counts.steps for each in exchanges),
            "skipped_steps": max(each.counts.skipped_steps for each in exchanges),
            "bytes_sent": comm.bytes_sent,
            "compression_ratio": plain_bytes / packet_bytes if packet_bytes else 1.0,
            "seconds_waited": comm.seconds_waited,
            "relative_error": error,
            "state_bytes": sum(_bytes_in(entry.state) for entry in entries),
            "buffer_bytes": sum(each._buffer_bytes for each in exchanges),
        }


def _is_one(scale: float | Tensor) -> bool:
    return not isinstance(scale, Tensor) and scale == 1


def _bytes_in(value: object) -> int:
    if isinstance(value, dict):
        # A list, since a double buffer's thread may be adding to the dict.
        return sum(map(_bytes_in, list(value.values())))
    return value.nbytes if isinstance(value, Tensor) else 0
