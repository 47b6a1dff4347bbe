"""Codecs turn tensors into packets of bytes, and back."""

from scrimp.codecs._codec import Codec, Packet
from scrimp.codecs._exact import Exact
from scrimp.codecs._onebit import OneBit

__all__ = ["Codec", "Exact", "OneBit", "Packet"]
