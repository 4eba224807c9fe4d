"""The warnings on what differs between the runs of a table, though no label says so."""

from collections import defaultdict
from collections.abc import Iterator

from domainbed_sharp.results.grouping.comparability import Facts, differences, of_data, of_quantity, stated
from domainbed_sharp.results.grouping.labels import LabelledRow
from domainbed_sharp.store.warnings import Place, WarningRecord, listed

RETRAIN = (
    "If the edit changes what they compute, train them again with `sweep launch --rerun ALGORITHM`, in a launch that "
    "has all their trials, draws and targets. Then `combine` any soup or ensemble of them again."
)


def unlike_runs(rows: list[LabelledRow]) -> Iterator[WarningRecord]:
    yield from (code := [*_code(rows), *_other_commits(rows)])
    for each in rows:
        devices = (run.description.execution.device for run in each.row.runs if run.description.job)
        for found in differences({("device",): device} for device in sorted(set(filter(None, devices)))):
            cause = f"The runs of one row were trained on different devices ({' and '.join(found.values)})."
            yield WarningRecord(
                "device", cause, "That changes their rounding, which acts like another seed.", each.cells()
            )
        if not any(warning.concerns(each.row.dataset, each.label) for warning in code):
            yield from _other_hparams(each)
    for dataset in dict.fromkeys(each.row.dataset for each in rows):
        own = [each for each in rows if each.row.dataset == dataset]
        yield from _settings(own)
        yield from _quantities(own)
    yield from _idle(rows)


def _code(rows: list[LabelledRow]) -> Iterator[WarningRecord]:
    """A run has fingerprints only of the parts that it can reach, so an edit concerns the rows that have that part."""
    sides = [
        (each, own)
        for each in rows
        for own in {id(r.description.inputs): r.description.inputs for r in each.row.runs}.values()
    ]
    by_rows: dict[tuple[Place, ...], list[str]] = defaultdict(list)
    for found in differences(map(stated, {id(inputs): inputs for _, inputs in sides}.values())):
        cells = (cell for each, inputs in sides if found.name in inputs for cell in each.cells())
        by_rows[tuple(dict.fromkeys(cells))].append(found.name)
    for concerned, parts in by_rows.items():
        labels = list(dict.fromkeys(cell.algorithm for cell in concerned))
        what = "shared code" if len(labels) > 1 else "code"
        what = "first weights" if all(part.startswith("the checkpoint") for part in parts) else what
        cause = f"The runs of {listed(labels)} had different {what}: {listed(parts, most=3)} changed between them."
        if len(labels) > 1:
            cause += _older(rows, parts)
        if mixed := _mixed(rows, parts):
            cause += f" The numbers of {listed(mixed)} mix older and newer runs."
        yield WarningRecord("code", cause, RETRAIN, concerned)


def _older(rows: list[LabelledRow], parts: list[str]) -> str:
    """Names the rows with a run whose code is not that of the latest."""
    runs = sorted(((r.description, each.label) for each in rows for r in each.row.runs), key=lambda r: r[0].started)
    latest = {part: d.inputs[part] for d, _ in runs for part in parts if part in d.inputs}
    labels = {label: None for d, label in runs if any(d.inputs.get(p, now) != now for p, now in latest.items())}
    return f" The older runs are of {listed(labels)}."


def _mixed(rows: list[LabelledRow], parts: list[str]) -> list[str]:
    """The rows whose own runs differ."""
    labels: dict[str, None] = {}
    for each in rows:
        own = (run.description.inputs for run in each.row.runs)
        if differences(stated({part: inputs[part] for part in parts if part in inputs}) for inputs in own):
            labels[each.label] = None
    return list(labels)


def _other_commits(rows: list[LabelledRow]) -> Iterator[WarningRecord]:
    """A run without fingerprints of its parts is known by its checkout's commit alone."""
    ours = [
        (each, d) for each in rows for run in each.row.runs if (d := run.description).job and d.engine == "domainbed"
    ]
    if any(not d.inputs for _, d in ours) and len({d.domainbed_commit for _, d in ours} - {None}) > 1:
        cause = (
            "The runs may have been trained with different code: the checkout was edited between them, and an earlier "
            "release did not record which part."
        )
        yield WarningRecord("code", cause, RETRAIN, tuple(dict.fromkeys(c for each, _ in ours for c in each.cells())))


def _other_hparams(each: LabelledRow) -> Iterator[WarningRecord]:
    """The only trace of an edit that plain DomainBed leaves."""
    runs = each.row.runs
    names = {frozenset(run.hparams) for run in runs if run.hparams.keys() > run.typed.keys()}
    if len(names) > 1 and not runs[0].description.combined:
        typed = {name for run in runs for name in run.typed}
        if partial := sorted(frozenset.union(*names) - frozenset.intersection(*names) - typed):
            cause = f"Only some runs of one row have the hyper-parameters {listed(partial)}, so their code differed."
            yield WarningRecord("code", cause, RETRAIN, each.cells())


def _settings(rows: list[LabelledRow]) -> Iterator[WarningRecord]:
    """Each row is held against the first that has the setting."""
    first: dict[str, LabelledRow] = {}
    for each in rows:
        for name, value in each.settings.items():
            if name == "source" or (name in each.named and name != "data"):
                continue
            other = first.setdefault(name, each)
            sides = stated({name: other.settings[name]}), stated({name: value})
            if name == "data" and differences(sides):
                yield _other_data(other, each)
            elif other.row.algorithm != each.row.algorithm:
                yield from unlike_settings(other.cells() + each.cells(), *sides)


def unlike_settings(cells: tuple[Place, ...], *sides: Facts) -> list[WarningRecord]:
    pair = f"{cells[0].algorithm} and {cells[1].algorithm}"
    mend = "A difference between them may come from that and not from the algorithm."
    return [WarningRecord("settings", f"{pair} also differ in {found}.", mend, cells) for found in differences(sides)]


def _other_data(one: LabelledRow, other: LabelledRow) -> WarningRecord:
    a, b = (next(r.description for r in each.row.runs if r.description.data) for each in (one, other))
    parts = [found.name for found in differences(map(of_data, (a, b))) if found.name.startswith("the examples of")]
    change = listed(parts) or "its examples"
    if a.classes != b.classes:
        change = f"its classes (only one has {listed(sorted({*a.classes} ^ {*b.classes}) or ['this order'])})"
    cause = f"The runs on {one.row.dataset} were trained on data that differs in {change}."
    return WarningRecord(
        "data", cause, "They get rows of their own, and are not compared.", one.cells() + other.cells()
    )


def _quantities(rows: list[LabelledRow]) -> Iterator[WarningRecord]:
    """These warnings concern no cell as a whole, since its accuracy is sound."""
    runs = {id(run.measured.quantities): run.measured for each in rows for run in each.row.runs}.values()
    names: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in dict.fromkeys(name for measured in runs for name in measured.quantities):
        having = [measured for measured in runs if name in measured.quantities]
        if found := differences(of_quantity(measured.quantities[name]) for measured in having):
            kind = "measure_settings" if name in having[0].samples else "bound_settings"
            names[kind, " and in ".join(map(str, found))].append(name)
    for (kind, what), own in names.items():
        cause = (
            f"On {rows[0].row.dataset} the runs differ in {what} for {listed(own)}, so those values are not comparable."
        )
        yield WarningRecord(kind, cause, "Run `dbsharp measure --overwrite` with one setting.")


def _idle(rows: list[LabelledRow]) -> Iterator[WarningRecord]:
    """A sweep gives every algorithm the same --hparams, so one that acts on another row is no mistake in this one."""
    trained = [each for each in rows if not (each.row.untrained or each.row.runs[0].description.combined)]
    idle = [(each, {k: v for run in each.row.runs for k, v in run.description.idle.items()}) for each in trained]
    for each, own in idle:
        for name, reason in own.items():
            typed = each.row.runs[0].typed.get(name)
            acts = any(name not in theirs and other.row.runs[0].typed.get(name) == typed for other, theirs in idle)
            if f"hparams.{name}" in each.named or typed is None or not acts:
                cause = f"{name} had no effect on {each.row.algorithm}: {reason}."
                yield WarningRecord("idle", cause, "Draw no conclusion about it from these rows.", each.cells())
