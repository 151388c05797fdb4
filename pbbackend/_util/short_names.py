"""The names that users give to hubs and pools."""

import re
import unicodedata

from pbbackend.errors import BadType, BadValue

MAX_CHARACTERS = 48  # A worker's name has room for it and a suffix.


def checked(name: object) -> str:
    """A name is one word on a command line and in a line of the log. Accents are composed, so equal names match."""
    if not isinstance(name, str):
        raise BadType(f"name must be text, not {type(name).__name__}")
    name = unicodedata.normalize("NFC", name)
    if not 0 < len(name) <= MAX_CHARACTERS or not name.isprintable() or re.search(r"^-|\s", name):
        raise BadValue(
            f"name is {name!r}, but must be 1 to {MAX_CHARACTERS} printable characters, with no space or leading dash"
        )
    return name
