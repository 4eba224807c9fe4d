"""Reading text as people save it, and writing files so that a crash leaves the old one whole."""

import codecs
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson

from domainbed_sharp.errors import UserError

MAX_LINE = 1_000_000  # bytes; a record takes about 2,000
MAX_NESTING = 32  # a record nests 3 deep

Row = dict[str, Any]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path that takes the place of `path` if the block succeeds."""
    aside = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield aside
        aside.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        if aside.exists():
            aside.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as aside:
        aside.write_bytes(content)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, json.dumps(value, indent=1, allow_nan=False).encode() + b"\n")


def encode_rows(rows: Iterable[Row]) -> bytes:
    """Strict JSON lines: a number that is not finite becomes null."""
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    return b"".join(orjson.dumps(row, option=options) for row in rows)


def read_utf8(path: Path) -> bytes:
    """The file as UTF-8 without a byte order mark, also where Windows saved it as UTF-16."""
    raw = path.read_bytes()
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", errors="replace").encode()
    return raw.removeprefix(codecs.BOM_UTF8)


def too_deep(value: Any, allowed: int = MAX_NESTING) -> bool:
    if not isinstance(value, (dict, list)):
        return False
    children = value.values() if isinstance(value, dict) else value
    return allowed == 0 or any(too_deep(child, allowed - 1) for child in children)


def parse_object(text: bytes | str) -> Row:
    """One JSON object. NaN is accepted, since DomainBed writes it. Raises ValueError with the cause."""
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError:
        try:
            value = json.loads(text)
        except RecursionError:
            raise ValueError(f"nested deeper than {MAX_NESTING} levels") from None
    if not isinstance(value, dict):
        raise ValueError("not an object in braces")
    # Counting brackets first spares the walk for every ordinary line.
    brackets: Any = (b"{", b"[") if isinstance(text, bytes) else "{["
    if text.count(brackets[0]) + text.count(brackets[1]) > MAX_NESTING and too_deep(value):
        raise ValueError(f"nested deeper than {MAX_NESTING} levels")
    return value


def read_json(path: Path) -> Row:
    try:
        return parse_object(read_utf8(path))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Restore the file, or move it away.") from None


def read_rows(path: Path, warn: Callable[[str], None]) -> list[Row]:
    """Every intact record of a JSON lines file. `warn` hears of each line that was left out."""
    rows = []
    broken = []
    for number, line in enumerate(read_utf8(path).splitlines(), start=1):
        try:
            if len(line) > MAX_LINE:
                raise ValueError(f"longer than {MAX_LINE:,} bytes")
            rows.append(parse_object(line))
        except ValueError as error:
            if not line.strip():
                continue
            saved, whole = _salvage(line) if len(line) <= MAX_LINE else ([], False)
            rows.extend(saved)
            if not whole:
                cut = isinstance(error, (json.JSONDecodeError, UnicodeError))
                broken.append(f"{number} ({'cut off or not JSON' if cut else error})")
    if broken:
        more = f" and {len(broken) - 5} more" if len(broken) > 5 else ""
        warn(f"{path}: left out line {', '.join(broken[:5])}{more}.")
    return rows


def _salvage(line: bytes) -> tuple[list[Row], bool]:
    """The records on a line that a restarted run appended to, and whether nothing else was on it."""
    opening = b'{"args":'  # DomainBed sorts its keys
    first, *rest = line.removeprefix(codecs.BOM_UTF8).split(opening)
    pieces = [piece for piece in [first, *(opening + tail for tail in rest)] if piece.strip()]
    rows = []
    for piece in pieces:
        try:
            rows.append(parse_object(piece))
        except ValueError:
            continue
    return rows, len(rows) == len(pieces)
