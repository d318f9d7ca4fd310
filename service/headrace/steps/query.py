"""Binds expressions to features, and works them all out for a batch in one call of DuckDB."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa

from headrace.errors import SchemaError
from headrace.features.batch import Batch, Layout
from headrace.features.feature import DType, Feature, FeatureSet, LogicalType
from headrace.features.from_arrow import ArrowImporter, flags_of, in_one_piece, validity_of
from headrace.features.gather import null_rows
from headrace.features.naming import FieldPath
from headrace.kernels.jit import Flags
from headrace.steps.columns import SqlColumns
from headrace.steps.engine import Complaint, Rows, connect, quoted
from headrace.steps.expression import SELECT, Expression, is_clock_or_session, not_of_its_row
from headrace.text import did_you_mean

_VIEW = "batch"
_PLACEHOLDER = "headrace row"  # Arrow rows without a column have no length.

_INTEGERS = (
    "tinyint",
    "smallint",
    "integer",
    "bigint",
    "hugeint",
    "utinyint",
    "usmallint",
    "uinteger",
    "uhugeint",
)
# By DuckDB's type: the type that it is cast to, and the feature's.
_TYPES: dict[str, tuple[str, DType, LogicalType | None]] = {
    **dict.fromkeys(_INTEGERS, ("BIGINT", DType.INT64, None)),
    "ubigint": ("UBIGINT", DType.INT64, None),  # It keeps its bits, as a uint64 of a schema does.
    **dict.fromkeys(("double", "decimal"), ("DOUBLE", DType.FLOAT64, None)),
    **dict.fromkeys(("varchar", "enum", "uuid"), ("VARCHAR", DType.BYTES, LogicalType.TEXT)),
    **dict.fromkeys(
        ("timestamp_s", "timestamp_ms"), ("TIMESTAMP_MS", DType.INT64, LogicalType.LOCAL_TIMESTAMP_MILLIS)
    ),
    "boolean": ("BOOLEAN", DType.INT64, LogicalType.BOOLEAN),
    "float": ("FLOAT", DType.FLOAT32, None),
    "blob": ("BLOB", DType.BYTES, None),
    "date": ("DATE", DType.INT64, LogicalType.DATE),
    "time": ("TIME", DType.INT64, LogicalType.TIME_MICROS),
    "timestamp": ("TIMESTAMP", DType.INT64, LogicalType.LOCAL_TIMESTAMP_MICROS),
    "timestamp_ns": ("TIMESTAMP_NS", DType.INT64, LogicalType.LOCAL_TIMESTAMP_NANOS),
    "timestamp with time zone": ("TIMESTAMPTZ", DType.INT64, LogicalType.TIMESTAMP_MICROS),
    "timestamptz_ns": ("TIMESTAMPTZ", DType.INT64, LogicalType.TIMESTAMP_MICROS),
}


class _Step(NamedTuple):
    expression: Expression
    name: str | None
    """Of the feature that it adds. None for a condition."""
    sql_type: str
    uses: frozenset[str]
    """The names of the inputs and the added features that it reads."""


class Results(NamedTuple):
    added: Batch
    holds: dict[str, Flags]
    """By the key of each condition, the rows in which it is true."""
    fails: dict[str, Flags]
    """By the key of each expression that fails somewhere, in their order, the rows in which it does."""
    uncaught: set[str]
    """The keys of those with a failure that TRY does not catch."""


def used_features(expression: Expression, names: Sequence[str]) -> Iterator[str]:
    """As SQL does, it ignores case, unless a name matches exactly. Of several, the last counts."""
    by_lower_case = {name.lower(): name for name in names}
    for parts in expression.names:
        first, whole = parts[0], ".".join(parts)
        if len(parts) > 1 and whole in names:
            raise expression.error(f"put a name with a dot in double quotes: {_in_yaml(whole)}")
        if first.lower() in by_lower_case:
            yield first if first in names else by_lower_case[first.lower()]
        elif is_clock_or_session(first) and not did_you_mean(first, names):
            raise expression.error(not_of_its_row(first))
        elif first.lower() not in expression.parameters:
            raise expression.error(f"there is no feature {whole!r}{_hint(whole, names)}")


def _in_yaml(name: str) -> str:
    return f"{quoted(name)}. If the expression starts with it, YAML needs single quotes around the whole"


def _hint(name: str, names: Sequence[str]) -> str:
    if hyphenated := next(
        (each for each in names if each.startswith(f"{name}-") and "-present" not in each), ""
    ):
        return f"; put a name with a hyphen in double quotes: {_in_yaml(hyphenated)}"
    if name.startswith("kafka"):
        return "; for Kafka's own, set features.metadata, features.headers or key"
    return did_you_mean(name, names) or "; if it is text, put it in single quotes"


class RowQuery:
    """For one thread at a time. Each expression sees the features that those before it add."""

    def __init__(
        self,
        source: str,
        available: FeatureSet,
        adds: Mapping[str, Expression],
        conditions: Sequence[Expression],
    ) -> None:
        """`source` starts a warning. Raises ConfigError for a mistake in an expression."""
        named = [*adds.items(), *((None, each) for each in conditions)]
        uses, self.inputs = _resolve(available, named)
        self._converter = SqlColumns(self.inputs, source, kept=self.inputs.names)
        self._connection, self._rows = connect(), Rows(self._trial_rows())
        self._connection.register(_VIEW, self._rows)
        self._steps: list[_Step] = []
        added: list[Feature] = []
        for (name, expression), used in zip(named, uses, strict=True):
            sql_type, features = self._bind(name, expression, used)
            self._steps.append(_Step(expression, name, sql_type, used))
            added += features
            try:
                self.added = FeatureSet(added)
            except SchemaError as clash:
                raise expression.error(str(clash)) from None
        self._importer = ArrowImporter(self.added, self.added)
        self._query = self._connection.sql(self._select(self._steps))

    def run(self, batch: Batch) -> Results:
        """The batch holds the `inputs`."""
        uncaught: dict[type, tuple[str, Any]] = {}
        tables = list(self._evaluate(self._with_length(self._converter.convert(batch), len(batch)), uncaught))
        values, holds, fails = {}, {}, {}
        for step, column in zip(self._steps, pa.concat_tables(tables).columns, strict=True):
            results = in_one_piece(column)
            key, value = step.expression.key, results.field(0)
            if results.null_count:
                fails[key] = ~validity_of(results)
            if step.name is None:
                holds[key] = flags_of(value) & validity_of(value)
            else:
                values[step.name] = value
        return Results(
            self._importer.convert(values, len(batch)), holds, fails, {key for key, _ in uncaught.values()}
        )

    def _evaluate(self, rows: Any, uncaught: dict[type, tuple[str, Any]]) -> Iterator[Any]:
        """Tables with a struct for each step, which is null where the step fails.

        TRY catches the usual errors. For the rest, such as an unknown time zone, it halves the rows.
        `uncaught` gains, for each type of error, the key that is to blame and a row that says so.
        """
        self._rows.rows = rows
        try:
            yield self._query.to_arrow_table()
        except duckdb.Error as error:
            if not len(rows):
                raise
            if len(rows) > 1:
                yield from self._evaluate(rows.slice(0, len(rows) // 2), uncaught)
                yield from self._evaluate(rows.slice(len(rows) // 2), uncaught)
                return
            if type(error) not in uncaught:
                failing = self._first_to_raise()
                uncaught[type(error)] = failing.key, self._failed_row(failing)
            yield uncaught[type(error)][1]

    def _first_to_raise(self) -> Expression:
        for count, step in enumerate(self._steps, 1):
            try:
                self._connection.sql(self._select(self._steps[:count])).to_arrow_table()
            except duckdb.Error:
                return step.expression
        return self._steps[-1].expression

    def _failed_row(self, failing: Expression) -> Any:
        """Conditions hold in it, so that no step drops the row before its failure counts."""
        columns = [
            f"{{'value': {'true' if step.name is None else 'NULL'}::{step.sql_type}}}"
            if step.expression is not failing
            else f"NULL::STRUCT(value {step.sql_type})"
            for step in self._steps
        ]
        named = (f"{column} AS {_alias(index)}" for index, column in enumerate(columns))
        return self._connection.sql(f"SELECT {', '.join(named)}").to_arrow_table()

    def _bind(
        self, name: str | None, expression: Expression, used: frozenset[str]
    ) -> tuple[str, list[Feature]]:
        """Return the type to cast it to, and its features."""
        types = {each.name: each.sql_type for each in self._steps if each.name}
        columns = [
            f"NULL::{types[each]} AS {quoted(each)}" if each in types else quoted(each) for each in used
        ]
        sql = f"{SELECT}{expression.text}\nFROM (SELECT {', '.join(columns) or 1} FROM {_VIEW})"
        try:
            query = self._connection.sql(sql)
            self._connection.sql(f"{sql} WHERE false").to_arrow_table()  # It compiles regular expressions.
        except duckdb.Error as error:
            raise expression.error(Complaint.of(error).text) from None
        try:
            query.to_arrow_table()
        except duckdb.Error as error:
            if _is_sure_to_recur(error, expression):
                raise expression.error(Complaint.of(error).text) from None
        if name is None and query.types[0].id != "boolean":
            raise expression.error(f"it gives {query.types[0]}, and a condition must give true or false")
        return ("BOOLEAN", []) if name is None else _features(expression, FieldPath(name), query.types[0])

    def _select(self, steps: Sequence[_Step]) -> str:
        """Steps share a SELECT until one needs what another adds."""
        visible = {name: quoted(name) for name in self.inputs.names}
        query, results, new = _VIEW, list[str](), dict[str, str]()
        for index, step in enumerate(steps):
            if step.uses & new.keys():
                inner = ", ".join([*visible.values(), *results])
                visible |= new
                results, new = [_alias(each) for each in range(index)], {}
                query = (
                    f"(SELECT {', '.join([*visible.values(), *results])} FROM (SELECT {inner} FROM {query}))"
                )
                visible = {name: quoted(name) for name in visible}
            value = f"CAST({step.expression.sql} AS {step.sql_type})"
            results.append(f"TRY(struct_pack(value := {value})) AS {_alias(index)}")
            if step.name:
                new[step.name] = f"{_alias(index)}.value AS {quoted(step.name)}"
        return f"SELECT {', '.join(results)} FROM {query}"

    def _trial_rows(self) -> Any:
        """A row of nulls, and one of zeros."""
        rows = null_rows(Layout(self.inputs), 2)
        for feature in self.inputs:
            if feature.is_mask and not feature.levels:
                rows.cells(feature.name)[1] = True
        return self._with_length(self._converter.convert(rows), len(rows))

    def _with_length(self, rows: Any, length: int) -> Any:
        return rows if len(self.inputs) else pa.RecordBatch.from_arrays([pa.nulls(length)], [_PLACEHOLDER])


def _is_sure_to_recur(error: duckdb.Error, expression: Expression) -> bool:
    """Whether an error on made-up rows is for a bad constant, such as '2026-13-01', or an impossible cast."""
    text, position = Complaint.of(error)
    if isinstance(error, duckdb.NotImplementedException):  # As for a time zone. It quotes the name.
        return any(name in expression.text for name in re.findall("'[^']+'", text))
    return position in expression.constant_positions or text.startswith("Unimplemented type for cast")


def _alias(index: int) -> str:
    return quoted(f"headrace step {index}")


def _resolve(
    available: FeatureSet, named: Sequence[tuple[str | None, Expression]]
) -> tuple[list[frozenset[str]], FeatureSet]:
    """Return the names that each expression uses, and the features that they use between them."""
    names, added, inputs, uses = available.names, list[str](), set[str](), list[frozenset[str]]()
    for name, expression in named:
        uses.append(frozenset(used_features(expression, [*names, *added])))
        inputs |= uses[-1].difference(added)
        added += [name] if name else []
        seen: dict[str, str] = {}
        for each in sorted({*available.subset(inputs).names, *added}):
            if seen.setdefault(each.lower(), each) != each:
                twins = f"{seen[each.lower()]!r} from {each!r}"
                raise expression.error(f"SQL cannot tell {twins}; give one of them another name")
    return uses, available.subset(inputs)


def _features(expression: Expression, path: FieldPath, sql_type: Any) -> tuple[str, list[Feature]]:
    """Any value in SQL may be null, so each has a mask."""
    if sql_type.id in ("list", "array"):
        item_type, features = _features(expression, path.present().items(), sql_type.children[0][1])
        return f"{item_type}[]", [path.mask_feature(), *features]
    if sql_type.id not in _TYPES:
        remedy = "Use epoch(...) for its seconds" if sql_type.id == "interval" else "Cast it"
        raise expression.error(f"it gives {sql_type}, which cannot be a feature. {remedy}")
    cast, dtype, logical_type = _TYPES[sql_type.id]
    return cast, [path.mask_feature(), path.present().feature(dtype, logical_type)]
