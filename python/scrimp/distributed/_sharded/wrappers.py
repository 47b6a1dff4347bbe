"""DDP wrappers around a ShardedOptimizer's parameters, which must not reduce gradients too."""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.nn.parallel import DistributedDataParallel

from scrimp._wrappers import watch_wrappers
from scrimp.distributed import _checks


class Wrappers:
    """It owns the set of wrappers that are attached, and silences those."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._watch = watch_wrappers(modules)
        self._attached: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()

    def require_attached(self, params: Sequence[Tensor]) -> None:
        if self._watch.around(map(id, params), ignored=self._attached):
            raise RuntimeError(
                "a DistributedDataParallel wrapper also reduces these gradients, so they travel "
                "twice; drop the wrapper, or call optimizer.attach(wrapper)"
            )

    def attach(
        self,
        ddp_model: DistributedDataParallel,
        params: Sequence[Tensor],
        on_forward: Callable[[bool], None],
    ) -> None:
        """Runs each of its forwards as under no_sync(), but keeps its buffers in step.

        The method `on_forward` is told whether the user's own no_sync() was in force.
        """
        _checks.wrapper(ddp_model)
        if ddp_model in self._attached:
            return
        if ddp_model.static_graph:
            raise ValueError(
                "a wrapper with static_graph=True always reduces; build it without that"
            )
        ours = set(map(id, params))
        for name, param in ddp_model.module.named_parameters():
            if param.requires_grad and id(param) not in ours:
                raise ValueError(
                    f"{name} is not this optimizer's, so nothing would average its gradient; add "
                    "it to the optimizer, or freeze it"
                )
        wanted_sync, reference = True, weakref.WeakMethod(on_forward)

        def before(wrapper: DistributedDataParallel, *_: object) -> None:
            nonlocal wanted_sync
            wanted_sync = wrapper.require_backward_grad_sync
            wrapper.require_backward_grad_sync = False
            if (listener := reference()) and torch.is_grad_enabled():
                listener(not wanted_sync)

        def after(wrapper: DistributedDataParallel, *_: object) -> None:
            wrapper.require_backward_grad_sync = wanted_sync
            wrapper.require_forward_param_sync = wanted_sync and torch.is_grad_enabled()

        ddp_model.register_comm_hook(None, _refuse)
        ddp_model.register_forward_pre_hook(before)
        ddp_model.register_forward_hook(after, always_call=True)
        self._attached.add(ddp_model)


def _refuse(state: None, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    raise RuntimeError("an attached wrapper began to reduce; call it as model(x), not forward(x)")
