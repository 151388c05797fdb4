"""The wording of a DataError."""

from pbbackend._util.wording import printable
from pbbackend.errors import DataError


def data_error(where: object, what: str) -> DataError:
    """Build an error that stays on one line, whatever the file is called."""
    return DataError(printable(f"{where}: {what}"))


def format_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "a single number"
