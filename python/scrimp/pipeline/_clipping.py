"""Clipping by the norm of the whole model's gradient, of which each stage has only a part."""

from typing import Any

import torch
from torch import Tensor, nn

from scrimp._numbers import positive
from scrimp._torch_private import pipelining as _private
from scrimp.distributed._comm.mesh import communicator_for
from scrimp.pipeline._chimera import Chimera
from scrimp.pipeline._unflushed import Unflushed


@torch.no_grad()
def clip_grad_norm_(schedule: Any, max_norm: float) -> Tensor:
    """torch's `clip_grad_norm_` over all the stages of a pipeline. It returns the norm.

    Every rank of the pipeline calls it, between the schedule's `step` and the optimizer's. A tied
    weight counts once. An optimizer's own `max_grad_norm` would see only its own stage.
    """
    positive(max_norm=max_norm)
    if isinstance(schedule, Unflushed):
        raise TypeError(
            f"under {type(schedule).__name__} the stages step at different times; give the "
            "optimizer max_grad_norm, which clips each stage by itself"
        )
    stages = _private.stages_of(schedule)
    params = list(nn.ModuleList(stage.submod for stage in stages).parameters())
    # Chimera's two stages hold a tied weight as one parameter, and its twin holds the same again.
    is_mirrored = isinstance(schedule, Chimera)
    copies = {
        param
        for stage in stages
        for param, holders in (stage._ties.trained() if hasattr(stage, "_ties") else ())
        if stage.stage_index != holders[0] and not is_mirrored
    }
    counted = [param.grad for param in params if param.grad is not None and param not in copies]
    comm = communicator_for(stages[0].group, stages[0].device)
    squares = nn.utils.get_total_norm(counted).to(comm.control_device, torch.float64).square()
    norm = (comm.all_reduce(squares) / (1 + is_mirrored)).sqrt().float()
    nn.utils.clip_grads_with_norm_(params, max_norm, norm)
    return norm
