"""Any elementwise torch optimizer between the two stages, unfused."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from scrimp.distributed import _checks
from scrimp.distributed._bucket import Run
from scrimp.distributed._exchange import write_values
from scrimp.distributed._ledger import Member
from scrimp.distributed._stepper import Stepper, moves
from scrimp.optim._rule import Group, GroupRules, check_max_grad_norm
from scrimp.optim._state import State


class TorchStepper(Stepper, GroupRules):
    """Steps fp32 copies of this rank's pieces, and sends how far they moved."""

    def __init__(self, optimizer_class: type[Any], arguments: dict[str, Any]) -> None:
        _checks.no_extras_beyond(inspect.signature(optimizer_class).parameters, arguments)
        extras = {"max_grad_norm": None, "stochastic_rounding": True}
        extras = {key: arguments.pop(key, default) for key, default in extras.items()}
        self._class, self._accepted = optimizer_class, inspect.signature(optimizer_class).parameters
        self._inner: Optimizer = optimizer_class([torch.zeros(2, 2, device="cpu")], **arguments)
        self.rules, self.defaults = self, self._inner.defaults | extras
        self.name = f"{optimizer_class.__module__}.{optimizer_class.__name__}"
        self.telltale_keys = tuple(self._inner.defaults)
        self._arguments = arguments
        self._require_elementwise()

    def check(self, group: Group) -> None:
        check_max_grad_norm(group["max_grad_norm"])

    def _alone(self, params: list[Tensor], group: Group) -> Optimizer:
        options = {k: group[k] for k in self._inner.defaults if k in self._accepted}
        optimizer: Optimizer = self._class(params, **self._arguments | options)
        return optimizer

    def _probe(self, parts: list[tuple[int, ...]], group: Group) -> tuple[Tensor, State]:
        """How twelve weights, held as tensors of these shapes, move in three steps."""

        def split(values: Tensor) -> list[Tensor]:
            pieces = values.split([torch.Size(shape).numel() for shape in parts])
            return [piece.view(shape).clone() for piece, shape in zip(pieces, parts, strict=True)]

        start = torch.arange(1, 13, dtype=torch.float32, device="cpu") / 8
        params = split(start)
        optimizer = self._alone(params, group | {"lr": 0.01})
        for step in (1, 2, 3):
            for param, gradient in zip(
                params, split((7 * step * start).sin() * start**2), strict=True
            ):
                param.grad = gradient
            optimizer.step()
        return torch.cat([param.view(-1) for param in params]) - start, optimizer.state[params[0]]

    def _require_elementwise(self) -> None:
        problem = f"{self.name} cannot be cut into stripes"
        try:
            whole, _ = self._probe([(3, 4)], self.defaults)
            cut, _ = self._probe([(5,), (7,)], self.defaults)
        except Exception as error:
            raise TypeError(f"{problem} ({error}); use scrimp.distributed.compress") from error
        if not torch.allclose(whole, cut, rtol=1e-3, atol=1e-6):
            raise TypeError(f"{problem}: it is not elementwise; use scrimp.distributed.compress")

    def complete(self, member: Member) -> None:
        if "inner" not in member.state:
            # Some optimizers make their state in the constructor.
            pieces = member.zeros(member.owned, torch.float32)
            member.state["inner"] = self._alone([pieces], self.groups[member.group]).state[pieces]

    def to_save(self, member: Member) -> State:
        if member.state["step"] > 0:
            return member.state
        # Distributed checkpoint loads only the keys that a new optimizer already shows.
        _, example = self._probe([(12,)], self.groups[member.group])
        zeros = member.zeros(member.owned, torch.float32)
        blank = {
            k: zeros.clone() if isinstance(v, Tensor) and v.dim() else v for k, v in example.items()
        }
        return member.state | {"inner": blank | {k: 0 * blank[k] for k in blank.keys() & {"step"}}}

    def restored(self, saved: State, member: Member) -> State:
        if saved.keys() != {"inner"}:
            raise ValueError(f"it holds {sorted(saved)}, so it is not for {self.name}")
        if member.state["step"] == 0:
            return {}
        inner = {}
        for name, value in saved["inner"].items():
            is_array = isinstance(value, Tensor) and value.dim() > 0
            if is_array and value.shape != (member.owned,):
                raise ValueError(
                    f"its {name} has shape {tuple(value.shape)}, not ({member.owned},)"
                )
            is_on_device = is_array or (
                isinstance(value, Tensor) and self.groups[member.group].get("fused")
            )
            inner[name] = (
                value.to(member.param.device, copy=True) if is_on_device else copy.deepcopy(value)
            )
        return {"inner": inner}

    def from_plain(self, plain: State, count: int | None) -> State:
        return {"step": int(bool(plain)) if count is None else count, "inner": plain}

    def reads_weights(self, group: Group) -> bool:
        return True

    def begin(self, received: Iterable[Run]) -> None:
        turn = self.turn
        copies: dict[Member, tuple[Tensor, Tensor]] = {}
        # Also where this rank owns nothing, so that its keys and counts match the others'.
        for member in turn.members:
            weights = member.own_part(turn.weights[member.number]).float()
            copies[member] = weights, torch.empty_like(weights)
        for run in received:
            run.decode_into([copies[member][1][piece.owned_span] for piece, member in run])
        self._inner.param_groups = [group | {"params": []} for group in self.groups]
        self._inner.state = defaultdict(dict)
        for member, (weights, gradient) in copies.items():
            weights.grad = gradient.mul_(turn.clips[member.group])
            self._inner.param_groups[member.group]["params"].append(weights)
            self._inner.state[weights] = member.state["inner"]
        self._inner.step()
        self._inner.param_groups, self._inner.state = [], defaultdict(dict)
        for member, (weights, _) in copies.items():
            weights.grad = None
            turn.results[member.number] = weights.sub_(member.own_part(turn.weights[member.number]))

    def write_updates(self, gradients: Run, updates: Run) -> None:
        values = [self.turn.results[piece.param][piece.owned_span] for piece in updates.pieces]
        group = self.groups[updates.members[0].group]
        write_values(values, updates, self.turn.seed, carries=moves(group))
