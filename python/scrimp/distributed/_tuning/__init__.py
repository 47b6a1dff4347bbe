"""Tools for choosing a cluster and a batch size. A training step runs none of this."""
