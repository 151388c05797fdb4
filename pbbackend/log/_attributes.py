"""The attributes of a `logging.LogRecord`."""

import logging
from collections.abc import Mapping

PLAIN_ATTRIBUTES = frozenset(vars(logging.LogRecord("", 0, "", 0, "", (), None)))
SENT_TO = "_pbbackend_hub"  # On a record that is in that hub already. The native `forward` tests for it.
RESERVED = PLAIN_ATTRIBUTES | {"message", "asctime", "getMessage", SENT_TO}
NO_THREAD = 0  # No thread has this id. The native `forward` tests for it too.


def is_from_hub(record: logging.LogRecord) -> bool:
    """Whether a LoggingSink made the record, or the one that it is a copy of. Sent to the hub, it would loop."""
    return record.thread == NO_THREAD


def as_extra(fields: Mapping[str, object]) -> dict[str, object]:
    """Fields as LogRecord attributes. One whose name is taken gets a trailing underscore."""
    return {f"{name}_" if name in RESERVED else name: value for name, value in fields.items()}
