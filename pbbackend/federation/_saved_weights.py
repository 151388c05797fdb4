"""Puts a saved model in the place of the one that a stub built, for `model.weights` and for scoring a run."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from pbbackend._runfolder import state_files
from pbbackend._runfolder.formats import Damaged
from pbbackend._runfolder.model_file import ModelInfo, weights_file
from pbbackend._util.wording import shorten, show
from pbbackend.config import Config
from pbbackend.errors import ConfigError
from pbbackend.federation._loading import check_encoding, info_of_first_weights
from pbbackend.ipc import Arena
from pbbackend.training.exchange import Exchange, Initial
from pbbackend.training.task import Rejected

_ADVICE = "Name the tensors that are not to be loaded in model.fresh"


def start_from_weights(config: Config, arena: Arena, exchange: Exchange, info: ModelInfo) -> str | None:
    """Loads `model.weights`, if it is set, into the Initial that `arena` holds. Returns words that identify them."""
    if config.model.weights is None:
        return None
    path = weights_file(Path(config.model.weights))
    try:
        saved = state_files.load_weights(path)
    except Damaged as error:
        raise ConfigError(
            f"model.weights names {path}, which is not a safetensors file ({error.cause}). "
            "Save a state_dict with safetensors.torch.save_file: a pickle is never loaded"
        ) from None
    except OSError as error:
        raise ConfigError(f"model.weights names {path}, which cannot be read: {error.strerror or error}") from None
    if (trained := info_of_first_weights(config)) is not None:
        forms = exchange.entries | exchange.staying
        fresh = _matching(config.model.fresh, [*forms, *saved]) & forms.keys()
        check_encoding(trained, info, has_new_head=any(info.outputs in forms[name].shape[:1] for name in fresh))
    try:
        put_weights(saved, arena, exchange, fresh=config.model.fresh)
    except Misfit as error:
        raise ConfigError(f"model.weights names {path}, but {error}. {_ADVICE}") from None
    tensors = {name: value for name, value in saved.items() if isinstance(value, torch.Tensor)}
    return f"{len(saved)} tensors with checksum {state_files.checksum(tensors):08x}"


class Misfit(Exception):
    """The saved tensors are not those of the model. The message says how, as in "it lacks fc.bias"."""


def put_weights(saved: Mapping[str, Any], arena: Arena, exchange: Exchange, *, fresh: Sequence[str] = ()) -> None:
    """Tensors that match a pattern in `fresh` stay as they were built. A tied one needs only one of its names."""
    initial = Initial.from_message(arena.view())
    built = exchange.state_dict(initial.weights, initial.fixed)
    left_out = _matching(fresh, [*built, *saved])
    if unknown := [name for name in saved if name not in built and name not in left_out]:
        raise Misfit(f"the model has no {shorten(', '.join(unknown))}")
    places: dict[str, list[str]] = {}
    for name in built:
        place = exchange.entries[name][:3] if name in exchange.entries else exchange.staying[name].first_name
        places.setdefault(repr(place), []).append(name)
    wanted = [names for names in places.values() if left_out.isdisjoint(names)]
    if missing := [names[0] for names in wanted if saved.keys().isdisjoint(names)]:
        raise Misfit(f"it lacks {shorten(', '.join(missing))}")
    for names in wanted:
        name = next(name for name in names if name in saved)
        _check_fit(name, saved[name], built[name], exchange)
        if name in exchange.entries:
            try:
                exchange.entries[name].view(initial.weights).copy_(exchange.as_tensor(name, saved[name]))
            except Rejected:
                raise Misfit(f"its {name} differs from the model's in more than its numbers") from None
        elif name not in exchange.extra_states:
            initial.fixed[exchange.staying[name].first_name].copy_(saved[name])


def _matching(patterns: Sequence[str], names: Sequence[str]) -> set[str]:
    matched: set[str] = set()
    for pattern in patterns:
        if not (found := {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}):
            known = shorten(", ".join(dict.fromkeys(names)))
            raise ConfigError(f"model.fresh has {show(pattern)}, which matches none of the tensors: {known}")
        matched |= found
    return matched


def _check_fit(name: str, saved: Any, built: Any, exchange: Exchange) -> None:
    if name in exchange.extra_states:
        if name not in exchange.entries and state_files.dumps(saved) != state_files.dumps(built):
            raise Misfit(f"its {name} is local extra state, which cannot be loaded")
    elif not isinstance(saved, torch.Tensor) or saved.shape != built.shape:
        found = f"has shape {list(saved.shape)}" if isinstance(saved, torch.Tensor) else "is not a tensor"
        raise Misfit(f"its {name} {found}, and the model's has shape {list(built.shape)}")
