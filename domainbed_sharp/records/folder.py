"""The files of one run."""

import shutil
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal

from domainbed_sharp.errors import UserError, warn
from domainbed_sharp.records import files, locks
from domainbed_sharp.records.files import Row

FORMAT = 1
# The fields of run.json that are read back.
DESCRIPTION_KINDS: dict[str, Any] = {
    **dict.fromkeys(["engine", "stage", "error"], str),
    **dict.fromkeys(["job", "hook", "clean_hook"], dict),
    **dict.fromkeys(["environments", "fork_flags"], list),
    "fast": bool,
    "started": int | float,
}


class NewerFormat(UserError):
    """A folder that a later release wrote."""


def read_versioned(path: Path, kinds: dict[str, Any]) -> Row:
    """A JSON file of ours, whose fields must be null or of their `kinds`. Nothing if there is no file."""
    if not path.exists():
        return {}
    fields = files.read_json(path)
    version = fields.get("format")
    if type(version) is int and version > FORMAT:
        raise NewerFormat(
            f"{path} has format {version}, and this release reads up to format {FORMAT}. Upgrade domainbed_sharp."
        )
    invalid = ["format"] * (type(version) is not int or version < 1)
    invalid += [name for name, kind in kinds.items() if not isinstance(fields.get(name), kind | None)]
    if invalid:
        raise UserError(f"{path} has no valid `{invalid[0]}`. Restore the file, or move it away.")
    return fields


class RunFolder:
    """`stage` in run.json is "training", then "measuring" once the model is saved, then "complete".

    An `error` beside it says that the run failed in that stage.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.results = self.path / "results.jsonl"
        self.model = self.path / "model.pkl"
        self.best_model = self.path / "model_best.pkl"
        self.done = self.path / "done"
        self.description = self.path / "run.json"
        self._lock = self.path / ".lock"

    def rows_file(self, kind: Literal["sharpness", "bounds"], clean: bool = False) -> Path:
        """Values measured without augmentation live in files of their own, so that nothing mixes them."""
        return self.path / f"{kind}{'_clean' if clean else ''}.jsonl"

    def read_description(self) -> Row:
        """run.json, or nothing for a run that the plugin has not touched."""
        return read_versioned(self.description, DESCRIPTION_KINDS)

    def describe(self, **fields: Any) -> None:
        """Add or replace fields of run.json."""
        files.write_json(self.description, {"format": FORMAT, **self.read_description(), **fields})

    def first_record(self) -> Row | None:
        rows = files.read_rows(self.results, lambda _: None) if self.results.exists() else []
        return next((row for row in rows if isinstance(row.get("args"), dict)), None)

    def store(self, path: Path, rows: list[Row]) -> None:
        """Put `rows` into a file of ours, in place of what it held for their steps."""
        steps = {row["step"] for row in rows}
        old = files.read_rows(path, warn) if path.exists() else []
        kept = [row for row in old if isinstance(row.get("step"), int) and row["step"] not in steps]
        files.write_bytes(path, files.encode_rows(sorted(kept + rows, key=lambda row: row["step"])))

    def append(self, path: Path, rows: Iterable[Row]) -> None:
        with path.open("ab") as file:
            file.write(files.encode_rows(rows))

    def mark_done(self) -> None:
        files.write_bytes(self.done, b"done")

    def claim(self) -> AbstractContextManager[None]:
        """Keep every other process of ours out of the folder."""
        return locks.holding(self._lock)

    def is_live(self) -> bool:
        return locks.is_held(self._lock)

    def was_claimed(self) -> bool:
        """Whether the folder holds only what a process of ours left when it died before it could train."""
        entries = list(self.path.iterdir())
        return self._lock in entries and all(entry.name.startswith(".") for entry in entries)

    def is_trained(self) -> bool:
        """Whether training is over, so that at most measuring is left to do."""
        if self.done.exists():
            return True
        return self.model.exists() and self.read_description().get("stage") in ("measuring", "complete")

    def clear_attempt(self) -> None:
        """Remove what an unfinished run wrote, and nothing that a user put beside it."""
        written = [self.results, self.model, self.best_model, self.path / "out.txt", self.path / "err.txt"]
        written += [self.rows_file("sharpness"), self.rows_file("bounds")]
        for path in [*written, *self.path.glob("model_step*.pkl"), *self.path.glob(".*.tmp")]:
            path.unlink(missing_ok=True)
        self.description.unlink(missing_ok=True)

    def delete(self) -> None:
        with self.claim():
            if not self.is_trained():
                shutil.rmtree(self.path)


def find_runs(directory: str | Path) -> list[RunFolder]:
    """The run folder `directory`, or the folders of the sweep `directory`."""
    root = Path(directory)
    if not root.is_dir():
        raise UserError(f"{root} is not a folder. Give the --output_dir of a sweep or of a run.")
    inside = [RunFolder(path) for path in sorted(root.iterdir()) if path.is_dir() and path.name[0] != "."]
    itself = RunFolder(root)
    return [itself, *(run for run in inside if run.results.exists())] if itself.results.exists() else inside
