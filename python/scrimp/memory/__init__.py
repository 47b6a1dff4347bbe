"""Training in less memory."""

from scrimp.memory._files import load_weights, save
from scrimp.memory._fit._plan import Plan, fit
from scrimp.memory._job.job import Job, limit
from scrimp.memory._planning.budget import BudgetError
from scrimp.memory._saved.compress import compress_activations
from scrimp.memory._saved.offload import offload_activations
from scrimp.memory._swapper import Swapped, Swapper
from scrimp.memory._vocabulary.hooks import ChunkedLoss, chunk_loss
from scrimp.memory._weights import build_offloaded, offload_weights

__all__ = [
    "BudgetError",
    "ChunkedLoss",
    "Job",
    "Plan",
    "Swapped",
    "Swapper",
    "build_offloaded",
    "chunk_loss",
    "compress_activations",
    "fit",
    "limit",
    "load_weights",
    "offload_activations",
    "offload_weights",
    "save",
]
