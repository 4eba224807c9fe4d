"""The one lookup of a metric in a frame, and the metrics that an output shows unasked."""

import json
from collections.abc import Iterable

import numpy as np
import pandas as pd

from domainbed_sharp.errors import UserError, unknown
from domainbed_sharp.results.analysis.declarations import of_fixed_head, quantity_of
from domainbed_sharp.results.analysis.selection import SELECTED, ends
from domainbed_sharp.results.reading.metrics import (
    CALIBRATED,
    LOGGED,
    METRICS,
    OF_HEAD,
    PLACES,
    SHARPNESS,
    Address,
    on_environment,
)
from domainbed_sharp.store.migrate import UNDECLARED
from domainbed_sharp.store.quantities import CLASS_SCORES, CLEAN

_MEASURED = {*METRICS, *UNDECLARED, *CLASS_SCORES, *CALIBRATED, *CALIBRATED.values(), "fisher_trace"}


def looked_up(frame: pd.DataFrame, metrics: Iterable[str]) -> pd.DataFrame:
    """The frame with a column for each metric, under the name that was typed. A rule adds those of SELECTED."""
    lacking = [each for each in metrics if each not in SELECTED and not _has(frame, each)]
    return frame.assign(**{each: _values(frame, each) for each in lacking}) if lacking else frame


def _has(frame: pd.DataFrame, name: str) -> bool:
    return name in frame and pd.api.types.is_numeric_dtype(frame[name])


def _values(frame: pd.DataFrame, metric: str) -> pd.Series:
    address = Address.of(metric)
    front = str(address._replace(where=""))
    if LOGGED + metric in frame:
        return frame[LOGGED + metric]
    if not _has(frame, address.name) and address.name not in SELECTED:
        raise _unknown(frame, address.name)
    if address.term and not _has(frame, front):
        terms = [each.term for each in map(Address.of, frame.columns) if each.term and each.name == address.name]
        raise UserError(
            unknown(f"term of {address.name},", address.term, terms) if terms else f"{address.name} has no terms."
        )
    if front in frame and address.where == quantity_of(frame, front).where:
        return frame[front]
    if on_environment(front, 0) not in frame or "environments" not in frame:
        raise UserError(f"{front} has one value for a run, so leave out @{address.where}. Measures and scores take it.")
    domains = {text: json.loads(text) for text in frame["environments"].unique()}
    numbers = {text: environment(address.where, names) for text, names in domains.items()}
    if all(number is None for number in numbers.values()):
        sets = (each.where for each in map(Address.of, frame.columns) if each.name == front and each.where)
        known = [*PLACES, *(name for names in domains.values() for name in names), *(s for s in sets if s[0] != "#")]
        mend = f" `dbsharp measure --test_set {address.where}=FOLDER` scores the runs on a further folder."
        raise UserError(unknown("place after @,", address.where, known) + mend)
    values = pd.Series(np.nan, frame.index)
    for text, number in numbers.items():
        if number is not None and (column := on_environment(front, number)) in frame:
            values = values.mask((frame["environments"] == text).to_numpy(), frame[column].to_numpy())
    return values


def environment(where: str, names: list[str]) -> int | None:
    """
    >>> environment("env1", ["A", "C"]), environment("env1", ["env1", "env2"]), environment("S", ["A", "C"])
    (1, 0, None)
    """
    numbered = {f"env{index}": index for index in range(len(names))}
    return names.index(where) if where in names else numbered.get(where)


def _unknown(frame: pd.DataFrame, name: str) -> UserError:
    columns = frame.select_dtypes("float").columns
    known = [*SELECTED, *(c for c in columns if "@" not in c and not c.startswith(("hparam_", "other_", "source_env")))]
    mend = ""
    if name == "worst_group_accuracy" and "macro_f1" in frame:
        mend = " It needs a dataset with groups, such as a Manifest with a column `group`."
    elif name == "ood_accuracy":
        mend = " It needs runs with --val_envs."
    elif name in _MEASURED or "loss" not in frame:
        mend = " `dbsharp measure` adds sharpness and bounds to these runs, and its --overwrite replaces old ones."
    return UserError(unknown("metric for these runs,", name, known) + mend)


def sharpnesses(frame: pd.DataFrame) -> list[str]:
    """What "sharpness" means for these runs, the one that most have first.

    A run that has only the measures of the head shows those, unless its head did not train.
    """
    runs = ends(frame) if "last" in frame else frame
    has = runs.reindex(columns=[SHARPNESS, OF_HEAD, OF_HEAD + CLEAN]).notna()
    older = ~has[SHARPNESS] & ~of_fixed_head(runs, OF_HEAD)
    counts = {name: (has[name] & (name == SHARPNESS or older)).sum() for name in has}
    return sorted((name for name in counts if counts[name]), key=lambda name: -counts[name])
