"""The ways to save activation memory that are compared."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from bench.memory.models import Workload
from scrimp import memory
from scrimp._planner import Effort

Peaks = dict[str, list[int]]
"""For each contender: the peak of its first step, that of its second, and its budget or 0."""

_PRODUCTS = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default]


def build(name: str, workload: Workload, peaks: Peaks) -> tuple[Callable[[], None], int]:
    """A contender's step, and its budget or 0.

    "fit" and "grid" are followed by a percentage of the plain peak, or by the contender whose peak
    is the budget. "compile" is followed by its `activation_memory_budget`, as a percentage.
    """
    twin = workload.twin()
    kind, _, amount = name.partition(" ")
    if kind in ("fit", "grid"):
        budget = peaks[amount][1] if amount in peaks else peaks["plain"][1] * int(amount) // 100
        memory.Plan(twin.model, budget, effort=Effort.GENETIC if kind == "fit" else Effort.GRID)
        return twin.step, budget
    blocks: list[Any] = [module for module in twin.model.modules() if twin.is_block(module)]
    if kind == "compile":
        return _compiled(twin, blocks, int(amount) / 100), 0
    options: dict[str, Any] = {"use_reentrant": False}
    if kind == "selective":
        options["context_fn"] = partial(create_selective_checkpoint_contexts, _PRODUCTS)
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, **options)
    return twin.step, 0


def _compiled(workload: Workload, blocks: list[Any], share: float) -> Callable[[], None]:
    """Block by block, so that one compilation serves them all."""
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx

    settings: Any = config

    def backend(graph: Any, inputs: Any) -> Any:
        # Each budget has a backend of its own, or it would get the graphs of the one before.
        with settings.patch(activation_memory_budget=share):
            return compile_fx(graph, inputs)

    for block in blocks:
        block.compile(backend=backend)
    workload.step()
    return workload.step
