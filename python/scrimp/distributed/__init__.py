"""Data-parallel training with compressed traffic, on torch.distributed."""

from scrimp.distributed._batch_size import AutoBatchSize
from scrimp.distributed._ddp import GradientExchange, compress
from scrimp.distributed._forecast import Forecast, Prediction
from scrimp.distributed._fsdp import ShardExchange, compress_fsdp
from scrimp.distributed._link_speed import LinkSpeed
from scrimp.distributed._low_rank import LowRank
from scrimp.distributed._recipe import Recipe
from scrimp.distributed._rehearsal import StepCosts
from scrimp.distributed._scaling import LinearScaling
from scrimp.distributed._sharded import ShardedOptimizer
from scrimp.distributed._trial import Trial
from scrimp.distributed._whole import merge_state_dicts
from scrimp.distributed._will_it_pay import will_it_pay

__all__ = [
    "AutoBatchSize",
    "Forecast",
    "GradientExchange",
    "LinearScaling",
    "LinkSpeed",
    "LowRank",
    "Prediction",
    "Recipe",
    "ShardExchange",
    "ShardedOptimizer",
    "StepCosts",
    "Trial",
    "compress",
    "compress_fsdp",
    "merge_state_dicts",
    "will_it_pay",
]
