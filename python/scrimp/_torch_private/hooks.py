"""The private name of torch's that hooks on gradients need. tests/optim/test_edits.py pins it."""

from typing import Any


def reconnect_accumulate_hooks(param: Any) -> None:
    """After `torch.utils.swap_tensors` a tensor still lists its hooks, but none of them runs."""
    if param._post_accumulate_grad_hooks:
        # The setter hands them to the autograd engine again.
        param._post_accumulate_grad_hooks = param._post_accumulate_grad_hooks


def forget_accumulate_hooks(param: Any) -> None:
    """After `torch.utils.swap_tensors`, drops the hooks that a tensor still lists."""
    param._post_accumulate_grad_hooks = None
