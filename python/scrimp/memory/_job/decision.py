"""Measures a job, chooses its measures, and says why. A refusal leaves all as it was."""

import contextlib
import dataclasses
import gc
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from scrimp._pages import release_mapped
from scrimp._swap.cell import WINDOW_BYTES
from scrimp._swap.tensor import is_offloaded
from scrimp._torch_private.hooks import forget_accumulate_hooks
from scrimp._wrappers import live_modules, watch_wrappers
from scrimp.memory._job.choice import HEADROOM, RISE, Measure, Sizes, cheapest
from scrimp.memory._job.gauge import Gauge
from scrimp.memory._job.rehearsal import Peaks, rehearse
from scrimp.memory._job.stepping import Stepping
from scrimp.memory._planning.budget import BudgetError, size_text
from scrimp.memory._vocabulary.hooks import ChunkedLoss, chunked_loss_of
from scrimp.memory._vocabulary.logits import UnsupportedModel
from scrimp.memory._weights import offload_weights
from scrimp.optim._shards import is_dtensor

# What the traces and schedules for a range of lengths take, for each op of a step.
_PLAN_BYTES_PER_OP = 8 << 10
# A refusal names a limit with this margin, since the next run starts at a slightly different size.
_NOISE, _LEAST_NOISE = 0.01, 6 << 20


class Decision:
    """Chooses the measures that meet a limit.

    Building one chunks the loss and offloads the weights, if it chooses those. The `Job` turns on
    the other measures.

    Attributes:
        given: the measures that were in force before.
        obstacles: for each measure that is ruled out, the reason.
        chunked: the hooks of a loss that it has chunked.
    """

    def __init__(
        self,
        model: nn.Module,
        stepping: Stepping,
        gauge: Gauge,
        limit: int,
        loss: Callable[[], Tensor],
        place: str,
        obstacles: dict[Measure, str],
        spends_gradients: bool,
    ) -> None:
        self._spends_gradients = spends_gradients
        self._model, self._stepping, self._gauge = model, stepping, gauge
        self.limit, self.place = limit, place
        self.obstacles = obstacles | {m: why for m in Measure if (why := stepping.obstacle(m))}
        self.given = self._in_force()
        self.chunked: ChunkedLoss | None = None
        if watch_wrappers(live_modules()).around(map(id, model.parameters())):
            why = "DistributedDataParallel holds the weights"
            self.obstacles = (
                dict.fromkeys((Measure.BACKWARD, Measure.WEIGHTS), why) | self.obstacles
            )
        if any(map(is_dtensor, model.parameters())):
            self.obstacles.setdefault(Measure.WEIGHTS, "the weights are sharded")
        resident = [param for param in model.parameters() if not is_offloaded(param)]
        self._weight_bytes = sum(param.nbytes for param in model.parameters())
        try:
            with stepping.paused():
                self.sizes, self.measures = self._choose(loss)
        except BaseException:
            self.unchunk()
            with stepping.paused():
                _bring_back([param for param in resident if is_offloaded(param)])
            raise
        if Measure.LOSS not in self.measures:
            self.unchunk()

    def unchunk(self) -> None:
        if self.chunked is not None:
            self.chunked.remove()
            self.chunked = None

    def _in_force(self) -> set[Measure]:
        groups = [group for _, group in self._stepping.trained()]
        facts = {
            Measure.BACKWARD: self._stepping.steps_in_backward(),
            Measure.LOSS: chunked_loss_of(self._model) is not None,
            Measure.STATE: all(group.get("offload") is not None for group in groups),
            Measure.WEIGHTS: any(map(is_offloaded, self._model.parameters())),
        }
        return {measure for measure, is_on in facts.items() if is_on}

    def _choose(self, loss: Callable[[], Tensor]) -> tuple[Sizes, list[Measure]]:
        if Measure.LOSS not in self.given:
            try:
                self.chunked = ChunkedLoss(self._model)
            except UnsupportedModel as error:
                self.obstacles[Measure.LOSS] = error.reason
        has_last_resort = Measure.WEIGHTS not in {*self.given, *self.obstacles}
        if chosen := self._try(loss, has_last_resort):
            return chosen[0], [m for m in Measure if m in {*chosen[1], *self.given}]
        gc.collect()  # The rehearsal's plan has weak references to the weights.
        offload_weights(self._model, self.place)
        chosen = self._try(loss, False)
        assert chosen is not None
        return chosen[0], [m for m in Measure if m in {*chosen[1], *self.given, Measure.WEIGHTS}]

    def _try(
        self, loss: Callable[[], Tensor], has_last_resort: bool
    ) -> tuple[Sizes, list[Measure]] | None:
        """Rehearses with the weights where they now are, and chooses the other measures.

        The last resort is to offload the weights. If nothing fits, this returns None while that is
        still possible, and raises otherwise.
        """
        # Weights that are mapped from a file become resident only when the step reads them.
        unread = sum(param.nbytes for param in self._model.parameters() if release_mapped(param))
        room = int((self.limit - self._base() - unread - HEADROOM) / RISE)
        largest = max(param.nbytes for param, _ in self._stepping.trained())
        # With little room beside one gradient, a rehearsal would pass the limit before it failed.
        if has_last_resort and room < 1.5 * largest:
            return None
        # While the weights can still be offloaded, a closer estimate may spare them that.
        keeps = has_last_resort and self._spends_gradients
        run = partial(rehearse, self._model, loss, keeps=keeps)
        # State that exists stays in memory until the choice is made, so a smaller room comes first.
        state = self._stepping.state_bytes()[1]
        try:
            peaks = run(room - state, may_exceed=False) if 0 < state < room else None
            peaks = peaks or run(room, may_exceed=not has_last_resort)
        except UnsupportedModel as error:
            if self.chunked is None:
                raise
            self.unchunk()
            self.obstacles[Measure.LOSS] = error.reason
        else:
            return peaks and self._cheapest(self._sizes(peaks), has_last_resort)
        return self._try(loss, has_last_resort)

    def _base(self) -> int:
        return self._gauge.settled() - self._stepping.state_bytes()[1]

    def _sizes(self, peaks: Peaks) -> Sizes:
        params = [param for param in self._model.parameters() if param.requires_grad]
        # Adding to an offloaded gradient, or clipping it, loads it beside another of its size.
        largest = max((param.nbytes for param in params if is_offloaded(param)), default=0)
        self._floor_with_kept_gradients = largest and 2 * largest + min(largest, WINDOW_BYTES)
        chunked = chunked_loss_of(self._model)
        if chunked is not None and not chunked.saved_bytes:
            self.obstacles[Measure.LOSS] = "the model is not given labels"
        return Sizes(
            base=self._base(),
            gradients=sum(param.nbytes for param in params if not is_offloaded(param)),
            state=self._stepping.state_bytes()[0],
            scratch=self._stepping.scratch_bytes(),
            streaming=self._stepping.scratch_bytes(with_offloaded_state=True),
            floor=peaks.freeing.floor,
            unplanned=max(peaks.freeing.floor, peaks.freeing.unplanned),
            logits=self.chunked.saved_bytes if self.chunked else 0,
            plans=0 if self._gauge.is_gpu else _PLAN_BYTES_PER_OP * peaks.ops,
            between=self._stepping.round_bytes,
            keeping=peaks.keeping,
        )

    def _cheapest(self, sizes: Sizes, has_last_resort: bool) -> tuple[Sizes, list[Measure]] | None:
        allowed = {m for m in Measure if m not in {*self.obstacles, *self.given, Measure.WEIGHTS}}
        allowed |= {Measure.WEIGHTS} if has_last_resort else set()
        self._gradient_bytes, least = sizes.gradients, self._floor_with_kept_gradients
        # Offloaded gradients that are freed in the backward need not travel, which always pays.
        first = [Measure.BACKWARD] if least and Measure.BACKWARD in allowed else []
        if first or Measure.BACKWARD in self.given:
            sizes, allowed = dataclasses.replace(sizes, gradients=0), allowed - {Measure.BACKWARD}
        else:
            floor, unplanned = max(sizes.floor, least), max(sizes.unplanned, least)
            sizes = dataclasses.replace(sizes, floor=floor, unplanned=unplanned)
        measures = cheapest(sizes, allowed, self.limit)
        if measures is None and not has_last_resort:
            raise self._refusal(sizes, allowed)
        return None if measures is None else (sizes, first + measures)

    def _refusal(self, sizes: Sizes, allowed: set[Measure]) -> BudgetError:
        need = sizes.need(allowed, is_last_resort=True)
        noise = 0 if self._gauge.is_gpu else max(_NOISE * need, _LEAST_NOISE)
        if any(map(is_offloaded, self._model.parameters())):
            noise += WINDOW_BYTES  # More or fewer weights may have been prefetched.
        least = math.ceil(need + noise)
        message = (
            f"a limit of {size_text(self.limit)} cannot be met: the least that can is "
            f"{size_text(least, round_up=True)} ({least} bytes). With every measure that it may "
            f"take, {self._gauge.subject} holds {size_text(sizes.fixed(allowed))} between steps, "
            f"and a step needs {size_text(need - sizes.fixed(allowed))}. "
        )
        for measure, why in self.obstacles.items():
            if measure not in self.given:
                message += f"There is no {measure.value.removeprefix('a ')}: {why}. "
        return BudgetError(f"{message}Raise the limit, or use a smaller batch", self.limit, least)

    def report(self) -> str:
        sizes, chosen = self.sizes, self.measures
        room = self.limit - sizes.fixed(chosen)
        unplanned = sizes.unplanned
        if Measure.BACKWARD not in chosen and sizes.keeping:
            unplanned = sizes.keeping.unplanned
        elif Measure.BACKWARD not in chosen:
            room -= self._gradient_bytes
        room = int(room / RISE)
        state, place = size_text(sizes.state), "host memory" if self.place == "cpu" else self.place
        effects = {
            Measure.BACKWARD: "each gradient is freed as it comes",
            Measure.LOSS: f"saves about {size_text(sizes.logits)} of logits and their gradients",
            Measure.RECOMPUTATION: f"a step of {size_text(unplanned)} has {size_text(room)}",
            Measure.STATE: f"moves {state} to {place}",
            Measure.WEIGHTS: f"moves {size_text(self._weight_bytes)}, and gradients, to {place}",
        }
        lines = [
            f"scrimp holds {self._gauge.subject} to {size_text(self.limit)}. Of that, "
            f"{size_text(self.limit - room)} is set aside and {size_text(room)} is left for a step."
        ]
        for measure in Measure:
            if measure in self.given:
                verdict = "yes: it was on already"
            elif measure in chosen:
                verdict = f"yes: {effects[measure]}"
            else:
                verdict = f"no: {self.obstacles.get(measure, 'the limit is met without it')}"
            lines.append(f"  {measure.value:26} {verdict}")
        return "\n".join(lines)


def _bring_back(params: list[Any]) -> None:
    """Makes offloaded weights resident again. Those that shared their memory do so again."""
    gc.collect()
    loaded: dict[object, Tensor] = {}
    for param in params:
        assert is_offloaded(param)
        key = param.data_ptr(), param.shape, param.stride()
        if key not in loaded:
            loaded[key] = param.loaded()
        plain = nn.Parameter(loaded[key], param.requires_grad)
        ours = ("cell", "stored_dtype", "_is_param")
        vars(plain).update({k: v for k, v in vars(param).items() if k not in ours})
        # The traceback of the error under way may hold a graph, and then the weight stays out.
        with contextlib.suppress(RuntimeError):
            torch.utils.swap_tensors(param, plain)
            forget_accumulate_hooks(param)
