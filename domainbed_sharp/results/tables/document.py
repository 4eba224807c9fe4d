"""The one model of a table, before a format is chosen."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from string import ascii_lowercase

from domainbed_sharp.results.grouping.labels import AVERAGE
from domainbed_sharp.store.warnings import WarningRecord

# The causes of these warnings name run folders, which mean nothing to the reader of a paper.
_IN_PRINT = {
    "outdated": "The value is out of date, since a run that it was made from has changed or is gone.",
    "repeated": "A run that repeats another is left out.",
    "seed": "Runs that differ from another only in their seed have a row of their own.",
    "damaged": "Some records are damaged, and are left out.",
    "format": "Logs that are not in DomainBed's format are left out.",
}


@dataclass
class Entry:
    text: str = ""
    spread: str = ""
    power: int = 0  # of ten, by which both are multiplied
    marks: list[str] = field(default_factory=list)
    best: bool = False
    value: float | None = None  # with `error`, the numbers that `text` and `spread` show
    error: float | None = None

    @classmethod
    def of(cls, mean: float | None, stderr: float | None, percent: bool, digits: int | None = None) -> "Entry":
        """The spread has the decimals and the power of ten of the mean.

        >>> Entry.of(4.3e6, 86342.8, False).numbers(), Entry.of(0.5, 0.012, True).numbers()
        (['4.3e6', '0.1e6'], ['50.0', '1.2'])
        """
        if mean is None:
            return cls()
        scale = 100 if percent else 1
        decimals, power = _precision(scale * mean, percent) if digits is None else (digits, 0)
        entry = cls(_written(scale * mean, decimals, power), power=power, value=round(scale * mean, decimals - power))
        if stderr is not None:
            entry.spread = _written(scale * stderr, decimals, power)
            entry.error = round(scale * stderr, decimals - power)
        return entry

    def numbers(self) -> list[str]:
        """The text, and the spread if there is one."""
        return [f"{each}e{self.power}" if self.power else each for each in (self.text, self.spread) if each]


@dataclass
class Heading:
    """What stands above the columns of one metric."""

    metric: str
    title: str
    sign: int = 0  # by which a better value becomes a higher one
    marks: list[str] = field(default_factory=list)

    def halves(self) -> tuple[str, str]:
        """Its title on two lines that are as short as they can be."""
        words = self.title.split(" ")
        ways = ((" ".join(words[:count]), " ".join(words[count:])) for count in range(len(words)))
        return min(ways, key=lambda lines: max(map(len, lines)))


@dataclass
class Column:
    name: str
    heading: Heading | None = None
    dataset: str | None = None  # None for the average of the datasets
    test_env: str | None = None  # None for the average of the targets


@dataclass
class Line:
    label: str
    entries: list[Entry]
    marks: list[str] = field(default_factory=list)
    row: str = ""  # its label before any renaming

    @classmethod
    def of(cls, label: str, *texts: str | Entry) -> "Line":
        return cls(label, [Entry(each) if isinstance(each, str) else each for each in texts])


@dataclass
class Section:
    title: str
    lines: list[Line]


@dataclass
class Table:
    title: str
    corner: str  # which stands above the labels of the lines
    columns: list[Column]
    sections: list[Section]

    @classmethod
    def plain(cls, title: str, names: Sequence[str], sections: list[Section]) -> "Table":
        return cls(title, names[0], [Column(name) for name in names[1:]], sections)

    @property
    def lines(self) -> list[Line]:
        return [line for section in self.sections for line in section.lines]

    def groups(self) -> Iterator[tuple[Heading | None, list[str]]]:
        """Each heading with the names of its columns. An average that stands alone has no name."""
        for heading, columns in groupby(self.columns, lambda column: column.heading):
            names = [column.name for column in columns]
            yield heading, [] if heading and names == [AVERAGE] else names


@dataclass
class Document:
    tables: list[Table] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[WarningRecord] = field(default_factory=list)
    remarks: list[WarningRecord] = field(default_factory=list)  # on these runs, where `notes` are on the method
    conclusions: list[str] = field(default_factory=list)  # which come last
    footnotes: dict[str, str] = field(default_factory=dict)  # each text's letter
    for_paper: bool = False  # it is one table, whose title is its caption, and whose warnings are footnotes

    def all_notes(self) -> list[str]:
        footnotes = (f"({letter}) {text}" for text, letter in self.footnotes.items())
        return [*footnotes, *self.notes, *(remark.cause for remark in self.remarks)]

    def footer(self) -> list[str]:
        return [*self.all_notes(), *self.numbered_warnings(), *self.conclusions]

    def numbered_warnings(self) -> list[str]:
        return [f"Warning w{number}: {warning}" for number, warning in enumerate(self.warnings, start=1)]

    def footnote(self, text: str) -> str:
        """The footnote's letter, which is the next one for a new text."""
        repeats, place = divmod(len(self.footnotes), len(ascii_lowercase))
        text = text.replace("`", "") if self.for_paper else text
        return self.footnotes.setdefault(text, ascii_lowercase[place] * (1 + repeats))

    def footnote_of(self, warning: WarningRecord) -> str:
        return self.footnote(_IN_PRINT.get(warning.kind, warning.cause))

    def marks(self, dataset: str | None, algorithm: str | None, test_env: str | None = None) -> list[str]:
        """What stands after a value that warnings concern."""
        place = dataset, algorithm, test_env
        if self.for_paper:
            return [self.footnote_of(each) for each in self.warnings + self.remarks if each.concerns(*place)]
        return [f"w{number}" for number, each in enumerate(self.warnings, start=1) if each.concerns(*place)]

    def kinds(self, dataset: str | None, algorithms: Iterable[str | None], test_env: str | None = None) -> str:
        """The kinds for the column `warnings` of a CSV, among them those of warnings that could not be placed."""
        places = [(dataset, algorithm, test_env) for algorithm in algorithms]
        found = (w.kind for w in self.warnings if not w.cells or any(w.concerns(*place) for place in places))
        return " ".join(dict.fromkeys(found))


def in_order(marks: Iterable[str]) -> str:
    """
    >>> in_order(["e", "w1", "d", "f", "e"])
    'd,e,f,w1'
    """
    return ",".join(sorted(set(marks), key=lambda mark: (len(mark), mark)))


def number(value: float, percent: bool = False, signed: bool = False) -> str:
    """One decimal for a percentage, as in DomainBed; otherwise three significant digits."""
    if not math.isfinite(value):
        return "-"
    value = 100 * value if percent else value
    decimals, power = _precision(value, percent)
    return _written(value, decimals, power, "+" if signed else "") + (f"e{power}" if power else "")


def _precision(value: float, percent: bool) -> tuple[int, int]:
    """The decimals, and the power of ten that is split off."""
    power = math.floor(math.log10(abs(value))) if value and math.isfinite(value) else 0
    if power >= 5 or (-300 < power < -4 and not percent):
        return 1, power
    return 1 if percent else min(max(0, 2 - power), 6), 0


def _written(value: float, decimals: int, power: int, sign: str = "") -> str:
    return f"{value / 10.0**power:{sign}.{decimals}f}"
