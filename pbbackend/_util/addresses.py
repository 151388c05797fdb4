"""Passwords in addresses, such as "https://user:password@host".

People paste passwords without escaping them, so one may hold any character, and it ends at the address's last "@".
`urllib.parse` would end it at a "/", "?" or "#", and so give a part of it as the host or the path.
"""

import os
import re
from urllib.parse import quote, unquote_to_bytes

_HIDDEN = "***"
_USER = r"[^\s/:\[]*"  # It may be an e-mail address. A bracket begins an IPv6 host.
_NOT_A_WEB_PORT = rf"(?!https?://{_USER}:\d+/)"  # In "https://host:8443/user/me@example.org" there is no password.
_SCHEME = rf"(?<![a-z0-9+.-]){_NOT_A_WEB_PORT}[a-z0-9+._-]{{1,40}}://?"  # As a path, it has one slash.
_ADDRESS = re.compile(rf"\s*(?:{_SCHEME}{_USER}|(?!file:){_USER}(?!:/)):(?P<password>.*)@", re.IGNORECASE | re.DOTALL)
# A key of a query, or of an ODBC connection string, which may itself be escaped as a query's value.
_PARAMETER = re.compile(
    r"(?:[?&;]|%3B)[a-z_]{0,20}(?:password|passwd|pwd|token|secret|api_?key)(?:=|%3D)"
    r"(?P<password>\{[^}]*\}|%7B.*?%7D|(?:(?!%3B[a-z+]+%3D|;[a-z ]+=)[^&\n])*)",
    re.IGNORECASE,
)
_IN_VALUE = re.compile(
    rf"(?:{_SCHEME}{_USER}|(?:=|\":)\s*[\"'\\]*[\w.@-]+(?!:/)):(?P<password>.*)@", re.IGNORECASE | re.DOTALL
)
# In a message a password may hold spaces, unless it begins like a port. It ends at the last "@" of a word.
_IN_TEXT = re.compile(
    rf"{_SCHEME}{_USER}:(?!\d+[\s,)'\"])(?P<password>[^\n]{{0,999}}?)@(?!\s)(?![^\s@]{{0,999}}@)", re.IGNORECASE
)
_URL_IN_TEXT = re.compile(r"://[^\s\"']+")


def without_password(address: str) -> str:
    """The address with its user, but with no password, neither before the host nor as a parameter."""
    if "://" in address and _PARAMETER.search(address):  # First, since an "@" in a parameter does not end a user.
        address = _PARAMETER.sub(lambda found: "?" if found[0][0] == "?" else "", address)
        address = address.replace("?&", "?").removesuffix("?")
    found = _ADDRESS.match(address)
    return address if found is None else address[: found.start("password") - 1] + address[found.end("password") :]


def with_password(address: str, password: str) -> str:
    """Adds the password if the address has a user without one."""
    found = None if _ADDRESS.match(address) else re.match(rf"[^/]*://{_USER}(?=@)", address)
    return address if found is None else f"{found[0]}:{quote(password, safe='')}{address[found.end() :]}"


def with_escaped_password(address: str) -> str:
    """The address as a URL parser needs it, if the password holds such characters as "@" and "/"."""
    if "://" in address:
        address = _PARAMETER.sub(lambda found: found[0].replace("@", "%40"), address)
    if (found := _ADDRESS.match(address)) is None:
        return address
    return _replaced(found, quote(unquote_to_bytes(os.fsencode(found["password"])), safe="")) + address[found.end() :]


def hide_in_value(value: str) -> str:
    """Puts "***" for the password in one value or "key=value". In doubt it hides too much."""
    value = _PARAMETER.sub(_hidden, value) if "://" in value else value
    before, at, after = value.rpartition("@")  # So that no attempt at a match reads to the end and fails.
    return _IN_VALUE.sub(_hidden, before + at) + after


def hide_in_text(text: str) -> str:
    """Puts "***" for the password of each URL in a message."""
    return _IN_TEXT.sub(_hidden, _URL_IN_TEXT.sub(lambda url: _PARAMETER.sub(_hidden, url[0]), text))


def _hidden(found: re.Match[str]) -> str:
    return _replaced(found, _HIDDEN)


def _replaced(found: re.Match[str], password: str) -> str:
    """The matched text with another password."""
    return (
        found.string[found.start() : found.start("password")]
        + password
        + found.string[found.end("password") : found.end()]
    )
