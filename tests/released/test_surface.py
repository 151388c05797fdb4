"""Every name, argument, attribute, flag and config key that the released docs show still exists, and is still shown.

surface.txt lists them. A name that is not there is free to change, and a new one needs no entry until it is released.
"""

import contextlib
import importlib
import inspect
import re
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import pytest

import pbbackend as pb
from pbbackend.config import Config
from pbbackend.data import load
from pbbackend.ipc import Condition, Lock
from pbbackend.tracking import MetricsSink, TBWriter, read_metrics
from support import manual

TEXT = re.sub(r"(?m)^#.*\n", "", Path(__file__).with_name("surface.txt").read_text())
SECTIONS = {name: body.splitlines() for name, body in re.findall(r"(?m)^\[(.+)\]\n((?:.+\n)+)", TEXT)}
PB_UTILS = "triton_python_backend_utils"


@pytest.fixture(scope="module")
def logging_objects(tmp_path_factory):
    metrics = tmp_path_factory.mktemp("log") / "metrics.jsonl"
    with pb.LogHub([MetricsSink(metrics)]) as hub:
        TBWriter().add_scalar("loss", 0.5)
        flushed = hub.flush()
    [point] = read_metrics(metrics)
    record = pb.Record(file="a.py", line=7, level=20, message="hello")
    return {
        "logger": pb.get_logger("app"),
        "hub": hub,
        "flushed": flushed,
        "stats": hub.stats(),
        "record": record,
        "point": point,
    }


@pytest.fixture(scope="module")
def pool_objects():
    with pb.StubPool("random:Random", stubs=1, preload=[]) as pool:
        with pytest.raises(pb.StubError) as raised:
            pool.call("choice", [])
        health = pool.health()
    return {"pool": pool, "health": health, "stub_health": health.stubs[0], "stub_error": raised.value}


@pytest.fixture(scope="module")
def ipc_objects():
    with contextlib.closing(Lock()) as lock, contextlib.closing(Condition()) as condition:
        yield {"lock": lock, "condition": condition}


@pytest.fixture(scope="module")
def input_objects():
    return {"config": Config(), "dataset": load("digits")}


@pytest.fixture(scope="module")
def training_objects(tmp_path_factory):
    """As a user's own parts get them, in an asynchronous run whose clients test themselves."""
    from pbbackend.federation import Federation, Strategy
    from pbbackend.serving import LiveModel
    from pbbackend.training import Client, CounterCallback, Event

    seen = {}

    class SeenClient(Client):
        def run(self):
            super().run()
            seen["client"] = self

    class SeenStrategy(Strategy):
        buffer = 1

        def add(self, update, weight):
            super().add(update, weight)
            seen.update(strategy=self, update=update)

    seen["counter"] = CounterCallback(Event.ON_ROUND_END, lambda context: seen.update(context=context), "seen")
    seen["live_model"] = LiveModel()
    overrides = ["runtime.executor=inline", "train.rounds=1", "clients.per_round=1", "clients.do_test=true"]
    seen["result"] = Federation(
        Config.from_dict({}, overrides),
        out=tmp_path_factory.mktemp("runs") / "a",
        client=SeenClient,
        strategy=SeenStrategy,
        callbacks=[seen["counter"], seen["live_model"]],
    ).run()
    return seen


OBJECTS = {
    "logging_objects": ["logger", "hub", "flushed", "stats", "record", "point"],
    "pool_objects": ["pool", "health", "stub_health", "stub_error"],
    "ipc_objects": ["lock", "condition"],
    "input_objects": ["config", "dataset"],
    "training_objects": ["client", "counter", "context", "result", "strategy", "update", "live_model"],
}
FIXTURE_OF = {section: fixture for fixture, sections in OBJECTS.items() for section in sections}


def check_call(function, arguments):
    """`arguments` is what stands between the brackets of a line in surface.txt."""
    signature = inspect.signature(function)
    if list(signature.parameters)[:1] == ["self"]:
        signature = signature.replace(parameters=list(signature.parameters.values())[1:])
    positional, keywords = (re.findall(r"\w+=?", part) for part in arguments.partition("*")[::2])

    def bind(positional, keywords):
        return signature.bind(*positional, **{each.rstrip("="): each for each in keywords}).arguments

    bind(*([each for each in part if not each.endswith("=")] for part in (positional, keywords)))
    bound = bind(positional, keywords)
    named = {each.rstrip("="): each for each in positional + keywords if not each.startswith("_")}
    assert {name: bound.get(name) for name in named} == named


def broken(owner, lines):
    """The lines that do not hold of a module or an object, each with the reason."""
    for line in lines:
        names, is_call, arguments = line.removesuffix(")").partition("(")
        try:
            found = attrgetter(*names.split())(owner)
            if is_call:
                check_call(found, arguments)
        except (AssertionError, AttributeError, TypeError) as error:
            yield f"{line}: {error}"


@pytest.mark.parametrize("section", [name for name in SECTIONS if name not in (PB_UTILS, "commands", "config keys")])
def test_the_names_and_calls_of_a_module_or_an_object_remain(section, request):
    if section in FIXTURE_OF:
        owner = request.getfixturevalue(FIXTURE_OF[section])[section]
    else:
        owner = importlib.import_module(section)
    assert list(broken(owner, SECTIONS[section])) == []


@pytest.mark.parametrize(
    "line", ["gone", "f(a, b, *, gone=)", "f(b, a)", "f(a, b=)", "f(a, b, c)", "f(a, *, c=)", "f(a, gone)"]
)
def test_a_name_that_has_gone_moved_or_become_required_is_noticed(line):
    owner = SimpleNamespace(f=lambda a, b, *, c=0, **others: None)
    assert list(broken(owner, ["f", "f(a, _, *, c=)"])) == []
    assert len(list(broken(owner, [line]))) == 1


def test_the_errors_keep_their_bases():
    errors = next(line for line in SECTIONS["pbbackend"] if line.startswith("Error ")).split()
    assert [name for name in errors if not issubclass(getattr(pb, name), pb.Error)] == []
    assert issubclass(pb.StubDied, pb.StubError)
    assert issubclass(pb.StubTimeout, pb.StubError)


def test_a_triton_model_finds_its_names(tmp_path):
    from pbbackend.serving import ModelServer

    names = " ".join(SECTIONS[PB_UTILS]).split()
    example = manual.ROOT / "examples/serving/models/add_sub"
    model = tmp_path / "add_sub"
    (model / "1").mkdir(parents=True)
    (model / "config.pbtxt").write_text((example / "config.pbtxt").read_text())
    lookup = f"import operator\noperator.attrgetter(*{names})(pb_utils)\n"
    (model / "1/model.py").write_text((example / "1/model.py").read_text() + lookup)
    with ModelServer(tmp_path):  # Raises ConfigError if the model cannot be imported.
        pass


def test_the_commands_keep_their_flags():
    commands = {name: set(flags) for name, *flags in map(str.split, SECTIONS["commands"])}
    assert {name: flags & manual.flags(name) for name, flags in commands.items()} == commands


def test_the_config_keeps_its_keys():
    assert set(" ".join(SECTIONS["config keys"]).split()) <= set(manual.config_defaults())


def test_the_manual_or_an_example_still_shows_every_name():
    """In any letter case: it gives a strategy's class by its name in a config, and a hook by its event."""
    examples = [path.read_text() for path in manual.ROOT.glob("examples/**/*.py")]
    text = "".join([*map(manual.read, manual.PAGES), *examples]).lower()
    shown = {*re.findall(r"\w+", text), *re.findall(r"\w+", text.replace("(s)", "s"))}
    lines = [line for lines in SECTIONS.values() for line in lines]
    own_lines = [line.partition("(")[0] if line.startswith("TBWriter.add_") else line for line in lines]

    assert set(re.findall(r"\w+", " ".join(own_lines).lower())) - shown - {"_"} == set()
