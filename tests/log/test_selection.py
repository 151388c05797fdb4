"""The C core's reading of JSON lines, against Python's `json` and a plain rendering, on whole and on damaged lines."""

import codecs
import json
import random
import re
from datetime import UTC, datetime

import pytest

from pbbackend._util.text import indented, one_line
from pbbackend.errors import BadValue
from pbbackend.log.lines import Line
from pbbackend.log.selection import LineFilter, Selection, parse_since

STRINGS = ["", "a", "a b", "k=v", "[", "é", "😀", "\x7f", "\x85", "\u2028", "\ufffd", "/x/y.py", "plain text " * 3]
STRINGS += [
    r"\n",
    r"\t",
    r"\r",
    r"\b",
    r"\f",
    r"\/",
    r"\\",
    r"\"",
    r"\u0000",
    r"\u001B",
    r"\u0061",
    r"\u00e9",
    r"\ud83d\ude00",
    r"\ud800",
    r"\udc00",
    r"\uD800\u0041",
]
NUMBERS = "0 -0 7 -12 0.0 -0.0 1.50 1e3 1E+2 1e-7 0.1e17 5e-324 1e999 -1e999 1e-999 1e00000000001 0.30000000000000004"
SCALARS = [*NUMBERS.split(), "9" * 30, "9" * 4301, "true", "false", "null", "NaN", "Infinity", "-Infinity"]
BYTES = [bytes([each]) for each in b'{}[]",:\\ \t\r\x0b\x0c\0-+.e0u\x80\xc0\xff'] + [
    b"\xed\xa0\x80",
    codecs.BOM_UTF8,
    b"",
]


def random_lines(seed, count):
    chance = random.Random(seed)

    def string():
        return '"' + "".join(chance.choices(STRINGS, k=chance.randint(0, 3))) + '"'

    def joined(members, brackets):
        space = chance.choice(["", "", " ", "\t "])
        return brackets[0] + space + f"{space},{space}".join(members) + space + brackets[1]

    def members(depth):
        return joined([f"{string()}: {value(depth)}" for _ in range(chance.randint(0, 3))], "{}")

    def value(depth=0):
        match chance.randrange(4 if depth > 2 else 6):
            case 0 | 1:
                return string()
            case 2:
                return chance.choice(SCALARS)
            case 3:
                return repr(chance.uniform(-1, 1) * 10 ** chance.randint(-25, 25))
            case 4:
                return joined([value(depth + 1) for _ in range(chance.randint(0, 3))], "[]")
        return members(depth + 1)

    for _ in range(count):
        keys = ["time", "logger", "file", "function", "worker", "message", "exception", "other"]
        pairs = [(key, string()) for key in keys] + [("level", chance.choice(['"INFO"', '"error"', string()]))]
        pairs += [("line", "12"), ("fields", members(0))]
        if chance.random() < 0.3:
            pairs.append((chance.choice(pairs)[0], value()))
        chance.shuffle(pairs)
        raw = joined([f'"{key}":{each}' for key, each in pairs[chance.random() < 0.2 :]], "{}").encode()
        if chance.random() < 0.4:
            at = chance.choice([0, len(raw), *chance.choices(range(len(raw)), k=8)])
            raw = raw[:at] + chance.choice(BYTES) + raw[at + chance.randint(0, 1) :]
        yield raw


def as_json(value):
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    text = re.sub(r"\\(.)", lambda found: {"b": "\\u0008", "f": "\\u000c"}.get(found[1], found[0]), text)
    return re.sub("[\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda found: f"\\u{ord(found[0]):04x}", text)


def column(text):
    return one_line(text).replace("\t", "\\t")


def word(value):
    return column(value) if isinstance(value, str) and re.fullmatch(r'[^\x00- "=\[\]]+', value) else as_json(value)


def pairs_of(line):
    return " ".join(f"{word(key)}={word(value)}" for key, value in line.fields.items())


def text_of(line):
    head = " ".join(map(column, [line.time, line.level_name, line.worker, line.place]))
    return f"{head} {f'[{pairs_of(line)}] ' if line.fields else ''}{indented(line.body)}\n"


def texts_in(value):
    members = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else []
    return [value] if isinstance(value, str) else [text for member in members for text in texts_in(member)]


def holds(line, text):
    parts = line.level_name, line.logger, line.worker, line.path, line.place, line.function, line.body, pairs_of(line)
    return any(text in part for part in (*parts, *texts_in(line.fields)))


@pytest.fixture(scope="module")
def sample():
    """A block, and each of its records with its own bytes."""
    wide = {"time": "", "level": "", "worker": "", "file": "", "line": 1, "message": ""}
    lines = [*random_lines(1, 3000), json.dumps(wide | {"fields": dict.fromkeys(range(1000))}).encode()]
    stripped = [line.removeprefix(codecs.BOM_UTF8).strip() for line in lines]
    records = [(raw, line) for raw in stripped if (line := Line.parse(raw))]
    assert 1000 < len(records) < 2500
    return b"\n".join(lines), records


def test_every_line_is_judged_and_shown_as_python_would(sample):
    block, records = sample
    lines = LineFilter(Selection())
    expected = "".join(text_of(line) for _, line in records)
    assert lines.show(block, as_json=False).decode().split("\n") == expected.split("\n")
    assert (lines.records, lines.damaged) == (len(records), block.count(b"\n") + 1 - len(records))


@pytest.mark.parametrize(
    ("selection", "passes"),
    [
        (Selection(), lambda line: True),
        (Selection(level=30), lambda line: line.level is None or line.level >= 30),
        (Selection(workers=["a", "😀"]), lambda line: line.worker in ("a", "😀")),
        (Selection(fields=[("", ["", "a b"])]), lambda line: line.fields.get("") in ("", "a b")),
        (Selection(fields=[("", ["True", "1.5"])]), lambda line: str(line.fields.get("")) in ("True", "1.5")),
        *(
            (Selection(text=text), lambda line, text=text: holds(line, text))
            for text in ['\\"', "\ud800", ":12", "a\na", "=1", "\n\t"]
        ),
    ],
)
def test_filters_pass_what_python_would(sample, selection, passes):
    block, records = sample
    expected = [raw for raw, line in records if passes(line)]
    assert expected
    assert LineFilter(selection).select(block) == expected


@pytest.mark.parametrize(
    ("since", "expected"),
    [
        ("2026-01-02T03:00:00.000001Z", "b c e"),
        ("2026-01-02 04:00+01:00", "a b c e"),
        ("2026-01-02t03:00:01z", "c e"),
        ("2026-01-02T04:00", "d e"),  # As the lines show it.
        ("2026-01-02", "a b d e"),
        ("20260103", "e"),
    ],
)
def test_since_compares_times_in_any_zone(since, expected):
    times = {
        "a": "2026-01-02T03:00:00.000000Z",
        "b": "2026-01-02T03:00:00.000001Z",
        "c": "2026-01-01T23:00:00.000000-05:00",
        "d": "2026-01-02T04:00:00+02:00",
        "e": "unreadable",
    }
    record = {"level": "INFO", "worker": "main", "file": "a.py", "line": 1}
    block = "\n".join(json.dumps(record | {"time": time, "message": name}) for name, time in times.items())
    found = LineFilter(Selection(since=parse_since(since))).select(block.encode())
    assert [json.loads(each)["message"] for each in found] == expected.split()


def test_since_takes_ages_and_refuses_the_rest():
    for text, age_s in {
        "10m": 600,
        "1h30m": 5400,
        "2 days ago": 172_800,
        "-45s": 45,
        "1.5H": 5400,
        "1w": 604_800,
    }.items():
        before, since, after = datetime.now(UTC), parse_since(text), datetime.now(UTC)
        assert (before - since).total_seconds() <= age_s <= (after - since).total_seconds()
    for text in "", "10", "soon", "01/02/2026", "10ms", "999999999999 weeks", "2026-13-01":
        with pytest.raises(BadValue, match="is not a time"):
            parse_since(text)
