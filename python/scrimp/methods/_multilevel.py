"""Multilevel trust-region training of residual networks, after Kopaničáková and Krause.

A residual network takes Euler steps, so one with half the blocks and twice the step approximates it
for half the work. A V-cycle takes a step on the network, lets the coarser one propose another, and
takes a third. The coarser network finds its proposal by a V-cycle of its own.

A level's weights are one flat vector: those of the two ends, and then each block's. A coarse block
holds the sum of two fine ones over √2, so that a step has the same length on every level.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from scrimp import _cuda
from scrimp._numbers import positive, whole_numbers
from scrimp.methods._checks import Loss, require_loss, require_steppable, scalar
from scrimp.methods._trust_region import sr1_step

# A step is kept if it gains this share of what was promised, and the radius grows past the second.
_ENOUGH, _GOOD = 0.1, 0.75
_LEAST_RADIUS = 1e-7


class _Point(NamedTuple):
    weights: Tensor
    loss: float
    gradient: Tensor


_Evaluate = Callable[[int, Tensor], _Point]


class _Differentiating(nn.Module):
    """Runs the backward inside `functional_call` too, since `odeint` reads the weights again."""

    def __init__(self, model: "Multilevel") -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, target: Any, level: int, leaf: Tensor) -> tuple[float, Tensor]:
        loss = scalar(self.model.loss(self.model(x, level), target))
        return loss.item(), torch.autograd.grad(loss, leaf)[0]


class Multilevel(nn.Module):
    """A residual network, `x = x + step_size * block(x)` between two ends, and its own optimizer.

    Args:
        first, last: the modules before and after the blocks. Every level has them.
        blocks: the residual branches, all of one structure. Coarse levels help most if neighbours
            start with the same weights.
        loss: takes the output and the target, and returns a mean over the batch.
        levels: each has half the blocks of the one above. With 1, this is a plain trust region.
        step_size: by default, one over the number of blocks.
        radius: the longest step that it may take. It adapts the radius below that.
        history: how many steps each level remembers, at two copies of its weights for each.
        coarse_steps: the steps of the coarsest level in each cycle.
        batch_size: where `epoch` starts.
    """

    def __init__(
        self,
        first: nn.Module,
        blocks: Iterable[nn.Module],
        last: nn.Module,
        loss: Loss,
        *,
        levels: int = 3,
        step_size: float | None = None,
        radius: float = 1.0,
        history: int = 8,
        coarse_steps: int = 3,
        batch_size: int = 256,
    ) -> None:
        super().__init__()
        self.ends, self.blocks = nn.ModuleList([first, last]), nn.ModuleList(blocks)
        require_loss(loss)
        whole_numbers(1, levels=levels, history=history, coarse_steps=coarse_steps)
        whole_numbers(1, batch_size=batch_size)
        count = len(self.blocks)
        if levels > count.bit_length() or count % 2 ** (levels - 1):
            raise ValueError(f"{count} blocks cannot be halved {levels - 1} times; lower levels")
        self.step_size = 1 / count if step_size is None else step_size
        positive(step_size=self.step_size, radius=radius)
        self.loss, self._history, self._coarse_steps = loss, history, coarse_steps
        self.batch_size, self.radius, self._largest = batch_size, radius, radius
        self._pairs: list[list[Tensor]] = [[] for _ in range(levels)]
        self._trained()

    def forward(self, x: Tensor, level: int = 0) -> Any:
        """The network's output. A coarser `level` runs only every `2 ** level`-th block."""
        x = self.ends[0](x)
        for block in list(self.blocks)[:: 2**level]:
            x = torch.add(x, block(x), alpha=self.step_size * 2**level)
        return self.ends[1](x)

    def step(self, x: Tensor, target: Any) -> tuple[float, float]:
        """Runs one V-cycle on a batch, and returns its loss before and after, which is no more."""
        params = self._trained()
        require_steppable(self, "Multilevel compares losses that differ little")
        weights = torch.cat([param.detach().flatten() for param in params.values()])
        # Once weights have been frozen or thawed, the old curvature is that of other variables.
        # Either way the lists are new ones, since a state dict may hold the old.
        is_stale = any(pair.shape[1] != len(weights) for pair in self._pairs[0])
        self._pairs = [[] if is_stale else [p.to(weights) for p in old] for old in self._pairs]
        generator = _generator(weights.device)
        random_state, whole = generator.get_state(), _Differentiating(self)

        def evaluate(level: int, weights: Tensor) -> _Point:
            # Dropout has to draw the same masks each time, or losses could not be compared.
            generator.set_state(random_state)
            with torch.enable_grad():
                leaf = weights.detach().requires_grad_()
                own = {f"model.{k}": v for k, v in self._unflattened(params, leaf, level).items()}
                return _Point(weights, *functional_call(whole, own, (x, target, level, leaf)))

        start = evaluate(0, weights)
        if not (math.isfinite(start.loss) and start.gradient.isfinite().all()):
            raise ValueError(f"the loss, {start.loss}, or its gradient is not finite; skip this x")
        with self._without_effects():
            end, self.radius = self._cycle(evaluate, 0, start, 0.0, self.radius, math.inf)
        with torch.no_grad():
            for name, value in self._unflattened(params, end.weights, 0).items():
                params[name].copy_(value)
        return start.loss, end.loss

    def epoch(self, x: Tensor, target: Tensor) -> float:
        """Runs a cycle on each shuffled batch of a data set, and returns the loss on all of it.

        If that loss gained under a tenth of what an average batch did, `batch_size` doubles. If it
        rose, the epoch's changes to the weights are also undone.
        """
        if not 0 < len(x) == len(target):
            raise ValueError(f"got {len(x)} examples and {len(target)} targets; pass one for each")
        order = torch.randperm(len(x)).tensor_split(max(1, len(x) // self.batch_size))
        saved = [(t, t.detach().clone()) for t in (*self.parameters(), *self.buffers())]
        random_state = _generator(x.device).get_state()
        before = self._whole_loss(x, target, random_state)
        gains = [a - b for a, b in (self.step(x[rows], target[rows]) for rows in order)]
        after = self._whole_loss(x, target, random_state)
        if not before - after >= _ENOUGH * sum(gains) / len(gains):
            self.batch_size = min(2 * self.batch_size, len(x))
        if not after <= before:
            _restore(saved)
        return min(before, after)

    def get_extra_state(self) -> dict[str, Any]:
        """What `state_dict()` holds beside the weights: the optimizer's state."""
        return {"radius": self.radius, "batch_size": self.batch_size, "pairs": self._pairs}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """Loads what `get_extra_state` returned."""
        if (saved := len(state["pairs"])) != len(self._pairs):
            raise ValueError(f"this has {len(self._pairs)} levels; pass levels={saved}, as saved")
        self.radius, self.batch_size = state["radius"], state["batch_size"]
        self._pairs = state["pairs"]

    def _cycle(
        self, evaluate: _Evaluate, level: int, start: _Point, tilt: Any, radius: float, reach: float
    ) -> tuple[_Point, float]:
        """Lowers a level's loss plus a linear term with the gradient `tilt`, within `reach`."""
        point, pairs = start, self._pairs[level]
        is_coarsest = level == len(self._pairs) - 1
        for move in range(self._coarse_steps if is_coarsest else 3):
            room = min(radius, reach - float(torch.dist(point.weights, start.weights)))
            if room < radius / 100:
                break
            if move == 1 and not is_coarsest:
                coarse = evaluate(level + 1, self._restrict(point.weights))
                # The tilt gives the coarse loss the gradient that this one has.
                begin = _Point(coarse.weights, coarse.loss, self._restrict(point.gradient))
                coarse_tilt = begin.gradient - coarse.gradient
                end, _ = self._cycle(evaluate, level + 1, begin, coarse_tilt, room, room)
                step, promised = self._prolong(end.weights - begin.weights), begin.loss - end.loss
            else:
                step, promised = sr1_step(point.gradient, pairs, room)
            if not promised > 10 * torch.finfo(step.dtype).eps * abs(point.loss):
                # Rounding would hide this gain, and a radius that shrank for that would never grow.
                radius = min(2 * radius, self._largest)
                continue
            weights, loss, gradient = evaluate(level, point.weights + step)
            loss += float((tilt * (weights - start.weights)).sum())
            trial = _Point(weights, loss, gradient + tilt)
            is_finite = math.isfinite(trial.loss) and bool(trial.gradient.isfinite().all())
            ratio = (point.loss - trial.loss) / promised if is_finite else 0
            if is_finite:
                pairs.append(torch.stack([step, trial.gradient - point.gradient]))
                del pairs[: -self._history]
            if ratio < _ENOUGH:
                radius = max(radius / 2, _LEAST_RADIUS)
            else:
                point, radius = trial, min(2 * radius if ratio > _GOOD else radius, self._largest)
        return point, radius

    def _trained(self) -> dict[str, nn.Parameter]:
        """The weights by name, in the flat vector's order. It also notes where the blocks lie."""
        params = {name: p for name, p in self.named_parameters() if p.requires_grad}
        shapes = [
            [(n, p.shape) for n, p in b.named_parameters() if p.requires_grad] for b in self.blocks
        ]
        self._block_size = sum(math.prod(shape) for _, shape in shapes[0])
        self._ends_size = sum(p.numel() for p in self.ends.parameters() if p.requires_grad)
        size = self._ends_size + len(shapes) * self._block_size
        are_alike = self._block_size and shapes.count(shapes[0]) == len(shapes)
        if not are_alike or size != sum(p.numel() for p in params.values()):
            raise ValueError(
                "a coarse block is the mean of two fine ones; give every block trainable weights "
                "of its own, with the same names and shapes, and give the loss none"
            )
        return params

    def _unflattened(
        self, params: dict[str, nn.Parameter], weights: Tensor, level: int
    ) -> dict[str, Tensor]:
        ends, blocks = weights[: self._ends_size], weights[self._ends_size :] / 2 ** (level / 2)
        kept = ("ends.", *(f"blocks.{k}." for k in range(0, len(self.blocks), 2**level)))
        used = {name: param for name, param in params.items() if name.startswith(kept)}
        parts = torch.cat([ends, blocks]).split([p.numel() for p in used.values()])
        return {name: part.view_as(used[name]) for name, part in zip(used, parts, strict=True)}

    def _restrict(self, fine: Tensor) -> Tensor:
        blocks = fine[self._ends_size :].view(-1, 2, self._block_size).sum(1) / math.sqrt(2)
        return torch.cat([fine[: self._ends_size], blocks.flatten()])

    def _prolong(self, coarse: Tensor) -> Tensor:
        blocks = coarse[self._ends_size :].view(-1, self._block_size).repeat(1, 2) / math.sqrt(2)
        return torch.cat([coarse[: self._ends_size], blocks.flatten()])

    @torch.no_grad()
    def _whole_loss(self, x: Tensor, target: Tensor, random_state: Tensor) -> float:
        batches = zip(x.split(self.batch_size), target.split(self.batch_size), strict=True)
        generator = _generator(x.device)
        following = generator.get_state()
        generator.set_state(random_state)
        with self._without_effects():
            total = sum(float(scalar(self.loss(self(a), b))) * len(a) for a, b in batches)
        generator.set_state(following)
        return total / len(x)

    @contextmanager
    def _without_effects(self) -> Iterator[None]:
        """Keeps trial runs out of the buffers, such as a batch norm's running statistics."""
        saved = [(buffer, buffer.clone()) for buffer in self.buffers()]
        try:
            yield
        finally:
            _restore(saved)


def _generator(device: torch.device) -> torch.Generator:
    return _cuda.default_generator(device) if _cuda.is_gpu(device) else torch.default_generator


@torch.no_grad()
def _restore(saved: list[tuple[Tensor, Tensor]]) -> None:
    for tensor, value in saved:
        tensor.copy_(value)
