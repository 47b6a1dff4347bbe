"""What all hooks on saved tensors need: one copy of a storage, no weights, and exact strides."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from scrimp import _torch_private
from scrimp._layout import element_span, gapless_span, is_dense, is_plain, spread
from scrimp.memory._turns import holding
from scrimp.memory._weight_watch import WeightWatch


class Stored(Protocol):
    def get(self) -> Tensor:
        """The flat tensor that was stored."""


class Saved:
    """Stands for one saved tensor until the backward."""

    def __init__(
        self, tensor: Tensor, restore: Callable[[], Tensor] | None, stored: Stored | None = None
    ) -> None:
        self.stored, self._restore = stored, restore
        self._version, self._shape = _torch_private.version(tensor), tensor.shape
        # An alias shares the version counter, and makes no cycle with the graph.
        self._alias = tensor.detach()
        if restore is not None:
            self._alias.data = tensor.new_empty(0)

    def unpack(self) -> Tensor:
        # Autograd leaves out its own check when there are hooks.
        version = _torch_private.version(self._alias)
        if version != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {tuple(self._shape)} is at version "
                f"{version}; expected version {self._version} instead. Change a clone of it"
            )
        return self._alias if self._restore is None else self._restore()


class _Copy:
    """A stretch of a storage, as it stood at one version."""

    def __init__(self, stored: Stored, span: range, tensor: Tensor) -> None:
        self.stored, self.span = stored, span
        self._facts = tensor.dtype, _torch_private.version(tensor)

    def holds(self, tensor: Tensor) -> bool:
        span = element_span(tensor)
        is_inside = self.span.start <= span.start and span.stop <= self.span.stop
        return is_inside and self._facts == (tensor.dtype, _torch_private.version(tensor))

    def view(self, shape: torch.Size, strides: tuple[int, ...], start: int) -> Tensor:
        flat = self.stored.get()
        return flat.as_strided(shape, strides, flat.storage_offset() + start - self.span.start)


class ActivationHooks(ABC):
    """A context manager that hands each activation that autograd saves to `store`, once."""

    def __init__(self, name: str | None) -> None:
        """Hooks with a name refuse to hide others of ours."""
        self._name = name
        self._copies: Any = WeakIdKeyDictionary()
        self._weights = WeightWatch()
        self._entered: list[ExitStack] = []

    @abstractmethod
    def accepts(self, tensor: Tensor) -> bool:
        """Whether to store this activation. Otherwise it stays as it is."""

    @abstractmethod
    def store(self, flat: Tensor) -> Stored:
        """Takes a contiguous stretch of elements, which saved tensors are views of."""

    def __enter__(self) -> None:
        with ExitStack() as stack:
            if self._name is not None:
                stack.enter_context(holding(self._name))
            stack.enter_context(self._weights.watching())
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack))
            self._entered.append(stack.pop_all())

    def __exit__(self, *exception: object) -> None:
        self._entered.pop().close()

    def pack(self, tensor: Tensor) -> Saved:
        if not is_storable(tensor) or self._weights.holds(tensor):
            return Saved(tensor, None)
        recast = self._weights.recaster(tensor)
        if recast is not None or not self.accepts(tensor):
            return Saved(tensor, recast)
        geometry = tensor.shape, tensor.stride()
        span = _span_to_store(tensor)
        if span is None:
            stored = self.store(tensor.detach().contiguous().view(-1))
            return Saved(tensor, lambda: spread(stored.get(), *geometry), stored)
        copies = self._copies.setdefault(tensor.untyped_storage(), weakref.WeakSet())
        copy = next((copy for copy in copies if copy.holds(tensor)), None)
        if copy is None:
            flat = tensor.detach().as_strided((len(span),), (1,), span.start)
            copy = _Copy(self.store(flat), span, tensor)
            copies.add(copy)
        return Saved(tensor, partial(copy.view, *geometry, element_span(tensor).start), copy.stored)

    def unpack(self, saved: Saved) -> Tensor:
        return saved.unpack()


def is_storable(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.numel() > 0 and not (tensor.is_conj() or tensor.is_neg())


def _span_to_store(tensor: Tensor) -> range | None:
    """The stretch of its storage to store. None if its elements have to be gathered."""
    base, span = _torch_private.base(tensor), element_span(tensor)
    if base.dtype == tensor.dtype and is_dense(base):
        whole = element_span(base)
        # Its siblings are likely to be saved too, as queries, keys and values are. A batch that
        # is a slice of a whole data set is not worth that.
        is_inside = whole.start <= span.start and span.stop <= whole.stop
        if is_inside and 4 * len(span) >= len(whole) and 8 * tensor.numel() >= len(span):
            return whole
    # What lies in the gaps may change under another version counter, as an LSTM's gates do.
    return gapless_span(tensor)
