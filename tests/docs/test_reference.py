"""The manual's keys, defaults, file formats and limits are those of the product."""

import csv
import importlib
import inspect
import json
import math
import re

import pytest
from safetensors import safe_open

import pbbackend as pb
from pbbackend._core import native
from pbbackend.config import Config
from support import manual

PACKAGE = manual.ROOT / "pbbackend"


def size(count_bytes):
    unit, shift = next(each for each in [("GiB", 30), ("MiB", 20), ("KiB", 10)] if count_bytes % (1 << each[1]) == 0)
    return f"{count_bytes >> shift} {unit}"


def power_of_ten(number):
    return f"{number:g}".replace("+", "")


def constant(package, name, files="*.py"):
    """The value of a constant, with or without its underscore, in whichever of the package's files defines it."""
    definition = re.compile(rf"^(_?{name})\b.* = ", re.MULTILINE)
    sources = {path: path.read_text("utf-8") for path in (PACKAGE / package).rglob(files)}
    found = {path: match[1] for path, source in sources.items() if (match := definition.search(source))}
    assert len(found) == 1, f"one file of {package} must define {name}, but these do: {list(found)}"
    [(path, spelling)] = found.items()
    module = ".".join(path.relative_to(manual.ROOT).with_suffix("").parts)
    return getattr(importlib.import_module(module), spelling)


def defined(name):
    """A constant that the C core does not export."""
    headers = "".join(path.read_text("utf-8") for path in (PACKAGE / "_core").rglob("*.h"))
    return int(re.search(rf"#define {name} (\d+)", headers)[1])


def default(function, parameter):
    return inspect.signature(function).parameters[parameter].default


def refusal(*overrides):
    """Why a config with these overrides is refused, or "" if it is not."""
    try:
        Config.from_dict({}, overrides)
    except pb.ConfigError as error:
        return str(error)
    return ""


def largest(key):
    return re.search(r"must be at most ([\d,]+)", refusal(f"{key}={10**12}"))[1]


def missing(page, phrases):
    text = " ".join(manual.read(page).split())
    return [phrase for phrase in phrases if not re.search(rf"(?<![\d,]){re.escape(phrase)}(?!,?\d)", text)]


def metadata(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["pbbackend"])


def documented_keys():
    """Each key's name, its default as JSON or "" for none, and the meaning in its row."""
    for keys, meaning in manual.rows(manual.section("config", "Keys")):
        for span in manual.spans(keys):
            name, _, shown = span.partition("=")
            yield name, shown, meaning


def test_the_config_table_has_every_key_with_its_default():
    defaults = [(name, "" if value is None else json.dumps(value)) for name, value in manual.config_defaults().items()]
    assert sorted((name, shown) for name, shown, _ in documented_keys()) == sorted(defaults)


def test_the_config_table_has_every_choice_and_no_other():
    shown = {name: set(re.findall(r'`"(\w+)"`', meaning)) for name, _, meaning in documented_keys()}
    offered = {name: set(re.findall(r'"(\w+)"', refusal(f"{name}=?").partition("must be")[2])) for name in shown}
    offered["data.source"] = {"digits"}  # Any other text is taken for a path, so its refusal lists no choices.
    assert shown == offered


def test_each_strategy_has_its_options_and_their_defaults():
    from pbbackend.federation import strategies

    classes = {name.lower(): value for name, value in vars(strategies).items() if inspect.isclass(value)}
    table = manual.rows(manual.section("strategies", "Built in"))
    shown = {manual.spans(name)[0]: manual.spans(options) for name, options, _ in table}
    assert set(shown) == set(re.findall(r'"(\w+)"', refusal("strategy.name=?")))
    samples = {
        key: "0.5" for key, value in manual.config_defaults().items() if key.startswith("strategy.") and value is None
    }
    samples |= {"strategy.weighting": "uniform", "strategy.staleness": "hinge", "strategy.buffer": "2"}
    samples |= {"strategy.trim": "0.1", "strategy.byzantine": "2", "strategy.keep": "2"}
    for name, options in shown.items():
        taken = [key for key, value in samples.items() if not refusal(f"strategy.name={name}", f"{key}={value}")]
        names = [key.removeprefix("strategy.") for key in taken]
        spelt = {f"{option}={json.dumps(default(classes[name.replace('_', '')], option))}" for option in names}
        assert {shown["fedavg"][0] if option == "weighting" else option for option in options} == spelt, name


def test_every_file_column_and_key_of_a_run_is_described(tmp_path):
    from pbbackend.federation import Federation

    quick = ["runtime.executor=inline", "train.rounds=1"]
    quantities = ["data.label=speed_rpm", 'data.ignore=["id", "condition"]', "train.loss=mse"]
    names = set()
    for folder, overrides in ("classes", quick), ("quantities", quick + quantities):
        out = Federation(Config.load(manual.ROOT / "examples/pumps.toml", overrides), out=tmp_path / folder).run().out
        names |= {path.name for path in out.iterdir()} | json.loads((out / "summary.json").read_text()).keys()
        for table in "history.csv", "clients.csv":
            names.update(next(csv.reader((out / table).read_text().splitlines())))
        names |= metadata(out / "model.safetensors").keys() | metadata(out / "labels.safetensors").keys()
    assert [name for name in names if not re.search(f"`{name}/?`", manual.read("run-folder"))] == []
    assert {"x_scaling", "y_scaling", "class_names", "client_names", "starts"} <= names


def logging_limits():
    yield f"`ring_bytes` | {size(default(pb.LogHub, 'ring_bytes'))}"
    yield f"`sink_timeout_s` | {default(pb.LogHub, 'sink_timeout_s'):g}"
    yield f"{math.ceil(native.CONTROL_BYTES / 1024)} KiB a hub"
    yield f"plus {math.ceil(native.WRITER_OVERHEAD / 1024)} KiB a writer"
    yield f"{native.MAX_SLOTS:,} writers at once"
    yield f"{defined('PB_MAX_OUTPUTS')} sinks, of which {defined('PB_MAX_FILES')} may be files"
    yield f"A record may take {size(constant('log', 'MAX_RECORD_BYTES'))}"
    yield f"Fields nest {constant('log', 'MAX_DEPTH')} levels"
    yield f"name is cut at {defined('PB_MAX_NAME_CHARACTERS')} characters"
    yield f"their own level may take {size(defined('PB_LEVELS_BYTES'))}"


def tracking_limits():
    yield f"A tag may have {constant('tracking', 'MAX_TAG_CHARACTERS'):,} characters"
    yield f"just under {size(constant('log', 'MAX_RECORD_BYTES'))}"
    yield f"by default and at most {constant('tracking', 'MAX_BINS')}"


def embedding_limits():
    yield f"`max_queue` | {default(pb.StubPool, 'max_queue'):,}"
    yield f"`max_restarts` | {default(pb.StubPool, 'max_restarts')}"
    yield f"up to {constant('pool', 'MAX_ARENAS')} at once"


def streams_limits():
    window = constant("pool", "WINDOW")
    yield f"at most {window} parts ahead of its reader, or {window // constant('pool', 'LARGE_WEIGHT')} that are over"
    yield f"running {constant('pool', 'GRACE_S'):g} s after its deadline"
    yield f"`PoolFull` after {constant('pool', 'PATIENCE_S'):g} s"
    yield f"stopped for {constant('pool', 'UNREAD_STREAM_S'):g} s"
    yield f"is {2 * constant('pool', 'TELLS_PER_SYNC')} behind, for {constant('pool', 'SYNC_WAIT_S'):g} s at most"


def ipc_limits():
    yield f"This is layout version {native.LAYOUT_VERSION},"
    yield f"nest {constant('ipc', 'MAX_DEPTH')} deep"


def config_limits():
    yield f"It may take {size(constant('config', 'LARGEST_FILE_BYTES'))}"
    yield f"nest {constant('config', 'DEEPEST')} levels"
    yield f"numbers up to {power_of_ten(constant('config', 'LARGEST_NUMBER'))}"
    yield f"clients there are, up to {largest('clients.total')}"
    yield f"both up to {largest('runtime.stubs')}"
    yield f"both up to {largest('runtime.threads')}"


def data_limits():
    yield f"An array may take {size(constant('data', 'ARRAY_BYTES'))}"
    yield f"{constant('data', 'ROWS'):,} rows or lines and {constant('data', 'CLASSES'):,} classes"
    yield f"all shards, may be {largest('data.size')}"
    yield f"unpack to {size(constant('data', 'CSV_BYTES'))}"
    yield f"past {size(constant('data', 'CSV_GZIP_FREE_BYTES'))}, to {constant('data', 'CSV_GZIP_RATIO')} times"
    yield f"{constant('data', 'CSV_COLUMNS'):,} cells and {constant('data', 'CSV_ROW_CHARACTERS'):,} characters"
    yield f"a cell {csv.field_size_limit():,} characters"
    yield f"Numbers go up to {power_of_ten(constant('data', 'LARGEST'))}"


def serving_limits():
    flags = {parameter.opts[0]: parameter.default for parameter in manual.parsers()["serve"].params}
    yield f"`--host`, `--port` | {flags['--host']}, {flags['--port']}"
    yield f"`--max-body-bytes` | {size(flags['--max-body-bytes'])}"
    yield f"`--max-queue` | {flags['--max-queue']}"
    yield f"`--timeout-s` | {flags['--timeout-s']:g}"
    yield f"`--max-connections` | {flags['--max-connections']:,}"
    yield f"over {size(constant('serving', 'SMALL_BODY_BYTES'))}"
    yield f"{constant('serving', 'MAX_FIELDS'):,} keys"
    yield f"{constant('serving', 'MAX_WIRE_FIELDS'):,} fields"
    yield f"{size(constant('serving', 'TABLE_BYTES'))} of shared memory"


def triton_limits():
    yield f"`count` up to {constant('serving', 'MAX_INSTANCES'):,}"


def report_limits():
    yield f"about {constant('report', 'MAX_POINTS'):,} points"
    yield f"{constant('report', 'MAX_TABLE_ROWS')} rows of its table"
    yield f"timeline of {constant('report', 'MAX_ROWS')} clients"
    yield f"first {constant('report', 'MAX_BARS'):,} tasks"
    yield f"{constant('report', 'MAX_SCALARS')} scalars of yours, the spread of {constant('report', 'MAX_SPREADS')}"
    yield f"last scores of {constant('report', 'MAX_DOTS')} clients"
    yield f"of a sweep {constant('report', 'PENS')} settings"
    yield f"label mix of {constant('report', 'MAX_CLIENTS', '*label*.py')} clients"
    yield f"{constant('report', 'MAX_TAGS')} tags, from the server and {constant('report', 'MAX_SITES')} clients"
    yield f"at {constant('report', 'MAX_STEPS')} steps, in {constant('report', 'MAX_SIDE')} pixels a side"
    yield f"{constant('report', 'MAX_KINDS')} kinds of warning"
    yield f"{constant('report', 'MAX_KINDS_PER_LINE')} from one line"
    yield f"{constant('report', 'HEADLINE_CHARACTERS')} characters of the first line"
    yield f"{constant('report', 'BODY_CHARACTERS'):,} of the rest"


def ray_limits():
    yield f"may come to {size(constant('federation/executors/ray', 'MAX_BYTES'))}"


LIMITS = {
    "logging": logging_limits,
    "tracking": tracking_limits,
    "embedding": embedding_limits,
    "streams": streams_limits,
    "ipc": ipc_limits,
    "config": config_limits,
    "data": data_limits,
    "serving": serving_limits,
    "triton": triton_limits,
    "report": report_limits,
    "sweeps": lambda: [f"may have {constant('federation/sweep', 'MOST_RUNS'):,} runs"],
    "ray": ray_limits,
}


@pytest.mark.parametrize("page", LIMITS)
def test_the_limits_on_a_page_are_those_of_the_code(page):
    assert missing(page, LIMITS[page]()) == []
