"""The figures that every exchange's `stats()` derives in the same way."""

import math

from torch import Tensor

from scrimp import _ops


def compression_ratio(plain_bytes: int, packet_bytes: int) -> float:
    return plain_bytes / packet_bytes if packet_bytes else 1.0


def relative_error(residuals: list[Tensor], gradient_squares: float, *, is_lossless: bool) -> float:
    """What is still owed, over the last gradient. NaN where no residual records a codec's loss."""
    if not residuals:
        return 0.0 if is_lossless else math.nan
    owed = _ops.sum_squares(residuals, residuals[0].device).item()
    return owed and math.sqrt(owed / (gradient_squares or math.nan))
