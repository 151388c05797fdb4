"""The wording of a DataError."""

from pbbackend._util.wording import printable
from pbbackend.errors import DataError


def fault(where: object, what: str) -> DataError:
    """Build an error that stays on one line, whatever the file is called."""
    return DataError(printable(f"{where}: {what}"))


def spell(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "a single number"
