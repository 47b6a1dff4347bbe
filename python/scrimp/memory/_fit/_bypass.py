"""Notices kernels that write to a tensor without going through the dispatcher.

A replay would leave out what they did. They fill blank tensors, or run inside a custom autograd
function, so the tensors made in those places are watched until an op reads them.
"""

import contextlib

import torch
from torch import Tensor, UntypedStorage

from scrimp import _torch_private
from scrimp._torch_private import recording as _private
from scrimp.memory._fit._records import Buffer

# Their functions hand an input back unchanged, to get a hook into the backward.
_TRUSTED = "torch.nn.", "scrimp."


def watch(tensor: Tensor, buffer: Buffer) -> None:
    buffer.is_watched = True
    # Pinned memory cannot be marked, and so counts as touched.
    with contextlib.suppress(RuntimeError):
        _private.mark_untouched(tensor)


def unwatch(buffer: Buffer) -> None:
    """Some kernels cannot take a copy-on-write storage. Asking for its address ends that state."""
    if (storage := buffer()) is not None:
        storage.data_ptr()
    buffer.is_watched = False


def was_bypassed(tensor: Tensor, storage: UntypedStorage, buffer: Buffer) -> bool:
    """Whether the buffer may have been written since the tape last saw it."""
    if buffer.is_watched:
        is_touched = not _private.is_untouched(tensor)
        unwatch(buffer)
        return is_touched
    # A storage stops being resizable when numpy gets hold of it.
    if not storage.resizable():
        return True
    is_returned, buffer.is_returned = buffer.is_returned, False
    # Asking a view for its node can make a new one, which autograd would not have done here.
    may_ask = torch.is_grad_enabled() or is_returned or _torch_private.base(tensor) is tensor
    node = tensor.grad_fn if may_ask else None
    if not isinstance(node, _private.CustomNode):
        return is_returned
    has_passed_through = is_returned or _private.sequence_number(node) >= buffer.sequence
    return has_passed_through and not type(node).__module__.startswith(_TRUSTED)
