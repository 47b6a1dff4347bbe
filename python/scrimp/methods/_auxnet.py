"""Training in independent stages, after the auxiliary-variable networks of Sun et al.

Each stage k after the first gets a free input λ_k, and training lowers

    loss(f_last(λ_last), target) + Σ penalty · mean((f_k(λ_k) - λ_(k+1))²).

No term holds two stages. Small networks guess the λ, so none is stored from one batch to the next.
"""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from scrimp._numbers import positive, whole_numbers
from scrimp.methods._checks import Loss, require_loss, require_unwrapped, scalar
from scrimp.methods._graph import Graph


class AuxNet(nn.Module):
    """A chain of stages that train from guesses of their inputs, with one graph alive at a time.

    Args:
        stages: each takes the one tensor that the stage before returns.
        guessers: for each stage but the last, a small stand-in with the same shapes of input and
            output. They run as a chain of their own. Poor guessers make a poor network.
        loss: takes the last stage's output and the target.
        penalty: the weight of the mean squared gap between a stage's output and the next input.
        rounds: how often each batch runs the stages and moves the inputs down the objective.
        input_lr: the size of those moves. At 1, a move would close a gap if nothing else pulled.
        augmented: whether the rounds also keep a Lagrange multiplier for each gap. With hundreds
            of rounds the gaps then close, and the stages get backpropagation's gradients. With a
            few, it has trained worse than one plain round.
    """

    def __init__(
        self,
        stages: Iterable[nn.Module],
        guessers: Iterable[nn.Module],
        loss: Loss,
        *,
        penalty: float = 1.0,
        rounds: int = 1,
        input_lr: float = 0.25,
        augmented: bool = False,
    ) -> None:
        super().__init__()
        self.stages, self.guessers = nn.Sequential(*stages), nn.ModuleList(guessers)
        if not 0 < len(self.guessers) == len(self.stages) - 1:
            found = f"{len(self.stages)} stages and {len(self.guessers)} guessers"
            raise ValueError(f"got {found}; pass two or more stages, and one guesser fewer")
        require_loss(loss)
        positive(penalty=penalty, input_lr=input_lr)
        whole_numbers(1, rounds=rounds)
        if augmented and rounds == 1:
            raise ValueError("multipliers start each batch at zero; pass rounds=2 or more")
        self.loss, self.penalty, self.rounds = loss, penalty, rounds
        self.input_lr, self.augmented = input_lr, augmented

    def forward(self, x: Tensor) -> Any:
        """The output of the stages, run as one chain. No guesser runs."""
        return self.stages(x)

    def backward(self, x: Tensor, target: Any, scale: float | Tensor = 1.0) -> Tensor:
        """Runs a batch, and adds `scale` times the stages' and guessers' gradients to `.grad`.

        No gradient reaches `x`. A batch norm in a stage counts the batch once for each round.
        Returns the loss from the last stage's guessed input, which flatters the chained network.
        """
        require_unwrapped(self)
        guesses = Graph(self._guess, [x.detach()], cut=False)
        # The moves are small, so they add up in at least fp32 even under autocast.
        first = [g.detach().to(torch.promote_types(g.dtype, torch.float32)) for g in guesses.output]
        inputs, multipliers = list(first), [guess.new_zeros(()) for guess in first]
        # The penalty's gradient is one of these times the gap.
        weights = [2 * self.penalty / guess.numel() * scale for guess in first]
        for rounds_left in reversed(range(self.rounds)):
            go_back = Graph.relay if rounds_left else Graph.learn
            # A stage may change its input in place, so it gets a copy.
            copies = (v.to(g, copy=True) for v, g in zip(inputs, guesses.output, strict=True))
            given = chain([x.detach().clone()], map(Tensor.requires_grad_, copies))
            gaps, pulls = [], list[Tensor | None]()
            for k, stage in enumerate(list(self.stages)[:-1]):
                graph = Graph(stage, [next(given)], cut=k > 0)
                gaps.append(_gap(k, graph.output, inputs[k]))
                pulls += go_back(graph, [weights[k] * (gaps[k] + multipliers[k])])
                del graph
            graph = Graph(lambda v: self.loss(self.stages[-1](v), target), [next(given)], cut=True)
            loss = scalar(graph.output).detach()
            pulls += go_back(graph, [torch.ones_like(loss) * scale])
            del graph
            for k, (gap, pull) in enumerate(zip(gaps, pulls, strict=True)):
                onward = 0 if pull is None else pull.to(gap.dtype) / weights[k]
                inputs[k] = inputs[k] + self.input_lr * (gap + multipliers[k] - onward)
                if self.augmented:
                    multipliers[k] = multipliers[k] + self.input_lr / 2 * gap
        guesses.learn([w * (a - b) for w, a, b in zip(weights, first, inputs, strict=True)])
        return loss

    def _guess(self, x: Tensor) -> tuple[Tensor, ...]:
        guesses = [x]
        for guesser in self.guessers:
            guesses.append(guesser(guesses[-1].clone()))
        return tuple(guesses[1:])


def _gap(number: int, output: Any, guess: Tensor) -> Tensor:
    if not isinstance(output, Tensor) or output.shape != guess.shape:
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(f"stage {number} gave {found}; match its guesser's {tuple(guess.shape)}")
    return output.detach() - guess
