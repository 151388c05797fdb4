import sys
from pathlib import Path

import pytest

# As when a benchmark is run as a script.
sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))


@pytest.fixture
def refusal(monkeypatch, capsys):
    """Calls a benchmark's `main` with flags that it must refuse before any output, and returns the reason."""

    def refusal(main, *flags):
        monkeypatch.setattr(sys, "argv", ["benchmark.py", *map(str, flags)])
        with pytest.raises(SystemExit) as caught:
            main()
        output = capsys.readouterr()
        assert (caught.value.code, output.out) == (2, "")
        return output.err.splitlines()[-1]

    return refusal
