"""A hub's options and sinks, from the plain data of a `dictConfig`."""

import hashlib
import inspect
import os
import pkgutil
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pbbackend._util.wording import show, suggestion
from pbbackend.errors import ConfigError, Error
from pbbackend.log._hub import LogHub
from pbbackend.log._sinks import ConsoleSink, FileSink

_SINK_EXAMPLE = '{"class": "pbbackend.FileSink", "path": "app.log"}'
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Mapping: "a dict"}


@dataclass(frozen=True, kw_only=True)
class HubSettings:
    given: dict[str, Any]
    options: dict[str, Any]  # For LogHub, with the sinks made.
    name: str
    paths: set[str]
    digest: str

    def make_hub(self) -> LogHub:
        hub = LogHub(**self.options)
        hub._setup = self.digest
        return hub


def read(data: object) -> HubSettings:
    """Opens nothing. Raises ConfigError, which names the key."""
    given = _plain(data)
    if not isinstance(given, dict):
        raise ConfigError(f'hub must be a dict, such as {{"sinks": [{_SINK_EXAMPLE}]}}, not {show(given)}')
    _check("hub", LogHub, given)
    if not isinstance(given["sinks"], list):
        raise ConfigError(f"hub.sinks must be a list, such as [{_SINK_EXAMPLE}]")
    sinks = [_make_sink(f"hub.sinks[{place}]", each) for place, each in enumerate(given["sinks"])]
    options = given | {"sinks": sinks}
    return HubSettings(
        given=given,
        options=options,
        name=_call("hub", LogHub, options)._given_name,
        paths={os.path.realpath(sink.path) for sink in sinks if isinstance(sink, FileSink)},
        digest=hashlib.blake2b(_spelt(given).encode(), digest_size=16).hexdigest(),
    )


def _plain(value: Any) -> Any:
    """dictConfig's own containers resolve `ext://` and `cfg://` only for an item that is asked for by its key."""
    if isinstance(value, Mapping):
        return {key: _plain(value[key]) for key in list(value)}
    if isinstance(value, list | tuple):
        return [_plain(value[place]) for place in range(len(value))]
    return value


def _spelt(value: object) -> str:
    """The same in every process. An object that is not plain data counts only by its class."""
    if isinstance(value, dict):
        return f"{{{','.join(sorted(f'{key!a}:{_spelt(each)}' for key, each in value.items()))}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_spelt, value))}]"
    if isinstance(value, str | int | float | os.PathLike | re.Pattern | FileSink | None):
        return ascii(value)
    return ascii(getattr(value, "__qualname__", type(value).__qualname__))


def _make_sink(where: str, data: object) -> object:
    if isinstance(data, str):
        raise ConfigError(f"{where} is {show(data)}, but must be a dict, such as {_SINK_EXAMPLE}")
    if not isinstance(data, dict):
        return data  # A sink that is made already. LogHub refuses anything else.
    options = dict(data)
    factory = options.pop("class" if "class" in options else "()", None)
    if factory is None:
        raise ConfigError(f'{where} needs "class", as in {_SINK_EXAMPLE}')
    if isinstance(factory, str):
        factory = _resolve(where, factory)
    if not callable(factory):
        raise ConfigError(f"{where}.class is {show(factory)}, which is not a class")
    _check(where, factory, options)
    stream = options.get("stream")
    if factory is ConsoleSink and stream is not None and not hasattr(stream, "write"):
        raise ConfigError(f'{where}.stream is {show(stream)}, but must be a stream, such as "ext://sys.stdout"')
    return _call(where, factory, options)


def _resolve(where: str, name: str) -> object:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        ours = [f"pbbackend.{kind}Sink" for kind in ("File", "Json", "Console", "Logging")]
        raise ConfigError(f"{where}.class: cannot find {show(name)}: {error}{suggestion(name, ours)}") from None


def _check(where: str, factory: Callable[..., object], options: Mapping[Any, object]) -> None:
    parameters = inspect.signature(factory).parameters
    named = {
        name: each for name, each in parameters.items() if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for key, value in options.items():
        if key not in named and not takes_any:
            ending = suggestion(str(key), named) or f"; it has {', '.join(named) or 'none'}"
            raise ConfigError(f"{where} has no key {show(key)}{ending}")
        if key in named and (wanted := _unmet(value, named[key].annotation)):
            raise ConfigError(f"{where}.{key} is {show(value)}, but must be {' or '.join(wanted)}")
    for name, each in named.items():
        if each.default is each.empty and name not in options:
            raise ConfigError(f"{where} needs the key {show(name)}")


def _unmet(value: object, annotation: object) -> Sequence[str]:
    """What the value should be instead, if the annotation has only plain kinds. YAML makes a wrong kind easy."""
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    members: Iterable[Any] = typing.get_args(annotation) if is_union else [annotation]
    kinds = [typing.get_origin(member) or member for member in members]
    if not all(kind in _KINDS or kind is types.NoneType for kind in kinds):
        return []
    if isinstance(value, bool):
        fits = bool in kinds
    else:
        fits = isinstance(value, tuple(kinds)) or (float in kinds and isinstance(value, int))
    return [] if fits else [_KINDS[kind] for kind in kinds if kind in _KINDS]


_Made = typing.TypeVar("_Made")


def _call(where: str, factory: Callable[..., _Made], options: Mapping[str, object]) -> _Made:
    try:
        return factory(**options)
    except (Error, TypeError, ValueError) as error:
        raise ConfigError(f"{where}: {error}") from error
