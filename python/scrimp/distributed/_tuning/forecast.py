"""Step time against the number of ranks, from measured costs. Plain arithmetic."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Real

from scrimp._numbers import whole_numbers
from scrimp._table import aligned
from scrimp.distributed._local.optimizer import DEFAULT_FRAGMENTS

_RANKS = tuple(2**power for power in range(1, 11))
# Less than this is within the forecast's own error.
_WORTHWHILE = 1.2
# The lengths of a round that are recommended, and the share of a step that its traffic may take.
_ROUNDS, _SMALL_SHARE = (16, 30, 60, 125, 250, 500), 0.1


@dataclass(frozen=True)
class LinkSpeed:
    """A link, measured or supposed.

    Args:
        bytes_per_second: what each rank can send while all do.
        latency: the seconds that each other rank adds to a collective.
        overlap: the share of the traffic's time that leaves the processor free, from 0 to 1.
        packet_bytes_per_second: the speed for compressed messages, if it differs.
    """

    bytes_per_second: float
    latency: float = 50e-6
    overlap: float = 1.0
    packet_bytes_per_second: float | None = None

    def __post_init__(self) -> None:
        speeds = self.speed(compressed=False), self.speed(compressed=True)
        is_real = all(isinstance(value, Real) for value in (*speeds, self.latency, self.overlap))
        if not (
            is_real and min(speeds) > 0 and 0 <= self.latency < math.inf and 0 <= self.overlap <= 1
        ):
            raise ValueError(
                f"got {self}; the speed must be above 0, the latency from 0 up, and the overlap "
                "from 0 to 1"
            )

    def speed(self, *, compressed: bool) -> float:
        """The bytes a second, for traffic that is `compressed` or for traffic that is not."""
        own = self.packet_bytes_per_second if compressed else None
        return self.bytes_per_second if own is None else own


@dataclass(frozen=True)
class StepCosts:
    """The measured work of one rank in a step of `ShardedOptimizer`, under one codec.

    Attributes:
        encode: the seconds to encode the gradients.
        decode: the seconds for an owner to decode. On K ranks it reads K packets for a K-th of the
            model, so this is the same for any K.
        update: the seconds to step and to encode the update, for the whole model. The ranks share
            this work.
        apply: the seconds to add the update to the weights.
        per_rank: the seconds of bookkeeping that each further rank adds.
        packet_bytes: the bytes of the whole model's packets, in both directions together.
        buckets: how many buckets they travel in.
    """

    encode: float
    decode: float
    update: float
    apply: float
    per_rank: float
    packet_bytes: float
    buckets: int


@dataclass(frozen=True)
class Prediction:
    """The modelled seconds of one step, and where they go.

    Attributes:
        compute: the forward and backward.
        kernels: the encoding, the decoding and the optimizer.
        decode: the part of `kernels` in which an owner decodes all ranks' packets.
        bandwidth: the time that the bytes take on the link.
        latency: the time that the messages take however short they are.
        hidden: the part of `bandwidth` and `latency` that runs behind the processor's work.
    """

    compute: float
    kernels: float
    decode: float
    bandwidth: float
    latency: float
    hidden: float

    @property
    def seconds(self) -> float:
        """The whole step."""
        return self.compute + self.kernels + self.bandwidth + self.latency - self.hidden

    @property
    def limit(self) -> str:
        """The name of the largest part."""
        return max(("compute", "kernels", "bandwidth", "latency"), key=lambda n: getattr(self, n))


@dataclass(frozen=True)
class Advice:
    """How to train over a link, as `Forecast.recommend` returns it.

    Attributes:
        method: `"exact"`, `"one bit"` or `"local steps"`.
        seconds: the modelled time of an average step.
        every: the `every` to give `LocalSteps`, or None for the other methods.
        overlap: the `overlap` to give `LocalSteps`.
    """

    method: str
    seconds: float
    every: int | None = None
    overlap: bool = False

    def __str__(self) -> str:
        if self.every is not None:
            return f"LocalSteps(optimizer, every={self.every}{', overlap=True' * self.overlap})"
        return "exact traffic" if self.method == "exact" else "ShardedOptimizer, at one bit a step"


@dataclass(frozen=True)
class Forecast:
    """What `will_it_pay` returns. Print it, or ask it about other clusters.

    Its answers are modelled. It supposes that every rank has a processor and a link of its own,
    like the measured ones. It is about time alone: a larger batch, or compression, may need more
    steps. "Exact" stands for `ShardedOptimizer` with `codec=Exact()` and no overlap, which DDP
    beats by up to the time of a backward.

    Two costs do not shrink as ranks are added, and once either dominates, more ranks need a larger
    batch. One is latency, since a collective among K ranks has K - 1 messages; a larger
    `bucket_size` means fewer collectives. The other is the owner's decoding.

    `dataclasses.replace` gives the forecast for another `link` or `batch_size`.

    Attributes:
        measured_ranks: how many ranks took the measurements.
        batch_size: the rows of all ranks together.
        seconds_per_row: what each row adds to a forward and backward.
        seconds_per_batch: what a forward and backward take however few the rows.
        link: the link, as it was measured or supposed.
        exact: the costs of a step without compression.
        compressed: the costs of a step with it.
    """

    measured_ranks: int
    batch_size: int
    seconds_per_row: float
    seconds_per_batch: float
    link: LinkSpeed
    exact: StepCosts
    compressed: StepCosts

    def __post_init__(self) -> None:
        whole_numbers(1, batch_size=self.batch_size)

    def predict(
        self,
        ranks: int,
        *,
        compressed: bool = True,
        double_buffer: bool = False,
        rows: int | None = None,
    ) -> Prediction:
        """One step of `ShardedOptimizer`.

        Args:
            ranks: the number of ranks.
            compressed: False for exact traffic.
            double_buffer: whether the traffic runs behind the next batch's compute.
            rows: the rows on each rank. By default the ranks share `batch_size`.
        """
        whole_numbers(1, ranks=ranks, rows=1 if rows is None else rows)
        costs = self.compressed if compressed else self.exact
        rows = rows or -(-self.batch_size // ranks)
        compute = self.seconds_per_batch + rows * self.seconds_per_row
        kernels = costs.encode + costs.decode + costs.update / ranks + costs.apply
        kernels += costs.per_rank * max(ranks - 2, 0)
        bandwidth = (
            costs.packet_bytes * (ranks - 1) / ranks / self.link.speed(compressed=compressed)
        )
        # Two collectives for each bucket, and the vote, which is worth two.
        latency = 2 * (costs.buckets + 1) * (ranks - 1) * self.link.latency
        # All buckets but one travel while the kernels work on another.
        cover = kernels * (1 - 1 / costs.buckets) + compute * double_buffer
        traffic = bandwidth + latency * costs.buckets / (costs.buckets + 1)
        hidden = self.link.overlap * min(cover, traffic)
        return Prediction(compute, kernels, costs.decode, bandwidth, latency, hidden)

    def predict_local(
        self, ranks: int, every: int, *, overlap: bool = False, rows: int | None = None
    ) -> Prediction:
        """One step of `LocalSteps`, with its share of a round's exchange.

        Args:
            ranks: the number of ranks.
            every: the steps in a round.
            overlap: whether fragments travel while training goes on.
            rows: the rows on each rank. By default the ranks share `batch_size`.
        """
        whole_numbers(1, every=every)
        costs, whole = self.compressed, self.predict(ranks, rows=rows)
        # Each rank steps all the weights, and the outer step is about as much work again.
        kernels = self.exact.update + (whole.kernels + self.exact.update) / every
        # A fragment takes three messages in turn, which go to all the other ranks at once.
        latency = (
            3 * (DEFAULT_FRAGMENTS if overlap else 1) * self.link.latency * (ranks > 1) / every
        )
        bandwidth = whole.bandwidth / every
        hidden = overlap * self.link.overlap * min(whole.compute + kernels, bandwidth + latency)
        return Prediction(whole.compute, kernels, costs.decode / every, bandwidth, latency, hidden)

    def recommend(self, ranks: int, *, rows: int | None = None) -> Advice:
        """Chooses between exact traffic, one bit a step, and local steps.

        Each has to be 1.2 times as fast as those before it. Local steps get the least `every`, from
        16 to 500, that leaves the link at most a tenth of the time.

        Args:
            ranks: the number of ranks.
            rows: the rows on each rank. By default the ranks share `batch_size`.
        """
        exact, one_bit = (self.predict(ranks, compressed=c, rows=rows) for c in (False, True))
        for every, overlap in itertools.product(_ROUNDS, (False, True)):
            local = self.predict_local(ranks, every, overlap=overlap, rows=rows)
            if local.bandwidth + local.latency - local.hidden <= _SMALL_SHARE * local.seconds:
                break
        if min(exact.seconds, one_bit.seconds) >= _WORTHWHILE * local.seconds:
            return Advice("local steps", local.seconds, every, overlap)
        if exact.seconds >= _WORTHWHILE * one_bit.seconds:
            return Advice("one bit", one_bit.seconds)
        return Advice("exact", exact.seconds)

    def speedup(self, ranks: int) -> float:
        """The exact step's time over the compressed one's, on that many `ranks`."""
        return self.predict(ranks, compressed=False).seconds / self.predict(ranks).seconds

    @property
    def best_ranks(self) -> float | None:
        """Seide et al.'s node count, at which half a batch's compute just covers its traffic.

        That is the work that the ranks share (half the batch's rows, and the optimizer), over the
        time by which the compressed traffic outlasts the kernels that every rank runs in full. It
        is None if those kernels take longer than the traffic.
        """
        costs = self.compressed
        shared = self.batch_size / 2 * self.seconds_per_row + costs.update
        fixed = costs.encode + costs.decode + costs.apply
        spare = costs.packet_bytes / self.link.speed(compressed=True) - fixed
        return shared / spare if spare > 0 else None

    def table(self, ranks: Iterable[int] | None = None, *, rows: int | None = None) -> str:
        """A table of the milliseconds that a step takes.

        Args:
            ranks: the numbers of ranks to show; by default, powers of two up to 1,024.
            rows: the rows on each rank. By default the ranks share `batch_size`.
        """
        if ranks is None:
            fitting = (count for count in _RANKS if rows or count <= self.batch_size)
            ranks = sorted({*fitting, self.measured_ranks})
        lines = [("ranks", "exact", "compressed", "gain", "double-buffered", "largest part")]
        for count in ranks:
            exact = self.predict(count, compressed=False, rows=rows).seconds
            ours = self.predict(count, rows=rows)
            doubled = self.predict(count, double_buffer=True, rows=rows).seconds
            times = _ms(exact), _ms(ours.seconds), f"{exact / ours.seconds:.2f}x", _ms(doubled)
            lines.append((str(count), *times, ours.limit))
        return "\n".join(aligned(lines))

    def __str__(self) -> str:
        ranks, link, best = max(self.measured_ranks, 2), self.link, self.best_ranks
        gain, advice = self.speedup(ranks), self.recommend(ranks)
        verdict = "pays" if gain >= _WORTHWHILE else "does not pay"
        latency = self._first(lambda step: step.latency > step.bandwidth)
        decode = self._first(lambda step: step.decode > step.compute - self.seconds_per_batch)
        return "\n".join(
            [
                f"Compression {verdict} on {ranks} ranks: {gain:.2f}x the speed of exact traffic.",
                f"The link: {link.bytes_per_second * 8e-6:,.0f} Mbit/s from each rank, and "
                f"{link.latency * 1e6:,.0f} us a message.",
                f"Recommended: {advice}, for a modelled {_ms(advice.seconds)} ms a step.",
                f"Modelled milliseconds a step, for {self.batch_size:,} rows in all:\n",
                self.table(),
                "\nSeide et al.'s best node count: "
                + ("none, as kernels outlast traffic." if best is None else f"{max(best, 1):.0f}."),
                f"Latency outweighs the compressed bytes {latency}.",
                f"The owner's decoding outweighs the compute for a rank's rows {decode}.",
            ]
        )

    def _first(self, holds: Callable[[Prediction], bool]) -> str:
        found = next((k for k in range(2, _RANKS[-1] + 1) if holds(self.predict(k))), None)
        return f"from {found} ranks" if found else f"nowhere up to {_RANKS[-1]:,} ranks"


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.{0 if seconds >= 0.1 else 1}f}"
