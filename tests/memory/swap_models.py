"""Small models whose saved tensors and weights are large enough to be swapped."""

import torch
from torch import nn


class Language(nn.Module):
    """Tied weights, dropout, and attention that uses a child's weight without calling the child."""

    def __init__(self, width=96):
        super().__init__()
        self.embedding = nn.Embedding(200, width, padding_idx=0)
        self.positions = nn.Parameter(torch.randn(64, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(width, 200, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, seed=0):
        generator = torch.Generator().manual_seed(seed)
        tokens = torch.randint(200, (4, 32), generator=generator).to(self.positions.device)
        x = self.embedding(tokens) + self.positions[:32]
        for block in self.blocks:
            x = block(x)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten().roll(1))


class Image(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(True), nn.MaxPool2d(2)
        self.layers = nn.Sequential(*layers, nn.Conv2d(32, 32, 3), nn.GELU())
        self.to(memory_format=torch.channels_last)

    def forward(self, seed=0):
        x = torch.randn(8, 3, 24, 24, generator=torch.Generator().manual_seed(seed))
        return self.layers(x.to(self.layers[0].bias.device)).square().mean()


class Recurrent(nn.Module):
    """A cell changes its four gates in place, in one storage and under four version counters."""

    def __init__(self):
        super().__init__()
        self.cell, self.layers = nn.LSTMCell(64, 64), nn.GRU(64, 64)

    def forward(self, seed=0):
        state = None
        for x in torch.randn(3, 128, 64, generator=torch.Generator().manual_seed(seed)):
            state = self.cell(x.to(self.cell.bias_hh.device), state)
        return self.layers(state[0].view(2, 64, 64))[0].square().mean()


MODELS = [Language, Image, Recurrent]


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
