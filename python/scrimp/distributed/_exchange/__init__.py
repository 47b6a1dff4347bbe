"""The ways to average tensors over the ranks in few bytes, and the state that they share."""
