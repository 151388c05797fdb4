"""Passwords in addresses, such as "https://user:password@host".

People paste passwords without escaping them, so one may hold any character, and it ends at the address's last "@".
`urllib.parse` would end it at a "/", "?" or "#", and so give a part of it as the host or the path.
"""

import re
from urllib.parse import quote, unquote

_HIDDEN = "***"
_USER = r"[^\s/:\[]*"  # It may be an e-mail address. A bracket begins an IPv6 host.
_NOT_A_WEB_PORT = rf"(?!https?://{_USER}:\d+/)"  # In "https://host:8443/user/me@example.org" there is no password.
_SCHEME = rf"(?<![a-z0-9+.-]){_NOT_A_WEB_PORT}[a-z0-9+._-]{{1,40}}://"
_ADDRESS = re.compile(rf"\s*(?:{_SCHEME}{_USER}|(?!file:){_USER}(?!:/)):(?P<password>.*)@", re.IGNORECASE | re.DOTALL)
# A key of a query, or of an ODBC connection string, which may itself be escaped as a query's value.
_PARAMETER = re.compile(
    r"(?:[?&;]|%3B)[a-z_]{0,20}(?:password|passwd|pwd|token|secret|api_?key)(?:=|%3D)"
    r"(?P<password>\{[^}]*\}|%7B.*?%7D|(?:(?!%3B[a-z+]+%3D|;[a-z ]+=)[^&\n])*)",
    re.IGNORECASE,
)
_IN_VALUE = re.compile(rf"(?:{_SCHEME}{_USER}|=\s*[\"'\\]*[\w.@-]+(?!:/)):(?P<password>.*)@", re.IGNORECASE | re.DOTALL)
_IN_TEXT = re.compile(rf"{_SCHEME}{_USER}:(?P<password>\S{{0,999}}|(?!\d+\b)[^@\n]{{0,200}})@", re.IGNORECASE)
_URL_IN_TEXT = re.compile(r"://[^\s\"']+")


def without_password(address: str) -> str:
    """The address with its user, but with no password, neither before the host nor as a parameter."""
    if found := _ADDRESS.match(address):
        address = address[: found.start("password") - 1] + address[found.end("password") :]
    if "://" not in address:
        return address
    stripped = _PARAMETER.sub(lambda found: "?" if found[0][0] == "?" else "", address)
    return address if stripped == address else stripped.replace("?&", "?").removesuffix("?")


def passwords_in(address: str) -> list[str]:
    """As they are written there."""
    found = [_ADDRESS.match(address), *_PARAMETER.finditer(address)]
    return [each["password"] for each in found if each and each["password"]]


def with_escaped_password(address: str) -> str:
    """The address as a URL parser needs it, if the password holds such characters as "@" and "/"."""
    found = _ADDRESS.match(address)
    return (
        address
        if found is None
        else _replaced(found, quote(unquote(found["password"]), safe="")) + found.string[found.end() :]
    )


def hide_in_value(value: str) -> str:
    """Puts "***" for the password in one value or "key=value". In doubt it hides too much."""
    value = _IN_VALUE.sub(_hidden, value)
    return _PARAMETER.sub(_hidden, value) if "://" in value else value


def hide_in_text(text: str) -> str:
    """Puts "***" for the password of each URL in a message."""
    return _URL_IN_TEXT.sub(lambda url: _PARAMETER.sub(_hidden, url[0]), _IN_TEXT.sub(_hidden, text))


def _hidden(found: re.Match[str]) -> str:
    return _replaced(found, _HIDDEN)


def _replaced(found: re.Match[str], password: str) -> str:
    """The matched text with another password."""
    return (
        found.string[found.start() : found.start("password")]
        + password
        + found.string[found.end("password") : found.end()]
    )
