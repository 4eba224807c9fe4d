"""Fingerprints of contents. What is derived stores those of its inputs, under the names that a message gives them."""

import hashlib
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from domainbed_sharp.store import files
from domainbed_sharp.store.cache import cache_folder
from domainbed_sharp.store.warnings import listed

Fingerprints = dict[str, str]


def digest(parts: Iterable[Any]) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(part if isinstance(part, bytes) else repr(part).encode())
    return total.hexdigest()[:32]


def what_changed(then: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """In words, how the inputs differ from those that something was made from. None means that it is up to date.

    >>> what_changed({"a.png": 1, "b.png": 2, "c.png": 3}, {"a.png": 0, "b.png": 0, "d.png": 4})
    'a.png, b.png have changed; c.png is gone; d.png is new'
    """
    groups = {
        ("has changed", "have changed"): [name for name in then if name in now and then[name] != now[name]],
        ("is gone", "are gone"): [name for name in then if name not in now],
        ("is new", "are new"): [name for name in now if name not in then],
    }
    found = [f"{listed(names, most=3)} {verbs[len(names) > 1]}" for verbs, names in groups.items() if names]
    return "; ".join(found) or None


def what_was_edited(then: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    """The same for inputs of which either side may know only some, such as the parts of the code."""
    return what_changed(then, {name: now.get(name, value) for name, value in then.items()})


def file_stamp(path: str) -> tuple[str, int, int, int]:
    """Changes whenever the file does, and costs no reading."""
    status = os.stat(path)
    return path, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def contents_fingerprint(samples: Sequence[tuple[str, Any]]) -> str:
    """The fingerprint of (path, label) pairs, wherever they lie.

    The files are read once; then their sizes and times vouch for them.
    """
    memo = cache_folder() / "fingerprints" / digest((file_stamp(path), label) for path, label in samples)
    if memo.is_file() and len(known := memo.read_text()) == 32:
        return known
    found = digest((zlib.crc32(Path(path).read_bytes()), label) for path, label in samples)
    with suppress(OSError):  # then they are read again next time
        memo.parent.mkdir(parents=True, exist_ok=True)
        files.write_bytes(memo, found.encode())
    return found


def weights_fingerprint(path: Path) -> str:
    """The fingerprint of a checkpoint.

    Torch writes a zip file, whose short directory has a checksum of every tensor.
    """
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        file.seek(max(0, size - 22))
        end = file.read()
        wanted = int.from_bytes(end[12:16], "little") + 98 if end.startswith(b"PK\5\6") else size
        file.seek(max(0, size - wanted))
        return digest([file.read()])[:12]
