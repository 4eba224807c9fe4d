"""Named things that other packages can add to through an entry point."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from importlib.metadata import entry_points
from typing import Any, TypeVar

from domainbed_sharp.errors import UserError, describe

T = TypeVar("T")


class Registry(Mapping[str, type[T]]):
    """Subclasses of `base` by name: our own, then those of the entry point group `domainbed_sharp.GROUP`."""

    def __init__(self, kind: str, group: str, base: Any, builtin: Mapping[str, type[T]]) -> None:
        self._kind = kind
        self._group = f"domainbed_sharp.{group}"
        self._base = base
        self._builtin = builtin

    @cached_property
    def _entries(self) -> dict[str, type[T]]:
        entries = dict(self._builtin)
        for point in entry_points(group=self._group):
            culprit = f"The {self._kind} {point.name!r} ({point.value}, entry point {self._group})"
            try:
                loaded = point.load()
            except Exception as error:
                raise UserError(
                    f"{culprit} failed to load: {describe(error)}. Mend or uninstall its package."
                ) from error
            if not (isinstance(loaded, type) and issubclass(loaded, self._base)):
                raise UserError(f"{culprit} must be a subclass of {self._base.__name__}.")
            if point.name in entries or not point.name.isidentifier():
                raise UserError(f"{culprit} needs a name that is an identifier and not yet taken.")
            entries[point.name] = loaded
        return entries

    def __getitem__(self, name: str) -> type[T]:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
