"""Data-parallel training with compressed traffic, on torch.distributed."""

import sys

from scrimp.distributed._checkpoint.full_state import merge_state_dicts
from scrimp.distributed._ddp import GradientExchange, compress
from scrimp.distributed._fsdp import ShardExchange, compress_fsdp
from scrimp.distributed._local.elastic import elastic_manager
from scrimp.distributed._local.optimizer import LocalSteps
from scrimp.distributed._low_rank import LowRank
from scrimp.distributed._recipe import Recipe
from scrimp.distributed._sharded.optimizer import ShardedOptimizer
from scrimp.distributed._tuning.batch_size import AutoBatchSize, Trial
from scrimp.distributed._tuning.forecast import Advice, Forecast, LinkSpeed, Prediction, StepCosts
from scrimp.distributed._tuning.scaling import LinearScaling
from scrimp.distributed._tuning.will_it_pay import will_it_pay

# Users' pickles may name these modules for the classes of `_tuning`.
for _name in ("_batch_size", "_forecast", "_link_speed", "_rehearsal", "_scaling", "_trial"):
    sys.modules[f"{__name__}.{_name}"] = sys.modules[__name__]

__all__ = [
    "Advice",
    "AutoBatchSize",
    "Forecast",
    "GradientExchange",
    "LinearScaling",
    "LinkSpeed",
    "LocalSteps",
    "LowRank",
    "Prediction",
    "Recipe",
    "ShardExchange",
    "ShardedOptimizer",
    "StepCosts",
    "Trial",
    "compress",
    "compress_fsdp",
    "elastic_manager",
    "merge_state_dicts",
    "will_it_pay",
]
