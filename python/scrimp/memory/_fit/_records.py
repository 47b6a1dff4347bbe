"""The entries of a tape. They refer to each other by index, so a dropped tape is freed at once."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from scrimp import _torch_private
from scrimp._swap.tensor import is_offloaded
from scrimp._torch_private import recording as _private
from scrimp.memory._fit._traits import Traits

WRITTEN = -1
"""In place of a position among an op's results, for a value that it writes over an input."""


class View(tuple[int, torch.dtype, torch.Size, tuple[int, ...], Any]):
    """A tensor without its memory: a value's index, a dtype, a shape, strides and an offset.

    A negative index is the complement of an `Outsider`'s.
    """

    __slots__ = ()

    def over(self, storage: UntypedStorage) -> Tensor:
        _, dtype, shape, strides, offset = self
        return torch.empty(0, dtype=dtype, device=storage.device).set_(
            storage, offset, shape, strides
        )


class Value:
    """The contents of one storage between two writes."""

    __slots__ = (
        "dtype",
        "is_mask",
        "is_read",
        "is_weight",
        "nbytes",
        "op",
        "overwrites",
        "released",
    )

    def __init__(self, op: int, nbytes: int, dtype: torch.dtype, overwrites: int = -1) -> None:
        self.op, self.nbytes, self.dtype, self.overwrites = op, nbytes, dtype, overwrites
        self.released: int | None = None
        """The last op during which the program held it."""
        self.is_read = False
        """By an op that can be replayed."""
        self.is_mask = self.is_weight = False


class Buffer(weakref.ref[UntypedStorage]):
    """A storage that the forward made. Its address may be reused, so it is known by identity."""

    __slots__ = ("identity", "is_returned", "is_saved", "is_watched", "sequence", "tensor", "value")
    identity: int
    value: int
    sequence: int
    tensor: weakref.ref[Tensor]
    is_saved: bool
    is_watched: bool
    """Marked so that a kernel which bypasses the dispatcher leaves a sign."""
    is_returned: bool
    """By a custom function that was given it, and that may have changed it unseen."""


class Op:
    __slots__ = (
        "args",
        "generator",
        "index",
        "inputs",
        "is_grad_enabled",
        "is_pure",
        "is_replayable",
        "key",
        "kwargs",
        "outputs",
        "random_state",
        "sequence",
        "traits",
    )
    args: list[Any]
    kwargs: dict[str, Any]
    random_state: torch.Generator

    def __init__(self, index: int, traits: Traits | None, is_replayable: bool) -> None:
        self.index, self.traits, self.is_replayable = index, traits, is_replayable
        self.is_pure = is_replayable
        """Whether it can be replayed from what was there before the forward."""
        self.is_grad_enabled = torch.is_grad_enabled()
        self.sequence = _private.next_sequence_number()
        """One more than that of its backward node, if it has one."""
        self.inputs: list[int] = []
        self.outputs: list[tuple[int, int]] = []
        """Each value's index, and its position among the results."""
        self.key: list[Any] = [traits]
        """Equal for the same op in two steps that take the same path."""
        self.generator: torch.Generator | None = None


class Outsider:
    """A storage that the forward did not make, such as a weight's or an input's."""

    __slots__ = ("_owner", "_version", "first_reader", "is_weight", "nbytes", "storage")

    def __init__(self, storage: UntypedStorage, tensor: Tensor, first_reader: Op) -> None:
        owner = _torch_private.base(tensor)
        self.storage, self.nbytes, self.first_reader = storage, storage.nbytes(), first_reader
        self.is_weight = isinstance(owner, torch.nn.Parameter)
        self._owner: Tensor | weakref.ref[Tensor] | None = None
        if not owner.is_inference():
            # A tensor with a history could come to lead back here, through the graph.
            self._owner = owner if owner.is_leaf else weakref.ref(owner)
            self._version = _torch_private.version(owner)

    def take_copy(self) -> None:
        self.storage, self._owner = self.storage.clone(), None

    def is_changed(self) -> bool:
        owner = self._owner() if isinstance(self._owner, weakref.ref) else self._owner
        is_written = owner is not None and _torch_private.version(owner) != self._version
        return is_written or self.storage.nbytes() < self.nbytes


class Whole:
    """An argument that has no storage to refer to: an offloaded weight, or a sparse matrix."""

    __slots__ = ("tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor, _torch_private.version(tensor)


class Statistic:
    """Stands for a running statistic, which a replay must not update again."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def has_storage(tensor: Tensor) -> bool:
    """Whether a storage and a `View` say all there is to say about it."""
    kind = type(tensor)
    if (
        kind is not Tensor
        and kind is not torch.nn.Parameter
        and _private.has_python_dispatch(tensor)
    ):
        return False
    return tensor.layout is torch.strided and not (
        tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    )


def is_constant(tensor: Tensor) -> bool:
    """Of a tensor without a storage: whether to hold it costs no memory."""
    return is_offloaded(tensor) or (tensor.layout is not torch.strided and tensor.is_leaf)


def flat_results(result: Any) -> Iterator[Any]:
    if isinstance(result, list | tuple):
        for item in result:
            yield from flat_results(item)
    else:
        yield result
