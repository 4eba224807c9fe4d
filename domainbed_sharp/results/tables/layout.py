"""Algorithms by targets or by datasets, with metrics side by side: the table of `collect_results` and of `table`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from domainbed_sharp.errors import UserError
from domainbed_sharp.results.analysis.selection import single
from domainbed_sharp.results.grouping.comparability import differences
from domainbed_sharp.results.grouping.labels import AVERAGE
from domainbed_sharp.results.tables.captions import spanned
from domainbed_sharp.results.tables.document import Column, Document, Entry, Heading, Line, Section, Table
from domainbed_sharp.results.tables.summary import Cell, Summary

FIXED_HEAD = "The head did not train, so a measure of the head is no evidence of flatness."
VACUOUS = "The bound is vacuous: it is at or above 100% error."


@dataclass(frozen=True)
class Layout:
    metrics: Sequence[str]  # each gets a column for every target or dataset
    averages: Sequence[str]  # each gets only the column of its average
    labels: Sequence[str]  # of the rows, in their order
    baseline: str  # by whose sharpness the others' is divided, across datasets
    unasked: Sequence[str] = ()  # the metrics that are shown only where they have something to say
    names: dict[str, str] = field(default_factory=dict)  # by label, what to call a row
    digits: dict[str, int] = field(default_factory=dict)  # by metric


class Grid:
    """The cells of one dataset, or of all for None. There is a section for each summary."""

    def __init__(self, summaries: list[Summary], layout: Layout, dataset: str | None) -> None:
        self._layout, self._dataset, self._results = layout, dataset, summaries[0].results
        self.targets = {
            name: self._results.shared_targets(summaries[0].rule, name, layout.labels)
            for name in ([dataset] if dataset else self._results.environments)
        }
        self._rows = [
            (summary, label)
            for summary in summaries
            for label in layout.labels
            if any((name, label) in summary.rows for name in self.targets) and not summary.is_empty
        ]
        self.columns: list[Column] = []
        self._cells: list[list[Cell]] = []  # by column
        self.left_out: dict[str, str] = {}  # by metric, why a column of it has no value
        for column in self._possible_columns():
            assert column.heading
            cells = [self._cell(summary, label, column, column.heading.metric) for summary, label in self._rows]
            if column.heading.metric in layout.unasked and all(cell.mean is None for cell in cells):
                self.left_out[column.heading.metric] = str(cells[-1].note)
            else:
                self.columns.append(column)
                self._cells.append(cells)
        self.metrics = list(dict.fromkeys(column.heading.metric for column in self.columns if column.heading))
        self.counts = Counter(n for cells in self._cells for cell in cells for n in cell.counts)

    def _possible_columns(self) -> list[Column]:
        """A target that was never run has no column."""
        dataset, layout, runs = self._dataset, self._layout, single(self._results.ends)
        runs = runs[runs["algorithm"].isin(layout.labels)]
        parts: list[tuple[str, str, str | None]]
        if dataset:
            run = set(runs.loc[runs["dataset"] == dataset, "test_env_name"])
            parts = [(name, dataset, name) for name in self._results.environments[dataset] if name in run]
        else:
            parts = [(name, name, None) for name in self.targets if name in set(runs["dataset"])]
            self.targets = {name: self.targets[name] for name, _, _ in parts}
        columns = []
        for metric, title in (
            self._results.titles([*layout.metrics, *layout.averages]).items() if parts and self._rows else ()
        ):
            quantity, average = self._results.quantity(metric), AVERAGE
            title, wide = quantity.with_unit(title), metric in layout.metrics
            wide = wide and not (dataset and metric == "worst_accuracy")
            if not dataset and self._results.is_relative(metric):
                baseline = layout.names.get(layout.baseline, layout.baseline)
                title, average = (title, f"Ratio to {baseline}") if wide else (f"{title} (ratio)", AVERAGE)
            heading = Heading(metric, title, quantity.sign)
            columns += [Column(name, heading, *place) for name, *place in parts] if wide else []
            columns += [] if wide and len(parts) == 1 else [Column(average, heading, dataset)]
        return columns

    def _cell(self, summary: Summary, label: str, column: Column, metric: str) -> Cell:
        if column.dataset is None:
            cell = summary.over_datasets(label, metric, self.targets, self._layout.baseline)
        elif column.test_env is None:
            cell = summary.over_targets(column.dataset, label, metric, self.targets[column.dataset])
        else:
            cell = summary.cell(column.dataset, label, metric, column.test_env)
        if metric in self._layout.unasked and (cell.vacuous or cell.fixed_head):
            return Cell(note=VACUOUS if cell.vacuous else FIXED_HEAD)
        return cell

    def table(self, title: str, document: Document) -> Table:
        """Lay out the table, and put its footnotes into the document."""
        sections: dict[int | None, Section] = {}
        usual = self.counts.most_common(1)[0][0] if self.counts else 0
        for index, (summary, label) in enumerate(self._rows):
            line = Line(self._layout.names.get(label, label), [], row=label)
            for column, cells in zip(self.columns, self._cells, strict=True):
                assert column.heading
                cell, metric = cells[index], column.heading.metric
                percent, digits = self._results.quantity(metric).percent, self._layout.digits.get(metric)
                line.entries.append(entry := Entry.of(cell.mean, cell.stderr, percent, digits))
                entry.marks = document.marks(column.dataset, label, column.test_env)
                entry.marks += map(document.footnote, _cautions(cell, usual))
            sections.setdefault(summary.trial, Section("", [])).lines.append(line)
        table = Table(title, "Algorithm", list(self.columns), list(sections.values()))
        lines = table.lines
        for line in lines:
            line.marks = _hoisted(line.entries) if len(line.entries) > 1 else []
        for metric in self.metrics:
            own = [(i, c.heading) for i, c in enumerate(self.columns) if c.heading and c.heading.metric == metric]
            own[0][1].marks = _hoisted([line.entries[i] for line in lines for i, _ in own])
        for trial in sections:
            self._embolden(lines, trial, document)
        return table

    @property
    def trials(self) -> list[int | None]:
        """The number of trials of each line."""
        return [summary.trial for summary, _ in self._rows]

    def _embolden(self, lines: list[Line], trial: int | None, document: Document) -> None:
        """Compare the values as they are shown, so that rounding picks no winner among equals."""
        outdated = [each for each in document.warnings if each.kind == "outdated"]
        rivals = [index for index, own in enumerate(self.trials) if own == trial]
        for place, (column, cells) in enumerate(zip(self.columns, self._cells, strict=True)):
            sign = column.heading.sign if column.heading else 0
            scores = {i: sign * value for i in rivals if (value := lines[i].entries[place].value) is not None}
            # To be the best of a few, or among unlike values, says nothing.
            if not sign or len(scores) <= max(1, len(rivals) / 2) or differences(cells[i].measured for i in scores):
                continue
            sound = [
                i
                for i in scores
                if not (cells[i].vacuous or cells[i].unsound or cells[i].fixed_head)
                and not any(each.concerns(column.dataset, lines[i].row, column.test_env) for each in outdated)
            ]
            for i in sound:
                beats_one = any(scores[i] >= score for other, score in scores.items() if other != i)
                lines[i].entries[place].best = beats_one and scores[i] == max(scores[other] for other in sound)

    def spans(self) -> list[str]:
        """Names the targets of each average that lacks some."""
        if all(column.test_env is not None for column in self.columns):
            return []
        return [
            f"Averages on {dataset} span only {', '.join(own)}: {len(own)} of its {whole} targets."
            for dataset, own in self.targets.items()
            if 0 < len(own) < (whole := len(self._results.environments[dataset]))
        ]


def digits_by_metric(asked: Sequence[int] | None, metrics: Sequence[str]) -> dict[str, int]:
    if asked and (len(asked) not in (1, len(metrics)) or max(asked) > 12):
        raise UserError(f"--digits takes one number up to 12, or one for each of {', '.join(metrics)}.")
    return {metric: asked[index % len(asked)] for index, metric in enumerate(metrics)} if asked else {}


def _cautions(cell: Cell, usual: int) -> list[str]:
    """`usual` is the number of trials of most cells."""
    found = {
        str(cell.note): cell.mean is None,
        VACUOUS: cell.vacuous,
        FIXED_HEAD: cell.fixed_head,
        "The bound holds under an assumption that cannot be checked.": "conditional" in cell.status,
        "This is an estimate, not a bound, and is often too low.": "estimate" in cell.status,
        "This is a paper's expression with plug-in constants, and proves nothing.": "diagnostic" in cell.status,
        "The bound reads the target's labels.": "target_labels" in cell.reads,
        f"Over {spanned(cell.counts or {0}, 'trial')}.": cell.counts - {usual},
    }
    return [*(text for text, applies in found.items() if applies), *sorted(cell.flags)]


def _hoisted(entries: list[Entry]) -> list[str]:
    """Takes out and returns the marks that every entry carries, to stand once beside their heading."""
    shared = [mark for first in entries[:1] for mark in first.marks if all(mark in each.marks for each in entries)]
    for entry in entries:
        entry.marks = [mark for mark in entry.marks if mark not in shared]
    return shared
