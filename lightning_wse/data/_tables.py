"""Rows of CSV and TSV files by number, as programs and spreadsheets write them. Memory holds only where rows start."""

import contextlib
import csv
import io
import itertools
import math
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lightning_wse.data._lists import parse_list

_LONGEST_CELL = 2**22
_HEADER_WITHIN = 20  # Lines. A title may stand above it.
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_TRUTH = {"false": 0.0, "true": 1.0}


class Row:
    """Whatever is wrong with a cell is a ValueError with the file and the row, counted as a spreadsheet does."""

    def __init__(self, path: Path, number: int, cells: dict[str, str], delimiter: str) -> None:
        self.path, self.cells = path, cells
        self._number, self._delimiter = number, delimiter

    @property
    def where(self) -> str:
        return f"{self.path}, row {self._number}"

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.where}: {problem}")

    def _value(self, text: str) -> float:
        """NaN if it is no number."""
        # Semicolons come from a country with decimal commas. Between tabs, 1,234 could be either.
        has_decimal_comma = self._delimiter == ";" or (self._delimiter == "\t" and not _THOUSANDS.fullmatch(text))
        plain = text.replace(",", ".") if has_decimal_comma else text
        return float(plain) if _NUMBER.fullmatch(plain) else _TRUTH.get(text.lower(), math.nan)

    def number(self, column: str) -> float:
        if not math.isfinite(value := self._value(text := self.cells[column].strip())):
            raise self.error(f"{column} is {text!r:.80}. Write a plain number, such as -1234.5.")
        return value

    def integer(self, column: str, below: int, advice: str = "") -> int:
        """``advice`` is for a cell that holds a word."""
        value = self._value(text := self.cells[column].strip())
        if not (value.is_integer() and 0 <= value < below):
            found, advice = (repr(text), advice) if math.isnan(value) else (text, "")
            raise self.error(f"{column} is {found:.80}, and must be a whole number from 0 to {below - 1}.{advice}")
        return int(value)

    def items(self, column: str, kind: type) -> list[Any]:
        """A list as Python prints it."""
        return parse_list(self.cells[column], kind, f"{self.where}: {column}")


class _Malformed(ValueError):
    def __init__(self, path: Path, row: int, problem: str) -> None:
        super().__init__(f"{path}, row {row}: {problem}")
        self.row = row


class _Index(NamedTuple):
    starts: Sequence[int]  # In bytes, and then the file's size.
    numbers: Sequence[int]
    quoting: Any


class Table:
    """A file with a header, and commas, semicolons or tabs between cells. It keeps no file open, and may be pickled.

    ``columns`` must be there and filled, and ``optional`` ones need be neither. "a|b" is a column `a` that may also be
    headed `b`. ``key`` is the setting that names the file. Only the header is read before the first row is asked for.
    """

    def __init__(self, path: Path, columns: Sequence[str], key: str, optional: Sequence[str] = ()) -> None:
        self.path, self._key = path, key
        self._found: _Index | None = None
        self._read_header(columns, optional)
        self._required = {name: self._places[name] for name in (each.partition("|")[0] for each in columns)}

    @property
    def columns(self) -> list[str]:
        """Those that were asked for and are there."""
        return list(self._places)

    def __len__(self) -> int:
        return len(self._index().numbers)

    def __getitem__(self, number: int) -> Row:
        index = self._index()
        number = range(len(index.numbers))[number]
        with self._open() as file:
            if file.seek(0, io.SEEK_END) != index.starts[-1]:
                raise ValueError(f"{self.path} changed during the run. Restart it.")
            file.seek(index.starts[number])
            text = file.read(index.starts[number + 1] - index.starts[number]).decode()
        return self._row(index.numbers[number], next(self._reader(io.StringIO(text, newline=""), index.quoting)))

    def __iter__(self) -> Iterator[Row]:
        return (self._row(number, cells) for number, _, cells in self._records(self._index().quoting))

    def _row(self, number: int, cells: list[str]) -> Row:
        named = {name: cells[place].replace("\r\n", "\n") for name, place in self._places.items()}
        return Row(self.path, number, named, self._format["delimiter"])

    def _open(self) -> io.BufferedReader:
        try:
            return self.path.open("rb")
        except OSError as error:
            raise type(error)(f"{self._key}: {self.path} cannot be read: {error.strerror}. Correct the path.") from None

    def _lines(self, start: int) -> Iterator[str]:
        """`_position` is the end of the last one, in bytes. Text that is not UTF-8 raises UnicodeEncodeError."""
        with io.TextIOWrapper(file := self._open(), "utf-8", "surrogateescape", newline="") as text:
            self._position = file.seek(start)
            for line in text:
                self._position += len(line.encode())
                yield line

    def _reader(self, lines: Iterable[str], quoting: Any) -> Iterator[list[str]]:
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        return csv.reader(lines, quoting=quoting, strict=True, **self._format)

    def _read_header(self, columns: Sequence[str], optional: Sequence[str]) -> None:
        delimiters = "\t,;" if self.path.suffix.lower() == ".tsv" else ",\t;"
        nearest: tuple[int, list[str]] = (-1, [])
        try:
            for number, line in enumerate(itertools.islice(self._lines(0), _HEADER_WITHIN), 1):
                for delimiter in delimiters if line.strip() else "":
                    self._format: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
                    with contextlib.suppress(csv.Error):
                        names = [
                            each.strip() for each in next(self._reader([line.lstrip("\ufeff")], csv.QUOTE_MINIMAL))
                        ]
                        if (count := len(self._find(columns, names))) == len(columns):
                            self._places = self._find([*columns, *optional], names)
                            self._width = max(place for place, name in enumerate(names, 1) if name)
                            self._body, self._first_row = self._position, number + 1
                            return
                        nearest = max(nearest, (count, names), key=lambda each: each[0])
        except UnicodeEncodeError:
            raise ValueError(f"{self.path} is not UTF-8 text. Save it as CSV or TSV in UTF-8.") from None
        wanted = ", ".join(each.replace("|", " or ") for each in columns)
        found = f"has {nearest[1]!s:.200}" if nearest[1] else "has none"
        raise ValueError(f"{self.path} needs a header row with the columns {wanted}, and {found}.")

    def _find(self, columns: Sequence[str], names: list[str]) -> dict[str, int]:
        places, plain = {}, [_plain(each) for each in names]
        for spellings in (each.split("|") for each in columns):
            if name := next((each for each in map(_plain, spellings) if each in plain), None):
                if plain.count(name) > 1:
                    raise ValueError(f"{self.path} has {plain.count(name)} columns named {name}. Keep one.")
                places[spellings[0]] = plain.index(name)
        return places

    def _records(self, quoting: Any) -> Iterator[tuple[int, int, list[str]]]:
        """The number, the first byte and the cells of each row that is not blank."""
        number, start = self._first_row, self._body
        try:
            for cells in self._reader(self._lines(start), quoting):
                end = self._position
                if any(map(str.strip, cells)):
                    self._check(number, cells)
                    yield number, start, cells
                number, start = number + 1, end
        except UnicodeEncodeError:
            raise _Malformed(self.path, number, "it is not UTF-8 text. Save the file as UTF-8.") from None
        except csv.Error as error:
            problem = f"{error}. Close each quoted cell, and double the quotation marks inside it."
            raise _Malformed(self.path, number, problem) from None

    def _check(self, number: int, cells: list[str]) -> None:
        if len(cells) < self._width or any(map(str.strip, cells[self._width :])):
            remedy = "Add what is missing" if len(cells) < self._width else "Quote a cell that holds the separator"
            raise _Malformed(self.path, number, f"the header has {self._width} cells, and this {len(cells)}. {remedy}.")
        for name, place in self._required.items():
            if not cells[place].strip():
                raise _Malformed(self.path, number, f"{name} is empty. Fill it in, or remove the row.")

    def _index(self) -> _Index:
        if self._found is None:
            is_tsv = self._format["delimiter"] == "\t"
            self._found = self._index_tabs() if is_tsv else self._scan(csv.QUOTE_MINIMAL)[0]
        return self._found

    def _index_tabs(self) -> _Index:
        """A spreadsheet quotes cells, while in GLUE's files a quotation mark is text, and need not be closed.

        It is text if each line is a whole row, and some mark stands where no spreadsheet would put it.
        """
        try:
            index, marks = self._scan(csv.QUOTE_NONE)
        except _Malformed as as_text:
            try:
                return self._scan(csv.QUOTE_MINIMAL)[0]
            except _Malformed as as_quotes:
                # The reading that got further is the likelier one.
                raise max(as_text, as_quotes, key=lambda each: each.row) from None
        return self._scan(csv.QUOTE_MINIMAL)[0] if marks == {"quoting"} else index

    def _scan(self, quoting: Any) -> tuple[_Index, set[str]]:
        """Also what the quotation marks look like, if they are taken as text."""
        starts, numbers, marks = array("q"), array("q"), set()
        for number, start, cells in self._records(quoting):
            starts.append(start)
            numbers.append(number)
            if quoting == csv.QUOTE_NONE and "text" not in marks:
                marks |= {"quoting" if _QUOTED.fullmatch(each) else "text" for each in cells if '"' in each}
        starts.append(self._position)
        return _Index(starts, numbers, quoting), marks


def _plain(name: str) -> str:
    return "_".join(name.casefold().split())
