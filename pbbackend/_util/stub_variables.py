"""The environment variables of a run's stubs that a process reads only when it starts."""

import os


def stub_variables() -> dict[str, str]:
    # A large gradient needs new pages in every step, and huge pages are far quicker to get. The user's own tunables
    # come last, so they take precedence.
    tunables = ":".join(filter(None, ["glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES")]))
    return {"GLIBC_TUNABLES": tunables, "PYTHONHASHSEED": "0"}  # A client may iterate over a set of strings.


def set_variables(values: dict[str, str | None]) -> None:
    """None unsets a variable."""
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
