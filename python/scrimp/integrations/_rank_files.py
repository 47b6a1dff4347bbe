"""A file for each rank beside a trainer's checkpoint, in which a note stands for the optimizer.

A rank reads only its own file, so ranks need no shared disk. At another world size it reads all.

The note is `{"scrimp_rank_files": {"format_version": 1, "world_size": K}}`. Under `LocalSteps` the
inner dict also has `"local_steps": True`. Each rank's `state_dict()` is in a file whose name ends
in `.rank<r>-of-<K>`.

A single process has no such files. Its 8-bit or 4-bit state dict stands under
"scrimp_packed_state", with the numbers of its complex parameters under "scrimp_complex_params".
Beside either form, "state" and "param_groups" serve only to make torch's optimizers raise an error
that says how to convert the checkpoint.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from scrimp._swap.snapshot import save_to_file
from scrimp.distributed import LocalSteps, merge_state_dicts
from scrimp.distributed._checkpoint.full_state import merge_lazily
from scrimp.distributed._local.checkpoint import KEY as LOCAL_KEY
from scrimp.integrations import _glue
from scrimp.optim import FusedOptimizer
from scrimp.optim._checkpoint import PACKED_KEY, StateDict, plain_groups, require_readable_version
from scrimp.optim._state import is_packed

_KEY, _FORMAT_VERSION = "scrimp_rank_files", 1
COMPLEX_KEY = "scrimp_complex_params"

# A trainer without scrimp runs none of our code, and only an error of torch's can speak for us.
# torch's optimizers call float() on a step that is no tensor, and that error quotes the value.
# It is bytes because their load_state_dict would mangle a str.
_ADVICE = (
    b"scrimp saved this optimizer state in a form of its own. Resume with scrimp.integrations, or "
    b"convert the checkpoint with: python -m scrimp.integrations CHECKPOINT NEW_CHECKPOINT"
)


def stem_in(folder: str | os.PathLike[str], number: int = 0) -> str:
    """For Trainer and Accelerate, whose checkpoint is a folder."""
    return os.path.join(folder, f"optimizer_{number}" if number else "optimizer")


def stem_beside(path: str | os.PathLike[str], number: int) -> str:
    """For Lightning, whose checkpoint is a file. With save_last="link" it is a link to one."""
    return f"{os.path.realpath(path) if os.path.islink(path) else path}.optimizer{number}"


def name(stem: str, rank: int | None = None, world_size: int | None = None) -> str:
    """By default, this rank's."""
    if rank is None:
        rank = dist.get_rank() if dist.is_initialized() else 0
    return f"{stem}.rank{rank}-of-{world_size or _world_size()}"


def _world_size() -> int:
    """A site under a manager may be a lone process."""
    return dist.get_world_size() if dist.is_initialized() else 1


def stand_in(optimizer: Optimizer, saved: StateDict) -> StateDict:
    """What a trainer's own file holds for `saved`: that itself, if torch can go on from it."""
    if _glue.has_rank_files(optimizer):
        ours = {_KEY: {"format_version": _FORMAT_VERSION, "world_size": _world_size()}}
        ours[_KEY] |= {LOCAL_KEY: True} if LOCAL_KEY in saved else {}
        return ours | _advice(saved)
    if isinstance(optimizer, FusedOptimizer) and has_packed_state(saved):
        numbers = [n for n, param in enumerate(_glue.params_of(optimizer)) if param.is_complex()]
        return {PACKED_KEY: saved, COMPLEX_KEY: numbers} | _advice(saved)
    return saved


def has_packed_state(saved: StateDict) -> bool:
    return any(is_packed(state.get("bits", 32)) for state in saved["state"].values())


def _advice(saved: StateDict) -> StateDict:
    # torch's SGD reads no step, and would start afresh without a word unless it found a buffer.
    groups, state = plain_groups(saved), {"step": _ADVICE, "momentum_buffer": _ADVICE}
    return {"state": {n: state for g in groups for n in g["params"]}, "param_groups": groups}


def is_note(saved: StateDict) -> bool:
    return _KEY in saved


def read(
    noted: StateDict, stem: str, load: Callable[[str], Any], optimizer: Optimizer | None = None
) -> StateDict:
    """The state that a note stands for: as `optimizer` can load it, or else that of all ranks."""
    require_readable_version(noted[_KEY].get("format_version"), _FORMAT_VERSION)
    saved_size = noted[_KEY]["world_size"]
    is_same = optimizer is not None and _world_size() == saved_size
    # Local steps are saved after a flush, when the first rank's state serves any other.
    is_local = noted[_KEY].get(LOCAL_KEY, False)
    ranks = range(1 if is_local else saved_size)
    names = [name(stem)] if is_same else [name(stem, rank, saved_size) for rank in ranks]
    try:
        parts: list[StateDict] = [load(path) for path in names]
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"the optimizer's state was saved by {saved_size} ranks, and this one needs "
            f"{', '.join(names)} ({error}). Copy what is missing from the machine that wrote it"
        ) from None
    if is_local and isinstance(optimizer, LocalSteps):
        return optimizer._without_stale_rounds(parts[0])
    if is_local:
        return {key: value for key, value in parts[0].items() if key != LOCAL_KEY}
    if is_same:
        return parts[0]
    return (
        merge_lazily(parts) if optimizer and _glue.is_ours(optimizer) else merge_state_dicts(parts)
    )


def load_file(path: str | os.PathLike[str]) -> Any:
    return torch.load(path, "cpu", weights_only=True)


def map_file(path: str) -> Any:
    """For a rank's file, whose tensors are all copied or merged before they are used."""
    return torch.load(path, "cpu", weights_only=True, mmap=True)


def reader_for(optimizer: Optimizer) -> Callable[[str], Any]:
    """torch's optimizers keep the tensors that they load, and a later save may replace the file."""
    return map_file if _glue.is_ours(_glue.stepper(optimizer)) else load_file


def may_map(optimizer: Optimizer) -> bool:
    """Whether the trainer's own files can be mapped, since nothing would keep a tensor of theirs.

    A scheduler keeps the rates that it loads, and a later save might overwrite their file.
    """
    rates = (group.get("lr") for group in optimizer.param_groups)
    is_copied = _glue.is_ours(_glue.stepper(optimizer))
    return is_copied and not any(isinstance(rate, Tensor) for rate in rates)


def write(optimizer: Optimizer, stem: str) -> None:
    """Returns once every rank's file is whole."""
    if _glue.has_rank_files(optimizer):
        os.makedirs(os.path.dirname(stem), exist_ok=True)
        save_to_file(optimizer.state_dict(), Path(name(stem)))
        if dist.is_initialized():
            dist.barrier()


@contextmanager
def saving_a_note(optimizer: Optimizer, path: Callable[[], str]) -> Iterator[None]:
    """Inside this block the trainer gets `stand_in` from `state_dict()`, and writes it to `path`.

    Its torch.save would make all offloaded state resident, so that is written as the block ends.
    """
    is_offloaded = any(group.get("offload") for group in optimizer.param_groups)
    held: list[StateDict] = []

    def hold_back(_: Optimizer, saved: StateDict) -> StateDict:
        held[:] = [stand_in(optimizer, saved)]
        return _advice(saved)

    is_held = is_offloaded and isinstance(optimizer, FusedOptimizer)
    with optimizer.register_state_dict_post_hook(hold_back if is_held else stand_in):
        yield
    for saved in held:
        save_to_file(saved, Path(path()))


@contextmanager
def following_notes(optimizer: Optimizer, stem: Callable[[], str]) -> Iterator[None]:
    """Inside this block `load_state_dict` takes a note, as well as what it takes anyway."""

    def follow(_: Optimizer, saved: StateDict) -> StateDict:
        if not is_note(saved):
            return saved
        return read(saved, stem(), reader_for(optimizer), optimizer)

    with optimizer.register_load_state_dict_pre_hook(follow, prepend=True):
        yield
