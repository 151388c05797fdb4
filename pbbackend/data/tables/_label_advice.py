"""Refusing a column that can hardly be the label, with the likeliest setting first."""

import math
import re

import numpy as np

from pbbackend._util.wording import listed, normalize_name
from pbbackend.data._errors import data_error
from pbbackend.data._settings import Settings
from pbbackend.data.tables._features import is_named_like_an_id
from pbbackend.data.tables._labels import Labels, gaps_in
from pbbackend.data.tables._numbers import FEW
from pbbackend.data.tables._roles import Roles, is_named_like_a_label
from pbbackend.data.tables._table import Column, setting
from pbbackend.errors import DataError

_LIKE_A_QUANTITY = re.compile(r".*(price|value|cost|charges|amount|sales|score|medv|preis|fiyat)|y")
_SMALLEST_IMAGE = 64
_COMPARED_ROWS = 200


def check_assumed_label(roles: Roles) -> None:
    """The label would be the last column, since nothing names one."""
    label = roles.label
    if not is_named_like_a_label(label) and any(map(is_named_like_a_label, roles.features)):
        raise _refusal(roles, "is not the one that is named like a label", may_be_label=True)
    if empty := next((each for each in roles.left_out if is_named_like_a_label(each) and each.is_empty), None):
        raise data_error(
            label.table.where, f"the label, {empty}, is empty in every row; if it is another, set data.label"
        )
    is_id = is_named_like_an_id(label) and 2 * len(set(label.sample)) > len(label.sample)
    if label.is_varied_text or label.is_dates or is_id:
        raise _refusal(roles, "is an id, a date or free text", may_be_label=True)
    if label.is_short_text and len(label.words) > max(FEW, len(label.values) / 2):
        raise _refusal(roles, f"has {len(label.words):,} different texts, hardly classes")
    if not is_named_like_a_label(label) and 2 * np.count_nonzero(gaps_in(label)) > len(label.values):
        raise _refusal(roles, "is empty in most rows", may_be_label=True)
    if len(label.values) > 1 and len(set(label.sample)) == 1 and len(label.cells.texts) == 1:
        raise _refusal(roles, "is the same in every row" if not _are_pixels(roles) else "looks like a pixel")
    if _are_pixels(roles):
        # MNIST's files have the label first, often with no header. Their last column is a corner, mostly blank.
        first, last = (np.count_nonzero(column.numbers()) for column in (roles.features[0], label))
        if 2 * last < len(label.values) <= 2 * first:
            raise _refusal(roles, "looks like a pixel", may_be_label=True)


def check_fits_loss(roles: Roles, labels: Labels, settings: Settings) -> None:
    if settings.target != "classes" or not labels.are_quantities:
        return
    label, other = roles.label, _likeliest_label(roles) if roles.is_label_assumed else None
    remedies = [f'train.loss = "mse" to predict {label.title}']
    if other is not None:
        first = next((column for column in roles.features if not is_named_like_an_id(column)), None)
        is_likelier = other is first and not _LIKE_A_QUANTITY.fullmatch(normalize_name(label.name))
        is_likelier = is_likelier and not is_named_like_a_label(label)
        remedies.insert(0 if is_likelier else 1, f"data.label = {other.in_config} if that is the label")
    if (labels.values == np.rint(labels.values)).all():
        remedies.append(f"{setting('categories', settings.categories, label.in_config)} if they are classes")
    found = f"its labels are quantities: {label} has fractions, or too many values to be classes"
    raise data_error(label.table.where, f"{found}; set {', or '.join(remedies)}")


def _are_pixels(roles: Roles) -> bool:
    count = len(roles.features)
    is_square = count >= _SMALLEST_IMAGE and math.isqrt(count) ** 2 == count
    return is_square and not roles.label.table.has_header and all(c.is_typed_number for c in roles.label.table.columns)


def _likeliest_label(roles: Roles) -> Column | None:
    """One that is named so, or else the first that has a few values."""
    return next(filter(is_named_like_a_label, roles.features), None) or next(iter(_with_few_values(roles)), None)


def _with_few_values(roles: Roles) -> list[Column]:
    plain = (column for column in roles.features[:_COMPARED_ROWS] if not column.is_compound)
    few = (column for column in plain if 1 < len(set(column.sample)) <= min(FEW + 6, len(column.sample) // 2 + 1))
    return [column for column in few if not is_named_like_an_id(column)]


def _refusal(roles: Roles, what: str, *, may_be_label: bool = False) -> DataError:
    label, other = roles.label, roles.features[0] if what.endswith("pixel") else _likeliest_label(roles)
    advice = "set data.label" if other is None else f"set data.label = {other.in_config}"
    first, few = next((each for each in roles.features if not is_named_like_an_id(each)), None), _with_few_values(roles)
    if other is not None and other is not first and not is_named_like_a_label(other) and len(few) > 1:
        names = [each.in_config for each in few] + [label.in_config] * may_be_label
        advice, may_be_label = f"set data.label to the column to predict, such as one of {listed(names)}", False
    advice += f", or {label.in_config} if that is the label" if may_be_label and other else ""
    return data_error(label.table.where, f"the label would be the last, {label}, which {what}; {advice}")
