"""Turning a tag into a name that is safe for a tracker and as a path."""

import hashlib
import re

_MAX_NAME_BYTES = 160  # A tracker may make a file of the name, with more before and after it.
_UNSAFE = re.compile(r"[^\w\-. /]")


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=4).hexdigest()


def safe_name(tag: str) -> str:
    """A name that MLflow and W&B accept, and harmless as a path. A tag that had to change gains a digest."""
    short = _UNSAFE.sub("_", tag).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
    name = "/".join(re.sub(r"^\.+|^$", "_", part.strip()) for part in short.split("/"))
    return name if name == tag else f"{name}-{digest(tag)}"
