"""Hooks that keep saved activations in a few bits."""

from collections.abc import Callable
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
from scrimp.memory._saved.guards import Copy, Kept
from scrimp.memory._saved.packing import Packed, Tolerance
from scrimp.memory._saved.storing import Method, StoringHooks
from scrimp.memory._saved.tolerance import Call, CallWatch, tolerance
from scrimp.memory._saved.transforms import TransformWatch
from scrimp.memory._saved.undo import Undo

_FEWEST_PACKED = _ops.BLOCK

Packer = Callable[[Tensor], Packed | None]


class _PackedCopy(Copy):
    def __init__(self, packed: Packed, tensor: Tensor, tolerance: Tolerance) -> None:
        super().__init__(tensor, element_span(tensor))
        self.packed, self.tolerance = packed, tolerance
        # What lies in a view's gaps was not packed.
        self._only_view = None if is_dense(tensor) else _geometry(tensor)

    def serves(self, tensor: Tensor, allowed: Tolerance) -> bool:
        is_whole = self._only_view in (None, _geometry(tensor))
        return self.tolerance <= allowed and is_whole and self.covers(tensor)


def _geometry(tensor: Tensor) -> tuple[torch.Size, tuple[int, ...], int]:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset())


def _is_held_by_graph(tensor: Tensor) -> bool:
    """The graph holds a leaf that needs a gradient, so a copy could only add to memory."""
    base = _torch_private.base(tensor)
    return base.is_leaf and base.requires_grad


class _Compression(StoringHooks):
    def __init__(self, bits: int | None, error_bound: float | None) -> None:
        super().__init__("compress_activations")
        self._bits, self._error_bound, self._calls = bits, error_bound, CallWatch()
        # For each storage, the saved tensors that the graph holds as they are.
        self._kept: Any = WeakIdKeyDictionary()

    def prepare(self, undo: Undo, transforms: TransformWatch) -> None:
        super().prepare(undo, transforms)
        self._calls.install(undo)

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        if self._calls.was_compiled and exception[0] is None:
            raise RuntimeError(
                "compress_activations cannot tell what a torch.compile graph saves, or why; "
                "call the model uncompiled"
            )

    def choose(self, tensor: Tensor) -> Method | Kept:
        kept = self._kept.setdefault(tensor.untyped_storage(), WeakSet())
        # While the graph holds the storage itself, a copy would free nothing.
        if not (kept or _is_held_by_graph(tensor)) and (method := self._method(tensor)):
            return method
        kept.add(saved := Kept(tensor))
        return saved

    def _method(self, tensor: Tensor) -> Method | None:
        if tensor.numel() < _FEWEST_PACKED:
            return None
        call = self._calls.call
        allowed = tolerance(tensor, call) if tensor.dtype in _ops.FLOAT_TYPES else Tolerance.NONE
        if allowed == Tolerance.LITTLE and allowed.bits(self._bits) == self._bits:
            allowed = Tolerance.ANY
        bits, bound = allowed.bits(self._bits), self._error_bound
        packer = (
            partial(packing.quantize, bits=bits, error_bound=bound)
            if allowed
            else _exact(tensor, call)
        )
        takes_any_values = call is not None and call.takes_any_values
        if packer is None:
            return None
        return Method(partial(_shrink, packer, allowed, takes_any_values), not allowed)


def _exact(tensor: Tensor, call: Call | None) -> Packer | None:
    """Looking at values waits for a GPU, so it is done only where it is likely to pay."""
    if tensor.dtype == torch.int64:
        # Indices that an op was given, such as tokens, are still the caller's.
        return None if call and call.was_given(tensor) else packing.pack_indices
    is_factor = call is not None and call.name == "mul"
    may_be_mask = tensor.dtype == torch.bool or tensor.is_cpu or is_factor
    return packing.pack_mask if may_be_mask and not tensor.requires_grad else None


def _shrink(
    packer: Packer,
    allowed: Tolerance,
    subtract_noise: bool,
    tensor: Tensor,
    copies: list[_PackedCopy],
) -> Callable[[], Tensor] | None:
    serving = (copy for copy in copies if copy.serves(tensor, allowed))
    copy = min(serving, key=lambda copy: copy.tolerance, default=None)
    if copy is None:
        packed = packer(tensor)
        if packed is None or packed.nbytes >= len(element_span(tensor)) * tensor.itemsize:
            return None
        copies.append(copy := _PackedCopy(packed, tensor, allowed))
    return copy.restorer(tensor, partial(copy.packed.unpack, subtract_noise))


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
