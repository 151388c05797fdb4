"""Compiled formats against logging.Formatter itself, with seeded random formats and records."""

import logging
import random
import re
import struct
import sys
import time

import pytest

import pbbackend as pb
from pbbackend._core import native
from pbbackend._util.text import to_utf8
from pbbackend.log._control import WANTS_TASK, WANTS_THREAD
from pbbackend.log._conversions import syntax_of
from pbbackend.log._percent_format import compile_format
from pbbackend.log._raw_record import RawRecord
from pbbackend.log.fields import pack_fields
from support.ipc_rig import payload, render

TEXTS = ["", "a", "plain words", "it's", "\"q\" 'q' \\", "é€😀", "two\nlines", "end\n", "\t\x1b[2J\0\x7f\x85\xa0\u2028"]
TEXTS += ["\udc80 \ud83d", "100%", "\U000e0001", "a long text, well over the sixteen bytes that are scanned at once"]
PATHS = ["/src/app.py", "app.tar.gz", "/a.b/c", ".hidden", "/x/..a.py", "/x/", "<stdin>", "/é/ü.py", "..."]
INTS = [0, 1, -1, 7, 255, -4096, 123456789, -(2**63), 2**64 - 1]
FLOATS = [0.0, -0.0, 0.5, -0.5, 2.5, 1e-7, 1234.5678, 1e16, -1e22, 1e300]
THREAD = ["processName", "threadName"]
NAMES = {
    str: [
        "asctime",
        "filename",
        "funcName",
        "levelname",
        "message",
        "module",
        "name",
        "pathname",
        "processName",
        "threadName",
        "text",
    ],
    int: ["levelno", "lineno", "process", "thread", "count"],
    float: ["created", "msecs", "relativeCreated", "share"],
    object: ["taskName", "other"],
}
DIRECTIVES = [f"%{each}" for each in "aAbBcCdDeFgGhHIjklmMnpPrRStTuUVwWxXyYzZ%f"] + ["%-d", "%^b", "%_5H", "%Ey", "%:z"]
ZONES = ["UTC", "Europe/Berlin", "America/St_Johns", "Australia/Lord_Howe", "EST5EDT,M3.2.0,M11.1.0", "<+0545>-5:45"]
CHANGES_S = [1_711_846_800, 1_729_990_800, 1_710_048_600, 1_712_415_600, 1_730_613_600]  # Of those zones' clocks.
STARTED_NS = 1_700_000_000_123_456_789


def percent_placeholder(rng, kind, name):
    flags = "".join(rng.sample("-0+ ", rng.choice([0, 0, 1, 2])))
    conversion = rng.choice({int: "sdiuoxXefgr", float: "sdeEfFgGa"}.get(kind, "sssra"))
    flags += "#" * (conversion in "oxXds" and rng.random() < 0.2)
    width, precision = rng.choice(["", "", "3", "8", "30"]), rng.choice(["", "", "", ".", ".1", ".3", ".19", ".21"])
    return f"%({name}){flags}{width}{precision}{rng.choice(['', '', '', 'l'])}{conversion}"


def brace_placeholder(rng, kind, name):
    as_text = rng.choice(["!s", "!r", "!a"]) if kind is object or rng.random() < 0.2 else ""
    is_text = as_text or kind is str
    conversion = rng.choice(["", "s"] if is_text else ["", *("doxXf" if kind is int else "eEfFgG")])
    spec = rng.choice(["", "", "<", ">", "^", "*^", "é>", "A<", "0<", *([] if is_text else ["=", "_="])])
    spec += "" if is_text else rng.choice(["", "", "+", "-", " "]) + "#" * (conversion in ("x", "o"))
    spec += rng.choice(["", "3", "8", "08", "30"])
    if conversion and conversion in "seEfFgG":
        spec += rng.choice(["", ".0", ".3", ".20"])
    return f"{{{name}{as_text}:{spec}{conversion}}}"


def dollar_placeholder(rng, kind, name):
    return rng.choice([f"${name} ", f"${{{name}}}"])


def any_format(rng, syntax):
    placeholder = {"%": percent_placeholder, "{": brace_placeholder, "$": dollar_placeholder}[syntax]
    text = ""
    for _ in range(rng.randint(1, 6)):
        kind = rng.choice([str, str, str, int, float, object])
        text += placeholder(rng, kind, rng.choice(NAMES[kind]))
        text += rng.choice(["", "", " ", "\n", " é\x1b[0m", "\udcff", syntax * 2])
    return text


def any_record(rng, time_ns):
    """A LogRecord as this Python would make it at that time, and the same as the hub gets it."""
    text = lambda: rng.choice(TEXTS)  # noqa: E731
    level, path, line = rng.choice([5, 20, 45]), rng.choice(PATHS), rng.randrange(2000)
    record = logging.LogRecord(text(), level, path, line, text(), (), None, text())
    record.created, record.msecs = time_ns / 1e9, float(time_ns // 10**6 % 1000)
    record.relativeCreated = (time_ns - STARTED_NS) / 1e6
    if sys.version_info < (3, 13):
        record.relativeCreated = (record.created - STARTED_NS / 1e9) * 1000
    record.thread, record.threadName, record.processName = rng.getrandbits(64), text(), text()
    record.taskName, record.exc_text = text() or None, rng.choice(["", "", text()])
    other = rng.choice([None, True, False, float("nan"), -float("inf"), [], [text(), 1, {text(): [None, 0.5]}]])
    fields = {"text": text(), "count": rng.choice(INTS), "share": rng.choice(FLOATS), "other": other}
    vars(record).update(fields)
    names = map(to_utf8, [record.threadName, record.processName, record.taskName or ""])
    origin = struct.pack("<Qq32x", record.thread, STARTED_NS) + b"".join(struct.pack("<I", len(n)) + n for n in names)
    raw = RawRecord(level, record.name, path, line, record.funcName, record.process, "w", time_ns, origin=origin)
    raw = raw._replace(message=to_utf8(record.msg), fields=pack_fields(fields), exception=to_utf8(record.exc_text))
    return record, native.encode_record(raw, "")


@pytest.mark.parametrize("zone", ZONES)
def test_random_formats_give_the_formatters_bytes(zone, set_time_zone):
    set_time_zone(zone)
    rng = random.Random(zone)
    seconds = [start + step for start in CHANGES_S for step in (-1, -1, 0)] + [86_400, 4_000_000_000]
    records = [any_record(rng, each * 10**9 + rng.randrange(10**6 - 1) * 1000 + 500) for each in seconds]
    for _ in range(120):
        syntax, utc = rng.choice("%%%{{$"), rng.random() < 0.2
        format = any_format(rng, syntax)
        directives = rng.sample([*DIRECTIVES, " é", "%%s", *["%s"] * 4 * (not utc)], 4)
        datefmt = rng.choice([None, "", "".join(directives), " ".join(directives)])
        formatter = logging.Formatter(format, datefmt, syntax, validate=False)
        formatter.converter = time.gmtime if utc else time.localtime
        expected = [(formatter.format(each) + "\n").encode(errors="backslashreplace").decode() for each, _ in records]
        compiled = compile_format(format, datefmt, utc=utc, syntax=syntax_of(format), escapes="surrogates")
        assert render(compiled.description, [raw for _, raw in records]) == expected, (format, datefmt, utc)


def line(format, message="hi", *, escapes="surrogates", **fields):
    described = compile_format(format, syntax=syntax_of(format), escapes=escapes).description
    return render(described, [payload(to_utf8(message), time_ns=5_000_000, fields=pack_fields(fields))])[0]


@pytest.mark.parametrize("format", ["%(msecs)03d", "%(msecs)03.0f", "%(msecs).3d", "{msecs:03.0f}"])
def test_milliseconds_in_three_digits(format):
    assert line(format) == "005\n"


def test_a_field_that_is_missing_or_of_the_wrong_type_costs_no_record():
    format = "%(id)-3s|%(n)04d|%(x).2f|%(worker)s|%(message)s"
    assert line(format) == "-  |   -|-|main|hi\n"
    assert line(format, id=7, n="ab", x=None, worker="mine") == "7  |  ab|None|mine|hi\n"
    assert line("%(n)d %(x)x %(yes)d", n=float("inf"), x=1.5, yes=True) == "inf 1.5 1\n"


def test_a_record_with_no_origin_is_named_after_its_worker():
    assert line("%(thread)d %(threadName)s %(processName)s %(taskName)s %(relativeCreated)d") == "0 main main None 0\n"


def test_on_a_terminal_only_the_format_may_have_controls():
    shown = line("\x1b[1m%(message)s %(id)4s", "a\x1b[2J\r\x9b\n\tb", escapes="controls", id="\a")
    assert shown == "\x1b[1ma\\x1b[2J\\r\\x9b\n\tb    \\x07\n"


def test_the_result_says_what_it_needs():
    assert compile_format("%(asctime)s %(process)d")[1:] == (0, set())
    assert compile_format("%(thread)d %(threadName)s %(id)s %(worker)s")[1:] == (WANTS_THREAD, {"id", "worker"})
    assert compile_format("{taskName} {processName}", syntax="{").wants == WANTS_THREAD | WANTS_TASK
    assert [compile_format(each, syntax="$").uses_fields for each in ("$name", "$id")] == [False, True]


@pytest.mark.parametrize(
    ("format", "datefmt", "cause"),
    [
        ("", None, "no placeholder"),
        ("json", None, "no placeholder"),
        ("%(message)", None, "'%(message)' at position 0 is no placeholder"),
        ("%(name) %(message)s", None, "at position 0 is no placeholder"),
        ("%(message)s 100%", None, "a percent sign is %%"),
        ("%s", None, "is no placeholder"),
        ("%(name)*s", None, "is no placeholder"),
        ("%(name)d", None, "%(name)d does not fit text"),
        ("%(msecs)x", None, "does not fit a float"),
        ("%(created)#f", None, "the flag #"),
        ("%(name)99999s", None, "more than 10,000 characters"),
        ("%(msg)s", None, "use message"),
        ("%(exc_info)s", None, "follow the line"),
        ("{message", None, "expected '}'"),
        ("{name} {}", None, "needs a plain name"),
        ("{name.x}", None, "needs a plain name"),
        ("{lineno:,}", None, "may only have"),
        ("{time:YYYY-MM-DD}", None, "may only have"),
        ("{created:.3}", None, "needs a type"),
        ("{lineno:s}", None, "does not fit an integer"),
        ("$message 5$", None, "a dollar sign is $$"),
        ("%(asctime)s", "%H\0", "strftime does not take"),
        ("%(asctime)s", "%12s", "%s takes no flags"),
        ("%(asctime)s", "%999Y", "wider than"),
    ],
)
def test_what_cannot_be_written_exactly_is_refused_with_its_cause(format, datefmt, cause):
    with pytest.raises(pb.errors.BadValue, match=rf"^{'datefmt' if datefmt else 'format'}=.*{re.escape(cause)}"):
        compile_format(format, datefmt, syntax=syntax_of(format))
