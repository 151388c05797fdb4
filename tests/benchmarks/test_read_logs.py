import sys

import pytest
import read_logs

from common import BenchmarkError


def test_a_row_is_timed_only_if_it_prints_the_right_lines(tmp_path):
    read_logs._write_logs(tmp_path, 30, with_fields=True)
    (row,) = (each for each in read_logs._rows(30) if "--field" in each.flags)
    assert read_logs._measure(row, tmp_path, [sys.executable], 1)[0] > 0
    with pytest.raises(BenchmarkError, match="printed other lines"):
        read_logs._measure(read_logs.Row(row.flags, lambda _: True), tmp_path, [sys.executable], 1)
