"""Logits that have not been computed, and that a model's own code can still take its loss from.

A hook hands the head a `StandIn` for its input, so its `F.linear` returns `Logits`. Those note how
the model scales, caps, shifts and reshapes them, until `F.cross_entropy` runs the chunked loss. So
labels, shifts and divisors stay the model's business, and no model is known by name.
"""

import dataclasses
import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from scrimp import _torch_private
from scrimp.memory._vocabulary.embedding import tied_embedding
from scrimp.memory._vocabulary.loss import linear_cross_entropy, product_dtype

_PROPERTIES = "shape dtype device layout ndim itemsize nbytes requires_grad grad_fn output_nr "
_PROPERTIES += "is_leaf is_cpu is_cuda is_meta is_nested is_sparse"
_METHODS = "size dim numel element_size is_floating_point is_complex __len__ __hash__ "
_METHODS += "requires_grad_ register_hook"
# These need no values.
_DESCRIPTIONS = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
}
# Accelerate and DistributedDataParallel do these to every output.
_COPIES = ("float", "clone")
_CROSS_ENTROPY, _EMBEDDING = inspect.signature(F.cross_entropy), inspect.signature(F.embedding)


class UnsupportedModel(TypeError):
    """Its loss cannot be computed without whole logits."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason, remedy)
        self.reason = reason

    def __str__(self) -> str:
        return "{}, so memory.chunk_loss cannot serve it. {}".format(*self.args)


class _Geometry(NamedTuple):
    """A contiguous tensor's. A meta tensor would serve, but `fit` would record its making."""

    shape: Sequence[int]
    dtype: torch.dtype

    def stride(self) -> list[int]:
        return [math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape))]

    def storage_offset(self) -> int:
        return 0


class _Valueless(Tensor):
    @classmethod
    def _like(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
        geometry: Any = _Geometry(shape, dtype)
        return _torch_private.without_storage(cls, geometry, device)

    def whole(self) -> Tensor:
        raise NotImplementedError

    def _intercept(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of a call whose first argument this is, or None if it needs the values."""
        raise NotImplementedError

    def _allow_reading(self, reader: str) -> None:
        pass

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DESCRIPTIONS:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if args and isinstance(args[0], _Valueless):
            result = args[0]._intercept(func, args, kwargs)
            if result is not None:
                return result
        return _with_values(func, args, kwargs)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _with_values(func, args, kwargs or {})


def _with_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def read(tensor: _Valueless) -> Tensor:
        tensor._allow_reading(getattr(func, "__name__", str(func)))
        return tensor.whole()

    args, kwargs = _torch_private.tree_map_only(_Valueless, read, (args, kwargs))
    return func(*args, **kwargs)


@dataclasses.dataclass
class Call:
    """One call of a model."""

    model: str
    is_running: bool = True
    """Until it has returned, its logits cannot be read."""
    is_unseen: bool = False
    """The model's hooks did not run, and its logits have not yet met a loss."""
    aliases: dict[int, Tensor] = dataclasses.field(default_factory=dict)
    """What `tied_embedding` has returned for the head, by the id of the weight."""
    has_reached_head: bool = False
    logits_bytes: int = 0
    """What they would have taken in float32."""

    def refuse(self, reason: str) -> NoReturn:
        raise UnsupportedModel(
            f"{self.model} {reason}",
            "Call remove() on what that returned, or use scrimp.autograd.linear_cross_entropy",
        )


class StandIn(_Valueless):
    """For the input of a head or of its tied embedding. To any other op it is that input."""

    _tensor: Tensor
    _call: Call

    @classmethod
    def of(cls, tensor: Tensor, call: Call) -> "StandIn":
        stand_in: StandIn = cls._like(tensor.shape, tensor.dtype, tensor.device)
        stand_in._tensor, stand_in._call = tensor, call
        return stand_in

    def whole(self) -> Tensor:
        return self._tensor

    def _intercept(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is F.linear:
            return Logits.of(self._call, self._tensor, *args[1:], **kwargs)
        if func is Tensor.to:  # Accelerate's hooks send a module's inputs to its device.
            return self.of(self._tensor.to(*args[1:], **kwargs), self._call)
        if func is F.embedding:
            given = _EMBEDDING.bind(*args, **kwargs).arguments
            if not any(map(given.get, ("max_norm", "scale_grad_by_freq", "sparse"))):
                weight, aliases = given["weight"], self._call.aliases
                rows, aliases[id(weight)] = tied_embedding(
                    self._tensor, aliases.get(id(weight), weight), given.get("padding_idx")
                )
                return rows
        return None


@dataclasses.dataclass(frozen=True)
class _Formula:
    """`scale * linear(hidden, weight, bias)`, and then capped as `linear_cross_entropy` does it."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0
    softcap: float | None = None

    def times(self, factor: float) -> "_Formula":
        softcap = None if self.softcap is None else self.softcap * abs(factor)
        return dataclasses.replace(self, scale=self.scale * factor, softcap=softcap)

    def after(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> "_Formula | None":
        """None if that op's result has no such formula."""
        hidden, classes, operand = self.hidden, len(self.weight), args[0] if args else None
        if name in (*_COPIES, "contiguous"):
            return self
        if kwargs:
            return None
        if name in ("mul", "rmul", "div", "truediv") and isinstance(operand, Real) and operand:
            return self.times(float(operand) if "mul" in name else 1 / float(operand))
        if name == "tanh" and self.softcap is None:
            return dataclasses.replace(self, softcap=1.0)
        if name == "add" and type(operand) in (Tensor, torch.nn.Parameter):
            assert operand is not None
            is_bias = operand.shape[-1:] == (classes,) == (operand.numel(),)
            if is_bias and (self.scale, self.softcap) == (1, None):
                bias = operand.reshape(-1) + (0 if self.bias is None else self.bias)
                return dataclasses.replace(self, bias=bias)
        if name in ("view", "reshape") and not isinstance(operand, torch.dtype):
            shape = operand if isinstance(operand, Sequence) else args
            if shape[-1] == classes:
                return self._with(hidden.reshape(*shape[:-1], hidden.shape[-1]))
        if name == "flatten" and len(args) == 2 and args[1] % hidden.dim() < hidden.dim() - 1:
            return self._with(hidden.flatten(*args))
        if name == "getitem" and _spares_last_dim(operand, hidden.dim()):
            return self._with(hidden[operand])
        return None

    def _with(self, hidden: Tensor) -> "_Formula":
        return dataclasses.replace(self, hidden=hidden)


def _spares_last_dim(index: Any, dims: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    if parts and isinstance(parts[-1], slice) and parts[-1] == slice(None):
        return True
    taken = (p.dim() if isinstance(p, Tensor) and p.dtype == torch.bool else 1 for p in parts)
    return sum(taken) < dims and not any(part is Ellipsis for part in parts)


class Logits(_Valueless):
    """Once the model has returned them they are computed when first read, by the model's ops."""

    _call: Call
    _formula: _Formula
    _compute: Callable[[], Tensor]
    _autocast: torch.dtype | None
    _has_gradient: bool
    _computed: Tensor | None

    @classmethod
    def of(cls, call: Call, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> "Logits":
        kind, operands = hidden.device.type, (hidden, weight, bias)
        watched = [t for t in operands if t is not None and not t.is_inference()]
        versions = list(map(_torch_private.version, watched))

        def compute() -> Tensor:
            if versions != list(map(_torch_private.version, watched)):
                raise RuntimeError(
                    "memory.chunk_loss computes logits when they are first read, and the head has "
                    "changed since this forward. Read them before the optimizer's step, which "
                    "step_in_backward=True takes during the backward"
                )
            return F.linear(hidden, weight, bias)

        call.has_reached_head = True
        call.logits_bytes += 4 * math.prod(hidden.shape[:-1]) * len(weight)
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        has_gradient = torch.is_grad_enabled() and any(t.requires_grad for t in watched)
        dtype = product_dtype(hidden, weight)
        formula = _Formula(hidden, call.aliases.get(id(weight), weight), bias)
        return cls._new(call, formula, dtype, compute, autocast, has_gradient)

    @classmethod
    def _new(
        cls,
        call: Call,
        formula: _Formula,
        dtype: torch.dtype,
        compute: Callable[[], Tensor],
        autocast: torch.dtype | None,
        has_gradient: bool,
    ) -> "Logits":
        hidden = formula.hidden
        new: Logits = cls._like((*hidden.shape[:-1], len(formula.weight)), dtype, hidden.device)
        new._call, new._formula, new._compute, new._computed = call, formula, compute, None
        new._autocast, new._has_gradient = autocast, has_gradient
        if has_gradient:
            new.requires_grad_().register_hook(_refuse_gradient)
        return new

    def whole(self) -> Tensor:
        if self._computed is None:
            self._computed = self._evaluate()
        return self._computed

    def _evaluate(self) -> Tensor:
        """Keeps nothing, so that the steps on the way to a result are freed."""
        if self._computed is not None:
            return self._computed
        with torch.set_grad_enabled(self._has_gradient), self._as_in_the_head():
            return self._compute()

    def _as_in_the_head(self) -> torch.autocast:
        return torch.autocast(self.device.type, self._autocast, self._autocast is not None)

    def _allow_reading(self, reader: str) -> None:
        if self._call.is_running:
            self._call.refuse(f"calls {reader} on its logits in a way that needs all of them")
        if self._call.is_unseen:
            self._call.is_unseen = False
            warnings.warn(
                f"{reader} makes the logits of {self._call.model} whole. If peft or another class "
                "wraps that model, give memory.chunk_loss the wrapper",
                stacklevel=2,
            )

    def _intercept(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, call, dtype = getattr(func, "__name__", ""), self._call, self.dtype
        name = name[2:-2] if name.startswith("__") else name
        if self._computed is not None or not (call.is_running or call.is_unseen or name in _COPIES):
            return None
        if func is F.cross_entropy:
            return self._loss(**_CROSS_ENTROPY.bind(*args, **kwargs).arguments)
        formula = self._formula.after(name, args[1:], kwargs)
        if name == "float":
            dtype = torch.float32
        elif name == "add" and formula is not None:
            dtype = torch.promote_types(dtype, args[1].dtype)
        elif name == "to":
            given = [*args[1:], *kwargs.values()]
            if all(each in (dtype, torch.float32, self.device) for each in given):
                formula, dtype = self._formula, torch.float32 if torch.float32 in given else dtype
        if formula is None:
            return None

        def compute() -> Tensor:
            values: Tensor = func(self._evaluate(), *args[1:], **kwargs)
            return values

        return self._new(call, formula, dtype, compute, self._autocast, self._has_gradient)

    def _loss(self, input: Tensor, target: Tensor, **options: Any) -> Tensor | None:
        others = [options.pop(name, None) for name in ("weight", "size_average", "reduce")]
        if any(o is not None for o in others) or self.dim() != 2 or target.is_floating_point():
            return None
        self._call.is_unseen, formula = False, self._formula
        options |= {"scale": formula.scale, "softcap": formula.softcap}
        with self._as_in_the_head():
            loss = linear_cross_entropy(
                formula.hidden, formula.weight, target, formula.bias, **options
            )
        return loss.float() if self.dtype == torch.float32 else loss

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.whole().__deepcopy__(memo)  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole().__reduce_ex__(protocol)


def _refuse_gradient(gradient: Tensor | None) -> None:
    """torch hands a custom autograd function its arguments as they are."""
    if gradient is not None:
        raise RuntimeError(
            "the logits that memory.chunk_loss returns went straight into a custom autograd "
            "function, whose gradient cannot reach the model; pass it logits.contiguous()"
        )
