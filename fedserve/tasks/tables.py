"""Reads the CSV files in which data sets are distributed."""

import csv
import io
import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence

from fedserve.errors import DataError


def read_rows(
    name: object, content: bytes, columns: Sequence[str]
) -> Iterator[tuple[str, list[str]]]:
    """(place, cells) for each row, but for blank ones and a header that starts like `columns`."""
    text = content.removeprefix(BOM_UTF8).decode("latin-1")  # Sentiment140 is not valid UTF-8
    separator = re.search(r"[,;\t]", text)  # the first column is numeric, so it holds none
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=separator[0] if separator else ",",
        skipinitialspace=True,
        strict=True,
    )
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if not any(cells) or cells[0].lower() == columns[0]:
                continue
            place = f"{name}, line {reader.line_num}"
            if len(cells) < len(columns) or any(cells[len(columns) :]):
                raise DataError(
                    f"{place}: expected {len(columns)} values "
                    f"({', '.join(columns)}), found {len(cells)}"
                )
            yield place, cells[: len(columns)]
    except csv.Error as error:
        raise DataError(f"{name}, line {reader.line_num}: not valid CSV ({error})") from error
