"""Turning a tag into a name that is safe for a tracker and as a path, and that no other series has."""

import hashlib
import re
from collections.abc import Hashable

_MAX_NAME_BYTES = 160  # A tracker may make a file of the name, with more before and after it.
_UNSAFE = re.compile(r"[^\w\-. /]")


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=4).hexdigest()


def safe_name(tag: str) -> str:
    """A name that MLflow and W&B accept, and harmless as a path. A tag that had to change gains a digest."""
    short = _UNSAFE.sub("_", tag).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
    name = "/".join(re.sub(r"^\.+|^$", "_", part.strip()) for part in short.split("/"))
    return name if name == tag else f"{name}-{digest(tag)}"


class UniqueNames:
    """The first owner to ask for a name keeps it. Any other gets it with a suffix, and the same one each time."""

    def __init__(self) -> None:
        self._owners: dict[tuple[Hashable, str], tuple[str, str]] = {}

    def get(self, tag: str, *, within: Hashable, owner: str, suffix: str) -> str:
        name = tag
        while self._owners.setdefault((within, name), (owner, tag)) != (owner, tag):
            name = f"{name}/{suffix}"
        return name
