"""What `table --baseline` and `table --published` add to a finished table."""

from domainbed_sharp.errors import UserError
from domainbed_sharp.results.analysis.comparison import comparisons
from domainbed_sharp.results.analysis.frame import Results
from domainbed_sharp.results.grouping.labels import LabelledRow
from domainbed_sharp.results.tables.document import Column, Document, Entry, Line, Section
from domainbed_sharp.results.tables.layout import Layout
from domainbed_sharp.results.tables.published import Published, published_rows
from domainbed_sharp.store.warnings import listed, summed

_OTHER_NETWORKS = ("resnet18", "resnet50_augmix", "vit", "frozen_features")
_PICTURES = {"PACS": 9991, "VLCS": 10729, "OfficeHome": 15588, "TerraIncognita": 24330, "DomainNet": 586575}


def mark_differences(document: Document, results: Results, rule: str, layout: Layout) -> list[str]:
    """Mark the differences that `compare` finds in a dataset's mean, and give the caption's sentences on them."""
    (table,), baseline = document.tables, layout.names.get(layout.baseline, layout.baseline)
    places = [(column.heading.metric, column.dataset) for column in table.columns if column.heading]
    pairs, found = comparisons(results.checkpoints, layout.baseline, rule, list(dict.fromkeys(m for m, _ in places)))
    document.warnings = summed([*document.warnings, *found])
    lines = {line.row: line for line in table.lines}
    for pair in pairs[pairs["algorithm"].isin(lines) & pairs["verdict"].isin(["higher", "lower"])].itertuples():
        if own := [index for index, place in enumerate(places) if place == (pair.metric, pair.dataset)]:
            text = f"Its mean is {pair.verdict} than that of {layout.names.get(pair.baseline, pair.baseline)}."
            lines[pair.algorithm].entries[own[-1]].marks.append(document.footnote(text))
    if (pairs["trials"] == 1).all():
        return [f"With one trial, no difference from {baseline} can be tested."]
    few = (pairs["verdict"] == "too few trials to tell").any()
    return [
        f"A footnote marks each mean that differs from {baseline} at the 5% level, by a paired t-test over the "
        "trials, with Holm's correction for all the sweep's comparisons in that metric.",
        *(["With so few trials, the lack of a mark says little."] if few else []),
    ]


def add_published(document: Document, results: Results, rule: str, layout: Layout) -> list[str]:
    """Returns sentences for the caption."""
    (table,), lines = document.tables, []
    datasets = list(dict.fromkeys(column.dataset for column in table.columns if column.dataset))
    if "accuracy" not in [*layout.metrics, *layout.averages]:
        raise UserError("The published figures are accuracies. Add accuracy to --metrics.")
    # A mean of theirs is over all the environments, which one with a validation domain or a missing target is not.
    whole = {
        each.row.dataset
        for each in results.rows
        if len(results.shared_targets(rule, each.row.dataset, layout.labels)) == len(each.row.environments)
    }
    for row in published_rows():
        if any(values := [_value(row, column, results, datasets, whole) for column in table.columns]):
            entries = [Entry.of(value, None, True, min(layout.digits.get("accuracy", 1), 1)) for value in values]
            lines.append(Line(row.name, entries, [document.footnote(row.note)]))
    if not lines:
        known = listed(dict.fromkeys(name for row in published_rows() for name in row.accuracy))
        raise UserError(f"There are published rows only for {known}, with DomainBed's targets. Leave out --published.")
    table.sections.append(Section("Published", lines))
    unlike = _departures([e for e in results.rows if e.row.dataset in datasets and e.label in layout.labels], rule)
    return [
        "The published rows are their authors' measurements, and are neither bold nor tested.",
        *([f"Unlike most of them, the other rows have {listed(unlike, '; ', 9)}."] if unlike else []),
    ]


def _value(row: Published, column: Column, results: Results, datasets: list[str], whole: set[str]) -> float | None:
    if not column.heading or column.heading.metric != "accuracy":
        return None
    if column.dataset and column.test_env is not None:
        place = results.environments[column.dataset].index(column.test_env)
        return row.of_target(column.dataset, results.targets[column.dataset][place])
    own = [column.dataset] if column.dataset else datasets
    return row.mean(own) if whole.issuperset(own) else None


def _departures(rows: list[LabelledRow], rule: str) -> list[str]:
    """How these runs depart from the protocol of DomainBed's paper."""
    found = [f"{rule} selection"] if rule != "iid" else []
    for run in (each.row.runs[0] for each in rows):
        network, hparams = run.description.network.name or run.typed.get("backbone"), run.hparams
        usual = network == "torchvision:resnet50.in1k" or not (network or any(map(hparams.get, _OTHER_NETWORKS)))
        steps, data = run.steps[-1] + 1, run.description.data
        facts = {
            "another backbone": not usual,
            f"pictures of {hparams.get('image_size')} pixels": hparams.get("image_size", 224) != 224,
            "no augmentation": not hparams.get("data_augmentation", True) or hparams.get("frozen_features"),
            f"{steps} steps": steps < 5000 and not run.description.untrained,
            "a validation domain": run.description.protocol.envs("validation"),
            f"a hold-out of {run.holdout_fraction}": run.holdout_fraction != 0.2,
            "only a part of the pictures": data and sum(data.sizes) < 0.99 * _PICTURES.get(run.slot.dataset, 0),
        }
        found += [text for text, applies in facts.items() if applies]
    return list(dict.fromkeys(found))
