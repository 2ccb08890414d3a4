"""Writing flat rows as Parquet."""

from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from mivolo_jax.files import escape_surrogates
from mivolo_jax.inference.person import TOP_CLASS_COUNT
from mivolo_jax.spec import Spec

_INTEGER_COLUMNS = ("person_index", "frame", "track", "first_frame", "last_frame", "frames")
_TEXT_COLUMNS = (
    "image",
    "error",
    "gender",
    *(f"label_{rank}" for rank in range(1, TOP_CLASS_COUNT + 1)),
)


def make_schema(columns: Sequence[str], spec: Spec) -> pa.Schema:
    """Return the schema of rows with `columns`. It does not depend on any row's values.

    Args:
        columns: The column names, such as those of `rows.list_columns`.
        spec: The model's `Spec`. Its class outputs are strings, and its numeric outputs float64.
    """
    type_by_column = dict.fromkeys(_INTEGER_COLUMNS, pa.int64())
    type_by_column |= dict.fromkeys(_TEXT_COLUMNS, pa.string())
    for target in spec.outputs:
        type_by_column[target.name] = pa.string() if target.classes else pa.float64()
    return pa.schema([(name, type_by_column.get(name, pa.float64())) for name in columns])


def make_table(rows: Sequence[Mapping[str, Any]], schema: pa.Schema) -> pa.Table:
    """Return `rows` as a table with `schema`, with null for a missing key."""
    arrays = []
    for field in schema:
        name = field.name
        values = [row.get(name) for row in rows]
        if field.type == pa.string():  # Parquet text must be valid UTF-8.
            values = [text and escape_surrogates(text) for text in values]
        arrays.append(pa.array(values, field.type))
    return pa.Table.from_arrays(arrays, schema=schema)


def write_tables(file: IO[bytes], tables: Iterable[pa.Table], schema: pa.Schema) -> None:
    """Write `tables`, which have `schema`, to `file` as the row groups of a Parquet file."""
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for table in tables:
            if table.num_rows:
                writer.write_table(table)
