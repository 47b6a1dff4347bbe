"""Codecs turn tensors into packets of bytes, and back."""

from scrimp.codecs._builtin import QSGD, Balanced, Exact, Float8, OneBit, Rotated, TopK
from scrimp.codecs._codec import Codec, Packet

__all__ = ["QSGD", "Balanced", "Codec", "Exact", "Float8", "OneBit", "Packet", "Rotated", "TopK"]
