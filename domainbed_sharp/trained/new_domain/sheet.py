"""Reading to_label.csv as a spreadsheet has saved it."""

import csv
import difflib
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from domainbed_sharp.errors import UserError, refuse
from domainbed_sharp.records.files import open_text
from domainbed_sharp.trained.new_domain.sample import Sample, as_sheet

MAX_SHEET_BYTES = 50_000_000
MAX_NAMED = 10  # mistakes
DELIMITERS = ",;\t|"


def _plain(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).translate(dict.fromkeys(map(ord, "\u200b\ufeff\x1a")))
    return " ".join(text.split())


def _path_key(text: str) -> str:
    return _plain(text).casefold().replace("\\", "/").lstrip("'").removeprefix("./").lstrip()


def _label_key(text: str) -> str:
    """A spreadsheet may have turned the class 007 into 7 or 7.0, or put an apostrophe before it."""
    key = _plain(text.replace("_", " ")).casefold().replace("’", "'").lstrip("'")
    return re.sub(r"^0*(\d+)(?:[.,]0+)?$", r"\1", key)


class _Names:
    """Finds a name as it was written, or else the only one that differs from it in no way that matters."""

    def __init__(self, names: Iterable[str], key: Callable[[str], str]) -> None:
        self._keys: list[Callable[[str], str]] = [str, _plain, key]
        self._tables: list[dict[str, set[str]]] = [defaultdict(set) for _ in self._keys]
        self._names = list(names)
        for name in self._names:
            self.add(name, name)

    def add(self, spelling: str, name: str) -> None:
        for key, table in zip(self._keys, self._tables, strict=True):
            table[key(spelling)].add(name)

    def find(self, text: str) -> str | None:
        fitting = (table.get(key(text), ()) for key, table in zip(self._keys, self._tables, strict=True))
        return next((min(names) for names in fitting if len(names) == 1), None)

    def nearest(self, text: str) -> str:
        wanted = self._keys[-1](text)[:200]
        return max(self._names, key=lambda name: difflib.SequenceMatcher(None, wanted, self._keys[-1](name)).ratio())


def read_labels(path: Path, sample: Sample) -> dict[str, str | None]:
    """The class of each sampled picture that has a row, or None where its label is blank."""
    pictures, classes = _Names(sample.answers, _path_key), _Names(sample.classes, _label_key)
    for name in sample.answers:  # a spreadsheet that does not split at commas holds each line in one cell
        pictures.add(as_sheet([(name, "")]).decode("utf-8-sig"), name)
        pictures.add(f"{name},", name)
    rows = _rows(path, pictures)
    first = next((number for number, row in enumerate(rows) if any(map(pictures.find, row))), len(rows))
    if first == len(rows):
        if any(_path_key(cell).startswith("path") for row in rows for cell in row) and sum(map(any, rows)) == 1:
            return {}
        raise UserError(f"{path} names none of the sampled pictures. Save the sheet that `predict` wrote as CSV UTF-8.")
    path_column = next(index for index, cell in enumerate(rows[first]) if pictures.find(cell))
    header = next((n for n in range(first, -1, -1) if {"label", "path"} & set(map(_label_key, rows[n]))), -1)
    names = next((keys for row in rows if "label" in (keys := list(map(_label_key, row)))), [])
    label_column = names.index("label") if names else path_column + 1

    labels: dict[str, str | None] = {}
    problems: list[str] = []
    for number, row in enumerate(rows, start=1):
        written, typed = (row[column] if column < len(row) else "" for column in (path_column, label_column))
        picture, label = pictures.find(written), classes.find(typed) if _plain(typed) else None
        if len(problems) == MAX_NAMED:
            problems.append(f"The rows from {number} on are not checked yet.")
            break
        if picture is None and (number <= header + 1 or not _plain(typed) or _path_key(written).startswith("path")):
            continue  # a header, a title, a remark or an empty row
        if "\ufffd" in written + typed:
            problems.append(f"Row {number} is not UTF-8 text. Save the sheet as CSV UTF-8.")
        elif picture is None:
            problems.append(
                f"Row {number} labels {written!r:.200}, which is not in the sample. The nearest is "
                f"{pictures.nearest(written)!r}. Put the name back, or delete the row."
            )
        elif _plain(typed) and label is None:
            problems.append(
                f"Row {number} has the label {typed!r:.80}, and the nearest class is {classes.nearest(typed)!r}. Use a "
                "name from classes.txt, or leave it blank, which counts as an error."
            )
        elif label and labels.get(picture) not in (None, label):
            problems.append(
                f"Row {number} labels {picture!r} {label!r}, and an earlier row {labels[picture]!r}. Keep one."
            )
        else:
            labels[picture] = label or labels.get(picture)
    refuse(problems, f"Cannot read {path}")
    return labels


def _rows(path: Path, pictures: _Names) -> list[list[str]]:
    """Split at the delimiter under which most rows name a picture, and have something beside it."""
    if not path.is_file():
        raise UserError(
            f"There is no {path}. Save the filled sheet there as CSV, or run `predict` again for an empty one."
        )
    if path.stat().st_size > MAX_SHEET_BYTES:
        raise UserError(f"{path} is larger than {MAX_SHEET_BYTES:,} bytes, which no sample needs.")
    with open_text(path) as file:
        text = file.read()
    tables: list[list[list[str]]] = [[]]
    for delimiter in DELIMITERS:
        with suppress(csv.Error):
            tables.append(list(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)))
    return max(tables[::-1], key=lambda rows: sum(min(2, len(row)) for row in rows if any(map(pictures.find, row))))
