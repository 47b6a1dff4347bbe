"""Codecs turn tensors into packets of bytes, and back."""

from scrimp.codecs._builtin import QSGD, Exact, OneBit, Rotated, TopK
from scrimp.codecs._codec import Codec, Packet

__all__ = ["QSGD", "Codec", "Exact", "OneBit", "Packet", "Rotated", "TopK"]
