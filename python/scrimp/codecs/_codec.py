"""What all codecs do, on top of the kernels."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from scrimp import _ops
from scrimp._layout import Staging, require_supported


@dataclass(frozen=True, eq=False)
class Packet:
    """An encoded tensor: its bytes, and what a receiver has to know already."""

    data: Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype
    format: str

    @property
    def nbytes(self) -> int:
        """The bytes that travel."""
        return self.data.numel()


class Codec(ABC):
    """The base of the codecs. They hold no state, and work on blocks of 256 elements."""

    lossless: ClassVar[bool] = False

    @abstractmethod
    def packet_format(self, dtype: torch.dtype) -> str:
        """The kernels' name for the packets made from tensors of `dtype`."""

    @abstractmethod
    def packet_bytes(self, size: int, dtype: torch.dtype) -> int:
        """The bytes of a packet made from `size` elements of `dtype`."""

    def encode(self, x: Tensor, residual: Tensor | None = None) -> Packet:
        """Encodes `x + residual`, and leaves in `residual` what the packet lost.

        A block that holds an inf or NaN decodes to one, and its residual stays as it was.
        """
        return self.encode_many([x], None if residual is None else [residual])[0]

    def decode(self, packet: Packet) -> Tensor:
        """The tensor that `packet` stands for, in the shape and dtype that were encoded."""
        return self.decode_many([packet])[0]

    def encode_many(
        self, tensors: Sequence[Tensor], residuals: Sequence[Tensor] | None = None
    ) -> list[Packet]:
        """`encode` for tensors on one device, in one call of the kernel."""
        if residuals is not None and len(residuals) != len(tensors):
            raise ValueError(
                f"got {len(residuals)} residuals for {len(tensors)} tensors; pass one for each"
            )
        for i, x in enumerate(tensors):
            check_input(x, None if residuals is None else residuals[i])
        _require_one_device(tensors)
        staging = Staging()
        carried = [] if residuals is None else [staging.writable(r) for r in residuals]
        packets = [self._empty_packet(x) for x in tensors]
        for name, members in _by_format(packets).items():
            inputs = [tensors[i].detach().contiguous() for i in members]
            own_residuals = [carried[i] for i in members] if carried else []
            _ops.encode(inputs, own_residuals, [packets[i].data for i in members], name)
        staging.write_back()
        return packets

    def decode_many(self, packets: Sequence[Packet]) -> list[Tensor]:
        """`decode` for packets on one device, in one call of the kernel."""
        for packet in packets:
            self._check_packet(packet)
        _require_one_device([packet.data for packet in packets])
        outputs = [packet.data.new_empty(packet.shape, dtype=packet.dtype) for packet in packets]
        for name, members in _by_format(packets).items():
            _ops.decode([packets[i].data for i in members], [outputs[i] for i in members], name)
        return outputs

    def decode_mean(self, packets: Sequence[Packet]) -> Tensor:
        """The mean of packets of one shape and dtype, added up in fp32."""
        for packet in packets:
            self._check_packet(packet)
        kinds = {(packet.shape, packet.dtype) for packet in packets}
        if len(kinds) != 1:
            raise ValueError(f"a mean needs packets of one shape and dtype, but got {list(kinds)}")
        _require_one_device([packet.data for packet in packets])
        first = packets[0]
        mean = first.data.new_empty(first.shape, dtype=first.dtype)
        _ops.decode([torch.stack([packet.data for packet in packets])], [mean], first.format)
        return mean

    def decode_add(self, packet: Packet, weights: Tensor) -> None:
        """Adds the decoded packet to `weights` in place, without forming it in memory."""
        self._check_packet(packet)
        require_supported(weights, "weights")
        if weights.shape != packet.shape:
            raise ValueError(
                f"weights has shape {tuple(weights.shape)}, but the packet has {packet.shape}"
            )
        staging = Staging()
        _ops.decode_add([packet.data], [staging.writable(weights)], packet.format)
        staging.write_back()

    def _empty_packet(self, x: Tensor) -> Packet:
        data = x.new_empty(self.packet_bytes(x.numel(), x.dtype), dtype=torch.uint8)
        return Packet(data, tuple(x.shape), x.dtype, self.packet_format(x.dtype))

    def _check_packet(self, packet: Packet) -> None:
        if not isinstance(packet, Packet):
            raise TypeError(f"expected a Packet from encode(), but got a {type(packet).__name__}")
        if packet.dtype not in _ops.FLOAT_TYPES:
            raise TypeError(f"the packet claims dtype {packet.dtype}, which no codec encodes")
        if packet.format != self.packet_format(packet.dtype):
            raise ValueError(
                f"{self} reads '{self.packet_format(packet.dtype)}' packets, but this one is "
                f"'{packet.format}'; decode it with the codec that made it"
            )
        expected = self.packet_bytes(math.prod(packet.shape), packet.dtype)
        if packet.data.shape != (expected,):
            raise ValueError(
                f"a packet for shape {packet.shape} has {expected} bytes, but this one's data has "
                f"shape {tuple(packet.data.shape)}; it was cut, or made for another tensor"
            )


def require_codec(codec: Codec) -> None:
    if not isinstance(codec, Codec):
        raise TypeError(f"codec is {codec!r}; pass an instance, such as scrimp.codecs.OneBit()")


def check_input(x: Tensor, residual: Tensor | None) -> None:
    require_supported(x, "x")
    if residual is None:
        return
    require_supported(residual, "residual")
    if residual is x:
        raise ValueError("residual is x itself; start it as torch.zeros_like(x)")
    if residual.shape != x.shape or residual.device != x.device:
        raise ValueError(
            f"residual has shape {tuple(residual.shape)} on {residual.device}, but x has "
            f"{tuple(x.shape)} on {x.device}; start it as torch.zeros_like(x)"
        )


def _require_one_device(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if tensor.device != tensors[0].device:
            raise ValueError(
                f"got tensors on {tensors[0].device} and {tensor.device}; move them to one device"
            )


def _by_format(packets: Sequence[Packet]) -> dict[str, list[int]]:
    members: dict[str, list[int]] = {}
    for i, packet in enumerate(packets):
        members.setdefault(packet.format, []).append(i)
    return members
