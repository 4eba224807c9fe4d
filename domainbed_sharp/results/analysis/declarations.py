"""The columns of a frame that say what its rows and numbers are. They are text, so that it can go through a CSV."""

import json
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import pandas as pd

from domainbed_sharp.results.grouping.comparability import Difference, Facts, differences, of_quantity
from domainbed_sharp.results.reading.metrics import Address, default_quantity
from domainbed_sharp.store.quantities import Quantity

_KEPT = ("title", "unit", "better", "split", "version", "settings", "held_out", "of_head")


def settings_by_row(frame: pd.DataFrame) -> dict[str, dict[str, Any]]:
    """The settings of one dataset's rows, by label."""
    rows = frame[["algorithm", "settings"]].drop_duplicates("algorithm")
    return {label: json.loads(text) for label, text in rows.itertuples(index=False)}


def as_text(quantities: dict[str, Quantity]) -> str:
    """A run's value of the column `quantities`: by name, whatever it declares beyond the defaults."""
    unusual = {
        name: {key: value for key in _KEPT if (value := getattr(own, key)) != getattr(default_quantity(name), key)}
        for name, own in quantities.items()
    }
    return json.dumps(unusual, ensure_ascii=False)


@lru_cache(maxsize=1024)
def declared_in(text: Any) -> dict[str, dict[str, Any]]:
    return json.loads(text) if isinstance(text, str) else {}


def _texts(frame: pd.DataFrame) -> Iterable[Any]:
    return dict.fromkeys(frame["quantities"].to_numpy()) if "quantities" in frame else ()


def quantity_of(frame: pd.DataFrame, metric: str) -> Quantity:
    """How to show it."""
    address = Address.of(metric)
    fields = {key: value for text in _texts(frame) for key, value in declared_in(text).get(address.name, {}).items()}
    return address.quantity(replace(default_quantity(address.name), **fields))


@lru_cache(maxsize=1024)
def how_measured(text: Any, metric: str) -> Facts:
    address, own = Address.of(metric), declared_in(text)
    quantity = replace(default_quantity(address.name), **own.get(address.name, {}))
    return of_quantity(quantity.under(own.get(f"@{address.where}", {}).get("settings", {})))


def unlike_values(frame: pd.DataFrame, name: str) -> list[Difference]:
    """How the rows that have a value of this column differ in the way that it was measured."""
    having = frame.loc[frame[name].notna(), frame.columns.intersection(["quantities"])]
    return differences(how_measured(text, name) for text in _texts(having))


def flagged(frame: pd.DataFrame, *names: str) -> pd.Series:
    """Whether any of these columns is true. A frame that a user has made may lack them."""
    return frame.reindex(columns=list(names), fill_value=False).astype(bool).any(axis=1)


def is_unsound(frame: pd.DataFrame) -> pd.Series:
    """Such a model is flat because it has learnt nothing."""
    return flagged(frame, "near_chance", "diverged")


def of_fixed_head(frame: pd.DataFrame, metric: str) -> pd.Series:
    """Whether the metric describes a head that did not train."""
    return flagged(frame, "fixed_head") & quantity_of(frame, metric).of_head
