import torch
import torch.distributed as dist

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
    return ShardedOptimizer(params, getattr(scrimp.optim, name), **defaults | options)


def set_gradients(params, step):
    for param, gradient in zip(params, gradients(step, dist.get_rank()), strict=True):
        param.grad = gradient.to(param)


def train(optimizer, params, steps):
    for step in steps:
        set_gradients(params, step)
        optimizer.step()
    return [param.detach().clone() for param in params]
