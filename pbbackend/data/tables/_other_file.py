"""Finding the columns of the training rows in another file: a test part, or new data for a trained model."""

import dataclasses
from collections.abc import Sequence

from pbbackend._runfolder.model_file import ModelInfo
from pbbackend._util.wording import normalize_name, show, suggestion
from pbbackend.data._errors import data_error
from pbbackend.data._settings import Settings
from pbbackend.data.columns import Columns, NumberFeature
from pbbackend.data.tables._labels import gaps_in
from pbbackend.data.tables._numbers import settle_decimal_mark
from pbbackend.data.tables._roles import Roles
from pbbackend.data.tables._rows import leave_out_summaries, leave_out_unlabelled
from pbbackend.data.tables._table import Column, Table


def find_again(table: Table, header: Sequence[str], places: Sequence[int]) -> list[Column]:
    """By name if both files have a header, and otherwise by place."""
    found = []
    for place in places:
        name = header[place]
        if not name or not table.has_header:
            if len(table.columns) != len(header):
                widths = f"it has {len(table.columns):,} columns, but the training rows have {len(header):,}"
                raise data_error(table.where, f"{widths}, and there are no names to match them by")
            found.append(table.columns[place])
        elif not (named := table.named(name)):
            known = set(map(normalize_name, header))
            hint = suggestion(name, (each.name for each in table.columns if normalize_name(each.name) not in known))
            raise data_error(table.where, f"it has no column {show(name)}, as the training rows have{hint}")
        elif len(named) == 1:
            found.append(named[0])
        elif len(named) == header.count(name):
            found.append(named[header[:place].count(name)])
        else:
            raise data_error(table.where, f"{named[0]} and {named[1]} have the same name, so either could be meant")
    return found


def prepare_like(
    table: Table, label: Column, features: Sequence[Column], *, decimal: str | None, class_names: Sequence[str] | None
) -> None:
    """Leaves out the rows that are no samples. `decimal` is the training rows' mark."""
    used = [*features, label]
    settle_decimal_mark(table, used, default=decimal)
    leave_out_summaries(table, used)
    leave_out_unlabelled(table, label, gaps_in(label, class_names or ()))


def with_saved_settings(settings: Settings, info: ModelInfo) -> Settings:
    saved = info.columns["missing"] if info.columns else ()
    return dataclasses.replace(settings, missing=tuple(dict.fromkeys((*saved, *settings.missing))))


def settings_that_fit(settings: Settings, table: Table) -> Settings:
    """Without the names of columns that are of no use in scoring, if the table lacks them."""

    def is_there(name: str | None) -> bool:
        return name is not None and (name.isdecimal() or bool(table.named(name)))

    client = settings.client if is_there(settings.client) else None
    return dataclasses.replace(settings, client=client, ignore=tuple(filter(is_there, settings.ignore)))


def columns_of_older_model(info: ModelInfo, roles: Roles) -> Columns:
    """A model without saved columns takes numbers: those that it names, or else all that the table has."""
    table, names = roles.label.table, info.feature_names
    features = find_again(table, names, range(len(names))) if names and table.has_header else roles.features
    fills = info.x_scaling[0] if info.x_scaling else [0.0] * len(features)
    if len(fills) != len(features):
        raise data_error(table.where, f"it has {len(features):,} features, but the model takes {len(fills):,}")
    return Columns(
        header=[column.name for column in table.columns],
        label=roles.label.place,
        numbers=[NumberFeature(place=column.place, fill=fill) for column, fill in zip(features, fills, strict=True)],
    )
