"""The page: the runs and their charts, put through the template."""

import base64
import json
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jinja2
from markupsafe import Markup

from pbbackend._runfolder.tables import MEASURES
from pbbackend._util.wording import counted
from pbbackend.report import _charts, _words
from pbbackend.report._clients import draw_clients
from pbbackend.report._curves import pen
from pbbackend.report._labels import draw_label_mix
from pbbackend.report._run import Run
from pbbackend.report._saving import file_stem, whole_svg
from pbbackend.report._sections import Sections
from pbbackend.report._sweeps import Sweep
from pbbackend.report._tables import History
from pbbackend.report._timeline import draw_timeline

_MAX_TABLE_ROWS = 100

_T = TypeVar("_T")


class Setting(NamedTuple):
    key: str
    values: list[str | None]  # By run. None where it is not set.
    differs: bool


def render(runs: Sequence[Run], sweeps: Sequence[Sweep]) -> str:
    sections = Sections(runs)
    with _charts.style():
        charts = {
            "curves": list(sections.learning()),
            "costs": list(sections.costs()),
            "scalars": list(sections.scalars()),
            "spreads": list(sections.spreads()),
            "by_client": [
                each
                for each in _shared(run.tasks and draw_clients(run.tasks, run.client_names) for run in runs)
                if each[0]
            ],
            "timelines": _shared(run.tasks and draw_timeline(run.tasks, run.client_names) for run in runs),
            "mixes": [(mix and draw_label_mix(mix), indices) for mix, indices in _shared(run.labels for run in runs)],
            "galleries": [each for each in _shared(run.gallery for run in runs) if each[0].logged],
        }
    page = _environment().get_template("page.html")
    return page.render(runs=runs, sweeps=sweeps, sections=sections, settings=_settings(runs), **charts)


def _shared(parts: Iterable[_T]) -> Iterable[tuple[_T, list[int]]]:
    """Each distinct part with the runs that have it, so that it is shown once."""
    runs: dict[_T, list[int]] = {}
    for index, part in enumerate(parts):
        runs.setdefault(part, []).append(index)
    return runs.items()


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pbbackend.report", "."),
        autoescape=True,
        finalize=_finalize,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    words = counted, _words.cut, _words.duration, _words.number, _words.percent
    environment.filters |= {function.__name__: function for function in words}
    environment.globals |= {"pen": pen, "span": _words.span, "data_url": _data_url, "by_round": _by_round}
    environment.globals |= {
        "file_stem": file_stem,
        "whole_svg": partial(whole_svg, environment.get_template("saved.svg")),
    }
    return environment


def _finalize(value: object) -> object:
    """Every value passes through here before it is escaped, so the template cannot forget one."""
    return value if isinstance(value, Markup) else _words.visible(str(value))


def _data_url(content: bytes, kind: str) -> Markup:
    return Markup("data:{};base64,{}").format(kind, base64.b64encode(content).decode())


def _settings(runs: Sequence[Run]) -> list[Setting]:
    """A run that was killed before it wrote its settings does not count as differing."""
    settings = []
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        values = [_written(run.settings.get(key)) for run in runs]
        known = {value for value, run in zip(values, runs, strict=True) if run.settings}
        if known != {None}:
            settings.append(Setting(key, values, differs=len(known) > 1))
    return settings


def _written(value: Any) -> str | None:
    if value is None or value == []:
        return None
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _by_round(history: History) -> list[dict[str, float]]:
    """The curves' values as rows, for evenly spaced rounds. Those that were evaluated are preferred."""
    rows: dict[float, dict[str, float]] = {}
    curves = {name: history.curves[name] for name in MEASURES if name in history.curves}
    if lead := next(iter(curves.values()), None):
        for place in _charts.spread(len(lead.round), _MAX_TABLE_ROWS):
            rows[lead.round[place]] = {"round": int(lead.round[place]), "virtual_s": lead.virtual_s[place]}
    for measure, curve in curves.items():
        for round, value in zip(curve.round.tolist(), curve.value.tolist(), strict=True):
            if round in rows:
                rows[round][measure] = value
    return list(rows.values())
