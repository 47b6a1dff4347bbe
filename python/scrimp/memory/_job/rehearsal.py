"""Measures a step by running it, and leaves the model and the random numbers as they were."""

import contextlib
import random
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from scrimp import _cuda
from scrimp.memory._fit._plan import Plan
from scrimp.memory._job.choice import StepPeaks
from scrimp.memory._planning.budget import BudgetError
from scrimp.memory._planning.gradients import GradientHooks
from scrimp.memory._planning.schedule import StartState

_TRIES = 4


class Peaks(NamedTuple):
    freeing: StepPeaks
    """Of a step that frees its gradients as they come."""
    keeping: StepPeaks | None
    """Of a step that keeps its new gradients, if that was asked for."""
    ops: int


class _AllFreed(GradientHooks):
    """The rehearsal's own hooks need no watching."""

    def frees(self, leaf: Tensor) -> bool:
        return True

    def watch(self, leaves: Iterable[Tensor]) -> list[Tensor]:
        return []


def rehearse(
    model: nn.Module, loss: Callable[[], Tensor], budget: int, *, may_exceed: bool, keeps: bool
) -> Peaks | None:
    """None if it needs more than `budget`, unless it `may_exceed` that."""
    for tries_left in reversed(range(_TRIES)):
        try:
            return _run(model, loss, max(budget, 1), keeps)
        except BudgetError as error:
            if not may_exceed:
                return None
            if not tries_left:
                raise
            budget = int(1.1 * error.lowest)
    raise AssertionError


def _run(model: nn.Module, loss: Callable[[], Tensor], budget: int, keeps: bool) -> Peaks:
    with contextlib.ExitStack() as stack:
        stack.enter_context(unchanged_random_states(model))
        stack.enter_context(_unchanged_buffers(model))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "this step could not be foreseen")
        for param in filter(lambda param: param.requires_grad, model.parameters()):
            stack.callback(param.register_post_accumulate_grad_hook(_free).remove)
        plan = Plan(model, budget)
        stack.callback(plan.remove)
        plan._gradient_hooks = _AllFreed()
        # On a GPU the first run of an op is not measured.
        for _ in range(1 + any(_cuda.is_gpu(param.device) for param in model.parameters())):
            with plan.step():
                value = loss()
            if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
                raise TypeError(
                    f"the rehearsal returned {_described(value)}; pass a function that calls the "
                    "model and returns its loss, with no backward"
                )
            with _outsiders_spared(value, model):
                value.backward()
        if plan._latest is None:
            raise ValueError("the rehearsal did not call the model; pass a function that does")
        entry = plan._latest[0]
        freeing = entry.planner.start_state()
        keeping = freeing._replace(new_gradients=tuple(entry.planner.lacking()))

        def peaks(start: StartState) -> StepPeaks:
            # A first step has no schedule to follow yet, so it needs a little more than the lowest.
            floor = int(1.04 * entry.planner.lowest(start, 1).peak)
            return StepPeaks(floor, entry.unplanned_peak(start))

        ops = len(entry.planner.trace.ops)
        return Peaks(peaks(freeing), peaks(keeping) if keeps else None, ops)


@contextlib.contextmanager
def _outsiders_spared(loss: Tensor, model: nn.Module) -> Iterator[None]:
    """Leaves outside the model, such as a learned loss's weights, keep the gradients they had."""
    nodes: list[Any] = [loss.grad_fn]
    seen, own = {None, *nodes}, set(model.parameters())
    for node in nodes:
        new = {following for following, _ in getattr(node, "next_functions", ())} - seen
        seen |= new
        nodes += new
    leaves = {node.variable for node in nodes if hasattr(node, "variable")} - own
    del nodes, seen
    with contextlib.ExitStack() as stack:
        for leaf in leaves:
            stack.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
        yield


def _free(param: Tensor) -> None:
    param.grad = None


def _described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)} with requires_grad={value.requires_grad}"
    return f"a {type(value).__name__}"


@contextlib.contextmanager
def unchanged_random_states(model: nn.Module) -> Iterator[None]:
    """Of Python, NumPy and torch, on the CPU and on the model's GPUs."""
    gpus = {param.device for param in model.parameters() if _cuda.is_gpu(param.device)}
    with contextlib.ExitStack() as stack:
        for generator in (torch.default_generator, *map(_cuda.default_generator, gpus)):
            stack.callback(generator.set_state, generator.get_state())
        stack.callback(random.setstate, random.getstate())
        numpy: Any = sys.modules.get("numpy")
        if numpy is not None:
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        yield


@contextlib.contextmanager
def _unchanged_buffers(model: nn.Module) -> Iterator[None]:
    saved = [
        (module, name, buffer, buffer.to("cpu", copy=True))
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    try:
        yield
    finally:
        for module, name, buffer, values in saved:
            # One that was replaced may be a cache, which goes with attributes that have changed.
            is_same = getattr(module, name) is buffer
            if is_same or name in module.state_dict(keep_vars=True):
                setattr(module, name, buffer)
                if not torch.equal(buffer.cpu(), values):
                    buffer.detach().copy_(values)
