"""Spectral normalisation keeps a weight's first singular vectors as buffers. Their mean is not the mean weight's."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm

_ITERATIONS = 15  # As many as torch makes for a new layer.


class SingularVectors(NamedTuple):
    """The names of one normalised weight's tensors."""

    weight: str | None  # None if another parametrization comes first, so that the matrix is stored nowhere.
    u: str
    v: str
    dim: int  # Of the weight, along which `u` lies.

    def estimate(self, tensors: Mapping[str, Tensor]) -> None:
        """By power iteration from the vectors as they are, which it changes in place."""
        u, v = (_unit(tensors[name]) for name in (self.u, self.v))
        if self.weight is not None:
            weight = tensors[self.weight].movedim(self.dim, 0).reshape(len(u), -1)
            matrix = weight.to(torch.promote_types(weight.dtype, torch.float32))
            v = v.to(matrix)
            for _ in range(_ITERATIONS):
                u = _unit(matrix @ v)
                v = _unit(matrix.T @ u)
        tensors[self.u].copy_(u)
        tensors[self.v].copy_(v)


def _unit(vector: Tensor) -> Tensor:
    """Opposite vectors have a mean of zero, from which the iteration would not move."""
    return functional.normalize(vector if vector.any() else torch.ones_like(vector), dim=0)


def find(model: nn.Module, names: Mapping[int, str]) -> Iterator[SingularVectors]:
    """Both of torch's kinds. `names` has the model's tensors by `id`."""
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():  # torch has no public list of them.
            if isinstance(hook, SpectralNorm):
                weight, u, v = (names.get(id(getattr(module, f"{hook.name}_{end}"))) for end in ("orig", "u", "v"))
                if u and v:
                    yield SingularVectors(weight, u, v, hook.dim)
        for place, step in enumerate(module if isinstance(module, parametrize.ParametrizationList) else ()):
            u, v = (names.get(id(getattr(step, name, None))) for name in ("_u", "_v"))
            if u and v and hasattr(step, "n_power_iterations"):
                yield SingularVectors(None if place else names.get(id(module.original)), u, v, cast(int, step.dim))
