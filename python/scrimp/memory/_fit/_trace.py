"""What is remembered of a step: numbers and no tensors. The planner's graph is built from it."""

import math
from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from scrimp import _planner
from scrimp._planner import ABSENT, RAW
from scrimp.memory._fit._costs import Costs, OpCost
from scrimp.memory._fit._gradients import gradient_levels
from scrimp.memory._fit._nodes import NodeFacts, Sink
from scrimp.memory._fit._records import Value
from scrimp.memory._fit._stash import Stasher
from scrimp.memory._tolerance import Tolerance

# The host's time to rebuild an op's arguments and call it.
REPLAY_SECONDS = 3e-5
_TAPE_BYTES_PER_OP = 2048
NO_LOSS = Tolerance.NONE, 0


@dataclass
class Setting:
    """What all the steps of one plan share."""

    device: torch.device
    costs: Costs
    stasher: Stasher
    names: dict[int, str]
    """Of the modules, by identity."""
    reserve: int = 0
    """Memory that offloaded weights take while they travel."""
    new_gradient_bytes: int = 0
    """Of the parameters that had no gradient when the model was last looked at."""


class TracedOp(NamedTuple):
    key: list[Any]
    inputs: list[int]
    is_replayable: bool
    cost: OpCost | None
    module: str
    region: int
    """Nonzero where the model saves through hooks of its own, as a checkpoint does."""

    @property
    def seconds(self) -> float:
        return self.cost.seconds if self.cost and self.cost.timings else 0.0

    @property
    def label(self) -> str:
        name = self.key[0].name if self.key[0] else "a custom kernel"
        return f"{name} in {self.module or 'the model'}"


class Stage(NamedTuple):
    base: int
    extra: int
    node: int
    """The one that sets its height."""


@dataclass(frozen=True)
class Situation:
    """What a plan starts from. The last three are given only once the forward is over."""

    new_gradients: tuple[bool, ...]
    pinned: Set[int]
    held_elsewhere: int = 0
    present: Sequence[int] | None = None
    replayable: Sequence[bool] | None = None
    uses: Sequence[list[int]] | None = None


@dataclass
class Trace:
    setting: Setting
    ops: list[TracedOp]
    values: list[Value]
    saves: list[tuple[int, int, int]]
    """For each: the ops before it, its value at that time or -1, and its element count."""
    save_stages: list[int]
    nodes: list[NodeFacts]
    sinks: list[Sink]
    losses: dict[int, tuple[Tolerance, int]]
    copied_state: int
    is_measured: bool
    is_repeatable: bool
    """False if it began late, or if a backward ran inside the forward."""
    has_run: bool = False
    pinned: frozenset[int] = frozenset()
    """What the program has been seen to hold during the backward."""
    held_elsewhere: int = 0
    uses: list[list[int]] = field(init=False)
    overwritten: set[int] = field(init=False)

    def __post_init__(self) -> None:
        self.uses = [[] for _ in range((self.nodes[-1].stage if self.nodes else 0) + 2)]
        for node in self.nodes:
            self.uses[node.stage] += {save.value for save in node.saves if save.value >= 0}
        self.overwritten = {value.overwrites for value in self.values}

    @property
    def fixed(self) -> int:
        """Memory that is in use throughout, and so is left out of the graph."""
        return self.copied_state + self.setting.reserve

    @property
    def tape_bytes(self) -> int:
        """About what a step's own records take of its device's memory."""
        return _TAPE_BYTES_PER_OP * len(self.ops) if self.setting.device.type == "cpu" else 0

    def situation(self) -> Situation:
        """Of a step that is about to begin."""
        new = tuple(sink.keeps_new_gradient() for sink in self.sinks)
        return Situation(new, self.pinned, self.held_elsewhere)

    def output_bytes(self) -> int:
        return sum(node.output_bytes for node in self.nodes)

    def own_bytes(self, stage: int) -> int:
        return sum(self.values[index].nbytes for index in self.uses[stage])

    def doubt(self, node: NodeFacts) -> int:
        """Less than was guessed, if nodes of its kind have needed less at other sizes."""
        if node.cost is None or node.cost.is_measured:
            return node.cost.doubt if node.cost else 0
        needed = self.setting.costs.doubt_needed.get(node.name)
        # A convolution's algorithm changes with its size.
        least = 1.0 if "Convolution" in node.name else 0.0
        return int(node.cost.doubt * (1 if needed is None else max(least, 1.25 * needed)))

    def stages(self, situation: Situation, budget: int, caution: float) -> list[Stage]:
        """A node not yet measured is allowed this share of the room that the budget leaves it."""
        stages = [Stage(0, 0, -1)] * len(self.uses)
        hidden = self._hidden_bytes()
        pinned = sum(self.values[index].nbytes for index in situation.pinned)
        levels = gradient_levels(self.nodes, self.sinks, situation.new_gradients)

        def raise_to(stage: int, base: int, extra: int, node: int) -> None:
            if base + extra >= sum(stages[stage][:2]):
                stages[stage] = Stage(base, extra, node)

        for index, (node, (before, highest)) in enumerate(zip(self.nodes, levels, strict=True)):
            base, extra = before + situation.held_elsewhere, node.cost.extra if node.cost else 0
            doubt = self.doubt(node)
            if node.op >= 0 and (region := self.ops[node.op].region):
                doubt += hidden[region] if extra < hidden[region] else hidden[region] // 4
            room = budget - base - extra - pinned - self.own_bytes(node.stage)
            doubt = doubt if caution == math.inf else min(doubt, int(caution * max(0, room)))
            raise_to(node.stage, base, extra + doubt, index)
            raise_to(node.stage + node.stage % 2, base, highest - before, index)
        return stages

    def _hidden_bytes(self) -> dict[int, int]:
        """For each checkpoint of the model's own, what its recomputation holds."""
        guessed: dict[int, int] = defaultdict(int)
        measured: dict[int, int] = defaultdict(int)
        for value in self.values:
            guessed[self.ops[value.op].region] += value.nbytes if value.overwrites < 0 else 0
        for node in self.nodes if self.has_run else ():
            if node.op >= 0 and node.cost and node.cost.is_measured:
                region = self.ops[node.op].region
                measured[region] = max(measured[region], node.cost.extra)
        return defaultdict(int, guessed | measured)

    def graph(
        self, situation: Situation, stages: Sequence[Stage], window: int, caution: float
    ) -> _planner.Graph:
        stasher = self.setting.stasher
        replayable = situation.replayable or [op.is_replayable for op in self.ops]
        ops = []
        for op, is_replayable in zip(self.ops, replayable, strict=True):
            scratch = op.cost.scratch if op.cost else 0
            if op.cost and not op.cost.is_measured:
                scratch = int(scratch * min(1.0, caution))
            ops.append((op.seconds + REPLAY_SECONDS, scratch, is_replayable, op.inputs))
        values = []
        for index, value in enumerate(self.values):
            is_final = index not in self.overwritten
            if situation.present is not None:
                present = situation.present[index]
            else:
                present = RAW if is_final or not replayable[value.op] else ABSENT
            loss = self.losses.get(index, NO_LOSS)
            prices = stasher.prices(value, loss, window) if is_final or situation.present else {}
            released = len(self.ops) if value.released is None else value.released
            is_pinned = index in situation.pinned
            values.append(
                (value.nbytes, value.op, value.overwrites, released, is_pinned, present, prices)
            )
        uses = situation.uses or self.uses
        rows = [(base, extra, used) for (base, extra, _), used in zip(stages, uses, strict=True)]
        link = window, stasher.seconds_per_swapped_byte
        return _planner.Graph(ops, values, rows, *link, resumed=situation.present is not None)

    def unplanned_peak(self, situation: Situation) -> int:
        """As far as is certain, so that a share of it errs on the low side."""
        whole = Situation(situation.new_gradients, situation.pinned, situation.held_elsewhere)
        return (
            self.graph(whole, self.stages(whole, 0, 0), 0, 0).unplanned_peak()
            + self.setting.reserve
        )
