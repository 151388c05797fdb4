"""Records a model's forward pass as a Program, by running it on a batch of zeros. That changes nothing in it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pbbackend.training._snapshot import hooks_of
from pbbackend.training.engines.fused._operations import Linear, Replay, Reshape
from pbbackend.training.engines.fused._program import (
    Backward,
    Operation,
    Own,
    Program,
    Shared,
    Step,
    Unsupported,
    Value,
)
from pbbackend.training.engines.fused._purity import PureCall
from pbbackend.training.engines.fused._rules import RULES, Call, Transposed, drops_values

_OPERATORS = {"add", "sub", "mul", "div", "truediv", "pow"}
DESCRIPTIONS = {"size", "shape", "dim", "ndim", "numel", "len", "dtype", "device", "is_cuda", "is_floating_point"}
VALUE_READS = {"bool", "int", "index", "item", "tolist", "numpy", "array", "is_nonzero", "equal", "allclose", "format"}


def name_of(function: Any) -> tuple[str, bool]:
    """Its name as RULES has it, and whether it changes its first argument."""
    full = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
    name = full.strip("_")
    if full == "__float__":
        return "item", False
    if name[:1] in ("i", "r") and name[1:] in _OPERATORS:
        return name[1:], name[0] == "i"
    return name, full.endswith("_") and not full.endswith("__")


def trace(model: nn.Module, own: Mapping[str, Tensor], inputs: Tensor) -> Program:
    """`own` has the tensors that each client has for itself. Raises Unsupported."""
    for name, module in model.named_modules():
        where = name or "the model"
        if any(held for key, held in vars(module).items() if key.endswith("_hooks") and "ward" in key):
            raise Unsupported(f"{where} has a hook")
        if isinstance(module, torch.jit.ScriptModule) or type(module).__module__.startswith("torch._dynamo"):
            raise Unsupported(f"{where} is compiled")
    for name, parameter in model.named_parameters():
        if hooks_of(parameter):
            raise Unsupported(f"{name} has a hook")
    recorder, modes = _Recorder(own, inputs), [module.training for module in model.modules()]
    program = recorder.program(recorder.run(model, inputs))
    if modes != [module.training for module in model.modules()]:
        raise Unsupported("the model switches a layer between training and evaluation as it runs")
    return program


def check_train(model: nn.Module) -> None:
    """Raises Unsupported unless `train` only sets modes and freezes parameters. The reference calls it each epoch."""
    _ModeWatcher("the model's train()").run(model.train)


class _ModeWatcher(PureCall):
    def on_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__set__" else name_of(function)[0]
        if name != "requires_grad" and name not in DESCRIPTIONS:
            self.refuse(f"calls {name}")
        return function(*args, **kwargs)


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _copied(argument: object) -> object:
    return argument.clone() if isinstance(argument, Tensor) else argument


@dataclass(frozen=True)
class _OnCopy:
    function: Callable[..., Tensor]

    def __call__(self, first: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.function(first.clone(), *args, **kwargs)


@dataclass(frozen=True)
class _Count:
    """Adds a number to a buffer, as batch normalisation does."""

    buffer: Own
    amount: int

    def run(self, step: Step) -> tuple[Tensor, Backward]:
        step.change((counter := step.own[self.buffer.name]).add_, self.amount)
        return counter, lambda gradient: None


class _Recorder(PureCall):
    def __init__(self, own: Mapping[str, Tensor], inputs: Tensor) -> None:
        super().__init__("the model")
        self._own = {id(tensor): name for name, tensor in own.items()}
        self._own_memory: set[int] = set()
        for name, tensor in own.items():
            if tensor.numel() and _memory_of(tensor) in self._own_memory:
                raise Unsupported(f"{name} shares its memory with another tensor, without being that tensor")
            self._own_memory.add(_memory_of(tensor))
        self._rows = len(inputs)
        self._operations: list[Operation] = []
        self._multiplications = 0
        self._numbers = inputs.numel()
        # By `id`. The tensor is kept, so that no other gets that. None stands for one that can no longer be followed.
        self._known: dict[int, tuple[Tensor, Value | Transposed | None]] = {id(inputs): (inputs, Value(0, False))}

    def program(self, output: object) -> Program:
        found = self._recorded(output, {}) if isinstance(output, Tensor) else None
        if not isinstance(output, Tensor) or not isinstance(found, Value) or not found.needs_gradient:
            raise Unsupported("the model's output is not one tensor that its layers have computed")
        needs_autograd = any(isinstance(each, Replay) for each in self._operations)
        per_sample = self._multiplications // self._rows, self._numbers // self._rows
        return Program(tuple(self._operations), found, tuple(output.shape[1:]), *per_sample, needs_autograd)

    def on_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, is_in_place = name_of(function)
        if name in DESCRIPTIONS:
            return function(*args, **kwargs)
        self._check(name, function, kwargs)
        tensors: dict[Any, Tensor] = {}
        recorded_args = self._recorded(args, tensors)
        recorded_kwargs = {key: self._recorded(value, tensors) for key, value in kwargs.items()}
        if not any(isinstance(each, Value) for each in tensors):
            return self._on_call_without_batch(name, is_in_place, recorded_args, args)
        is_in_place = is_in_place or kwargs.get("inplace", False)
        replayed = _OnCopy(function) if is_in_place else function
        result = self._harmless_result(name, replayed, args, kwargs)
        if isinstance(result, Tensor) and not result.ndim:
            self.refuse(f"makes one number of a whole batch with {name}, as control flow does")
        if not isinstance(result, Tensor) or result.shape[:1] != (self._rows,):
            self.refuse(f"calls {name}, whose result is not one tensor with a row a sample")
        call = Call(
            name=name, function=replayed, args=recorded_args, kwargs=recorded_kwargs, tensors=tensors, result=result
        )
        self._add(RULES[name](call), call)
        for source, tensor in tensors.items() if name == "batch_norm" else ():
            if isinstance(source, Own) and not source.needs_gradient:
                self._forget_views_of(tensor)
        if is_in_place:
            return self._replace(call.tensors[call.source], result)
        if id(result) not in self._known:  # `contiguous` and others may give back their argument.
            self._known[id(result)] = result, Value(len(self._operations), result.requires_grad)
        else:
            self._operations.pop()
        return result

    def _check(self, name: str, function: Any, kwargs: Mapping[str, Any]) -> None:
        if name in VALUE_READS:
            self.refuse("reads a tensor's value in Python, as control flow does")
        module = getattr(function, "__module__", None) or "torch"
        if (
            (name not in RULES and name not in ("t", "T"))
            or not module.startswith("torch")
            or kwargs.get("out") is not None
        ):
            self.refuse(f"calls {name}, which the fused engine does not know")
        if not torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            self.refuse("uses no_grad, autocast or an autograd function of its own")

    def _recorded(self, argument: Any, tensors: dict[Any, Tensor]) -> Any:
        if type(argument) in (tuple, list):
            return type(argument)(self._recorded(each, tensors) for each in argument)
        if not isinstance(argument, Tensor):
            return argument
        source: object
        if id(argument) in self._known:
            source = self._known[id(argument)][1]
        elif id(argument) in self._own:
            source = Own(self._own[id(argument)], argument.requires_grad)
        else:
            is_constant = not argument.requires_grad and _memory_of(argument) not in self._own_memory
            source = Shared(id(argument), argument) if is_constant else None
        if source is None or type(argument) not in (Tensor, nn.Parameter):
            self.refuse("uses a tensor that cannot be followed, such as a view of one that it changed in place")
        tensors[source] = argument
        return source

    def _on_call_without_batch(self, name: str, is_in_place: bool, recorded: Any, args: tuple[Any, ...]) -> Tensor:
        tensor: Tensor = args[0]
        if name in ("t", "T") and isinstance(recorded[0], Own) and tensor.ndim == 2 and not is_in_place:
            transposed = tensor.t()
            self._known[id(transposed)] = transposed, Transposed(recorded[0])
            return transposed
        is_count = name == "add" and is_in_place and len(args) == 2 and type(args[1]) is int
        if not (is_count and isinstance(recorded[0], Own) and not tensor.is_floating_point()):
            self.refuse(f"calls {name} on its parameters or constants alone")
        self._operations.append(_Count(recorded[0], args[1]))
        self._forget_views_of(tensor)
        return tensor

    def _harmless_result(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """It draws no random number, and changes no buffer."""
        if name in ("t", "T"):
            self.refuse("transposes a batch")
        if name == "batch_norm":  # Only the real result has the strides that decide whether a later call makes a view.
            return function(*map(_copied, args), **{key: _copied(each) for key, each in kwargs.items()})
        if name.startswith("dropout") and drops_values(args, kwargs):
            return (args[0] if args else kwargs["input"]).clone()
        return function(*args, **(kwargs | {"max_norm": None} if name == "embedding" else kwargs))

    def _add(self, operation: Operation, call: Call) -> None:
        self._operations.append(operation)
        self._numbers += 0 if isinstance(operation, Reshape) else call.result.numel()
        if isinstance(operation, Linear) or call.name.startswith("conv"):
            weight = max(
                (each for source, each in call.tensors.items() if not isinstance(source, Value)), key=Tensor.numel
            )
            outputs = call.result.shape[-1 if isinstance(operation, Linear) else 1]
            self._multiplications += weight.numel() * (call.result.numel() // max(outputs, 1))

    def _replace(self, changed: Tensor, result: Tensor) -> Tensor:
        """After an operation in place, `changed` stands for its result, and its views for nothing."""
        self._forget_views_of(changed)
        self._known[id(changed)] = changed, Value(len(self._operations), result.requires_grad)
        return changed.copy_(result)

    def _forget_views_of(self, changed: Tensor) -> None:
        for key, (tensor, _) in self._known.items():
            if _memory_of(tensor) == _memory_of(changed):
                self._known[key] = tensor, None
