"""A chart as a file of its own. In the page its title and legend are HTML, so here they are drawn around it."""

import re
from typing import Any

import jinja2
from markupsafe import Markup

from pbbackend.report._charts import Chart
from pbbackend.report._words import shortened

_DASHES = {"solid": "none", "dashed": "6 2.6", "dotted": "1.6 2.6"}
_CHARACTER_PT = 5.2  # Wide enough for most text at the legend's size.
_LINE_PT = 13
_TITLE_PT = 24
_ROOT = re.compile(r'.*?<svg [^>]*viewBox="0 0 ([\d.]+) ([\d.]+)"[^>]*>(.*)</svg>', re.DOTALL)


def file_stem(chart: Chart) -> str:
    return re.sub(r"[\W_]+", "-", chart.title.lower()).strip("-")[:80]


def whole_svg(template: jinja2.Template, chart: Chart) -> bytes:
    found = _ROOT.match(chart.svg.decode())
    assert found is not None
    width, plot_height = float(found[1]), float(found[2])
    most = int((width - 40) / _CHARACTER_PT)
    entries: list[dict[str, Any]] = [
        {"name": line.name, "color": line.color, "dashes": _DASHES[line.dashes], "length": 18, "thickness": 1.6}
        for line in chart.lines
    ]
    entries += [
        {"name": key.name, "color": key.color, "dashes": "none", "length": 8, "thickness": 8} for key in chart.keys
    ]
    x, y = 8.0, _TITLE_PT + plot_height + _LINE_PT
    for entry in entries:
        entry["name"] = shortened(entry["name"], most)
        length = entry["length"] + 4 + len(entry["name"]) * _CHARACTER_PT
        if x > 8 and x + length > width:
            x, y = 8.0, y + _LINE_PT
        entry |= {"x": round(x, 1), "y": round(y, 1)}
        x += length + 10
    return template.render(
        title=shortened(chart.title, most),
        width=width,
        height=round(y + 8 if entries else y - _LINE_PT, 1),
        plot=Markup(found[3].replace(" xlink:href=", " href=")),
        plot_y=_TITLE_PT,
        plot_height=plot_height,
        legend=entries,
    ).encode()
