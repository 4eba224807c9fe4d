"""The measures and bounds that a run already holds. Measuring it again replaces only those that it is told to.

On augmented data a second measurement differs from the first, and someone may have published the first.
"""

from collections.abc import Collection
from dataclasses import asdict, replace

from domainbed_sharp.errors import warn
from domainbed_sharp.hook.hook import FinalRows
from domainbed_sharp.hook.quantities import declared
from domainbed_sharp.job.settings import HookSettings
from domainbed_sharp.measures import MEASURES
from domainbed_sharp.store import migrate
from domainbed_sharp.store.description import Stage
from domainbed_sharp.store.files import Row, encode_rows, read_rows, write_bytes
from domainbed_sharp.store.folder import RunFolder
from domainbed_sharp.store.quantities import BOUND, CLEAN, Quantity, of_bound

_OF_THE_SPLIT = ("step", "env", "split", "role", "n", "split_n", "reason", "diverged")


class Stored:
    """`held` has what each value was taken as, by its plain name."""

    def __init__(self, folder: RunFolder, clean: bool) -> None:
        self.description = description = folder.read_description()
        self._clean, self._suffix = clean, CLEAN if clean else ""
        self._hook = (description.clean_hook if clean else description.hook) or HookSettings()
        paths = folder.rows_file("sharpness", clean), folder.rows_file("bounds", clean), folder.blocks
        self.is_of_other_weights = folder.has_other_weights(description)
        self._rows, bounds, self._blocks = (
            read_rows(path, warn) if path.exists() and not self.is_of_other_weights else [] for path in paths
        )
        self._bounds = [(row, migrate.bound(row, self._hook)) for row in bounds]  # as it stands, and as it is read
        columns = {name for row in self._rows for name in row}.difference(_OF_THE_SPLIT)
        known = {*MEASURES, *self._hook.measures, *description.quantities}
        self._owner = {c: max((n for n in known if f"{c}_".startswith(f"{n}_")), key=len, default=c) for c in columns}
        self._measures = {name for row in self._rows for name in self._valued(row)}
        self.held = {
            name: self._declared(name) or migrate.undeclared_measure(name, self._hook) for name in self._measures
        }
        for row in (row for _, row in self._bounds if row.get("value") is not None):
            name, used = str(row.get("bound")), row["settings"] if isinstance(row["settings"], dict) else {}
            self.held[name] = of_bound(self._declared(name) or BOUND, row.get("status", ""), row.get("delta"), used)

    def _declared(self, name: str) -> Quantity | None:
        return self.description.quantities.get(name + self._suffix)

    def _valued(self, row: Row) -> set[str]:
        return {name for name, value in row.items() if value is not None and self._owner.get(name) == name}

    def settings(self, changes: Row) -> HookSettings:
        """The settings include what was measured before, so that new ones drop no measure or bound."""
        if not (old := self.description.clean_hook if self._clean else self.description.hook):
            return HookSettings.from_dict(changes)
        new = HookSettings.from_dict(asdict(old) | changes)
        every = old.bounds is None or "bounds" not in changes
        bounds = None if every else tuple(dict.fromkeys((*(old.bounds or ()), *changes["bounds"])))
        return replace(new, measures=tuple(dict.fromkeys(old.measures + new.measures)), bounds=bounds)

    def named(self, changes: Row) -> set[str]:
        """What `changes` to the settings name, or else apply to. Without any, that is everything."""
        found = set()
        for kind, held in (("measures", self._measures), ("bounds", self.held.keys() - self._measures)):
            touched = {name for name in held if not changes or changes.keys() & self.held[name].settings.keys()}
            found |= held & set(changes[kind]) if kind in changes else touched
        return found

    def conflicts(self, changes: Row) -> dict[str, str]:
        """The stored values that `changes` ask for in another form, each with the settings that it has."""
        asked, found = declared(self.settings(changes)), {}
        for name in sorted(self.named(changes) & asked.keys()):
            own = self.held[name].settings
            if other := [
                f"{key} {own[key]}" for key in own if key in changes and own[key] != asked[name].settings.get(key)
            ]:
                found[name] = " and ".join(other)
        return found

    def outdated(self, settings: HookSettings) -> list[str]:
        """The stored quantities that are computed in another way now."""
        now = declared(settings)
        return sorted(name for name in self.held.keys() & now.keys() if _method(self.held[name]) != _method(now[name]))

    def lacks(self, settings: HookSettings) -> bool:
        complete = self._rows and (
            self.description.clean_hook if self._clean else self.description.stage is Stage.COMPLETE
        )
        return not (complete and declared(settings, self._clean).keys() <= self.description.quantities.keys())

    def is_rough(self, step: int) -> bool:
        """Whether the hook was cut off before it could refine the estimates that it took at that checkpoint."""
        rows = [row for row in self._rows if row.get("step") == step]
        return any("adaptive_trace" in row for row in rows) and not any("temperature" in row for row in rows)

    def forget(self, names: Collection[str], steps: Collection[int]) -> None:
        """Drop the values at these steps. Where the hook was cut off, its rough estimates go too."""
        rough = {name for name, cls in MEASURES.items() if cls.needs == "curvature"}
        gone = {step: {*names, *(rough if self.is_rough(step) else ())} for step in steps}
        self._rows = [self._without(row, gone.get(row.get("step", -1), ())) for row in self._rows]
        self._blocks = [row for row in self._blocks if row.get("measure") not in gone.get(row.get("step", -1), ())]
        self._bounds = [pair for pair in self._bounds if pair[0].get("bound") not in names]
        self._replaced = {name: self.held.pop(name) for name in names if name in self.held}

    def drop_unlike(self, folder: RunFolder, settings: HookSettings) -> None:
        """A forgotten measure's values at other steps and on test sets, where they would not go with its new ones."""
        now = declared(settings)
        unlike = [
            name for name, then in self._replaced.items() if name in self._measures and not alike(then, now[name])
        ]
        for path in (folder.rows_file("sharpness", self._clean), *([] if self._clean else [folder.test_sets])):
            if unlike and path.exists():
                write_bytes(path, encode_rows(self._without(row, unlike) for row in read_rows(path, warn)))

    def _without(self, row: Row, names: Collection[str]) -> Row:
        return {key: value for key, value in row.items() if self._owner.get(key) not in names}

    def wants(self, name: str, quantity: Quantity, steps: Collection[int]) -> bool:
        """Whether a measure or a bound lacks a value at these steps, which `quantity` would go with."""
        values = [(row.get("step"), row[name]) for row in self._rows if name in row]
        values += [(row.get("step"), row.get("value")) for row, _ in self._bounds if row.get("bound") == name]
        whole = all((own := [value for at, value in values if at == step]) and None not in own for step in steps)
        return not whole and alike(self.held.get(name, quantity), quantity)

    def merged(self, new: FinalRows, step: int) -> FinalRows:
        old, sharpness = {_key(row): row for row in self._rows if row.get("step") == step}, []
        for row in new.sharpness:
            before = old.get(_key(row), {})
            valued = self._valued(before)
            row = before | row | {key: value for key, value in before.items() if self._owner.get(key) in valued}
            sharpness.append(row if None in row.values() else {key: row[key] for key in row if key != "reason"})
        bounds = {_key(row): row for row, _ in self._bounds if row.get("step") == step}
        bounds |= {_key(row): row for row in new.bounds if bounds.get(_key(row), {}).get("value") is None}
        blocks = {_key(row): row for row in [*new.blocks, *self._blocks] if row.get("step") == step}
        return new._replace(sharpness=sharpness, bounds=list(bounds.values()), blocks=list(blocks.values()))

    def quantities(self, settings: HookSettings) -> dict[str, Quantity]:
        """The quantities for run.json. A value that stays keeps the settings that it was taken with."""
        now = declared(settings, self._clean, self.description.protocol)
        kept = {name + self._suffix: quantity for name, quantity in self.held.items()}
        kept = {name: quantity for name, quantity in kept.items() if name in now and not alike(quantity, now[name])}
        return self.description.quantities | now | kept


def alike(one: Quantity, other: Quantity) -> bool:
    return (one.version, one.settings) == (other.version, other.settings)


def _method(quantity: Quantity) -> tuple[int, Row]:
    return quantity.version, {key: value for key, value in quantity.settings.items() if not hasattr(HookSettings, key)}


def _key(row: Row) -> str:
    return repr([row.get(name) for name in ("env", "split", "measure", "bound", "loss" if "bound" in row else "step")])
