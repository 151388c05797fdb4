"""A small ResNet with batch normalisation, on digits that are shifted and made noisy anew each time they are read."""

import torch
from torch import nn
from torch.utils.data import Dataset

from pbbackend.data import load
from pbbackend.federation import Config, Federation

CONFIG = Config.from_dict({"clients": {"total": 4}, "train": {"rounds": 10, "batch_size": 20}})


class Digits(Dataset):
    def __init__(self, images, targets, *, augment):
        self.images, self.targets, self.augment = torch.from_numpy(images), targets, augment

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, row):
        image = self.images[row] / 16
        if self.augment:
            top, left = torch.randint(3, (2,)).tolist()
            image = nn.functional.pad(image, (1, 1, 1, 1))[:, top : top + 8, left : left + 8]
            image = image + 0.05 * torch.randn_like(image)
        return image, self.targets[row]


def convolution(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(convolution(inputs, outputs, stride), nn.ReLU(), convolution(outputs, outputs))
        self.shortcut = nn.Identity() if (inputs, stride) == (outputs, 1) else convolution(inputs, outputs, stride)

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()


def resnet():
    stages = convolution(1, 8), nn.ReLU(), Block(8, 8, 1), Block(8, 16, 2)
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))


def digits():
    data = load("digits")
    return Digits(data.train_x, data.train_y, augment=True), Digits(data.test_x, data.test_y, augment=False)


def run(config=CONFIG, out="runs/resnet"):
    return Federation(config, out=out, data=digits, model=resnet).run()


if __name__ == "__main__":
    print(f"accuracy {run().accuracy:.3f}")
