"""A sweep's description, from a TOML file or from DomainBed's flags."""

import re
import sys
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from domainbed_sharp.errors import UserError, unknown
from domainbed_sharp.records.files import MAX_NESTING, read_utf8, too_deep
from domainbed_sharp.records.job import ENGINES
from domainbed_sharp.records.settings import HookSettings

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_SPEC_BYTES = 1_000_000
ODD_SPACES = "[\u00a0\u2000-\u200d\u202f\u3000\ufeff]"  # which text copied from a web page brings

Spec = dict[str, Any]
Rule = tuple[Callable[[Any], bool], str]  # a test, and what it asks for


def _whole(value: Any, least: int = 0) -> bool:
    return type(value) is int and least <= value < 2**31


def _list_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and bool(value) and all(map(test, value))


def _is_json(value: Any) -> bool:
    if isinstance(value, (list, dict)):
        return all(map(_is_json, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (str, int)) or (isinstance(value, float) and abs(value) < float("inf"))


TEXT: Rule = (lambda v: isinstance(v, str) and "\0" not in v, "text in quotes")
NAMES: Rule = (_list_of(TEXT[0]), 'a list of names, as in ["A", "B"]')
SWITCH: Rule = (lambda v: isinstance(v, bool), "true or false")
COUNT: Rule = (lambda v: _whole(v, 1), "a whole number from 1 up")
NUMBER: Rule = (lambda v: type(v) in (int, float), "a number")
TABLE: Rule = (lambda v: isinstance(v, dict), "a table")

# What [dataset.NAME] and [algorithm.NAME] may override.
SCOPED: dict[str, Rule] = {
    "n_trials": COUNT,
    "n_hparams": COUNT,
    "n_hparams_from": (_whole, "a whole number from 0 up"),
    "steps": COUNT,
    "checkpoint_freq": COUNT,
    "test_envs": (
        lambda v: v in ("single", "pairs") or _list_of(lambda e: _whole(e) or _list_of(_whole)(e))(v),
        '"single", "pairs", or a list such as [0, 1, [2, 3]]',
    ),
    "hparams": (lambda v: isinstance(v, dict) and _is_json(v), "a table of numbers, text and switches"),
    "grid": (
        lambda v: isinstance(v, dict) and all(map(_list_of(_is_json), v.values())),
        "a table of lists, as in lr = [0.001, 0.01]",
    ),
}
TOP: dict[str, Rule] = SCOPED | {
    "datasets": NAMES,
    "algorithms": NAMES,
    "task": TEXT,
    "holdout_fraction": NUMBER,
    "uda_holdout_fraction": NUMBER,
    "skip_model_save": SWITCH,
    "engine": (lambda v: v in ENGINES, " or ".join(f'"{name}"' for name in ENGINES)),
    "fast": SWITCH,
    "data_dir": TEXT,
    "output_dir": TEXT,
    "command_launcher": TEXT,
    "jobs": COUNT,
    **dict.fromkeys(["hook", "slurm", "dataset", "algorithm"], TABLE),
}
_BY_KIND: dict[type, Rule] = {float: NUMBER, int: COUNT, str: TEXT, bool: SWITCH}
_BY_KIND[list] = (lambda v: v == [] or NAMES[0](v), NAMES[1])
HOOK: dict[str, Rule] = {field.name: _BY_KIND[field.metadata["kind"]] for field in fields(HookSettings)}
SLURM: dict[str, Rule] = {
    **dict.fromkeys(["partition", "account", "qos", "constraint", "exclude", "gres", "mem"], TEXT),
    **dict.fromkeys(["minutes", "cpus", "gpus", "max_running", "runs_per_task"], COUNT),
    "setup": (NAMES[0], "a list of shell lines to run before each task"),
}


def read_spec(path: Path) -> Spec:
    """The file's tables, not yet checked."""
    if not path.is_file():
        raise UserError(f"There is no spec file {path}.")
    if path.stat().st_size > MAX_SPEC_BYTES:
        raise UserError(f"{path} is larger than {MAX_SPEC_BYTES:,} bytes, which no spec needs.")
    try:
        text = read_utf8(path).decode()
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
        raise UserError(f"{path} is empty, which would run every algorithm on every dataset. See docs/sweeps.md.")
    return spec


def checked(spec: Spec) -> tuple[Spec, list[str]]:
    """The spec without its misspelt keys and mistyped values, and a message for each of those."""
    problems: list[str] = []

    def table(values: Spec, rules: dict[str, Rule], prefix: str = "") -> Spec:
        good = {}
        for key, value in values.items():
            if key not in rules:
                problems.append(unknown(f"key in [{prefix[:-1]}]" if prefix else "key", key, rules))
            elif not rules[key][0](value):
                problems.append(f"{prefix}{key} must be {rules[key][1]}, not {value!r:.80}.")
            else:
                good[key] = value
        return good

    good = table(spec, TOP)
    for name, rules in (("hook", HOOK), ("slurm", SLURM)):
        good[name] = table(good.get(name, {}), rules, f"{name}.")
    for scope in ("dataset", "algorithm"):
        sections = table(good.get(scope, {}), dict.fromkeys(good.get(scope, {}), TABLE), f"{scope}.")
        good[scope] = {name: table(values, SCOPED, f"{scope}.{name}.") for name, values in sections.items()}
    return good, problems
