import pytest
import tables

from common import BenchmarkError


def test_a_reader_is_timed_only_if_it_gets_the_numbers_that_were_written(tmp_path):
    total = tables.write_table(tmp_path / "a.csv", 300, is_mixed=True)
    with pytest.raises(BenchmarkError, match=rf"pbbackend read 300 rows that sum to {int(total)}\.\d+, not 301"):
        tables.run_trial("pbbackend", tmp_path / "a.csv", 301, total)
