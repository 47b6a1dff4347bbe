"""The ways to save activation memory that are compared."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from bench.memory.models import Workload
from scrimp import memory
from scrimp._planner import Effort

_PRODUCTS = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default]


def build(name: str, workload: Workload, budget: int) -> Callable[[], None]:
    """A contender's step. It changes the workload's model.

    "fit" and "grid" keep to `budget`. "compile" is followed by its `activation_memory_budget`, as a
    percentage, and so is "whole", which makes one graph of the model. "compiled-fit" compiles the
    model once, and keeps to `budget` if there is one.
    """
    kind, _, amount = name.partition(" ")
    model = workload.model
    blocks: list[Any] = [module for module in model.modules() if workload.is_block(module)]
    if kind in ("fit", "grid"):
        memory.Plan(model, budget, effort=Effort.GENETIC if kind == "fit" else Effort.GRID)
    elif kind == "compiled-fit":
        if not hasattr(model, "get_compiler_config"):
            workload.model = cast(torch.nn.Module, torch.compile(model))
            memory.fit(workload.model, "100%")
            workload.step()
        memory.fit(workload.model, budget or "100%")
    elif kind in ("compile", "whole"):
        return _compiled(workload, blocks if kind == "compile" else [model], int(amount) / 100)
    elif kind != "plain":
        options: dict[str, Any] = {"use_reentrant": False}
        if kind == "selective":
            options["context_fn"] = partial(create_selective_checkpoint_contexts, _PRODUCTS)
        for block in blocks:
            block.forward = partial(checkpoint, block.forward, **options)
    return workload.step


def _compiled(workload: Workload, blocks: list[Any], share: float) -> Callable[[], None]:
    """One compilation serves all the blocks that are alike."""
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
