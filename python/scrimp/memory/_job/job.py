"""`limit`, and the job that keeps a process or a device within one.

    limit() ──► Decision ──► rehearses a step, and chooses measures
                   │
                  Job ──► turns on the optimizer's, and gives `fit` what each forward finds left

Outside a step nothing is planned, so there the job only hands freed memory back when the limit is
near: before the optimizer's step, as offloaded tensors come back, and between the blocks of a
forward without gradients.
"""

import os
import tempfile
import warnings
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from scrimp._hooks import claimant
from scrimp._swap.port import PINNED, Place, as_place, guards, is_in_memory, require_usable
from scrimp.memory._fit import models
from scrimp.memory._fit._plan import Plan
from scrimp.memory._job.choice import HEADROOM, RISE, Measure
from scrimp.memory._job.decision import Decision
from scrimp.memory._job.gauge import Gauge
from scrimp.memory._job.stepping import stepping_for
from scrimp.memory._planning.budget import Limit, parse_budget, size_text
from scrimp.memory._planning.schedule import Context

# A budget is a multiple of this share of the limit, so that a drift in use needs no new search.
_GRAIN = 256


def limit(
    model: nn.Module,
    optimizer: Optimizer,
    memory: int | float | str,
    rehearsal: Callable[[], Tensor],
    *,
    offload: Place | None = None,
    may_step_in_backward: bool = False,
    verbose: bool = True,
) -> "Job":
    """Keeps the whole process within `memory`, or on a GPU all of torch's tensors there.

    It rehearses one step, which takes as long as a few, and turns on as many of these measures as
    it needs, cheapest first:

    - Stepping in the backward frees gradients. It needs `may_step_in_backward=True`, one rank, and
      no `max_grad_norm`.
    - A chunked loss frees the logits, and two of a tied embedding's gradients. It needs a model
      that `chunk_loss` accepts, and that is given labels.
    - Recomputation, as in `fit`, frees activations.
    - Offloading the optimizer's state frees that. A `ShardedOptimizer` needs its own `offload`.
    - Offloading the weights frees them and their gradients. On several ranks, call
      `offload_weights` yourself first.

    Results keep their bits, unless the loss is chunked. Near the limit at which that becomes
    necessary two runs may choose differently, so call `chunk_loss` first to settle it. Measures
    that you have turned on stay on, and `state_bits` is never changed. A second call on the same
    model replaces the first.

    Each step may use what the limit leaves as it begins, so accumulated gradients, and whatever
    else the program holds by then, are counted. A batch that is larger than the rehearsed one is
    planned as it comes, and raises `BudgetError` if it cannot fit. If the limit is passed all the
    same, the next `optimizer.step()` warns, once.

    - The limit holds from this call on. Loading a model in the usual way takes more memory than its
      weights, which `scrimp.integrations.from_pretrained` avoids.
    - A forward without gradients is not planned. With labels its loss is chunked too, but logits
      that are read are whole.
    - Each process has its own limit. A data loader's workers and the page cache are not counted.
    - On a GPU it counts allocated bytes, without CUDA's context or what the caching allocator
      reserves. That has run only on an emulated GPU.

    Args:
        model: in the mode and on the device that it will train in, and with no gradients yet.
        optimizer: one of `scrimp.optim` other than `KFAC`, or a `ShardedOptimizer`, or `LocalSteps`
            around either.
        memory: bytes, or a size such as `"1GiB"`.
        rehearsal: a function that returns the loss of the largest batch, as the loop computes it.
            Its backward is run here. The model's weights and buffers, all gradients and the random
            states are left as they were. Your own hooks see the rehearsal, and it may change the
            buffers of a module outside the model, or replace a cache that is not in the state dict.
        offload: where state and weights may go: a directory, or for a GPU `"cpu"`. The default is
            `"cpu"` for a GPU, and a temporary directory on a disk for a CPU.
        may_step_in_backward: promises that `step()` follows each backward, and that nothing reads,
            clips or scales `p.grad`. Without it, clipping and accumulation work as usual.
        verbose: prints what it chose, and why.

    Returns:
        The `Job`, which can report its measures and can be removed.

    Raises:
        BudgetError: before any step, if the limit cannot be met. `error.lowest` is the least that
            can, and finding that out takes about as much memory. The model is left as it was.
    """
    why = "the loop may read or accumulate gradients; if not, pass may_step_in_backward=True"
    obstacle = None if may_step_in_backward else why
    job = Job(model, optimizer, memory, rehearsal, offload=offload, not_in_backward=obstacle)
    if verbose:
        print(job.report(), flush=True)
    return job


def parse_limit(memory: object) -> int:
    forms = 'bytes, or a size such as "1GiB"'
    try:
        parsed = parse_budget(memory)
    except (TypeError, ValueError) as error:
        raise type(error)(f"memory is {memory!r}; pass {forms}") from None
    if parsed is None or parsed.share:
        raise ValueError(f"memory is {memory!r}, which only memory.fit takes; pass {forms}")
    return parsed.nbytes


class _Hook:
    """A copy of the model gets a hook that does nothing.

    Pickled models name this class, so it has to stay in this module.
    """

    def __init__(self, act: Callable[[], None] | None = None) -> None:
        self._act = act

    def __call__(self, *_: object) -> None:
        if self._act is not None and not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
            self._act()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class _WhatIsLeft(Plan):
    """A plan whose budget is asked for as each step begins."""

    def __init__(self, model: nn.Module, budget: Callable[[Context], int]) -> None:
        self._budget = budget
        super().__init__(model, "auto")

    def remove(self) -> None:
        """Traces refer to the weights weakly, which would keep a later job from offloading them."""
        super().remove()
        self._forget_steps()

    def _limit_now(self, context: Context) -> Limit:
        return Limit(self._budget(context))


_jobs: weakref.WeakKeyDictionary[nn.Module, weakref.ref["Job"]] = weakref.WeakKeyDictionary()


class Job:
    """A limit that is in force on a model and its optimizer. `limit` makes one.

    Attributes:
        limit: the limit in bytes.
        measures: the names of the measures that are in force, cheapest first.
        plan: the `Plan` that holds each step to what is left of the limit.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        memory: int | float | str,
        rehearsal: Callable[[], Tensor],
        *,
        offload: Place | None,
        not_in_backward: str | None,
        spends_gradients: bool = False,
    ) -> None:
        """As `limit`. `not_in_backward` says why the loop rules that measure out, if it does.

        `spends_gradients` promises that `step()` follows each backward, and that nothing reads the
        gradients afterwards.
        """
        self.limit, model = parse_limit(memory), models.unwrapped(model)
        self._stepping = stepping = stepping_for(optimizer)
        _check(model, [param for param, _ in stepping.trained()], rehearsal)
        self._gauge = gauge = Gauge(models.device_of(model, ()), self.limit - HEADROOM)
        place, self._earlier_peak = _place(offload, gauge), gauge.peak()
        if (earlier := job_of(model)) is not None:
            earlier.remove()
        obstacles = {Measure.BACKWARD: not_in_backward} if not_in_backward else {}
        if place is None:
            why = "no temporary directory is on a disk; pass offload="
            obstacles |= dict.fromkeys((Measure.STATE, Measure.WEIGHTS), why)
        guards.add(gauge)
        try:
            self._decision = Decision(
                model,
                stepping,
                gauge,
                self.limit,
                rehearsal,
                place or "",
                obstacles,
                spends_gradients,
            )
        except BaseException:
            guards.discard(gauge)
            raise
        chosen, self._sizes = self._decision.measures, self._decision.sizes
        self._drops_gradients = bool(self._sizes.keeping and self._sizes.between)
        self.measures = tuple(measure.value for measure in chosen)
        if Measure.STATE in {*chosen} - self._decision.given:
            stepping.change(offload=place)
        if Measure.BACKWARD in {*chosen} - self._decision.given:
            stepping.change(step_in_backward=True)
        self._scratch, self._unborn = stepping.scratch_bytes(), stepping.state_bytes()[0]
        self._allowed_peak, self._params = max(self.limit, gauge.peak()), list(model.parameters())
        self.plan: Plan = _WhatIsLeft(model, self._budget)
        self._hooks, _jobs[model] = self._hook(model), weakref.ref(self)

    def step(self) -> AbstractContextManager[None]:
        """A context that brings a loss outside the model into the limit, as `Plan.step` does."""
        return self.plan.step()

    def report(self) -> str:
        """Returns text that says which measures were chosen, and why."""
        text = self._decision.report()
        if self._earlier_peak > self.limit:
            text += (
                f"\nBefore this, {self._gauge.subject} had reached "
                f"{size_text(self._earlier_peak)}. scrimp.integrations.from_pretrained loads a "
                "model in less."
            )
        return text

    def make_room(self) -> None:
        """Hands freed memory back to the system. Call it before large work, such as saving."""
        self._gauge.trim()

    def remove(self) -> None:
        """Takes the limit and its measures off, except that offloaded weights stay offloaded."""
        for hook in self._hooks:
            hook.remove()
        self._hooks = []
        guards.discard(self._gauge)
        self.plan.remove()
        self._decision.unchunk()
        self._stepping.restore()

    def _keep_gradients(self) -> None:
        """For when the loop that allowed stepping in the backward has ended."""
        self._stepping.restore("step_in_backward")
        self._drops_gradients = False

    def _hook(self, model: nn.Module) -> list[RemovableHandle]:
        optimizer, room = self._stepping.optimizer, self._gauge.make_room
        lists = (m for m in model.modules() if isinstance(m, nn.ModuleList | nn.Sequential))
        tables = (m for m in model.modules() if isinstance(m, nn.Embedding))
        blocks = {model, *tables, *(block for each in lists for block in each)}
        hook = _Hook(partial(room, self._sizes.floor))
        return [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
            *(block.register_forward_pre_hook(hook) for block in blocks),
        ]

    def _budget(self, context: Context) -> int:
        """Gradients that accumulate, and whatever else the program has come to hold, lower it."""
        if self._unborn:
            whole, present = self._stepping.state_bytes()
            self._unborn = whole - present
        left = self.limit - self._gauge.in_use(context.heap) - HEADROOM
        left -= self._unborn + self._scratch
        grain = self.limit // _GRAIN
        # If too little is left, the run goes on at its floor, and `_after_step` warns.
        least = self._sizes.floor + models.new_gradient_bytes(self._params, context.hooks)
        least = min(least, self._sizes.keeping.floor) if self._sizes.keeping else least
        return max(int(left / RISE) // grain * grain, least)

    def _before_step(self, *_: object) -> None:
        self._gauge.make_room(self._unborn + self._scratch)

    def _after_step(self, *_: object) -> None:
        if self._drops_gradients:
            self._stepping.optimizer.zero_grad()  # A round of local steps may need their memory.
        if (peak := self._gauge.peak()) > self._allowed_peak:
            self._allowed_peak = 1 << 62
            warnings.warn(
                f"{self._gauge.subject} has reached {size_text(peak)}, over its limit of "
                f"{size_text(self.limit)}. The program holds more than it did when the limit was "
                "set, or has done something large between steps",
                stacklevel=3,
            )


def job_of(model: nn.Module) -> Job | None:
    job = _jobs[model]() if model in _jobs else None
    return job if job is not None and job._hooks else None


def _check(model: nn.Module, trained: list[Tensor], rehearsal: object) -> None:
    models.require_supported(model)
    if not callable(rehearsal) or isinstance(rehearsal, nn.Module):
        raise TypeError(
            f"rehearsal is a {type(rehearsal).__name__}; pass a function that returns the loss of "
            "the largest batch, such as `lambda: model(**batch).loss`"
        )
    own = set(map(id, model.parameters()))
    if not trained or not own.issuperset(map(id, trained)):
        raise ValueError(
            "the optimizer has to train parameters of this model, and no others; put all that it "
            "trains in one module, and pass that"
        )
    others = own.difference(map(id, trained))
    if any(id(param) in others and claimant(param) for param in model.parameters()):
        raise ValueError(
            "another optimizer acts on some of the model's gradients during the backward, and "
            "would step in the rehearsal; train the whole model with one, giving it several groups"
        )
    if any(param.grad is not None for param in model.parameters()):
        raise ValueError("the rehearsal would drop the model's gradients; call zero_grad() first")


def _place(offload: Place | None, gauge: Gauge) -> str | None:
    if offload is None and gauge.is_gpu:
        return PINNED
    if offload is None:
        usable = (p for p in (tempfile.gettempdir(), "/var/tmp") if os.access(p, os.W_OK))
        return next((place for place in usable if not is_in_memory(place)), None)
    require_usable(place := as_place(offload, "offload"))
    if not gauge.is_gpu and (place == PINNED or is_in_memory(place)):
        raise ValueError(
            f"offload is {offload!r}, which is a CPU's own memory; pass a directory on a disk"
        )
    return place
