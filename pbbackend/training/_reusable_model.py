"""One model that serves client after client, with nothing left over from the last.

Building or deep-copying a model for each task costs as much as a short task, and a copy breaks closures over `self`.
"""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from pbbackend.training.exchange import Exchange, Weights

_CONTAINERS = (dict, OrderedDict, list, set)


def _copy_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value.copy() if type(value) in _CONTAINERS else value for name, value in attributes.items()}


def _hooks_of(tensor: Tensor) -> list[dict[int, Any]]:
    """torch has no public way to find a hook without its handle, and one that stayed would reach the next client."""
    return [hooks for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if hooks]


class ReusableModel:
    def __init__(self, model: nn.Module) -> None:
        self.exchange = Exchange.of(model)
        self.tensors: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self._model = model
        self._modules = [(module, _copy_attributes(vars(module))) for module in model.modules()]
        plain = [value for _, attributes in self._modules for value in attributes.values() if isinstance(value, Tensor)]
        saved = {id(tensor) for tensor in self.tensors.values()}
        unsaved = [tensor for tensor in (*model.buffers(), *plain) if id(tensor) not in saved and tensor.is_leaf]
        self._constants = [(tensor, tensor.detach().clone()) for tensor in unsaved if tensor.is_contiguous()]
        self._leaves = [(tensor, tensor.data, tensor.requires_grad) for tensor in self.tensors.values()]
        self._hooks = {key for tensor in self.tensors.values() for hooks in _hooks_of(tensor) for key in hooks}

    def reset_to(self, weights: Weights) -> nn.Module:
        """The model as it was built, down to its attributes, hooks and mode, but with these weights."""
        for module, attributes in self._modules:
            vars(module).clear()
            vars(module).update(_copy_attributes(attributes))
        for tensor, data, requires_grad in self._leaves:
            tensor.data = data
            tensor.requires_grad = requires_grad
            for hooks in _hooks_of(tensor):
                for key in hooks.keys() - self._hooks:
                    del hooks[key]
        self.drop_gradients()
        with torch.no_grad():
            for tensor, value in self._constants:
                tensor.copy_(value)
        self.exchange.scatter(weights, self.tensors)
        return self._model

    def drop_gradients(self) -> None:
        for tensor, _, _ in self._leaves:
            tensor.grad = None
