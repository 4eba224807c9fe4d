"""The one table of `dbsharp table`, with its caption."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from domainbed_sharp.errors import UserError, unknown
from domainbed_sharp.results.analysis.frame import Results
from domainbed_sharp.results.grouping.labels import chosen_labels
from domainbed_sharp.results.tables import captions, references
from domainbed_sharp.results.tables.backbones import backbone_sentences
from domainbed_sharp.results.tables.document import Column, Document, Entry, Table
from domainbed_sharp.results.tables.layout import Grid, Layout, digits_by_metric
from domainbed_sharp.results.tables.summary import summaries_of
from domainbed_sharp.store.files import Row


@dataclass(frozen=True)
class Request:
    """The flags of `dbsharp table`."""

    selection: str = "iid"
    metrics: Sequence[str] | None = None
    averages: Sequence[str] | None = None
    columns: str | None = None
    dataset: str | None = None
    rows: Sequence[str] | None = None
    rename: Sequence[tuple[str, str]] = ()
    digits: Sequence[int] | None = None
    by_trial: bool = False
    baseline: str | None = None
    published: bool = False
    caption: str | None = None


def paper_table(results: Results, request: Request) -> tuple[Document, list[Row], str]:
    """The table, with its records for a CSV and its label for LaTeX."""
    several = not (request.columns or request.dataset) and len(results.environments) > 1
    dataset = None if request.columns == "datasets" or several else results.dataset(request.dataset)
    rule, layout = request.selection, _layout(results, request, dataset)
    if results.selected(rule).empty and (results.ends["n_test_envs"] > 1).all():
        raise UserError(
            "These runs hold out several environments each, and a table has a column for each that is held out alone. "
            "Add runs with one test environment, or read these with `load_results`."
        )
    grid = Grid(summaries_of(results, rule, [*layout.metrics, *layout.averages], request.by_trial), layout, dataset)
    if not (grid.trials and grid.columns):
        raise UserError(f"`{rule}` chooses nothing here: it needs {results.needs(rule)}.")
    if dataset and "worst_accuracy" in grid.metrics and grid.targets[dataset] != results.environments[dataset]:
        raise UserError(f"worst_accuracy needs every target of {dataset}, and not every row has them all.")

    notes = results.notes
    remarks = [each for each in notes if each.kind != "cut"]
    document = Document(warnings=results.warnings_under([rule], dataset=dataset), remarks=remarks, for_paper=True)
    document.tables.append(table := grid.table("", document))
    general = [document.footnote_of(each) for each in document.warnings + remarks if not each.cells]
    own = [each for each in results.rows if each.label in layout.labels and dataset in (None, each.row.dataset)]
    named = [replace(each, label=layout.names.get(each.label, each.label)) for each in own]
    meanings = [*grid.spans(), *captions.meanings(results, grid.metrics, for_paper=True)]
    if not dataset and any(map(results.is_relative, grid.metrics)):
        meanings.append(captions.ratio_sentence(layout.names.get(layout.baseline, layout.baseline)))
    meanings += [each.cause for each in notes if each.kind == "cut" and each.concerns(dataset, None)]
    meanings += [*backbone_sentences(named), *captions.protocol_sentences(named)]
    trials = captions.trials_sentence(grid.counts)
    if request.by_trial:
        trials = f"Each of the {len(table.sections)} trials is shown on its own."
    caption = [*captions.selection_sentences(results, rule, own), trials, *meanings]
    if request.baseline:
        caption += references.mark_differences(document, results, rule, replace(layout, baseline=request.baseline))
    if request.published:
        caption += references.add_published(document, results, rule, layout)
    if any(entry.best for line in table.lines for entry in line.entries):
        caption.append("The best value of each column is bold.")
    opening = request.caption or f"Results on {_where(results, table, dataset)}."
    table.title = f"{opening} {' '.join(caption).replace('`', '')}"
    records = _records(document, grid, general, meanings, request)
    if request.by_trial:
        table.columns.insert(0, Column("Trial"))
        for line, record in zip(table.lines, records, strict=True):
            line.entries.insert(0, Entry("" if record["trial"] is None else str(record["trial"])))
    return document, records, f"tab:{dataset or 'datasets'}-{rule}-{grid.metrics[0]}"


def _layout(results: Results, request: Request, dataset: str | None) -> Layout:
    if request.baseline and request.by_trial:
        raise UserError("--baseline tests differences over the trials, so it cannot go with --by_trial.")
    runs = results.ends[results.ends["dataset"] == dataset] if dataset else results.ends
    for label in {old for old, _ in request.rename} - set(runs["algorithm"]):
        raise UserError(unknown("row to rename,", label, runs["algorithm"].unique()))
    metrics = results.metrics(request.metrics, results.headline)
    unasked = results.averages if request.averages is None and not request.metrics else []
    averages = [name for name in unasked or results.metrics(request.averages, []) if name not in metrics]
    return Layout(
        metrics,
        averages,
        chosen_labels(runs, request.rows),
        results.baseline(request.baseline),
        unasked,
        dict(request.rename),
        digits_by_metric(request.digits, [*metrics, *averages]),
    )


def _where(results: Results, table: Table, dataset: str | None) -> str:
    shown = len({column.test_env for column in table.columns} - {None})
    if dataset and 0 < shown < len(results.environments[dataset]):
        return f"{shown} of the {len(results.environments[dataset])} targets of {dataset}"
    return dataset or ", ".join(results.environments)


def _records(document: Document, grid: Grid, general: list[str], meanings: list[str], request: Request) -> list[Row]:
    """A record for each row, with the numbers as they are shown. The `general` footnotes concern every row."""
    (table,), records, trials = document.tables, [], grid.trials
    for index, line in enumerate(table.lines):
        record: Row = {"algorithm": line.label}
        record |= {"trial": trials[index] if index < len(trials) else None} if request.by_trial else {}
        record |= {"published": index >= len(trials)} if request.published else {}
        marks = {*general, *line.marks}
        for column, entry in zip(table.columns, line.entries, strict=True):
            assert column.heading
            name = f"{column.heading.metric} {column.name}"
            record |= {name: entry.value, f"{name} stderr": entry.error}
            marks |= {*entry.marks, *column.heading.marks}
        notes = [text for text, letter in document.footnotes.items() if letter in marks]
        records.append(record | {"notes": " ".join([*notes, *meanings])})
    return records
