"""What programs were written against stays. surface.txt only ever gains lines: run this file to add the new ones."""

import dataclasses
import functools
import importlib
import inspect
from pathlib import Path

import typer

from pbbackend.cli import _app
from pbbackend.config import Config
from pbbackend.config._schema import keys_of

RECORD = Path(__file__).with_name("surface.txt")
PACKAGES = "", ".ipc", ".log", ".tracking", ".pool", ".config", ".data", ".training", ".federation", ".serving"


def parameters(name, function):
    """With the place of each that may be given by position, and whether it may be left out."""
    try:
        listed = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]
    except (TypeError, ValueError):
        return
    for place, each in enumerate(listed):
        if not each.name.startswith("_"):
            position = f"{place}:" if each.kind <= each.POSITIONAL_OR_KEYWORD else ""
            bare = each.replace(annotation=each.empty, default=each.empty)
            yield f"{name}({position}{bare}{'' if each.default is each.empty else '='})"


def members(name, kind):
    """Those of a public base are listed under that base."""
    public = [base for base in kind.__mro__[1:] if base in exported().values() or base.__module__ == "builtins"]
    yield from (f"{name} is a {base.__name__}" for base in public if base is not object)
    ours = [base for base in kind.__mro__ if base.__module__.startswith("pbbackend") and base not in public]
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for member in {*fields, *(member for base in ours for member in vars(base))}:
        if not member.startswith(("_", "model_")):
            yield f"{name}.{member}"
            if inspect.isroutine(found := getattr(kind, member, None)):
                yield from parameters(f"{name}.{member}", found)


@functools.cache
def exported():
    modules = (importlib.import_module(f"pbbackend{each}") for each in (*PACKAGES, ".federation.strategies"))
    return {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}


def python_names():
    yield from exported()
    for value, name in {value: name for name, value in reversed(exported().items())}.items():
        if isinstance(value, type):
            yield from members(name, value)
        if value is not Config and inspect.isfunction(value.__init__ if isinstance(value, type) else value):
            yield from parameters(name, value)


def surface():
    commands = typer.main.get_command(_app()).commands
    flags = (
        f"command {name} {flag}" for name, each in commands.items() for given in each.params for flag in given.opts
    )
    return {
        *python_names(),
        *flags,
        *(f"command {name}" for name in commands),
        *(f"key {key}" for key in keys_of(Config)),
    }


def test_no_public_name_argument_flag_or_key_has_gone_and_each_new_one_is_recorded():
    recorded, now = set(RECORD.read_text().splitlines()), surface()
    assert sorted(recorded - now) == []
    assert sorted(now - recorded) == []


if __name__ == "__main__":
    known = RECORD.read_text().splitlines() if RECORD.exists() else []
    RECORD.write_text("".join(f"{line}\n" for line in sorted({*known, *surface()})))
