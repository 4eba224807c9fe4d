"""A manifest that is a CSV file."""

import os
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from domainbed_sharp.data.rows import NOTHING, SPLITS, Rows
from domainbed_sharp.data.spreadsheet import TOP_LINES, loosely, plain, read_rows
from domainbed_sharp.errors import UserError

NEEDED, OPTIONAL = ("path", "label"), ("domain", "split", "group", "subject")
MAX_BYTES = 2_000_000_000
_SUBJECT = re.compile(r"(subject|patient)s?([ _-]?id)?")
_SPLIT = re.compile(r".*(split|subset|partition).*|(is|in)[ _-]?(train|val|test)\w*")
Columns = dict[str, list[str]]


def read_csv(path: Path) -> Rows:
    lines = read_rows(path, lambda cell: loosely(cell) in NEEDED + OPTIONAL, MAX_BYTES)
    header, below = _header(path, list(islice(lines, TOP_LINES)))
    numbers, rows, width, path_column = [], [], len(header), header.index("path")
    for number, row in chain(below, lines):
        if len(row) > width and any(map(str.strip, row[width:])):
            raise UserError(
                f"Row {number} of {path} has more cells than the header. Put quotes around a cell that has the "
                "delimiter in it."
            )
        row += [""] * (width - len(row))
        if row[path_column].strip().casefold() != "path":  # two files that were joined have the header twice
            numbers.append(number)
            rows.append(row)
    every = {name: _tidy([row[index] for row in rows]) for index, name in enumerate(header) if name not in ("", "path")}
    columns = {
        name: every[name] for name in ("label", *OPTIONAL) if name in every and (name == "label" or any(every[name]))
    }
    doubts = [*_find_splits(every, columns), *_find_subjects(every, columns, numbers)]
    home, written = str(path.parent), (row[path_column].strip().replace("\\", "/") for row in rows)
    columns["path"] = [each and os.path.normpath(os.path.join(home, os.path.expanduser(each))) for each in written]
    return Rows(path, numbers, columns, tuple(doubts))


def _header(path: Path, top: list[tuple[int, list[str]]]) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The names in the header, and the top rows that stand below it."""
    named = [list(map(loosely, row)) for _, row in top]
    names = max(named, key=lambda each: (len({*NEEDED} & {*each}), len({*OPTIONAL} & {*each})), default=[])
    if missing := [name for name in NEEDED if name not in names]:
        raise UserError(
            f"{path} has no column {' or '.join(missing)}; its header reads {', '.join(names)!r:.200}. Name the "
            "columns path and label, and optionally domain, split, subject and group. For lists of `path label` "
            "lines, give their folder as --data_dir."
        )
    if twice := [name for name in NEEDED + OPTIONAL if names.count(name) > 1]:
        raise UserError(f"{path} has two columns named {twice[0]}. Rename one.")
    return names, top[named.index(names) + 1 :]


def _tidy(cells: list[str]) -> list[str]:
    clean = {cell: plain(cell) for cell in set(cells)}
    return [clean[cell] for cell in cells]


def _find_splits(every: Columns, columns: Columns) -> Iterator[str]:
    """A column of splits that was ignored for its name would have test rows trained on."""
    if "split" not in every:
        words = {
            name: {*map(str.casefold, {*cells})} for name, cells in every.items() if name not in ("label", *OPTIONAL)
        }
        likely = [
            name for name, own in words.items() if any(own) and (_SPLIT.fullmatch(name) or len(own & {*SPLITS}) > 1)
        ]
        if len(likely) == 1 and words[likely[0]] <= {*SPLITS}:
            columns["split"] = every[likely[0]]
        elif likely:
            yield (
                f"Its column {' or '.join(map(repr, likely))} may name splits. If so, call one `split`, with train, "
                "val or test in each row. If not, add an empty column `split`."
            )
    if "split" in columns:
        columns["split"] = [SPLITS.get(cell.casefold(), cell) for cell in columns["split"]]


def _find_subjects(every: Columns, columns: Columns, numbers: list[int]) -> Iterator[str]:
    """An empty column `subject` stays, since it says that the groups are no subjects."""
    if likely := ["subject"] if "subject" in every else [n for n in every if _SUBJECT.fullmatch(n) and any(every[n])]:
        columns["subject"] = cells = every[likely[0]]
        if likely[1:]:
            yield f"Its columns {' and '.join(map(repr, likely))} may each name subjects. Call the right one `subject`."
        if any(cells) and (blank := next((n for n, cell in zip(numbers, cells, strict=True) if cell in NOTHING), 0)):
            yield f"Row {blank} has no {likely[0]}. Fill it in, or delete the row."
