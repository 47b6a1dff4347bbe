"""Training in less memory."""

from scrimp.memory._activations import offload_activations
from scrimp.memory._swapper import Swapped, Swapper
from scrimp.memory._weights import offload_weights

__all__ = ["Swapped", "Swapper", "offload_activations", "offload_weights"]
