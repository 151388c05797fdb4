"""Runs a user's function, and shows that calling torch is all that it does.

A recording holds only the calls of torch. Whatever else the function did, such as counting, logging or drawing a
random number, would happen once and never again. So it is stopped before it does that.
"""

import abc
import argparse
import contextlib
import dis
import enum
import functools
import gc
import inspect
import itertools
import os
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NoReturn, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from pbbackend.training import _devices
from pbbackend.training.engines.fused._program import Unsupported

_Result = TypeVar("_Result")

_TORCH = os.path.dirname(torch.__file__)
_TRUSTED = (
    *(os.path.join(_TORCH, name) for name in ("nn/", "_tensor.py", "_jit_internal.py", "_VF.py", "overrides.py")),
    os.path.dirname(__file__),
    _devices.__file__,
    contextlib.__file__,
    *(each.__code__.co_filename for each in (abc.ABCMeta.__instancecheck__, Mapping.get)),  # For `isinstance`.
)
_WRITES = {f"{verb}_{place}" for verb in ("STORE", "DELETE") for place in ("ATTR", "GLOBAL", "SUBSCR", "SLICE")}
_PURE_BUILTINS = {abs, all, any, callable, getattr, hasattr, isinstance, iter, len, max, min, round, sorted, sum}
_READING_METHODS = {"get", "items", "keys", "values", "index", "count", "format", "find", "startswith", "endswith"}
_PLAIN = (
    *(type(None), int, float, str, bytes, tuple, list, dict, set, frozenset, range, slice, enum.Enum, type),
    *(FunctionType, ModuleType, SimpleNamespace, argparse.Namespace),
)


class PureCall(TorchFunctionMode):
    """A subclass sees each call of torch in `on_call`. `subject` is what the messages call the function."""

    def __init__(self, subject: str) -> None:
        super().__init__()
        self._subject = subject
        self._is_in_torch = False
        self._refusal: Unsupported | None = None

    def on_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def run(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """Raises Unsupported. It uses a new thread, to leave this one's profiler and torch modes alone."""
        outcome: Future[_Result] = Future()
        gpus = [each.device for each in args if isinstance(each, torch.Tensor) and each.is_cuda]

        def call() -> None:
            try:
                if gpus:  # Each thread has its own current one.
                    torch.cuda.set_device(gpus[0])
                with self:
                    sys.setprofile(self._watch)
                    try:
                        result = function(*args)
                    finally:
                        sys.setprofile(None)
                outcome.set_result(result)
            except BaseException as error:
                outcome.set_exception(error)

        collects = gc.isenabled()
        gc.disable()  # The finalizers that it runs would count as the function's doing, and by chance.
        try:
            threading.Thread(target=call, name="pbbackend-trace").start()
            error = outcome.exception()
        finally:
            if collects:
                gc.enable()
        if self._refusal is not None:  # Even if the function has caught it.
            raise self._refusal
        if error is not None:
            raise Unsupported(f"{self._subject} raises {type(error).__name__} on a trial batch")
        return outcome.result()

    def refuse(self, what: str) -> NoReturn:
        self._refusal = self._refusal or Unsupported(f"{self._subject} {what}")
        raise self._refusal

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._is_in_torch = True
        try:
            return self.on_call(func, args, kwargs or {})
        except Unsupported as refusal:
            self._refusal = self._refusal or refusal
            raise
        finally:
            self._is_in_torch = False

    def _watch(self, frame: FrameType, event: str, called: Any) -> None:
        code = frame.f_code
        if self._is_in_torch or code.co_filename.startswith(_TRUSTED):
            return
        if event == "c_call" and not _is_pure(called) and not _fills_new_list(frame, called):
            self.refuse(f"calls {called.__name__}, which is not one of torch's operations")
        if event == "call":
            if _writes(code):
                self.refuse(f"assigns to an attribute, an item or a global in {code.co_qualname}")
            if "random" in code.co_names or any(map(_may_act_unseen, _named_values(frame))):
                self.refuse(f"uses a generator, a logger or another object with effects in {code.co_qualname}")


@functools.lru_cache(maxsize=256)
def _writes(code: CodeType) -> bool:
    """Setting a tensor's `requires_grad` does not count, since that is seen as a call of torch."""
    return any(
        (each.opname in _WRITES and (each.opname, each.argval) != ("STORE_ATTR", "requires_grad"))
        or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
        for each in dis.get_instructions(code)
    )


def _fills_new_list(frame: FrameType, called: Any) -> bool:
    owner = getattr(called, "__self__", None)
    return type(owner) is list and any(frame.f_locals.get(name) is owner for name in _new_lists(frame.f_code))


@functools.lru_cache(maxsize=256)
def _new_lists(code: CodeType) -> set[str]:
    """The local variables that are only ever given a list that is made on the spot, as in `outputs = [x]`."""
    arguments = inspect.getargs(code)
    new: set[str] = set()
    other = {*arguments.args, *filter(None, [arguments.varargs, arguments.varkw])}
    for before, each in itertools.pairwise(dis.get_instructions(code)):
        if each.opname.startswith("STORE_FAST"):
            first, *rest = each.argval if isinstance(each.argval, tuple) else [each.argval]
            (new if before.opname == "BUILD_LIST" and not each.is_jump_target else other).add(first)
            other.update(rest if each.opname == "STORE_FAST_STORE_FAST" else ())
    return new - other


def _is_pure(called: Any) -> bool:
    owner = getattr(called, "__self__", None)
    if isinstance(owner, dict | list | tuple | str):
        return called.__name__ in _READING_METHODS
    module = getattr(called, "__module__", None) or type(owner).__module__
    return module.partition(".")[0] in ("torch", "math") or called in _PURE_BUILTINS


def _named_values(frame: FrameType) -> list[object]:
    """The globals that the code names, its arguments and free variables, and all it reaches by attributes it names."""
    names = frame.f_code.co_names
    values = [*(frame.f_globals[name] for name in names if name in frame.f_globals), *frame.f_locals.values()]
    seen = set(map(id, values))
    for value in values:
        held = getattr(value, "__dict__", {})
        found = [held[name] for name in names if name in held and id(held[name]) not in seen]
        seen.update(map(id, found))
        values += found
    return values


def _may_act_unseen(value: object) -> bool:
    """Python reports no call of most objects that are written in C."""
    if isinstance(value, functools.partial):
        return isinstance(value.func, BuiltinFunctionType) and not _is_pure(value.func)
    if isinstance(value, MethodType | BuiltinFunctionType):  # Such as numpy's `rand`, a method of its global generator.
        return type(value.__self__).__module__.startswith("numpy.random.")
    module = f"{type(value).__module__}."
    is_standard = module.partition(".")[0] in sys.stdlib_module_names and not module.startswith("builtins.")
    return not isinstance(value, _PLAIN) and (is_standard or module.startswith(("numpy.random.", "pbbackend.")))
