"""Interlocking backpropagation (Gomez et al.): each loss reaches only a few modules back.

With four modules and a depth of 2, these are the ways that the gradients take:

    loss of head 0    trains no module
    loss of head 1    module 1 relays it, and module 0 learns from it
    loss of head 2    module 2 relays it, and module 1 learns from it
    the true loss     modules 3 and 2 learn from it
"""

from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from scrimp._numbers import whole_numbers
from scrimp.methods._checks import Loss, require_loss, require_unwrapped, scalar
from scrimp.methods._graph import Gradients, Graph, as_tuple


class Interlocked(nn.Module):
    """A chain of modules, each of which learns from the loss `depth - 1` modules ahead of it.

    At a depth of 1 every module learns from its own head, and at `len(modules)` this is
    backpropagation. The graphs of at most `depth` modules are alive at once.

    Args:
        modules: each takes what the one before returns. A tuple is spread over its arguments.
        heads: for each module but the last, a small network that predicts the target from that
            module's output. No module learns from the first `depth - 1`, so those may be None.
        loss: takes the output of a head, or of the last module, and the target.
        depth: how many modules a gradient crosses.
    """

    def __init__(
        self,
        modules: Iterable[nn.Module],
        heads: Iterable[nn.Module | None],
        loss: Loss,
        depth: int = 2,
    ) -> None:
        super().__init__()
        self.stages, self.heads = nn.ModuleList(modules), nn.ModuleList(heads)  # type: ignore[arg-type]
        count = len(self.stages)
        if len(self.heads) != count - 1:
            raise ValueError(f"{count} modules need {count - 1} heads, but got {len(self.heads)}")
        require_loss(loss)
        for number, head in enumerate([*self.heads, None]):
            check_place(number, count, head, depth)
        self.loss, self.depth = loss, depth

    def forward(self, *inputs: Tensor) -> Any:
        """The last module's output. No head runs."""
        output: Any = inputs
        for stage in self.stages:
            output = stage(*as_tuple(output))
        return output

    def backward(self, x: Any, target: Any, scale: float | Tensor = 1.0) -> Tensor:
        """Runs a batch, adds `scale` times its gradients to `.grad`, and returns the true loss."""
        require_unwrapped(self)
        window: deque[Graph] = deque()
        for number, head in enumerate([*self.heads, None]):
            window.append(run_module(self.stages[number], number, self.depth, x))
            x, is_last = window[-1].output, number == len(self.heads)
            if head is not None or is_last:
                loss, gradients = judge(head, self.loss, x, target, scale)
            if len(window) == self.depth and not is_last:
                for back in range(1, self.depth):
                    gradients = window[-back].relay(gradients)
                window.popleft().learn(gradients)
                del gradients
        del x
        while window:
            gradients = window.pop().learn(gradients)
        return loss


def run_module(module: nn.Module, number: int, depth: int, x: Any) -> Graph:
    """Runs module `number` of a chain. At a depth of 1, nothing wants its inputs' gradients."""
    inputs = [tensor.detach() if number and depth == 1 else tensor for tensor in as_tuple(x)]
    return Graph(module, inputs, cut=number > 0)


def check_place(number: int, count: int, head: nn.Module | None, depth: int) -> None:
    """Checks the depth, and the head of module `number` in a chain of `count`."""
    whole_numbers(1, depth=depth)
    if depth > count:
        raise ValueError(f"depth is {depth}, but there are {count} modules; choose 1 to {count}")
    if head is None and depth - 1 <= number < count - 1:
        raise ValueError(f"head {number} is None, but depth {depth} learns from it; pass a head")
    if head is not None and number == count - 1:
        raise ValueError("the last module's output goes straight to the loss; pass head=None")


def judge(
    head: nn.Module | None, loss: Loss, output: Any, target: Any, scale: float | Tensor
) -> tuple[Tensor, Gradients]:
    """The loss of a module's output, and that output's gradients. The head gains its own."""

    def measure(*tensors: Tensor) -> Tensor:
        if head is None:
            return scalar(loss(tensors if isinstance(output, tuple) else tensors[0], target))
        # The next module reads these too, so the head must not change them in place.
        return scalar(loss(head(*map(torch.clone, tensors)), target))

    graph = Graph(measure, as_tuple(output), cut=True)
    return graph.output.detach(), graph.learn([torch.ones_like(graph.output) * scale])
