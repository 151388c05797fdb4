"""The hub's formatter against Python's `%`, through a real hub."""

import decimal
import enum
import fractions
import itertools
import locale
import math
import random
import shutil
import struct
import subprocess
import types

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import pbbackend as pb
from pbbackend.log import _route

FLAGS = ["".join(flags) for count in range(5) for flags in itertools.combinations("-0+ ", count)] + [" +", "0-", "00"]
INTEGERS = [0, 1, -1, 255, -4096, (1 << 53) + 1, (1 << 63) - 1, -(1 << 63)]
FLOATS = [0.0, -0.0, 0.5, -2.5, 1e-7, 123456.789, 1e22, math.inf, -math.inf, math.nan, -math.nan]
TEXTS = ["", "-text", "naïve 日本語 😀", "%s\0\n"]


def _call(method, format, args):
    method(format, *args)


class Checker:
    """Logs each format from a call site of its own, since a site sends arguments raw only for its first format."""

    def __init__(self):
        self.rendered_by_caller = []
        self._received = []
        self._log = pb.get_logger(__name__)
        self.hub = pb.LogHub([self], export=False, sink_timeout_s=100)

    def emit(self, records):
        self._received += [record.message for record in records]

    def check(self, cases):
        sites, expected = {}, []
        for format, args in cases:
            if format not in sites:
                sites[format] = types.FunctionType(_call.__code__.replace(), {})
            sites[format](self._log.info, format, args)
            expected.append((format, args, format % tuple(args) if args else format))
        assert self.hub.flush(timeout_s=100)
        received, self._received = self._received, []
        assert [(*case, got) for case, got in zip(expected, received, strict=True) if case[2] != got][:3] == []

    def check_natively(self, cases):
        self.check(cases)
        assert self.rendered_by_caller[:3] == []


@pytest.fixture
def checker(monkeypatch):
    checker, render = Checker(), _route.Route._render

    def noting(route, format, args):
        checker.rendered_by_caller.append((format, args))
        return render(route, format, args)

    monkeypatch.setattr(_route.Route, "_render", noting)
    with checker.hub:
        yield checker


def in_sixteens(conversions, values):
    for conversion, at in itertools.product(conversions, range(0, len(values), 16)):
        args = values[at : at + 16]
        yield "|".join([conversion] * len(args)), args


def with_neighbours(values):
    return [each for value in values for each in (math.nextafter(value, 0), value, -math.nextafter(value, math.inf))]


def from_bits(bits):
    return struct.unpack("d", struct.pack("Q", bits))[0]


def powers():
    return with_neighbours([2.0**power for power in range(-1074, 1024)] + [float(f"1e{n}") for n in range(-323, 309)])


def test_every_flag_width_and_precision(checker):
    numbers = [*FLOATS, *INTEGERS[:3], INTEGERS[-3], True]
    kinds = [
        ("dix", [""], [*INTEGERS, True, False]),
        ("feg", ["", ".", ".0", ".1", ".4", ".17", ".19", ".20", ".64"], numbers),
        ("s", ["", ".", ".1", ".7", ".64"], [*TEXTS, None, True, -12345, *FLOATS[1:]][:16]),
        ("r", [""], [None, False, -12345, *FLOATS]),
    ]
    for letters, precisions, values in kinds:
        parts = itertools.product("%", FLAGS, ["", "1", "9", "30", "255"], precisions, letters)
        checker.check_natively(in_sixteens(map("".join, parts), values))


def test_integers_of_every_length(checker):
    edges = [base**power + step for base, most in ((2, 63), (10, 19)) for power in range(most) for step in (-1, 0, 1)]
    checker.check_natively(in_sixteens(["%d", "%x", "%s", "%.1f"], edges + [-edge for edge in edges]))


def test_every_power_of_two_and_of_ten_and_their_neighbours(checker):
    checker.check_natively(in_sixteens(["%r", "%f", "%.0f", "%.19f", "%.64f", "%e", "%g", "%.17g"], powers()))


def test_subnormals(checker):
    chance = random.Random(1)
    bits = [*range(200), *(chance.getrandbits(width) for width in range(1, 53) for _ in range(40))]
    checker.check_natively(in_sixteens(["%r", "%.4f", "%.3e", "%g"], list(map(from_bits, bits))))


def test_ties_and_near_ties_at_every_precision(checker):
    chance = random.Random(2)
    for precision in range(22):
        exact = [(2 * chance.getrandbits(width) + 1) / 2 ** (precision + 1) for width in range(52) for _ in range(2)]
        near = [float(f"{chance.randrange(10**4)}5e-{precision + 1}") for _ in range(50)]
        nines = [float(f"{whole}.{'9' * precision}5") for whole in (0, 9, 99)]
        conversions = [f"%.{precision}{letter}" for letter in "feg"]
        checker.check_natively(in_sixteens([*conversions, "%r"], with_neighbours(exact + near + nines)))


def test_random_bit_patterns(checker):
    chance = random.Random(3)
    anywhere = [from_bits(chance.getrandbits(64)) for _ in range(20_000)]
    everyday = [from_bits(chance.randrange(945, 1080) << 52 | chance.getrandbits(52)) for _ in range(60_000)]
    short = [float(f"{chance.randrange(10 ** chance.randint(1, 16))}e{chance.randint(-30, 9)}") for _ in range(20_000)]
    few_bits = [math.ldexp(chance.getrandbits(53) | 1, -chance.randint(1, 12)) for _ in range(20_000)]
    checker.check_natively(in_sixteens(["%r", "%.4f"], anywhere + everyday + short + few_bits))
    checker.check_natively(in_sixteens([f"%.{precision}f" for precision in range(24)], everyday[:2000]))


def test_what_the_hub_cannot_format_is_rendered_by_the_caller(checker):
    class Loud(str):
        def __str__(self):
            return self.upper()

    colour = enum.Enum("Colour", "RED").RED
    cases = [(f"%{rest}", [65]) for rest in [*"oXcuFEGa", "#x", "ld", ".3d", "256d", ".65f", "#g", ".1r"]]
    cases += [("%s", [each]) for each in (1 << 63, Loud("a"), "\ud800", b"a", (1, 2), colour, np.float64(0.1))]
    cases += [("%d", [each]) for each in (2.7, -(1 << 63) - 1, np.int64(3), decimal.Decimal("1.5"))]
    cases += [("%.2f", [each]) for each in (1 << 70, np.float32(0.1), fractions.Fraction(1, 3))]
    cases += [("%r", ["it's"]), ("%*.*f", [8, 2, 0.5]), ("%d" * 17, range(17)), ("%%" * 30 + "%d", [1])]
    cases += [("x" * 2047 + "%d", [1]), ("é" * 1024 + "%d", [1]), ("\ud800%d", [1])]
    checker.check(cases)
    assert len(checker.rendered_by_caller) == len(cases)


def test_literal_text_and_percent_signs(checker):
    cases = [(format, []) for format in ("", "%", "100%% %d", "é\0")]
    cases += [(format, [1]) for format in ("%%%d%%", "%d%%d", "\0%d\0é", "x" * 2046 + "%d", "%%" * 23 + "%d")]
    checker.check_natively([*cases, ("%.2f", [np.float64(0.125)])])


def test_one_site_with_changing_formats_and_argument_types(checker):
    calls = [("%s %d", ("a", 1)), ("%s %d", (0.5, True)), ("%d %s", (1, "a")), ("%s %d", ()), ("%s", ([],))]
    for format, args in calls * 2:
        pb.get_logger(__name__).info("".join(format), *args)
    checker.hub.flush()
    assert checker._received == [format % args if args else format for format, args in calls * 2]


@st.composite
def conversions(draw):
    letter = draw(st.sampled_from("dixfegsrXoEG"))
    value = st.integers() | st.booleans()
    if letter in "fegEGsr":
        value |= st.floats()
    if letter in "sr":
        value |= st.none() | st.text(st.characters(exclude_categories=()))
    literal = draw(st.text(max_size=4)).replace("%", "%%")
    width = draw(st.just("") | st.integers(1, 260).map(str))
    precision = draw(st.just("") | st.integers(0, 70).map(".{}".format))
    return f"{literal}%{draw(st.sampled_from([*FLAGS, '#']))}{width}{precision}{letter}", draw(value)


def test_any_format_equals_pythons(checker):
    @settings(derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck))
    @given(st.lists(conversions(), min_size=1, max_size=18))
    def check(parts):
        formats, args = zip(*parts, strict=True)
        checker.check([("".join(formats), args), *((format, [arg]) for format, arg in parts)])

    check()


@pytest.fixture
def _comma_locale(tmp_path, monkeypatch):
    source = tmp_path / "source"
    source.write_text('LC_NUMERIC\ndecimal_point ","\nthousands_sep "."\ngrouping 3\nEND LC_NUMERIC\n')
    if shutil.which("localedef"):
        subprocess.run(["localedef", "--force", "-i", source, tmp_path / "comma"], capture_output=True)
    if not (tmp_path / "comma" / "LC_NUMERIC").exists():
        pytest.skip("localedef cannot make a locale here")
    before = locale.setlocale(locale.LC_NUMERIC)
    with monkeypatch.context() as patch:
        patch.setenv("LOCPATH", str(tmp_path))
        locale.setlocale(locale.LC_NUMERIC, "comma")
    yield
    locale.setlocale(locale.LC_NUMERIC, before)


@pytest.mark.usefixtures("_comma_locale")
def test_comma_decimal_locale_changes_nothing(checker):
    assert locale.localeconv()["decimal_point"] == ","
    checker.check_natively(in_sixteens(["%r", "%f", "%.30f", "%e", "%g"], FLOATS + powers()[::7]))
