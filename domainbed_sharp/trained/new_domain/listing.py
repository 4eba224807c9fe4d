"""The pictures of a new domain's folder, and fingerprints of them."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from domainbed_sharp.data import reader
from domainbed_sharp.data.trees import Tree
from domainbed_sharp.errors import UserError, counted
from domainbed_sharp.store.fingerprints import Fingerprints, contents_fingerprint, digest
from domainbed_sharp.trained.new_domain.sample import shown_path


@dataclass
class Listing:
    root: Path
    names: list[str]  # relative to the root, sorted
    skipped: list[str]  # for their extension

    @classmethod
    def of(cls, root: Path, may_be_empty: bool = False) -> "Listing":
        if not root.is_dir():
            raise UserError(f"--images must be a folder of pictures, and {root} is not a folder.")
        tree = Tree(root, reader.EXTENSIONS)
        names, skipped = (
            sorted(Path(path).relative_to(root).as_posix() for path in paths)
            for paths in (list(tree.pictures(root)), tree.skipped)
        )
        if not (names or may_be_empty):
            others = f" It has {counted(len(skipped), 'other file')}, such as {skipped[0]}." if skipped else ""
            raise UserError(f"There is no picture in {root}.{others} Formats such as JPEG and PNG are read.")
        return cls(root, names, skipped)

    @property
    def paths(self) -> list[str]:
        return [os.path.join(self.root, name) for name in self.names]

    def fingerprints(self, paths: Collection[str]) -> Fingerprints:
        """The fingerprint of each picture that one of a sheet's `paths` names, as far as it is there."""
        named = {shown: self.root / name for name in self.names if (shown := shown_path(name)) in paths}
        return {shown: digest([path.read_bytes()])[:16] for shown, path in named.items() if os.access(path, os.R_OK)}

    def whole_fingerprint(self) -> str:
        paths = zip(self.paths, self.names, strict=True)
        return contents_fingerprint([(path, name) for path, name in paths if os.access(path, os.R_OK)])
