"""The labels in to_label.csv."""

import difflib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from domainbed_sharp.data.spreadsheet import UNDECODED, loosely, plain, read_rows, refuse_rows
from domainbed_sharp.errors import UserError
from domainbed_sharp.trained.new_domain.sample import SampleRecord, as_sheet

MAX_SHEET_BYTES = 50_000_000
SPARE_CELLS = 50_000  # that are not empty, beyond twenty for each picture
MAX_NAME = 5000  # characters
Labels = dict[str, str | None]  # the class of each sampled picture that has a row, or None where its label is blank
Cells = dict[int, str]  # of a row, by column


def _path_key(text: str) -> str:
    return loosely(text).replace("\\", "/").removeprefix("./").lstrip()


def _label_key(text: str) -> str:
    return loosely(text.replace("_", " "))


class _Names:
    """Finds a name as it was written, or else the only one that differs from it in no way that matters."""

    def __init__(self, names: Iterable[str], key: Callable[[str], str]) -> None:
        self._keys: list[Callable[[str], str]] = [str, plain, key]
        self._tables: list[dict[str, set[str]]] = [defaultdict(set) for _ in self._keys]
        self._names = list(names)
        for name in self._names:
            self.add(name, name)

    def add(self, spelling: str, name: str) -> None:
        for key, table in zip(self._keys, self._tables, strict=True):
            table[key(spelling)].add(name)

    def find(self, text: str) -> str | None:
        fitting = (table.get(key(text), ()) for key, table in zip(self._keys, self._tables, strict=True))
        return next((min(names) for names in fitting if len(names) == 1), None) if text else None

    def nearest(self, text: str, taken: Collection[str] = ()) -> str:
        wanted, key = self._keys[-1](text[:200]), self._keys[-1]
        names = ([name for name in self._names if name not in taken] or self._names)[:1000]
        return max(names, key=lambda name: difflib.SequenceMatcher(None, wanted, key(name)).ratio())


def read_labels(path: Path, sample: SampleRecord, labels: Labels | None = None) -> Labels:
    """Fills `labels`, so that a caller has the rows that were right also where a mistake is refused."""
    labels = {} if labels is None else labels
    refuse_rows(_mistakes(path, sample, labels), path)
    return labels


def _mistakes(path: Path, sample: SampleRecord, labels: Labels) -> Iterator[str]:
    pictures, classes = _Names(sample.answers, _path_key), _Names(sample.classes, _label_key)
    for name in sample.answers:  # a spreadsheet that does not split at commas holds each line in one cell
        pictures.add(as_sheet([(name, "")]).decode("utf-8-sig"), name)
        pictures.add(f"{name},", name)
    rows = _filled_cells(path, pictures, len(sample.answers))
    path_column = next((column for row in rows.values() for column, cell in row.items() if pictures.find(cell)), None)
    if path_column is None:
        if len(rows) != 1 or not any(_path_key(cell).startswith("path") for cell in rows[min(rows)].values()):
            yield "It names none of the sampled pictures. Save the sheet that `predict` wrote as CSV UTF-8."
        return
    headed = (column for row in rows.values() for column, cell in row.items() if _label_key(cell) == "label")
    label_column = next(headed, path_column + 1)
    found = {number: own for number, row in rows.items() if (own := pictures.find(row.get(path_column, "")))}
    if not any(label_column in rows[number] for number in found):
        yield from _other_columns([rows[number] for number in found], classes, label_column)
    for number, row in rows.items():
        written, typed = row.get(path_column, ""), row.get(label_column, "")
        picture, label = found.get(number), classes.find(typed)
        if UNDECODED in written + typed and number >= next(iter(found)):
            yield f"Row {number} is not UTF-8 text. Save the sheet as CSV UTF-8."
            return
        if picture is None and (label is None or _path_key(written).startswith("path")):
            continue  # a header in any language, a title, a remark or a total
        if picture is None:
            yield (
                f"Row {number} labels {written!r:.200}, which is not in the sample. The nearest is "
                f"{pictures.nearest(written, {*found.values()})!r}. Put the name back, or delete the row."
            )
        elif typed and label is None:
            yield (
                f"Row {number} has the label {typed!r:.80}, and the nearest class is {classes.nearest(typed)!r}. Use a "
                "name from classes.txt, or leave it blank, which counts as an error."
            )
        elif label and labels.get(picture) not in (None, label):
            yield f"Row {number} labels {picture!r} {label!r}, and an earlier row {labels[picture]!r}. Keep one."
        else:
            labels[picture] = label or labels.get(picture)


def _other_columns(rows: list[Cells], classes: _Names, label_column: int) -> Iterator[str]:
    """Other columns are not read unasked, since they may hold the model's own answers."""
    columns = Counter(column for row in rows for column, cell in row.items() if classes.find(cell))
    for column, count in columns.most_common(1):
        if 2 * count > len(rows):
            yield (
                f"The column of the labels, number {label_column + 1}, is empty, and column {column + 1} holds "
                "classes. If those are your labels, move them there."
            )


def _filled_cells(path: Path, pictures: _Names, size: int) -> dict[int, Cells]:
    if not path.is_file():
        raise UserError(f"There is no {path}. Save the filled sheet there as CSV, or run `predict` for an empty one.")
    rows, room = {}, SPARE_CELLS + 20 * size
    for number, row in read_rows(path, pictures.find, MAX_SHEET_BYTES):
        rows[number] = {column: cell[:MAX_NAME] for column, cell in enumerate(row) if cell and plain(cell)}
        if (room := room - 1 - len(rows[number])) < 0:
            raise UserError(f"{path} holds far more than a sample of {size} pictures needs. Is it the right file?")
    return rows
