"""What each op computes, in plain torch. For tests and benchmarks; never a fallback."""

from scrimp.reference._blocks import encode_rotated
from scrimp.reference._codecs import decode, decode_add, decode_mean, encode, quantize
from scrimp.reference._optim import owner_step, state_levels, step, sum_squares, unpack_state

__all__ = [
    "decode",
    "decode_add",
    "decode_mean",
    "encode",
    "encode_rotated",
    "owner_step",
    "quantize",
    "state_levels",
    "step",
    "sum_squares",
    "unpack_state",
]
