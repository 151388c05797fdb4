"""No file of a run holds the password of a URL, and the code that needs it still has it after a resume."""

import json
import logging

import pytest

import pbbackend as pb
from pbbackend.errors import RunError
from pbbackend.federation import Strategy
from pbbackend.training import Callback, Client
from support.federation import said
from support.federation_parts import Number

URL, HIDDEN = "postgresql://me:zq7@jx9@host:5432/db", "postgresql://me:***@host:5432/db"


def leaks(out):
    files = (path for path in out.rglob("*") if path.is_file())
    return [path.name for path in files if any(part in path.read_bytes() for part in (b"zq7", b"jx9"))]


def stores_with(url):
    a, b = (f"https://host/?token=zq7{letter}" for letter in "ab")
    mirrors = [{"uri": url}, f"jdbc:{url}", f"--db {url} --retry", "postgresql://me@host:5432/db"]
    return {"mirrors": mirrors, url: [a, a, b], "quotas": {b: 1, a: 2}}


class Storing(Strategy):
    def __init__(self, stores):
        self.stores, self.progress = stores, {"stores": (stores,), "steps": 0}

    def apply(self, weights, mean_delta):
        self.progress["steps"] += 1


class Uploading(Callback):
    def __init__(self, url):
        super().__init__()
        self.urls = [url]

    def state_dict(self):
        return {"urls": self.urls}

    def on_round_end(self, context):
        if context.round == 3:
            context.stop(f"{self.urls[0]} is full")


def test_a_nested_setting_is_stored_without_its_password_and_resumes_with_the_present_one(run):
    settings = {"strategy.name": "own:Storing", "strategy.args": {"stores": stores_with(URL)}, "train.rounds": 2}
    out = run(settings, model=Number, strategy=Storing, callbacks=[Uploading(URL)]).out
    assert leaks(out) == []

    changed = URL.replace("zq7", "zq7-new")
    made, callback = [], Uploading(changed)

    def make(stores):
        made.append(Storing(stores))
        return made[0]

    make.__qualname__ = "Storing"
    settings |= {"strategy.args": {"stores": stores_with(changed)}, "train.rounds": 4}
    result = run(settings, model=Number, strategy=make, callbacks=[callback], out=out, resume=True)
    assert made[0].stores == stores_with(changed)
    assert made[0].progress == {"stores": (stores_with(changed),), "steps": 3}
    assert (callback.urls, result.reason) == ([changed], f"{HIDDEN} is full")
    assert leaks(out) == []


def connect(*_):
    try:
        raise OSError(f"no answer from {URL} in 5 s")
    except OSError as error:
        pb.get_logger("own").exception("cannot reach %s", URL, extra={"tried": [{URL: URL}]})
        pb.Handler().handle(logging.makeLogRecord({"msg": "retrying %s", "args": (URL,), "levelno": logging.WARNING}))
        raise ValueError(f"no answer from {URL} in 5 s") from error


@pytest.mark.parametrize(("part", "base", "method"), [("client", Client, "train"), ("strategy", Strategy, "apply")])
def test_an_exception_is_stored_whole_but_for_its_password(run, tmp_path, part, base, method):
    with pytest.raises((RunError, ValueError)):
        run(model=Number, out=(out := tmp_path / "out"), **{part: type("Own", (base,), {method: connect})})
    assert leaks(out) == []
    assert f"no answer from {HIDDEN} in 5 s" in json.loads((out / "status.json").read_text())["reason"]
    assert f"cannot reach {HIDDEN}" in said(out, "ERROR")
    assert f"retrying {HIDDEN}" in said(out, "WARNING")
