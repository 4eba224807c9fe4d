"""The one reader of CSV files, as a program or a spreadsheet has saved them."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from domainbed_sharp.data.reader import EXTENSIONS
from domainbed_sharp.errors import UserError, refuse
from domainbed_sharp.store.files import open_text

DELIMITERS = ",;\t|"
TOP_LINES = 50  # that are not empty; a title may take up some of them
MAX_NAMED = 10  # mistakes
UNDECODED = "\ufffd"  # stands for a byte that is no UTF-8, which matters only in a cell that is read
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\ufeff\x1a\0"))
_EMPTY = f'{DELIMITERS}" \n\x1a\xa0'
_ROW_IN_A_CELL = re.compile(rf"\n.*({'|'.join(map(re.escape, EXTENSIONS))})\W*?([{DELIMITERS}]|$)", re.IGNORECASE)


def read_rows(path: Path, is_expected: Callable[[str], object], max_bytes: int) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, numbered as a spreadsheet shows them.

    The delimiter is the one under which the first lines have the most cells that `is_expected`.
    """
    if path.stat().st_size > max_bytes:
        raise UserError(f"{path} is larger than the {max_bytes:,} bytes that it may have. Is it the right file?")
    with open_text(path) as file:
        lines = (line.replace("\0", "") for line in iter(partial(file.readline, 2**16), ""))
        top = list(islice((line for line in lines if line.strip(_EMPTY)), TOP_LINES))

        def fit(delimiter: str) -> int:
            rows = (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in top)
            return sum(min(2, len(row)) for row in rows for cell in row if cell and is_expected(cell))

        number = file.seek(0)
        try:
            for number, row in enumerate(
                csv.reader(file, delimiter=max(DELIMITERS, key=fit), skipinitialspace=True), 1
            ):
                if "\n" in (text := "".join(row)) and any(map(_ROW_IN_A_CELL.search, row)):
                    raise UserError(f"Row {number} of {path} has a quote that swallows the rows below it. Close it.")
                if text.strip(_EMPTY):
                    yield number, row
        except csv.Error as error:
            raise UserError(f"Row {number + 1} of {path} cannot be read ({error}). Is a quote left open?") from None


def plain(cell: str) -> str:
    """The text without the characters that a reader cannot see."""
    return unicodedata.normalize("NFC", " ".join(cell.translate(_INVISIBLE).split()))


def loosely(cell: str) -> str:
    """The same for all that a hand or a spreadsheet may have made of one name.

    >>> loosely("007"), loosely("7.0"), loosely("'Dog")
    ('7', '7', 'dog')
    """
    text = unicodedata.normalize("NFKC", plain(cell)).casefold().replace("’", "'").lstrip("'").rstrip(".")
    return re.sub(r"^0*(\d+)(?:[.,]0+)?$", r"\1", text)


def refuse_rows(problems: Iterable[str], path: Path) -> None:
    found = list(islice(problems, MAX_NAMED + 1))
    refuse(found[:MAX_NAMED] + (["There are more."] if found[MAX_NAMED:] else []), f"Cannot use {path}")
