"""Train PyTorch models on less network, less memory and less optimizer time."""

from scrimp import autograd, codecs, distributed, integrations, memory, optim
from scrimp._ops import extension as _extension

__version__: str = _extension.version

__all__ = ["__version__", "autograd", "codecs", "distributed", "integrations", "memory", "optim"]
