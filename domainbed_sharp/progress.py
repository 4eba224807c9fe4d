"""A progress bar that also suits a log."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    return tqdm(items, mininterval=0.1 if sys.stderr.isatty() else 10, smoothing=0, **options)
