"""From tables to a Dataset: read, hold out, and only then fit."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from pbbackend._runfolder.model_file import ModelInfo
from pbbackend._util.wording import normalize_name
from pbbackend.data._adapt import adapt_inputs, as_trained
from pbbackend.data._arrays import Array, Part, RawData, build, standardize
from pbbackend.data._cells import is_number
from pbbackend.data._dataset import Dataset, Scaling
from pbbackend.data._errors import data_error, format_shape
from pbbackend.data._hold_out import HoldOut
from pbbackend.data._kinds import Tables
from pbbackend.data._settings import Settings
from pbbackend.data.columns import Columns
from pbbackend.data.tables import _notes
from pbbackend.data.tables._encode import Cells, Encoder, fit
from pbbackend.data.tables._features import choose_features
from pbbackend.data.tables._formats import read_table
from pbbackend.data.tables._label_advice import check_assumed_label, check_fits_loss
from pbbackend.data.tables._labels import Labels, gaps_in, read_labels, read_labels_as, read_names
from pbbackend.data.tables._numbers import settle_decimal_mark
from pbbackend.data.tables._other_file import (
    columns_of_older_model,
    find_again,
    prepare_like,
    settings_that_fit,
    with_saved_settings,
)
from pbbackend.data.tables._roles import choose_roles, likely_names
from pbbackend.data.tables._rows import leave_out_summaries, leave_out_unlabelled
from pbbackend.data.tables._table import Column, Table
from pbbackend.data.tables._whole_inputs import holds_images, input_column, read_inputs
from pbbackend.errors import DataError


def load_tables(tables: Tables, settings: Settings, trained: ModelInfo | None) -> Dataset:
    """With `trained`, the table is encoded and its classes are numbered as that model's were."""
    if trained is not None and trained.columns is None and trained.x_scaling is None:
        trained = None  # It was not trained on a table.
    settings = settings if trained is None else with_saved_settings(settings, trained)
    with ThreadPoolExecutor(1) as background:
        return _Loader(tables, settings, trained, background).load()


def read_as_trained(tables: Tables, settings: Settings, info: ModelInfo) -> Part:
    """The test part, or else all rows. Only the label and the features need to be there."""
    settings = with_saved_settings(settings, info)
    table = _read(tables, "test" if "test" in tables.parts else "train", settings, _header_of(info))
    if info.columns is None:
        roles = choose_roles(table, settings_that_fit(settings, table))
        if (column := input_column(roles, settings)) is not None:
            prepare_like(table, roles.label, [], decimal=None, class_names=info.class_names)
            x = as_trained(read_inputs([column], settings)[0], info, table.where)
            return x, _labels_as_trained(roles.label, info)
        columns = columns_of_older_model(info, roles)
    else:
        columns = Columns.from_json(info.columns)
    label, *features = find_again(table, columns.header, [columns.label, *_places(columns)])
    prepare_like(table, label, features, decimal=columns.decimal, class_names=info.class_names)
    y, encoder = _labels_as_trained(label, info), _encoder(features, columns, _scaling_of(info.x_scaling))
    rows = np.arange(len(table))
    if info.input_dtype == "uint8":
        return encoder.pixels(rows, info.input_shape), y
    return as_trained(encoder.floats(rows), info, table.where), y


class _Loader:
    def __init__(self, tables: Tables, settings: Settings, trained: ModelInfo | None, background: Executor) -> None:
        self._settings = settings
        self._trained = trained
        self._labelled_as = trained  # None if the labels are new to it.
        self._saved = None if trained is None or trained.columns is None else Columns.from_json(trained.columns)
        self._warnings = list(tables.warnings)
        self._train = train = _read(tables, "train", settings, _header_of(trained))
        self._header = [column.name for column in train.columns]
        if self._saved is not None and settings.label is None:
            [label] = find_again(train, self._saved.header, [self._saved.label])
            settings = dataclasses.replace(settings, label=label.name or str(label.place + 1))
        self._roles = choose_roles(train, settings)
        self._hold_out: Future[HoldOut] | None = None
        if "test" not in tables.parts and self._roles.client is None:
            self._hold_out = background.submit(HoldOut, settings.seed, "test", len(train), None)
        self._others = {part: _read(tables, part, settings, self._header) for part in tables.parts if part != "train"}
        if tables.is_folder:
            self._leave_out_unlabelled_parts()

    def load(self) -> Dataset:
        roles, settings = self._roles, self._settings
        labels = self._read_labels()
        if (column := input_column(roles, settings)) is not None:
            roles.left_out |= {each: f"the input is {column.title}" for each in roles.features if each is not column}
            return self._load_whole_inputs(column, labels)
        if self._trained is not None:
            saved = self._saved or columns_of_older_model(self._trained, roles)
            features = find_again(self._train, saved.header, _places(saved))
            if unwanted := next((each for each in features if each not in roles.features and not each.is_empty), None):
                raise data_error(
                    self._train.where, f"{unwanted} is an input of the trained model, so must be a feature"
                )
            roles.left_out |= {each: "the model has no use for it" for each in roles.features if each not in features}
            return self._load_features(features[: len(saved.numbers)], features[len(saved.numbers) :], labels, saved)
        found = choose_features(roles, labels.values, settings)
        self._warnings += found.warnings
        return self._load_features(found.numbers, found.categories, labels, None)

    def _leave_out_unlabelled_parts(self) -> None:
        """A competition's folder has a test part whose labels are kept secret."""
        name = self._roles.label.name
        for part, table in list(self._others.items()):
            found = table.named(name)
            if name and table.has_header and (not found or gaps_in(found[0]).all()):
                self._warnings.append(f"left out the {part} part, {table.where}: it has no labels")
                del self._others[part]

    def _read_labels(self) -> Labels:
        table, roles, settings, trained = self._train, self._roles, self._settings, self._trained
        label, used = roles.label, [each for each in (*roles.features, roles.label) if each not in roles.categories]
        settle_decimal_mark(table, used, default=None if self._saved is None else self._saved.decimal)
        if not settings.is_first_release:
            leave_out_summaries(table, used)
            if roles.is_label_assumed:
                check_assumed_label(roles)
            leave_out_unlabelled(table, label, gaps_in(label, () if trained is None else trained.class_names or ()))
        if trained is not None:
            is_other_kind = settings.target == "classes" and trained.y_scaling is not None
            with contextlib.suppress(*[DataError] * settings.may_have_new_labels):
                if not (is_other_kind and settings.may_have_new_labels):
                    return Labels(_labels_as_trained(label, trained), tuple(trained.class_names or ()) or None)
            self._labelled_as = None
        declared = {"are_categories": label in roles.categories, "are_numbers": label in roles.numbers}
        labels = read_labels(label, settings, **declared)
        check_fits_loss(roles, labels, settings)
        return labels

    def _other_parts(self, features: Sequence[Column]) -> dict[str, tuple[Column, list[Column]]]:
        """The label and the features of each."""
        found = {}
        for part, table in self._others.items():
            label, *columns = find_again(table, self._header, [each.place for each in (self._roles.label, *features)])
            names = self._roles.label.cells.texts if self._roles.label.is_short_text else None
            prepare_like(table, label, columns, decimal=self._train.decimal, class_names=names)
            found[part] = label, columns
        return found

    def _raw(self, xs: Mapping[str, Array], labels: Labels, other_labels: Mapping[str, Column]) -> RawData:
        roles, trained = self._roles, self._labelled_as
        parts = {"train": (xs["train"], labels.values)}
        for part, column in other_labels.items():
            if trained is None:
                parts[part] = xs[part], read_labels_as(column, labels.names, are_quantities=labels.are_quantities)
            else:
                parts[part] = xs[part], _labels_as_trained(column, trained)
        owners = None if roles.client is None else read_names(roles.client)
        tables = {"train": self._train, **self._others}
        warnings = [f"{table.where}: {warning}" for table in tables.values() for warning in table.warnings]
        return RawData(
            parts["train"],
            parts.get("test"),
            owners=None if owners is None else owners.values,
            test_owners=None if owners is None else self._test_owners(owners),
            validation=parts.get("validation"),
            classes=len(labels.names or ()) if trained is None else trained.outputs,
            class_names=labels.names,
            owner_names=None if owners is None else owners.names,
            y_scaling=None if trained is None else _scaling_of(trained.y_scaling),
            notes=(*(_notes.table_note(*each) for each in tables.items()), *_notes.role_notes(roles, labels, owners)),
            warnings=(*warnings, *_notes.assumption_warnings(roles), *self._warnings),
        )

    def _test_owners(self, owners: Labels) -> Array | None:
        """If the test file names the same clients."""
        table, client = self._others.get("test"), self._roles.client
        if table is None or client is None or (client.name and table.has_header and not table.named(client.name)):
            return None
        [column] = find_again(table, self._header, [client.place])
        return read_names(column).values if set(column.cells.texts) == set(owners.names or ()) else None

    def _build(self, raw: RawData) -> Dataset:
        settings = self._settings
        shares: dict[str, Any] = {"test_share": settings.test_share, "validation_share": settings.validation_share}
        for_test = None if self._hold_out is None else self._hold_out.result()
        dataset = build(raw, self._train.where, seed=settings.seed, for_test=for_test, **shares)
        if self._labelled_as is not None:
            return dataset
        ys = [y for y in (dataset.train_y, dataset.test_y, dataset.val_y) if y is not None]
        return dataclasses.replace(dataset, y_scaling=standardize(*ys))

    def _load_whole_inputs(self, column: Column, labels: Labels) -> Dataset:
        others = self._other_parts([column])
        xs = read_inputs([column, *(columns[0] for _, columns in others.values())], self._settings)
        other_labels = {part: label for part, (label, _) in others.items()}
        raw = self._raw(dict(zip(("train", *others), xs, strict=True)), labels, other_labels)
        kind = "images" if holds_images(column) else "arrays"
        raw = dataclasses.replace(
            raw, notes=(*raw.notes, f"{kind}: {column.title}, of {format_shape(xs[0].shape[1:])}")
        )
        if holds_images(column):
            return self._build(dataclasses.replace(raw, scale=255.0))
        return self._build(adapt_inputs(raw, self._train.where, self._settings))

    def _load_features(
        self, numbers: list[Column], categories: list[Column], labels: Labels, saved: Columns | None
    ) -> Dataset:
        settings, trained = self._settings, self._trained
        others = self._other_parts([*numbers, *categories])
        # The rows are held out by their numbers, so that what is fitted sees only those that are left.
        numbered = {part: np.arange(len(table)) for part, table in {"train": self._train, **self._others}.items()}
        raw = self._raw(numbered, labels, {part: label for part, (label, _) in others.items()})
        cells, dataset = Cells.read(numbers, categories), self._build(raw)
        rows = {"train": dataset.train_x, "test": dataset.test_x, "validation": dataset.val_x}
        scaling: Scaling | None
        shape: Sequence[int] | None
        if saved is None or trained is None:
            columns, scaling = fit(cells, numbers, self._roles.label, dataset.train_x)
            side = None if self._roles.numbers else cells.image_side(numbers, by_any_name=settings.is_first_release)
            shape = None if side is None else (1, side, side)
            scaling = None if settings.is_first_release else scaling
        else:
            columns, scaling = saved, _scaling_of(trained.x_scaling)
            shape = trained.input_shape if trained.input_dtype == "uint8" else None
        encoders = dict.fromkeys(rows, Encoder(cells, columns, scaling, self._train.where))
        encoders |= {part: _encoder(features, columns, scaling) for part, (_, features) in others.items()}
        xs = {
            part: encoders[part].floats(chosen) if shape is None else encoders[part].pixels(chosen, shape)
            for part, chosen in rows.items()
            if chosen is not None
        }
        if shape is not None:
            seen = xs.values() if settings.is_first_release else [xs["train"]]
            scale = trained.scale if trained is not None else float(max(1, *(x.max() for x in seen)))
            details: dict[str, Any] = {"scale": scale}
            notes = [_notes.pixel_note(numbers, shape, scale)]
        else:
            scaling = standardize(*xs.values()) if settings.is_first_release else scaling
            details = {"x_scaling": scaling, "feature_names": columns.input_names() if any(columns.header) else None}
            notes = _notes.feature_notes(columns)
            notes += [line for encoder in dict.fromkeys(encoders.values()) for line in encoder.unseen()]
        return dataclasses.replace(
            dataset,
            train_x=xs["train"],
            test_x=xs["test"],
            val_x=xs.get("validation"),
            columns=None if settings.is_first_release else columns,
            notes=(*dataset.notes, *notes),
            **details,
        )


def _read(tables: Tables, part: str, settings: Settings, header: Sequence[str]) -> Table:
    known = {*likely_names(settings), *(normalize_name(name) for name in header if name and not is_number(name))}
    return read_table(*tables.parts[part], settings, known)


def _header_of(info: ModelInfo | None) -> Sequence[str]:
    return () if info is None else (info.columns["header"] if info.columns else info.feature_names or ())


def _places(columns: Columns) -> list[int]:
    return [*(each.place for each in columns.numbers), *(each.place for each in columns.categories)]


def _encoder(features: Sequence[Column], columns: Columns, scaling: Scaling | None) -> Encoder:
    cells = Cells.read(features[: len(columns.numbers)], features[len(columns.numbers) :])
    return Encoder(cells, columns, scaling, features[0].table.where)


def _scaling_of(saved: Sequence[Any] | None) -> Scaling | None:
    return None if saved is None else (np.array(saved[0], np.float32), np.array(saved[1], np.float32))


def _labels_as_trained(column: Column, info: ModelInfo) -> Array:
    y = read_labels_as(column, info.class_names, are_quantities=info.y_scaling is not None)
    if (scaling := _scaling_of(info.y_scaling)) is not None:
        return (y - scaling[0]) / scaling[1]
    if y.max() >= info.outputs:
        raise column.error(int(np.argmax(y)), f"none of the model's classes, 0 to {info.outputs - 1}")
    return y
