"""From the command's words to the runs of a sweep, each with a checked config and the name of its folder."""

import itertools
import math
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from pbbackend._runfolder.settings import by_dotted_key
from pbbackend._runfolder.sweep import Grid, Setting
from pbbackend._util.addresses import hide_in_text
from pbbackend._util.wording import show
from pbbackend.config import Config
from pbbackend.errors import ConfigError
from pbbackend.federation._flower import settle_config
from pbbackend.federation._identity import may_change

_MOST_RUNS = 10_000
_NAMING_KEYS = ("strategy.name", "compression.name")
_LONGEST_NAME = 150  # Of a run's folder, in ASCII.
_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*"|(?<!\w)'[^']*'|.""", re.DOTALL)  # A quoted text, or one character.


class PlannedRun(NamedTuple):
    name: str
    config: Config


@dataclass(frozen=True)
class Plan:
    grid: Grid
    runs: list[PlannedRun]  # Seed by seed, so that a sweep that is cut short has some of every setting.

    @classmethod
    def of(cls, path: Path, *, overrides: Sequence[str], vary: Sequence[str], seeds: int | None) -> Self:
        """Raises ConfigError if any run's config is wrong, so that a typing error shows before hours have passed."""
        varied = _parse(vary, overrides)
        listed_seeds = varied.pop("seed", None)
        if listed_seeds is not None and seeds is not None:
            raise ConfigError("--seeds is given, but --vary lists the seeds: remove one")
        count = math.prod(map(len, varied.values())) * (len(listed_seeds or ()) or seeds or 1)
        if count > _MOST_RUNS:
            raise ConfigError(f"the sweep has {count:,} runs, but the limit is {_MOST_RUNS:,}")
        points, changes = zip(*_points(varied, overrides), strict=True)
        configs = [Config.load(path, each) for each in changes]
        for config in configs:
            settle_config(config, ())
        if listed_seeds is None:
            numbers = list(range(configs[0].seed, configs[0].seed + (seeds or 1)))
        else:
            numbers = [Config.load(path, [*changes[0], f"seed={seed}"]).seed for seed in listed_seeds]
        _refuse_repeats(configs, [" ".join(each[len(overrides) :][: len(varied)]) for each in changes])
        _refuse_repeats(numbers, [f"seed={seed}" for seed in listed_seeds or numbers])
        shown = [list(map(hide_in_text, point)) for point in points]
        settings = [
            Setting(values=values, runs=[f"{stem}seed={seed}" for seed in numbers])
            for values, stem in zip(shown, _stems(list(varied), shown), strict=True)
        ]
        runs = [
            PlannedRun(setting.runs[place], config.model_copy(update={"seed": seed}))
            for place, seed in enumerate(numbers)
            for setting, config in zip(settings, configs, strict=True)
        ]
        select_by = configs[0].train.select_by
        return cls(
            Grid(keys=[*varied], seeds=numbers, settings=settings, select_by=select_by, common=_common(configs)), runs
        )

    def check_continues(self, earlier: Grid, folder: Path) -> None:
        """Values, seeds and rounds may be added to a sweep. Anything else would mix two experiments in one table."""
        refusal, advice = f"{folder} holds another sweep", "Choose another folder"
        if earlier.keys != self.grid.keys:
            raise ConfigError(f"{refusal}, which varies {', '.join(earlier.keys) or 'only the seed'}. {advice}")
        new = self.grid.common
        for key in sorted(earlier.common.keys() & new.keys()):
            is_varied = any(f"{key}.".startswith(f"{each}.") or key in _DERIVED.get(each, ()) for each in earlier.keys)
            has_grown = key == "train.rounds" and new[key] > earlier.common[key]
            if earlier.common[key] != new[key] and not is_varied and not has_grown:
                found = f"{key} was {show(earlier.common[key])}, and is now {show(new[key])}"
                raise ConfigError(f"{refusal}, in which {found}. {advice}")


# Keys whose defaults follow another key.
_DERIVED = {"clients.total": ("clients.per_round",), "compression.name": ("compression.share", "compression.bits")}


def _parse(vary: Sequence[str], overrides: Sequence[str]) -> dict[str, list[str]]:
    varied: dict[str, list[str]] = {}
    fixed = {_key_of(override) for override in overrides}
    for text in vary:
        key, values = _key_of(text), text.partition("=")[2]
        if not key or "=" not in text or "://" in key or not values.strip():
            raise ConfigError(f"--vary is {show(text)}, but must have the form section.key=a,b,c")
        if key in varied or key in fixed:
            raise ConfigError(f"{key} is given twice: list all its values in one --vary, and in no --set")
        varied[key] = _split(values)
    return varied


def _points(varied: Mapping[str, Sequence[str]], overrides: Sequence[str]) -> Iterator[tuple[list[str], list[str]]]:
    """Each setting's values and overrides. An option goes only to those of the varied names that take it."""
    taken = {key: {name: _options_of(key, name) for name in varied[key]} for key in _NAMING_KEYS if key in varied}
    for point in itertools.product(*map(enumerate, varied.values())):
        values = {key: value for key, (_, value) in zip(varied, point, strict=True)}
        unused = {each for key, by in taken.items() for each in set().union(*by.values()) - by[values[key]]}
        if not any(place for key, (place, _) in zip(varied, point, strict=True) if key in unused):
            shown = ["" if key in unused else value for key, value in values.items()]
            unset = (f"{key}=" for key in sorted(unused))
            yield shown, [*overrides, *map("=".join, zip(varied, shown, strict=True)), *unset]


def _options_of(key: str, name: str) -> set[str]:
    """The keys that a strategy or a compression takes. A built-in one has a default for each."""
    section = key.partition(".")[0]
    values = Config.from_dict({}, [f"{key}={name}"]).with_strategy_defaults().to_dict()[section]
    is_own = ":" in (values["name"] or "")
    options = {option for option, value in values.items() if value is not None or is_own} - {"name", "args"}
    return {f"{section}.{option}" for option in options}


def _key_of(text: str) -> str:
    words = text.partition("=")[0].strip().split(".")
    return ".".join([*map(str.lower, words[:2]), *words[2:]])


def _split(text: str) -> list[str]:
    """At the commas that are in no list, table or quoted text."""
    values, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in "[{") - (token in "]}")
        if token == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


def _refuse_repeats(values: Sequence[object], texts: Sequence[str]) -> None:
    first: dict[object, int] = {}
    for place, value in enumerate(values):
        if (other := first.setdefault(value, place)) != place:
            raise ConfigError(f"--vary has the same setting twice: {show(texts[other])} and {show(texts[place])}")


def _stems(keys: Sequence[str], points: Sequence[Sequence[str]]) -> list[str]:
    """The start of each setting's folders' names. One that had to be changed also has the checksum of its text."""
    stems = []
    for point in points:
        text = "".join(f"{key}={value}," for key, value in zip(keys, point, strict=True))
        safe = re.sub(r"[^\w.,=+-]+", "_", text, flags=re.ASCII)[:_LONGEST_NAME]
        stems.append(text if safe == text else f"{safe.rstrip(',')}-{zlib.crc32(ascii(text).encode()):08x},")
    if repeated := [stem for stem, count in Counter(stems).items() if count > 1]:
        raise ConfigError(f"two settings differ only in a password, and so would share the folders {repeated[0]}")
    return stems


def _common(configs: Sequence[Config]) -> dict[str, Any]:
    first, *others = (by_dotted_key(config.without_secrets().to_dict()) for config in configs)
    deciding = {key: value for key, value in first.items() if key != "seed" and not may_change(key)}
    return {key: value for key, value in deciding.items() if all(other.get(key) == value for other in others)}
