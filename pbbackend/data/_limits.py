"""The sizes past which a file is refused. docs/data.md states each."""

import math

from pbbackend.data._errors import data_error, format_shape

ARRAY_BYTES = 8 << 30
CLASSES = 1_000_000
ROWS = 50_000_000
CSV_BYTES = 4 << 30
CSV_GZIP_RATIO = 200
CSV_GZIP_FREE_BYTES = 128 << 20  # Up to here any ratio will do.
CSV_COLUMNS = 200_000
CSV_ROW_CHARACTERS = 4 << 20
JSON_BYTES = 1 << 30


def check_array(where: object, what: str, shape: tuple[int, ...], item_bytes: int) -> None:
    """Call it before any of the array is read. `item_bytes` is what an element will take in memory."""
    if shape and shape[0] > ROWS:
        raise data_error(where, f"{what} has {shape[0]:,} rows, but the limit is {ROWS:,}")
    if (size := math.prod(shape) * item_bytes) > ARRAY_BYTES:
        raise data_error(
            where, f"{what} would take {size:,} bytes ({format_shape(shape)}), but the limit is {ARRAY_BYTES:,}"
        )
