"""The nets of every contender, pbbackend included, written as their users would write them."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def two_hidden_layers(hidden: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, 10)
    )


def with_hook(hidden: int) -> nn.Module:
    net = two_hidden_layers(hidden)
    net[1].register_forward_hook(lambda module, inputs, output: None)
    return net


class OneLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(784, 10)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.linear(x.view(x.size(0), -1))
        return logits


class Convolutional(nn.Module):
    """The layers of the built-in `cnn`."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 20, 5), nn.Conv2d(20, 50, 5)
        self.fc1, self.fc2 = nn.Linear(800, hidden), nn.Linear(hidden, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.max_pool2d(functional.relu(self.conv1(x.view(-1, 1, 28, 28))), 2)
        x = functional.max_pool2d(functional.relu(self.conv2(x)), 2)
        logits: Tensor = self.fc2(functional.relu(self.fc1(x.view(-1, 800))))
        return logits


def make_net(kind: str, hidden: int) -> nn.Module:
    """Always with the same weights, so that the contenders' results can be compared closely."""
    torch.manual_seed(0)
    if kind == "linear":
        return OneLayer()
    return (
        Convolutional(hidden) if kind == "cnn" else with_hook(hidden) if kind == "hooked" else two_hidden_layers(hidden)
    )
