"""A manifest that is a folder of lists of `path label` lines, as most datasets of this field are published."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from domainbed_sharp.data.reader import EXTENSIONS
from domainbed_sharp.data.rows import SPLITS, Rows
from domainbed_sharp.data.spreadsheet import TOP_LINES, UNDECODED, plain, refuse_rows
from domainbed_sharp.errors import UserError
from domainbed_sharp.store.files import open_text

_PICTURE = "|".join(map(re.escape, EXTENSIONS))
_LINE = re.compile(rf"""[\s\ufeff"']*(.+(?:{_PICTURE}))["']?[\s,;|]+["']?(\d{{1,9}})(?:\.0+)?[\s"',;|\x1a]*""", re.I)
_NAME = re.compile(rf"(.+?)(?:[_.-]({'|'.join(SPLITS)}))?(?:[_.-](?:kfold|list))?\.txt", re.I)
MAX_LINE = 5000  # characters


class _Entry(NamedTuple):
    path: str
    label: str
    domain: str
    split: str
    file: str
    number: int


def list_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if _NAME.fullmatch(path.name) and path.is_file())


def read_lists(folder: Path) -> Rows:
    by_domain: dict[str, list[_Entry]] = defaultdict(list)
    for file in list_files(folder):
        if entries := _entries(file):
            by_domain[entries[0].domain] += entries
    if not by_domain:
        raise UserError(
            f"Manifest needs a CSV file as --data_dir, or a folder with .txt files of `path label` lines, and {folder} "
            "is a folder without any. For folders of domain/class/picture, use the dataset Folders."
        )
    entries = [entry for own in by_domain.values() for entry in _without_repeated_test(own)]
    paths, labels, domains, splits, lists, numbers = map(list, zip(*entries, strict=True))
    columns = {"path": paths, "label": labels, "domain": domains} | ({"split": splits} if any(splits) else {})
    if any(splits) and "" in splits:
        raise UserError(
            f"{lists[splits.index('')]} has no split in its name, as other lists in {folder} have. Rename it to "
            "DOMAIN_train.txt, DOMAIN_val.txt or DOMAIN_test.txt, or move it away."
        )
    return Rows(folder, numbers, columns, lists=lists, classes=_class_names(folder, entries))


def _entries(file: Path) -> list[_Entry]:
    """The list's entries. A text that is no list, such as a README, has none."""
    domain, split = _NAME.findall(file.name)[0]
    with open_text(file) as text:
        lines = {number: line for number, line in enumerate(text, 1) if plain(line).strip(",;|")[:1] not in "#"}
    top = [number for number in islice(lines, TOP_LINES) if re.search(_PICTURE, lines[number], re.I)]
    if 2 * len(top) <= min(len(lines), TOP_LINES):
        if split or (file.parent / domain).is_dir():
            raise UserError(f"{file} is named like a list, and does not list pictures. Restore it, or move it away.")
        return []
    found = {number: _LINE.fullmatch(line[:MAX_LINE]) for number, line in lines.items()}
    odd = (number for number, match in found.items() if not match and number >= top[0])
    refuse_rows((f"Row {n} is not a picture's path and a whole number: {lines[n].strip()!r:.200}." for n in odd), file)
    written = {number: (match[1].replace("\\", "/"), str(int(match[2]))) for number, match in found.items() if match}
    home, dropped = _home(file, domain, [path for path, _ in islice(written.values(), TOP_LINES)])
    about = plain(domain), SPLITS.get(split.lower(), ""), file.name
    return [
        _Entry(os.path.normpath(os.path.join(home, path.split("/", dropped)[-1])), label, *about, number)
        for number, (path, label) in written.items()
    ]


def _home(file: Path, domain: str, paths: list[str]) -> tuple[str, int]:
    """Where a list's paths start, and how many of their leading folders are those of its author's machine."""
    for dropped in range(paths[0].count("/") + 1):
        for home in (file.parent, file.parent / domain, file.parent.parent):
            if any(os.path.isfile(home / path.split("/", dropped)[-1]) for path in paths):
                return str(home), dropped
    encoding = " The list is not UTF-8 text." if UNDECODED in paths[0] else ""
    raise UserError(
        f"The pictures of {file} are not in its folder, such as {paths[0]}.{encoding} Put the lists beside the "
        "domains' folders, or links to those beside the lists."
    )


def _without_repeated_test(entries: list[_Entry]) -> list[_Entry]:
    """PACS's test list repeats the other two. A target that has no test rows is scored on all its rows anyway."""
    others = [entry for entry in entries if entry.split != "test"]
    tested = {entry[:2] for entry in entries if entry.split == "test"}
    return others if tested == {entry[:2] for entry in others} else entries


def _class_names(folder: Path, entries: list[_Entry]) -> dict[str, str]:
    """A label is named after its pictures' folder if every label has one of its own, and otherwise by its number."""
    kinds = {(os.path.dirname(entry.path), entry.label, entry.file) for entry in entries}
    pairs = defaultdict(set)
    for parent, label, file in sorted(kinds):
        pairs[file].add((plain(os.path.basename(parent)), label))
    refuse_rows(_unlike_numbers({file: own for file, own in pairs.items() if _is_one_to_one(own)}), folder)
    every = set().union(*pairs.values())
    named = _is_one_to_one(every)
    return {label: name if named else label for name, label in every}


def _is_one_to_one(pairs: set[tuple[str, str]]) -> bool:
    return len(pairs) == len({name for name, _ in pairs}) == len({label for _, label in pairs})


def _unlike_numbers(pairs: dict[str, set[tuple[str, str]]]) -> Iterator[str]:
    first: dict[str, tuple[str, str]] = {}
    for file, own in pairs.items():
        for name, label in sorted(own) if len(own) > 1 else ():
            other, other_file = first.setdefault(name, (label, file))
            if other != label:
                yield f"The class {name} is number {other} in {other_file}, and {label} in {file}. Number them alike."
