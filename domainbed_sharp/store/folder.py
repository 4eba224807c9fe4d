"""The files of one run."""

import os
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from domainbed_sharp.errors import UserError, warn
from domainbed_sharp.store import files, locks, migrate, outputs
from domainbed_sharp.store.description import Description, Stage
from domainbed_sharp.store.files import Row
from domainbed_sharp.store.fingerprints import weights_fingerprint
from domainbed_sharp.store.schema import FORMAT, read_versioned
from domainbed_sharp.store.warnings import WarningRecord

MAX_WARNINGS = 10  # of a kind, that one run keeps; a fork may give one at every step
LOGS = ("out.txt", "err.txt", "tensorboard", "wandb")  # which are only ever added to
_MODEL = re.compile(r"model(_best|_best_dbsharp|_ood|_step\d+)?\.pkl")


class Left(Enum):
    """What is left to do of the job that a folder holds."""

    NOTHING = auto()
    MARKING_DONE = auto()
    MEASURING = auto()
    RESUMING = auto()
    TRAINING = auto()


def _file(name: str) -> "cached_property[Path]":
    return cached_property(lambda folder: folder.path / name)


class RunFolder:
    results = _file("results.jsonl")
    model = _file("model.pkl")
    done = _file("done")
    description = _file("run.json")
    predicted = _file("predicted.json")
    classes = _file("classes.jsonl")
    blocks = _file("blocks.jsonl")
    test_sets = _file("test_sets.jsonl")
    confusion = _file("confusion.jsonl")
    ood_model = _file("model_ood.pkl")
    state = _file("state.pt")
    _lock = _file(".lock")

    def __init__(self, path: str | Path) -> None:
        self.path = path if isinstance(path, Path) else Path(path)

    @property
    def _best_models(self) -> tuple[Path, Path]:
        return self.path / "model_best.pkl", self.path / "model_best_dbsharp.pkl"

    @property
    def best_model(self) -> Path:
        return self._best_models[self._best_models[1].exists()]

    def vacant_best_model(self) -> Path:
        """Some forks' scripts write a model_best.pkl of their own, which is never replaced."""
        return self._best_models[self._best_models[0].exists()]

    def rows_file(self, kind: Literal["sharpness", "bounds"], clean: bool = False) -> Path:
        """Values measured without augmentation live in files of their own, so that nothing mixes them."""
        return self.path / f"{kind}{'_clean' if clean else ''}.jsonl"

    def read_description(self) -> Description:
        """run.json, or its defaults for a run that the plugin has not touched."""

        def migrated(stored: Row) -> Row:
            combined = self.first_record() if stored.get("combined") else None
            return migrate.description(stored, combined["args"] if combined else stored.get("job"), self.path)

        return read_versioned(self.description, Description, migrated)

    def describe(self, **fields: Any) -> None:
        """Add or replace fields of run.json. Those that a later release added are kept."""
        before = files.read_json(self.description) if self.description.exists() else {}
        files.write_json(self.description, {"format": FORMAT, **before, **fields})

    def advance(self, stage: Stage, error: str | None = None, **fields: Any) -> None:
        self.describe(stage=stage, error=error, **fields)

    def keep_warning(self, warning: WarningRecord) -> None:
        with suppress(OSError):  # it may be a warning of a full disk
            before = self.read_description().warnings
            many = sum(each.kind == warning.kind for each in before) >= MAX_WARNINGS
            kept = dict.fromkeys([*before, *[warning] * (not many)])
            self.describe(warnings=[{"kind": each.kind, "cause": each.cause, "mend": each.mend} for each in kept])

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

    def discard_state(self) -> None:
        self.state.unlink(missing_ok=True)
        self.clear_temporaries()

    def mark_done(self) -> None:
        self.discard_state()
        outputs.discard_tables(self.path.parent)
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
        return self.model.exists() and self.read_description().stage in (Stage.MEASURING, Stage.COMPLETE)

    def left(self, description: Description | None = None) -> Left:
        """The one place that says how far a run has come. Only a job of ours is ever taken further."""
        description, done = description or self.read_description(), self.done.exists()
        resumable = self.state.exists() and not done
        if description.job and description.stage is Stage.COMPLETE and not done:
            return Left.MARKING_DONE
        if description.job and description.stage is Stage.MEASURING and self.model.exists() and not resumable:
            return Left.MEASURING
        return Left.NOTHING if done else Left.RESUMING if resumable else Left.TRAINING

    def has_other_weights(self, description: Description) -> bool:
        """Whether model.pkl has been replaced since it was measured."""
        then = description.measured_weights
        return then is not None and self.model.is_file() and weights_fingerprint(self.model) != then

    def _measures(self) -> list[Path]:
        rows = [self.rows_file(kind, clean) for kind in ("sharpness", "bounds") for clean in (False, True)]
        return [*rows, self.predicted, self.classes, self.confusion, self.blocks, self.test_sets]

    def model_files(self) -> list[Path]:
        return sorted(path for path in self.path.glob("model*.pkl") if _MODEL.fullmatch(path.name))

    def records(self) -> list[Path]:
        """What is there of the files that a run writes, apart from its models, its logs and run.json."""
        return [path for path in (self.results, self.state, *self._measures()) if path.exists()]

    def clear_measures(self) -> None:
        for path in self._measures():
            path.unlink(missing_ok=True)

    def _temporaries(self) -> list[Path]:
        return [path for path in self.path.glob(".*.tmp") if files.TEMPORARY.fullmatch(path.name)]

    def clear_temporaries(self) -> None:
        """Remove what a process of ours was writing when it was killed."""
        for path in self._temporaries():
            path.unlink(missing_ok=True)

    def clear_records(self) -> None:
        """Remove the records of an unfinished run that starts again."""
        for path in [*self.records(), *self._temporaries(), self.description]:
            path.unlink(missing_ok=True)

    def holds_only_records(self) -> bool:
        """Whether it has no model, and nothing that a user or a fork put there."""
        own = {*self.records(), *self._temporaries(), self.description, self._lock}
        return all(path in own or path.name in LOGS for path in self.path.iterdir())


def find_runs(directory: str | Path) -> list[RunFolder]:
    """The run folder `directory`, or the folders of the sweep `directory`."""
    root = Path(directory)
    if not root.is_dir():
        raise UserError(f"{root} is not a folder. Give the --output_dir of a sweep or of a run.")
    names = sorted(entry.name for entry in os.scandir(root) if entry.is_dir() and entry.name[0] != ".")
    inside = [RunFolder(root / name) for name in names]
    itself = RunFolder(root)
    return [itself, *(run for run in inside if run.results.exists())] if itself.results.exists() else inside
