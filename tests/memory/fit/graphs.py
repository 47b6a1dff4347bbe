"""Graphs for the planner, and two judges that share no code with it."""

import heapq
import itertools
import random
from dataclasses import dataclass, field

from scrimp import _planner as planner


@dataclass
class Step:
    """Op i makes value i."""

    sizes: list
    seconds: list
    inputs: list
    stages: list
    """For each: the bytes of gradients, the bytes that it adds, and the values that it uses."""
    scratch: list = None
    fixed: set = field(default_factory=set)
    """Ops that cannot be replayed."""
    stashes: dict = field(default_factory=dict)

    def __post_init__(self):
        self.scratch = self.scratch or [0] * len(self.sizes)
        self.released = list(range(len(self.sizes)))
        for op, inputs in enumerate(self.inputs):
            for value in inputs:
                self.released[value] = op

    def graph(self):
        ops, values = [], []
        for i, size in enumerate(self.sizes):
            ops.append((self.seconds[i], self.scratch[i], i not in self.fixed, self.inputs[i]))
            stashes = self.stashes.get(i, {})
            values.append((size, i, -1, self.released[i], False, planner.RAW, stashes))
        return planner.Graph(ops, values, self.stages)

    def bytes_of(self, values):
        return sum(self.sizes[value] for value in values)

    def forward_peak(self, kept, stashed=()):
        """`stashed` has pairs of a value and its smaller size."""
        return max(
            self.scratch[op]
            + self.bytes_of(v for v in range(op + 1) if v in kept or self.released[v] >= op)
            + sum(size for value, size in stashed if self.released[value] <= op)
            for op in range(len(self.sizes))
        )


def chain(length, size=1):
    stages = [(0, 0, [value]) for value in reversed(range(length))]
    return Step([size] * length, [1.0] * length, [[], *([i] for i in range(length - 1))], stages)


def random_step(length, seed, *, reach=3, with_options=False):
    chance = random.Random(seed)
    inputs = [
        sorted({op - 1, chance.randrange(max(0, op - reach), op)}) if op else []
        for op in range(length)
    ]
    stages = [
        (
            chance.randint(0, 3),
            chance.randint(0, 3),
            chance.choice([[op], inputs[op], inputs[op][:1]]),
        )
        for op in reversed(range(length))
    ]
    sizes = [chance.randint(1, 9) for _ in range(length)]
    seconds = [float(chance.choice([1, 1, 2, 10, 25])) for _ in range(length)]
    step = Step(sizes, seconds, inputs, stages, [chance.randint(0, 2) for _ in range(length)])
    for value in range(length) if with_options else ():
        if chance.random() < 0.05:
            step.fixed.add(value)
        form = chance.choice([planner.PACKED, planner.SWAPPED, planner.LOSSY, None, None, None])
        if form is not None:
            step.stashes[value] = {form: (sizes[value] // 4, chance.random(), chance.random())}
    return step


def execute(step, result):
    """The peak and seconds of the result's schedule. It fails if that reads what is not there."""
    forms = dict(enumerate(result.forms()))
    live = {value for value, form in forms.items() if form == planner.RAW}
    stashed = {v: step.stashes[v][form] for v, form in forms.items() if form > planner.RAW}
    peak = step.forward_peak(live, [(value, stash[0]) for value, stash in stashed.items()])
    seconds, stage, inexact = sum(stash[1] for stash in stashed.values()), 0, set()
    for action, target, _ in result.instructions():
        extra = 0
        if action == planner.FORWARD:
            continue
        if action == planner.FREE:
            live.remove(target)
            inexact.discard(target)
            continue
        if action == planner.DISCARD:
            del stashed[target]
            continue
        base = step.stages[stage][0]
        if action == planner.LOAD:
            live.add(target)
            seconds += stashed[target][2]
            inexact |= {target} if forms[target] == planner.LOSSY else set()
        elif action == planner.REPLAY:
            assert target not in step.fixed and live - inexact >= set(step.inputs[target])
            live.add(target)
            seconds, extra = seconds + step.seconds[target], step.scratch[target]
        else:
            assert (action, target) == (planner.STAGE, stage) and live >= set(step.stages[stage][2])
            stage, extra = stage + 1, step.stages[stage][1]
        peak = max(peak, base + extra + step.bytes_of(live) + sum(s[0] for s in stashed.values()))
    assert stage == len(step.stages) and not live and not stashed
    return peak, seconds


def brute_force(step, budget):
    """The least seconds of any schedule whatever, by Dijkstra over sets of values. Or None."""
    values = range(len(step.sizes))
    subsets = (
        frozenset(c) for n in range(len(values) + 1) for c in itertools.combinations(values, n)
    )
    order = itertools.count()
    queue = [(0.0, next(order), 0, kept) for kept in subsets if step.forward_peak(kept) <= budget]
    seen = set()
    while queue:
        seconds, _, stage, live = heapq.heappop(queue)
        if stage == len(step.stages):
            return seconds
        if (stage, live) in seen:
            continue
        seen.add((stage, live))
        base, extra, uses = step.stages[stage]
        room = budget - base - step.bytes_of(live)
        moves = [(0, stage, live - {value}) for value in live]
        if live >= set(uses) and extra <= room:
            moves.append((0, stage + 1, live))
        for op in set(values) - live:
            if live >= set(step.inputs[op]) and step.sizes[op] + step.scratch[op] <= room:
                moves.append((step.seconds[op], stage, live | {op}))
        for cost, *state in moves:
            heapq.heappush(queue, (seconds + cost, next(order), *state))
    return None
