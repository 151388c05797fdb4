"""Dates, escapes and fields in the hub's lines, against the standard library."""

import json
import math
import random
import re
from datetime import UTC, datetime, timedelta

import msgpack
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import pbbackend as pb
from pbbackend.log._line_format import StyleOptions
from pbbackend.log._styles import STYLES
from support.ipc_rig import payload, render

TEXT, JSON, TRITON, TRITON_ISO8601 = (
    STYLES[name](StyleOptions()) for name in ("text", "json", "triton", "triton-iso8601")
)
SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
TEXT_HEAD = "1970-01-01T00:00:00.000000Z INFO main main:12 "
UNSAFE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")

values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(1 << 63), (1 << 64) - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=6,
)


def encode(text):
    return text.encode("utf-8", "surrogatepass")


def as_text(text):
    lines = [UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), line) for line in text.split("\n")]
    return "\n    ".join(lines)


def strict_json(line):
    assert line.count("\n") == 1
    assert not UNSAFE.search(line.removesuffix("\n"))
    return json.loads(line, parse_constant=pytest.fail)


def check_escapes(texts):
    payloads = [payload(encode(text)) for text in texts]
    assert render(TEXT, payloads) == [f"{TEXT_HEAD}{as_text(text)}\n" for text in texts]
    assert [strict_json(line)["message"] for line in render(JSON, payloads)] == texts
    for style in TRITON, TRITON_ISO8601:
        assert [strict_json(line.partition("] ")[2]) for line in render(style, payloads)] == texts


@pytest.mark.parametrize(
    ("style", "pattern"),
    [
        (TEXT, "%Y-%m-%dT%H:%M:%S.%fZ "),
        (JSON, '{"time":"%Y-%m-%dT%H:%M:%S.%fZ",'),
        (TRITON, "I%m%d %H:%M:%S.%f 7 "),
        (TRITON_ISO8601, "%Y-%m-%dT%H:%M:%SZ I 7 "),
    ],
    ids=["text", "json", "triton", "triton-iso8601"],
)
def test_dates_equal_datetimes_up_to_the_largest_time(style, pattern):
    chance = random.Random(1)
    months = [datetime(year, month, 1, tzinfo=UTC) for year in range(1971, 2262) for month in range(1, 13)]
    times_ns = [int(month.timestamp()) * 10**9 + step for month in months for step in (-1, 0, 999_999_999)]
    times_ns += [0, (1 << 63) - 1, *(chance.getrandbits(63) for _ in range(3000))]
    for time_ns, line in zip(times_ns, render(style, [payload(time_ns=each) for each in times_ns]), strict=True):
        assert line.startswith((EPOCH + timedelta(microseconds=time_ns // 1000)).strftime(pattern))


def test_time_before_1970_is_shown_as_its_start():
    assert render(TEXT, [payload(time_ns=-(1 << 63))]) == [f"{TEXT_HEAD}\n"]


def test_every_character_is_kept_or_escaped():
    # Pages of 256, so that no two lone surrogates meet and read back as a pair.
    check_escapes(["".join(map(chr, range(first, first + 256))) for first in range(0, 0x110000, 256)])


def test_special_character_is_found_at_every_place_in_plain_text():
    places = [(before, after) for before in range(35) for after in (0, 1, 7, 15, 16, 17, 33)]
    check_escapes(["a" * before + each + "b" * after for each in '\0\n"\\\x1f\x7fé ~' for before, after in places])


@settings(SEEDED, max_examples=200)
@given(st.binary() | st.lists(st.sampled_from(b"a\x80\x8f\x90\x9f\xa0\xbf\xc0\xc2\xe0\xef\xf0\xf4\xf5")).map(bytes))
def test_bytes_that_are_not_utf8_become_replacement_characters(data):
    data = data.replace(b"\xed", b"")  # The lead byte of surrogates, which are kept.
    expected = re.sub("[\udc80-\udcff]", "\ufffd", data.decode("utf-8", "surrogateescape"))
    assert render(TEXT, [payload(data)]) == [f"{TEXT_HEAD}{as_text(expected)}\n"]


def test_no_part_of_a_record_can_start_a_line_of_its_own():
    forged = f'x"\n{TEXT_HEAD}\x1b[2J\r\u2028'
    fields = msgpack.packb({forged: forged, "in": [{forged: forged}]})
    record = payload(encode(forged), name=forged, fields=fields, exception=encode(forged))
    (text,) = render(TEXT, [record])
    assert all(line.startswith("    ") for line in text.splitlines()[1:])
    assert not UNSAFE.search(text.replace("\n", ""))
    parsed = strict_json(*render(JSON, [record]))
    assert {parsed[key] for key in ("logger", "function", "worker", "message", "exception")} == {forged}
    assert len(render(TRITON, [record])[0].splitlines()) == 1


def test_fields_read_back_from_a_hubs_json_with_their_types(tmp_path):
    edges = [sign * (1 << bits) + step for sign in (1, -1) for bits in (5, 7, 8, 15, 16, 31, 32) for step in (-1, 0)]
    sent = [{"edges": [*edges, -(1 << 63), (1 << 64) - 1, -0.0, 1e16, 5e-324]}]
    for size in 15, 16, 31, 32, 255, 256, 65535, 65536:
        sent.append({"text": "x" * size, "list": [0] * size, "map": dict.fromkeys(map(str, range(size)))})

    @settings(SEEDED, max_examples=150)
    @given(st.dictionaries(st.text(), values, min_size=1, max_size=4))
    def gather(fields):
        sent.extend([fields, fields])

    gather()
    with pb.LogHub([pb.JsonSink(tmp_path / "log")], export=False):
        for fields in sent:
            pb.get_logger(__name__).info("", extra=fields)
    with (tmp_path / "log").open(encoding="utf-8") as file:
        for fields, line in zip(sent, file, strict=True):
            assert json.dumps(strict_json(line)["fields"]) == json.dumps(fields)


@pytest.mark.parametrize(
    ("fields", "pairs", "in_json"),
    [
        ({"a": 1, "b": "word", "c": None}, "a=1 b=word c=null", None),
        ({"a b": "", "c": "x=y", "d": "]", "e": 'q"'}, r'"a b"="" c="x=y" d="]" e="q\""', None),
        ({"a": [1.5, {"b": True}]}, 'a=[1.5,{"b":true}]', None),
        ({"a": math.nan, "b": [-math.inf]}, 'a=nan b=["-Infinity"]', {"a": "NaN", "b": ["-Infinity"]}),
        ({1: 2}, "unreadable=true", {"unreadable": True}),
        ({"a": b"bytes"}, "unreadable=true", {"unreadable": True}),
        ({"a": json.loads("[" * 100 + "]" * 100)}, "unreadable=true", {"unreadable": True}),
    ],
)
def test_fields_as_pairs_and_as_json(fields, pairs, in_json):
    record = payload(b"hi", fields=msgpack.packb(fields))
    assert render(TEXT, [record]) == [f"{TEXT_HEAD}[{pairs}] hi\n"]
    assert strict_json(*render(JSON, [record]))["fields"] == (in_json or fields)
