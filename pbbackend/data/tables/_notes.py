"""What a run prints of a table."""

from collections.abc import Sequence

from pbbackend._util.wording import counted, listed
from pbbackend.data._errors import format_shape
from pbbackend.data.columns import Columns
from pbbackend.data.tables._labels import Labels
from pbbackend.data.tables._roles import Roles, is_named_like_a_label
from pbbackend.data.tables._table import Column, Table

_MOST_COLUMNS = 200
_MOST_CATEGORIES = 5


def table_note(part: str, table: Table) -> str:
    mark = ", with decimal commas" if table.decimal == "," else ""
    rows = counted(len(table), "row" if part == "train" else f"{part} row")
    return f"read {table.where}: {rows} of {len(table.columns):,} columns {table.form}{mark}"


def role_notes(roles: Roles, labels: Labels, owners: Labels | None) -> list[str]:
    if labels.are_quantities:
        kind = "a quantity"
    elif labels.names is None:
        kind = f"classes from {labels.values.min()} to {labels.values.max()}"
    else:
        kind = f"with the classes {listed(labels.names)}"
    notes = [f"label: {roles.label.title}, {kind}"]
    if roles.client is not None and owners is not None and owners.names is not None:
        notes.append(f"clients: {roles.client.title}, which names {len(owners.names):,}: {listed(owners.names)}")
    else:
        notes.append("clients: no column names them")
    left_out = [f"{column.title} ({why})" for column, why in roles.left_out.items()]
    return notes + _line("left out", left_out)


def assumption_warnings(roles: Roles) -> list[str]:
    if not roles.is_label_assumed or is_named_like_a_label(roles.label):
        return []
    return [f"the label is taken to be the last, {roles.label}, since data.label is not set"]


def feature_notes(columns: Columns) -> list[str]:
    numbers = [columns.name_of(each.place) + " (gaps filled)" * each.has_gaps for each in columns.numbers]
    categories = [
        f"{columns.name_of(each.place)} ({listed([name or 'no value' for name in each.names], _MOST_CATEGORIES)})"
        for each in columns.categories
    ]
    return _line("numbers", numbers) + _line("categories", categories)


def pixel_note(columns: Sequence[Column], shape: Sequence[int], scale: float) -> str:
    found = f"pixels: {columns[0].title} to {columns[-1].title}, as images of {format_shape(tuple(shape))}"
    return f"{found}, divided by {scale:g}; if they are not, set data.numbers = [{columns[0].in_config}]"


def _line(heading: str, items: Sequence[str]) -> list[str]:
    if len(items) > _MOST_COLUMNS:
        items = [*items[:_MOST_COLUMNS], f"and {len(items) - _MOST_COLUMNS:,} more"]
    return [f"{heading}: {', '.join(items)}"] if items else []
