"""Lifted Bregman training (Wang and Benning), which never differentiates an activation.

An activation s that rises with a slope of at most 1 is the gradient of a convex function F. Its
Bregman loss B(x, z) = F*(x) + F(z) - <x, z> is zero just where x = s(z), and has the gradient
s(z) - x in z. The hidden activations x become free variables, and each batch lowers

    mean over the batch of Σ B(x_l, W_l x_(l-1) + b_l)  +  ‖W - W_old‖² / (2 lr),

with the input and the target at the two ends. It is convex in each layer's weights, and in each x.
"""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from scrimp._numbers import positive, whole_numbers
from scrimp.methods._checks import require_steppable

_PROXIMAL = (
    *(nn.Identity, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.Softplus, nn.Softshrink),
    *(nn.Hardtanh, nn.Tanh, nn.Sigmoid, nn.Softsign, nn.Softmax),
)


class LiftedBregman(nn.Module):
    """Trains a perceptron by proximal steps on its weights and activations, with no autograd.

    Args:
        model: `nn.Linear` layers, each followed by at most one activation whose slope is from 0 to
            1. It may start with `nn.Flatten`. The last activation sets the loss: none gives the
            squared error, `nn.Softmax` the cross-entropy and `nn.Sigmoid` the binary one.
        lr: how far one batch may move the weights. It may be changed between steps.
        iterations: the sweeps over the layers for each batch. No sweep raises the objective.
    """

    def __init__(self, model: nn.Sequential, *, lr: float = 1.0, iterations: int = 15) -> None:
        super().__init__()
        positive(lr=lr)
        whole_numbers(1, iterations=iterations)
        _pairs(model)
        self.model, self.lr, self.iterations = model, lr, iterations

    def forward(self, x: Tensor) -> Tensor:
        """The model's output."""
        return cast(Tensor, self.model(x))

    @torch.no_grad()
    def step(self, x: Tensor, target: Tensor) -> Tensor:
        """Trains on a batch, and returns the model's mean squared error on it before the step.

        `x` has a row for each example, once any `nn.Flatten` has run.
        `target` has the output's shape, or holds class numbers, which stand for one-hot rows.
        """
        require_steppable(self, "LiftedBregman adds up many small changes")
        x = self.model[0](x) if isinstance(self.model[0], nn.Flatten) else x
        layers = list[_Layer]()
        for linear, activation in _pairs(self.model):
            layers.append(_Layer(linear, activation, layers[-1].output if layers else x))
        output = layers[-1].output
        if not target.is_floating_point() and target.dim() == 1:
            target = functional.one_hot(target.long(), output.shape[1])
        if target.shape != output.shape or not target.isfinite().all():
            raise ValueError(
                f"the target has shape {tuple(target.shape)} and the output {tuple(output.shape)}; "
                "pass finite values in the output's shape, or class numbers"
            )
        layers[-1].output = target.to(output)
        for _ in range(self.iterations):
            # Going from the target down, one sweep takes its news to every layer.
            for layer, below in reversed(list(zip(layers, [None, *layers], strict=False))):
                if below is not None:
                    below.move_output(layer)
                layer.move_weights(x if below is None else below.output, self.lr)
        for layer in layers:
            for old, new in zip(layer.old, layer.new, strict=True):
                old.copy_(new)
        return functional.mse_loss(output, layers[-1].output)


class _Layer:
    """One layer's variables during a batch. `old` are the model's weights, and `new` are copies."""

    def __init__(self, linear: nn.Linear, activation: nn.Module, x: Tensor) -> None:
        self._activation, self._first_input = activation, x
        self.old = [p for p in (linear.weight, linear.bias) if p is not None]
        self.new = [p.clone() for p in self.old]
        self._sums = self._dual = functional.linear(x, *self.new)
        if not (x.dim() == 2 and len(x) and self._sums.isfinite().all()):
            raise ValueError(f"{linear} got shape {tuple(x.shape)}; pass one or more finite rows")
        self.output = self._activate(self._sums)
        self._input_norm = _spectral_norm(x)
        self._weight_norm: Tensor | None = None

    def move_output(self, above: "_Layer") -> None:
        """A Bregman proximal step. It moves a point that the activation maps to the output."""
        weight, old = above.new[0], above.old[0]
        if above._weight_norm is None:
            above._weight_norm = _spectral_norm(old)
        curvature = (above._weight_norm + torch.dist(weight, old)) ** 2
        self._dual = self._dual.lerp(self._sums - above._error() @ weight, 1 / (1 + curvature))
        self.output = self._activate(self._dual)

    def move_weights(self, x: Tensor, lr: float) -> None:
        """A proximal gradient step, no longer than the curvature in the weights allows."""
        norm = self._input_norm
        if x is not self._first_input:
            self._sums = functional.linear(x, *self.new)
            norm = norm + torch.dist(x, self._first_input)
        error = self._error() / len(x)
        size = 1 / (norm**2 / len(x) + 1 + 1 / lr)
        for new, old in zip(self.new, self.old, strict=True):
            if old.requires_grad:
                gradient = error.T @ x if new.dim() == 2 else error.sum(0)
                new.lerp_(old, size / lr).addcmul_(gradient, -size)
        self._sums = functional.linear(x, *self.new)

    def _error(self) -> Tensor:
        return self._activate(self._sums) - self.output

    def _activate(self, z: Tensor) -> Tensor:
        is_in_place = getattr(self._activation, "inplace", False)
        return cast(Tensor, self._activation(z.clone() if is_in_place else z))


def _spectral_norm(matrix: Tensor) -> Tensor:
    wide = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    return cast(Tensor, torch.linalg.eigvalsh(wide @ wide.T)[-1].sqrt())


def _pairs(model: nn.Sequential) -> list[tuple[nn.Linear, nn.Module]]:
    """Each linear layer, with its activation."""
    if not (isinstance(model, nn.Sequential) and any(type(m) is nn.Linear for m in model)):
        raise TypeError(f"model is a {type(model).__name__}; pass an nn.Sequential with nn.Linear")
    pairs: list[tuple[nn.Linear, nn.Module]] = []
    for number, layer in enumerate(model):
        slope = getattr(layer, "negative_slope", getattr(layer, "alpha", 0))
        is_proximal = isinstance(layer, _PROXIMAL) and 0 <= slope <= 1
        is_proximal &= getattr(layer, "dim", -1) in (1, -1, None)
        if type(layer) is nn.Linear:
            pairs.append((layer, nn.Identity()))
        elif is_proximal and pairs and model[number - 1] is pairs[-1][0]:
            pairs[-1] = pairs[-1][0], layer
        elif number > 0 or not isinstance(layer, nn.Flatten):
            raise TypeError(
                f"layer {number} is {layer}; use nn.Linear layers, each followed by at most one of "
                f"{', '.join(kind.__name__ for kind in _PROXIMAL)}, with a slope from 0 to 1"
            )
    weights = [linear.weight for linear, _ in pairs]
    if len(set(weights)) < len(weights):
        raise ValueError("two layers share a weight, but each steps alone; give each its own")
    return pairs
