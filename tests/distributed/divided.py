"""A model to divide among four ranks, and the single process that it has to match."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.nn.functional import mse_loss

# By the end of the long run, exact training has levelled off.
STEPS, LONG_RUN = 4, 80
LIMIT = 0.2
# Adam's step would hide a gradient of the wrong size.
SGD = {"lr": 0.3, "momentum": 0.5, "weight_decay": 0.01}
ADAM = {"lr": 0.01}


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(15),
            nn.Linear(15, hidden),
            nn.Linear(hidden, 15),
        )

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def network():
    """Its width divides by neither two nor four."""
    torch.manual_seed(0)
    return nn.Sequential(Block(80), Block(48))


def batch(step, replica):
    x = torch.randn(16, 15, generator=torch.Generator().manual_seed(100 * step + replica))
    return x, x.roll(1, 1).tanh()


def loss_of(model, step, replica):
    x, y = batch(step, replica)
    return mse_loss(model(x), y)


def mesh_of(inner):
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", inner))


def single_process(replicas, steps=STEPS, kind=torch.optim.SGD, options=SGD, limit=LIMIT):
    """The model, its optimizer and the norms, after training on all replicas' rows."""
    model, norms = network(), []
    optimizer = kind(model.parameters(), **options)
    for step in range(steps):
        optimizer.zero_grad()
        (sum(loss_of(model, step, r) for r in range(replicas)) / replicas).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), limit))
        optimizer.step()
    assert limit == torch.inf or min(norms) > limit
    return model, optimizer, norms


def run(model, optimizer, replica, steps):
    norms = []
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step, replica).backward()
        optimizer.step()
        norms.append(getattr(optimizer, "grad_norm", None))
    return norms


def whole_weights(model):
    params = (p.detach() for p in model.parameters())
    return [p.full_tensor() if isinstance(p, DTensor) else p.clone() for p in params]


def assert_converged(weights, replicas):
    """To within a tenth of the loss of exact training, which is under a fifth of where it began."""

    def held_out_loss(model):
        return sum(loss_of(model, 999, r).item() for r in range(16))

    model = network()
    start = held_out_loss(model)
    nn.utils.vector_to_parameters(torch.cat([w.flatten() for w in weights]), model.parameters())
    exact, *_ = single_process(replicas, LONG_RUN, torch.optim.AdamW, ADAM, torch.inf)
    losses = held_out_loss(model), held_out_loss(exact), start
    assert losses[0] < 1.1 * losses[1] < 0.2 * start, losses
    assert not torch.allclose(weights[2], exact[0].up.weight)
