"""A CSV parser that accepts spreadsheet exports: several delimiters, title rows and empty rows."""

import csv
import io
import logging
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence

from mivolo_jax.data.csv.text_files import read_text
from mivolo_jax.errors import UserError
from mivolo_jax.files import PathLike, unescape_cell

log = logging.getLogger(__name__)

# Lowercase cell values that mean "no value".
MISSING_VALUES = frozenset({"", "nan", "na", "n/a", "#n/a", "none", "null", "-", "?", "unknown"})

_AMBIGUOUS_COMMA_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")  # 1,070 is 1070 or 1.07
_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE_NUMBER = 50
_MAX_HEADER_LENGTH = 65536  # characters; below the csv module's field size limit

# The words, in several languages, with which spreadsheets label a row of totals or averages.
_SUMMARY_WORD_PATTERN = (
    "totals?|subtotals?|sum|summary|count|average|avg|mean|median|overall|gesamt"
    "|gesamtergebnis|summe|ergebnis|mittelwert|totale|totaal|totalt|somme|moyenne|razem"
    "|toplam|итого|всего|合计|总计|合計|總計|総計|합계"
)
# Matches labels such as "Total", "Grand total:", "Total (12 images)", and "a.jpg Average".
_SUMMARY_LABEL_PATTERN = re.compile(
    rf"(?:grand |sub[ -]|\S+\.\w+ )?(?:{_SUMMARY_WORD_PATTERN})"
    r"(?: (?:all|count|rows|images|files|faces|votes|g[eé]n[eé]ral))?\s*(?::[^.]*|\([^)]*\):?)?",
    re.IGNORECASE,
)
_MARKUP_FORMAT_BY_FIRST_CHARACTER = {"{": "JSON", "[": "JSON", "<": "XML or HTML"}


def normalize_column_name(text: str) -> str:
    """Return `text` in lowercase NFKC form, with underscores for whitespace and hyphens."""
    return re.sub(r"[\s\-]+", "_", unicodedata.normalize("NFKC", text).strip().lower())


def make_line_error(path: PathLike, line_number: int, message: str) -> UserError:
    """Return an error that prefixes `message` with the file's `path` and `line_number`."""
    return UserError(f"{path}, line {line_number}: {message}.")


def is_missing(text: str) -> bool:
    """Return whether the cell `text` is in `MISSING_VALUES` or is the number -1."""
    return text.lower() in MISSING_VALUES or text in ("-1", "-1.0", "-1,0")


def parse_number(text: str) -> float | None:
    """Parse a cell as a finite number with a decimal point or a decimal comma.

    Args:
        text: The cell.

    Returns:
        The number, or None if `text` is in `MISSING_VALUES`.

    Raises:
        ValueError: `text` is invalid. The message is a clause for `CsvTable.parse_cell`.
    """
    if text.lower() in MISSING_VALUES:
        return None
    if _AMBIGUOUS_COMMA_PATTERN.fullmatch(text):
        raise ValueError(
            "where the comma could be a decimal or a thousands separator. Use a decimal point"
        )
    try:
        value = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError("which is not a number")
    return value


class CsvTable:
    """A delimited text file. Iterating yields each row as a dict, and can be repeated.

    The header is the first line that has all required columns under one of the supported
    delimiters. Earlier lines, empty rows, repeated headers and summary rows such as
    "Total" are ignored.

    Attributes:
        path: The file.
        columns: The normalized column names, with aliases replaced by canonical names.
        original_names: The alias in the file, by canonical name, for each renamed column.
        line_number: The 1-based line of the row that was read last.
    """

    def __init__(
        self,
        path: PathLike,
        required_columns: Sequence[str | tuple[str, ...]],
        aliases: Mapping[str, str] | None = None,
        text: str | None = None,
    ) -> None:
        """Read the file and find its header.

        Args:
            path: A UTF-8 text file.
            required_columns: Column names. A tuple requires any one of its names. The first
                entry is the key column, which identifies a row, for example by its image name.
            aliases: Maps an alias to its canonical name. An alias is left unchanged if the file
                also has the canonical name.
            text: The table, if the caller has converted `path` from another format.

        Raises:
            UserError: There is no header, or it has a duplicate column.
        """
        self.path = path
        self._stream = io.StringIO(read_text(path) if text is None else text)
        requirements = [(name,) if isinstance(name, str) else name for name in required_columns]
        header = self._find_header(requirements, aliases or {})
        self._header_line_number, self._delimiter, self._header_cells = header
        header_names = list(map(_parse_header_cell, self._header_cells))
        self._first_row_offset = self._stream.tell()
        self.columns, self.original_names = _apply_aliases(header_names, aliases or {})
        self.line_number = self._header_line_number
        self._key_column_indices = [
            index for index, name in enumerate(self.columns) if name in requirements[0]
        ]
        self._logged_summary_line_numbers: set[int] = set()
        for name in self.columns:
            if name and self.columns.count(name) > 1:
                raise UserError(f"{path} has two columns named {name!r}. Rename one.")

    def _find_header(
        self, requirements: Sequence[tuple[str, ...]], aliases: Mapping[str, str]
    ) -> tuple[int, str, list[str]]:
        """Read through the header, and return its line number, delimiter and cells."""
        longest_header_candidate: list[str] = []
        for line_number in range(1, _MAX_HEADER_LINE_NUMBER + 1):
            line = self._stream.readline()
            if not line:
                break
            for delimiter in _DELIMITERS:
                cells = _split_header_line(line, delimiter)
                names = list(map(_parse_header_cell, cells))
                columns, _ = _apply_aliases(names, aliases)
                if all(set(alternatives) & set(columns) for alternatives in requirements):
                    return line_number, delimiter, cells
                non_empty_names = [name for name in names if name]
                longest_header_candidate = max(longest_header_candidate, non_empty_names, key=len)

        self._stream.seek(0)
        first_character = self._stream.read(_MAX_HEADER_LENGTH).lstrip()[:1]
        if format_name := _MARKUP_FORMAT_BY_FIRST_CHARACTER.get(first_character):
            raise UserError(f"{self.path} is {format_name}, not a table. Convert it to CSV.")
        required_names = ", ".join(alternatives[0] for alternatives in requirements)
        actual_names = ", ".join(longest_header_candidate)[:300] or "none"
        raise UserError(
            f"{self.path} has no header row with the columns {required_names} in its first "
            f"{_MAX_HEADER_LINE_NUMBER} lines. Its columns are: {actual_names}. The "
            "supported delimiters are comma, semicolon, tab and vertical bar."
        )

    def __iter__(self) -> Iterator[dict[str, str]]:
        self._stream.seek(self._first_row_offset)
        reader = csv.reader(
            self._stream, delimiter=self._delimiter, skipinitialspace=True, strict=True
        )
        columns = self.columns
        column_count = len(columns)
        # A row can omit the cells of trailing unnamed columns.
        min_cell_count = max(index for index, name in enumerate(columns) if name) + 1
        try:
            for cells in reader:
                self.line_number = self._header_line_number + reader.line_num
                cells = list(map(str.strip, cells))
                if not any(cells) or self._is_repeated_header(cells):
                    continue
                if self._detect_summary_row(cells):
                    continue
                if len(cells) < min_cell_count or any(cells[column_count:]):
                    raise self.make_error(
                        f"{len(cells)} cells for {column_count} columns: {cells!r:.200}. Write one "
                        f"cell per column, and quote values that contain {self._delimiter!r}"
                    )
                yield dict(zip(columns, cells, strict=False))
        except csv.Error as error:
            raise self.make_error(f"the next row is not valid CSV ({error})") from error

    def _is_repeated_header(self, cells: list[str]) -> bool:
        """Return whether `cells` repeat the header, as they do in concatenated files."""
        header = self._header_cells
        # The first comparison is a fast path. The first cell can start with a byte order mark.
        return cells[-1] == header[-1] and [cells[0].lstrip("\ufeff"), *cells[1:]] == header

    def _detect_summary_row(self, cells: list[str]) -> bool:
        """Return whether `cells` are a summary row, and log each such row once."""
        # A label such as "Total" is in the key column, or else in the first non-empty cell.
        for index in self._key_column_indices:
            if index < len(cells) and cells[index]:
                label = cells[index]
                if label.lower() not in MISSING_VALUES:
                    break
        else:
            label = next(filter(None, cells))
        if not _SUMMARY_LABEL_PATTERN.fullmatch(label):
            return False
        if self.line_number not in self._logged_summary_line_numbers:
            self._logged_summary_line_numbers.add(self.line_number)
            log.info("%s, line %d: ignored the summary row %r", self.path, self.line_number, label)
        return True

    def make_error(self, message: str) -> UserError:
        """Return an error that prefixes `message` with the path and the current line number."""
        return make_line_error(self.path, self.line_number, message)

    def parse_cell[T](self, row: Mapping[str, str], column: str, parser: Callable[[str], T]) -> T:
        """Parse one cell of the current row.

        Args:
            row: The row that was read last.
            column: The column name. A column that the table does not have is parsed as "".
            parser: Converts the text. The message of its `ValueError` is a clause such as "which is
                not a number", which is appended to "age is 'x', " in the `UserError`.

        Returns:
            The result of `parser`.
        """
        text = row.get(column, "")
        try:
            return parser(text)
        except ValueError as error:
            raise self.make_error(f"{column} is {text!r}, {error}") from error


def _split_header_line(line: str, delimiter: str) -> list[str]:
    reader = csv.reader([line[:_MAX_HEADER_LENGTH]], delimiter=delimiter, skipinitialspace=True)
    return list(map(str.strip, next(reader)))


def _parse_header_cell(cell: str) -> str:
    return normalize_column_name(unescape_cell(cell))


def _apply_aliases(
    names: Sequence[str], aliases: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Return `names` with `aliases` replaced, and a map from each new name to its alias."""
    columns = list(names)
    original_names = {}
    for alias, canonical_name in aliases.items():
        if alias in columns and canonical_name not in columns:
            columns[columns.index(alias)] = canonical_name
            original_names[canonical_name] = alias
    return columns, original_names
