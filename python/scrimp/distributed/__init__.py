"""Data-parallel training with compressed traffic, on torch.distributed."""

from scrimp.distributed._sharded import ShardedOptimizer

__all__ = ["ShardedOptimizer"]
