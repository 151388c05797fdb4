"""How a batch's inputs become the arguments of a model's `forward`, and its output becomes a loss."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from pbbackend._util.samples import TARGET_NAMES, target_key
from pbbackend.errors import BadValue

Loss = Callable[[Any, Any], Tensor]


class _Parameters(NamedTuple):
    """Those of a `forward`."""

    names: tuple[str, ...]
    required: tuple[str, ...]
    most_positional: float
    takes_any_keyword: bool
    for_targets: str | None

    def takes_as_keywords(self, inputs: Mapping[Any, Any]) -> bool:
        return any(name in inputs for name in self.names) or (self.takes_any_keyword and not self.required)

    def takes_one_by_one(self, inputs: object) -> bool:
        """A list may be ragged samples, so it is taken apart only if `forward` cannot do with less."""
        if isinstance(inputs, list):
            return 1 < len(inputs) == len([name for name in self.required if name != self.for_targets])
        return type(inputs) is tuple and len(inputs) <= self.most_positional


def _parameters_of(model: nn.Module) -> _Parameters:
    forward = model.forward
    return _read_parameters(forward.__func__, 1) if inspect.ismethod(forward) else _read_parameters(forward, 0)


@functools.lru_cache(maxsize=16)
def _read_parameters(forward: Callable[..., Any], first: int) -> _Parameters:
    try:
        parameters = list(inspect.signature(forward).parameters.values())[first:]
    except (TypeError, ValueError):  # A scripted model has no signature.
        return _Parameters((), (), math.inf, True, None)
    kinds, kind = [each.kind for each in parameters], inspect.Parameter
    named = [each for each in parameters if each.kind not in (kind.VAR_POSITIONAL, kind.VAR_KEYWORD)]
    return _Parameters(
        names=tuple(each.name for each in named),
        required=tuple(each.name for each in named if each.default is each.empty),
        most_positional=math.inf if kind.VAR_POSITIONAL in kinds else len(named) - kinds.count(kind.KEYWORD_ONLY),
        takes_any_keyword=kind.VAR_KEYWORD in kinds,
        for_targets=next((each.name for each in named[1:] if each.name in TARGET_NAMES), None),
    )


class _OutputWithLoss(tuple[Any, ...]):
    """A model's tuple, such as (logits, loss), with names for its parts."""

    loss: Tensor
    logits: Any


def _is_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and not value.ndim and value.is_floating_point()


def _with_named_loss(output: Any) -> Any:
    """Only for a model that has seen all of the batch. From any other, a scalar is just a term of the loss."""
    if type(output) not in (tuple, list) or len(scalars := list(filter(_is_scalar, output))) != 1:
        return output
    named = _OutputWithLoss(output)
    named.loss, named.logits = scalars[0], next((item for item in output if item is not scalars[0]), None)
    return named


def needs_targets(model: nn.Module) -> bool:
    parameters = _parameters_of(model)
    return parameters.for_targets in parameters.required


def call(model: nn.Module, inputs: Any, targets: Any) -> Any:
    """A dict goes in as keywords and a tuple as arguments, where `forward` takes them so."""
    parameters = _parameters_of(model)
    name, keywords = parameters.for_targets, {}
    if isinstance(inputs, Tensor):
        arguments = [inputs]
    elif isinstance(inputs, Mapping) and parameters.takes_as_keywords(inputs):
        arguments, keywords = [], dict(inputs)
    else:
        arguments = list(inputs) if parameters.takes_one_by_one(inputs) else [inputs]
    if targets is None:
        return _with_named_loss(model(*arguments, **keywords))
    if name and name not in keywords and (keywords or name in parameters.required[len(arguments) :]):
        return _with_named_loss(model(*arguments, **keywords, **{name: targets}))
    return model(*arguments, **keywords)


def call_with_fields(model: nn.Module, fields: Mapping[Any, Any]) -> Any:
    """For a batch that is one dict, with its targets in it."""
    parameters, key = _parameters_of(model), target_key(fields)
    inputs = {name: value for name, value in fields.items() if name != key}
    if parameters.takes_as_keywords(inputs):
        if key in parameters.names or (parameters.takes_any_keyword and parameters.for_targets is None):
            return call(model, fields, None)
        return call(model, inputs, fields.get(key))
    if len(inputs) == 1 and parameters.names[:1] != ("batch",):
        return call(model, next(iter(inputs.values())), fields.get(key))
    return _with_named_loss(model(dict(fields)))


def _part(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _is_for_tensors(loss_fn: Loss) -> bool:
    """Ours and torch's losses take two tensors. A user's own gets whatever there is."""
    return (getattr(loss_fn, "__module__", None) or "").startswith(("torch.nn.", "torch._C.", "pbbackend."))


def loss_of(output: Any, targets: Any, loss_fn: Loss) -> Tensor:
    """A loss that the model returns takes the place of the default one, but not of one that the user chose."""
    if isinstance(output, Tensor) and output.ndim and isinstance(targets, Tensor):
        return loss_fn(output, targets)
    own = output if _is_scalar(output) else _part(output, "loss")
    if loss_fn is functional.cross_entropy and isinstance(own, Tensor):
        return own
    if not _is_for_tensors(loss_fn):
        return loss_fn(output, targets)
    if not isinstance(targets, Tensor):
        found = (
            f"no targets (in a dict they are named {', '.join(TARGET_NAMES)})"
            if targets is None
            else f"targets that are a {type(targets).__name__}"
        )
        raise BadValue(f"the batch has {found}: give a loss of your own, or have the model return its loss")
    logits = output if isinstance(output, Tensor) else _part(output, "logits")
    if logits is None and isinstance(output, tuple | list) and output and not any(map(_is_scalar, output)):
        logits = output[0]
    if not isinstance(logits, Tensor):
        raise BadValue(
            f'the model returns a {type(output).__name__} with no "logits": give your own loss, which gets all of it'
        )
    return loss_fn(logits, targets)
