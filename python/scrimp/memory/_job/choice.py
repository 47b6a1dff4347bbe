"""Which exact measures a limit needs. This is arithmetic on measured sizes, and changes nothing."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

RISE = 1.06
"""How far memory rises under `fit`, as a multiple of its budget."""
HEADROOM = 12 << 20
"""For the loop's batches, and for what the allocator cannot hand back."""
LEAST_BUDGET = 16 << 20
"""On a CPU, `fit` bounds the process no more tightly than this."""

# Just above its floor a step recomputes most tensors many times, and offloading is faster.
_CLEAR_OF_FLOOR = 0.2


class Measure(Enum):
    """From the cheapest in time to the dearest."""

    BACKWARD = "stepping in the backward"
    LOSS = "a chunked loss"
    RECOMPUTATION = "recomputation"
    STATE = "offloaded optimizer state"
    WEIGHTS = "offloaded weights"


class StepPeaks(NamedTuple):
    floor: int
    """The lowest peak that recomputation gives the step."""
    unplanned: int
    """The step's peak without recomputation."""


@dataclass(frozen=True)
class Sizes:
    """A job's bytes, measured with the loss chunked if possible, and with gradients freed."""

    base: int
    """What the process holds between steps, with its resident weights and without the state."""
    gradients: int
    """Of the resident weights."""
    state: int
    """Of the optimizer, where that is not already told to offload it."""
    scratch: int
    """What the optimizer's step allocates."""
    streaming: int
    """What that would be with the state offloaded."""
    floor: int
    unplanned: int
    """These two are the `StepPeaks` without the gradients."""
    logits: int
    """What the step would need on top of that with a plain loss."""
    plans: int
    """What the plans for many shapes will come to hold."""
    between: int = 0
    """What an exchange takes between two steps, when the activations are gone."""
    keeping: StepPeaks | None = None
    """The step's peaks with the gradients, if none outlasts the optimizer's step."""

    def fixed(self, measures: Collection[Measure]) -> int:
        """What is in use beside the step, but for the gradients."""
        optimizer = self.streaming if Measure.STATE in measures else self.state + self.scratch
        return self.base + optimizer + self.plans + HEADROOM

    def need(self, measures: Collection[Measure], *, is_last_resort: bool = False) -> int:
        """Gradients that may accumulate count in full. Others take the activations' place."""
        gradients = 0 if Measure.BACKWARD in measures else self.gradients
        floor, step = self.floor + gradients, self.unplanned + gradients
        if gradients and self.keeping and not is_last_resort:
            floor, step = self.keeping
        step += 0 if Measure.LOSS in measures else self.logits
        if Measure.RECOMPUTATION in measures:
            step = min(step, floor + (0 if is_last_resort else int(_CLEAR_OF_FLOOR * self.floor)))
        rise = int(RISE * max(step, LEAST_BUDGET))
        return self.fixed(measures) + max(rise, self.between + (0 if self.keeping else gradients))


def cheapest(sizes: Sizes, allowed: Collection[Measure], limit: int) -> list[Measure] | None:
    """Adds measures in their order until the limit is met, and drops those that it then can.

    Weights are not among them, since a step with offloaded weights has to be measured anew.
    """
    order: list[Measure] = [
        each for each in Measure if each in allowed and each is not Measure.WEIGHTS
    ]
    ladder = itertools.accumulate(order, lambda rung, each: [*rung, each], initial=list[Measure]())
    chosen = next((rung for rung in ladder if sizes.need(rung) <= limit), None)
    if chosen is None:
        is_last_resort = Measure.WEIGHTS not in allowed
        return order if sizes.need(order, is_last_resort=is_last_resort) <= limit else None
    # Offloaded state may have made room for all the activations.
    rest: list[Measure] = [each for each in chosen if each is not Measure.RECOMPUTATION]
    return rest if sizes.need(rest) <= limit else chosen
