"""Row labels: runs that were not trained alike never share one."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from domainbed_sharp.errors import warn
from domainbed_sharp.results.run_data import RunData

MODE = ("engine", "fast")


def distinct_runs(runs: list[RunData]) -> list[RunData]:
    """Without copies of a run. Runs that differ only in --seed get it as a setting, and so rows of their own."""
    slots: dict[str, dict[str, RunData]] = defaultdict(dict)
    for run in sorted(runs, key=lambda run: not run.finished):
        args = run.args
        place = [args[name] for name in ("dataset", "algorithm", "trial_seed", "hparams_seed")]
        slot = slots[_text([place, sorted(args["test_envs"]), run.settings, run.environments])]
        first = slot.setdefault(_text(args["seed"]), run)
        if first is not run:
            warn(f"{run.path} repeats the run {first.path}, and is left out.")
    clashes = [list(slot.values()) for slot in slots.values() if len(slot) > 1]
    for run in (run for clash in clashes for run in clash):
        run.settings["seed"] = run.args["seed"]
    if clashes:
        warn(
            f"{clashes[0][0].path} and {clashes[0][1].path} differ only in --seed, and get a row each. "
            "Repetitions are told by --trial_seed."
        )
    return [run for slot in slots.values() for run in slot.values()]


def dataset_labels(runs: list[RunData]) -> list[str]:
    """The dataset's name, with its environments where one name stands for several sets of them."""
    seen: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    for run in runs:
        seen[run.args["dataset"]].add(tuple(run.environments))
    for run in runs:  # a run of plain DomainBed does not know the names that a measured one does
        alike = [names for names in seen[run.args["dataset"]] if len(names) == len(run.environments)]
        numbered = tuple(map(str, range(len(run.environments))))
        if len(alike) == 2 and numbered in alike:
            run.environments = list(next(names for names in alike if names != numbered))
    kinds = {name: {tuple(r.environments) for r in runs if r.args["dataset"] == name} for name in seen}
    return [
        name if len(kinds[name]) == 1 else f"{name} [{', '.join(run.environments)}]"
        for run in runs
        for name in [run.args["dataset"]]
    ]


def algorithm_labels(runs: list[RunData]) -> list[tuple[str, str]]:
    """For each run its label, and the same without the settings of --hparams, which a grid varies.

    A label names the settings in which the algorithm's runs on the dataset differ. The engine and --fast are
    named wherever they differ at all.
    """
    peers: dict[tuple[str, str], list[RunData]] = defaultdict(list)
    for run in runs:
        peers[run.args["dataset"], run.args["algorithm"]].append(run)
    modes = _varying(runs, MODE)
    varying = {key: _varying(group, {name for run in group for name in run.settings}) for key, group in peers.items()}
    labels = []
    for run in runs:
        names = list(dict.fromkeys(modes + varying[run.args["dataset"], run.args["algorithm"]]))
        labels.append((_label(run, names), _label(run, [n for n in names if not n.startswith("hparams.")])))
    return labels


def _varying(runs: list[RunData], names: Iterable[str]) -> list[str]:
    return [name for name in sorted(names) if len({_text(run.settings.get(name)) for run in runs}) > 1]


def _label(run: RunData, names: list[str]) -> str:
    parts = []
    for name in names:
        short = name.removeprefix("hparams.")
        value = run.settings.get(name)
        shown = value if isinstance(value, str) and value.isidentifier() and value != "default" else _text(value)
        parts.append(f"{name if short in run.settings else short}={'default' if value is None else shown}")
    return run.args["algorithm"] + (f" [{', '.join(parts)}]" if parts else "")


def _text(value: Any) -> str:
    """Equal for equal values, also for 0 and 0.0."""
    whole = isinstance(value, float) and value.is_integer()
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)}: {_text(v)}" for k, v in sorted(value.items()) if v is not None) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_text, value)) + "]"
    return json.dumps(int(value) if whole else value)
