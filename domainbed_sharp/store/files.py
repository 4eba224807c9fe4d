"""Reading text as people save it, and writing files so that a crash leaves the old one whole."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import msgspec

from domainbed_sharp.errors import UserError
from domainbed_sharp.values import MAX_NESTING, parse_object

MAX_LINE = 1_000_000  # characters; a record takes about 2,000
TEMPORARY = re.compile(r"\..+\.\d+\.tmp")  # as `replacing` names its files

Row = dict[str, Any]
_DECODER = msgspec.json.Decoder(Row)
_ENCODER = msgspec.json.Encoder(enc_hook=lambda value: value.tolist())  # of numpy's numbers and arrays
_ONLY_BRACKETS = bytes.maketrans(b"[", b"{"), bytes(set(range(256)) - set(b"[{\n"))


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


def encode_json(value: object) -> bytes:
    return json.dumps(msgspec.to_builtins(value), indent=1, allow_nan=False).encode() + b"\n"


def write_json(path: Path, value: object) -> None:
    write_bytes(path, encode_json(value))


def encode_rows(rows: Iterable[Row]) -> bytes:
    """Strict JSON lines: a number that is not finite becomes null."""
    return _ENCODER.encode_lines(rows)


def open_text(path: Path, errors: str = "replace") -> TextIO:
    """The file as text, also where Windows saved it as UTF-16 or with a byte order mark."""
    with path.open("rb") as file:
        return path.open(encoding=json.detect_encoding(file.read(4)), errors=errors)


def read_json(path: Path) -> Row:
    try:
        with open_text(path) as file:
            return parse_object(file.read())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Restore the file, or move it away.") from None


def read_rows(path: Path, warn: Callable[[str], None]) -> list[Row]:
    """Every intact record of a JSON lines file. `warn` hears of each line that was left out."""
    if (rows := decoded_whole(path, _DECODER)) is not None:
        return rows
    rows, broken = [], []
    for number, line in enumerate(_lines(path), start=1):
        try:
            if len(line) > MAX_LINE:
                raise ValueError(f"longer than {MAX_LINE:,} characters")
            rows.append(parse_object(line))
        except ValueError as error:
            if not line.strip():
                continue
            saved, whole = _salvage(line) if len(line) <= MAX_LINE else ([], False)
            rows.extend(saved)
            if not whole:
                cut = isinstance(error, json.JSONDecodeError)
                broken.append(f"{number} ({'cut off or not JSON' if cut else error})")
    if broken:
        more = f" and {len(broken) - 5} more" if len(broken) > 5 else ""
        warn(f"{path}: left out line {', '.join(broken[:5])}{more}.")
    return rows


def decoded_whole(path: Path, decoder: msgspec.json.Decoder) -> list[Any] | None:
    """The quick way to read the usual file. None unless it is small, UTF-8, and has nothing wrong."""
    with path.open("rb") as file:
        content = file.read() if os.fstat(file.fileno()).st_size <= MAX_LINE else None
    if content is None or (decoder is _DECODER and b"{" * (MAX_NESTING + 1) in content.translate(*_ONLY_BRACKETS)):
        return None
    try:
        return decoder.decode_lines(content)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None


def _lines(path: Path) -> Iterator[str]:
    """Only the start of a line beyond the limit is kept, so memory is bounded."""
    with open_text(path) as file:
        read = partial(file.readline, MAX_LINE + 1)
        for line in iter(read, ""):
            yield line
            while len(line) > MAX_LINE and not line.endswith("\n"):
                line = read()


def _salvage(line: str) -> tuple[list[Row], bool]:
    """The records on a line that a restarted run appended to, and whether nothing else was on it."""
    opening = '{"args":'  # DomainBed sorts its keys
    first, *rest = line.removeprefix("\ufeff").split(opening)
    pieces = [piece for piece in [first, *(opening + tail for tail in rest)] if piece.strip()]
    rows = []
    for piece in pieces:
        try:
            rows.append(parse_object(piece))
        except ValueError:
            continue
    return rows, len(rows) == len(pieces)
