"""A tree of domain/class/picture: listing it, and finding what is wrong with it before any job starts."""

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from domainbed_sharp.data.spreadsheet import refuse_rows
from domainbed_sharp.data.survey import survey
from domainbed_sharp.errors import UserError, refuse

_CLUTTER = ("thumbs.db", "desktop.ini")


@dataclass
class Tree:
    """`plain` lists it as torchvision does: hidden things count, and names are taken as they are."""

    root: Path
    extensions: tuple[str, ...]
    plain: bool = False
    normalise: bool = True
    skipped: list[str] = field(default_factory=list)

    def _hidden(self, name: str) -> bool:
        return not self.plain and (name.startswith(".") or name == "__MACOSX")

    def folders(self, parent: Path) -> dict[str, Path]:
        """The folders by name, in order. macOS and Linux spell an accent differently, which does not count."""
        found: dict[str, Path] = {}
        for path in parent.iterdir():
            if self._hidden(path.name):
                continue
            _check_link(path)
            name = unicodedata.normalize("NFC", path.name) if self.normalise else path.name
            if path.is_dir() and found.setdefault(name, path) != path:
                raise UserError(f"{parent} has two folders that both read {name!r}. Merge them.")
        return dict(sorted(found.items()))

    def classes(self) -> dict[str, dict[str, Path]]:
        """Each domain's class folders."""
        return {name: self.folders(path) for name, path in self.folders(self.root).items()}

    def pictures(self, folder: Path) -> Iterator[str]:
        for parent, folders, names in os.walk(folder, followlinks=True):
            folders[:] = sorted(name for name in folders if not self._hidden(name))
            for name in folders:
                _check_link(Path(parent, name))
            for name in sorted(name for name in names if not self._hidden(name)):
                if name.lower().endswith(self.extensions):
                    yield os.path.join(parent, name)
                elif name.lower() not in _CLUTTER:
                    self.skipped.append(os.path.join(parent, name))

    def check_classes(self, classes: dict[str, dict[str, Path]], mend: str) -> None:
        every = set().union(*classes.values())
        refuse(
            (
                f"The domain {domain!r} lacks {', '.join(map(repr, sorted(every - set(own))))}. {mend}"
                for domain, own in classes.items()
                if set(own) != every
            ),
            f"The domains in {self.root} have different class folders, so their labels would disagree",
        )

    def check_outside(self, output_dir: str | None) -> None:
        output, root = Path(output_dir or "").resolve(), self.root.resolve()
        if output_dir and output.is_relative_to(root) and not any(map(self._hidden, output.relative_to(root).parts)):
            raise UserError(
                f"--output_dir {output_dir} lies inside the data, {self.root}, where it would be taken for a domain "
                "or a class. Choose a folder outside it."
            )

    def check_readable(self, paths: list[str]) -> None:
        for path in paths:
            if not os.path.exists(path):
                _check_link(Path(path))
        refuse_rows(survey(paths).faults.values(), self.root)


def _check_link(path: Path) -> None:
    if not path.is_symlink():
        return
    if not path.exists():
        raise UserError(f"{path} is a link to {os.readlink(path)}, which is not there. Mend the link, or remove it.")
    if any(parent.resolve().is_relative_to(path.resolve()) for parent in path.absolute().parents):
        raise UserError(f"{path} is a link to a folder that holds it, so its pictures would repeat. Remove the link.")
