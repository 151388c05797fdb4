"""Small models in the many ways that people write them, drawn from a seed. They compute in float64."""

import random

import torch
from torch import nn
from torch.nn import functional as F

ACTIVATIONS = [
    nn.ReLU,
    lambda: nn.ReLU(inplace=True),
    lambda: nn.LeakyReLU(0.1, inplace=True),
    nn.Tanh,
    nn.Sigmoid,
    nn.GELU,
    nn.SiLU,
    nn.ELU,
    nn.PReLU,
    nn.Identity,
]


class Doubled(nn.Module):
    def forward(self, x):
        return x.double()


class Residual(nn.Module):
    """Uses one layer twice, and adds in place."""

    def __init__(self, width):
        super().__init__()
        self.layer, self.unused = nn.Linear(width, width), nn.Linear(2, 2)
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        y = self.layer(torch.tanh(self.layer(x))) * self.gain
        y += x
        return F.dropout(y, 0.2, training=self.training)


class ByHand(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.w, self.v = (nn.Parameter(torch.randn(width, width) / width) for _ in range(2))
        self.b = nn.Parameter(torch.zeros(1, width))
        self.register_buffer("centre", torch.rand(width))
        self.register_buffer("spread", 1 + torch.rand(width), persistent=False)

    def forward(self, x):
        assert x.dim() == 2
        x = (x - self.centre) / self.spread
        return (1 - x @ self.w + self.b).matmul(self.v.T).sigmoid()


class TwoBranches(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.left, self.right = nn.Linear(width // 2, width // 2), nn.Linear(2, 3, bias=False)

    def forward(self, x):
        half = x.shape[1] // 2
        pairs = self.right(x.view(len(x), half, 2)).transpose(1, 2)
        return torch.cat([self.left(x[:, :half]).softmax(dim=-1), pairs.mean(1)], dim=1)


class Tokens(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding, self.mix = nn.Embedding(5, 4, padding_idx=0), nn.Conv1d(4, width, 3)

    def forward(self, x):
        tokens = (x.reshape(x.size(0), -1) * 4).clamp(0, 4).long()
        return self.mix(self.embedding(tokens).permute(0, 2, 1)).amax(-1)


class Convolutional(nn.Module):
    def __init__(self, width, norm):
        super().__init__()
        self.first, self.norm, self.second = nn.Conv2d(1, 4, 3, padding=1), norm, nn.Conv2d(4, 2, 3, groups=2)
        self.drop, self.out = nn.Dropout2d(0.25), nn.Linear(8, width)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.norm(self.first(x.view(-1, 1, 8, 8)))), 2)
        return self.out(self.drop(self.second(x)).view(-1, 8))


def frozen(layer, name):
    getattr(layer, name).requires_grad_(False)
    return layer


def random_model(seed, ends_in_log_softmax=False):
    """For the digits."""
    rng = random.Random(seed)
    width = rng.choice([6, 8])
    starts = [
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, width, bias=rng.random() < 0.8)),
        lambda: Convolutional(width, rng.choice([nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.Identity()])),
        lambda: Tokens(width),
    ]
    blocks = [
        *[lambda: nn.Linear(width, width)] * 2,
        lambda: frozen(nn.Linear(width, width), rng.choice(["weight", "bias"])),
        lambda: nn.Dropout(rng.choice([0.0, 0.3])),
        lambda: nn.BatchNorm1d(width),
        lambda: nn.LayerNorm(width),
        lambda: Residual(width),
        lambda: ByHand(width),
        lambda: TwoBranches(width),
    ]
    layers = [Doubled(), rng.choice([starts[0], *starts])()]
    for _ in range(rng.randint(0, 3)):
        layers += [rng.choice(blocks)(), nn.Linear(width, width), rng.choice(ACTIVATIONS)()]
    layers += [nn.Linear(width, 10), *[nn.LogSoftmax(dim=1)] * ends_in_log_softmax]
    return nn.Sequential(*layers).double()
