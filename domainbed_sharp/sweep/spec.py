"""A sweep's description, from a TOML file or from DomainBed's flags."""

import json
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from domainbed_sharp.errors import UserError
from domainbed_sharp.job.execution import Execution
from domainbed_sharp.job.options import option, options_of, picked
from domainbed_sharp.job.settings import HookSettings
from domainbed_sharp.store.files import open_text
from domainbed_sharp.store.job import Job
from domainbed_sharp.values import MAX_NESTING, Count, Names, Share, Text, Whole, sifted, too_deep

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_SPEC_BYTES = 1_000_000
ODD_SPACES = "[\u00a0\u2000-\u200d\u202f\u3000\ufeff]"  # which text copied from a web page brings

HPARAM_TABLES = ("hparams", "grid", "search")  # fixed, compared and searched

CUT_AT = 0.2

Table = dict[str, Any]
_FILLED = Meta(min_length=1)
_Table = Annotated[Table, Meta(description="a table")]
_SomeNames = Annotated[Names, _FILLED]
_Fixed = Annotated[Table, Meta(description="a table of numbers, text and switches")]
_Grid = Annotated[dict[str, Annotated[list, _FILLED]], Meta(description="a table of lists, as in lr = [0.001, 0.01]")]
_Targets = Annotated[
    Literal["single", "pairs"] | Annotated[tuple[Whole | Annotated[list[Whole], _FILLED], ...], _FILLED],
    Meta(description='"single", "pairs", or a list such as [0, 1, [2, 3]]'),
]


@dataclass(frozen=True)
class SweepOptions:
    datasets: _SomeNames = option((), "default: all of the engine's")
    algorithms: _SomeNames = option((), "default: all of the engine's")
    output_dir: Text = option("", "the sweep's folder")
    test_envs: _Targets = option("single", None, in_sweeps="scoped")
    n_trials: Count = option(3, "repetitions of the whole search", in_sweeps="scoped")
    n_hparams: Count | None = option(None, "hyper-parameter draws, defaults first (default: 20)", in_sweeps="scoped")
    n_hparams_from: Whole = option(0, "the first draw (default: 0)", in_sweeps="scoped")
    hparams: _Fixed = option({}, None, in_sweeps="scoped")
    grid: _Grid = option({}, None, in_sweeps="scoped")
    search: _Grid = option({}, None, in_sweeps="scoped")
    keep: Count | None = option(None, "cut the search: only so many of each target's and trial's best draws go on")
    cut_at: Share | None = option(None, f"the share of the steps after which --keep chooses (default: {CUT_AT})")
    rerun: _SomeNames = option((), "set the runs of these algorithms aside, and train them again", in_sweeps="flag")
    command_launcher: Text = option("local", "local, dummy, multi_gpu, slurm, or one of your fork's")
    jobs: Count | None = option(None, "runs at once: in all for local, on each GPU for multi_gpu")
    slurm: _Table = option({}, None)


OF_EACH_RUN = {name: each for name, each in options_of(Job).items() if each.in_sweeps != "no"}
OPTIONS = options_of(SweepOptions) | OF_EACH_RUN | options_of(Execution)
SCOPED = {name: each.kind for name, each in OPTIONS.items() if each.in_sweeps == "scoped"}
TOP = {name: each.kind for name, each in OPTIONS.items()} | dict.fromkeys(["hook", "dataset", "algorithm"], _Table)
HOOK = {name: each.kind for name, each in options_of(HookSettings).items()}
SLURM = {
    **dict.fromkeys(["partition", "account", "qos", "constraint", "exclude", "gres", "mem"], Text),
    **dict.fromkeys(["minutes", "cpus", "gpus", "max_running", "runs_per_task"], Count),
    "setup": Annotated[_SomeNames, Meta(description="a list of shell lines to run before each task")],
}


@dataclass(frozen=True)
class Spec:
    """A checked spec file, and the flags that override it."""

    file: Table
    flags: Table
    hparams_text: str | None  # the flag's own, which DomainBed hashes as it was typed

    @classmethod
    def checked(cls, file: Table, flags: Table) -> tuple["Spec", list[str]]:
        """The values without misspelt keys and wrong types, and a message for each of those."""
        text = flags.get("hparams_text")
        file, problems = _checked(file)
        flags, further = _checked({key: value for key, value in flags.items() if key != "hparams_text"})
        for name in (name for name, each in OPTIONS.items() if each.in_sweeps == "flag" and name in file):
            further.append(f"In a spec, `{name}` would act again at every launch. Give it as the flag --{name}.")
        return cls(file, flags, text), problems + further

    def resolved(self, dataset: str = "", algorithm: str = "") -> tuple[SweepOptions, Job]:
        """The sweep's options and what all its jobs share, with the sections of this dataset and algorithm applied."""
        values: Table = {table: {} for table in HPARAM_TABLES}
        sections = self.file["dataset"].get(dataset, {}), self.file["algorithm"].get(algorithm, {})
        for layer in (self.file, *sections, self.flags):
            named = {name for table in HPARAM_TABLES for name in layer.get(table, ())}
            kept = {table: {k: v for k, v in values[table].items() if k not in named} for table in HPARAM_TABLES}
            values |= layer | {table: kept[table] | layer.get(table, {}) for table in HPARAM_TABLES}
        values |= {name: self.file[name] | self.flags[name] for name in ("hook", "slurm")}
        values |= {name: os.path.expanduser(values[name]) for name in ("output_dir", "data_dir") if name in values}
        of_jobs = {name: values[name] for name in (*OF_EACH_RUN, *options_of(Execution), "hook") if name in values}
        return SweepOptions(**picked(SweepOptions, values)), Job.asked(of_jobs)


def read_spec(path: Path) -> Table:
    """The file's tables, not yet checked."""
    if not path.is_file():
        raise UserError(f"There is no spec file {path}.")
    if path.stat().st_size > MAX_SPEC_BYTES:
        raise UserError(f"{path} is larger than {MAX_SPEC_BYTES:,} bytes, which no spec needs.")
    try:
        with open_text(path, "strict") as file:
            text = file.read()
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    deep = UserError(f"{path} is nested deeper than {MAX_NESTING} levels, which no spec needs.")
    # A long dotted key takes the parser quadratic time.
    if any(re.split("[=#]", line)[0].count(".") > 10 * MAX_NESTING for line in text.splitlines()):
        raise deep
    try:
        spec = tomllib.loads("\n".join(text.splitlines()))
    except RecursionError:
        raise deep from None
    except ValueError as error:
        hint = " Use straight quotes, not curly ones." if re.search("[“”‘’]", text) else ""
        hint += " Replace its non-breaking or invisible spaces with plain ones." * bool(re.search(ODD_SPACES, text))
        hint += " Remove the ``` lines around it." if "```" in text else ""
        hint += " Write a path with backslashes in 'single quotes'." if "\\" in text else ""
        raise UserError(f"{path} is not valid TOML: {error}.{hint}") from None
    if too_deep(spec):
        raise deep
    if not spec:
        raise UserError(
            f"{path} is empty, which would run every algorithm on every dataset. See docs/reference/sweeps.md."
        )
    return spec


def _checked(spec: Table) -> tuple[Table, list[str]]:
    problems: list[str] = []

    def table(values: Table, types: Table, name: str = "") -> Table:
        good, found = sifted(values, types, name)
        problems.extend(found)
        for key in set(HPARAM_TABLES) & set(good) if "grid" in types else ():
            try:
                json.dumps(good[key], allow_nan=False)  # TOML also has dates, inf and nan
            except (TypeError, ValueError):
                where = f"{name}{'.' * bool(name)}{key}"
                problems.append(f"{where} must be a table of numbers, text and switches, not {good.pop(key)!r:.80}.")
        for key in good.get("search", {}).keys() & {*good.get("grid", ()), *good.get("hparams", ())}:
            problems.append(f"{key} is in [search] and also in [grid] or [hparams]. Keep it in one of them.")
        return good

    problems += [f"Put `{key}` under [hook]." for key in spec if key in HOOK]
    good = table({key: value for key, value in spec.items() if key not in HOOK}, TOP)
    for name, types in (("hook", HOOK), ("slurm", SLURM)):
        good[name] = table(good.get(name, {}), types, name)
    for scope in ("dataset", "algorithm"):
        sections = table(good.get(scope, {}), dict.fromkeys(good.get(scope, {}), _Table), scope)
        good[scope] = {name: table(values, SCOPED, f"{scope}.{name}") for name, values in sections.items()}
    return good, problems
