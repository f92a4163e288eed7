"""Choosing what each column of a click log is for: as the flags or a schema say, or by inference
from the first rows. Whatever is a guess is recorded with its reason."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from forerun.data.clicks import names, times
from forerun.data.clicks.kinds import ColumnSample, Kind
from forerun.data.clicks.libsvm import LibsvmLog
from forerun.data.clicks.logs import LogFile, find_column, format_names, open_log, require_column
from forerun.data.clicks.readers import CRITEO_CATEGORICAL, CRITEO_DENSE
from forerun.data.clicks.schema import MAX_VECTOR_WIDTH, Columns, read_schema
from forerun.data.tabular import NoRowsError, fold_name
from forerun.files.errors import UserError
from forerun.settings.dlrm import AUTO, ColumnSettings

_INDEX_COLUMN = re.compile(r"|Unnamed: \d+|__index_level_\d+__")  # as pandas leaves one behind
_SAMPLE_ROWS = 20_000
_ROWS_TO_EXPECT_BOTH_LABELS = 1000


def infer_columns(
    paths: Sequence[Path], settings: ColumnSettings, parent: Columns | None = None
) -> tuple[Columns, list[str]]:
    """Choose the columns from the first file that has rows."""
    for path in paths[:-1]:
        with suppress(NoRowsError):
            return choose_columns(path, settings, parent)
    return choose_columns(paths[-1], settings, parent)


def choose_columns(
    path: Path, settings: ColumnSettings, parent: Columns | None = None
) -> tuple[Columns, list[str]]:
    """Return the chosen columns and the unused ones. A branch keeps the features of its `parent`,
    but may order, weight or group its rows by other columns."""
    known = read_schema(settings.schema) if settings.schema else parent
    if known is None:
        labels = [settings.label_column] if settings.label_column else [*names.LABELS, "rating"]
        log = open_log(path, [*labels, *settings.named_columns])
        columns = _Inference(log, settings).columns()
    else:
        log = open_log(path, [*known.names, *settings.named_columns])
        columns = _with_row_roles(known, log, settings)
    if parent and _model_inputs(columns) != _model_inputs(parent):
        what = f"{settings.schema} describes" if settings.schema else "--time_column would give"
        raise UserError(f"{what} other features than the model of --resume_from was trained on")
    if columns.time_format:
        times.check_format(columns.time_format)
    used = {find_column(log, name) for name in columns.names}
    return columns, [name for name in log.names if name and name not in used]


def _model_inputs(columns: Columns) -> object:
    separators = list(map(columns.separator_of, columns.categorical))
    return columns.dense, columns.vectors, columns.tables, separators, columns.mean_pooled


def _with_row_roles(columns: Columns, log: LogFile, settings: ColumnSettings) -> Columns:
    for role in ("time", "weight", "user"):
        name = settings.given.get(f"{role}_column", AUTO)
        if name != AUTO and fold_name(name or "") != fold_name(getattr(columns, role) or ""):
            changes: dict[str, Any] = {role: name and require_column(log, name)}
            if role == "time":
                changes["time_format"] = None
            columns = replace(columns, **changes)
    time_format = settings.time_format or columns.time_format
    if columns.time and not time_format:
        time_format = _named_time_format(_Sample(log)[require_column(log, columns.time)], log)
    return replace(columns, time_format=time_format)


class _Sample(dict[str, ColumnSample]):
    """The first rows of each named column."""

    def __init__(self, log: LogFile, without: Sequence[str] = ()) -> None:
        wanted = [require_column(log, name) for name in log.names if name and name not in without]
        if (block := next(log.blocks(wanted or log.names[:1]), None)) is None:
            raise NoRowsError("has no rows", log.path)
        self.block = block = replace(block, cells=block.cells[:_SAMPLE_ROWS])
        for name in wanted:
            is_dictionary = pa.types.is_dictionary(block.cells[name].type)
            self[name] = ColumnSample(name, block.column(name), is_dictionary=is_dictionary)


def _named_time_format(column: ColumnSample, log: LogFile) -> str:
    formats = times.find_formats(column.examples, names_an_hour="hour" in column.words)
    if len(formats) == 1 or (not formats and column.is_numeric):
        return formats[0] if formats else times.NUMBER
    example = repr(column.examples[0][:40]) if column.distinct else "nothing"
    choice = " or ".join(map(repr, formats)) or "with a pattern such as '%d %b %Y'"
    raise UserError(
        f"column {column.name!r} holds {example}; give --time_format {choice}", log.path
    )


class _Inference:
    """The flags take their columns first. Each of the other roles then takes from the rest."""

    def __init__(self, log: LogFile, settings: ColumnSettings) -> None:
        self._log, self._settings = log, settings
        self._dense = self._spelled(settings.dense_columns)
        self._categorical = self._spelled(settings.categorical_columns)
        self._sample = _Sample(log, without=self._spelled(settings.ignored_columns))
        named = self._spelled(settings.named_columns)
        self._rest = {
            name: column
            for name, column in self._sample.items()
            if name not in named and not _INDEX_COLUMN.fullmatch(name)
        }
        self._guesses: dict[str, str] = {}
        self._is_criteo = set(log.names) >= {*CRITEO_DENSE, *CRITEO_CATEGORICAL}

    def columns(self) -> Columns:
        settings = self._settings
        label, threshold = self._label()
        weight = self._weight()
        if not self._is_criteo and not isinstance(self._log, LibsvmLog):
            self._leave_out_outcomes(label, 0.5 if threshold is None else threshold)
        time, time_format = self._time()
        time_features = self._time_features(time, time_format)
        for name, column in self._rest.items():
            self._note_unread_time(column, has_time=bool(time))
            self._add_feature(name, column)
        vectors = {name: width for name in self._dense if (width := self._vector_width(name))}
        if not (self._categorical or time_features or vectors):
            cause = "has no column that looks categorical; name some with --categorical_columns"
            raise UserError(cause, self._log.path, self._log.header_line)

        separators = {name: self._separator(name) for name in self._categorical}
        return Columns(
            label,
            self._dense,
            self._categorical,
            settings.value_separator,
            pooling=settings.pooling,
            separators={
                n: each for n, each in separators.items() if each != settings.value_separator
            },
            vectors=vectors,
            label_threshold=threshold,
            time=time,
            time_format=time_format,
            time_features=time_features,
            weight=weight,
            user=self._user(),
            guesses=self._guesses,
        )

    def _spelled(self, wanted: Sequence[str] | None) -> list[str]:
        return [require_column(self._log, name) for name in wanted or ()]

    def _label(self) -> tuple[str, float | None]:
        given, threshold = self._settings.label_column, self._settings.label_threshold
        name = require_column(self._log, given) if given else self._find_label()
        self._rest.pop(name, None)
        column = self._sample[name]
        if threshold is None and column.holds_only(-1, 1) and not column.holds_only(1):
            return name, 1
        return name, threshold

    def _find_label(self) -> str:
        rest = self._rest
        for usual in names.LABELS:
            if (name := find_column(self._log, usual)) in rest:
                return str(name)
        flags = [name for name, each in rest.items() if each.holds_only(0, 1)]
        outcomes = [name for name in flags if names.is_binary_outcome(rest[name].words)]
        ratings = [name for name, each in rest.items() if names.is_rating(each.words)]
        flags = [name for name in flags if rest[name].distinct > 1]
        found = outcomes or ratings or flags
        if self._settings.label_threshold is not None:
            found = ratings
        if len(found) != 1:
            cause = f"has no column 'label' (found {format_names(found or self._log.names)})"
            raise UserError(
                f"{cause}; name one with --label_column", self._log.path, self._log.header_line
            )
        if not (outcomes or ratings):
            self._guesses[found[0]] = "the label, as the only column of 0s and 1s"
        return found[0]

    def _weight(self) -> str | None:
        if self._settings.weight_column != AUTO:
            given = self._settings.weight_column
            return given and require_column(self._log, given)
        for name, column in self._rest.items():
            if names.is_sample_weight(column.words) and column.is_numeric:
                del self._rest[name]
                return name
            if column.words == ["weight"] and column.is_numeric:
                self._guesses[name] = "a feature, though it may be for --weight_column"
        return None

    def _user(self) -> str | None:
        if self._settings.user_column != AUTO:
            given = self._settings.user_column
            return given and require_column(self._log, given)
        users = (name for name in self._categorical if names.is_user(self._sample[name].words))
        return next(users, None)

    def _leave_out_outcomes(self, label: str, threshold: float) -> None:
        """What happened after the impression is unknown when the model is asked."""
        clicked = self._sample[label].numbers >= threshold
        is_alike = self._sample[label].distinct == 1
        if is_alike and len(clicked) >= _ROWS_TO_EXPECT_BOTH_LABELS:
            self._guesses[label] = (
                f"it is the same in the first {len(clicked):,} rows, so other outcomes are told "
                "only by their names"
            )
        for name, column in list(self._rest.items()):
            is_flag = names.is_binary_outcome(column.words) and column.is_flag
            if is_flag or (names.is_measured_outcome(column.words) and column.is_numeric):
                self._leave_out(name, "named like another outcome")
            elif column.follows_from(clicked):
                self._leave_out(name, "its values follow from the label")
            elif column.separates(clicked):
                self._guesses[name] = "a feature, though it alone gives the label away"

    def _leave_out(self, name: str, reason: str) -> None:
        self._guesses[name] = f"not used: {reason}"
        self._rest.pop(name, None)

    def _time(self) -> tuple[str | None, str | None]:
        given, given_format = self._settings.time_column, self._settings.time_format
        if given not in (None, AUTO):
            name = require_column(self._log, str(given))
            self._rest.pop(name, None)
            return name, given_format or _named_time_format(self._sample[name], self._log)
        if given is None or self._is_criteo:
            return None, None

        def is_candidate(column: ColumnSample) -> bool:
            is_counter = names.is_timestamp(column.words) and column.is_numeric
            is_readable = len(column.time_formats) == 1 or is_counter
            if given_format and names.is_event_time(column.words):
                is_readable = True
            return is_readable and not names.is_other_time(column.words)

        features = (self._sample[name] for name in (*self._dense, *self._categorical))
        candidates = list(filter(is_candidate, (*self._rest.values(), *features)))
        plain = [each for each in candidates if names.is_event_time(each.words)]
        if not plain and len(candidates) != 1:
            if given_format:
                raise UserError("--time_format needs a column; name one with --time_column")
            return None, None
        column = max(plain or candidates, key=lambda each: each.distinct)  # the finest
        if len(plain) != 1:
            self._guesses[column.name] = "the time of the row; --time_column names another"
        is_code = column.is_numeric and column.repeats and column.name in self._rest
        if is_code and self._settings.dense_columns is not None:
            self._add_categorical(column.name)  # The flag says that all the others are.
        self._rest.pop(column.name, None)
        return column.name, given_format or _named_time_format(column, self._log)

    def _note_unread_time(self, column: ColumnSample, *, has_time: bool) -> None:
        """Beside the row's time, a number under such a name is more likely a duration."""
        is_open = self._settings.time_column == AUTO and self._settings.categorical_columns is None
        if is_open and names.is_date(column.words) and not (has_time and column.is_numeric):
            reason = "a feature, since it was not read as a time; see --time_column, --time_format"
            self._guesses.setdefault(column.name, reason)

    def _time_features(self, time: str | None, time_format: str | None) -> list[str]:
        """`--categorical_columns` lists all the tables, unless `--time_column` asks for more."""
        is_listed = self._settings.categorical_columns and self._settings.time_column == AUTO
        if not (time and time_format) or is_listed:
            return []
        times.check_format(time_format)
        return times.read_times(self._sample.block, time, time_format).features(time_format)

    def _add_feature(self, name: str, column: ColumnSample) -> None:
        settings, is_sparse = self._settings, isinstance(self._log, LibsvmLog)
        if self._is_criteo and name in (*CRITEO_DENSE, *CRITEO_CATEGORICAL):
            kind = Kind(is_dense=name in CRITEO_DENSE)
        elif is_sparse or len(column.vector_lengths) == 1:
            kind = Kind(is_dense=not is_sparse or name.startswith("value"))
        elif reason := self._why_useless(column):
            self._guesses[name] = f"not used: {reason}"
            return
        else:
            kind = column.kind(self._separator(name))

        # A flag lists all the columns of its kind, so a column that it omits is of the other.
        is_dense = kind.is_dense or bool(kind.guess and settings.categorical_columns)
        if is_dense and settings.dense_columns is None:
            self._dense.append(name)
        elif column.vector_lengths or (is_dense and column.has_fractions and not column.repeats):
            self._guesses[name] = "not used: fractions, and not among --dense_columns"
        else:
            self._add_categorical(name)
        if kind.guess and settings.dense_columns is None and settings.categorical_columns is None:
            self._guesses.setdefault(
                name, f"{'dense' if is_dense else 'categorical'}: {kind.guess}"
            )

    def _add_categorical(self, name: str) -> None:
        if self._settings.categorical_columns is None:
            self._categorical.append(name)

    def _why_useless(self, column: ColumnSample) -> str | None:
        if len(column.time_formats) > 1:
            return "day and month cannot be told apart; see --time_column and --time_format"
        if column.time_formats:
            return "a time, whose values will not come again; see --time_column"
        if column.vector_lengths:
            return "lists of fractions that differ in length"
        separator = self._separator(column.name)
        if column.numbers_its_rows and not column.has_separator(separator):
            return "another value in every row"
        return None

    def _vector_width(self, name: str) -> int | None:
        lengths = set() if self._is_criteo else self._sample[name].vector_lengths
        cells = self._sample[name].cells
        if not lengths and pa.types.is_nested(cells.type):  # A flag has named a list of integers.
            lengths = {len(cell) for cell in cells[:100].to_pylist() if cell}
        if (width := max(lengths, default=None)) and width > MAX_VECTOR_WIDTH:
            cause = f"column {name!r} has {width:,} numbers, and the limit is {MAX_VECTOR_WIDTH:,}"
            raise UserError(cause, self._log.path)
        return width

    def _separator(self, name: str) -> str | None:
        usual = self._settings.value_separator
        if "value_separator" in self._settings.given or self._is_criteo:
            return usual
        separator = self._sample[name].separator(usual)
        if separator not in (usual, "^"):
            self._guesses.setdefault(name, f"several values, split at {separator!r}")
        return separator
