"""Whether a column is numbers, categories, or of no use to a model."""

import re
import unicodedata
from dataclasses import dataclass, field

import numpy as np

from pbbackend._util.wording import show
from pbbackend.data._arrays import Array
from pbbackend.data._cells import is_number
from pbbackend.data._errors import data_error
from pbbackend.data._settings import Settings
from pbbackend.data.tables._encode import are_named_like_pixels
from pbbackend.data.tables._leaks import Leaks
from pbbackend.data.tables._numbers import FEW, are_amounts, word_error
from pbbackend.data.tables._roles import Roles
from pbbackend.data.tables._table import MOST_CATEGORIES, Column, setting

_ID = re.compile(r"(?i:(.*[ _.-])?(id|uuid|guid)|id[ _.-].*|unnamed: 0(\.\d)?)|.*[a-z0-9]I[dD]")
_DATE = re.compile(r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])(\d\d?|\w{3})\3(\d\d|\d{4}))([ T].*)?|\d\d?:\d\d(:\d\d\S*)?")
_LONGEST_CATEGORY = 30  # Characters, on average, where there are many.
_TO_KEEP = "; to keep it, set "


@dataclass
class Features:
    numbers: list[Column] = field(default_factory=list)
    categories: list[Column] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def is_named_like_an_id(column: Column) -> bool:
    return _ID.fullmatch(column.name) is not None or (column.table.has_header and not column.name and not column.place)


def choose_features(roles: Roles, labels: Array, settings: Settings) -> Features:
    found = Features()
    # A user who gives one feature means it, and an image needs all its pixels.
    leaks = None if len(roles.features) == 1 else Leaks(roles.label, labels)
    may_be_image = are_named_like_pixels(roles.features)
    for column in roles.features:
        if column in roles.categories:
            found.categories.append(column)
        elif column in roles.numbers or settings.is_first_release:
            found.numbers.append(column)
        elif why := _why_unfit(column, leaks, settings):
            found.warnings.append(f"left out {column}: {why}")
        else:
            is_text = column.is_typed_category or (column.words and _are_categories(column)) or _has_no_number(column)
            if leaks is not None and not may_be_image and leaks.matches_label(column):
                if leaks.is_copy(column):
                    keep = _keep_as("categories" if is_text else "numbers", column, settings)
                    found.warnings.append(f"left out {column}: it is a copy of the label, class for class{keep}")
                    continue
                ignore = setting("ignore", settings.ignore, column.in_config)
                found.warnings.append(f"{column} alone gives the label in every row; if it is a copy, set {ignore}")
            if is_text:
                found.categories.append(column)
                found.warnings += _spelling_warnings(column) + _word_warnings(column, settings)
            else:
                found.numbers.append(column)
    if not found.numbers and not found.categories:
        reason = next((each for each in found.warnings if _TO_KEEP in each), found.warnings[0])
        raise data_error(roles.label.table.where, f"no column is left for the features: {reason}")
    return found


def _keep_as(key: str, column: Column, settings: Settings) -> str:
    return _TO_KEEP + setting(key, getattr(settings, key), column.in_config)


def _why_unfit(column: Column, leaks: Leaks | None, settings: Settings) -> str | None:
    if column.is_compound:
        return "its cells are not single values"
    if column.is_dates:
        return "it holds dates or times; to use them, add a column of numbers, such as the month"
    if is_named_like_an_id(column) and not _has_fractions(column):
        has_few = not column.is_varied_text and len(set(column.sample)) <= min(10 * FEW, len(column.sample) // 4)
        return f"it is named like an id{_keep_as('categories', column, settings) if has_few else ''}"
    if not column.is_varied_text and not column.words:
        why = None if leaks is None else leaks.why_counter(column)
        return why and why + _keep_as("numbers", column, settings)
    texts = [text for text in dict.fromkeys(column.sample) if not column.table.gaps.among_names(text)]
    if texts and sum(_DATE.fullmatch(text) is not None for text in texts) > 0.9 * len(texts):
        return "it holds dates or times; to use them, add a column of numbers, such as the month"
    if not column.is_varied_text and (_are_mostly_numbers(column) or not _is_free_text(column)):
        return None
    words = [text for text in texts if not is_number(text)] or [column.cells.texts[at] for at in column.words]
    if are_amounts(words):
        raise word_error(column)
    count = f"over {MOST_CATEGORIES:,}" if column.is_varied_text else f"{len(column.cells.texts):,}"
    repeats = not column.is_varied_text and 2 * len(column.cells.texts) <= _filled_rows(column)
    found = f"it is free text or an id, with {count} different values such as {show(words[0])}"
    return found + (_keep_as("categories", column, settings) if repeats else "")


def _has_fractions(column: Column) -> bool:
    return column.is_typed_number and bool((np.nan_to_num(column.some_numbers(), posinf=0, neginf=0) % 1).any())


def _has_no_number(column: Column) -> bool:
    return not column.is_typed_number and bool(np.isnan(column.cell_values).all())


def _filled_rows(column: Column) -> int:
    cells, is_gap = column.cells, column.table.gaps.among_names
    return sum(int(count) for text, count in zip(cells.texts, cells.counts, strict=True) if not is_gap(text))


def _are_mostly_numbers(column: Column) -> bool:
    """Whether its words are strays. Codes such as "A/5 21171" and "3101282" have many of both."""
    cells, is_numeral = column.cells, ~np.isnan(column.cell_values)
    words = [at for at in column.words if not is_number(cells.texts[at])]
    if not words:
        return True
    word_rows, number_rows = cells.counts[words].sum(), cells.counts[is_numeral].sum()
    if len(words) > FEW and 10 * word_rows > number_rows:
        return False
    return bool(number_rows >= word_rows or is_numeral.sum() > max(FEW, len(words)))


def _are_categories(column: Column) -> bool:
    """Raises for numbers with stray words. A few numbers and a common word, as in 1, 2 and "more", are categories."""
    cells = column.cells
    words = [cells.texts[at] for at in column.words]
    if not _are_mostly_numbers(column):
        if len(words) > FEW and are_amounts(words):
            raise word_error(column)
        return True
    are_common = cells.counts[column.words].min() >= max(5, len(column.values) / 20)
    if len(cells.texts) <= FEW / 2 and are_common and not any(map(is_number, words)):
        return True
    raise word_error(column, may_be_categories=True)


def _is_free_text(column: Column) -> bool:
    texts, rows = [text for text in column.cells.texts if text], _filled_rows(column)
    if len(texts) <= FEW:
        return len(texts) >= max(3, 0.9 * rows)
    return len(texts) > min(MOST_CATEGORIES, rows / 2) or sum(map(len, texts)) > _LONGEST_CATEGORY * len(texts)


def _word_warnings(column: Column, settings: Settings) -> list[str]:
    if not 0 < len(column.words) <= 2 or _has_no_number(column):
        return []
    words = [show(column.cells.texts[at]) for at in column.words]
    found = f"{column} has numbers and {' and '.join(words)}, so all are categories"
    return [f"{found}; if that stands for no value, set {setting('missing', settings.missing, *words)}"]


def _spelling_warnings(column: Column) -> list[str]:
    seen: dict[str, str] = {}
    for text in column.cells.texts:
        other = seen.setdefault(unicodedata.normalize("NFKC", text).casefold().removesuffix("."), text)
        if other != text and len(text) > 1 and not column.table.gaps.among_names(text):
            return [f"{column} has both {show(other)} and {show(text)}, which are two categories"]
    return []
