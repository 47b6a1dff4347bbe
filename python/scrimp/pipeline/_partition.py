"""`partition`, which chooses where to cut a model, and its result, which builds the stages."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from scrimp import _partition
from scrimp._numbers import positive
from scrimp._table import aligned
from scrimp._torch_private import tree_map_only
from scrimp.codecs import Codec
from scrimp.distributed import LinkSpeed
from scrimp.distributed._comm.mesh import communicator_for
from scrimp.distributed._local.fragment import checksum
from scrimp.memory._planning.budget import size_text
from scrimp.pipeline._forecast import Forecast, StageForecast, Tie, forecast
from scrimp.pipeline._layers import Example, Layers, SequentialLayers, has_weights
from scrimp.pipeline._machines import UNLIMITED, Machines
from scrimp.pipeline._profile import LayerCost, Message, message_cost, profile
from scrimp.pipeline._runner import LossFunction
from scrimp.pipeline._stage import Stage, codecs_for
from scrimp.pipeline._timetable import Timetable
from scrimp.pipeline._traced import TracedLayers

FORMAT_VERSION = 1
_Link = float | str | LinkSpeed
_MICROBATCHES_A_STAGE = 4


def partition(
    model: nn.Module,
    example: Tensor | Sequence[Any] | Mapping[str, Any],
    stages: int,
    *,
    speeds: Sequence[float] | None = None,
    links: _Link | Sequence[_Link] | Sequence[Sequence[_Link]] | None = None,
    memory: int | str | Sequence[int | str] | None = None,
    microbatches: int | None = None,
    loss_fn: LossFunction | None = None,
    target: Any = None,
    codec: Codec | None = None,
    optimizer_bytes: float = 8,
    use_all: bool = False,
    device: torch.device | str | None = None,
) -> "Partition":
    """Measures `model` layer by layer, and cuts it into the stages that make a step fastest.

    It never communicates, and changes neither the model nor the random state. An `nn.Sequential` is
    cut between its children. Any other model is traced by `torch.export`, and its last stage
    returns the tensors of its output: one, or a tuple.

    Args:
        example: the model's arguments for one micro-batch of the largest size: a tensor, a tuple
            or a dict.
        stages: how many devices there are. Without `links`, all are used unless one is too slow
            to help.
        speeds: of each device, as a multiple of this one's.
        links: one speed for all, one for each pair of neighbours, or a square table. A speed is
            bytes a second, text such as "100Mbit", or a `LinkSpeed` with its latency.
        memory: of each device, or one size for all: bytes, or text such as "16GiB".
        microbatches: in a step; by default, four for each device.
        loss_fn: with one micro-batch's `target`, counts the loss in the last stage's costs.
        codec: for what crosses the links, as `Stage`'s.
        optimizer_bytes: of state for each trained weight. AdamW has 8, or 2 with `state_bits=8`.
        use_all: keeps every device, even where leaving one out would be faster.
        device: on which each layer is measured in turn; by default, the model's.

    Raises:
        ValueError: if nothing fits. It says how much memory, or how many devices, would do.
    """
    machines, inputs = Machines.of(stages, speeds, links, memory), Example.of(example)
    microbatches = _MICROBATCHES_A_STAGE * stages if microbatches is None else microbatches
    Timetable.one_f_one_b(stages, microbatches)  # It checks the counts before any work is done.
    codecs = codecs_for(codec)
    if optimizer_bytes != 0:
        positive(optimizer_bytes=optimizer_bytes)
    if target is not None and loss_fn is None:
        raise ValueError("got a target but no loss_fn; pass both, or neither")
    _check_model(model)
    home = next(model.parameters()).device
    place = home if device is None else torch.device(device)
    target = tree_map_only(Tensor, lambda tensor: tensor.to(place), target)
    loss = None if loss_fn is None else lambda output: loss_fn(output, target)

    gpus = {each for each in (home, place) if each.type == "cuda"}
    with torch.random.fork_rng(gpus), torch.enable_grad():
        layers: Layers = (
            SequentialLayers(model, inputs)
            if SequentialLayers.serves(model, inputs)
            else TracedLayers(model, inputs, stages)
        )
        costs = profile(layers, inputs.tensors, loss, codecs, place)
    holders = _holders(layers)
    chain = _chain(costs, holders, optimizer_bytes, microbatches)
    ties = [
        Tie(users, message_cost([weight.to(place)], codecs[1], place, are_gradients=True))
        for weight, users in holders.items()
        if weight.requires_grad and len(users) > 1
    ]
    found = chain.partition(machines.for_search())
    if use_all:
        found = [cuts for cuts in found if len(cuts.devices) == stages]
    if not found:
        raise ValueError(_what_would_fit(chain, machines, layers, use_all))

    predict = partial(forecast, chain=chain, machines=machines, microbatches=microbatches)
    # Links that are not given count as free, and then so does the codec's work.
    free = [cost._replace(arriving=Message(), returning=Message()) for cost in costs]
    basis = (free, []) if links is None else (costs, ties)
    best = min(found, key=lambda cuts: predict(cuts.devices, cuts.starts, *basis).step_seconds)
    result = Partition(
        layers, partial(predict, costs=costs, ties=ties), stages, microbatches, codec
    )
    result._adopt(best.devices, best.starts)
    return result


class Partition:
    """Where a model is cut. `partition` makes one, and `print` shows each stage's costs.

    It refers to the whole model. Once the stage is built, delete both to free the other stages.

    Attributes:
        layers: the name of each layer, which is the module or parameter that it begins with.
        stages: for each, its `device`, its layers from `start` to `stop`, the `seconds` of a
            micro-batch, its `memory` in bytes, and its `traffic` in bytes a step.
        step_seconds: the predicted time of a step under 1F1B, without the optimizer's.
        microbatches: in such a step.
    """

    stages: list[StageForecast]
    step_seconds: float

    def __init__(
        self,
        layers: Layers,
        predict: Callable[[Sequence[int], Sequence[int]], Forecast],
        devices: int,
        microbatches: int,
        codec: Codec | None,
    ) -> None:
        self._layers, self._predict, self._devices, self._codec = layers, predict, devices, codec
        self.layers, self.microbatches = list(layers.names), microbatches

    def __len__(self) -> int:
        return len(self.stages)

    @property
    def left_out(self) -> list[int]:
        """The devices without which a step is faster."""
        return sorted(set(range(self._devices)) - {stage.device for stage in self.stages})

    def module(self, index: int) -> nn.Module:
        """That stage's layers. They share the model's tensors, under the model's names."""
        return self._layers.module(self.stages[index].start, self.stages[index].stop)

    def build(
        self, device: torch.device | str, group: dist.ProcessGroup | None = None
    ) -> Stage | None:
        """This rank's `Stage`, moved to `device`, or None if its device is left out.

        `group` has one rank for each device; by default it is all of them. Every rank of the job
        must call this. All take the first rank's cuts, since their own timings differ.
        """
        index, group = self._join(torch.device(device), group, is_mirrored=False)
        return None if index is None else self._stage(index, torch.device(device), group)

    def build_mirrored(
        self, device: torch.device | str, group: dist.ProcessGroup | None = None
    ) -> list[Stage]:
        """`build`, for `Chimera`: this rank's stage of each pipeline. Partition with `use_all`."""
        index, group = self._join(torch.device(device), group, is_mirrored=True)
        assert index is not None
        return [self._stage(i, torch.device(device), group) for i in (index, len(self) - 1 - index)]

    def state_dict(self) -> dict[str, Any]:
        """The cuts. Save them with a checkpoint, since another run's timings may give others."""
        return {
            "format_version": FORMAT_VERSION,
            "devices": [stage.device for stage in self.stages],
            "starts": [self.layers[stage.start] for stage in self.stages],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes saved or edited cuts in place of its own. Call it before `build`."""
        if (version := state_dict.get("format_version")) != FORMAT_VERSION:
            raise ValueError(
                f"the cuts have format_version {version}; pass what Partition.state_dict() "
                "returned in this release or an earlier one"
            )
        devices, names = list(state_dict["devices"]), list(state_dict["starts"])
        in_order = [name for name in self.layers if name in names]
        if names != in_order or names[:1] != self.layers[:1]:
            raise ValueError(
                f"the saved stages start at {names}; they must follow this model's layers, "
                f"{self.layers}, from the first"
            )
        if len(devices) != len(names) or devices != [
            d for d in range(self._devices) if d in devices
        ]:
            raise ValueError(
                f"the saved cuts use the devices {devices}; give each of the {len(names)} stages "
                f"one of the {self._devices} devices, in order"
            )
        self._adopt(devices, list(map(self.layers.index, names)))

    def __str__(self) -> str:
        rows = [["stage", "device", "layers", "ms a micro-batch", "memory", "sent a step"]]
        for index, stage in enumerate(self.stages):
            ends = dict.fromkeys((self.layers[stage.start], self.layers[stage.stop - 1]))
            costs = f"{1e3 * stage.seconds:.1f}", size_text(stage.memory), size_text(stage.traffic)
            rows.append([str(index), str(stage.device), " to ".join(ends), *costs])
        lines = aligned(rows, left=range(len(rows[0])))
        if self.left_out:
            lines.append(f"left out, since a step is no faster with them: devices {self.left_out}")
        step = f"{1e3 * self.step_seconds:.1f} ms for {self.microbatches} micro-batches"
        return "\n".join([*lines, f"predicted step under 1F1B: {step}"])

    def _adopt(self, devices: Sequence[int], starts: Sequence[int]) -> None:
        self.stages, self.step_seconds = self._predict(devices, starts)

    def _join(
        self, device: torch.device, group: Any, *, is_mirrored: bool
    ) -> tuple[int | None, dist.ProcessGroup | None]:
        """This rank's stage, and the group of the ranks that have one."""
        world = communicator_for(None, device)
        with world.agreeing(f"the layers {self.layers}"):
            ranks = communicator_for(group, device).ranks
            if len(ranks) != self._devices:
                raise ValueError(
                    f"the model was cut for {self._devices} devices, but the group has "
                    f"{len(ranks)} ranks; pass stages={len(ranks)}, or one pipeline's group"
                )
        self.load_state_dict(world.gather(self.state_dict())[0])
        if is_mirrored and self.left_out:
            raise ValueError(
                f"Chimera needs every device, but {self.left_out} are left out; pass use_all=True"
            )
        members = [ranks[stage.device] for stage in self.stages]
        self._require_equal_ties(world.gather, members)
        if self.left_out:
            for each in sorted(set(map(tuple, world.gather(members)))):
                made = dist.new_group(list(each))
                group = made if list(each) == members else group
        rank = dist.get_rank()
        return members.index(rank) if rank in members else None, group

    def _tied(self) -> dict[Tensor, list[int]]:
        modules = list(map(self.module, range(len(self))))
        holders = _users([module.parameters() for module in modules])
        return {weight: stages for weight, stages in holders.items() if len(stages) > 1}

    def _require_equal_ties(self, gather: Callable[[Any], Any], members: list[int]) -> None:
        sums = [
            [members[0], number, int(checksum(weight.detach().contiguous()))]
            for number, (weight, stages) in enumerate(self._tied().items())
            if dist.get_rank() in (members[stage] for stage in stages)
        ]
        found = {tuple(each) for own in gather(sums) for each in own}
        if len({each[:2] for each in found}) < len(found):
            raise ValueError(
                "the ranks have different values for a weight that two stages share; build the "
                "model from the same seed or checkpoint on every rank"
            )

    def _stage(self, index: int, device: torch.device, group: dist.ProcessGroup | None) -> Stage:
        module = self.module(index)
        names: dict[Tensor, str] = {param: name for name, param in module.named_parameters()}
        tied = {names[weight]: stages for weight, stages in self._tied().items() if index in stages}
        options: dict[str, Any] = {"group": group, "codec": self._codec, "tied": tied}
        return Stage(module.to(device), index, len(self), device, **options)


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module) or not has_weights(model):
        raise TypeError(f"model is a {type(model).__name__}; pass a module that has parameters")
    if any(tensor.is_meta for tensor in itertools.chain(model.parameters(), model.buffers())):
        raise ValueError(
            "the model is on the meta device, so it cannot be measured. Map its weights from a "
            "file, with from_pretrained or torch.load(mmap=True), which needs little memory"
        )


def _users(tensors: Sequence[Any]) -> dict[Tensor, list[int]]:
    """For each tensor in any of these collections, the indices of those that have it."""
    users: dict[Tensor, list[int]] = {}
    for index, own in enumerate(tensors):
        for tensor in own:
            users.setdefault(tensor, []).append(index)
    return users


def _holders(layers: Layers) -> dict[Tensor, list[int]]:
    modules = [layers.module(index, index + 1) for index in range(len(layers.names))]
    return _users([(*module.parameters(), *module.buffers()) for module in modules])


def _chain(
    costs: Sequence[LayerCost],
    holders: Mapping[Tensor, list[int]],
    optimizer_bytes: float,
    microbatches: int,
) -> _partition.Chain:
    weights: list[list[int]] = [[] for _ in costs]
    for number, users in enumerate(holders.values()):
        for layer in users:
            weights[layer].append(number)
    layers = [
        _partition.Layer(
            cost.forward + cost.backward,
            cost.held,
            cost.transient,
            cost.arriving.plain_bytes,
            max(cost.arriving.nbytes, cost.returning.nbytes),
            own,
        )
        for cost, own in zip(costs, weights, strict=True)
    ]
    sizes = [
        tensor.nbytes
        + tensor.requires_grad * (tensor.nbytes + int(optimizer_bytes * tensor.numel()))
        for tensor in holders
    ]
    return _partition.Chain(layers, sizes, microbatches)


def _what_would_fit(
    chain: _partition.Chain, machines: Machines, layers: Layers, use_all: bool
) -> str:
    count, smallest = len(machines.memory), min(machines.memory)
    if use_all and len(layers.names) < count:
        return (
            f"the model can be cut only into {list(layers.names)}, which is too few layers for "
            f"{count} stages; ask for fewer"
        )
    sizes = ", ".join("any" if size == UNLIMITED else size_text(size) for size in machines.memory)
    least = chain.least_memory(count)
    if least <= smallest:
        return f"no cuts use all of the devices, with {sizes} of memory; drop use_all"
    remedies = [f"{size_text(least, round_up=True)} on each of {count} devices"]
    if (devices := chain.fewest_devices(smallest)) is not None:
        remedies.append(f"{devices} devices of {size_text(smallest)}")
    return (
        f"the model does not fit in {sizes}. It would fit in {', or in '.join(remedies)}. A "
        "smaller micro-batch needs less, and so does state_bits=8 with optimizer_bytes=2"
    )
