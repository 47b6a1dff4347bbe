"""Training in less memory."""

from scrimp.memory._compress import compress_activations

__all__ = ["compress_activations"]
