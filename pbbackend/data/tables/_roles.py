"""Which column is the label, which names the clients, and which may be features."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from pbbackend._util.wording import normalize_name
from pbbackend.data._cells import as_text, is_number
from pbbackend.data._errors import data_error
from pbbackend.data._settings import Settings
from pbbackend.data.tables._table import Column, Table

CLIENT_NAMES = ("client", "client_id")
_LABEL_NAMES = ("label", "class", "target")
_LIKE_A_LABEL = re.compile(r"label|labels|lables?|labe|labl|labell|lebel|lael|lbel|class|target|outcome")
_FIRST_ROWS = 200


@dataclass
class Roles:
    label: Column
    client: Column | None
    features: list[Column]  # Until their content rules them out.
    is_label_assumed: bool = False
    left_out: dict[Column, str] = field(default_factory=dict)  # With the reason, where that needs no warning.
    categories: Sequence[Column] = ()  # By the user's word.
    numbers: Sequence[Column] = ()


def likely_names(settings: Settings) -> set[str]:
    """A row that has one of these is the header."""
    named = (settings.label, settings.client, *settings.ignore, *settings.categories, *settings.numbers)
    return {*(normalize_name(name) for name in named if name and not name.isdecimal()), *_LABEL_NAMES}


def is_named_like_a_label(column: Column) -> bool:
    return _LIKE_A_LABEL.fullmatch(normalize_name(column.name)) is not None


def choose_roles(table: Table, settings: Settings) -> Roles:
    taken: dict[Column, str] = {}

    def take(key: str, name: str) -> Column:
        column = table.find(key, name)
        # The label may be declared to be categories or numbers.
        if taken.setdefault(column, key) != key and not (key == "data.label" and column in (*categories, *numbers)):
            raise data_error(table.where, f"{taken[column]} and {key} both name {column}")
        return column

    categories = [take("data.categories", name) for name in settings.categories]
    numbers = [take("data.numbers", name) for name in settings.numbers]
    left_out = {take("data.ignore", name): "data.ignore" for name in settings.ignore}
    label = None if settings.label is None else take("data.label", settings.label)
    client = None if settings.client is None else take("data.client", settings.client)
    free = [column for column in table.columns if column not in left_out and column not in (label, client)]
    client = client or _default([column for column in free if column not in taken], "data.client", *CLIENT_NAMES)
    label = label or _default(free, "data.label", "label")
    if label is None and len(with_names := [column for column in free if column.class_names]) == 1:
        label = with_names[0]
    free = [column for column in free if column not in (label, client)]
    left_out |= {column: "empty" for column in free if column.is_empty}
    free = [column for column in free if column not in left_out]
    if table.has_header and free and not free[0].name and free[0] not in taken and _tells_rows_apart(free[0]):
        left_out[free.pop(0)] = "the names of the rows"
    is_assumed = label is None
    if label is None and free:
        label = next((column for column in reversed(free) if not column.is_compound), free[-1])
        free.remove(label)
    if label is None or not free:
        raise data_error(table.where, "no column is left for the features, beside the label")
    return Roles(label, client, free, is_assumed, left_out, categories, numbers)


def _default(free: Sequence[Column], key: str, *names: str) -> Column | None:
    found = [column for column in free if normalize_name(column.name) in names]
    if len(found) > 1:
        advice = f"set {key} = {found[0].place + 1}, or {found[1].place + 1}"
        raise data_error(found[0].table.where, f"{found[0]} and {found[1]} could each be meant; {advice}")
    return found[0] if found else None


def _tells_rows_apart(column: Column) -> bool:
    texts = [as_text(value).strip() for value in column.values.slice(0, _FIRST_ROWS).to_pylist()]
    return len(set(texts)) == len(texts) > 1 and all(text.isdecimal() or not is_number(text) for text in texts)
