"""Line formats that no built-in style has, compiled from their descriptions."""

import msgpack
import pytest

from pbbackend.log._line_format import (
    Has,
    by_level,
    json_string,
    line_format,
    literal,
    microseconds,
    only_with,
    utc_time,
    value,
)
from support.ipc_rig import payload, render

TIME_NS = 86_400 * 10**9 + 61_000_042_999


def test_a_new_format_is_only_a_description():
    described = line_format(
        *(utc_time("%d.%m.%Y %H:%M:%S %% "), by_level({0: "low", 25: "high"}), "/", value("level"), " "),
        *(json_string("logger"), " ", value("message", "one_line"), " at ", value("time_ns")),
        only_with(Has.FIELDS, " ", value("fields_json"), only_with(Has.EXCEPTION, " and")),
        only_with(Has.EXCEPTION, " ", json_string("exception")),
    )
    fields, rest = msgpack.packb({"n": 1}), f'"main" a\\nb at {TIME_NS}'
    cases = [({}, "low/20", ""), ({"level": 25}, "high/25", ""), ({"fields": fields}, "low/20", ' {"n":1}')]
    cases += [
        ({"exception": b"e"}, "low/20", ' "e"'),
        ({"fields": fields, "exception": b"e"}, "low/20", ' {"n":1} and "e"'),
    ]
    lines = render(described, [payload(b"a\nb", time_ns=TIME_NS, **values) for values, _, _ in cases])
    assert lines == [f"02.01.1970 00:01:01 % {level} {rest}{end}" for _, level, end in cases]


PARTS = [
    ("<", lambda i: "<"),
    (utc_time("%S"), lambda i: f"0{i // 2}"),
    (microseconds(), lambda i: f"00000{i}"),
    (value("worker"), lambda i: f"w{i // 3}"),
    (value("process_name"), lambda i: f"w{i // 3}" if i % 4 else f"p{i}"),
    (value("fields_pairs"), lambda i: f"n={i // 4}"),
    (value("message", "lines"), lambda i: f"m{i}"),
    (value("exception", "json"), lambda i: f"e{i}"),
]


def test_any_order_of_pieces_follows_each_change_of_second_site_origin_and_fields():
    payloads = [
        payload(
            b"m%d" % i,
            time_ns=i // 2 * 10**9 + i * 1000,
            name=f"w{i // 3}",
            fields=msgpack.packb({"n": i // 4}),
            exception=b"e%d" % i,
            origin=b"" if i % 4 else bytes(52) + b"\2\0\0\0p%d" % i + bytes(4),
        )
        for i in range(8)
    ]
    for chosen in ([first, second, third] for first in PARTS for second in PARTS for third in PARTS):
        expected = ["".join(text(i) for _, text in chosen) for i in range(8)]
        assert render(line_format(*(part for part, _ in chosen)), payloads) == expected


@pytest.mark.parametrize(
    "description",
    [
        line_format(value("colour")),
        line_format(value("message", "base64")),
        line_format(utc_time("%j")),
        line_format(utc_time("%")),
        line_format(literal(b"cut short"))[:-1],
    ],
    ids=["value", "encoding", "directive", "lone percent", "truncated"],
)
def test_a_description_that_cannot_be_compiled_is_refused(description):
    with pytest.raises(ValueError, match="not the description of a line format"):
        render(description, [])
