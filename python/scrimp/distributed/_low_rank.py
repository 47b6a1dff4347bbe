"""PowerSGD (Vogels et al.). Its factors can be summed, so it needs all-reduces and no owners."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from scrimp._layout import ordered
from scrimp.distributed._exchange import Exchange
from scrimp.distributed._ledger import Member
from scrimp.distributed._saving import Extras
from scrimp.optim._state import State


@dataclass(frozen=True)
class LowRank:
    """For `compress` only: sends each gradient matrix as two factors of `rank` columns.

    Vectors, and matrices that the factors would not halve, travel uncompressed.
    """

    rank: int = 4

    def __post_init__(self) -> None:
        if type(self.rank) is not int or self.rank < 1:
            raise ValueError(f"LowRank got rank={self.rank!r}; choose a whole number from 1 up")


class Factors(Extras):
    """Keeps each matrix's right factor, from which the next step's power iteration starts."""

    def __init__(self, rank: int) -> None:
        self._rank = rank

    def matrix_shape(self, param: Tensor, order: tuple[int, ...]) -> tuple[int, int] | None:
        """None for a parameter that travels uncompressed."""
        if param.dim() < 2:
            return None
        rows, *rest = ordered(param, order).shape
        columns = math.prod(rest)
        return (rows, columns) if 2 * self._rank * (rows + columns) < rows * columns else None

    def _first_basis(self, member: Member) -> Tensor | None:
        shape = self.matrix_shape(member.param, member.order)
        if shape is None:
            return None
        generator = torch.Generator().manual_seed(member.number)
        basis = torch.randn(
            shape[1], self._rank, generator=generator, dtype=torch.float32, device="cpu"
        )
        return basis.to(member.param.device)

    def complete(self, member: Member) -> None:
        if "basis" not in member.state and (basis := self._first_basis(member)) is not None:
            member.state["basis"] = basis

    def restored(self, saved: State, member: Member) -> State:
        basis = self._first_basis(member)
        needed = {} if basis is None else {"basis": tuple(basis.shape)}
        found = {name: tuple(value.shape) for name, value in saved.items()}
        if found != needed:
            raise ValueError(f"it holds {found}, but LowRank(rank={self._rank}) needs {needed}")
        return {} if basis is None else {"basis": basis.copy_(saved["basis"])}

    def average(self, exchange: Exchange, gradients: Mapping[int, Tensor], scale: float) -> None:
        """Replaces each flat gradient, which `scale` unscales, with an estimate of the mean."""
        members, is_warm = exchange.ledger.members, exchange.steps >= exchange.warmup_steps
        matrices: dict[int, Tensor] = {}
        for number, flat in gradients.items():
            state = members[number].state
            if is_warm and "basis" in state:
                total = flat.float() * scale
                matrices[number] = total.add_(state.get("residual", 0)).view(
                    -1, len(state["basis"])
                )
        plain = [flat for number, flat in gradients.items() if number not in matrices]
        lefts = [matrix @ members[number].state["basis"] for number, matrix in matrices.items()]
        means = _means(exchange, [*lefts, *plain])
        for flat, mean in zip(plain, means[len(lefts) :], strict=True):
            flat.copy_(mean)
        lefts = [torch.linalg.qr(left).Q for left in means[: len(lefts)]]
        rights = _means(
            exchange, [m.T @ left for m, left in zip(matrices.values(), lefts, strict=True)]
        )
        for (number, matrix), left, right in zip(matrices.items(), lefts, rights, strict=True):
            state, estimate = members[number].state, left @ right.T
            if "residual" in state:
                state["residual"].copy_((matrix - estimate).view(-1))
            # A zero column would stay zero for ever, and a growing one overflow.
            norms = right.norm(dim=0)
            state["basis"] = torch.where(norms > 0, right / norms, state["basis"])
            gradients[number].copy_(estimate.view(-1) / scale)
        exchange.plain_bytes += sum(flat.nbytes for flat in gradients.values())


def _means(exchange: Exchange, tensors: list[Tensor]) -> list[Tensor]:
    if not tensors:
        return []
    flat = torch.cat([tensor.reshape(-1).float() for tensor in tensors]) / exchange.link.world_size
    exchange.packet_bytes += flat.nbytes
    parts = exchange.link.total(flat).split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
