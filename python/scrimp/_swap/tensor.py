"""A tensor that has no memory on its device. Each op that needs its values borrows some."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NoReturn, TypeGuard

import torch
from torch import Tensor, nn

from scrimp import _torch_private
from scrimp._layout import element_span
from scrimp._pages import may_be_mapped, release_mapped
from scrimp._swap.cell import Cell, Store

_aten = torch.ops.aten
_OVERWRITERS = (_aten.copy_, _aten.fill_, _aten.zero_, _aten.normal_, _aten.uniform_)
_READ_NO_VALUES = (
    _aten.empty_like,
    _aten.zeros_like,
    _aten.ones_like,
    _aten.full_like,
    _aten.new_empty,
    _aten.new_empty_strided,
    _aten.new_zeros,
    _aten.new_ones,
    _aten.new_full,
)
_HALF_TYPES = (torch.bfloat16, torch.float16)
_COPIED_AT_ONCE = 1 << 20


@dataclass(frozen=True, order=True)
class Address:
    """What `data_ptr()` gives. Libraries compare addresses to find tied weights, and this compares.

    It is no int, so that nothing can take it for a pointer.
    """

    cell: int
    offset: int

    def __add__(self, nbytes: int) -> "Address":
        return Address(self.cell, self.offset + nbytes)

    def __index__(self) -> NoReturn:
        raise RuntimeError("an offloaded tensor has no address; pass a clone() of it")


class OffloadedTensor(Tensor):
    """Views of it, and casts to half precision, are offloaded too. So autograd saves no memory."""

    cell: Cell
    stored_dtype: torch.dtype

    __torch_function__ = _torch_private.NO_TORCH_FUNCTION

    def __new__(
        cls, cell: Cell, like: Tensor, stored_dtype: torch.dtype | None = None
    ) -> "OffloadedTensor":
        tensor: OffloadedTensor = _torch_private.without_storage(cls, like, cell.device)
        tensor.cell, tensor.stored_dtype = cell, stored_dtype or like.dtype
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if args and is_offloaded(args[0]):
            if torch.Tag.inplace_view in func.tags:
                raise RuntimeError(f"{func} cannot reshape an offloaded tensor; clone it first")
            if func.overloadpacket in _READ_NO_VALUES:
                kwargs["device"] = kwargs.get("device") or args[0].device
                return func(_on_meta(args[0], args[0].dtype), *args[1:], **kwargs)
            if func.is_view:
                result = func.decompose(*args, **kwargs)
                return _view(func, args, kwargs) if result is NotImplemented else result
            if func is _torch_private.CAST and _is_cast_to_half(args[0], kwargs):
                like = _on_meta(args[0], kwargs["dtype"])
                return OffloadedTensor(args[0].cell.copy(), like, torch.float32)
            if func is _aten.copy_.default and may_be_mapped(args[1]):
                return _copy_from_file(args[0], args[1])
            if func is _aten.embedding.default and is_read_in_windows(args[0]):
                return _rows_of(args[0], args[1])
        if func is _torch_private.FLATTEN_RNN_WEIGHTS:
            # It would move the weights into one buffer on the device. cuDNN also works without.
            return torch.empty(0, dtype=args[0][0].dtype, device=args[0][0].device)
        if func is _torch_private.UNSCALE:
            # A GradScaler passes every gradient at once.
            for gradient in args[0]:
                _run(func, ([gradient], *args[1:]), kwargs)
            return None
        return _run(func, args, kwargs)

    def byte_span(self, elements: range) -> range:
        size = self.stored_dtype.itemsize
        return range(elements.start * size, elements.stop * size)

    def loaded(self) -> Tensor:
        """A plain copy on its device."""
        return self.detach().clone()

    @property
    def data(self) -> Tensor:
        return _torch_private.DATA.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.device != self.device:
            raise RuntimeError(
                f"a weight that is offloaded for {self.device} cannot move to {value.device}. Give "
                "offload_weights the device, or load the state_dict() into another model"
            )
        if value is not self:
            is_whole = is_offloaded(value) and value.stored_dtype == value.dtype
            new = value if is_whole else offloaded(value.detach().clone(), self.cell.store)
            assert is_offloaded(new)
            _torch_private.DATA.__set__(self, new)
            self.cell, self.stored_dtype = new.cell, new.stored_dtype

    def data_ptr(self) -> Address:  # type: ignore[override]
        return Address(self.cell.number, int(self.storage_offset()) * self.itemsize)

    def numpy(self, *, force: bool = False) -> Any:
        return self.loaded().requires_grad_(self.requires_grad).numpy(force=force)

    def tolist(self) -> Any:
        return self.loaded().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return (
            f"OffloadedTensor(size={tuple(self.shape)}, dtype={self.dtype}, "
            f"device='{self.device}', to={self.cell.store.port.place!r})"
        )

    def _as_plain(self) -> Tensor:
        if isinstance(self, nn.Parameter):
            return nn.Parameter(self.loaded(), self.requires_grad)
        return self.loaded().requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self._as_plain())  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_plain().__reduce_ex__(protocol)


def is_offloaded(value: object) -> TypeGuard[OffloadedTensor]:
    return type(value) is OffloadedTensor


def offloaded(tensor: Tensor, store: Store, device: torch.device | None = None) -> OffloadedTensor:
    """Takes over the tensor's memory, which nobody may change again. A meta tensor gives none."""
    like = torch.empty_like(tensor, device="meta")
    cell = Cell(store, tensor.nbytes, device or tensor.device)
    if not tensor.is_meta:
        dense = tensor.detach().to(cell.device)
        dense = dense if dense.stride() == like.stride() else dense.clone()
        cell.write(0, dense.as_strided((dense.numel(),), (1,)))
    return OffloadedTensor(cell, like)


def repeated(piece: Tensor, length: int, store: Store) -> OffloadedTensor:
    """A flat tensor of `piece` over and over, made without ever holding all of it."""
    cell = Cell(store, length * piece.itemsize, piece.device)
    for start in range(0, length, len(piece)):
        cell.write(start * piece.itemsize, piece[: length - start])
    return OffloadedTensor(cell, torch.empty(length, dtype=piece.dtype, device="meta"))


def write_all(writes: list[Callable[[], None]]) -> None:
    """Makes every write even if one raises, so that weights and state stay in step."""
    with ExitStack() as stack:
        for write in reversed(writes):
            stack.callback(write)


def _copy_from_file(target: OffloadedTensor, source: Tensor) -> OffloadedTensor:
    """Neither is resident as a whole, unless their layouts differ."""
    pieces: Iterable[tuple[Tensor, Tensor]] = [(target, source)]
    if target.shape == source.shape and target.is_contiguous() and source.is_contiguous():
        flat = _view(_aten.view.default, (target, [-1]), {})
        windows = _view(_aten.split.Tensor, (flat, _COPIED_AT_ONCE), {})
        pieces = zip(windows, source.view(-1).split(_COPIED_AT_ONCE), strict=True)
    for window, values in pieces:
        _run(_aten.copy_.default, (window, values), {})
        release_mapped(values)
    release_mapped(source)  # Linux maps a few pages around each that is read.
    return target


def is_read_in_windows(table: Tensor) -> bool:
    """Whether an embedding takes its rows from this offloaded weight without loading all of it."""
    return table.dim() == 2 and table.is_contiguous() and table.numel() > 2 * _COPIED_AT_ONCE


def _rows_of(table: OffloadedTensor, ids: Tensor) -> Tensor:
    """Loads only the windows that have a wanted row. The host has to wait for the ids."""
    if ids.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(f"an embedding's indices are {ids.dtype}; pass torch.int64")
    height = max(1, _COPIED_AT_ONCE // table.shape[1])
    in_order, places = ids.reshape(-1).sort()
    if len(in_order) and not 0 <= in_order[0] <= in_order[-1] < len(table):
        raise IndexError(f"index out of range for an embedding of {len(table)} rows")
    rows = torch.empty(len(in_order), table.shape[1], dtype=table.dtype, device=table.device)
    numbers, counts = (t.tolist() for t in (in_order // height).unique(return_counts=True))
    for number, own, to in zip(numbers, in_order.split(counts), places.split(counts), strict=True):
        start = number * height
        window = _view(_aten.slice.Tensor, (table, 0, start, start + height), {})
        rows.index_copy_(0, to, _run(_aten.index_select.default, (window, 0, own - start), {}))
    return rows.view(*ids.shape, table.shape[1])


def _on_meta(tensor: OffloadedTensor, dtype: torch.dtype) -> Tensor:
    whole = torch.empty(
        tensor.cell.nbytes // tensor.stored_dtype.itemsize, dtype=dtype, device="meta"
    )
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _is_cast_to_half(tensor: OffloadedTensor, options: dict[str, Any]) -> bool:
    same = {
        "device": tensor.device,
        "layout": tensor.layout,
        "memory_format": torch.preserve_format,
    }
    return (
        tensor.dtype == torch.float32
        and options.get("dtype") in _HALF_TYPES
        and tensor.numel() == len(element_span(tensor))
        and all(options.get(key) in (None, value) for key, value in same.items())
    )


def _view(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor = args[0]

    def wrap(view: Tensor) -> OffloadedTensor:
        is_cast = tensor.dtype != tensor.stored_dtype
        if view.is_conj() or view.is_neg() or (is_cast and view.dtype != tensor.dtype):
            raise RuntimeError(f"{func} cannot make this view of an offloaded tensor; clone it")
        # Whatever the mode, a view is an inference tensor only if its base is one.
        with torch.inference_mode(tensor.is_inference()):
            return OffloadedTensor(tensor.cell, view, tensor.stored_dtype if is_cast else None)

    if func is _aten.detach.default:
        return wrap(tensor)
    views = func(_on_meta(tensor, tensor.dtype), *args[1:], **kwargs)
    return _torch_private.tree_map_only(Tensor, wrap, views)


class _Loan:
    """The stretch of one cell that an op's operands lie in, on the device."""

    def __init__(self, operands: list[OffloadedTensor], is_changed: bool, is_read: bool) -> None:
        spans = [tensor.byte_span(element_span(tensor)) for tensor in operands]
        unit = max(tensor.stored_dtype.itemsize for tensor in operands)
        start, stop = min(span.start for span in spans), max(span.stop for span in spans)
        self._span = range(start // unit * unit, -(-stop // unit) * unit)
        self._first, self.is_changed = operands[0], is_changed
        cell = self._first.cell.reader()
        if is_read:
            self._flat = cell.read(self._span, to_change=is_changed)
            if cell.is_foreseen:
                cell.store.foresee(cell, self._span)
        else:
            self._flat = torch.empty(len(self._span), dtype=torch.uint8, device=cell.device)
        self._is_cast = self._first.dtype != self._first.stored_dtype
        if self._is_cast:
            self._flat = self._flat.view(self._first.stored_dtype).to(self._first.dtype)

    def stand_in(self, tensor: OffloadedTensor) -> Tensor:
        flat = self._flat.view(tensor.dtype)
        start = tensor.storage_offset() - self._span.start // tensor.stored_dtype.itemsize
        return flat.as_strided(tensor.shape, tensor.stride(), flat.storage_offset() + start)

    def give_back(self) -> None:
        flat = self._flat.to(self._first.stored_dtype) if self._is_cast else self._flat
        self._first.cell.write(self._span.start, flat)
        self._first.cell.store.churn.add(flat.nbytes)


def _offloaded_in(values: Iterable[Any]) -> list[OffloadedTensor]:
    return [leaf for leaf in _torch_private.tree_leaves(values) if is_offloaded(leaf)]


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func.namespace == "c10d":
        # It would go on writing after its operands had been given back.
        raise RuntimeError(f"{func} cannot take an offloaded tensor; pass a clone() of it")
    changed = _offloaded_in(_torch_private.written_arguments(func, args, kwargs))
    by_cell: dict[Cell, list[OffloadedTensor]] = {}
    for tensor in _offloaded_in((args, kwargs)):
        by_cell.setdefault(tensor.cell, []).append(tensor)
    loans = {}
    for cell, operands in by_cell.items():
        is_changed = any(tensor.cell is cell for tensor in changed)
        is_overwritten = (
            is_changed
            and func.overloadpacket in _OVERWRITERS
            and len(operands) == 1
            and operands[0].numel() == len(element_span(operands[0]))
        )
        loans[cell] = _Loan(operands, is_changed, is_read=not is_overwritten)

    originals: dict[int, tuple[Tensor, OffloadedTensor]] = {}

    def lend(tensor: OffloadedTensor) -> Tensor:
        stand_in = loans[tensor.cell].stand_in(tensor)
        originals[id(stand_in)] = stand_in, tensor
        return stand_in

    args, kwargs = _torch_private.tree_map_only(OffloadedTensor, lend, (args, kwargs))
    result = func(*args, **kwargs)
    if not changed:
        return result
    if any(stand_in.shape != tensor.shape for stand_in, tensor in originals.values()):
        raise RuntimeError(f"{func} cannot resize an offloaded tensor; give it one that fits")
    write_all([loan.give_back for loan in loans.values() if loan.is_changed])
    return _torch_private.tree_map_only(Tensor, lambda t: originals.get(id(t), (t, t))[1], result)
