"""The intact records of one run folder's results.jsonl."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import chain, count

import msgspec
import numpy as np
from numpy.typing import NDArray

from domainbed_sharp.errors import UserError
from domainbed_sharp.job.arguments import PLACE_ARGS, TRAIN_DEFAULTS
from domainbed_sharp.job.protocol import DOMAINBEDS
from domainbed_sharp.job.search import without_point
from domainbed_sharp.results.reading.domainbed_names import ENVIRONMENTS
from domainbed_sharp.results.reading.measured import OwnFiles
from domainbed_sharp.results.reading.metrics import LOGGED, on_environment
from domainbed_sharp.results.reading.run_data import (
    Absent,
    Roles,
    RunData,
    Slot,
    Wanted,
    is_index,
    is_number,
    numbers,
    shared,
    typed_hparams,
)
from domainbed_sharp.results.reading.run_warnings import diverged_steps, run_warnings
from domainbed_sharp.results.reading.sharpness_table import OUT
from domainbed_sharp.store import migrate
from domainbed_sharp.store.description import Description
from domainbed_sharp.store.files import Row, open_text, read_rows
from domainbed_sharp.store.folder import RunFolder
from domainbed_sharp.store.schema import FORMAT, NewerFormat
from domainbed_sharp.store.warnings import WarningRecord

_NOT_SETTINGS = (*Slot.__struct_fields__, *PLACE_ARGS, "seed", "hparams")
_ACCURACY = re.compile(r"(fd_)?env\d+_\w+_acc")
PLAIN = Wanted()
_HELD_OUT = re.compile(r"env(\d{1,4})_out_acc")


@dataclass
class Reading:
    """What one folder gave. Plain DomainBed appends to a used folder, which may then hold several runs."""

    runs: list[RunData] = field(default_factory=list)
    absent: list[Absent] = field(default_factory=list)
    warnings: list[WarningRecord] = field(default_factory=list)


def read_folder(folder: RunFolder, wanted: Wanted = PLAIN) -> Reading:
    reading, path = Reading(), str(folder.path)

    def warn(cause: str) -> None:
        mend = "Every intact record counts. Restore the file, or train the run again."
        reading.warnings.append(WarningRecord("damaged", cause, mend, runs=(path,)))

    try:
        description = folder.read_description()
    except NewerFormat:
        raise
    except (UserError, OSError) as error:
        warn(f"{error} The run is kept apart, since its engine is unknown.")
        description = Description(FORMAT, "unknown")
    try:
        records = read_rows(folder.results, warn) if folder.results.is_file() else []
        if records and "test_in" in records[0] and "train_out" in records[0]:
            cause = f"{folder.results} is a log of khanrc/swad or of one of its forks, which is not DomainBed's format."
            reading.warnings.append(WarningRecord("format", cause, "Use that project's own scripts.", runs=(path,)))
            return reading
        groups = _grouped(records, folder, wanted.auto_lr, warn)
        if len(groups) > 1:
            warn(
                f"{folder.results} holds {len(groups)} runs with different arguments. They are kept apart, "
                "and get none of the folder's sharpness or bounds."
            )
        options = wanted, len(groups) == 1
        reading.runs = [run for group in groups if (run := _run(folder, description, group, warn, *options))]
        if not reading.runs and folder.done.exists():
            warn(f"{folder.path} is marked done and has no usable record in results.jsonl, so it is left out.")
        elif not reading.runs and (args := description.job or _printed_args(folder)):
            reading.absent.append(Absent(path, Slot.of(args), typed_hparams(args), failure(folder, description), True))
    except OSError as error:
        warn(f"{folder.path} is left out: {error}.")
    return reading


def failure(folder: RunFolder, description: Description) -> str | None:
    """Why an unfinished run stopped, as far as it said."""
    log = folder.path / "err.txt"
    if description.job or not log.is_file():
        return description.error
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 10_000))
        errors = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", file.read().decode(errors="replace"), re.MULTILINE)
    return errors[-1] if errors else None


def _printed_args(folder: RunFolder) -> Row | None:
    """The arguments that plain DomainBed printed to out.txt, which is all that is left of a run that failed at once."""
    if not (folder.path / "out.txt").is_file():
        return None
    with open_text(folder.path / "out.txt") as file:
        printed = dict(re.findall(r"^\t(\w+): (.*)$", file.read(20_000), re.MULTILINE))
    try:
        numbered = {name: json.loads(printed[name]) for name in ("test_envs", "trial_seed", "hparams_seed")}
    except (KeyError, ValueError):
        return None
    return printed | numbered | {"hparams": None if printed.get("hparams") == "None" else printed.get("hparams")}


def _grouped(records: list[Row], folder: RunFolder, auto_lr: bool, warn: Callable[[str], None]) -> list[list[Row]]:
    ignored = (*PLACE_ARGS, "holdout_fraction") if auto_lr else PLACE_ARGS
    groups: dict[str, list[Row]] = defaultdict(list)
    previous, key, invalid = None, None, 0
    for record in records:
        args = record.get("args")
        if args != previous:
            previous, key = args, None
            if Slot.of(args):
                key = json.dumps({k: v for k, v in record["args"].items() if k not in ignored}, sort_keys=True)
        if key and is_index(record.get("step")):
            groups[key].append(record)
        else:
            invalid += 1
    if invalid:
        warn(f"{folder.results}: left out {invalid} records without a valid step, dataset, algorithm or test_envs.")
    return list(groups.values())


def _run(
    folder: RunFolder,
    description: Description,
    records: list[Row],
    warn: Callable[[str], None],
    wanted: Wanted,
    alone: bool,
) -> RunData | None:
    if wanted.auto_lr:  # both phases of an ERM++ run count as one record, the later value of each key winning
        records = [{name: value for record in records for name, value in record.items()}]
    args, slot = TRAIN_DEFAULTS | records[0]["args"], Slot.of(records[0]["args"])
    assert slot is not None
    # As in DomainBed, validation takes the environments from 0 up to the first that no record has.
    n_validated = next(env for env in count() if not any(f"env{env}_out_acc" in record for record in records))
    protocol = description.protocol if alone else DOMAINBEDS
    if protocol.envs("target"):
        slot = msgspec.structs.replace(slot, test_envs=tuple(protocol.envs("target")))
    targets, validation = list(slot.test_envs), protocol.envs("validation")
    sources = protocol.envs("source") or [env for env in range(n_validated) if env not in targets]
    if not sources:  # where DomainBed would validate on nothing
        found = {int(match[1]) for record in records for key in record if (match := _HELD_OUT.fullmatch(key))}
        sources = sorted(found - {*targets})
    if not sources:
        warn(f"{folder.results}: left out {len(records)} records, where a source environment is missing.")
        return None
    phase = "fd_" if wanted.auto_lr else ""
    keys = [f"{phase}env{env}_in_acc" for env in targets] + [f"env{env}_out_acc" for env in targets + sources]
    table = numbers([record.get(key) for record in records for key in keys]).reshape(len(records), -1)
    sound = (table >= 0) & (table <= 1)
    whole = sound.all(1)
    for column, lost in Counter(sound[~whole].argmin(1).tolist()).items():
        step = records[int(np.flatnonzero(~sound[:, column])[0])]["step"]
        warn(f"{folder.results}: left out {lost} records, from step {step}, where {keys[column]} is missing or NaN.")
    by_step = {records[index]["step"]: index for index in np.flatnonzero(whole).tolist()}
    if repeated := int(whole.sum()) - len(by_step):
        warn(f"{folder.results}: left out {repeated} duplicate records of a restarted run; the later ones count.")
    if not by_step:
        return None
    finished, steps = folder.done.exists(), sorted(by_step)
    # A fork may stop early, and then our own count of its steps agrees with its records.
    progress = description.progress
    taken = progress.done if progress and progress.done <= progress.steps else args["steps"]
    if finished and is_index(taken) and steps[-1] < taken - 1:
        warn(f"{folder.results} has no record of its last step, so step {steps[-1]} stands in for it.")

    kept = [by_step[step] for step in steps]
    target_in, target_out, held_out = np.split(table[kept], [len(targets), 2 * len(targets)], axis=1)
    n_envs = max(n_validated, targets[-1] + 1, sources[-1] + 1, len(protocol.roles))
    names = description.environments or ENVIRONMENTS.get(slot.dataset, ())
    first, typed = records[kept[0]].get("hparams"), typed_hparams(args)
    roles, records = Roles(n_envs, targets, sources, validation), [records[index] for index in kept]
    accuracy = np.ascontiguousarray(held_out).mean(1)

    at = np.unique([len(steps) - 1, accuracy.argmax(), *target_in.argmax(0)])
    at = np.arange(len(steps)) if wanted.every_step or validation else at
    own = OwnFiles(description, [steps[index] for index in at], roles, wanted)
    if alone:
        own.read(folder, warn, sparse=len(at) < len(steps))
    own.columns |= _recorded([records[index] for index in at], roles, wanted)
    if own.table:
        sizes, shares = own.table.sizes[OUT][:, sources], held_out[at]
        with np.errstate(all="ignore"):
            own.columns["val_stderr"] = np.sqrt((shares * (1 - shares) / sizes).sum(1)) / len(sources)
    diverged = np.full(len(steps), False)
    if own.table:
        diverged[at] = own.columns.pop("diverged") > 0
    else:
        diverged = diverged_steps(records, held_out)
    measured = own.measured(at)
    base, method = migrate.algorithm(slot.algorithm)
    return RunData(
        path=str(folder.path),
        slot=slot,
        base=base,
        method=method,
        seed=args["seed"],
        args={name: value for name, value in args.items() if name not in _NOT_SETTINGS},
        steps_asked=args["steps"] if is_index(args["steps"]) else None,
        checkpoint_freq=args["checkpoint_freq"] if is_index(args["checkpoint_freq"]) else None,
        holdout_fraction=args["holdout_fraction"] if is_number(args["holdout_fraction"]) else None,
        typed=typed,
        hparams=typed | (without_point(first) if isinstance(first, dict) else {}),
        description=replace(description, quantities={}, inputs=shared(description.inputs)),
        environments=tuple(names if len(names) == n_envs else map(str, range(n_envs))),
        finished=finished,
        steps=np.array(steps),
        target_in=target_in.copy(),
        target_out=target_out.copy(),
        validation=accuracy,
        seconds=float(numbers([record.get("step_time") for record in records]) @ np.diff(steps, prepend=-1)),
        measured=measured,
        diverged=diverged,
        warnings=tuple(run_warnings(folder, description, measured, diverged)),
    )


def _recorded(records: list[Row], roles: Roles, wanted: Wanted) -> dict[str, NDArray]:
    """The logged values, and the accuracies that DomainBed's rules do not read."""

    def accuracies(envs: list[int], split: str) -> NDArray:
        found = numbers([record.get(f"env{env}_{split}_acc") for record in records for env in envs])
        return found.reshape(len(records), -1)

    names = (name for name in dict.fromkeys(chain(*records)) if wanted.logs(name))
    logged = {n: numbers([r.get(n) for r in records]) for n in names if n != "step" and not _ACCURACY.fullmatch(n)}
    columns = {LOGGED + name: column for name, column in logged.items() if not np.isnan(column).all()}
    if roles.validation:
        columns["ood_accuracy"] = accuracies(roles.validation, "in").mean(1)
    if wanted.addresses("accuracy"):
        columns["accuracy@train"] = accuracies(roles.sources, "in").mean(1)
        columns["accuracy@val"] = accuracies(roles.sources, "out").mean(1)
        for env in range(roles.n_envs):
            columns[on_environment("accuracy", env)] = accuracies([env], "out" if env in roles.sources else "in")
    return columns


def warnings_of(folder: RunFolder) -> list[WarningRecord]:
    """What the tables will say of this run alone, besides what it has said itself."""
    return [replace(each, runs=(run.path,)) for run in read_folder(folder).runs for each in run.warnings]
