import functools

import pytest

from common import BenchmarkError
from logbench import messages
from logbench.check import Output
from logbench.messages import ARGS, MESSAGES
from logbench.ours import Json, Text

PIDS = [99, 100]  # Of different widths, as a JSON line shows them.
RECORDS = 12_000  # More than the checker reads at once.


@functools.cache
def usual_lines():
    return lines_of(Text, ARGS, RECORDS)


def lines_of(contender, message, records):
    return [
        contender.expected_line(messages.worker_name(number), pid, *message.content(values))
        for values in message.values(0, records)
        for number, pid in enumerate(PIDS)
    ]


@pytest.fixture
def output(tmp_path):
    def output(lines, contender=Text, message=ARGS, records=RECORDS):
        path = tmp_path / "trial.log"
        path.write_text("".join(lines))
        return Output([path], contender, message, PIDS, records)

    return output


@pytest.fixture
def verify(output):
    return lambda *arguments: output(*arguments).check()


@pytest.mark.parametrize("contender", [Text, Json])
@pytest.mark.parametrize("message", MESSAGES.values(), ids=MESSAGES)
def test_right_output_passes(verify, contender, message):
    verify(lines_of(contender, message, 1500), contender, message, 1500)


def test_writers_may_interleave_in_any_way(verify):
    lines = usual_lines()
    verify(lines[1::2] + lines[::2])


DAMAGE = {
    "lost": lambda lines, at: lines[:at] + lines[at + 1 :],
    "repeated": lambda lines, at: lines[: at + 1] + lines[at:],
    "reordered": lambda lines, at: [*lines[: at - 2], lines[at], lines[at - 1], lines[at - 2], *lines[at + 1 :]],
    "torn": lambda lines, at: [*lines[:at], lines[at][:40], *lines[at + 1 :]],
    "split": lambda lines, at: [*lines[:at], lines[at].replace(" step", "\nstep"), *lines[at + 1 :]],
    "followed by a blank": lambda lines, at: [*lines[: at + 1], "\n", *lines[at + 1 :]],
}


@pytest.mark.parametrize("at", [2, 15_001, 2 * RECORDS - 1])
@pytest.mark.parametrize("damage", DAMAGE)
def test_one_bad_line_is_rejected_and_counted(output, damage, at):
    damaged = output(DAMAGE[damage](usual_lines(), at))
    with pytest.raises(BenchmarkError):
        damaged.check()
    has_next = at < 2 * RECORDS - 1  # Which a torn line runs into.
    assert damaged.count_damaged() == {"lost": 1, "split": 1, "torn": 1 + has_next}.get(damage, 0)


@pytest.mark.parametrize("contender", [Text, Json])
@pytest.mark.parametrize("message", [MESSAGES["bound"], MESSAGES["extra"]], ids=["bound", "extra"])
def test_any_wrong_byte_is_rejected_and_counted(output, contender, message):
    *others, last = lines_of(contender, message, 3)
    time = range(last.index("0000-"), last.index("Z"))
    for at, character in enumerate(last):
        wrong = "x" if at in time else chr(ord(character) ^ 1)
        damaged = output([*others, last[:at] + wrong + last[at + 1 :]], contender, message, 3)
        with pytest.raises(BenchmarkError):
            damaged.check()
        assert damaged.count_damaged() == 1


def test_a_lost_constant_line_is_found_by_counting(output):
    message = MESSAGES["constant"]
    damaged = output(lines_of(Text, message, 5)[1:], Text, message, 5)
    with pytest.raises(BenchmarkError, match="w000 logged 5 records, but the file has 4"):
        damaged.check()
    assert damaged.count_damaged() == 1


def test_an_empty_file_is_rejected(verify):
    with pytest.raises(BenchmarkError, match="the file has 0"):
        verify([])
