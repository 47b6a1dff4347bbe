"""Compresses the gradient traffic of a model that FSDP2 shards, for any optimizer."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from scrimp import _ops, _torch_private
from scrimp._numbers import whole_numbers
from scrimp._pages import release_mapped, trim_heap
from scrimp._swap.port import Place
from scrimp._swap.snapshot import Keeper
from scrimp._torch_private import parallel as _private
from scrimp._torch_private.parallel import FsdpParameter
from scrimp.codecs import Codec, Exact
from scrimp.distributed import _checks, _registry
from scrimp.distributed._checkpoint.spec import FORMAT_VERSION, Counts, part_name, refusing_damage
from scrimp.distributed._comm.mesh import Mesh, ProcessGroupCommunicator
from scrimp.distributed._exchange.columns import ColumnScales
from scrimp.distributed._exchange.partition import fsdp_rows
from scrimp.distributed._exchange.reduce_scatter import ReduceScatterExchange
from scrimp.distributed._exchange.table import ParamState, ShardTable
from scrimp.distributed._recipe import DEFAULT, Recipe, Route, as_recipe, route_for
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
    """Makes each `fully_shard` module send its gradients through a codec, for any optimizer.

    Every rank must call it, after the last `fully_shard`. Each reduce-scatter becomes an all-to-all
    of packets. It works with mixed precision, accumulation, divide factors, uneven shards, any
    shard dimension, and frozen or unused parameters.

    - FSDP still gathers the weights exactly, up to twice a step. So the traffic falls by a third at
      most, or by half with `reshard_after_forward=False`. On a slow link, shard inside each machine
      instead, and give `ShardedOptimizer` the mesh.
    - A rank's residual is as large as the whole model.
    - The gradient is noisy, so its norm reads high when you clip.
    - An inf or NaN reaches the gradient of its shard, as in plain FSDP, and never a residual. An
      fp16 estimate that noise carries past 65,504 becomes that value.

    Args:
        model: its sharded modules must all share one mesh of one dimension.
        codec: a codec, or a `Recipe`, whose `down` is not used.
        grad_scaler: the `GradScaler`, whose loss scale the residuals then follow.
        warmup_steps: this many first reductions travel uncompressed.
        error_feedback: whether to keep what the codec loses in residuals, and send it later.
        residual_dtype: `torch.float32`, or `torch.bfloat16` for half the residuals' memory.

    Returns:
        The exchange, which holds the residuals. Save its `state_dict()` with the optimizer's.
    """
    from torch.distributed.fsdp import FSDPModule  # Slow to import.

    named = model.named_modules() if isinstance(model, nn.Module) else ()
    modules = {name: module for name, module in named if isinstance(module, FSDPModule)}
    units = [(n, *unit) for n, module in modules.items() for unit in _private.fsdp_units(module)]
    if not units:
        raise TypeError(f"no parameter of this {type(model).__name__} is sharded; call fully_shard")
    mesh, by_name = units[0][1], dict[str, _Unit]()
    # Gradients are reduced on the mesh's device, even where FSDP keeps the shards on the CPU.
    device = torch.empty(0, device=mesh.device_type).device
    comm = ProcessGroupCommunicator(mesh.get_group(mesh.ndim - 1), device)
    scale = _loss_scale_reader(grad_scaler)
    with comm.agreeing() as facts:
        whole_numbers(0, warmup_steps=warmup_steps)
        carried, recipe = _checks.residual_dtype(residual_dtype, error_feedback), as_recipe(codec)
        facts.append(f"codec {codec}, {warmup_steps=} and residuals of {carried}")
        made: dict[int, _Unit] = {}
        for name, own_mesh, params in units:
            _check_unit(name, own_mesh, mesh, is_taken=name in by_name, module=modules[name])
            # Where fully_shard was given a list of modules, they share one unit.
            if (key := id(params[0].sharded)) not in made:
                sources = dict(enumerate(params, sum(len(unit.sources) for unit in made.values())))
                entries = [_new_entry(*source, recipe, comm.size) for source in sources.items()]
                # A unit is one bucket whatever its size, so the table needs no bucket size.
                table = ShardTable(comm.rank, comm.size, device, 0, carried, partitioner=fsdp_rows)
                table.place([entries])
                exchange = ReduceScatterExchange(Mesh(comm), table, warmup_steps)
                made[key] = _Unit(sources, exchange, comm, scale)
                facts.append(f"a module '{name}' of shapes {[tuple(p.shape) for p in params]}")
            by_name[name] = made[key]
    result = ShardExchange(list(made.values()), comm)
    for name, unit in by_name.items():
        module: Any = modules[name]
        module.set_custom_reduce_scatter(unit)
        # The hook holds the result too, to keep it alive for as long as the model is.
        module.register_forward_pre_hook(partial(unit.watch, result))
        _registry.note(module, result)
    return result


def _loss_scale_reader(scaler: Any) -> Callable[[], float]:
    """What undoes the loss scale. Reading it waits for the device, so a backward does so once."""
    read = lru_cache(1)(lambda _: 1.0 if scaler is None else 1 / float(scaler.get_scale()))

    def scale() -> float:
        backward = _torch_private.backward_number()
        return read(backward if backward >= 0 else object())

    return scale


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


def _new_entry(number: int, source: FsdpParameter, recipe: Recipe, ranks: int) -> ParamState:
    param: Any = source.sharded
    if all(placement.is_replicate() for placement in param.placements):
        raise ValueError(
            f"parameter {number} is replicated, so it is never reduce-scattered; use "
            "fully_shard, or ShardedOptimizer on a plain model"
        )
    if param.requires_grad and param.dtype not in _ops.FLOAT_TYPES:
        raise TypeError(
            f"parameter {number} has dtype {param.dtype}; convert it to float32, bfloat16 or "
            "float16"
        )
    route = Route(route_for(param, recipe).up, Exact())
    rows, *rest = source.shard_shape
    return ParamState(number, param, route, stacked=(ranks * rows, *rest))


class _Unit:
    """What FSDP calls in place of one module's reduce-scatter.

    FSDP's buffer has a row for each rank, which holds that rank's padded shard of each parameter
    that got a gradient. This class finds out which those are, and hands them to its exchange.
    """

    def __init__(
        self,
        sources: dict[int, FsdpParameter],
        exchange: ReduceScatterExchange,
        comm: ProcessGroupCommunicator,
        scale: Callable[[], float],
    ) -> None:
        self.sources, self.exchange, self._comm, self._scale = sources, exchange, comm, scale
        self._watched: Any = WeakIdKeyDictionary()
        self._have_gradients: set[int] = set()
        for number in self._trained():
            exchange.table.complete(exchange.table.params[number], {})

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def watch(self, *_: object) -> None:
        """A forward pre-hook. FSDP leaves unused parameters out, and does not say which."""
        for number, source in self.sources.items():
            gathered = getattr(source.module, source.name)
            if gathered.requires_grad and gathered not in self._watched:
                note = partial(_add, self._have_gradients, number)
                self._watched[gathered] = gathered.register_post_accumulate_grad_hook(note)

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    @torch.no_grad()
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        sizes, ranks = self._present(output_tensor.numel()), self._comm.size
        inputs = input_tensor.view(ranks, -1).split(list(sizes.values()), 1)
        outputs = dict(zip(sizes, output_tensor.split(list(sizes.values())), strict=True))
        factor = _times_the_mean(op, ranks)
        # FSDP may have been given another group of the same ranks since.
        self._comm.use_group(group)
        self.exchange.submit(dict(zip(sizes, inputs, strict=True)), self._scale())
        self.exchange.average(sizes, outputs, factor)

    def _trained(self) -> list[int]:
        return [number for number, source in self.sources.items() if source.sharded.requires_grad]

    def _present(self, size: int) -> dict[int, int]:
        """The parameters in a row of `size` elements, each with its own length."""
        seen = sorted(self._have_gradients)
        self._have_gradients.clear()
        for numbers in (self._trained(), seen):
            sizes = {number: self.sources[number].shard_shape.numel() for number in numbers}
            if sum(sizes.values()) == size:
                return {number: length for number, length in sizes.items() if length}
        raise RuntimeError(
            f"FSDP is reducing {size} elements a rank, which are not those of the parameters that "
            "were seen to get gradients; call the module itself and not one of its methods, or "
            "freeze the parameters that are not used"
        )


def _add(numbers: set[int], number: int, _: Tensor) -> None:
    numbers.add(number)


def _times_the_mean(op: Any, ranks: int) -> float:
    if op == dist.ReduceOp.AVG:
        return 1.0
    if op == dist.ReduceOp.SUM:
        return ranks
    if op == dist.ReduceOp.PREMUL_SUM:
        # torch 2.11 shows the factor only in the op's pickled state.
        return ranks * float(op.__getstate__()[1])
    raise ValueError(f"FSDP asked for the reduction {op}; compress_fsdp takes sums and means")


class ShardExchange:
    """What `compress_fsdp` returns. It holds the residuals, so save it with the optimizer."""

    def __init__(self, scatters: list[_Unit], link: ProcessGroupCommunicator) -> None:
        self._exchanges, self._comm = [unit.exchange for unit in scatters], link
        self._sources = {n: source for unit in scatters for n, source in unit.sources.items()}
        # By global rank: under tensor or pipeline parallelism, several groups save side by side.
        self._name = part_name(dist.get_rank(), dist.get_world_size())

    def stats(self) -> dict[str, float]:
        """This rank's counts, as `ShardedOptimizer.stats` gives them, for gradients alone.

        `steps` counts reductions, and there is no `skipped_steps` or `buffer_bytes`.
        """
        stats = ReduceScatterExchange.stats(self._exchanges)
        return {key: stats[key] for key in stats if key not in ("skipped_steps", "buffer_bytes")}

    def state_dict(self) -> StateDict:
        """This rank's part: its residuals. It never communicates."""
        saved = self._saved(lambda _, rows: rows)
        # The column scales ride at the end of "steps", since a new key would stop distributed
        # checkpoint from loading older checkpoints.
        saved["steps"].append(json.dumps([each.table.columns.saved() for each in self._exchanges]))
        return {self._name: saved}

    def full_state_dict(self, directory: Place | None = None) -> StateDict:
        """The mean of the ranks' residuals, for any world size. Every rank must call it.

        Args:
            directory: if given, the arrays are mapped from a file there, to save memory.
        """
        with self._comm.agreeing():
            keep = Keeper(directory)

        def mean(source: FsdpParameter, rows: Tensor) -> Tensor:
            shards = rows.view(len(rows), *source.shard_shape).unbind()
            whole = torch.cat(shards, source.dim).narrow(source.dim, 0, source.shape[source.dim])
            return keep(self._comm.all_reduce(whole.contiguous().float()).div_(self._comm.size))

        return {"pending": self._saved(mean)}

    @torch.no_grad()
    @refusing_damage()
    def load_state_dict(self, state_dict: StateDict) -> None:
        """Restores a saved state. It never communicates.

        Args:
            state_dict: this rank's own `state_dict()`, or a `full_state_dict()`.

        Raises:
            ValueError: the state is damaged or does not fit. Nothing has changed.
        """
        is_whole, ranks = "pending" in state_dict, self._comm.size
        saved = state_dict.get("pending" if is_whole else self._name)
        if not isinstance(saved, dict) or "residuals" not in saved:
            raise ValueError(
                f"the checkpoint has the keys {list(state_dict)[:4]}, but this is {self._name}. "
                "Load what compress_fsdp saved on this rank, or its full_state_dict()"
            )
        require_readable_version(saved["format_version"], FORMAT_VERSION)
        residuals, tables = saved["residuals"], [each.table for each in self._exchanges]
        shapes = {
            str(n): tuple(self._sources[n].shape) if is_whole else (ranks, entry.size // ranks)
            for table in tables
            for n, entry in table.params.items()
            if table.residual_sizes(entry)
        }
        found = {number: tuple(value.shape) for number, value in residuals.items()}
        misfits = [number for number in found if found[number] != shapes.get(number)][:4]
        steps, scales = list(saved["steps"]), [StateDict() for _ in tables]
        if steps and isinstance(steps[-1], str):
            scales = json.loads(steps.pop())
        if misfits or not len(steps) == len(scales) == len(tables):
            raise ValueError(
                f"the checkpoint has {len(steps)} modules and residuals of shapes "
                f"{[found[n] for n in misfits]}, but these settings need {len(tables)} and "
                f"{[shapes.get(n) for n in misfits]}; load it with the model and settings that "
                "saved it"
            )
        restored = [
            (
                Counts.read({"steps": count}),
                ColumnScales.restored(own, each.shard_widths(), each.table.device),
            )
            for each, count, own in zip(self._exchanges, steps, scales, strict=True)
        ]
        for exchange, table, (count, columns) in zip(
            self._exchanges, tables, restored, strict=True
        ):
            new = replace(table)
            new.columns = columns
            old = table.params.items()
            new.place([[ParamState(n, e.param, e.route, stacked=e.stacked) for n, e in old]])
            for number, entry in new.params.items():
                if str(number) in residuals or table.params[number].state:
                    new.complete(entry, {})
                if (value := residuals.get(str(number))) is not None:
                    rows = _as_rows(value, self._sources[number], ranks) if is_whole else value
                    entry.state["residual"].copy_(rows.reshape(-1))
                    release_mapped(value)
            exchange.restart(new, count)
            table.empty()
            trim_heap()

    def _saved(self, convert: Callable[[FsdpParameter, Tensor], Tensor]) -> StateDict:
        residuals = {
            str(n): convert(
                self._sources[n],
                e.state["residual"].view(self._comm.size, e.size // self._comm.size),
            )
            for exchange in self._exchanges
            for n, e in exchange.table.params.items()
            if "residual" in e.state
        }
        steps = [exchange.counts.steps for exchange in self._exchanges]
        return {"format_version": FORMAT_VERSION, "steps": steps, "residuals": residuals}


def _as_rows(whole: Tensor, source: FsdpParameter, ranks: int) -> Tensor:
    dim, padded_shape = source.dim, list(source.shard_shape)
    padded_shape[dim] *= ranks
    padded = whole.new_zeros(padded_shape)
    padded.narrow(dim, 0, whole.shape[dim]).copy_(whole)
    return torch.stack(padded.chunk(ranks, dim))
