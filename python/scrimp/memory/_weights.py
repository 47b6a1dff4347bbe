"""Keeps a model's weights, and their gradients, outside its device.

An offloaded weight is a tensor subclass that loads its values for each op, so it needs no care
from code that holds, saves or replays it, beyond not asking for its storage.
"""

import itertools
import weakref
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from scrimp import _torch_private
from scrimp._layout import is_dense
from scrimp._swap.cell import Cell, Store
from scrimp._swap.port import SMALLEST_SWAPPED, Place, as_place, require_usable, saves_memory
from scrimp._swap.snapshot import with_plain_tensors
from scrimp._swap.tensor import OffloadedTensor, is_offloaded, offloaded

Model = TypeVar("Model", bound=nn.Module)


def offload_weights(model: Model, to: Place, device: torch.device | str | None = None) -> Model:
    """Swaps out the model's weights, and returns it. An op loads those it needs, for that moment.

    Gradients are swapped out as the backward makes them. Parameters stay the same objects under
    the same names. Call this before building an optimizer or wrapping the model.

    Args:
        model: on any device. Parameters on the meta device get their values later, from
            `load_state_dict` or an initializer.
        to: "cpu" for pinned host memory, or a directory.
        device: where the model computes; by default, where it is. Buffers, and weights under
            16 KiB, move there.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a torch.nn.Module")
    place = as_place(to)
    require_usable(place)
    target = None if device is None else torch.empty(0, device=device).device
    if target is not None and target.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {target}; pass a CPU or a CUDA device")
    with _torch_private.without_weak_references(model):
        _require_offloadable(model, place)
        # First, so that a model that a full disk leaves half done can still be saved.
        for module in model.modules():
            module.register_state_dict_post_hook(partial(_save_plain_tensors, module is model))
            module.register_load_state_dict_pre_hook(_refuse_to_assign)
        _move_parameters(model, Store(place), target)
    for module in model.modules() if target is not None else ():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(target))
    return model


def _move_parameters(model: nn.Module, store: Store, target: torch.device | None) -> None:
    cells: list[Cell] = []
    params = [param for param in model.parameters() if not is_offloaded(param)]
    # Two parameters may be tied by their memory, which they go on sharing.
    keys, tied = list(map(_memory_of, params)), dict[object, Cell]()
    for param, key in zip(params, keys, strict=True):
        home = target or (torch.device("cpu") if param.is_meta else param.device)
        is_large = param.nbytes >= SMALLEST_SWAPPED
        if key is not None and key in tied:
            _replace(param, OffloadedTensor(tied[key], torch.empty_like(param, device="meta")))
        elif saves_memory(store.port.place, home) and (is_large or param.is_meta):
            stand_in = offloaded(param, store, home)
            cells.append(stand_in.cell)
            tied[key] = stand_in.cell
            _replace(param, stand_in)
        elif param.is_meta:
            raise ValueError('to="cpu" cannot hold a meta model for the CPU; pass a directory')
        elif param.device != home:
            _replace(param, param.detach().to(home))
    store.port.settle(0)
    store.expect(cells)


def _memory_of(param: Tensor) -> tuple[str, int, int] | None:
    """Its device and its first and last address, unless it has no memory or has gaps."""
    if param.is_meta or is_offloaded(param) or not (param.numel() and is_dense(param)):
        return None
    return str(param.device), param.data_ptr(), param.data_ptr() + param.nbytes


def _require_offloadable(model: nn.Module, place: str) -> None:
    for name, param in model.named_parameters():
        if is_offloaded(param):
            if param.cell.store.port.place == place:
                continue
            raise ValueError(
                f"{name} is offloaded already, to {param.cell.store.port.place}; pass that place"
            )
        if type(param) is not nn.Parameter or param.layout != torch.strided:
            raise TypeError(
                f"{name} is a {type(param).__name__} with layout {param.layout}, and only dense, "
                "plain parameters can be offloaded. Offload the submodules that have those"
            )
        if weakref.getweakrefs(param) or _torch_private.is_held_elsewhere(param):
            raise RuntimeError(
                f"{name} has hooks or is part of a live graph. Call offload_weights first: before "
                "any forward, DistributedDataParallel or optimizer"
            )
    spans = sorted((span, name) for name, p in model.named_parameters() if (span := _memory_of(p)))
    for (first, name), (second, other) in itertools.pairwise(spans):
        is_large = max(stop - start for _, start, stop in (first, second)) >= SMALLEST_SWAPPED
        if first != second and first[0] == second[0] and second[1] < first[2] and is_large:
            raise ValueError(
                f"{name} and {other} share part of their memory, which offloading would untie. "
                "Keep one parameter, and slice it in the forward"
            )
    for name, buffer in model.named_buffers():
        if buffer.is_meta:
            raise ValueError(
                f"buffer {name} is on the meta device, and buffers are not offloaded. Give it "
                "real values first"
            )


def _replace(param: nn.Parameter, values: Tensor) -> None:
    new, gradient, is_trained = nn.Parameter(values, False), param.grad, param.requires_grad
    vars(new).update(vars(param))
    torch.utils.swap_tensors(param, new)
    if gradient is not None:
        param.grad = gradient.to(param.device)
    if is_offloaded(param) and (param.is_floating_point() or param.is_complex()):
        # A frozen weight may be trained later, and takes a hook only while it is not frozen.
        param.requires_grad_().register_post_accumulate_grad_hook(_offload_gradient)
    param.requires_grad_(is_trained)


def _offload_gradient(param: OffloadedTensor) -> None:
    gradient = param.grad
    if type(gradient) is Tensor and gradient.layout == torch.strided and not gradient.requires_grad:
        swapped = offloaded(gradient, param.cell.store)
        swapped.cell.is_foreseen = False
        param.grad = swapped


# Pickled models name this hook and the next, so both have to stay in this module.
def _save_plain_tensors(
    is_root: bool, _: nn.Module, state: dict[str, Any], prefix: str, __: object
) -> None:
    # Only the outermost call copies, since only that sees which weights are tied.
    if is_root or not prefix:
        state.update(with_plain_tensors({k: v for k, v in state.items() if k.startswith(prefix)}))


def _refuse_to_assign(
    module: nn.Module, _: object, prefix: str, options: dict[str, Any], *__: object
) -> None:
    if options.get("assign_to_params_buffers") and any(map(is_offloaded, module.parameters())):
        # torch keeps the option in the state dict, where it would spoil the next attempt.
        del options["assign_to_params_buffers"]
        raise RuntimeError(
            f"assign=True would put resident weights in place of the offloaded ones of "
            f"{prefix[:-1] or 'the model'}; leave it out"
        )
