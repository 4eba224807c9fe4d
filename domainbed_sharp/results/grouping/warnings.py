"""The warnings that a sweep's rows give cause for. A clean sweep has none."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from os.path import basename, dirname, join

from domainbed_sharp.records.warnings import Place, WarningRecord, listed
from domainbed_sharp.results.grouping.facts import text
from domainbed_sharp.results.grouping.labels import LabelledRow, differences
from domainbed_sharp.results.grouping.pools import pools
from domainbed_sharp.results.reading.run_data import Absent, RunData

RELAUNCH = (
    "Launch the sweep again to finish them. Until then, a cell may be chosen among fewer runs than its neighbours."
)


def row_warnings(rows: list[LabelledRow], absent: list[Absent]) -> Iterator[WarningRecord]:
    by_algorithm: dict[tuple, list[LabelledRow]] = defaultdict(list)
    for each in rows:
        by_algorithm[each.row.runs[0].slot.dataset, each.row.algorithm].append(each)
    explained, typed = set(), {id(each): {text(run.typed) for run in each.row.runs} for each in rows if absent}
    for lost in absent:
        cells: tuple[Place, ...] = ()
        if slot := lost.slot:
            peers = by_algorithm[slot.dataset, slot.algorithm]
            homes = [each for each in peers if text(lost.typed) in typed[id(each)]]
            explained |= {(id(each), slot.position) for each in homes}
            cells = tuple(cell for each in homes for cell in each.cells(slot.test_envs))
            cells = cells or (Place(slot.dataset, slot.algorithm),)
        yield replace(_absence(lost), cells=cells)
    for each in rows:
        yield from _holes(each, explained)
        yield from _mixtures(each)
        for run in each.row.runs:
            yield from (replace(w, cells=each.cells(run.slot.test_envs), runs=(run.path,)) for w in _own(each, run))
    yield from _outgrown(rows)
    for dataset in dict.fromkeys(each.row.dataset for each in rows):
        yield from _unlike_rows([each for each in rows if each.row.dataset == dataset])


def _absence(run: Absent) -> WarningRecord:
    if run.error:
        reason = run.error.strip().splitlines()[0][:200].rstrip(".") if run.error.strip() else "no reason"
        return WarningRecord("failed", f"A run failed, and is left out: {reason}.", RELAUNCH, runs=(run.path,))
    if run.started:
        cause = "Unfinished runs are left out; --include_unfinished counts them."
        return WarningRecord("unfinished", cause, RELAUNCH, runs=(run.path,))
    return WarningRecord("missing", "Runs that were launched have not started.", RELAUNCH, runs=(run.path,))


def _own(each: LabelledRow, run: RunData) -> Iterator[WarningRecord]:
    yield from run.description.warnings
    if not run.finished:
        yield WarningRecord("unfinished", "Unfinished runs are counted, up to their last record.", RELAUNCH)
    elif run.description.error:
        cause = f"Measuring failed, so some values are missing: {run.description.error[:200].rstrip('.')}."
        yield WarningRecord("not_measured", cause, "Run `dbsharp measure` on them.")
    if len(run.slot.test_envs) > 2 and each.row.source is None:
        mend = "The tables need one target, a pair for `loo`, or one source. `load_results` has their rows."
        yield WarningRecord("not_reported", "Runs that hold out three or more environments are in no table.", mend)


def _holes(each: LabelledRow, explained: set[tuple]) -> Iterator[WarningRecord]:
    """Runs that the rest of the row has: every trial with every draw on every target."""
    if ("seed",) in each.row.facts:
        return
    positions = {run.slot.position for run in each.row.runs}
    for size in sorted({len(envs) for _, _, envs in positions}):
        axes = [sorted(set(axis)) for axis in zip(*(p for p in positions if len(p[2]) == size), strict=True)]
        # Far more holes than runs are no search with gaps, but runs that were chosen one by one.
        expected = product(*axes) if len(axes[0]) * len(axes[1]) * len(axes[2]) < 10**6 else ()
        holes = [p for p in expected if p not in positions and (id(each), p) not in explained]
        if holes:
            named = (
                f"trial {t}, draw {d} on {'+'.join(each.row.environments[e] for e in envs)}" for t, d, envs in holes
            )
            cause = f"{each.label} on {each.row.dataset} lacks {len(holes)} of its runs: {listed(named, '; ', 2)}."
            yield WarningRecord("missing", cause, RELAUNCH, each.cells(sorted({e for p in holes for e in p[2]})))
    targets = {envs[0] for _, _, envs in positions if len(envs) == 1}
    idle = [
        run.path for run in each.row.runs if len(run.slot.test_envs) == 2 and targets.isdisjoint(run.slot.test_envs)
    ]
    if idle and each.row.source is None:
        cause = "Runs that hold out a pair of environments serve only `loo`, which also needs each one held out alone."
        yield WarningRecord("not_reported", cause, "Add those runs.", each.cells(), tuple(idle))


def _outgrown(rows: list[LabelledRow]) -> Iterator[WarningRecord]:
    """Ensembles and soups that lack some of their pool's runs."""
    made = [(each, run, run.description.combined) for each in rows for run in each.row.runs if run.description.combined]
    draws: dict[tuple, set[str]] = defaultdict(set)
    peers: dict[str, set[str]] = {}
    for index, (_, pool) in enumerate(pools(rows) if made else ()):
        for run in (run for each in pool for run in each.row.runs):
            peers[run.path] = draws[index, dirname(run.path), run.slot.trial_seed, run.slot.test_envs]
            peers[run.path].add(basename(run.path))
    for each, run, combined in made:
        members = {member.run for member in combined.members}
        if any(peers.get(join(dirname(run.path), name), members) - members for name in members):
            cause = "The sweep has gained runs since these ensembles or soups were made, or --algorithms left some out."
            yield WarningRecord("members", cause, "Run `dbsharp combine` again.", each.cells(run.slot.test_envs))


def _mixtures(each: LabelledRow) -> Iterator[WarningRecord]:
    """Differences that do not split a row."""
    ours = [run.description for run in each.row.runs if run.description.job]
    codes, commits = {d.code for d in ours}, {d.domainbed_commit for d in ours}
    # Release 0.1.0 recorded only the commit.
    edited = len(codes - {None}) > 1 or (None in codes and len(commits - {None}) > 1)
    if edited:
        cause = "The runs of one row were trained with different code: the checkout was edited between them."
        yield WarningRecord("code", cause, "If the edit changes what they compute, train them again.", each.cells())
    devices = {d.execution.device for d in ours if d.execution} - {None}
    if len(devices) > 1:
        cause = f"The runs of one row were trained on different devices ({' and '.join(sorted(map(str, devices)))})."
        yield WarningRecord("device", cause, "That changes their rounding, which acts like another seed.", each.cells())
    names = {frozenset(run.hparams) for run in each.row.runs if run.hparams.keys() > run.typed.keys()}
    if len(names) > 1 and not edited and not each.row.runs[0].description.combined:
        partial = sorted(
            frozenset.union(*names) - frozenset.intersection(*names) - {n for r in each.row.runs for n in r.typed}
        )
        cause = f"Only some runs of one row have the hyper-parameters {listed(partial)}, so their code differed."
        mend = "If the edit changes what they compute, train them again."
        yield from [WarningRecord("code", cause, mend, each.cells())] * bool(partial)


def _unlike_rows(rows: list[LabelledRow]) -> Iterator[WarningRecord]:
    """Settings in which the algorithms of a dataset differ, though no label says so."""
    first: dict[str, LabelledRow] = {}
    for each in rows:
        for name, value in each.settings.items():
            if name == "data" and first.setdefault(name, each).settings[name] != value:
                yield _other_data(first[name], each)
            elif name not in each.named and name not in ("data", "source"):
                other = first.setdefault(name, each)
                if other.row.algorithm != each.row.algorithm:
                    yield from unlike_settings(
                        other.cells() + each.cells(), {name: other.settings[name]}, {name: value}
                    )


def unlike_settings(cells: tuple[Place, ...], these: dict, those: dict) -> list[WarningRecord]:
    pair = f"{cells[0].algorithm} and {cells[1].algorithm}"
    mend = "A difference between them may come from that and not from the algorithm."
    return [
        WarningRecord("settings", f"{pair} also differ in {found}.", mend, cells) for found in differences(these, those)
    ]


def _other_data(one: LabelledRow, other: LabelledRow) -> WarningRecord:
    a, b = (next(r.description for r in each.row.runs if r.description.data) for each in (one, other))
    change = "examples"
    if a.classes != b.classes:
        change = f"classes (only one has {listed(sorted({*a.classes} ^ {*b.classes}) or ['this order'])})"
    cause = f"The runs on {one.row.dataset} were trained on data that differs in its {change}."
    return WarningRecord(
        "data", cause, "They get rows of their own, and are not compared.", one.cells() + other.cells()
    )
