"""The hook's life: start, a checkpoint after each evaluation, finish."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from threadpoolctl import threadpool_limits

from domainbed_sharp.algorithms.composite import predictor_of
from domainbed_sharp.errors import describe
from domainbed_sharp.hook.bound_rows import bound_rows
from domainbed_sharp.hook.cases import check_patterns, final_effort, measured
from domainbed_sharp.hook.evaluation import Evaluation
from domainbed_sharp.hook.run import Run
from domainbed_sharp.measures.measure import AT_CHECKPOINTS, Effort
from domainbed_sharp.state import weights
from domainbed_sharp.state.isolation import forked_generators
from domainbed_sharp.store import files
from domainbed_sharp.store.files import Row
from domainbed_sharp.store.folder import RunFolder


@dataclass(eq=False)
class _Checkpoint:
    step: int
    evaluation: Evaluation
    weights: dict[str, Any] = field(default_factory=dict)


@dataclass
class HookState:
    """All that the hook remembers, and so all that a resumed run needs of it."""

    evaluation: Evaluation
    n_checkpoints: int = 0
    best: _Checkpoint | None = None
    best_ood: _Checkpoint | None = None  # by the validation domains, if it has any
    last: _Checkpoint | None = None
    error: str | None = None


class Hook:
    """Feed each split to `state.evaluation`, then call `checkpoint`. After training call `save_best` and `measure`.

    A fault in measuring never stops the training: it ends up in `state.error`.
    """

    def __init__(self, run: Run, folder: RunFolder) -> None:
        self.run = run
        self.state = HookState(Evaluation(run))
        self._folder = folder
        check_patterns(run)

    def checkpoint(self, step: int, is_last: bool = False) -> list[Row]:
        """Close the step's evaluation. Returns its rows of sharpness.jsonl."""
        state, rows = self.state, list[Row]()
        current = _Checkpoint(step, state.evaluation)
        state.evaluation = Evaluation(self.run, current.evaluation)
        state.n_checkpoints += 1
        state.error = state.error or current.evaluation.failure
        with self._guarded():
            run, evaluation, best, ood = self.run, current.evaluation, state.best, state.best_ood
            earlier = [best, ood, state.last, current]
            averages = bool(run.recipe.averager)  # an averager's result is its final average
            if averages or not best or evaluation.validation_accuracy() > best.evaluation.validation_accuracy():
                state.best = current
            if run.protocol.envs("validation") and (
                averages or not ood or evaluation.ood_score() > ood.evaluation.ood_score()
            ):
                state.best_ood = current
            # A fork's script may stop early, or go on after any checkpoint that turns out to be the last.
            scripted = run.execution.loop == "script"
            if scripted or state.best is current or state.best_ood is current:
                current.weights = weights.copy_state(run.algorithm)
            state.last = current if scripted or is_last or step >= run.n_steps - 1 else None  # it can be large
            failures: list[str] = []
            rows, blocks = measured(run, evaluation.readouts, step, AT_CHECKPOINTS, failures)
            state.error = state.error or "; ".join(failures) or None
            self._folder.append(self._folder.rows_file("sharpness"), rows)
            self._folder.append(self._folder.blocks, blocks)
            self._folder.append(self._folder.classes, evaluation.class_rows(step))
            for each in (each for each in earlier if each and each not in (state.best, state.best_ood, state.last)):
                run.spare |= {key: own.sample.features for key, own in each.evaluation.readouts.items() if own.sample}
        return rows

    def save_best(self) -> int | None:
        """Write model_best.pkl and model_ood.pkl, and return the step of the first."""
        best, folder = self.state.best, self._folder
        with self._guarded():
            # A resumed run may meet its own file, and a script's run starts with none of ours.
            path = folder.best_model if self.run.execution.loop == "native" else folder.vacant_best_model()
            for each, file in ((best, path), (self.state.best_ood, folder.ood_model)):
                if each and not self.run.config.skip_model_save:
                    weights.write_model_file(file, self.run.model_file(each.weights) | {"model_step": each.step})
        return best.step if best else None

    def measure(self) -> list[Row]:
        """Add the requested measures and the bounds, at the last and the selected steps. Returns the last's bounds."""
        run, best, last = self.run, self.state.best, self.state.last
        with self._guarded():
            failures: list[str] = []
            rows = []
            assert last is not None
            for each in {each.step: each for each in (last, best, self.state.best_ood) if each}.values():
                with weights.loaded(predictor_of(run.algorithm), each.weights):
                    rows.append(final_rows(run, each.evaluation, each.step, self.state.n_checkpoints, failures))
            store(self._folder, rows)
            store_last(self._folder, run, last.evaluation)
            self.state.error = self.state.error or "; ".join(failures) or None
            return rows[0].bounds
        return []

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with forked_generators():
                yield
        except Exception as error:
            if self.state.error is None:
                traceback.print_exc()
                self.state.error = describe(error)


class FinalRows(NamedTuple):
    """The rows of a step that has bounds, for the files of these names."""

    sharpness: list[Row]
    bounds: list[Row]
    classes: list[Row]
    confusion: list[Row]
    blocks: list[Row]


def final_rows(
    run: Run, evaluation: Evaluation, step: int, n_checkpoints: int, failures: list[str], effort: Effort | None = None
) -> FinalRows:
    """The algorithm must have that step's weights."""
    sharpness, blocks = measured(run, evaluation.readouts, step, effort or final_effort(run), failures)
    # The bounds' products are small: more threads would only spin, and change the rounding.
    with threadpool_limits(1, "blas"):
        bounds = list(bound_rows(run, evaluation.readouts, step, n_checkpoints, failures))
    return FinalRows(sharpness, bounds, evaluation.class_rows(step), evaluation.confusion_rows(step), blocks)


def store(folder: RunFolder, steps: list[FinalRows], clean: bool = False) -> None:
    paths = [folder.rows_file("sharpness", clean), folder.rows_file("bounds", clean), folder.classes, folder.confusion]
    for path, parts in zip([*paths, folder.blocks], zip(*steps, strict=True), strict=True):
        folder.store(path, [row for rows in parts for row in rows])


def store_last(folder: RunFolder, run: Run, evaluation: Evaluation) -> None:
    """What is kept of the last step alone."""
    folder.describe(fixed_head=run.recipe.is_untrained or any(r.fixed_head for r in evaluation.readouts.values()))
    if predicted := evaluation.predicted():
        files.write_bytes(folder.predicted, msgspec.json.encode(predicted))
