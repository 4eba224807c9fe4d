"""What has become of each job of a sweep."""

import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from domainbed_sharp.errors import UserError
from domainbed_sharp.store import files, locks
from domainbed_sharp.store.description import Description, Progress
from domainbed_sharp.store.folder import Left, RunFolder, find_runs
from domainbed_sharp.store.launched import Launched, launched_file, read_launched
from domainbed_sharp.store.schema import NewerFormat

# "unknown" is an unfinished folder of plain DomainBed's, which looks the same queued, running or crashed.
STATES = ("waiting", "running", "done", "failed", "unknown", "interrupted", "resumable", "cut")
OVER = ("done", "cut")
STOPPED = ("failed", "interrupted", "resumable")


@dataclass(frozen=True)
class State:
    name: str
    error: str | None = None
    queued: bool = False  # in Slurm
    description: Description | None = None

    @property
    def progress(self) -> Progress | None:
        return self.description.progress if self.description else None


class Sweep:
    """A sweep's folder. Its .dbsharp/sweep.json lists every job that was launched into it."""

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root)
        self.private = self.root / ".dbsharp"
        self.aside = self.private / "aside"  # where no table looks

    def launched(self) -> Launched:
        return read_launched(self.root)

    @contextmanager
    def editing(self) -> Iterator[Launched]:
        """Open the list of jobs, for one process at a time. Changes are kept even if the block fails."""
        with locks.holding(self.private / "sweep.lock", patience=600):
            launched = self.launched()
            try:
                yield launched
            finally:
                files.write_json(launched_file(self.root), launched)

    def runs(self) -> list[RunFolder]:
        return [run for run in find_runs(self.root) if _looks_like_a_run(run)] if self.root.is_dir() else []

    def states(self, folders: list[RunFolder]) -> list[State]:
        queued, live = self.queued(), _plain_runs_here()
        return [_state(folder, folder.path.name in queued, live) for folder in folders]

    def queued(self) -> dict[str, str]:
        """The sweep's Slurm tasks that are pending or running."""
        submitted = self.launched().slurm
        queue = _slurm_queue() if submitted else set()
        return {name: task for name, task in submitted.items() if task in queue}

    def discard(self, folder: RunFolder) -> None:
        """Delete an unfinished run. One that holds more than its records is moved aside."""
        with folder.claim():
            if folder.is_trained():
                return
            if folder.holds_only_records():
                shutil.rmtree(folder.path)
            else:
                self.move_aside(folder)

    def move_aside(self, folder: RunFolder) -> None:
        self.aside.mkdir(parents=True, exist_ok=True)
        copies = len(list(self.aside.glob(f"{folder.path.name}.*")))
        folder.path.rename(self.aside / f"{folder.path.name}.{copies}")


def has_job_name(folder: RunFolder) -> bool:
    """Whether it is named as a sweep names its jobs, DomainBed's or ours."""
    return len(folder.path.name) == 32 and set(folder.path.name) <= set("0123456789abcdef")


def _looks_like_a_run(folder: RunFolder) -> bool:
    """A user's `figures` folder is none."""
    return has_job_name(folder) or folder.description.exists() or folder.results.exists()


def _state(folder: RunFolder, queued: bool, plain_live: set[str]) -> State:
    live = folder.is_live()
    try:
        description = folder.read_description()
    except NewerFormat:
        raise
    except UserError as damage:
        return State("running") if live else State("done") if folder.done.exists() else State("unknown", str(damage))
    if live:
        return State("running", description=description)
    if (left := folder.left(description)) is Left.NOTHING:
        return State("done", description.error, description=description)
    if queued:
        return State("waiting", queued=True, description=description)
    if description.cut:
        return State("cut", description=description)
    if description.job and description.error:
        return State("failed", description.error, description=description)
    if description.job and left is Left.RESUMING:
        return State("resumable", description=description)
    if description.job:
        stage = description.stage.value if description.stage else "starting"
        return State("interrupted", f"Interrupted while {stage}.", description=description)
    if not folder.path.exists() or folder.was_claimed():
        return State("waiting")
    return State("running") if folder.path.name in plain_live else State("unknown", _last_line(folder))


def _last_line(folder: RunFolder) -> str | None:
    log = folder.path / "err.txt"
    lines = log.read_text(errors="replace").strip().splitlines() if log.is_file() else []
    return lines[-1] if lines else None


def _plain_runs_here() -> set[str]:
    """The folder names that plain DomainBed is training into on this machine."""
    commands = (process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"]))
    return {Path(word).name for words in commands if "domainbed.scripts.train" in words for word in words}


def _slurm_queue() -> set[str]:
    """The ids of pending and running tasks. Not from sacct, which many clusters lack."""
    command = ["squeue", "--noheader", "--array", "--all", "--format=%i"]
    try:
        return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    except FileNotFoundError:
        return set()  # the folder was copied off the cluster
    except subprocess.CalledProcessError as error:
        raise UserError(f"squeue failed, so queued jobs are unknown: {error.stderr.strip()}. Try again.") from None
