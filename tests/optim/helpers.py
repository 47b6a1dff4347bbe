import torch

import scrimp

# For each class, options that use all of its state.
FULL = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.2},
    "Adagrad": {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.1},
    "RMSprop": {"momentum": 0.5, "centered": True, "eps": 1e-3},
    "Adam": {"lr": 0.01, "amsgrad": True, "eps": 1e-4},
    "AdamW": {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-4},
}
BITS = (32, 16, 8, 4)


def new_params(device="cpu", dtype=torch.float32, shapes=((), (0,), (7,), (33, 17), (2, 3, 8, 9))):
    generator = torch.Generator().manual_seed(1)
    return [
        torch.randn(s, generator=generator, dtype=dtype).to(device).requires_grad_() for s in shapes
    ]


def ours(name, params, **options):
    return getattr(scrimp.optim, name)(params, **FULL[name] | options)


class _Adagrad(torch.optim.Adagrad):
    """torch 2.11's makes no state for a group that is added later."""

    def add_param_group(self, param_group):
        super().add_param_group(param_group)
        options = {k: self.defaults[k] for k in ("initial_accumulator_value", "differentiable")}
        self.state.update(torch.optim.Adagrad(self.param_groups[-1]["params"], **options).state)


def torchs(name, params, **options):
    """torch's plain loop. Its fused steps are wrong for some dtypes and strides."""
    kind = _Adagrad if name == "Adagrad" else getattr(torch.optim, name)
    return kind(params, **FULL[name] | options, foreach=False)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def give_gradients(params, seed):
    generator = torch.Generator().manual_seed(seed)
    for param in params:
        param.grad = torch.randn(param.shape, generator=generator, dtype=param.dtype).to(
            param.device
        )


def train(optimizer, steps):
    """Steps on gradients that depend on the step's number alone, and returns the weights."""
    for step in steps:
        give_gradients(params_of(optimizer), step)
        optimizer.step()
    return [param.detach().clone() for param in params_of(optimizer)]
