"""Which buffers a private run trains. Noise would ruin a constant, such as a mask or a table of positions."""

import re

import torch
from torch import Tensor

from pbbackend.errors import ConfigError
from pbbackend.training.exchange import Exchange

_VARIANCE = r"(?i)(?:^|[._])(?:var|variance|std)(?:_\w*)?$"
_LEAST_VARIANCE = 1e-12


class BufferRules:
    """`noised` are clipped and noised with the parameters. What clients do to the `discarded` is undone."""

    def __init__(self, exchange: Exchange) -> None:
        # The server works singular vectors out from the noisy weight. BatchNorm's count would tell a client's size.
        estimated = {name for each in exchange.singular_vectors if each.weight for name in (each.u, each.v)}
        self.discarded = estimated | {name for name in exchange.entries if name.endswith("num_batches_tracked")}
        self.noised = {name: exchange.entries[name] for name in exchange.changing_buffers if name not in self.discarded}
        for name, entry in self.noised.items():
            if name in exchange.extra_states:
                kind = "is extra state"
            elif not getattr(torch, entry.dtype).is_floating_point:
                kind = f"is {entry.dtype}"
            elif entry.has_infinities:
                kind = "holds infinities"
            else:
                continue
            raise ConfigError(
                f"the model's {name} changes in training and {kind}, so [privacy] cannot clip it and add noise: "
                "add it to model.local"
            )
        self._variances = [entry.place for name, entry in self.noised.items() if re.search(_VARIANCE, name)]

    def keep_valid(self, buffers: Tensor, *, noise_std: float) -> None:
        """A variance below the noise cannot be told from 0, and dividing by a smaller one would magnify that noise."""
        for place in self._variances:
            buffers[place].clamp_(min=max(noise_std, _LEAST_VARIANCE))
