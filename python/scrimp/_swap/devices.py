"""What the engine needs to know of a device. Tests put an emulated GPU here."""

import torch

from scrimp import _cuda
from scrimp._ops import extension

native = extension.swap

_HOST = -1


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def number(device: torch.device) -> int:
    return device.index or 0 if is_gpu(device) else _HOST


def stream(device: torch.device) -> int:
    return int(_cuda.current_stream(device).cuda_stream) if _cuda.is_gpu(device) else 0
