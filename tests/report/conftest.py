"""Making reports, and reading the page and its charts back."""

import base64
import csv
import io
import json
import re
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from pbbackend.cli._report import report as command
from support.federation import Runs

_SLOW_LINKS = {"link.min_speed": 10.0, "link.max_speed": 500.0, "train.rounds": 4, "data.partition": "dirichlet"}


class Chart:
    """Coordinates are turned back into values by the labels of the ticks, as a reader would."""

    def __init__(self, svg):
        self.root = ElementTree.fromstring(svg)

    def group(self, name):
        return self.root.find(f".//*[@id='{name}']")

    def _panel(self):
        return [each for each in self.root.iter() if each.get("id", "").startswith("axes_")][-1]

    def ticks(self, axis):
        return [each for each in self._panel().iter() if each.get("id", "").startswith(f"{axis}tick_")]

    def labels(self, axis):
        return [tick.find(".//{*}text").text for tick in self.ticks(axis)]

    def pixels(self, name):
        return _points(self.group(name).find("{*}path"))

    def values(self, name, axis):
        """Along an axis that has grid lines."""
        column = "xy".index(axis)
        places = [_points(tick.find("{*}g/{*}path"))[0, column] for tick in self.ticks(axis)]
        return self._read(places, axis, self.pixels(name)[:, column])

    def curve(self, run):
        places = [float(tick.find(".//{*}use").get("x")) for tick in self.ticks("x")]
        return self._read(places, "x", self.pixels(f"run-{run}")[:, 0]), self.values(f"run-{run}", "y")

    def _read(self, places, axis, pixels):
        texts = [text.replace("\N{MINUS SIGN}", "-") for text in self.labels(axis)]
        numbers = [float(text[:-1]) / 100 if text.endswith("%") else float(text) for text in texts]
        return np.polyval(np.polyfit(places, numbers, 1), pixels).tolist()


def _points(path):
    return np.array(re.findall(r"[ML] (\S+) (\S+)", path.get("d")), float)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.path = path
        self._tree = ElementTree.TreeBuilder()
        self.feed(path.read_text(encoding="utf-8"))
        self.root = self._tree.close()

    def handle_starttag(self, tag, attributes):
        self._tree.start(tag, dict(attributes))
        if tag in ("img", "link", "meta"):
            self._tree.end(tag)

    def handle_endtag(self, tag):
        assert self._tree.end(tag).tag == tag

    def handle_data(self, data):
        self._tree.data(data)

    def texts(self, section, path="."):
        found = self.root.find(f".//*[@id='{section}']").findall(path)
        return [" ".join("".join(each.itertext()).split()) for each in found]

    def text(self, section):
        return self.texts(section)[0]

    def rows(self, section):
        rows = self.root.findall(f".//*[@id='{section}']//tr")
        return [["".join(cell.itertext()) for cell in row] for row in rows]

    @property
    def states(self):
        return self.texts("runs", "article/header/span")

    def _embedded(self, path):
        return [base64.b64decode(each.get("src").partition(",")[2]) for each in self.root.findall(path)]

    def charts(self, title):
        return [Chart(svg) for svg in self._embedded(f".//img[@alt='{title}']")]

    def saved(self, name):
        """What each link with this file name gives: a Chart, or a CSV's rows."""
        links = self.root.findall(f".//a[@download='{name}']")
        files = [base64.b64decode(link.get("href").partition(",")[2]) for link in links]
        if name.endswith(".svg"):
            return list(map(Chart, files))
        return [list(csv.DictReader(io.StringIO(file.decode()))) for file in files]

    def images(self):
        return [Image.open(io.BytesIO(png)) for png in self._embedded(".//*[@id='images']//img")]


@pytest.fixture
def report(tmp_path):
    def make(*folders, out=tmp_path / "page.html"):
        command(list(folders), out)
        return Page(out)

    return make


@pytest.fixture
def run(tmp_path):
    return Runs(tmp_path)


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """A synchronous and an asynchronous run, for tests that change neither."""
    folder = tmp_path_factory.mktemp("pair")
    settings = _SLOW_LINKS | {"clients.dropout": 0.2, "tracking.images": True}
    names = "fedavg", "fedasync"
    return [Runs(folder)(settings | {"strategy.name": name}, out=folder / name).out for name in names]


@pytest.fixture
def folder(pair, tmp_path):
    """A finished run to change."""
    return shutil.copytree(pair[0], tmp_path / "copy")


@pytest.fixture
def bare(folder):
    """A run with no charts, whose report is quick to make."""
    for name in "history.csv", "clients.csv", "labels.safetensors":
        (folder / name).unlink()
    return folder


@pytest.fixture
def log_line():
    def make(message, **changes):
        record = {"time": "2026-01-02T03:04:05.000006Z", "level": "WARNING", "file": "/a.py", "line": 7, "worker": "w"}
        return json.dumps(record | {"message": message} | changes, separators=(",", ":")) + "\n"

    return make
