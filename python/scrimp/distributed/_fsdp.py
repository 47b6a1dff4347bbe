"""Compresses the gradient traffic of a model that FSDP2 shards, for any optimizer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from scrimp import _ops
from scrimp._torch_private import parallel as _private
from scrimp.codecs import Codec
from scrimp.distributed import _checks, _registry, _saving, _stats
from scrimp.distributed._agreement import agree
from scrimp.distributed._link import Link
from scrimp.distributed._recipe import DEFAULT, Recipe, as_recipe, route_for
from scrimp.distributed._scatter import Scatter, Scattered
from scrimp.optim._checkpoint import StateDict, require_readable_version


def compress_fsdp(
    model: nn.Module,
    codec: Codec | Recipe = DEFAULT,
    *,
    grad_scaler: Any = None,
    warmup_steps: int = 0,
    error_feedback: bool = True,
    residual_dtype: torch.dtype = torch.float32,
) -> "ShardExchange":
    """Makes each `fully_shard` module in `model` send its gradients through `codec`.

    Every rank must call it, after the last `fully_shard`. Weights still travel exactly, so a
    `Recipe`'s `down` has no part. The other arguments are `compress`'s. To compress only between
    nodes, shard inside each and give `ShardedOptimizer` the mesh.
    """
    from torch.distributed.fsdp import FSDPModule  # Slow to import.

    named = model.named_modules() if isinstance(model, nn.Module) else ()
    modules = {name: module for name, module in named if isinstance(module, FSDPModule)}
    units = [(n, *unit) for n, module in modules.items() for unit in _private.fsdp_units(module)]
    if not units:
        raise TypeError(f"no parameter of this {type(model).__name__} is sharded; call fully_shard")
    mesh, error, facts, scatters = units[0][1], None, [], {}
    link = Link(mesh.get_group(mesh.ndim - 1))
    try:
        _checks.whole_numbers(0, warmup_steps=warmup_steps)
        carried, recipe = _checks.residual_dtype(residual_dtype, error_feedback), as_recipe(codec)
        facts, count = [f"codec {codec}, {warmup_steps=} and residuals of {carried}"], 0
        owners: dict[int, Scatter] = {}
        for name, own_mesh, params in units:
            _check_unit(name, own_mesh, mesh, is_taken=name in scatters, module=modules[name])
            if id(params[0].sharded) in owners:  # fully_shard was given a list of modules.
                scatters[name] = owners[id(params[0].sharded)]
                continue
            members = [
                Scattered(number, param, route_for(param.sharded, recipe).up)
                for number, param in enumerate(params, count)
            ]
            for member in members:
                _check_member(member)
            facts.append(f"a module '{name}' of shapes {[tuple(p.shape) for p in params]}")
            scatters[name] = Scatter(members, link, warmup_steps, carried, grad_scaler)
            owners[id(params[0].sharded)], count = scatters[name], count + len(params)
    except Exception as caught:
        error = caught
    agree(link, torch.device(mesh.device_type), facts, error)
    exchange = ShardExchange(list(owners.values()), link)
    for name, scatter in scatters.items():
        module: Any = modules[name]
        module.set_custom_reduce_scatter(scatter)
        # The hook also holds the exchange, which so lives as long as the model does.
        module.register_forward_pre_hook(partial(scatter.watch, exchange))
        _registry.note(module, exchange)
    return exchange


def _check_unit(name: str, mesh: Any, first: Any, *, is_taken: bool, module: Any) -> None:
    where = f"module '{name}'" if name else "the model"
    if mesh.ndim != 1:
        raise ValueError(
            f"{where} is sharded on a mesh of shape {tuple(mesh.shape)}, so FSDP all-reduces "
            "between its replicas, uncompressed. Call fully_shard on the inner dimension alone, "
            "and give ShardedOptimizer the whole mesh"
        )
    if is_taken or mesh.mesh.tolist() != first.mesh.tolist():
        raise ValueError(
            f"{where} has parameters sharded over ranks {mesh.mesh.tolist()}, and others are over "
            f"{first.mesh.tolist()}; call compress_fsdp on modules that share one mesh"
        )
    if any(isinstance(found, ShardExchange) for found in _registry.exchanges_in(module)):
        raise ValueError(f"{where} is compressed already; call compress_fsdp once")


def _check_member(member: Scattered) -> None:
    param: Any = member.source.sharded
    if all(placement.is_replicate() for placement in param.placements):
        raise ValueError(
            f"parameter {member.number} is replicated, so it is never reduce-scattered; use "
            "fully_shard, or ShardedOptimizer on a plain model"
        )
    if param.requires_grad and param.dtype not in _ops.FLOAT_TYPES:
        raise TypeError(
            f"parameter {member.number} has dtype {param.dtype}; convert it to float32, bfloat16 "
            "or float16"
        )


class ShardExchange:
    """What `compress_fsdp` returns. Save its `state_dict()` with the optimizer's."""

    def __init__(self, scatters: list[Scatter], link: Link) -> None:
        self._scatters, self._link = scatters, link
        # By global rank: under tensor or pipeline parallelism, several groups save side by side.
        self._name = _saving.part_name(dist.get_rank(), dist.get_world_size())

    def stats(self) -> dict[str, float]:
        """This rank's counts, as `ShardedOptimizer.stats` gives them, for gradients alone."""
        scatters = self._scatters
        residuals = [m.residual for m in self._members() if m.residual is not None]
        is_lossless = all(member.codec.lossless for member in self._members())
        squares = sum(float(s.gradient_squares or 0) for s in scatters)
        packet_bytes = sum(scatter.packet_bytes for scatter in scatters)
        plain_bytes = sum(scatter.plain_bytes for scatter in scatters)
        return {
            "steps": max(scatter.steps for scatter in scatters),
            "bytes_sent": self._link.bytes_sent,
            "compression_ratio": _stats.compression_ratio(plain_bytes, packet_bytes),
            "seconds_waited": self._link.seconds_waited,
            "relative_error": _stats.relative_error(residuals, squares, is_lossless=is_lossless),
            "state_bytes": sum(residual.nbytes for residual in residuals),
        }

    def state_dict(self) -> StateDict:
        """This rank's part: its residuals. It never communicates."""
        return {self._name: self._saved(lambda member, rows: rows)}

    def full_state_dict(self) -> StateDict:
        """The mean of the ranks' residuals, for any world size. Every rank must call it."""

        def mean(member: Scattered, rows: Tensor) -> Tensor:
            total = self._link.total(member.from_rows(rows).float())
            return total.div_(self._link.world_size).cpu()

        return {"pending": self._saved(mean)}

    @torch.no_grad()
    def load_state_dict(self, state_dict: StateDict) -> None:
        """Loads this rank's own part or a full state dict, or else raises and changes nothing."""
        is_whole = "pending" in state_dict
        saved = state_dict.get("pending" if is_whole else self._name)
        if not isinstance(saved, dict) or "residuals" not in saved:
            raise ValueError(
                f"the checkpoint has the keys {list(state_dict)[:4]}, but this is {self._name}. "
                "Load what compress_fsdp saved on this rank, or its full_state_dict()"
            )
        require_readable_version(saved["format_version"], _saving.FORMAT_VERSION)
        ranks, members = self._link.world_size, {str(m.number): m for m in self._members()}
        shapes = {
            number: tuple(m.source.shape) if is_whole else (ranks, m.size)
            for number, m in members.items()
            if m.residual is not None or (number in saved["residuals"] and not m.codec.lossless)
        }
        found = {number: tuple(value.shape) for number, value in saved["residuals"].items()}
        dtype = self._scatters[0].residual_dtype
        misfits = [n for n in found if found[n] != shapes.get(n) or dtype is None]
        if misfits or len(saved["steps"]) != len(self._scatters):
            raise ValueError(
                f"the checkpoint has {len(saved['steps'])} modules and residuals of shapes "
                f"{[found[n] for n in misfits[:4]]}, but these settings need {len(self._scatters)} "
                f"and {[dtype and shapes.get(n) for n in misfits[:4]]}; load it with the model and "
                "settings that saved it"
            )
        for number in shapes:
            member, value = members[number], saved["residuals"].get(number)
            rows = torch.zeros(ranks, member.size) if value is None else value
            rows = member.to_rows(value, ranks) if is_whole and value is not None else rows
            member.residual = rows.to(member.source.sharded.device, dtype, copy=True)
        for scatter, steps in zip(self._scatters, saved["steps"], strict=True):
            scatter.steps = steps

    def _members(self) -> list[Scattered]:
        return [member for scatter in self._scatters for member in scatter.members]

    def _saved(self, convert: Callable[[Scattered, Tensor], Tensor]) -> StateDict:
        held = [(m, m.residual) for m in self._members() if m.residual is not None]
        return {
            "format_version": _saving.FORMAT_VERSION,
            "steps": [scatter.steps for scatter in self._scatters],
            "residuals": {str(m.number): convert(m, rows) for m, rows in held},
        }
