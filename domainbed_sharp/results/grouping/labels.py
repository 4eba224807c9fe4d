"""The names of datasets and rows. A row's label names the settings that tell it from the others."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from domainbed_sharp.errors import UserError, unknown
from domainbed_sharp.job.search import GRID_SEARCH
from domainbed_sharp.results.grouping.comparability import differences, text
from domainbed_sharp.results.grouping.facts import SEARCHED, UNSET
from domainbed_sharp.results.grouping.rows import TableRow
from domainbed_sharp.results.reading.domainbed_names import algorithm_rank, dataset_rank
from domainbed_sharp.results.reading.run_data import RunData
from domainbed_sharp.store.files import Row
from domainbed_sharp.store.warnings import Place

AVERAGE = "Avg"
# These are named wherever they differ at all, and not only among the rows of one algorithm.
MODES = ("engine", "fast", "precision", "compile", "eval_samples", "shared_start")
DATA = ("data",)  # the same within a dataset
START = tuple(f"hparams.{name}" for name in ("backbone", "frozen_features", "image_size", "weights"))
NETWORK = (*START, "hparams.head", "hparams.tune")
# Any algorithm can be given these, so a row that lacks one differs from a row that has it.
ANYONES = (
    *NETWORK,
    *(f"hparams.{name}" for name in ("optimizer", "schedule", "warmup_steps", "text_margin", "domains_per_step")),
)


@dataclass(frozen=True)
class LabelledRow:
    row: TableRow
    label: str
    family: str  # the label without hyper-parameters, which a grid varies
    named: tuple[str, ...]
    settings: Row

    def cells(self, test_envs: Iterable[int] = ()) -> tuple[Place, ...]:
        names = [self.row.environments[env] for env in test_envs if env < len(self.row.environments)]
        return tuple(Place(self.row.dataset, self.label, name) for name in names or [None])  # type: ignore[list-item]


def readable(names: Iterable[str]) -> tuple[str, ...]:
    r"""Names of environments that fit on a line, and cannot be taken for one another or for the average.

    >>> readable(["Łódź", "Avg", "a\nb", "\udce9"])
    ('Łódź', 'Avg (domain 1)', 'a\\nb', '\\xe9')
    """
    escaped = ["".join(c if c.isprintable() else ascii(c)[1:-1].replace(r"\udc", r"\x") for c in n) for n in names]
    counts = Counter([AVERAGE, *escaped])
    return tuple(name if counts[name] == 1 else f"{name} (domain {index})" for index, name in enumerate(escaped))


def dataset_labels(runs: list[RunData]) -> list[tuple[str, tuple[str, ...]]]:
    """For each run its dataset's label and environments. The label lists those where one name has several sets."""
    seen: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    for run in runs:
        seen[run.slot.dataset].add(run.environments)
    labels = {}
    for dataset, kinds in seen.items():
        meant = {}
        for names in kinds:  # a run of plain DomainBed does not know the names that a measured one does
            numbered = tuple(map(str, range(len(names))))
            alike = [other for other in kinds if len(other) == len(names) and other != numbered]
            meant[names] = readable(alike[0] if names == numbered and len(alike) == 1 else names)
        for names, shown in meant.items():
            labels[dataset, names] = f"{dataset} [{', '.join(shown)}]" if len({*meant.values()}) > 1 else dataset, shown
    return [labels[run.slot.dataset, run.environments] for run in runs]


def labelled(rows: list[TableRow]) -> list[LabelledRow]:
    """The rows with their labels, in the order of the tables."""
    modes = [name for name in MODES if len({row.facts[name,] for row in rows}) > 1]
    found = []
    for dataset in sorted({row.dataset for row in rows}, key=dataset_rank):
        own = [row for row in rows if row.dataset == dataset]
        if all(row.facts["val_envs",] == UNSET for row in own):
            own = [replace(row, facts={k: v for k, v in row.facts.items() if k != ("val_envs",)}) for row in own]
        shared = modes + [name for name in DATA if len({row.facts.get((name,)) for row in own} - {None}) > 1]
        peers: dict[str, list[TableRow]] = defaultdict(list)
        for row in own:
            peers[row.algorithm].append(row)
        varying = {algorithm: _varying(group) for algorithm, group in peers.items()}
        compared = _worth_comparing(own, [name for names in varying.values() for name in names])
        for algorithm in sorted(
            peers, key=lambda name: algorithm_rank((run := peers[name][0].runs[0]).base, run.method)
        ):
            found += _label_peers(peers[algorithm], list(dict.fromkeys(shared + varying[algorithm])), compared)
    return found


def _varying(rows: list[TableRow]) -> list[str]:
    seeded = {"seed" for row in rows if ("seed",) in row.facts and len(rows) > 1}
    return sorted({each.key[0] for each in differences(row.facts for row in rows)} - set(DATA) | seeded)


def _worth_comparing(rows: list[TableRow], named: list[str]) -> list[str]:
    """Hyper-parameters that a user set, and switches that differ. Other defaults may depend on the algorithm."""
    switches: dict[str, set[str]] = defaultdict(set)
    rows = [row for row in rows if not row.untrained]
    for row in rows:
        for key, value in row.facts.items():
            if key[1:] == ("default",) and value in ("true", "false"):
                switches[key[0]].add(value)
    typed = {f"hparams.{name}" for row in rows for run in row.runs for name in run.typed}
    differing = {name for name, values in switches.items() if len(values) > 1}
    # Each algorithm searches over its own hyper-parameters too.
    return sorted({*typed, *differing, *(n for n in named if n.startswith("hparams."))} - {f"hparams.{GRID_SEARCH}"})


def _value(row: TableRow, name: str) -> str | None:
    """The value in the row's facts. For a hyper-parameter that is searched, it is the default."""
    given = (text(run.checkpoint_freq) for run in row.runs if run.checkpoint_freq)
    typed = next(given, None) if name == "checkpoint_freq" else None
    return row.facts.get((name,), row.facts.get((name, "default"), typed))


def _was_typed(row: TableRow, name: str) -> bool:
    if name.startswith("hparams."):
        return any(name.removeprefix("hparams.") in run.typed for run in row.runs)
    given = ({"steps": run.steps_asked, "checkpoint_freq": run.checkpoint_freq} for run in row.runs)
    return any(each.get(name, True) is not None for each in given)


def _shown(rows: list[TableRow], name: str) -> list[str | None]:
    """What each row's label says of the setting, if anything."""
    typed = [_was_typed(row, name) for row in rows]
    defaults = {_value(row, name) for row, given in zip(rows, typed, strict=True) if not given} - {None}
    untyped = [row for row, given in zip(rows, typed, strict=True) if not given]
    searches_differ = len(defaults) < 2 and name in _varying(untyped)
    texts: list[str | None] = []
    for row, given in zip(rows, typed, strict=True):
        value = _value(row, name)
        if value is None and name in ("seed", *DATA):
            texts.append(None)
        elif not given and searches_differ:
            texts.append(f"search {1 + [id(each) for each in untyped].index(id(row))}")
        elif value in (None, UNSET) or (not given and len(defaults) < 2):
            texts.append("default")
        else:
            plain = json.loads(str(value))
            bare = isinstance(plain, str) and (plain.isidentifier() or name == "data") and plain != "default"
            texts.append(plain if bare else value)
    return texts


def _label_peers(rows: list[TableRow], names: list[str], compared: list[str]) -> list[LabelledRow]:
    """The rows of one dataset and algorithm, in the order of their settings' values."""
    shown = {name: _shown(rows, name) for name in names}
    found, taken = [], Counter[str]()
    for index, row in enumerate(rows):
        parts = {name: value for name in names if (value := shown[name][index])}
        if row.source is not None:
            parts["source"] = row.environments[row.source]
        label = _label(row, parts)
        taken[label] += 1
        label += f" ({taken[label]})" * (taken[label] > 1)
        family = _label(row, {name: value for name, value in parts.items() if not name.startswith("hparams.")})
        order = [_by_value(parts.get(name)) for name in names], row.source or 0
        found.append((order, LabelledRow(row, label, family, tuple(parts), _settings(row, compared))))
    return [each for _, each in sorted(found, key=lambda pair: pair[0])]


def _label(row: TableRow, parts: dict[str, str]) -> str:
    def short(name: str) -> str:
        bare = name.removeprefix("hparams.")
        return name if (bare,) in row.facts else bare

    inside = [*filter(None, [row.runs[0].method]), *(f"{short(name)}={value}" for name, value in parts.items())]
    return f"{row.runs[0].base} [{', '.join(inside)}]" if parts else row.algorithm


def _by_value(value: str | None) -> tuple:
    try:
        number = float(value or "")
    except ValueError:
        return 0 if value is None else 2, 0.0, value or ""
    return 1, number, ""


def _settings(row: TableRow, compared: list[str]) -> Row:
    """The row's settings as plain values, for comparing it with the rows of other algorithms."""
    settings: dict[str, Any] = {key[0]: json.loads(value) for key, value in row.facts.items() if len(key) == 1}
    if row.untrained:  # so only its network counts
        settings = {name: value for name, value in settings.items() if name in (*MODES, *DATA, "holdout_fraction")}
        compared = [name for name in compared if name in START]
    for name in compared:
        value = _value(row, name)
        if row.facts.get((name, "fixed")) == SEARCHED:
            settings[name] = f"searched around {value}" if value else SEARCHED
        elif value is not None or name in ANYONES:
            settings[name] = json.loads(value or UNSET)
    return settings | ({} if row.source is None else {"source": row.source})


def chosen_labels(frame: Any, wanted: Iterable[str] | None) -> list[str]:
    """The rows that `wanted` names, in its order. A name that is no row's whole label stands for all its rows."""
    rows = frame.drop_duplicates("algorithm")
    found: dict[str, list[str]] = defaultdict(list)
    for label, name in zip(rows["algorithm"], rows["algorithm_name"], strict=True):
        found[name].append(label)
    found |= {label: [label] for label in rows["algorithm"]}
    for name in set(wanted or ()) - found.keys():
        raise UserError(unknown("row", name, found))
    return list(dict.fromkeys(label for name in wanted or rows["algorithm"] for label in found[name]))
