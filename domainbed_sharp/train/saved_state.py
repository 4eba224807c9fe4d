"""state.pt: all that a run needs to go on from where it was, and what it was saved under."""

import json
import os
import sys
import zipfile
from typing import Any

import torch

from domainbed_sharp import __version__
from domainbed_sharp.data.fingerprints import data_change
from domainbed_sharp.errors import UserError, describe, warn
from domainbed_sharp.host.code import defines
from domainbed_sharp.networks.sources import frozen_fingerprints
from domainbed_sharp.results.grouping.comparability import changes
from domainbed_sharp.state import code, snapshot
from domainbed_sharp.state.isolation import Generators
from domainbed_sharp.store import files, warnings
from domainbed_sharp.store.fingerprints import digest, what_was_edited
from domainbed_sharp.store.signing import signature
from domainbed_sharp.train.attempt import Attempt


class SavedState:
    """Make it before the first step, while the algorithm is as it was built."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._folder, self._run = attempt, attempt.folder, attempt.hook.run
        frozen = attempt.networks.frozen
        self._shared = {"run": self._run, "sources": attempt.sources, "frozen": frozen}
        self._shared |= {f"frozen {name}": tensor for name, tensor in frozen.tensors.items()}
        self._classes = code.own_classes(self._run.algorithm)
        self._logs = [self._folder.results, self._folder.rows_file("sharpness"), self._folder.classes]
        self._logs.append(self._folder.blocks)
        self._possible = True
        own = [part for part in attempt.inputs if any(defines(part, cls) for cls in self._classes)]
        settings = {
            "args": self._run.config.trained,
            "hparams": self._run.hparams,
            "execution": attempt.execution.numerics() | {"the device": attempt.execution.device},
            "the number of steps": self._run.n_steps,
            "the checkpoint frequency": attempt.clock.checkpoint_freq,
            "the data's fingerprint": digest([attempt.data]),
            "code": {part: attempt.inputs[part] for part in own},
            "the fingerprint of the frozen weights": frozen.fingerprint if frozen.tensors else None,
            "Python": "{}.{}".format(*sys.version_info),
            "torch": ".".join(torch.__version__.split(".")[:2]),
            "domainbed_sharp": __version__,
        }
        self._settings = json.dumps(settings)

    def _snapshot(self, position: Any) -> snapshot.Snapshot | None:
        """The state to save, or None, after one warning, for an algorithm that cannot be saved."""
        attempt, run = self._attempt, self._run
        root = attempt.catalogue.checkout.root if attempt.catalogue.checkout else None
        parts = run.algorithm, run.hparams, attempt.hook.state, attempt.clock, code.loose_state(self._classes, root)
        logs = [path.read_bytes() if path.exists() else b"" for path in self._logs]
        try:
            return snapshot.take((*parts, position, logs, Generators()), self._shared) if self._possible else None
        except Exception as error:
            self._possible = False
            warnings.give(
                "not_resumable",
                f"{run.config.algorithm} cannot be saved, so it cannot resume after a kill: {self._culprit(error)}.",
                "Leave that attribute out in __getstate__, and make it again in __setstate__.",
            )
            return None

    def _culprit(self, error: Exception) -> str:
        others = {f"module {index}": module for index, module in enumerate(self._run.algorithm.modules())}
        for module in others.values():
            for name, value in vars(module).items():
                try:
                    snapshot.take(value, self._shared | others)
                except Exception:
                    return f"{type(module).__name__}.{name} ({describe(error)})"
        return describe(error)

    def check(self) -> None:
        """Say now, and not hours later, if saving will fail."""
        self._snapshot(None)
        if not (self._attempt.job.trust_code or _signed(b"")):
            warn("No key can be kept in your configuration folder, so this run will resume only with --trust_code.")

    def save(self, position: Any) -> bool:
        """Whether it was saved. If not, there is a warning, and the last state is intact."""
        clock = self._attempt.clock
        if (taken := self._snapshot(position)) is None:
            return False
        graph = torch.frombuffer(bytearray(taken.graph), dtype=torch.uint8)
        saved = {
            "settings": self._settings,
            "graph": graph,
            "signature": _signed(taken.graph),
            "tensors": taken.tensors,
        }
        try:
            with files.replacing(self._folder.state) as aside, aside.open("wb") as file:
                torch.save(saved, file)
                file.flush()
                os.fsync(file.fileno())  # a pre-empted machine loses what is only in its memory
        except (OSError, RuntimeError) as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            reason = getattr(cause, "strerror", None) or describe(cause)
            warnings.give("not_saved", f"The state could not be saved ({reason}).", "Free some space on its disk.")
            return False
        clock.saved = clock.done
        self._folder.describe(progress=clock.progress())
        return True

    def load(self) -> Any:
        """Put the run and its folder back as they were, and return the position that was saved."""
        attempt, run, path = self._attempt, self._run, self._folder.state
        afresh = f"The saved state and the records are as they were. To train from the start instead, delete {path}."
        before = self._folder.read_description()
        if change := data_change(before, run.dataset):
            raise UserError(f"The data has changed since {path} was saved: {change:.400}. Restore it. {afresh}")
        if change := what_was_edited(before.inputs, frozen_fingerprints(run.hparams, before.network)):
            raise UserError(f"The features are not those of {path}: {change}. Put it back. {afresh}")
        try:
            with zipfile.ZipFile(path) as archive:  # torch.load reads no checksum
                if archive.testzip():
                    raise ValueError("its checksum is wrong")
            saved = torch.load(path, weights_only=True, map_location=None if run.device == "cuda" else "cpu")
            graph = saved["graph"].numpy().tobytes()
            differences = changes(json.loads(saved["settings"]), json.loads(self._settings))
        except Exception as error:
            raise UserError(f"{path} is damaged ({describe(error):.200}). Restore it from a copy. {afresh}") from error
        if differences:
            raise UserError(f"{path} was saved under other settings: {'; '.join(differences)}. Put them back. {afresh}")
        if not (attempt.job.trust_code or ((own := _signed(graph)) and saved.get("signature") == own)):
            raise UserError(
                f"{path} was not saved by you on this machine, and resuming runs the code that it holds. If it is "
                f"yours from another machine, or you trust its owner, add --trust_code. {afresh}"
            )
        try:
            parts = snapshot.restore(snapshot.Snapshot(graph, saved["tensors"]), self._shared)
        except Exception as error:
            raise UserError(f"{path} does not fit today's code ({describe(error):.200}). {afresh}") from error
        run.algorithm, run.hparams, attempt.hook.state, attempt.clock, loose, position, logs, generators = parts
        attempt.clock.saved = attempt.clock.done
        for owner, name, value in loose:
            setattr(owner, name, value)
        self._folder.clear_temporaries()
        for log, content in zip(self._logs, logs, strict=True):
            files.write_bytes(log, content)
        if change := what_was_edited(before.inputs, attempt.catalogue.code_fingerprints(attempt.job)):
            cause = f"The code was edited before the run resumed: {change}."
            warnings.give("code", cause, "Train it again if the edit changes what it computes.")
        generators.restore()
        return position


def _signed(graph: bytes) -> str | None:
    """The graph is a pickle, and the only part of a state that can run code."""
    try:
        return signature(graph)
    except OSError:
        return None
