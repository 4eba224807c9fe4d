"""Named things that other packages can add to through an entry point."""

from collections.abc import Iterator, Mapping, MutableMapping
from importlib.metadata import entry_points
from typing import Any, TypeVar

from domainbed_sharp.errors import UserError, describe

T = TypeVar("T")


class Registry(MutableMapping[str, T]):
    """Subclasses or instances of `base`, as our own are, and then those of the entry points `domainbed_sharp.GROUP`."""

    def __init__(self, kind: str, group: str, base: Any, builtin: Mapping[str, T]) -> None:
        self._kind, self._group, self._base = kind, f"domainbed_sharp.{group}", base
        self._entries, self._loaded = dict(builtin), False
        self._of_classes = all(isinstance(entry, type) for entry in builtin.values())

    def _all(self) -> dict[str, T]:
        if not self._loaded:
            self._entries |= self._plugins()
            self._loaded = True
        return self._entries

    def _plugins(self) -> dict[str, T]:
        found: dict[str, T] = {}
        for point in entry_points(group=self._group):
            culprit = f"The {self._kind} {point.name!r} ({point.value}, entry point {self._group})"
            try:
                loaded: Any = point.load()
            except Exception as error:
                raise UserError(
                    f"{culprit} failed to load: {describe(error)}. Mend or uninstall its package."
                ) from error
            if not self._of_classes and not isinstance(loaded, self._base):
                raise UserError(f"{culprit} must be a {self._base.__name__}. See docs/reference/extending.md.")
            if self._of_classes and not (isinstance(loaded, type) and issubclass(loaded, self._base)):
                raise UserError(f"{culprit} must be a subclass of {self._base.__name__}.")
            if point.name in self._entries | found or not point.name.isidentifier():
                raise UserError(f"{culprit} needs a name that is an identifier and not yet taken.")
            found[point.name] = loaded
        return found

    def __getitem__(self, name: str) -> T:
        return self._all()[name]

    def __setitem__(self, name: str, entry: T) -> None:
        self._entries[name] = entry

    def __delitem__(self, name: str) -> None:
        del self._all()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._all())

    def __len__(self) -> int:
        return len(self._all())
