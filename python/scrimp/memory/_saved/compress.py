"""Hooks that keep saved activations in a few bits."""

import itertools
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from scrimp import _ops, _torch_private
from scrimp._layout import element_span, is_dense
from scrimp.memory._saved import packing
from scrimp.memory._saved.guards import Copy, Kept, Restored, is_storable
from scrimp.memory._saved.hooks import SavedTensorHooks, exclusive_hooks
from scrimp.memory._saved.packing import Packed, Tolerance
from scrimp.memory._saved.tolerance import Call, CallWatch, tolerance
from scrimp.memory._saved.weights import WeightWatch

_serial_numbers = itertools.count()


class _PackedCopy(Copy):
    def __init__(self, packed: Packed, tensor: Tensor, loss: Tolerance) -> None:
        super().__init__(tensor, element_span(tensor))
        self._packed, self._loss = packed, loss
        # What lies in a view's gaps was not packed.
        self._only_view = None if is_dense(tensor) else _geometry(tensor)
        self.rank = loss, next(_serial_numbers)

    def serves(self, tensor: Tensor, allowed: Tolerance) -> bool:
        is_whole = self._only_view in (None, _geometry(tensor))
        return self._loss <= allowed and is_whole and self.covers(tensor)

    def get(self, closer: bool) -> Tensor:
        return self._packed.unpack(subtract_noise=closer)


def _geometry(tensor: Tensor) -> tuple[torch.Size, tuple[int, ...], int]:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset())


def _is_held_by_graph(tensor: Tensor) -> bool:
    """The graph holds a leaf that needs a gradient, so a copy could only add to memory."""
    base = _torch_private.base(tensor)
    return base.is_leaf and base.requires_grad


class _Compression(SavedTensorHooks):
    def __init__(self, bits: int | None, error_bound: float | None) -> None:
        super().__init__()
        self._bits, self._error_bound = bits, error_bound
        self._weights, self._calls = WeightWatch(), CallWatch()
        # For each storage, what the graph holds of it: packed copies, and tensors left as they are.
        self._copies: Any = WeakIdKeyDictionary()
        self._kept: Any = WeakIdKeyDictionary()

    def companions(self) -> Iterable[AbstractContextManager[Any]]:
        exclusive = exclusive_hooks("compress_activations")
        return exclusive, self._weights.watching(), self._calls.refusing_compilation()

    def pack(self, tensor: Tensor) -> Kept:
        if not is_storable(tensor) or self._weights.holds(tensor) or _is_held_by_graph(tensor):
            return Kept(tensor)
        kept = self._kept.setdefault(tensor.untyped_storage(), WeakSet())
        # While the graph holds the storage itself, a copy would free nothing.
        if not kept and (smaller := self._shrink(tensor)) is not None:
            return smaller
        kept.add(saved := Kept(tensor))
        return saved

    def _shrink(self, tensor: Tensor) -> Restored | None:
        if (recast := self._weights.recaster(tensor)) is not None:
            return Restored(tensor, recast)
        if tensor.numel() < _ops.BLOCK:
            return None
        call = self._calls.call
        allowed = tolerance(tensor, call) if tensor.dtype in _ops.FLOAT_TYPES else Tolerance.NONE
        copies = self._copies.setdefault(tensor.untyped_storage(), WeakSet())
        if allowed == Tolerance.LITTLE and allowed.bits(self._bits) == self._bits:
            allowed = Tolerance.ANY
        # The choice among several must not depend on the order of a set.
        serving = (copy for copy in copies if copy.serves(tensor, allowed))
        copy = min(serving, key=lambda copy: copy.rank, default=None)
        if copy is None:
            packed = self._quantized(tensor, allowed) if allowed else _exactly(tensor, call)
            if packed is None or packed.nbytes >= len(element_span(tensor)) * tensor.itemsize:
                return None
            copies.add(copy := _PackedCopy(packed, tensor, allowed))
        return copy.stand_in(tensor, partial(copy.get, call is not None and call.takes_any_values))

    def _quantized(self, tensor: Tensor, allowed: Tolerance) -> Packed:
        return packing.quantize(tensor, allowed.bits(self._bits), self._error_bound)


def _exactly(tensor: Tensor, call: Call | None) -> Packed | None:
    """Looking at values waits for a GPU, so it is done only where it is likely to pay."""
    if tensor.dtype == torch.int64:
        # Indices that an op was given, such as tokens, are still the caller's.
        return None if call and call.was_given(tensor) else packing.pack_indices(tensor)
    is_factor = call is not None and call.name == "mul"
    may_be_mask = tensor.dtype == torch.bool or tensor.is_cpu or is_factor
    return packing.pack_mask(tensor) if may_be_mask and not tensor.requires_grad else None


def compress_activations(
    bits: int | None = None, error_bound: float | None = None
) -> AbstractContextManager[None]:
    """A context in which autograd saves activations in fewer bits. Pass one of the two options.

    The forward's results do not change. Gradients come from the rounded activations.

    `bits` is 2, 4 or 8, and rounds at random so that each element is right on average. Softmax,
    attention, recurrent layers and activations with a kink other than ReLU always get 8.
    `error_bound` instead guarantees that no element is further than that from its true value.

    Masks and pooling indices are packed without loss, and a ReLU keeps which elements were zero.
    Weights, normalization statistics, float64, and whatever a loss or an op such as log, div or max
    saves, stay as they are. The context can be used again, and the backward may run outside it.
    """
    packing.check_precision(bits, error_bound)
    return _Compression(bits, error_bound)
