"""The folder in which all runs share what is costly to make."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("DBSHARP_CACHE") or platformdirs.user_cache_dir("domainbed_sharp")).expanduser()


def digest(parts: Iterable[Any]) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(part if isinstance(part, bytes) else repr(part).encode())
    return total.hexdigest()[:32]


def file_stamp(path: str) -> tuple[str, int, int, int]:
    """Changes whenever the file does, and costs no reading."""
    status = os.stat(path)
    return os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns
