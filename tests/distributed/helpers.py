import torch
import torch.distributed as dist
from torch import nn

import scrimp
from scrimp.distributed import ShardedOptimizer

SHAPES = ((37, 45), (), (0,), (700,), (3, 4, 5, 6))
# Small enough to cut parameters across several buckets.
BUCKET = 1024


def new_params(device="cpu", seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(s, generator=generator).to(device, dtype).requires_grad_() for s in SHAPES]


def gradients(step, rank):
    generator = torch.Generator().manual_seed(1000 * step + rank + 1)
    return [torch.randn(shape, generator=generator) for shape in SHAPES]


def sharded(params, name="Adagrad", **options):
    defaults = {"bucket_size": BUCKET, "lr": 0.1} | ({"momentum": 0.9} if name == "Adagrad" else {})
    kind = getattr(scrimp.optim, name) if isinstance(name, str) else name
    return ShardedOptimizer(params, kind, **defaults | options)


def set_gradients(params, step):
    for param, gradient in zip(params, gradients(step, dist.get_rank()), strict=True):
        param.grad = gradient.to(param)


def train(optimizer, params, steps):
    for step in steps:
        set_gradients(params, step)
        optimizer.step()
    return [param.detach().clone() for param in params]


class Net(nn.Module):
    """Channels-last, tied, frozen and optional parts."""

    def __init__(self, device="cpu"):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last)
        self.first, self.tied, self.optional = (nn.Linear(32, 32) for _ in range(3))
        self.tied.weight = self.first.weight
        self.last = nn.Linear(32, 1)
        self.last.bias.requires_grad_(False)
        self.register_buffer("mark", torch.zeros(()))
        self.to(device)

    def forward(self, step, uses_optional=True):
        generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
        images = torch.randn(16, 3, 4, 4, generator=generator).to(self.last.weight)
        x = self.tied(self.first(self.conv(images).flatten(1)).tanh())
        x = self.optional(x) if uses_optional else x
        return (self.last(x)[:, 0] - images[:, 0, 0, 0]).square().mean()


def weights_of(model):
    return [param.detach().clone() for param in model.parameters()]
