"""Builds a model in the user's own process, without taking over modules that the user holds."""

import copy
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook


def build_own_copy(build: Callable[[], Any]) -> Any:
    """`lambda: net` gives the user's object, which a run would leave trained for the next run to start from."""
    registered: set[int] = set()
    with register_module_parameter_registration_hook(lambda module, name, parameter: registered.add(id(parameter))):
        model = build()
    if not isinstance(model, nn.Module) or not (older := set(map(id, model.parameters())) - registered):
        return model
    # Copied and unpickled parameters are not registered either, but those differ from call to call.
    return model if older.isdisjoint(map(id, build().parameters())) else copy.deepcopy(model)
