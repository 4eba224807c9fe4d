"""Which runs share a row of the tables: those whose facts agree."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from os.path import dirname

from domainbed_sharp.job.seeds import seed_hash
from domainbed_sharp.results.grouping.comparability import Facts, agree, text
from domainbed_sharp.results.grouping.facts import AlgorithmSettings
from domainbed_sharp.results.reading.run_data import RunData
from domainbed_sharp.store.warnings import WarningRecord


@dataclass
class TableRow:
    dataset: str  # its label
    environments: tuple[str, ...]
    facts: Facts = field(default_factory=dict)
    runs: list[RunData] = field(default_factory=list)
    source: int | None = None  # the one environment that its runs train on, in a table of source by target

    @property
    def algorithm(self) -> str:
        return self.runs[0].slot.algorithm

    @property
    def untrained(self) -> bool:
        return self.runs[0].description.untrained


@dataclass
class _Gathering:
    """A row while it is being filled."""

    facts: Facts = field(default_factory=dict)
    runs: list[RunData] = field(default_factory=list)
    positions: set[tuple] = field(default_factory=set)
    marks: set[tuple] = field(default_factory=set)

    def add(self, runs: list[RunData], facts: Facts) -> None:
        self.facts |= facts
        self.runs += runs
        self.positions.update(run.slot.position for run in runs)
        self.marks.update(_marks(runs[0]))

    def affinity(self, runs: list[RunData]) -> list[bool]:
        vacant = self.positions.isdisjoint(run.slot.position for run in runs)
        return [vacant, *(mark in self.marks for mark in _marks(runs[0]))]


def _marks(run: RunData) -> list[tuple]:
    """What tells where a run belongs when several rows agree with it, the weightiest first."""
    trial = run.slot.trial_seed
    return [(text(run.typed),), (dirname(run.path), trial, run.slot.test_envs), (dirname(run.path), trial), (trial,)]


def _content(run: RunData) -> tuple:
    """An order of runs in which the names of their folders play no part."""
    return not run.finished, run.slot.position, text(run.typed), run.validation.tobytes(), run.target_in.tobytes()


def rows_of(
    dataset: str, environments: tuple[str, ...], runs: list[RunData]
) -> tuple[list[TableRow], list[WarningRecord]]:
    """The rows of one dataset and algorithm, without the runs that repeat another."""
    settings, runs = AlgorithmSettings(runs), sorted(runs, key=_content)
    # With three environments a held-out pair is also a single source. It is for `loo` if there are single targets.
    by_source = len(environments) > 3 or (len(environments) == 3 and all(len(r.slot.test_envs) > 1 for r in runs))
    # The draws of one search stay together where they agree: a draw may share no fact that tells it from another's.
    searches: dict[tuple, list[RunData]] = defaultdict(list)
    for run in runs:
        searches[dirname(run.path), text(run.typed), run.slot.trial_seed, run.slot.test_envs].append(run)
    gathered: list[_Gathering] = []
    for search in sorted(searches.values(), key=len, reverse=True):
        parts: list[_Gathering] = []
        sources = set(range(len(environments))) - set(search[0].slot.test_envs)
        source = {("source",): text(min(sources) if by_source and len(sources) == 1 else None)}
        for run in search:
            _join(parts, [run], settings.facts(run) | source)
        for part in parts:
            _join(gathered, part.runs, part.facts)
    rows, warnings = [], list[WarningRecord]()
    for each in gathered:
        source_text = each.facts.pop(("source",))
        row = TableRow(
            dataset, environments, each.facts, each.runs, int(source_text) if source_text.isdigit() else None
        )
        rows += _one_run_a_position(row, warnings)
    return rows, warnings


def _join(gathered: list[_Gathering], runs: list[RunData], facts: Facts) -> None:
    fitting = [each for each in gathered if agree(facts, each.facts)]
    if not fitting:
        gathered += (fitting := [_Gathering()])
    max(fitting, key=lambda each: each.affinity(runs)).add(runs, facts)


def _one_run_a_position(row: TableRow, warnings: list[WarningRecord]) -> list[TableRow]:
    """Of several copies, the best measured stays.

    A run that differs from another only in --seed gets a row of its own.
    """
    by_position: dict[tuple, dict[str, RunData]] = defaultdict(dict)
    for run in sorted(row.runs, key=_content):
        first = by_position[run.slot.position].setdefault(text(run.seed), run)
        if first is not run:
            if run.finished and len(run.measured.names) > len(first.measured.names):
                by_position[run.slot.position][text(run.seed)], first, run = run, run, first
            cause = f"{run.path} repeats the run {first.path}, and is left out."
            warnings.append(WarningRecord("repeated", cause, "Move one of the two away.", runs=(run.path, first.path)))
    seeds, folders = Counter(text(run.seed) for run in row.runs), Counter(dirname(run.path) for run in row.runs)
    main: list[RunData] = []
    others: dict[str, list[RunData]] = defaultdict(list)
    for rivals in (list(by_seed.values()) for by_seed in by_position.values()):
        if len(rivals) > 1:
            rivals.sort(
                key=lambda r: (not _has_sweep_seed(r), -seeds[text(r.seed)], -folders[dirname(r.path)], text(r.seed))
            )
            cause = f"{rivals[0].path} and {rivals[1].path} differ only in --seed, so the latter gets a row of its own."
            mend = "Repetitions are told apart by --trial_seed."
            warnings.append(WarningRecord("seed", cause, mend, runs=tuple(run.path for run in rivals[1:])))
        main.append(rivals[0])
        for run in rivals[1:]:
            others[text(run.seed)].append(run)
    if others and len({text(run.seed) for run in main}) == 1 and not _has_sweep_seed(main[0]):
        others[text(main[0].seed)], main = main, []
    seeded = [replace(row, facts=row.facts | {("seed",): seed}, runs=runs) for seed, runs in others.items()]
    return [replace(row, runs=main)] * bool(main) + seeded


def _has_sweep_seed(run: RunData) -> bool:
    slot = run.slot
    bases = slot.algorithm, slot.algorithm.split("+")[0], "ERM"
    return run.seed in [
        seed_hash(slot.dataset, b, list(slot.test_envs), slot.hparams_seed, slot.trial_seed) for b in bases
    ]
