"""A file for each rank beside a trainer's checkpoint, in which a note stands for the optimizer.

A rank reads only its own file, so ranks need no shared disk. At another world size it reads all.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from scrimp.distributed import ShardedOptimizer, merge_state_dicts
from scrimp.optim._checkpoint import StateDict, require_readable_version

_KEY, _FORMAT_VERSION = "scrimp_rank_files", 1


def name(stem: str, rank: int | None = None, world_size: int | None = None) -> str:
    """By default, this rank's."""
    rank = dist.get_rank() if rank is None else rank
    return f"{stem}.rank{rank}-of-{world_size or dist.get_world_size()}"


def note() -> StateDict:
    return {_KEY: {"format_version": _FORMAT_VERSION, "world_size": dist.get_world_size()}}


def is_note(saved: StateDict) -> bool:
    return _KEY in saved


def read(noted: StateDict, stem: str, load: Callable[[str], Any]) -> StateDict:
    """The state that a note stands for, as this rank can load it."""
    require_readable_version(noted[_KEY].get("format_version"), _FORMAT_VERSION)
    saved_size = noted[_KEY]["world_size"]
    is_same = dist.is_initialized() and dist.get_world_size() == saved_size
    names = [name(stem)] if is_same else [name(stem, r, saved_size) for r in range(saved_size)]
    try:
        parts: list[StateDict] = [load(path) for path in names]
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"the optimizer's state was saved by {saved_size} ranks, and this one needs "
            f"{', '.join(names)} ({error}). Copy what is missing from the machine that wrote it"
        ) from None
    return parts[0] if is_same else merge_state_dicts(parts)


def write(optimizer: Optimizer, stem: str) -> None:
    """Returns once every rank's file is whole."""
    if isinstance(optimizer, ShardedOptimizer):
        os.makedirs(os.path.dirname(stem), exist_ok=True)
        with open(name(stem) + ".partial", "wb") as file:
            torch.save(optimizer.state_dict(), file)
        os.replace(file.name, name(stem))
        dist.barrier()


@contextmanager
def saving_a_note(optimizer: Optimizer) -> Iterator[None]:
    """Inside this block the trainer gets a note from `state_dict()`."""
    if not isinstance(optimizer, ShardedOptimizer):
        yield
        return
    with optimizer.register_state_dict_post_hook(lambda *_: note()):
        yield


@contextmanager
def following_notes(optimizer: Optimizer, stem: Callable[[], str]) -> Iterator[None]:
    """Inside this block `load_state_dict` takes a note, as well as what it takes anyway."""

    def follow(_: Optimizer, saved: StateDict) -> StateDict:
        if not is_note(saved):
            return saved
        return read(saved, stem(), lambda path: torch.load(path, "cpu", weights_only=True))

    with optimizer.register_load_state_dict_pre_hook(follow, prepend=True):
        yield
