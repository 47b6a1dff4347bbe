"""Subclasses that take the place of a trainer's own class. Each imports its package when used.

Each stops the trainer's DistributedDataParallel wrapper from reducing, turns the trainer's clipping
into the optimizer's global one, saves a file for each rank, and takes a memory `budget`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from scrimp.integrations._export import export_checkpoint

if TYPE_CHECKING:
    from scrimp.integrations._accelerate import Accelerator
    from scrimp.integrations._lightning import LightningStrategy
    from scrimp.integrations._pretrained import from_pretrained
    from scrimp.integrations._transformers import Trainer

__all__ = ["Accelerator", "LightningStrategy", "Trainer", "export_checkpoint", "from_pretrained"]

_PACKAGES = {
    "Accelerator": "accelerate",
    "LightningStrategy": "lightning",
    "Trainer": "transformers",
    "from_pretrained": "transformers",
}
_MODULES = {"from_pretrained": "pretrained"}


def __getattr__(name: str) -> Any:
    if name not in _PACKAGES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}; it has {__all__}")
    package = _PACKAGES[name]
    try:
        return getattr(importlib.import_module(f"{__name__}._{_MODULES.get(name, package)}"), name)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"scrimp.integrations.{name} needs {package}: pip install {package}", name=package
        ) from None
