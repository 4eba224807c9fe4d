"""The folder in which all runs share what is costly to make."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import platformdirs

from domainbed_sharp.store import files, locks
from domainbed_sharp.store.files import Row

KINDS = ("pictures", "features", "prefixes", "fingerprints")


def cache_folder() -> Path:
    return Path(os.environ.get("DBSHARP_CACHE") or platformdirs.user_cache_dir("domainbed_sharp")).expanduser()


def label_entry(path: Path, samples: Sequence[tuple[str, int]] | None, detail: str) -> None:
    """Say beside an entry what it holds, for `dbsharp cache`."""
    source = os.path.commonpath([os.path.abspath(file) for file, _ in samples]) if samples else "a dataset in memory"
    files.write_json(path.with_suffix(".json"), {"source": source, "detail": detail})


def entries() -> Iterator[tuple[str, Path, Row]]:
    """The kind, the file and the label of each entry. Files that are not ours are never among them."""
    for kind in KINDS:
        for path in sorted((cache_folder() / kind).glob("*")):
            if re.fullmatch(r"\.?[0-9a-f]{32}(\.bin|\.npz)?(\.\d+\.tmp)?", path.name):
                label = path.with_suffix(".json")
                yield kind, path, files.read_json(label) if label.exists() else {}


def remove(path: Path) -> bool:
    """Remove the file, unless a run is building it. Runs that have it open go on."""
    try:
        with locks.holding(path.with_name(f"{path.name.lstrip('.')[:32]}.lock"), patience=0):
            path.unlink(missing_ok=True)
            path.with_suffix(".json").unlink(missing_ok=True)
    except locks.Busy:
        return False
    return True
