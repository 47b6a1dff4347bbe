"""Data-parallel training with compressed traffic, on torch.distributed."""

from scrimp.distributed._ddp import GradientExchange, compress
from scrimp.distributed._low_rank import LowRank
from scrimp.distributed._recipe import Recipe
from scrimp.distributed._sharded import ShardedOptimizer
from scrimp.distributed._whole import merge_state_dicts

__all__ = [
    "GradientExchange",
    "LowRank",
    "Recipe",
    "ShardedOptimizer",
    "compress",
    "merge_state_dicts",
]
