"""Training in less memory."""

from scrimp.memory._activations import offload_activations
from scrimp.memory._compress import compress_activations
from scrimp.memory._swapper import Swapped, Swapper
from scrimp.memory._weights import offload_weights

__all__ = ["Swapped", "Swapper", "compress_activations", "offload_activations", "offload_weights"]
