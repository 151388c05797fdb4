from torch import nn


def hidden_layers(width):
    from .rates import DROPOUT

    return nn.Linear(64, width), nn.BatchNorm1d(width), nn.Dropout(DROPOUT)
