"""An option is one dataclass field. Its flag, its key in a spec, its default and its check all follow from that."""

from collections.abc import Iterator, Mapping
from dataclasses import field, fields
from functools import cache
from typing import Any, Literal, NamedTuple

from domainbed_sharp.values import field_types, fitting, misfit

# In a sweep an option is set by the sweep itself, by a flag alone, by a flag or a key of the spec,
# or also in the spec's [dataset.NAME] and [algorithm.NAME].
InSweeps = Literal["no", "flag", "key", "scoped"]


class Option(NamedTuple):
    kind: Any  # the field's type, whose constraints are its check
    default: Any
    help: str | None  # without it, the option has no flag that is made from this
    changes_results: bool
    in_sweeps: InSweeps


def option(default: Any, help: str | None, *, changes_results: bool = True, in_sweeps: InSweeps = "key") -> Any:
    declared = {"option": (default, help, changes_results, in_sweeps)}
    return (
        field(default_factory=dict, metadata=declared) if default == {} else field(default=default, metadata=declared)
    )


@cache
def options_of(group: type) -> dict[str, Option]:
    declared = (each for each in fields(group) if "option" in each.metadata)
    return {f.name: Option(field_types(group)[f.name], *f.metadata["option"]) for f in declared}


def picked(group: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """The `values` that are options of `group`, as its fields hold them."""
    own = {name: value for name, value in values.items() if name in options_of(group)}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in own.items()}


def changed(group: Any) -> dict[str, Any]:
    """The options that differ from their defaults."""
    options = options_of(group.__class__)
    return {name: getattr(group, name) for name in options if getattr(group, name) != options[name].default}


def misfits(group: Any) -> Iterator[str]:
    for name, value in changed(group).items():
        # A path may hold bytes that are no text, and a flag cannot hold anything but text.
        if not isinstance(value, str) and fitting(value, kind := options_of(group.__class__)[name].kind) is None:
            yield misfit(f"--{name}", list(value) if isinstance(value, tuple) else value, kind)


def flag_words(values: Mapping[str, object]) -> list[str]:
    flags = []
    for name, value in sorted(values.items()):
        if value is True:
            flags.append(f"--{name}")
        elif isinstance(value, (list, tuple)):
            flags += [f"--{name}", *map(str, value)]
        elif value is not None and value is not False:
            # Joined by "=", so that a value may begin with a dash.
            flags.append(f"--{name}={value}")
    return flags
