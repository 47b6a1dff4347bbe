"""ShardedOptimizer: an optimizer that runs between the two stages of the striped exchange."""
