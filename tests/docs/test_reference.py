"""The manual's tables and figures against the code."""

import csv
import inspect
import json
import math
import re
from functools import reduce
from operator import getitem

import pytest
from safetensors import safe_open

from pbbackend._core import native
from pbbackend.config import Config, _files, _sections, _strategy, _values
from pbbackend.config._schema import keys_of
from pbbackend.data import _csv_numbers, _limits
from pbbackend.ipc import codec
from pbbackend.log import _route, _wire
from pbbackend.log.fields import _MAX_DEPTH
from pbbackend.pool import StubPool, _channel
from pbbackend.report import _curves, _images, _labels, _page, _problems, _timeline
from pbbackend.serving import _config, _metric_table, _settings
from pbbackend.tracking import _checks, _histograms
from support import manual

KEYS = {name: key for name, key in keys_of(Config).items() if not key.section}


def size(count_bytes):
    unit, shift = next(each for each in [("GiB", 30), ("MiB", 20), ("KiB", 10)] if count_bytes % (1 << each[1]) == 0)
    return f"{count_bytes >> shift} {unit}"


def power_of_ten(number):
    return f"{number:g}".replace("+", "")


def defined(header, name):
    """A constant that the C core does not export."""
    return int(re.search(rf"#define {name} (\d+)", (manual.ROOT / "pbbackend/_core/log" / header).read_text())[1])


def missing(page, phrases):
    text = " ".join(manual.read(page).split())
    return [phrase for phrase in phrases if not re.search(rf"(?<![\d,]){re.escape(phrase)}(?!,?\d)", text)]


def metadata(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["pbbackend"])


def documented_keys():
    return [(name.strip("`"), *rest) for name, *rest in manual.rows(manual.section("config", "Keys"))]


def test_the_config_table_has_every_key_with_its_default():
    def spelt_default(name):
        default = reduce(getitem, name.split("."), Config.from_dict({}).to_dict())
        return "unset" if default is None else f"`{json.dumps(default)}`"

    assert [(name, default) for name, default, _ in documented_keys()] == [(name, spelt_default(name)) for name in KEYS]


def test_the_config_table_has_every_choice_and_no_other():
    for name, _, meaning in documented_keys():
        if choices := {*KEYS[name].choices, *KEYS[name].builtins}:
            assert set(re.findall(r'`"(\w+)"`', meaning)) == choices, name


def test_each_strategy_has_its_options_and_their_defaults():
    from pbbackend.federation import strategies

    classes = {name.lower(): value for name, value in vars(strategies).items() if inspect.isclass(value)}
    table = manual.rows(manual.section("config", "Strategy options"))
    shown = {name: manual.spans(options.partition(". ")[0]) for names, options in table for name in manual.spans(names)}
    assert list(shown) == list(_strategy.OPTIONS)
    for name, options in shown.items():
        parameters = inspect.signature(classes[name]).parameters
        spelt = [f"{option} = {json.dumps(parameters[option].default)}" for option in _strategy.OPTIONS[name]]
        assert [shown["fedavg"][0] if option == "weighting" else option for option in options] == spelt


def test_every_file_column_and_key_of_a_run_is_described(tmp_path):
    from support.federation import Runs, table

    quantities = {"data.label": "speed_rpm", "data.ignore": ["id", "site", "condition"], "train.loss": "mse"}
    runs = Runs(tmp_path)
    for result in runs(), runs({"data.source": str(manual.ROOT / "examples/pumps.csv"), **quantities}):
        out = result.out
        names = [path.name for path in out.iterdir()] + [name for name in vars(result) if name != "out"]
        names += [*table(out, "history")[0], *table(out, "clients")[0], *json.loads((out / "summary.json").read_text())]
        names += [*metadata(out / "model.safetensors"), *metadata(out / "labels.safetensors")]
        assert [name for name in names if not re.search(f"`{name}/?`", manual.read("run-folder"))] == []
    assert {"x_scaling", "y_scaling"} <= set(names)


def test_the_shared_memory_layout_is_the_current_one():
    phrases = f"This is layout version {native.LAYOUT_VERSION}.", f"The frames start at {native.RING_HEADER_BYTES},"
    assert missing("ipc", phrases) == []


def test_the_figures_in_the_table_of_limits_are_those_of_the_code():
    table = manual.rows(manual.read("limits"))
    assert {what: figure for what, figure, _ in table if re.search(r"\d", figure)} == {
        "Nesting in a record's fields, past which a value is `...`": f"{_MAX_DEPTH} levels",
        "A worker's or a level's name, past which it is cut": f"{_wire.MAX_NAME_CHARACTERS} characters",
        "All names that have a level of their own": size(defined("hub_layout.h", "PB_LEVELS_BYTES")),
        "A tracked point's tag": f"{_checks._MAX_TAG_CHARACTERS:,} characters",
        "A config file": size(_files._LARGEST_FILE_BYTES),
        "Its nesting, and the parts of a dotted key": f"{_files._DEEPEST} levels",
        "A number in it": power_of_ten(_files._LARGEST_NUMBER),
        "`clients.total`": f"{_sections._MOST_CLIENTS:,}",
        "`data.size`, `data.size_range`, and all clients' shards together": f"{_values.MOST_SAMPLES:,}",
        "`runtime.stubs`, `runtime.threads`": f"{_sections._MOST_WORKERS:,}",
        "An array in memory, from any file": size(_limits.ARRAY_BYTES),
        "Rows of an array, or lines of a CSV": f"{_limits.ROWS:,}",
        "Classes": f"{_limits.CLASSES:,}",
        "A CSV's text, unpacked": f"{size(_limits.CSV_BYTES)}; past {size(_limits.CSV_GZIP_FREE_BYTES)}, "
        f"also {_limits.CSV_GZIP_RATIO} times the gzipped bytes read so far",
        "A CSV's row": f"{_limits.CSV_COLUMNS:,} cells and {_limits.CSV_ROW_CHARACTERS:,} characters",
        "A CSV's cell": f"{csv.field_size_limit():,} characters; a number, {power_of_ten(_csv_numbers._LARGEST)}",
        "An `instance_group`'s `count`": f"{_config._MAX_INSTANCES:,}",
    }
    assert [what for what, _, where in table if not manual.links(where)] == []


LINKED_FIGURES = {
    "logging": [
        f"{math.ceil(native.CONTROL_BYTES / 1024)} KiB a hub",
        f"plus {math.ceil(native.WRITER_OVERHEAD / 1024)} KiB a writer",
        f"Writers at once | {native.MAX_SLOTS:,}",
        f"{defined('drain.h', 'PB_MAX_OUTPUTS')}, of which {defined('hub_layout.h', 'PB_MAX_FILES')} files",
        f"A record | {size(_route.MAX_RECORD_BYTES)}",
    ],
    "tracking": [f"just under {size(_route.MAX_RECORD_BYTES)}", f"none has over {_histograms._MAX_BINS}"],
    "embedding": [
        f"`max_queue` | {inspect.signature(StubPool).parameters['max_queue'].default:,}",
        f"up to {_channel._MAX_DESCRIPTORS} at once",
    ],
    "ipc": [f"nest {codec._MAX_DEPTH} deep"],
    "triton": [
        f"`--max-body-bytes` | {size(_settings.MAX_BODY_BYTES)}",
        f"`--max-queue` | {_settings.MAX_QUEUE}",
        f"`--timeout-s` | {_settings.TIMEOUT_S:g}",
        f"{size(_metric_table._TABLE_BYTES)} in all",
    ],
    "report": [
        f"About {_curves._MAX_POINTS:,} points",
        f"{_page._MAX_TABLE_ROWS} rows in its table",
        f"Timeline | {_timeline._MAX_ROWS} clients",
        f"first {_timeline._MAX_BARS:,} tasks",
        f"Label mix | {_labels._MAX_CLIENTS} of",
        f"{_images._MAX_TAGS} tags, the server and {_images._MAX_SITES} clients for each",
        f"{_images._MAX_STEPS} steps for each of those; {_images._MAX_SIDE} pixels a side",
        f"{_problems._MAX_KINDS} kinds of each, {_problems._MAX_KINDS_A_PLACE} from one line",
        f"{_problems._HEADLINE_CHARACTERS} characters of the first line, and {_problems._BODY_CHARACTERS:,} of",
    ],
}


@pytest.mark.parametrize("page", LINKED_FIGURES)
def test_the_limits_that_stand_on_another_page_are_those_of_the_code(page):
    assert missing(page, LINKED_FIGURES[page]) == []


def test_the_limit_on_files_for_ray_is_that_of_the_code():
    from pbbackend.federation.executors.ray.files import MAX_BYTES

    assert missing("ray", [f"may come to {size(MAX_BYTES)}"]) == []
